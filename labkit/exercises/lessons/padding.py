"""Lesson 2: padding."""

from collections.abc import Callable, Iterable
from itertools import accumulate, product

from labkit.exercises.exercise import Exercise, Mistake

Matrix = list[list[int]]


def left_pad(prompts: list[list[int]], pad_id: int) -> tuple[list[list[int]], list[list[int]]]:
    """Return `(input_ids, attention_mask)`, with every row as long as the longest prompt."""
    width = max(len(prompt) for prompt in prompts)
    input_ids = [[pad_id] * (width - len(prompt)) + prompt for prompt in prompts]
    attention_mask = [[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in prompts]
    return input_ids, attention_mask


def position_ids(mask: list[list[int]]) -> list[list[int]]:
    """Number the real tokens of each row from 0. Pads get 0."""
    return [[sum(row[:column]) if real else 0 for column, real in enumerate(row)] for row in mask]


def make_batches(lengths: list[int], token_budget: int) -> list[list[int]]:
    """Return the batches, each a list of indices into `lengths`, longest prompts first."""
    batches: list[list[int]] = []
    for index in sorted(range(len(lengths)), key=lambda i: -lengths[i]):
        # A batch's first row is its longest, so it sets the width.
        if batches and (len(batches[-1]) + 1) * lengths[batches[-1][0]] <= token_budget:
            batches[-1].append(index)
        else:
            batches.append([index])
    return batches


def _right_pad(prompts: Matrix, pad_id: int) -> list[Matrix]:
    return [[row[::-1] for row in part] for part in left_pad([prompt[::-1] for prompt in prompts], pad_id)]


def _mask_from_ids(prompts: Matrix, pad_id: int) -> tuple[Matrix, Matrix]:
    ids, _ = left_pad(prompts, pad_id)
    return ids, [[int(token != pad_id) for token in row] for row in ids]


def _mask_inverted(prompts: Matrix, pad_id: int) -> tuple[Matrix, Matrix]:
    ids, mask = left_pad(prompts, pad_id)
    return ids, [[1 - real for real in row] for row in mask]


def _batcher(
    order: Callable[[list[int]], Iterable[int]], cost: Callable[[list[int]], int]
) -> Callable[[list[int], int], Matrix]:
    """A `make_batches` with another order of prompts, or another idea of what a batch costs."""

    def batcher(lengths: list[int], token_budget: int) -> Matrix:
        batches: Matrix = []
        for index in order(lengths):
            if batches and cost([lengths[i] for i in [*batches[-1], index]]) <= token_budget:
                batches[-1].append(index)
            else:
                batches.append([index])
        return batches

    return batcher


def _longest_first(lengths: list[int]) -> list[int]:
    return sorted(range(len(lengths)), key=lambda i: -lengths[i])


def _area(lengths: list[int]) -> int:
    return len(lengths) * max(lengths)


_PROMPTS = ([5], [6, 7], [8, 0, 9], [3, 4, 5, 6])
_MASKS = ([1, 1, 1, 1], [0, 1, 1, 1], [0, 0, 0, 1], [1, 0, 1, 1], [1, 1, 0, 1])

LEFT_PAD = Exercise(
    lesson=2,
    solution=left_pad,
    task="""
    **Pad a batch.** A batch is a rectangle, but prompts differ in length. Fill the short ones with `pad_id` on the
    *left*, so that every row's last token is in the last column, where the next token is read. Return the padded ids
    and the *attention mask*, which has the same shape: 1 for a real token, 0 for a pad.

    Take care: many models pad with their end-of-sequence token, so `pad_id` can also occur inside a prompt.
    """,
    hints=(
        "Find the longest length first. A row needs that many cells, less its own length, as pads.",
        "`[pad_id] * n + prompt` makes a row of ids. Build the mask the same way, from lengths.",
    ),
    example=([[5], [6, 7, 8], [3, 4]], 0),
    cases=tuple(
        (list(rows), pad_id) for n in (1, 2, 3) for rows in product(_PROMPTS[: 5 - n], repeat=n) for pad_id in (0, 2)
    ),
    parts=("input_ids", "attention_mask"),
    mistakes=(
        Mistake("The pads are on the right, so a short row's next token would be read from a pad.", _right_pad),
        Mistake(
            "The mask compares ids with `pad_id`, which hides a real token that has that id. Build it from lengths.",
            _mask_from_ids,
        ),
        Mistake("The mask is inverted: 1 marks a real token, and 0 a pad.", _mask_inverted),
        Mistake("You always pad with 0. Use `pad_id`.", lambda prompts, pad_id: left_pad(prompts, 0)),
    ),
)

POSITION_IDS = Exercise(
    lesson=2,
    solution=position_ids,
    task="""
    **Number the tokens.** A token's *position id* tells the model where it stands in its own text, so padding must not
    change it. Given the attention mask (1 for a real token, 0 for a pad), number each row's real tokens 0, 1, 2 and so
    on. Give every pad 0. Pads can be in the middle of a row too, as they will be in the next lesson.
    """,
    hints=(
        "A real token's position is the number of real tokens to its left.",
        "That number is `sum(row[:column])`. Use it where the mask is 1.",
    ),
    example=([[0, 0, 1, 1], [1, 1, 1, 1]],),
    cases=tuple(([row],) for row in ([1, 1], [0, 1], [0, 1, 1], [1, 1, 1], *_MASKS))
    + tuple((list(rows),) for rows in product(_MASKS, repeat=2)),
    mistakes=(
        Mistake(
            "You number the columns, so pads push the real tokens to later positions. Count real tokens only.",
            lambda mask: [list(range(len(row))) for row in mask],
        ),
        Mistake(
            "Pads get 0, but they still take up a position. Count real tokens, not columns.",
            lambda mask: [[column * real for column, real in enumerate(row)] for row in mask],
        ),
        Mistake(
            "Your positions start at 1. The first real token has position 0.",
            lambda mask: [[n * real for n, real in zip(accumulate(row), row, strict=True)] for row in mask],
        ),
        Mistake(
            "Leading pads get -1, which is outside a table of positions. Set every pad to 0.",
            lambda mask: [[n - 1 for n in accumulate(row)] for row in mask],
        ),
        Mistake(
            "A pad in the middle repeats the position before it. The model would not mind, but here every pad gets 0.",
            lambda mask: [[max(n - 1, 0) for n in accumulate(row)] for row in mask],
        ),
    ),
)

MAKE_BATCHES = Exercise(
    lesson=2,
    solution=make_batches,
    task="""
    **Write the batcher.** A padded batch costs *rows × its longest row* tokens, so prompts of similar length belong
    together. Take the prompts longest first, keeping ties in their given order. Add each to the current batch if the
    cost stays within `token_budget`; otherwise start a new batch. Return each batch as a list of indices into
    `lengths`. No single prompt is over the budget.
    """,
    hints=(
        "Sort the indices, not the lengths: `sorted(range(len(lengths)), key=lambda i: -lengths[i])`.",
        "A batch's first row is its longest. One more fits if `(rows + 1) * longest <= token_budget`.",
    ),
    example=([2, 5, 3, 4, 2], 10),
    cases=tuple((list(rows), budget) for n in (2, 3) for rows in product((1, 2, 4), repeat=n) for budget in (4, 6, 8))
    + (([2, 5, 3, 4, 2], 10), ([3, 1, 1, 2, 1, 1], 3)),
    mistakes=(
        Mistake(
            "You add up the real lengths. Pads are computed too, so a batch costs rows × its longest row.",
            _batcher(_longest_first, sum),
        ),
        Mistake(
            "The prompts are not sorted, so short ones get padded to match long ones.",
            _batcher(lambda lengths: range(len(lengths)), _area),
        ),
        Mistake(
            "You start with the shortest. Go longest first: if memory runs out, it does so at once.",
            _batcher(lambda lengths: sorted(range(len(lengths)), key=lambda i: lengths[i]), _area),
        ),
        Mistake(
            "A batch that costs exactly the budget still fits: use `<=`, not `<`.",
            lambda lengths, budget: make_batches(lengths, budget - 1),
        ),
        Mistake(
            "You return the lengths. Return indices, so that each answer can find its way back to its prompt.",
            lambda lengths, budget: [[lengths[i] for i in batch] for batch in make_batches(lengths, budget)],
        ),
    ),
)

EXERCISES = (LEFT_PAD, POSITION_IDS, MAKE_BATCHES)
