"""Who ran when: the batches of a run, and each row's passes."""

from collections import defaultdict
from collections.abc import Mapping

from matplotlib.ticker import MaxNLocator

from labkit.foundation.results.run import Run
from labkit.plots.style import (
    BLUE,
    GREEN,
    GREY,
    INK,
    ORANGE,
    RED,
    Picture,
    bar_look,
    fill,
    legend,
    mark_estimates,
    tidy,
)
from labkit.textbook.caches.store import SHARED_ROW

STATES = {"waiting": ("white", "...."), "prefill": (BLUE, "////"), "useful": (GREEN, ""), "wasted": (RED, "xxx")}
PREEMPTED = {"preempted": (ORANGE, "||||")}
MAX_ROWS = 32
MAX_SEPARATE_PASSES = 80  # more would be all outline


def draw_batches(run: Run) -> Picture:
    """Each prefill pass as the rectangle that the model got."""
    passes = [pass_ for pass_ in run.trace if pass_.kind == "prefill"]
    picture = Picture(3.4)
    axes, top = picture.subplots(), 0.0
    ticks = []
    for pass_ in passes:
        counts = [feed.count for feed in pass_.feeds]
        pads, places = [0 if pass_.packed else pass_.width - n for n in counts], [top + i for i in range(len(counts))]
        axes.barh(places, pads, 1, **fill(GREY, "////"))
        axes.barh(places, counts, 1, pads, **fill(BLUE))
        ticks.append(top + (len(counts) - 1) / 2)
        top += len(counts) + 0.8
    stride = len(ticks) // 12 + 1
    axes.set_yticks(ticks[::stride], [f"batch {number}" for number in range(len(ticks))][::stride])
    axes.invert_yaxis()
    pads_fed, fed = sum(pass_.pad_tokens for pass_ in passes), sum(pass_.tokens_computed for pass_ in passes)
    title = f"{len(passes)} batches, one line per prompt. Pads are {pads_fed / max(fed, 1):.0%} of the {fed:,} tokens."
    tidy(axes, title, "tokens")
    legend(picture, {"prompt": (BLUE, ""), "pad": (GREY, "////")})
    mark_estimates(picture, [run])
    return picture


def draw_timeline(runs: Mapping[str, Run], in_seconds: bool = False) -> Picture:
    """Rows against passes, or against time, with one chart for each run."""
    rows = min(max(len(run.texts) for run in runs.values()), MAX_ROWS)
    picture = Picture(0.7 + len(runs) * (0.42 + min(max(0.13 * rows, 0.6), 1.7)))
    charts = picture.subplots(len(runs), 1, sharex=True, squeeze=False)[:, 0]
    for axes, (name, run) in zip(charts, runs.items(), strict=True):
        for (row, state), spans in _spans(run, in_seconds).items():
            if row < rows:
                colour, hatch = (STATES | PREEMPTED)[state]
                axes.broken_barh(spans, (row - 0.4, 0.8), **bar_look(colour, hatch, run.estimated))
        facts = f"{len(run.trace)} passes, {run.trace.wasted_tokens} wasted tokens, "
        facts += f"{run.trace.preemptions} preemptions, " if run.trace.preemptions else ""
        facts += f"{run.seconds:.2f} s{' (estimated)' if run.estimated else ''}"
        facts += f"; the first {rows} of {len(run.texts)} rows" if len(run.texts) > rows else ""
        tidy(axes, f"{name}: {facts}", "", "row")
        axes.set_ylim(rows - 0.4, -0.6)
        axes.yaxis.set_major_locator(MaxNLocator(4, integer=True))
    charts[-1].set_xlabel("seconds" if in_seconds else "pass", fontsize=9, color=INK)
    charts[-1].set_xlim(left=0)
    legend(picture, STATES | (PREEMPTED if any(run.trace.preemptions for run in runs.values()) else {}))
    mark_estimates(picture, runs.values())
    return picture


def _spans(run: Run, in_seconds: bool) -> dict[tuple[int, str], list[tuple[float, float]]]:
    spans: dict[tuple[int, str], list[tuple[float, float]]] = defaultdict(list)
    started: set[int] = set()
    out_since: dict[int, float] = {}  # of the preempted rows
    for number, pass_ in enumerate(run.trace):
        begin, length = (pass_.started, pass_.seconds) if in_seconds else (number, 1)
        out_since = dict.fromkeys(pass_.preempted, begin) | out_since
        for feed in pass_.feeds if pass_.model == "target" else ():
            if feed.row == SHARED_ROW or feed.row >= MAX_ROWS:
                continue
            if feed.row not in started:
                started.add(feed.row)
                arrival = run.arrivals[feed.row]
                since = arrival if in_seconds else sum(earlier.started < arrival for earlier in run.trace[:number])
                spans[feed.row, "waiting"] += [(since, begin - since)] * (begin > since)
            if (since := out_since.pop(feed.row, begin)) < begin:
                spans[feed.row, "preempted"].append((since, begin - since))
            state = "wasted" if feed.wasted else "prefill" if feed.prefills else "useful"
            own = spans[feed.row, state]
            if len(run.trace) > MAX_SEPARATE_PASSES and own and begin - sum(own[-1]) < length / 2:
                own[-1] = (own[-1][0], begin + length - own[-1][0])
            else:
                own.append((begin, length))
    return spans
