"""Lesson 3: a shared prefix."""

from itertools import product

from labkit.exercises.exercise import Exercise, Mistake

Matrix = list[list[int]]


def shared_length(prompts: list[list[int]]) -> int:
    """Return how many leading tokens can be computed once for all the prompts."""
    most = min(len(prompt) for prompt in prompts) - 1  # every prompt keeps a token to feed
    shared = 0
    while shared < most and all(prompt[shared] == prompts[0][shared] for prompt in prompts):
        shared += 1
    return shared


def gap_layout(prefix_length: int, suffix_lengths: list[int]) -> tuple[list[list[int]], list[list[int]]]:
    """Return `(attention_mask, position_ids)` for rows laid out as prefix, pads, suffix."""
    mask, positions = [], []
    for length in suffix_lengths:
        gap = [0] * (max(suffix_lengths) - length)
        numbers = list(range(prefix_length + length))
        mask.append([1] * prefix_length + gap + [1] * length)
        positions.append(numbers[:prefix_length] + gap + numbers[prefix_length:])
    return mask, positions


def _common(prompts: Matrix) -> int:
    return shared_length([[*prompt, -1] for prompt in prompts])


def _positions_restart(prefix: int, suffixes: list[int]) -> tuple[Matrix, Matrix]:
    return gap_layout(prefix, suffixes)[0], [list(range(prefix)) + row for row in gap_layout(0, suffixes)[1]]


def _positions_count_the_gap(prefix: int, suffixes: list[int]) -> tuple[Matrix, Matrix]:
    mask, _ = gap_layout(prefix, suffixes)
    return mask, [[column * real for column, real in enumerate(row)] for row in mask]


_PROMPTS = ([1, 2], [1, 2, 3], [1, 2, 4, 5], [1, 6, 3, 5], [7, 2, 3])

SHARED_LENGTH = Exercise(
    lesson=3,
    solution=shared_length,
    task="""
    **Find the shared prefix.** A token's keys and values depend only on the tokens up to it, so the tokens that all
    prompts begin with can be computed once. Return how many those are, with one limit: every prompt must keep at least
    one token outside the prefix. The cache stores no logits, so a row has to feed a token to get its first prediction.
    """,
    hints=(
        "Walk along the columns, and stop at the first one where any prompt differs.",
        "The answer is never more than the shortest prompt's length minus 1.",
    ),
    example=([[1, 2, 3, 4], [1, 2, 5], [1, 2, 3, 6]],),
    cases=tuple((list(rows),) for n in (2, 3) for rows in product(_PROMPTS, repeat=n)) + (([[1, 2, 3, 4, 5]],),),
    mistakes=(
        Mistake("A whole prompt ends up in the prefix, which leaves it no token to feed and so no logits.", _common),
        Mistake(
            "You always give one token back. That is needed only when a prompt would have nothing left.",
            lambda prompts: max(_common(prompts) - 1, 0),
        ),
        Mistake(
            "You count matches after the first difference. From there on the histories differ, and so do the keys.",
            lambda prompts: sum(len(set(column)) == 1 for column in list(zip(*prompts, strict=False))[:-1]),
        ),
        Mistake(
            "You compare only the first two prompts. The prefix must be common to all of them.",
            lambda prompts: min(_common(prompts[:2]), min(map(len, prompts)) - 1),
        ),
    ),
)

GAP_LAYOUT = Exercise(
    lesson=3,
    solution=gap_layout,
    task="""
    **Lay out the gap.** The shared prefix is already in the cache, in the same columns for every row, so pads cannot go
    in front of it. They go between the prefix and each row's own tokens, its *suffix*: prefix, pads, suffix. Return the
    attention mask and the position ids for the whole width, prefix included. Every real token keeps the position that
    it would have with no padding, and pads get 0.
    """,
    hints=(
        "A row has `max(suffix_lengths) - length` pads. Build it from three lists.",
        "The suffix starts at position `prefix_length`, however wide the gap is.",
    ),
    example=(3, [1, 3, 2]),
    cases=tuple((prefix, list(rows)) for prefix in (2, 3) for n in (1, 2, 3) for rows in product((1, 2, 3), repeat=n)),
    parts=("attention_mask", "position_ids"),
    mistakes=(
        Mistake("Positions restart after the prefix. The suffix continues the same text.", _positions_restart),
        Mistake("Positions count the gap, which moves the suffix away from its prefix.", _positions_count_the_gap),
        Mistake(
            "Positions are the column numbers. Pads get 0, and the suffix continues where the prefix ended.",
            lambda prefix, rows: (gap_layout(prefix, rows)[0], [list(range(prefix + max(rows)))] * len(rows)),
        ),
        Mistake(
            "The pads come before the prefix. Then it sits in different columns in each row and cannot be shared.",
            lambda prefix, suffixes: gap_layout(0, [prefix + length for length in suffixes]),
        ),
    ),
)

EXERCISES = (SHARED_LENGTH, GAP_LAYOUT)
