"""Lines and bars."""

from collections.abc import Mapping, Sequence
from itertools import cycle
from typing import Any

from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator, NullLocator

from labkit.bench.machine import Roofline
from labkit.foundation.results.run import Run
from labkit.plots.style import FAINT, FILLS, SERIES, Picture, bar_look, mark_estimates, says_estimate, tidy

Series = Mapping[str, Sequence[float]]


def draw_curves(
    x: Sequence[float], x_label: str, charts: Mapping[str, Series], log_x: bool = False, log_y: bool = False
) -> Picture:
    """One chart for each entry of `charts`, whose key is the y label, and one line for each of its series."""
    picture = Picture(3.1)
    for axes, (y_label, series) in zip(picture.subplots(1, len(charts), squeeze=False)[0], charts.items(), strict=True):
        _lines(axes, {name: (x, values) for name, values in series.items()}, log_y, says_estimate(y_label))
        tidy(axes, "", x_label, y_label)
        if log_x:
            axes.set_xscale("log")
        _ticks(axes, x)
    return picture


def draw_pass_costs(runs: Mapping[str, Run]) -> Picture:
    picture = Picture(3.1)
    work, time = picture.subplots(1, 2)
    mark_estimates(picture, runs.values())
    runs = {f"{name} (estimated)" if run.estimated else name: run for name, run in runs.items()}
    _lines(work, {n: (range(len(r.trace)), [p.tokens_computed for p in r.trace]) for n, r in runs.items()})
    _lines(time, {n: (range(len(r.trace)), [p.seconds * 1e3 for p in r.trace]) for n, r in runs.items()})
    tidy(work, "Work", "pass", "tokens fed")
    tidy(time, "Time", "pass", "milliseconds")
    for axes in (work, time):
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    return picture


def draw_chunk_costs(runs: Sequence[Run], peak_bytes: Sequence[int]) -> Picture:
    """Runs of one prompt with different chunk sizes, and the most that each one's tensors held."""
    waits = {f"{len(runs[0].prompt_ids[0]):,} tokens": [run.first_token_seconds()[0] or 0 for run in runs]}
    memory = {
        "cache and activations": [size / 1e6 for size in peak_bytes],
        "cache alone": [run.trace.peak_cache_bytes / 1e6 for run in runs],
    }
    charts = {"time to first token (s)": waits, "peak memory (MB)": memory}
    return draw_curves([run.settings["chunk_size"] for run in runs], "chunk size (tokens)", charts, log_x=True)


def draw_roofline(roof: Roofline, measured: Mapping[int, float], published: Mapping[int, float]) -> Picture:
    """`measured`: seconds per decode pass, by rows. `published`: the seconds of GPT-J on an RTX 3090, by rows."""
    picture = Picture(3.4)
    time, relative = picture.subplots(1, 2)
    rows, first = list(measured), next(iter(measured.values()))
    fine = sorted({*rows, min(max(roof.knee, rows[0]), rows[-1])})
    limit = [roof.pass_seconds(n, n) * 1e3 for n in fine]
    _lines(
        time,
        {"measured": (rows, [s * 1e3 for s in measured.values()]), "roofline (an estimate)": (fine, limit)},
        log=True,
    )
    if rows[0] <= roof.knee <= rows[-1]:
        time.axvline(roof.knee, color=FAINT, linewidth=0.8)
        place = (roof.knee, 0.97)
        time.annotate(" knee", place, xycoords=("data", "axes fraction"), va="top", fontsize=9, color=FAINT)
    theirs = [seconds / next(iter(published.values())) for seconds in published.values()]
    series = {"this machine": (rows, [s / first for s in measured.values()])}
    _lines(relative, series | {"GPT-J on an RTX 3090 (published)": (list(published), theirs)})
    tidy(time, "One decode pass", "rows in the batch", "milliseconds")
    tidy(relative, "Against one row", "rows in the batch", "time / time of one row")
    for axes in (time, relative):
        axes.set_xscale("log")
        _ticks(axes, rows)
    return picture


def draw_bars(categories: Sequence[str], series: Series, y_label: str, title: str = "") -> Picture:
    picture = Picture(3.0)
    axes, width = picture.subplots(), 0.8 / len(series)
    for number, ((name, values), look) in enumerate(zip(series.items(), cycle(FILLS))):
        places = [i - 0.4 + (number + 0.5) * width for i in range(len(categories))]
        bars = axes.bar(places, values, width, label=name, **bar_look(*look, says_estimate(name + y_label)))
        axes.bar_label(bars, [f"{v:,.0f}" if v >= 100 else f"{v:.3g}" for v in values], fontsize=9)
    axes.set_xticks(range(len(categories)), categories)
    axes.margins(y=0.12)
    tidy(axes, title, "", y_label)
    if len(series) > 1:
        picture.legend(loc="outside lower center", ncols=len(series), frameon=False, fontsize=9)
    return picture


def _lines(
    axes: Axes,
    series: Mapping[str, tuple[Sequence[float], Sequence[float]]],
    log: bool = False,
    estimated: bool = False,
) -> None:
    for (name, (x, y)), (colour, marker, dashes) in zip(series.items(), cycle(SERIES)):
        look: dict[str, Any] = {"linestyle": dashes, "markersize": 4}
        if estimated or says_estimate(name):  # hollow and thin
            look |= {"markerfacecolor": "white", "markersize": 6, "linewidth": 0.9}
        axes.plot(x, y, color=colour, marker=marker, label=name, **look)
    if log:
        axes.set_yscale("log")
        few_decades = axes.get_ylim()[1] < 300 * axes.get_ylim()[0]
        axes.yaxis.set_major_formatter("{x:,g}")
        axes.yaxis.set_minor_formatter(lambda y, _: f"{y:,g}" if few_decades and f"{y:e}"[0] in "25" else "")
    else:
        axes.set_ylim(0, axes.get_ylim()[1] * 1.25)
    axes.legend(frameon=False, fontsize=9)


def _ticks(axes: Axes, x: Sequence[float]) -> None:
    axes.set_xticks(x, [f"{value:,g}" for value in x])
    axes.xaxis.set_minor_locator(NullLocator())
