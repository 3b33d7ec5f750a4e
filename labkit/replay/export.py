"""A run as the plain data that the player draws. trace.js reads it."""

from dataclasses import replace
from typing import Any

from labkit.foundation.image_tokens import ImageToken
from labkit.foundation.results.run import Run
from labkit.foundation.results.storage import histories_of
from labkit.foundation.results.trace import Trace
from labkit.plots.schedule import MAX_ROWS, spans_of
from labkit.textbook.passes import Pass
from labkit.textbook.row import Feed

MAX_NUMBERS = 400_000  # of one run, which is about 1.5 MB. Later passes are left out
# In this order, so that the names are not written again for every feed.
FEED = ("row", "known", "start", "count", "logits", "draft", "prompt_length", "shared", "wasted", "gained", "accepted")


def is_made_up(run: Run) -> bool:
    """A simulation's ids stand for nothing. A real run that was priced for a GPU keeps its own."""
    return run.estimated and not run.labels and not any(map(any, run.logprobs))


def first_part(run: Run) -> Run:
    """As many of its passes as a page can hold."""
    numbers, seen, has_ids = 0, set[int](), not is_made_up(run)
    for count, pass_ in enumerate(run.trace):
        new = {id(feed.history): len(feed.history) for feed in pass_.feeds if id(feed.history) not in seen}
        seen |= new.keys()
        numbers += sum(new.values()) if has_ids else 0
        numbers += 20 * (1 + len(pass_.feeds)) + 3 * sum(map(len, [*pass_.memory_map, *pass_.table_map]))
        if count and numbers > MAX_NUMBERS:
            return replace(run, trace=Trace(run.trace[:count]), seconds=pass_.started)
    return run


def export(name: str, run: Run, part: Run) -> dict[str, Any]:
    """Of `part`, the first passes of the run."""
    histories = histories_of(part.trace)
    numbers = {key: number for number, key in enumerate(histories)}
    ids = None if is_made_up(run) else [list(map(int, history)) for history in histories.values()]
    replies = [list(map(int, tokens)) for tokens in run.token_ids[:MAX_ROWS]]
    used = {token for tokens in [*(ids or ()), *replies] for token in tokens}
    used |= {token for pass_ in part.trace for feed in pass_.feeds for token in feed.draft}
    labels = {int(token): text for token, text in run.labels.items() if int(token) in used}
    labels |= {int(token): "[image]" for tokens in histories.values() for token in tokens if type(token) is ImageToken}
    return {
        "name": name,
        "remarks": _remarks(run, part),
        "estimated": run.estimated,
        "whole": part is run,
        "cache": run.settings.get("cache") if run.environment.get("keeps_keys", True) else "state",
        "block_size": run.settings["block_size"] if run.settings.get("cache") == "paged" else None,
        "tokens": sum(map(len, run.token_ids)),
        "progress": _progress(part),
        "rows": [
            {"reply": reply if ids else None, "length": len(reply), "reason": reason}
            for reply, reason in zip(replies, run.finish_reasons, strict=False)
        ],
        "labels": labels,
        "histories": ids,
        "spans": [[*key, *_times(*span)] for key, spans in spans_of(part, True).items() for span in spans],
        "feed_fields": [*FEED, "history", "pads", "hidden", "positions"],
        "passes": [_pass(pass_, numbers) for pass_ in part.trace],
    }


def _progress(run: Run) -> list[int]:
    """The new tokens so far, after each pass. Beams advance together, and may run on past the reply that wins."""
    missing, totals = list(map(len, run.token_ids)), [0]
    for pass_ in run.trace:
        gains = {feed.row: min(feed.gained, missing[feed.row]) for feed in pass_.feeds if feed.gained}
        for row, gained in gains.items():
            missing[row] -= gained
        totals.append(totals[-1] + sum(gains.values()))
    return totals[1:]


def _remarks(run: Run, part: Run) -> list[str]:
    model, hardware = run.environment["model"], run.environment.get("hardware", "unknown hardware")
    remarks = [f"{'Estimated, not measured' if run.estimated else 'Measured'}: {model} on {hardware}."]
    remarks += [f"Lossy: {reason}." for reason in run.lossy]
    if part is not run:
        remarks.append(f"Only the first {len(part.trace):,} of {len(run.trace):,} passes are shown.")
    if len(run.texts) > MAX_ROWS:
        remarks.append(f"The timeline has the first {MAX_ROWS} of {len(run.texts):,} rows.")
    if any(run.beams):
        remarks.append("Until a row ends, its text is that of one of its beams.")
    if run.environment.get("takes_positions") is False:
        remarks.append("This model is given no position_ids, and works them out itself.")
    return remarks


def _times(start: float, length: float) -> list[float]:
    """The start and the end, to a tenth of a microsecond."""
    return [round(start, 7), round(start + length, 7)]


def _pass(pass_: Pass, numbers: dict[int, int]) -> dict[str, Any]:
    started, ended = _times(pass_.started, pass_.seconds)
    facts = {"kind": "verify" if pass_.kind == "check" else pass_.kind, "started": started, "ended": ended}
    always = ("model", "layout", "pad_id", "cache_tokens", "cache_free")
    if_set = ("window", "sinks", "preempted", "memory_map", "table_map")
    facts |= {name: value for name in always + if_set if (value := getattr(pass_, name)) or name in always}
    return facts | {"feeds": [_feed(feed, numbers[id(feed.history)]) for feed in pass_.feeds]}


def _feed(feed: Feed, history: int) -> list[Any]:
    """Positions are left out where they are the usual ones."""
    ranges = [[columns.start, columns.stop] for columns in (feed.pads, feed.hidden)]
    is_usual = feed.positions == range(feed.start, feed.end)
    return [*(getattr(feed, name) for name in FEED), history, *ranges, *([] if is_usual else [list(feed.positions)])]
