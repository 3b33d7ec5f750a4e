"""How many requests a second a deployment can keep up within its latency targets, and what its tokens then cost."""

import math
import warnings
from dataclasses import dataclass
from functools import partial
from typing import Any

from labkit.errors import LabkitError
from labkit.foundation.option_values import number, whole
from labkit.foundation.results.figures import TARGET
from labkit.foundation.results.run import Run
from labkit.simulation import samples
from labkit.simulation.load import RATE, SEED, Load
from labkit.simulation.search import Targets, search
from labkit.simulation.shapes import find_shape
from labkit.simulation.simulate import check_context, sharing, simulate
from labkit.simulation.traces import as_load

NAMES = {"ttft": "TTFT", "tpot": "TPOT", "between_tokens": "inter-token latency"}
PRICE = number("a number, 0 or more", lambda x: x >= 0)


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
            limit = f"the p99 {NAMES[self.limited_by]} of {self.targets[self.limited_by] * 1e3:,.8g} ms"
        if not self.rate:
            best = getattr(self.run.latency(), f"{self.limited_by}_p99")
            return (
                f"No rate meets {limit} for {where}: on an almost idle server it is {best * 1e3:,.0f} ms (estimated)."
            )
        cost = self.dollars_per_million_tokens
        price = "" if cost is None else f", at {cost:,.2f} dollars per million new tokens"
        rate = f"{self.rate:,.0f}" if self.rate >= 100 else f"{self.rate:.3g}"
        return f"{where} serves {rate} requests per second{price}, limited by {limit} (estimated)."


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
    if isinstance(requests, Run):
        raise LabkitError("The search needs the requests' lengths, as pairs, a Load or its file, and not a Run.")
    shape, load = find_shape(model), _served(sharing(as_load(requests), shared_tokens), options)
    check_context(shape, load)
    if options.get("draft") not in (None, "lookup"):
        options["draft"] = find_shape(options["draft"])
    serve = partial(simulate, shape, seed=seed, **options)
    rate, limited_by, run = search(serve, load, targets, size, seed)
    millions_per_hour = rate * samples.mean_reply(load) * 3600 / 1e6
    cost = None if price is None else price * run.environment["gpus"] / millions_per_hour if rate else math.inf
    return Capacity(rate, limited_by, cost, run, targets)


def highest_rate(model: Any, requests: Any, first_token: float, between_tokens: float, **options: Any) -> float:
    """`capacity`'s rate, for targets on the TTFT and the inter-token latency. If it is 0, a warning says why."""
    found = capacity(model, requests, ttft=first_token, between_tokens=between_tokens, **options)
    if not found.rate:
        warnings.warn(repr(found), stacklevel=2)
    return found.rate


def _served(load: Load, options: dict[str, Any]) -> Load:
    """Its requests that get a reply, each as long as `max_new_tokens` lets it be."""
    if isinstance(most := options.get("max_new_tokens"), list | tuple):
        raise LabkitError("The search draws its own sample of the requests, so give one max_new_tokens for all.")
    load = samples.shortened(load, whole(1).checked("max_new_tokens", most)) if most is not None else load
    if not (kept := [index for index, (_, reply) in enumerate(load.lengths) if reply]):
        raise LabkitError("The load has no request with a reply. Add at least one.")
    return load.pick(kept)
