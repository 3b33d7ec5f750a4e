"""A server at work: its memory and its queue over time, and the tree of a prefix cache."""

from bisect import bisect_right
from collections.abc import Mapping
from typing import Any

from matplotlib.patches import Rectangle
from matplotlib.ticker import MaxNLocator

from labkit.errors import LabkitError
from labkit.foundation.results.run import Run
from labkit.plots.charts import draw_curves
from labkit.plots.style import BLUE, FAINT, GREEN, INK, SERIES, WRONG, Picture, fill, legend, mark_estimates, tidy

MAX_BRANCHES = 16
NODES = {"held, not reused yet": (BLUE, ""), "↺ n: reused n times": (GREEN, ""), "✗ evicted": ("white", "....")}


def draw_load(run: Run) -> Picture:
    """The cache in use with each preemption, and how many requests run and wait."""
    passes = run.trace.of("target")
    if not passes:
        raise LabkitError("This run has no passes to draw.")
    picture, times = Picture(4.0), [pass_.started for pass_ in passes]
    memory, queue = picture.subplots(2, 1, sharex=True)
    used = [pass_.cache_bytes * pass_.cache_tokens / max(pass_.cache_tokens + pass_.cache_free, 1) for pass_ in passes]
    limit = run.settings.get("memory_limit")
    unit, name = (1e9, "GB") if (limit or max(used)) >= 1e9 else (1e6, "MB")
    memory.plot(times, [size / unit for size in used], color=SERIES[0][0], linewidth=1.2, label="in use")
    if limit:
        memory.axhline(limit / unit, color=FAINT, linestyle="--", linewidth=1, label="limit")
    if tight := [(pass_.started, size / unit) for pass_, size in zip(passes, used, strict=True) if pass_.preempted]:
        memory.plot(
            *zip(*tight, strict=True), "v", color=WRONG, markersize=5, label=f"{run.trace.preemptions} preemptions"
        )
    tidy(memory, "The cache", "", name)
    arrived = sorted(arrival for arrival, ids in zip(run.arrivals, run.token_ids, strict=True) if ids)
    ends = sorted(arrival + own[-1] for arrival, own in zip(run.arrivals, run.token_times(), strict=True) if own)
    running = [len({row for row in pass_.rows if row >= 0}) for pass_ in passes]
    present = [bisect_right(arrived, time) - bisect_right(ends, time + 1e-9) for time in times]
    waiting = [max(there - busy, 0) for there, busy in zip(present, running, strict=True)]
    for (label, counts), (colour, _, dashes) in zip(
        {"in the pass": running, "waiting": waiting}.items(), SERIES, strict=False
    ):
        queue.plot(times, counts, color=colour, linestyle=dashes, linewidth=1.2, label=label)
    tidy(queue, "Requests", "seconds", "requests")
    queue.yaxis.set_major_locator(MaxNLocator(4, integer=True))
    for axes in (memory, queue):
        axes.set_ylim(bottom=0)
        axes.legend(frameon=False, fontsize=9, loc="center left", bbox_to_anchor=(1, 0.5))
    mark_estimates(picture, [run])
    return picture


def draw_latencies(runs: Mapping[float, Run]) -> Picture:
    """What the users feel and what the server gets through, by the requests a second."""
    found = [run.latency() for run in runs.values()]
    charts = {
        "time to first token (ms)": {
            "median": [1e3 * each.first_token_median for each in found],
            "99th percentile": [1e3 * each.first_token_p99 for each in found],
        },
        "time between tokens (ms)": {
            "median": [1e3 * each.between_tokens_median for each in found],
            "99th percentile": [1e3 * each.between_tokens_p99 for each in found],
        },
        "throughput (tokens a second)": {"all rows": [each.tokens_per_second for each in found]},
    }
    if any(run.estimated for run in runs.values()):
        charts = {label.replace(" (", ",\nestimated ("): series for label, series in charts.items()}
    picture = draw_curves(list(runs), "requests a second", charts, log_x=True, log_y=True)
    mark_estimates(picture, runs.values())
    return picture


def draw_prefix_tree(cache: Any) -> Picture:
    """A `PrefixCache`: each line is a branch, which goes on from the box above its left end."""
    branches = sorted(cache.branches(), key=lambda branch: branch[0])
    if not branches:
        raise LabkitError("The prefix cache is empty. Pass it to generate as prefix= first.")
    lines, last, placed = -1, list[int](), []
    for tokens, start, hits in branches:
        lines += not (last and tokens[:start] == last)  # a first child stays on its parent's line
        placed.append((tokens, start, hits, lines))
        last = tokens
    placed = [node for node in placed if node[3] < MAX_BRANCHES]
    height, widest = placed[-1][3] + 1, max(len(node[0]) for node in placed)
    picture, tokenizer = Picture(1.3 + 0.46 * height), cache.model.tokenizer
    axes = picture.subplots()
    for tokens, start, hits, line in placed:
        look = list(NODES.values())[2 if hits is None else int(hits > 0)]
        axes.add_patch(Rectangle((start, line - 0.4), len(tokens) - start, 0.8, **fill(*look)))
        above = [y for others, _, _, y in placed if y < line and start and others == tokens[: len(others)]]
        if above:
            axes.plot([start, start], [max(above) + 0.4, line + 0.4], color=INK, linewidth=1.2)
        room = int(125 * (len(tokens) - start) / widest)  # characters
        text = " ".join((tokenizer.decode(tokens[start:], skip_special_tokens=True) if tokenizer else "").split())
        state = "✗" if hits is None else f"↺ {hits}" if hits else ""
        words = [text if len(text) <= room else text[: room - 1] + "…"] if room > 5 and text else []
        label = "\n".join([*words, *([state] if state and room > 2 else [])])
        backing = {"facecolor": "white", "edgecolor": "none", "pad": 1} if hits is None else None
        axes.text((start + len(tokens)) / 2, line, label, ha="center", va="center", fontsize=9, color=INK, bbox=backing)
    axes.set(xlim=(0, widest * 1.01), ylim=(height - 0.5, -0.5), yticks=[])
    more = f" (the first {MAX_BRANCHES} branches)" if lines >= MAX_BRANCHES else ""
    tidy(axes, f"{cache}{more}", "tokens from the start of the text")
    legend(picture, NODES)
    return picture
