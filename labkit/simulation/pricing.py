"""A real run's passes, priced on a deployment."""

from collections import defaultdict
from dataclasses import replace

from labkit.errors import LabkitError
from labkit.foundation.request.backend import Backend
from labkit.foundation.results.run import Run
from labkit.foundation.results.trace import Trace
from labkit.simulation.deployment import Deployment
from labkit.simulation.shapes import BUILT_IN, Shape, find_shape
from labkit.textbook.caches.store import SHARED_ROW

DRAFT_SHARE = 0.1  # of the target's weights, for a draft of which nothing is known


def assumed_draft(run: Run, target: Shape, notes: list[str]) -> Shape:
    """The run's own draft if it is a built-in shape, and else a small copy of the target."""
    name = str(run.settings.get("draft")).lower().removesuffix("-instruct")
    if name in BUILT_IN:
        notes.append(f"The draft is priced as {name}. Give draft= for another.")
        return find_shape(name)
    notes.append(
        f"The draft is priced as {DRAFT_SHARE:.0%} of the target, with half its layers. Give draft= for another."
    )
    layers = max(target.layers // 2, 1)
    cache = replace(target.cache, keys=target.cache.keys[: (len(target.cache.keys) + 1) // 2])
    sizes = {name: int(getattr(target, name) * DRAFT_SHARE) for name in ("weights", "body", "head", "experts")}
    return replace(target, name="a small copy", layers=layers, cache=cache, **sizes)  # type: ignore[arg-type]


def price(run: Run, deployment: Deployment, notes: list[str]) -> Run:
    if any(pass_.encoded for pass_ in run.trace):
        raise LabkitError("This run has passes of an encoder, which the cost model does not cover.")
    settings = run.settings
    backend = Backend(run.layout, settings["cache"], cache_bits=settings["cache_bits"], window=settings["window"])
    deployment = replace(deployment, cuda_graphs=bool(settings.get("cuda_graphs")), fused=settings["kernel"] != "torch")
    roles = {pass_.model for pass_ in run.trace}
    costs = {role: deployment.cost(role, backend) for role in roles}
    sizes = {role: deployment.sizes(role, backend) for role in roles}
    trace, now, regimes = Trace(), 0.0, defaultdict[str, float](float)
    for pass_ in run.trace:
        cost, size = costs[pass_.model], sizes[pass_.model]
        now = max(now, *(run.arrivals[row] if row != SHARED_ROW else min(run.arrivals) for row in pass_.rows))
        cache_bytes = (pass_.cache_tokens + pass_.cache_free) * size.token + len(pass_.feeds) * size.state
        trace.append(replace(pass_, started=now, seconds=cost.seconds(pass_), cache_bytes=cache_bytes))
        now += trace[-1].seconds
        regimes[cost.regime(pass_)] += trace[-1].seconds
    notes.append(f"The passes and tokens are those of {run.environment['model']}; only their cost is estimated.")
    if deployment.room <= 0:
        notes.append(f"{deployment.does_not_fit()} It is priced as if it did.")
    elif trace.peak_cache_bytes > deployment.room:
        notes.append(f"The cache does not fit on {deployment.place}. It is priced as if it did.")
    regime = max(regimes, key=regimes.__getitem__, default=None)  # the one in which it spends the most time
    environment = run.environment | deployment.environment() | {"regime": regime}
    return replace(run, trace=trace, seconds=now, notes=run.notes + notes, environment=environment, estimated=True)
