"""Runs as versioned JSON. docs/saved-runs.md describes the format."""

import json
import os
from collections.abc import Iterator
from dataclasses import fields
from pathlib import Path
from typing import Any

from labkit.errors import LabkitError
from labkit.foundation.files import existing_path, write_atomically
from labkit.foundation.image_tokens import marks_of, put_marks
from labkit.foundation.results.trace import Trace
from labkit.textbook.caches.store import SHARED_ROW
from labkit.textbook.passes import Pass
from labkit.textbook.row import Feed

FORMAT = "labkit-run"
VERSION = 3
MAX_BYTES = 1 << 30


def as_path(given: object, what: str = "A saved run", example: str = "run.json") -> Path:
    if not isinstance(given, str | os.PathLike) or "\0" in str(given):
        raise LabkitError(f"{what} needs the name of a file, such as {example!r}, not {given!r:.80}.")
    return Path(os.path.expanduser(given))


def save(run: dict[str, Any], path: Path) -> None:
    """`run` holds the fields of a `Run`."""
    # Feeds share their row's list of tokens. Writing it once keeps the file linear in the run's length.
    histories = histories_of(run["trace"])
    numbers = {key: number for number, key in enumerate(histories)}
    trace = [
        _plain(pass_) | {"feeds": [_plain(feed) | {"history": numbers[id(feed.history)]} for feed in pass_.feeds]}
        for pass_ in run["trace"]
    ]
    document = {"format": FORMAT, "version": VERSION, **run, "trace": trace, "histories": [*histories.values()]}
    if any(marks := [marks_of(history) for history in histories.values()]):
        document["images"] = marks
    write_atomically(path, json.dumps(document, separators=(",", ":")).encode())


def load(path: Path, names: list[str]) -> dict[str, Any]:
    """The fields of a `Run` with these names."""
    try:
        path = existing_path(path)
        if path.stat().st_size > MAX_BYTES:
            raise LabkitError(f"{path.name} is larger than 1 GiB, the limit for a saved run.")
        document = json.loads(path.read_bytes())  # given bytes, json detects a BOM and UTF-16
    except OSError as error:
        raise LabkitError(f"Cannot read {path}: {error.strerror}.") from None
    except (ValueError, RecursionError) as error:
        raise LabkitError(f"{path.name} is not JSON, or was cut short ({error}). Copy or save it again.") from None
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise LabkitError(f"{path.name} is not a saved labkit run. Write one with run.save(path).")
    if document.get("version") not in range(1, VERSION + 1):
        raise LabkitError(
            f"{path.name} has format version {document.get('version')!r}, and this labkit reads up to {VERSION}. "
            "Upgrade labkit."
        )
    try:
        run = _run(_migrated(document), names)
        flaw = next(_flaws(run), None)
    except (KeyError, IndexError, TypeError, ValueError, AttributeError, OverflowError) as error:
        flaw = repr(error)
    if flaw:
        raise LabkitError(f"{path.name} is damaged ({flaw}). Copy or save it again.")
    return run


def _migrated(document: dict[str, Any]) -> dict[str, Any]:
    """Version 1 knew no estimates. What an older pass lacks, its preemptions or its table map, is empty by default."""
    return {"estimated": False} | document if document["version"] == 1 else document


def _plain(record: Any) -> dict[str, Any]:
    values = {field.name: getattr(record, field.name) for field in fields(record)}
    return {name: {"range": [v.start, v.stop]} if isinstance(v, range) else v for name, v in values.items()}


def _run(document: dict[str, Any], names: list[str]) -> dict[str, Any]:
    def feed(saved: dict[str, Any]) -> Feed:
        values: dict[str, Any] = {k: range(*v["range"]) if isinstance(v, dict) else v for k, v in saved.items()}
        return Feed(**values | {"history": document["histories"][saved["history"]]})

    for history, marks in zip(document["histories"], document.get("images", ()), strict=False):
        put_marks(history, marks)
    values = {name: document[name] for name in names}
    values["trace"] = Trace(Pass(**pass_ | {"feeds": [feed(f) for f in pass_["feeds"]]}) for pass_ in document["trace"])
    values["labels"] = {int(token): text for token, text in document["labels"].items()}
    return values


NUMBER = (int, float)
BY_ROW: dict[str, Any] = {  # [kind] is a list of that kind
    "texts": [str],
    "finish_reasons": [str],
    "arrivals": [NUMBER],
    "beams": [[dict]],
    "token_ids": [[int]],
    "prompt_ids": [[int]],
    "logprobs": [[NUMBER]],
}
SHAPES = BY_ROW | {
    "lossy": [str],
    "notes": [str],
    "seconds": NUMBER,
    "settings": dict,
    "environment": dict,
    "estimated": bool,
}


def _flaws(run: dict[str, Any]) -> Iterator[str]:
    """A run whose parts do not fit together would load, and fail when it is used. Only the first flaw is reliable."""
    yield from (f"{name} has the wrong type" for name, shape in SHAPES.items() if not _fits(run[name], shape))
    if not _fits([run["settings"].get("layout"), run["environment"].get("model"), *run["labels"].values()], [str]):
        yield "its layout, its model's name or a label is missing"
    rows = len(run["texts"])
    yield from (f"texts has {rows} rows, and {name} has {len(run[name])}" for name in BY_ROW if len(run[name]) != rows)
    for row, (tokens, logprobs) in enumerate(zip(run["token_ids"], run["logprobs"], strict=True)):
        # A simulation has none, and an interrupt could leave version 1 one short.
        if logprobs and len(logprobs) != len(tokens) and run["finish_reasons"][row] != "interrupted":
            yield f"row {row} has {len(tokens)} tokens and {len(logprobs)} log-probabilities"
    if not _fits(list(histories_of(run["trace"]).values()), [[int]]):
        yield "histories has the wrong type"
    yield from (f"pass {n} does not fit the rows" for n, pass_ in enumerate(run["trace"]) if not _is_sound(pass_, rows))


def histories_of(passes: list[Pass]) -> dict[int, list[int]]:
    """Each row's list of tokens, once, by its identity."""
    return {id(feed.history): feed.history for pass_ in passes for feed in pass_.feeds}


def _fits(value: Any, shape: Any) -> bool:
    if isinstance(shape, list):
        return isinstance(value, list | tuple) and all(_fits(item, shape[0]) for item in value)
    return isinstance(value, shape)


def _is_sound(pass_: Pass, rows: int) -> bool:
    return (
        _fits((pass_.layout, pass_.model), [str])
        and _fits((pass_.started, pass_.seconds, pass_.cache_bytes, pass_.cache_tokens, pass_.cache_free), [NUMBER])
        and _fits((pass_.columns, pass_.pad_id, pass_.sinks, pass_.window or 0, *pass_.rows, *pass_.preempted), [int])
        and all(row == SHARED_ROW or 0 <= row < rows for row in pass_.rows)
        and all(map(_is_whole, pass_.feeds))
        and _fits((pass_.memory_map, pass_.table_map), [[[[int]]]])
    )


def _is_whole(feed: Feed) -> bool:
    counts = (feed.known, feed.start, feed.count, feed.logits, feed.prompt_length, feed.shared, feed.gained)
    return (
        _fits((*counts, feed.accepted, *feed.draft), [int])
        and min(counts) >= 0
        and feed.end <= min(feed.known, len(feed.history)) + len(feed.draft)
        and len(feed.positions) == feed.count
        and feed.gained <= len(feed.draft) + 1
        and _fits((feed.pads, feed.hidden), [range])
    )
