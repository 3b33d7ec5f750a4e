"""Whether the parts of a saved run fit together. One that does not would load, and fail when it is used."""

from collections.abc import Iterable, Iterator
from typing import Any

from labkit.textbook.caches.store import SHARED_ROW
from labkit.textbook.passes import Pass
from labkit.textbook.row import Feed

NUMBER = (int, float)
BY_ROW: dict[str, Any] = {"texts": str, "finish_reasons": str, "arrivals": NUMBER}
LISTS_BY_ROW: dict[str, Any] = {"token_ids": int, "prompt_ids": int, "logprobs": NUMBER, "beams": dict}
SINGLE: dict[str, Any] = {"seconds": NUMBER, "settings": dict, "environment": dict, "estimated": bool}


def flaws(run: dict[str, Any]) -> Iterator[str]:
    """`run` holds the fields of a `Run`. Only the first flaw can be relied on."""
    for name, kind in SINGLE.items():
        if not isinstance(run[name], kind):
            yield f"{name} has the wrong type"
    for name, kind in (BY_ROW | {"lossy": str, "notes": str}).items():
        if not _list_of(kind, run[name]):
            yield f"{name} has the wrong type"
    for name, kind in LISTS_BY_ROW.items():
        if not isinstance(run[name], list) or not all(_list_of(kind, row) for row in run[name]):
            yield f"{name} has the wrong type"
    if not _all(str, [run["settings"].get("layout"), run["environment"].get("model"), *run["labels"].values()]):
        yield "its layout, its model's name or a label is missing"
    rows = len(run["texts"])
    for name in (*BY_ROW, *LISTS_BY_ROW):
        if len(run[name]) != rows:
            yield f"texts has {rows} rows, and {name} has {len(run[name])}"
    for row, (tokens, logprobs) in enumerate(zip(run["token_ids"], run["logprobs"], strict=True)):
        # A simulation has none, and an interrupt could leave the first release one short.
        if logprobs and len(logprobs) != len(tokens) and run["finish_reasons"][row] != "interrupted":
            yield f"row {row} has {len(tokens)} tokens and {len(logprobs)} log-probabilities"
    histories = {id(feed.history): feed.history for pass_ in run["trace"] for feed in pass_.feeds}
    if not all(_list_of(int, history) for history in histories.values()):
        yield "histories has the wrong type"
    for number, pass_ in enumerate(run["trace"]):
        if not _is_sound(pass_, rows):
            yield f"pass {number} does not fit the rows"


def _is_sound(pass_: Pass, rows: int) -> bool:
    return (
        _all(str, (pass_.layout, pass_.model))
        and _all(NUMBER, (pass_.started, pass_.seconds, pass_.cache_bytes, pass_.cache_tokens, pass_.cache_free))
        and _all(int, (pass_.columns, pass_.pad_id, pass_.sinks, pass_.window or 0, *pass_.rows, *pass_.preempted))
        and all(row == SHARED_ROW or 0 <= row < rows for row in pass_.rows)
        and all(map(_is_whole, pass_.feeds))
    )


def _is_whole(feed: Feed) -> bool:
    counts = (feed.known, feed.start, feed.count, feed.logits, feed.prompt_length, feed.shared, feed.gained)
    return (
        _all(int, (*counts, feed.accepted, *feed.draft))
        and min(counts) >= 0
        and feed.end <= min(feed.known, len(feed.history)) + len(feed.draft)
        and len(feed.positions) == feed.count
        and feed.gained <= len(feed.draft) + 1
        and _all(range, (feed.pads, feed.hidden))
    )


def _list_of(kind: Any, values: Any) -> bool:
    return isinstance(values, list) and _all(kind, values)


def _all(kind: Any, values: Iterable[Any]) -> bool:
    return all(isinstance(value, kind) for value in values)
