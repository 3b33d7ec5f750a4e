"""The search for the rate that a server can keep up.

A short test misleads. It starts on an empty server, and ends before a queue has grown. So the load only says what
requests look like. Each rate is tried on a sample of them, on a server that already holds the requests that it would
hold after a long time at that rate.
"""

import math
from collections.abc import Callable
from itertools import count
from statistics import fmean
from typing import NamedTuple

from labkit.foundation.results.figures import percentiles
from labkit.foundation.results.run import Run
from labkit.simulation import samples
from labkit.simulation.load import MAX_TOKENS, Load

Targets = dict[str, float]  # seconds, by the name of a latency
BUSIEST = 0.95  # of the most that it gets through. Nearer to that, a queue hardly ever drains
AIM = 1.015  # a guess leaves this headroom, so that it is likely to pass
TRIES, NEAR = 5, 1.03  # the search ends after so many runs, or this near to a target or to a rate that fails
WORK, FEWEST, MOST = 250_000, 200, 2000  # a run's tokens, and the bounds on its requests


class Tried(NamedTuple):
    rate: float
    headroom: dict[str, float]  # each target over what the run showed. Under 1, the target is missed

    @property
    def least(self) -> float:
        return min(self.headroom.values(), default=math.inf)

    @property
    def tightest(self) -> str:
        return min(self.headroom, key=self.headroom.__getitem__)


def search(
    serve: Callable[[Load], Run], load: Load, targets: Targets, size: int | None, seed: int
) -> tuple[float, str, Run]:
    """The highest rate that meets the targets, what limits it, and the run at that rate."""

    def tried(rate: float, run: Run, rows: int = 0) -> Tried:
        """The first rows and the last have an easy time. Only 1% of the others may miss a target."""
        typical = max(1 - 2 * rows / len(run.texts), 0.25)
        found = percentiles(run.token_times(), 100 - typical)
        return Tried(rate, {name: most / max(found[name], 1e-9) for name, most in targets.items()})

    serve(Load([max(load.lengths, key=sum)], [0.0]))  # which is refused if the longest request does not fit
    few = samples.sample(load, _capped(load, min(size or FEWEST, FEWEST)), seed)
    best = serve(samples.spaced(samples.shortened(few, 32), 1000))
    low = tried(0.0, best)
    if low.least < 1:
        return 0.0, low.tightest, best
    settings = best.settings
    fills_at_once = settings["continuous"] and settings["cache"] != "static" and not settings["policy"]
    ceiling, most_rows = (_saturation if fills_at_once else _slow_saturation)(serve, load, seed)
    reply, idle = samples.mean_reply(load), best.latency()
    idle_speed, full_speed = 1 / (idle.tpot_median or idle.ttft_median), ceiling * reply / most_rows  # of a row

    def rows_at(rate: float) -> float:
        """By Little's law. A row's tokens per second fall in a line as the rate rises."""
        return rate * reply / (idle_speed + rate / ceiling * (full_speed - idle_speed))

    expected = Tried(ceiling, {name: room * full_speed / idle_speed for name, room in low.headroom.items()})
    expected.headroom["ttft"], most, high = 0.0, BUSIEST * ceiling, None
    rate = min(_crossing(low, expected), most)
    sample = samples.sample(load, size or _affordable(load, rows_at(rate), best), seed)
    sample = samples.typical(sample, rows_at(rate), seed)
    for attempt in count(1):
        under_way = samples.under_way(load, int(rows_at(rate)), seed)
        run = serve(samples.after(under_way, samples.faster(sample, rate)))
        earlier, latest = low, tried(rate, run, len(under_way))
        low, high, best = (latest, high, run) if latest.least >= 1 else (low, latest, best)
        if low.rate == most:
            return most, "throughput", best
        if low.rate and (low.least < NEAR or attempt >= TRIES or high and high.rate < NEAR * low.rate):
            break
        if not low.rate and rate < ceiling / 100:
            return 0.0, latest.tightest, run
        if high is None:
            rate = min(_crossing(earlier, low), most)
        else:  # stay clear of both ends, and the more so the longer it takes
            margin = (high.rate - low.rate) * min(attempt**2 / 50, 0.5)
            rate = min(max(_crossing(low, high), low.rate + margin), high.rate - margin)
    return low.rate, (high if high and low.least >= NEAR else low).tightest, best


def _crossing(first: Tried, second: Tried) -> float:
    """The rate at which a headroom is used up. The TTFT's falls about in a line, and the others' by a steady factor."""
    shares = [math.inf]
    for name in first.headroom:
        scale: Callable[[float], float] = float if name == "ttft" else math.log
        start, end = scale(first.headroom[name]), scale(second.headroom[name])
        if end < start:
            shares.append((start - scale(min(AIM, (1 + first.least) / 2))) / (start - end))
    return max(first.rate + min(shares) * (second.rate - first.rate), 1e-3)


def _affordable(load: Load, rows: float, alone: Run) -> int:
    """How many requests a run can have. A pass takes as long to simulate as four tokens, or 200 of a prompt."""
    feeds_per_token = sum(len(pass_.feeds) for pass_ in alone.trace) / sum(map(len, alone.token_ids))
    decoding = samples.mean_reply(load) * feeds_per_token * (1 + 4 / max(rows, 1))
    size = WORK / (decoding + fmean(prompt for prompt, _ in load.lengths) / 50)
    return _capped(load, min(max(size, FEWEST), MOST))


def _saturation(serve: Callable[[Load], Run], load: Load, seed: int) -> tuple[float, float]:
    """The requests per second that a full server gets through, and its rows. Prefill and decoding are timed apart."""
    # Three tokens each, since a draft model reads the prompt only for the third.
    prompts = samples.shortened(samples.sample(load, _capped(load, MOST / 4), seed), 3)
    prefill = serve(samples.spaced(prompts, 1e-9)).seconds / len(prompts)
    rows = samples.shortened(samples.under_way(load, _capped(load, 0.6 * MOST), seed), 16)
    passes = serve(samples.spaced(rows, 1e-9)).trace.of("target")
    ends = [0.0, *(pass_.started + pass_.seconds for pass_ in passes)]  # a draft's passes lie between them
    most = max(len(pass_.feeds) for pass_ in passes)
    full = [number for number, pass_ in enumerate(passes) if len(pass_.feeds) >= 0.7 * most]
    seconds = sum(ends[number + 1] - ends[number] for number in full)
    per_token = seconds / max(sum(feed.gained for number in full for feed in passes[number].feeds), 1)
    decoding = per_token * fmean(max(reply - 3, 0) for _, reply in load.lengths)
    return 1 / (prefill + decoding), fmean(len(passes[number].feeds) for number in full)


def _slow_saturation(serve: Callable[[Load], Run], load: Load, seed: int) -> tuple[float, float]:
    """The same from whole replies, where their lengths shape the batches. The run's thin end makes it a little low."""
    requests = samples.sample(load, _capped(load, min(max(WORK / samples.mean_reply(load), FEWEST), MOST)), seed)
    run = serve(samples.spaced(requests, 1e-9))
    rows = [len(pass_.feeds) for pass_ in run.trace.of("target")]
    return len(requests) / run.seconds, fmean(rows, weights=rows)


def _capped(load: Load, requests: float) -> int:
    """Fewer, if they are so long that a simulation would take much memory."""
    return int(max(min(requests, MAX_TOKENS / 5 / fmean(map(sum, load.lengths))), 10))
