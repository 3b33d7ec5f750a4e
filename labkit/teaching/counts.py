"""The work of several runs as a printed table. Unlike times, counts are the same on every machine."""

from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import Any

from labkit.errors import unknown
from labkit.foundation.results.run import Run

COUNTS: Mapping[str, Callable[[Run], float]] = MappingProxyType(
    {
        "passes": lambda run: len(run.trace.of("target")),
        "tokens": lambda run: run.trace.tokens_computed,
        "pads": lambda run: run.trace.pad_tokens,
        "wasted": lambda run: run.trace.wasted_tokens,
        "largest pass": lambda run: max((pass_.tokens_computed for pass_ in run.trace), default=0),
        "rows at once": lambda run: run.trace.peak_rows,
        "preemptions": lambda run: run.trace.preemptions,
        "cache MB": lambda run: run.trace.peak_cache_bytes / 1e6,
        "drafted": lambda run: run.trace.drafted_tokens,
        "accepted": lambda run: run.trace.accepted_tokens,
    }
)


def print_counts(runs: Mapping[Any, Run], *columns: str) -> None:
    """A line for each run. The last column counts the rows whose tokens equal those of the first run."""
    for name in columns:
        if name not in COUNTS:
            raise unknown("count", name, COUNTS)
    first = next(iter(runs.values()))
    lines = [["", *columns, *([] if first.estimated else ["same tokens"])]]
    for name, run in runs.items():
        same = [] if first.estimated else [f"{run.compare(first).agreeing}/{len(run.texts)}"]
        label = f"{name} (estimated)" if run.estimated else str(name)
        lines.append([label, *(f"{COUNTS[column](run):,.0f}" for column in columns), *same])
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for label, *cells in lines:
        print(label.ljust(widths[0]), *map(str.rjust, cells, widths[1:]), sep="   ")
