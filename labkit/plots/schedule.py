"""Who ran when: a run's batches, each row's passes, a server's queue, and the rounds of a draft."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Mapping

import numpy as np
from matplotlib.patches import Rectangle
from matplotlib.ticker import MaxNLocator

from labkit.errors import LabkitError
from labkit.foundation.results.run import Run
from labkit.plots.charts import draw_curves
from labkit.plots.style import (
    BLUE,
    FAINT,
    FILLS,
    GREEN,
    GREY,
    INK,
    ORANGE,
    PURPLE,
    RED,
    SERIES,
    WRONG,
    Picture,
    bar_look,
    expect_runs,
    fill,
    legend,
    mark_estimates,
    tidy,
    token_text,
    write,
)
from labkit.textbook.caches.store import SHARED_ROW
from labkit.textbook.passes import Pass
from labkit.textbook.row import Feed

STALLED = "decode, stalled by a prefill"
STATES = {
    "waiting": ("white", "...."),
    "prefill": (BLUE, "////"),
    "decode": (GREEN, ""),
    STALLED: (ORANGE, ".."),
    "drafting": ("white", "----"),
    "wasted": (RED, "xxx"),
    "preempted": (GREY, "||||"),
    "recomputed": (PURPLE, "\\" * 4),
}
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
    """Rows against passes, or against time, with one chart for each run. Only time can show a stall."""
    expect_runs(runs)
    rows = min(max(len(run.texts) for run in runs.values()), MAX_ROWS)
    picture = Picture(0.7 + len(runs) * (0.42 + min(max(0.2 * rows, 0.6), 1.7)))
    charts = picture.subplots(len(runs), 1, sharex=True, squeeze=False)[:, 0]
    drawn = set()
    for axes, (name, run) in zip(charts, runs.items(), strict=True):
        for (row, state), spans in spans_of(run, in_seconds).items():
            if row < rows and spans:
                drawn.add(state)
                outline = {"linewidth": 1.3} if state == STALLED else {}  # so that the length of each stall shows
                axes.broken_barh(spans, (row - 0.4, 0.8), **bar_look(*STATES[state], run.estimated) | outline)
        counts = {"passes": len(run.trace), "wasted tokens": run.trace.wasted_tokens}
        counts |= {"preemptions": run.trace.preemptions, "recomputed tokens": run.trace.recomputed_tokens}
        facts = "".join(f"{count:,} {what}, " for what, count in counts.items() if count)
        facts += f"{run.seconds:.2f} s{' (estimated)' if run.estimated else ''}"
        facts += f"; the first {rows} of {len(run.texts)} rows" if len(run.texts) > rows else ""
        tidy(axes, f"{name}: {facts}", "", "row")
        axes.set_ylim(rows - 0.4, -0.6)
        axes.set_yticks(range(0, rows, 1 if rows <= 8 else 4))
    charts[-1].set_xlabel("seconds" if in_seconds else "pass", fontsize=9, color=INK)
    charts[-1].set_xlim(left=0)
    if drawn:
        legend(picture, {state: look for state, look in STATES.items() if state in drawn})
    mark_estimates(picture, runs.values())
    return picture


def spans_of(run: Run, in_seconds: bool) -> dict[tuple[int, str], list[tuple[float, float]]]:
    """By row and state: the start and the length of each stretch that the row spends so."""
    spans: dict[tuple[int, str], list[tuple[float, float]]] = defaultdict(list)
    started: set[int] = set()
    out_since: dict[int, float] = {}  # of the preempted rows
    recomputed = run.trace.recomputed_by_feed()
    for number, pass_ in enumerate(run.trace):
        begin, length = (pass_.started, pass_.seconds) if in_seconds else (number, 1)
        out_since = dict.fromkeys(pass_.preempted, begin) | out_since
        for feed in pass_.feeds:
            if feed.row == SHARED_ROW or feed.row >= MAX_ROWS:
                continue
            if feed.row not in started:
                started.add(feed.row)
                arrival = run.arrivals[feed.row]
                since = arrival if in_seconds else sum(earlier.started < arrival for earlier in run.trace[:number])
                spans[feed.row, "waiting"] += [(since, begin - since)] * (begin > since)
            if (since := out_since.pop(feed.row, begin)) < begin:
                spans[feed.row, "preempted"].append((since, begin - since))
            state = "recomputed" if feed in recomputed else _state(feed, pass_, in_seconds)
            own = spans[feed.row, state]
            may_join = len(run.trace) > MAX_SEPARATE_PASSES and state != STALLED  # short stalls are not one long stall
            if may_join and own and begin - sum(own[-1]) < length / 2:
                own[-1] = (own[-1][0], begin + length - own[-1][0])
            else:
                own.append((begin, length))
    return spans


def _state(feed: Feed, pass_: Pass, in_seconds: bool) -> str:
    if pass_.model == "draft":
        return "drafting"
    if feed.wasted or feed.prefills:
        return "wasted" if feed.wasted else "prefill"
    return STALLED if in_seconds and any(other.prefills for other in pass_.feeds) else "decode"


def _empty_slots(run: Run) -> list[int]:
    """At each pass, the slots that rows hold and have not filled. A row counts from its first pass on."""
    settings, passes, feeds = run.settings, run.trace.of("target"), run.trace.feeds()
    ends = [0] * len(run.texts)  # of each row's reservation
    if settings.get("cache") == "static":
        limits = settings["max_new_tokens"]
        limits = limits if isinstance(limits, list) else [limits] * len(ends)
        ends = [settings["cache_capacity"] or len(ids) + n - 1 for ids, n in zip(run.prompt_ids, limits, strict=True)]
        shared = min((feed.shared for feed in feeds if feed.row != SHARED_ROW), default=0)
        all_widest = shared + min(len(ends), settings["max_rows"]) * (max(ends) - shared)
        if all_widest <= passes[0].cache_tokens + passes[0].cache_free:  # with room for that, all are made equal
            ends = [max(ends)] * len(ends)
    block = settings["block_size"] if settings.get("cache") == "paged" else 1
    last, totals, empty = {feed.row: feed for feed in feeds}, [], dict[int, int]()
    for pass_ in passes:
        empty |= dict.fromkeys(pass_.preempted, 0)
        empty |= {f.row: max(ends[f.row] - f.end, -f.end % block) for f in pass_.feeds if f.row != SHARED_ROW}
        totals.append(min(sum(empty.values()), pass_.cache_free))
        for feed in pass_.feeds:
            if feed is last[feed.row]:
                empty.pop(feed.row, None)
    return totals


def draw_load(run: Run) -> Picture:
    """The cache in use and reserved, with each preemption, and how many requests run and wait."""
    passes = run.trace.of("target")
    if not passes:
        raise LabkitError("This run has no passes to draw.")
    picture, times = Picture(4.0), [pass_.started for pass_ in passes]
    memory, queue = picture.subplots(2, 1, sharex=True)
    slot_bytes = np.array([pass_.cache_bytes / max(pass_.cache_tokens + pass_.cache_free, 1) for pass_ in passes])
    used = slot_bytes * [pass_.cache_tokens for pass_ in passes]
    held = used + slot_bytes * _empty_slots(run)
    limit = run.settings.get("memory_limit")
    unit, name = (1e9, "GB") if (limit or max(held)) >= 1e9 else (1e6, "MB")
    arrived = sorted(arrival for arrival, ids in zip(run.arrivals, run.token_ids, strict=True) if ids)
    ends = sorted(arrival + own[-1] for arrival, own in zip(run.arrivals, run.token_times(), strict=True) if own)

    def present(time: float) -> int:
        return bisect_right(arrived, time) - bisect_right(ends, time + 1e-9)

    # A pass that leaves the server idle gets a second point at its end, or its rows would seem to stay.
    idle = {n: end for n, pass_ in enumerate(passes, 1) if not present(end := pass_.started + pass_.seconds)}
    moments = np.insert(times, list(idle), list(idle.values()))
    low, high = (np.insert(sizes / unit, list(idle), 0) for sizes in (used, held))
    memory.fill_between(moments, low, step="post", label="holds tokens", **fill(BLUE))
    memory.fill_between(moments, low, high, step="post", label="reserved, empty", **fill(ORANGE, "////"))
    if limit:
        memory.axhline(limit / unit, color=FAINT, linestyle="--", linewidth=1, label="limit")
    if tight := [(pass_.started, size / unit) for pass_, size in zip(passes, used, strict=True) if pass_.preempted]:
        memory.plot(
            *zip(*tight, strict=True), "v", color=WRONG, markersize=5, label=f"{run.trace.preemptions} preemptions"
        )
    tidy(memory, "The KV cache", "", name)
    running = [len({row for row in pass_.rows if row >= 0}) for pass_ in passes]
    waiting = [max(present(time) - busy, 0) for time, busy in zip(times, running, strict=True)]
    for (label, counts), (colour, _, dashes) in zip(
        {"in the pass": running, "waiting": waiting}.items(), SERIES, strict=False
    ):
        queue.step(
            moments,
            np.insert(counts, list(idle), 0),
            where="post",
            color=colour,
            linestyle=dashes,
            linewidth=1.2,
            label=label,
        )
    tidy(queue, "Requests", "seconds", "requests")
    queue.yaxis.set_major_locator(MaxNLocator(4, integer=True))
    for axes in (memory, queue):
        axes.set_ylim(bottom=0)
        axes.legend(frameon=False, fontsize=9, loc="center left", bbox_to_anchor=(1, 0.5))
    mark_estimates(picture, [run])
    return picture


def draw_latencies(runs: Mapping[float, Run]) -> Picture:
    """What the users feel and what the server gets through, by the requests per second."""
    found = [run.latency() for run in runs.values()]
    charts = {
        "TTFT (ms)": {
            "median": [1e3 * each.ttft_median for each in found],
            "99th percentile": [1e3 * each.ttft_p99 for each in found],
        },
        "TPOT (ms)": {
            "median": [1e3 * each.tpot_median for each in found],
            "99th percentile": [1e3 * each.tpot_p99 for each in found],
        },
        "throughput (tokens/s)": {"all rows": [each.tokens_per_second for each in found]},
    }
    if any(run.estimated for run in runs.values()):
        charts = {label.replace(" (", ",\nestimated ("): series for label, series in charts.items()}
    picture = draw_curves(list(runs), "requests per second", charts, log_x=True, log_y=True)
    mark_estimates(picture, runs.values())
    return picture


FATES = {
    "✓ accepted": (GREEN, ""),
    "✗ rejected": (RED, ""),
    "→ the target model's own token": (BLUE, ""),
    "+ bonus, after a perfect draft": (ORANGE, ""),
}
MAX_ROUNDS = 14


def draw_rounds(run: Run, row: int = 0) -> Picture:
    """One line for each pass of the target."""
    feeds = [feed for feed in run.trace.feeds() if feed.row == row and feed.gained]
    shown = feeds[:MAX_ROUNDS]
    picture = Picture(1.0 + 0.27 * len(shown))
    axes, columns = picture.subplots(), max([8, *(len(feed.draft) + 1 for feed in shown)])
    colours = {name[0]: colour for name, (colour, _) in FATES.items()}
    for y, feed in enumerate(shown):
        cells = [("✓" if i < feed.accepted else "✗", token) for i, token in enumerate(feed.draft)]
        if feed.gained > feed.accepted:
            perfect = feed.accepted == len(feed.draft) > 0
            cells.append(("+" if perfect else "→", feed.history[feed.known + feed.accepted]))
        for x, (sign, token) in enumerate(cells):
            axes.add_patch(Rectangle((x, y - 0.42), 0.96, 0.84, **fill(colours[sign])))
            text = f"{sign} {token_text(run.labels, token, max(3, 98 // columns - 2))}"
            write(axes, x + 0.04, y, text, ha="left")
    gained, more = sum(feed.gained for feed in feeds), f" (the first {len(shown)} are shown)" * (feeds != shown)
    tidy(axes, f"Row {row}: {gained} tokens from {len(feeds)} passes of the target{more}")
    axes.set_yticks(range(len(shown)), [f"round {number}" for number in range(len(shown))])
    axes.set(xlim=(0, columns), ylim=(len(shown) - 0.5, -0.5), xticks=[])
    axes.spines[:].set_visible(False)
    legend(picture, FATES)
    mark_estimates(picture, [run])
    return picture


def draw_time_by_model(runs: Mapping[str, Run]) -> Picture:
    names = {"encoder": "encoder", "draft encoder": "encoder, for the draft", "draft": "drafting"}
    names |= {"target": "the target model's decoder", "": "between passes"}
    picture = Picture(1.2 + 0.4 * len(runs))
    axes, used = picture.subplots(), {}
    for y, run in enumerate(runs.values()):
        left = 0.0
        for (model, name), look in zip(names.items(), FILLS, strict=True):
            seconds = sum(pass_.seconds for pass_ in run.trace.of(model)) if model else run.seconds - left
            if seconds > 0:
                axes.barh(y, seconds, 0.6, left, **bar_look(*look, run.estimated))
                left, used[name] = left + seconds, look
        axes.annotate(f"{run.seconds:.2f}", (left, y), (3, 0), textcoords="offset points", va="center", fontsize=9)
    axes.set_yticks(range(len(runs)), list(runs))
    axes.invert_yaxis()
    axes.margins(x=0.08)
    tidy(axes, "Where the time went", "seconds")
    legend(picture, {name: used[name] for name in names.values() if name in used})
    mark_estimates(picture, runs.values())
    return picture
