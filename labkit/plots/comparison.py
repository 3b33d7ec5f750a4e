"""Runs side by side, one bar each."""

import math
import textwrap
from collections.abc import Mapping, Sequence
from typing import Any

from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from labkit.data.task import Task
from labkit.errors import LabkitError, expect, unknown
from labkit.foundation.results.quality import Quality
from labkit.foundation.results.run import Run
from labkit.plots.style import (
    BLUE,
    GREY,
    INK,
    RED,
    SMALL,
    Picture,
    bar_look,
    expect_runs,
    legend,
    mark_estimates,
    tidy,
)

AXES = {  # a chart's title, its unit, and the name of its figure
    "time": ("Time", "seconds", "seconds"),
    "tokens": ("Tokens computed", "tokens", "tokens_computed"),
    "first_token": ("Time to first token (TTFT)", "seconds, mean", "first_token_seconds"),
    "throughput": ("Throughput", "new tokens per second", "tokens_per_second"),
    "memory": ("Peak cache", "MB", "cache_megabytes"),
    "passes": ("Passes", "forward passes", "passes"),
    "rows": ("Rows at once", "most in one pass", "peak_rows"),
    "accuracy": ("Accuracy", "%, with 95% interval", "accuracy"),
    "agreement": ("Same tokens as the first", "% of rows", "agreement"),
    "drift": ("Drift from the first", "log-probability", "drift"),
    "weights": ("Weights", "MB", "weight_megabytes"),
    "perplexity": ("Perplexity", "lower is better", "quality"),
    "kl": ("KL divergence", "nats per token", "quality"),
    "top1": ("Top-1 agreement", "% of tokens", "quality"),
}
WORK = {"real tokens": (BLUE, ""), "pads": (GREY, "////"), "finished rows": (RED, "xxx")}
OF_TOKENS = ("accuracy", "agreement", "drift", "perplexity", "kl", "top1")  # an estimate changes none of these
ENDINGS = ("max_new_tokens", "stop", "stop_when", "eos_token_id")
DEFAULT = ("time", "tokens", "accuracy", "agreement")
WITH_QUALITY = ("weights", "throughput", "perplexity", "kl")


def figures(run: Run, task: Task | None, others: Sequence[Run]) -> dict[str, Any]:
    """A run's record, its accuracy, and how it compares with the first of `others` that ran the same prompts."""
    reference = reference_of(run, others)
    ends_differently = any(run.settings.get(name) != reference.settings.get(name) for name in ENDINGS)
    comparison = None if reference is run else run.compare(reference, common_length=ends_differently)
    is_reference = reference is run and any(o is not run and o.prompt_ids == run.prompt_ids for o in others)
    same_job = run.settings.get("max_new_tokens") == reference.settings.get("max_new_tokens")
    has_ratio = run.seconds and same_job and (comparison or is_reference)
    return run.record() | {
        "cache_megabytes": run.trace.peak_cache_bytes / 1e6,
        "weight_megabytes": size / 1e6 if (size := run.environment.get("weight_bytes")) else None,
        "speed-up": reference.seconds / run.seconds if has_ratio else None,
        "accuracy": task.score(run) if task and task.answers else None,
        "agreement": comparison,
        "drift": comparison.drift if comparison else None,
        "reference": reference,
        "uncompared": "the reference" if is_reference else "not compared",  # what to say in place of a comparison
    }


def reference_of(run: Run, others: Sequence[Run]) -> Run:
    return next(other for other in [*others, run] if other.prompt_ids == run.prompt_ids)


def latest(runs: Mapping[str, Run], most: int) -> dict[str, Run]:
    """The newest runs, each with its reference, so that leaving old ones out changes no comparison."""
    every, kept = list(runs.values()), set[int]()
    for run in reversed(every):
        with_it = kept | {id(run), id(reference_of(run, every))}
        if len(with_it) > most:
            break
        kept = with_it
    return {name: run for name, run in runs.items() if id(run) in kept}


