"""Lesson 5: cache formats."""

from itertools import product

from labkit.exercises.exercise import Exercise, Mistake


def cache_bytes(layers: int, kv_heads: int, head_dim: int, tokens: int, bits: int) -> int:
    """Return the size in bytes of a KV cache that holds `tokens` tokens."""
    numbers = 2 * layers * kv_heads * head_dim * tokens  # 2: a key and a value
    return numbers * bits // 8


def slot_of(position: int, block_table: list[int], block_size: int) -> int:
    """Return the slot of the pool that holds this row's token at `position`."""
    block, offset = divmod(position, block_size)
    return block_table[block] * block_size + offset


def window_mask(length: int, window: int, sinks: int) -> list[list[int]]:
    """Return `length` rows of `length` columns: 1 where the row's token may look, else 0."""
    return [
        [int(key <= query and (query - key < window or key < sinks)) for key in range(length)]
        for query in range(length)
    ]


CACHE_BYTES = Exercise(
    lesson=5,
    solution=cache_bytes,
    task="""
    **Size the cache.** For every token, each of the model's `layers` stores one key and one value for each of its
    `kv_heads` key-value heads. A key or a value is a vector of `head_dim` numbers, and a number takes `bits` bits.
    Return the total in bytes. Leave out the scales that a quantized cache also stores.
    """,
    hints=("Count the numbers first, then convert to bytes.", "A byte is 8 bits. Divide last, or 4 bits round to 0."),
    example=(30, 3, 64, 1000, 32),
    cases=(*product((1, 2), (1, 3), (4, 64), (1, 10), (4, 8, 32)), (32, 32, 128, 4096, 16)),
    mistakes=(
        Mistake("You have half of it. Each token stores a key and a value.", lambda *case: cache_bytes(*case) // 2),
        Mistake("That is the size in bits. Divide by 8.", lambda *case: cache_bytes(*case) * 8),
        Mistake("That is one layer. Each layer has its own cache.", lambda layers, *rest: cache_bytes(1, *rest)),
        Mistake(
            "`bits // 8` is 0 for a 4-bit cache. Multiply first and divide last.",
            lambda *case: cache_bytes(*case) if case[-1] >= 8 else 0,
        ),
    ),
)

SLOT_OF = Exercise(
    lesson=5,
    solution=slot_of,
    task="""
    **Follow the block table.** A paged cache is one long pool of *slots*, one token in each, cut into *blocks* of
    `block_size` slots: block 0 starts at slot 0, block 1 at slot `block_size`, and so on. A row takes whichever blocks
    are free, and lists them in order in its *block table*. Return the slot of the row's token at `position`, counting
    from 0.
    """,
    hints=(
        "`divmod(position, block_size)` says which of the row's blocks it is, and how far into that block.",
        "Block `b` of the pool starts at slot `b * block_size`.",
    ),
    example=(5, [7, 2, 4], 4),
    cases=tuple(
        (position, table, size)
        for table, size in product(([2], [3, 1], [7, 0, 4]), (2, 4))
        for position in range(len(table) * size)
    ),
    mistakes=(
        Mistake(
            "You skip the block table. A row's blocks can be anywhere in the pool.",
            lambda position, table, size: position,
        ),
        Mistake(
            "The table holds block numbers, not slots. Multiply by `block_size` to find where a block starts.",
            lambda position, table, size: table[position // size] + position % size,
        ),
        Mistake(
            "That is the block's first slot. Add how far into the block the token is.",
            lambda position, table, size: table[position // size] * size,
        ),
        Mistake(
            "You run on from the row's first block. Its next block need not be the next one in the pool.",
            lambda position, table, size: table[0] * size + position,
        ),
    ),
)

WINDOW_MASK = Exercise(
    lesson=5,
    solution=window_mask,
    task="""
    **Slide the window.** Under a *sliding window*, a token sees only the last `window` tokens, itself included, so the
    cache can free older ones. The first `sinks` tokens of the text, the *sink tokens*, are an exception: they stay
    visible to every later token, because models lean on them heavily. No token sees the future. Return the mask for
    `length` tokens: a row for each token that looks, a column for each token looked at.
    """,
    hints=(
        "Start from the causal rule, `key <= query`. A key must then be recent, or a sink.",
        "Recent is `query - key < window`. A sink is `key < sinks`.",
    ),
    example=(6, 2, 1),
    cases=tuple(product(range(2, 7), (1, 2, 3), (0, 1, 2))),
    mistakes=(
        Mistake(
            "Your window is one too wide. It counts the token itself, so a window of 1 is just the diagonal.",
            lambda length, window, sinks: window_mask(length, window + 1, sinks),
        ),
        Mistake(
            "The sink tokens slide out of view. The first `sinks` columns stay visible.",
            lambda length, window, sinks: window_mask(length, window, 0),
        ),
        Mistake(
            "An early token can see a sink that comes after it. The causal rule holds for sinks too.",
            lambda length, window, sinks: [
                [int(0 <= query - key < window or key < sinks) for key in range(length)] for query in range(length)
            ],
        ),
    ),
)

EXERCISES = (CACHE_BYTES, SLOT_OF, WINDOW_MASK)
