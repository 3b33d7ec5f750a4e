"""Chunked prefill: feed a long prompt in pieces, so that no pass is large or takes long.

It is exact because each piece leaves its keys and values in the cache, where the next piece finds
them. Every token sees just what it would have seen in one pass.
"""


def chunk(unfed: int, chunk_size: int | None, remainder: str) -> int:
    """How many of a row's `unfed` tokens go into its next pass."""
    if chunk_size is None:
        return unfed
    if unfed >= chunk_size:
        return chunk_size
    # An engine with fixed shapes takes only a whole chunk or a single token.
    return unfed if remainder == "short" else 1
