"""Lesson 4: chunked prefill."""

from itertools import product

from labkit.exercises.exercise import Exercise, Mistake


def plan_chunks(length: int, chunk_size: int, fixed_shapes: bool) -> list[int]:
    """Return how many prompt tokens each pass feeds."""
    full, rest = divmod(length, chunk_size)
    if fixed_shapes:
        return [chunk_size] * full + [1] * rest
    return [chunk_size] * full + ([rest] if rest else [])


def chunk_mask(real: list[int], start: int, size: int) -> list[list[int]]:
    """Return `size` rows of `start + size` columns: 1 where the row's token may look, else 0."""
    end = start + size
    return [
        [int(key == query or (key < query and real[key] == 1)) for key in range(end)] for query in range(start, end)
    ]


PLAN_CHUNKS = Exercise(
    lesson=4,
    solution=plan_chunks,
    task="""
    **Plan the chunks.** *Prefill* is feeding the prompt to the model. Chunked prefill does it `chunk_size` tokens at a
    time, and some tokens may be left over. Normally they make one short last chunk. With `fixed_shapes`, the engine
    accepts only a full chunk or a single token, so they go in one by one. Return the size of each pass, in order.
    """,
    hints=(
        "`divmod(length, chunk_size)` gives the number of full chunks and the remainder.",
        "The sizes add up to `length`, and none of them is 0.",
    ),
    example=(11, 4, True),
    cases=tuple(product(range(1, 12), (1, 2, 3, 4, 12), (False, True))),
    mistakes=(
        Mistake(
            "The remainder is lost, so the model never reads the end of the prompt.",
            lambda length, size, fixed: [size] * (length // size),
        ),
        Mistake(
            "When the chunks divide the prompt evenly, you add a pass of 0 tokens.",
            lambda length, size, fixed: plan_chunks(length, size, fixed) + ([] if fixed or length % size else [0]),
        ),
        Mistake(
            "With `fixed_shapes` there is no short chunk. Feed the remainder one token at a time.",
            lambda length, size, fixed: plan_chunks(length, size, False),
        ),
        Mistake(
            "With `fixed_shapes` you round the remainder up to a full chunk, which feeds tokens that do not exist.",
            lambda length, size, fixed: [size] * -(-length // size) if fixed else plan_chunks(length, size, False),
        ),
    ),
)

CHUNK_MASK = Exercise(
    lesson=4,
    solution=chunk_mask,
    task="""
    **Mask one chunk.** `real` describes one left-padded prompt: 1 for a real token, 0 for a pad. Its first `start`
    tokens are in the cache, and this pass feeds the next `size`. Return the mask: a row for each token fed, and a
    column for each token cached or fed.

    A token sees itself and the *real* tokens before it. So a pad sees only itself. Nobody uses its output, but a
    softmax over nothing at all gives NaN, and NaN spreads.
    """,
    hints=(
        "The rows are the tokens in `range(start, start + size)`, and the columns those in `range(start + size)`.",
        "A cell is 1 if `key == query`, or if `key < query` and `real[key]` is 1.",
    ),
    example=([0, 1, 1, 1, 1, 1], 2, 3),
    cases=tuple(
        ([0] * pads + [1] * (length - pads), start, size)
        for length in (2, 3, 5)
        for pads in range(length)
        for start in range(length)
        for size in range(1, length - start + 1)
    ),
    mistakes=(
        Mistake(
            "A pad's row is all zeros, and a softmax over nothing is NaN. Let every token see itself.",
            lambda real, start, size: [
                [int(k <= start + q) * real[k] for k in range(start + size)] for q in range(size)
            ],
        ),
        Mistake(
            "Tokens can see the pads before them. A pad is in the cache like any token, so the mask must hide it.",
            lambda real, start, size: chunk_mask([1] * len(real), start, size),
        ),
        Mistake(
            "The chunk sees only itself. It also needs columns for the `start` tokens in the cache.",
            lambda real, start, size: chunk_mask(real[start:], 0, size),
        ),
        Mistake(
            "You have columns for later chunks. Those tokens have no keys yet: stop at `start + size`.",
            lambda real, start, size: chunk_mask(real, 0, len(real))[start : start + size],
        ),
    ),
)

EXERCISES = (PLAN_CHUNKS, CHUNK_MASK)
