"""How many requests a second a deployment can keep up within its latency targets, and what its tokens then cost.

A short test misleads. It starts on an empty server, and ends before a queue has grown. So the load only says what
requests look like. Each rate is tried on a sample of them, on a server that already holds the requests that it would
hold after a long time at that rate.
"""

import math
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import count
from statistics import fmean
from typing import Any, NamedTuple

from labkit.errors import LabkitError
from labkit.foundation.option_values import number, whole
from labkit.foundation.results.figures import TARGET, percentiles
from labkit.foundation.results.run import Run
from labkit.simulation import samples
from labkit.simulation.load import RATE, SEED, Load
from labkit.simulation.shapes import find_shape
from labkit.simulation.simulate import check_context, sharing, simulate
from labkit.simulation.traces import as_load

Targets = dict[str, float]  # seconds, by the name of a latency
NAMES = {"ttft": "TTFT", "tpot": "TPOT", "between_tokens": "inter-token latency"}
PRICE = number("a number, 0 or more", lambda x: x >= 0)
BUSIEST = 0.95  # of the most that it gets through. Nearer to that, a queue hardly ever drains
AIM = 1.015  # a guess leaves this headroom, so that it is likely to pass
TRIES, NEAR = 5, 1.03  # the search ends after so many runs, or this near to a target or to a rate that fails
WORK, FEWEST, MOST = 250_000, 200, 2000  # a run's tokens, and the bounds on its requests


@dataclass(frozen=True, repr=False)
class Capacity:
    rate: float  # requests per second, for all its GPUs together. 0 if no rate meets the targets
    limited_by: str  # "ttft", "tpot", "between_tokens", or "throughput" if a queue would grow before any of those fails
    dollars_per_million_tokens: float | None  # of new tokens, at that rate. None without a price
    run: Run  # at that rate; or of requests that come one by one, if it is 0
    targets: Targets

    def gpus_for(self, rate: float) -> int:
        """In as many replicas of this deployment as that rate needs."""
        if not self.rate:
            raise LabkitError(repr(self))
        return math.ceil(RATE.checked("rate", rate) / self.rate) * self.run.environment["gpus"]

    def __repr__(self) -> str:
        where = f"{self.run.environment['model']} on {self.run.environment['hardware']}"
        limit = "its throughput"
        if self.limited_by in self.targets:
            limit = f"the p99 {NAMES[self.limited_by]} of {self.targets[self.limited_by] * 1e3:,.4g} ms"
        if not self.rate:
            best = getattr(self.run.latency(), f"{self.limited_by}_p99")
            return (
                f"No rate meets {limit} for {where}: on an almost idle server it is {best * 1e3:,.0f} ms (estimated)."
            )
        cost = self.dollars_per_million_tokens
        price = "" if cost is None else f", at {cost:,.2f} dollars per million new tokens"
        return f"{where} serves {self.rate:,.3g} requests per second{price}, limited by {limit} (estimated)."


def capacity(
    model: Any,
    requests: Any,
    *,
    ttft: float | None = None,
    tpot: float | None = None,
    between_tokens: float | None = None,
    dollars_per_hour: float | None = None,
    sample_size: int | None = None,
    seed: int = 0,
    shared_tokens: int = 0,
    **options: Any,
) -> Capacity:
    """An estimate of the most requests per second, as Poisson arrivals, that it can serve for as long as they come.

    The targets are seconds, for the 99th percentile. `dollars_per_hour` is the price of one GPU. A larger `sample_size`
    of requests for each run is slower, and more precise. `options` go to `simulate`.
    """
    given = {"ttft": ttft, "tpot": tpot, "between_tokens": between_tokens}
    targets = {name: TARGET.checked(name, each) for name, each in given.items() if each not in (None, math.inf)}
    price = None if dollars_per_hour is None else PRICE.checked("dollars_per_hour", dollars_per_hour)
    size = None if sample_size is None else whole(10, 20_000).checked("sample_size", sample_size)
    seed = SEED.checked("seed", seed)
    if name := next((name for name in ("rate", "arrivals") if name in options), None):
        raise LabkitError(f"The search chooses when the requests arrive. Leave out {name}.")
    shape, load = find_shape(model), _served(sharing(as_load(requests), shared_tokens), options)
    check_context(shape, load)
    if options.get("draft") not in (None, "lookup"):
        options["draft"] = find_shape(options["draft"])
    serve = partial(simulate, shape, seed=seed, **options)
    rate, limited_by, run = _search(serve, load, targets, size, seed)
    millions_per_hour = rate * samples.mean_reply(load) * 3600 / 1e6
    cost = None if price is None else price * run.environment["gpus"] / millions_per_hour if rate else math.inf
    return Capacity(rate, limited_by, cost, run, targets)


