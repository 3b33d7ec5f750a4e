"""Lesson 1: the decoding loop and the KV cache."""

from collections.abc import Callable
from itertools import product

from labkit.exercises.exercise import Exercise, Mistake


def count_up(tokens: list[int]) -> int:
    """A toy model: after 3 comes 4, and after 9 comes 0."""
    return (tokens[-1] + 1) % 10


def add_up(tokens: list[int]) -> int:
    """A toy model that needs its whole history: the last digit of the sum."""
    return sum(tokens) % 10


def greedy_decode(next_token: Callable, prompt: list[int], eos: int, limit: int) -> list[int]:
    """Return the new tokens: at most `limit` of them, ending with `eos` if it comes."""
    new: list[int] = []
    for _ in range(limit):
        new.append(next_token(prompt + new))
        if new[-1] == eos:
            break
    return new


def causal_mask(cached: int, new: int) -> list[list[int]]:
    """Return `new` rows of `cached + new` columns: 1 where the row's token may look, else 0."""
    return [[int(key <= cached + row) for key in range(cached + new)] for row in range(new)]


GREEDY_DECODE = Exercise(
    lesson=1,
    solution=greedy_decode,
    imports="from collections.abc import Callable",
    task="""
    **Write the decoding loop.** `next_token(tokens)` plays the model: give it every token so far, and it returns the
    most likely next one. Keep asking until it returns `eos`, the end-of-sequence token, or until you have `limit` new
    tokens. Return only the new tokens, with the `eos` if it came.

    The check uses two toy models. `count_up` returns the last token plus one, and `add_up` the sum of all the tokens.
    Both keep only the last digit.
    """,
    hints=(
        "Collect the new tokens in a list of their own. The model's input is the prompt plus that list.",
        "Loop at most `limit` times. Append the token first, then test whether it is `eos`.",
    ),
    example=(count_up, [1, 2], 5, 8),
    cases=tuple(product((count_up, add_up), ([1], [1, 2], [4, 1, 2]), (3, 4, 9), (1, 2, 5)))
    + ((count_up, [1, 2], 5, 0),),
    mistakes=(
        Mistake(
            "The `eos` token is missing. The model did generate it, so append it before you stop.",
            lambda model, prompt, eos, limit: [t for t in greedy_decode(model, prompt, eos, limit) if t != eos],
        ),
        Mistake(
            "The prompt is in your result. Return only the tokens that the loop added.",
            lambda model, prompt, eos, limit: prompt + greedy_decode(model, prompt, eos, limit),
        ),
        Mistake(
            "The prompt uses up your limit. `limit` counts new tokens only.",
            lambda model, prompt, eos, limit: greedy_decode(model, prompt, eos, limit - len(prompt)),
        ),
        Mistake(
            "The loop runs on past `eos`. Stop as soon as the model returns it.",
            lambda model, prompt, eos, limit: greedy_decode(model, prompt, -1, limit),
        ),
        Mistake(
            "The model sees the same input at every step. Feed each new token back in.",
            lambda model, prompt, eos, limit: greedy_decode(lambda _: model(prompt), prompt, eos, limit),
        ),
    ),
)

CAUSAL_MASK = Exercise(
    lesson=1,
    solution=causal_mask,
    task="""
    **Write the causal mask.** The KV cache holds the keys and values of `cached` earlier tokens, and this pass feeds
    `new` more. The mask has a row for each new token and a column for every token, cached ones first. Put 1 where the
    row's token may look at the column's token, and 0 elsewhere. A token sees itself and everything before it.
    """,
    hints=("Row 0 is not token 0. Which token is it?", "Row `i` is token `cached + i`, and sees columns up to that."),
    example=(2, 3),
    cases=tuple(product(range(5), range(1, 5))),
    mistakes=(
        Mistake(
            "The triangle starts in column 0, as if the cache were empty. Row `i` is token `cached + i`.",
            lambda cached, new: [[int(key <= row) for key in range(cached + new)] for row in range(new)],
        ),
        Mistake(
            "A token cannot see itself. The diagonal belongs to the mask: use `<=`, not `<`.",
            lambda cached, new: [[int(key < cached + row) for key in range(cached + new)] for row in range(new)],
        ),
        Mistake(
            "The cached tokens have rows. They are not fed again, so they are only columns.",
            lambda cached, new: causal_mask(0, cached + new),
        ),
        Mistake(
            "The cached tokens have no columns. New tokens still look at them: that is what the cache is for.",
            lambda cached, new: causal_mask(0, new),
        ),
    ),
)

EXERCISES = (GREEDY_DECODE, CAUSAL_MASK)
