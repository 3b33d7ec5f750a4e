"""Lesson 7: stopping and continuous batching."""

from collections.abc import Callable
from itertools import product

from labkit.exercises.exercise import Exercise, Mistake

Stop = tuple[int, str] | None


def find_stop(pieces: list[str], stops: list[str]) -> tuple[int, str] | None:
    """Return `(tokens generated, text before the stop)`, or None if no stop string appears."""
    text = ""
    for count, piece in enumerate(pieces, start=1):
        text += piece
        starts = [text.find(stop) for stop in stops if stop in text]
        if starts:
            return count, text[: min(starts)]
    return None


def count_passes(lengths: list[int], places: int) -> int:
    """Return how many passes continuous batching needs to finish every row."""
    free_at = [0] * places  # the pass after which each place is free
    for length in lengths:
        first = free_at.index(min(free_at))
        free_at[first] += length
    return max(free_at)


def _within_one_token(pieces: list[str], stops: list[str]) -> Stop:
    for index, piece in enumerate(pieces):
        if found := find_stop([piece], stops):
            return index + 1, "".join(pieces[:index]) + found[1]
    return None


def _only_at_the_end(pieces: list[str], stops: list[str]) -> Stop:
    for count in range(1, len(pieces) + 1):
        text = "".join(pieces[:count])
        if lengths := [len(stop) for stop in stops if text.endswith(stop)]:
            return count, text[: -max(lengths)]
    return None


def _cut_with(cut: Callable[[str, list[str]], str]) -> Callable[[list[str], list[str]], Stop]:
    """A `find_stop` that stops on the right token, then lets `cut(text, stops found)` choose the text."""

    def finder(pieces: list[str], stops: list[str]) -> Stop:
        found = find_stop(pieces, stops)
        if found is None:
            return None
        text = "".join(pieces[: found[0]])
        return found[0], cut(text, [stop for stop in stops if stop in text])

    return finder


_PIECES = (
    ["a", "b"],
    ["a", "END"],
    ["aE", "ND"],
    ["a", "ENDb"],
    ["END", "a", "b"],
    ["xE", "N", "Dy"],
    ["a", "EN", "b"],
    ["a", "b#END", "c"],
    ["E", "E", "ND", "#"],
    ["a", "END", "b", "END"],
)

FIND_STOP = Exercise(
    lesson=7,
    solution=find_stop,
    task="""
    **Catch the stop string.** `pieces` holds the text of each token that a row would generate, in order. The row stops
    at the first token that completes any string in `stops`. A stop can span several tokens, and can end in the middle
    of one. Return how many tokens were generated, that one included, and the text before the stop. If that token
    completes several stops, cut at the one that starts earliest. Return `None` if the row never stops.
    """,
    hints=(
        "Add one piece at a time to a growing text, and search the text, not the piece.",
        "Collect `text.find(stop)` for every stop that is in the text, and cut at the smallest.",
    ),
    example=(["Hi", " E", "ND.", " Bye"], ["END"]),
    cases=tuple(product(_PIECES, (["END"], ["END", "#"], ["#", "END"], ["ND", "END"], ["N", "ENDy"]))),
    parts=("tokens", "text"),
    mistakes=(
        Mistake("You search each token by itself, and miss a stop that spans two of them.", _within_one_token),
        Mistake("You test only the end of the text, but a stop can end in the middle of a token.", _only_at_the_end),
        Mistake(
            "You cut at the first stop in the list. The one that starts earliest in the text wins.",
            _cut_with(lambda text, found: text[: text.find(found[0])]),
        ),
        Mistake("The stop is still in your text. Cut just before it.", _cut_with(lambda text, found: text)),
    ),
)

COUNT_PASSES = Exercise(
    lesson=7,
    solution=count_passes,
    task="""
    **Count the passes.** A batch has room for `places` rows, and row `i` needs `lengths[i]` passes, its prefill
    included. Rows wait in the order given. With *continuous batching*, when a row finishes, the next waiting row takes
    its place in the very next pass. Return the number of passes until every row is done.
    """,
    hints=(
        "You need not simulate each pass. For each place, keep the time at which it becomes free.",
        "Each row goes to the place that is free first. The answer is the latest of those times.",
    ),
    example=([5, 1, 2, 2], 2),
    cases=tuple((list(rows), places) for n in (2, 3) for rows in product((1, 2, 5), repeat=n) for places in (1, 2, 3))
    + (([5, 1, 2, 2], 2), ([1, 4, 1, 1, 3, 2], 3)),
    mistakes=(
        Mistake(
            "Each batch waits for its slowest row. That is static batching: here a free place is filled at once.",
            lambda lengths, places: sum(max(lengths[i : i + places]) for i in range(0, len(lengths), places)),
        ),
        Mistake(
            "You spread the work evenly over the places, but a row's tokens come one after another, in one place.",
            lambda lengths, places: -(-sum(lengths) // places),
        ),
        Mistake(
            "You deal the rows to the places in turn. The next row takes whichever place is free first.",
            lambda lengths, places: max(sum(lengths[place::places]) for place in range(places)),
        ),
        Mistake(
            "You start the longest rows first. An engine cannot: it learns a row's length only when the row stops.",
            lambda lengths, places: count_passes(sorted(lengths, reverse=True), places),
        ),
    ),
)

EXERCISES = (FIND_STOP, COUNT_PASSES)