def highest_rate(model: Any, requests: Any, first_token: float, between_tokens: float, **options: Any) -> float:
    """`capacity`'s rate, for targets on the TTFT and the inter-token latency. If it is 0, a warning says why."""
    found = capacity(model, requests, ttft=first_token, between_tokens=between_tokens, **options)
    if not found.rate:
        warnings.warn(repr(found), stacklevel=2)
    return found.rate


class Tried(NamedTuple):
    rate: float
    headroom: dict[str, float]  # each target over what the run showed. Under 1, the target is missed

    @property
    def least(self) -> float:
        return min(self.headroom.values(), default=math.inf)

    @property
    def tightest(self) -> str:
        return min(self.headroom, key=self.headroom.__getitem__)


def _search(
    serve: Callable[[Load], Run], load: Load, targets: Targets, size: int | None, seed: int
) -> tuple[float, str, Run]:
    def tried(rate: float, run: Run, rows: int = 0) -> Tried:
        """The first rows and the last have an easy time. Only 1% of the others may miss a target."""
        typical = max(1 - 2 * rows / len(run.texts), 0.25)
        found = percentiles(run.token_times(), 100 - typical)
        return Tried(rate, {name: most / max(found[name], 1e-9) for name, most in targets.items()})

    serve(Load([max(load.lengths, key=sum)], [0.0]))  # which is refused if the longest request does not fit
    few = samples.sample(load, min(size or FEWEST, FEWEST), seed)
    best = serve(samples.spaced(samples.shortened(few, 32), 1000))
    low = tried(0.0, best)
    if low.least < 1:
        return 0.0, low.tightest, best
    ceiling, most_rows = _saturation(serve, load, min(size or MOST, MOST), seed)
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
    return int(min(max(WORK / (decoding + fmean(prompt for prompt, _ in load.lengths) / 50), FEWEST), MOST))


def _saturation(serve: Callable[[Load], Run], load: Load, size: int, seed: int) -> tuple[float, float]:
    """The requests per second that a full server gets through, and its rows. Prefill and decoding are timed apart."""
    prompts = samples.shortened(samples.sample(load, size // 4, seed), 3)  # a draft model reads them for the third
    prefill = serve(samples.spaced(prompts, 1e-9)).seconds / len(prompts)
    rows = samples.shortened(samples.under_way(load, size * 3 // 5, seed), 16)
    passes = serve(samples.spaced(rows, 1e-9)).trace.of("target")
    ends = [0.0, *(pass_.started + pass_.seconds for pass_ in passes)]  # a draft's passes lie between them
    most = max(len(pass_.feeds) for pass_ in passes)
    full = [number for number, pass_ in enumerate(passes) if len(pass_.feeds) >= 0.7 * most]
    seconds = sum(ends[number + 1] - ends[number] for number in full)
    per_token = seconds / max(sum(feed.gained for number in full for feed in passes[number].feeds), 1)
    decoding = per_token * fmean(max(reply - 3, 0) for _, reply in load.lengths)
    return 1 / (prefill + decoding), fmean(len(passes[number].feeds) for number in full)


def _served(load: Load, options: dict[str, Any]) -> Load:
    """Its requests that get a reply, each as long as `max_new_tokens` lets it be."""
    if isinstance(most := options.get("max_new_tokens"), list | tuple):
        raise LabkitError("The search draws its own sample of the requests, so give one max_new_tokens for all.")
    load = samples.shortened(load, whole(1).checked("max_new_tokens", most)) if most is not None else load
    if not (kept := [index for index, (_, reply) in enumerate(load.lengths) if reply]):
        raise LabkitError("The load has no request with a reply. Add at least one.")
    return load.pick(kept)