def draw_comparison(
    runs: Mapping[str, Run],
    task: Task | Mapping[str, Task] | None = None,
    show: Sequence[str] | None = None,
    quality: Mapping[str, Quality] | None = None,
) -> Picture:
    """`show` picks the charts, from the keys of AXES. `task` gives the answers: one for all runs, or one by name.

    `quality` has the results of `labkit.quality`, under the names of the runs.
    """
    show = (DEFAULT if quality is None else WITH_QUALITY) if show is None else show
    for name in show:
        if name not in AXES:
            raise unknown("chart", name, AXES)
    expect_runs(runs)
    if not runs or not show:
        raise LabkitError("There is nothing to draw. Give at least one run and one chart.")
    expect("quality", reports := quality or {}, Mapping)
    for name, report in reports.items():
        expect(f"quality[{name!r}]", report, Quality)
        if name not in runs:
            raise unknown("run", name, map(str, runs))
    tasks = task if isinstance(task, Mapping) else dict.fromkeys(runs, task)
    rows: list[dict[str, Any]] = [
        figures(run, tasks.get(name), list(runs.values())) | {"quality": reports.get(name)}
        for name, run in runs.items()
    ]
    show = [name for name in show if name != "accuracy" or any(row[name] for row in rows)] or ["time"]
    columns = len(show) if len(show) <= 4 else 3
    lines = -(-len(show) // columns)
    names = [_label(str(name), run, runs) for name, run in runs.items()]
    height = 0.14 + 0.15 * max(name.count("\n") + 1 for name in names)
    first = rows[0]["reference"]
    has_one_reference = all(row["reference"] is first for row in rows)
    picture = Picture(lines * (0.85 + height * len(runs)) + 0.3 * ("tokens" in show))
    grid = list(picture.subplots(lines, columns, sharey=True, squeeze=False).flat)
    for axes, name in zip(grid, show, strict=False):
        _chart(axes, name, rows)
        title, unit, _ = AXES[name]
        if name == "agreement" and any(row[name] and row[name].shortened for row in rows):
            unit += "\n*on the common length"
        if AXES[name][2] == "quality":
            unit += ",\nwith 95% interval"
        if not has_one_reference:
            title = title.removesuffix(" as the first").removesuffix(" from the first")
        tidy(axes, x=unit)
        axes.set_title(title, loc="left", fontsize=SMALL, color=INK)
    for axes in grid[len(show) :]:
        axes.set_visible(False)
    grid[0].set_yticks(range(len(runs)), names)
    grid[0].set_ylim(len(runs) - 0.5, -0.5)
    if "tokens" in show:
        present = [any(row[name] for row in rows) for name in ("tokens_computed", "pad_tokens", "wasted_tokens")]
        legend(picture, {name: look for (name, look), has in zip(WORK.items(), present, strict=True) if has})
    mark_estimates(picture, runs.values())
    return picture


def _label(name: str, run: Run, runs: Mapping[str, Run]) -> str:
    """Its name, and under that what a reader must know. A reference is named unless it is the first run."""
    among_measured = run.estimated and not all(other.estimated for other in runs.values())
    words = [word for word, holds in (("lossy", run.lossy), ("estimated", among_measured)) if holds]
    reference = reference_of(run, list(runs.values()))
    if reference is not run and reference is not next(iter(runs.values())):
        other = next(str(key) for key, each in runs.items() if each is reference)
        words.append(f"against {other if len(other) <= 11 else other[:10] + '…'}")
    return textwrap.fill(name, 28, max_lines=3) + (f"\n({', '.join(words)})" if words else "")


def _chart(axes: Axes, name: str, rows: list[dict[str, Any]]) -> None:
    ends = []
    for y, row in enumerate(rows):
        value, label = _value(name, row)
        end = value
        if name == "tokens":
            pads, wasted, left = row["pad_tokens"], row["wasted_tokens"], 0.0
            for part, look in zip((value - pads - wasted, pads, wasted), WORK.values(), strict=True):
                axes.barh(y, part, 0.62, left, **bar_look(*look, row["estimated"]))
                left += part
        else:
            axes.barh(y, value, 0.62, **bar_look(BLUE, "", row["estimated"] and name not in OF_TOKENS))
        if interval := _interval(name, row):
            low, end = interval
            axes.plot([low, end], [y, y], color=INK, marker="|", linewidth=1)
        axes.annotate(label, (end, y), (3, 0), textcoords="offset points", va="center", fontsize=SMALL, color=INK)
        ends.append(end)
    if name in ("accuracy", "agreement", "top1"):
        axes.set(xlim=(0, 145), xticks=(0, 50, 100))
    else:
        axes.set_xlim(0, (max(ends) or 1) * (2.2 if name == "time" else 1.55))
        axes.xaxis.set_major_locator(MaxNLocator(3))


def _interval(name: str, row: dict[str, Any]) -> list[float]:
    if name == "accuracy":
        return [100 * bound for bound in row[name].interval] if row[name] else []
    bounds = row["quality"].intervals.get(name, []) if row["quality"] and AXES[name][2] == "quality" else []
    return [bound * (100 if name == "top1" else 1) for bound in bounds if math.isfinite(bounds[-1])]


def _value(name: str, row: dict[str, Any]) -> tuple[float, str]:
    value = row[AXES[name][2]]
    if AXES[name][2] == "quality":
        if (value := getattr(value, name, None)) is None or not math.isfinite(value):
            return 0, "not scored" if value is None else "infinite"
        if value >= 1e5:
            return value, f"{value:.0e}"
        if name == "top1":
            return 100 * value, f"{value:.0%}"
        if name == "kl" and value < 1:
            return value, f"{value:.2g}" if value >= 1e-4 else "under 0.0001" if value else "0"
    if name == "accuracy":
        return (
            (100 * value.rate, f"{value.rate:.0%}" if value.correct else f"0 of {value.total}")
            if value
            else (0, "no answers")
        )
    if value is None:
        return 0, row["uncompared"] if name in OF_TOKENS else "none"
    if name == "agreement":
        total = len(value.first_difference)
        return 100 * value.agreeing / max(total, 1), f"{value.agreeing}/{total}{'*' if value.shortened else ''}"
    if name == "time":
        return value, f"{value:.3g}" + (f" ({row['speed-up']:.1f}×)" if row["speed-up"] else "")
    if name == "drift":
        return value, "under 0.001" if value < 1e-3 else f"{value:.2g}"
    return value, f"{value:,.0f}" if value >= 100 or isinstance(value, int) else f"{value:.3g}"
