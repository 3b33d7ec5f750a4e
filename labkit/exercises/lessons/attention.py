"""Lesson 14: attention. These two work on tensors, so that the lesson can run them on a real head."""

import torch
from torch import Tensor, tensor

from labkit.exercises.exercise import Exercise, Mistake

IMPORTS = "import torch\nfrom torch import Tensor"


def attend(query: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    """query [dim], keys [tokens, dim] and values [tokens, dim] -> the head's output [dim]."""
    scores = keys @ query / len(query) ** 0.5
    return torch.softmax(scores, dim=0) @ values


def add_tile(peak: Tensor, total: Tensor, mixed: Tensor, scores: Tensor, values: Tensor) -> tuple:
    """Take in scores [tile] and values [tile, dim]. Return the new `(peak, total, mixed)`."""
    new_peak = torch.maximum(peak, scores.max())
    shrink = torch.exp(peak - new_peak)  # the old sums were measured from the old peak
    weights = torch.exp(scores - new_peak)
    return new_peak, total * shrink + weights.sum(), mixed * shrink + weights @ values


def _never_shrinks(peak: Tensor, total: Tensor, mixed: Tensor, scores: Tensor, values: Tensor) -> tuple:
    return add_tile(torch.maximum(peak, scores.max()), total, mixed, scores, values)


def _shrinks_the_total_only(*case: Tensor) -> tuple:
    return *add_tile(*case)[:2], _never_shrinks(*case)[2]


def _forgets_the_peak(peak: Tensor, total: Tensor, mixed: Tensor, scores: Tensor, values: Tensor) -> tuple:
    shrink = torch.exp(peak - scores.max())
    return add_tile(scores.max(), total * shrink, mixed * shrink, scores, values)


def _divides_early(*case: Tensor) -> tuple:
    peak, total, mixed = add_tile(*case)
    return peak, total, mixed / total


_KEYS = tensor([[1.0, 0.0], [0.0, 2.0], [1.0, 1.0]])
_VALUES = tensor([[1.0, 2.0], [3.0, 1.0], [2.0, 5.0]])

ATTEND = Exercise(
    lesson=14,
    solution=attend,
    imports=IMPORTS,
    task="""
    **Attend.** Write the formula for one query, as in a decode step. It may see all the keys, so there is no mask.
    """,
    hints=(
        "`keys @ query` gives one score for each token. Divide by the square root of `len(query)`.",
        "`torch.softmax(scores, dim=0)` gives the weights, and `weights @ values` mixes the values.",
    ),
    example=(tensor([2.0, 0.0]), _KEYS[:2], _VALUES[:2]),
    cases=tuple(
        (tensor(query), _KEYS[:tokens], _VALUES[:tokens]) for query in ([2.0, 0.0], [1.0, 3.0]) for tokens in (1, 2, 3)
    ),
    mistakes=(
        Mistake(
            "The scores are not scaled. Divide them by the square root of `dim`, as the model did in training.",
            lambda query, keys, values: attend(query * len(query) ** 0.5, keys, values),
        ),
        Mistake(
            "You divide the scores by `dim`. Divide by its square root.",
            lambda query, keys, values: attend(query / len(query) ** 0.5, keys, values),
        ),
        Mistake(
            "The scores are used as weights. A softmax first makes them positive, with a sum of 1.",
            lambda query, keys, values: keys @ query / len(query) ** 0.5 @ values,
        ),
        Mistake(
            "You mix the keys. The keys only decide the weights: what is mixed is the values.",
            lambda query, keys, values: attend(query, keys, keys),
        ),
    ),
)

ADD_TILE = Exercise(
    lesson=14,
    solution=add_tile,
    imports=IMPORTS,
    task="""
    **Add a tile.** Over the tokens so far, `peak` is the highest score, `total` is the sum of `exp(score - peak)`, and
    `mixed` is the sum of `exp(score - peak) * value`. Return all three as they are after one more tile.
    """,
    hints=(
        "The new peak is `torch.maximum(peak, scores.max())`. The tile's weights are `torch.exp(scores - new_peak)`.",
        "Multiply the old `total` and the old `mixed` by `torch.exp(peak - new_peak)`, then add the tile's part.",
    ),
    example=(tensor(1.0), tensor(1.0), tensor([4.0, 2.0]), tensor([2.0, 0.0]), _VALUES[:2]),
    cases=tuple(
        (tensor(peak), tensor(total), tensor(mixed), tensor(scores), _VALUES[: len(scores)])
        for peak, total, mixed in ((-torch.inf, 0.0, [0.0, 0.0]), (1.0, 1.0, [4.0, 2.0]), (3.0, 1.5, [1.0, 6.0]))
        for scores in ([2.0], [2.0, 0.0], [-1.0, 0.5, 0.0], [200.0, 199.0])  # exp(200) is too large for a float32
    ),
    parts=("peak", "total", "mixed"),
    mistakes=(
        Mistake(
            "When the peak rises, the old sums are still measured from the old one. Shrink both before you add.",
            _never_shrinks,
        ),
        Mistake("You shrink `total` but not `mixed`. They hold the same weights.", _shrinks_the_total_only),
        Mistake(
            "You take the tile's own peak, even when an earlier one is higher. Then `exp` can overflow.",
            _forgets_the_peak,
        ),
        Mistake("You divide `mixed` by `total`. That happens once, after the last tile.", _divides_early),
    ),
)

EXERCISES = (ATTEND, ADD_TILE)
