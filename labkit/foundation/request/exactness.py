"""Choosing the fastest route that is exact for a model, or refusing the one that was asked for."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import product

from labkit.errors import LabkitError
from labkit.foundation.gpu.attention import runs_variable_length
from labkit.foundation.kernels.choice import PLAIN, choose_kernels
from labkit.foundation.models import thresholds, traits
from labkit.foundation.request.causes import UNCACHED, check_usable, why_not_cached
from labkit.foundation.request.options import Options
from labkit.foundation.request.probe import PAST_A_THRESHOLD, SHORT, Probe
from labkit.foundation.request.route import Route

FASTEST_FIRST = ("packed", "padded", "equal_length")
BARE = Route("equal_length", "none", bare=True)
SMALL_WINDOW = 16  # up to here, a probe that crosses it costs no more than a short one


@dataclass(frozen=True)
class Reach:
    """How far a run goes, in tokens."""

    row: int  # the longest
    line: int  # all its rows end to end, which no packed pass exceeds


def choose_route(probe: Probe, options: Options, reach: Reach, notes: list[str]) -> Route:
    model, wanted = probe.model, options.layout or ("padded" if options.compile else None)
    falls_back = wanted in (None, "packed")
    can_go_bare = not probe.kind.cross_attends and options.draft is None and wanted not in ("padded", "gap")
    if not probe.works(probe.plainest):
        check_usable(probe)
        if options.cache == "none" and can_go_bare:
            return BARE
        raise why_not_cached(probe)
    for_gpu = options.for_gpu(model.device.type)
    asked = Route(
        wanted or "packed",
        options.cache or ("sliding" if options.window else "static"),
        choose_kernels(model, "torch" if options.compile else options.kernel, for_gpu),
        for_gpu=for_gpu,
        variable_length=for_gpu and not options.sink_tokens and runs_variable_length(model.device, model.dtype),
        block_size=options.block_size,
        cache_bits=options.cache_bits,
        window=options.window,
        sinks=options.sink_tokens,
    )
    for layout in FASTEST_FIRST if falls_back else (asked.layout,):
        found = exact_variant(probe, replace(asked, layout=layout), reach)
        if isinstance(found, Route):
            if found.kernels != asked.kernels:
                notes.append(f"The kernels change the logits of {model.name}, so torch's own are used.")
            if layout == "packed" and asked.variable_length and not found.variable_length:
                why = probe.problem(replace(found, variable_length=True), probe_length(probe, found, reach))
                notes.append(f"{model.name} cannot take variable-length attention: {why}. Its attention pads the rows.")
            return found
        if falls_back:
            notes.append(f"{model.name} cannot take the {layout} layout: {found}.")
    plain = replace(asked, layout=layout, window=None)
    if options.window and isinstance(exact_variant(probe, plain, reach), Route):
        raise LabkitError(f"A window cannot be forced on {model.name}, which takes no 4D mask. Leave out window.")
    if layout != "equal_length":
        raise LabkitError(f"The {layout} layout is not exact for {model.name}: {found}. Leave out layout.")
    if options.cache == "none" and can_go_bare:
        return BARE
    raise LabkitError(
        f"{model.name} cannot be run exactly with cache={asked.cache!r} on rows of {reach.row} tokens: {found}. "
        + UNCACHED
    )


def exact_variant(probe: Probe, route: Route, reach: Reach) -> Route | str:
    """The route, with another mask or plainer kernels if it needs them. Or else why it is not exact."""
    crossed = _crossed(probe, route, reach)
    if crossed and route.layout != "equal_length":
        name = min(crossed, key=crossed.__getitem__)
        return f"its config sets {name}={crossed[name]}, and only the model knows what happens past that length"
    length = probe_length(probe, route, reach)
    problems = []
    for variant in _variants(route, has_window=bool(probe.model.window)):
        if (problem := probe.problem(variant, length)) is None:
            return variant
        problems.append(problem)
    return problems[0] + "".join(f" past {name}={value}" for name, value in list(crossed.items())[:1])


def _crossed(probe: Probe, route: Route, reach: Reach) -> dict[str, int]:
    """The lengths in the config that we do not understand, and that the run may pass."""
    unknown = thresholds.not_understood(probe.model.config)
    # Some models derive their true threshold from such a key, as half of it.
    span = reach.line if route.layout == "packed" else reach.row
    return {name: length for name, length in unknown.items() if span > length // 2}


def takes_pads(probe: Probe, route: Route, reach: Reach) -> bool:
    return route.layout != "equal_length" or (
        not route.bare and isinstance(exact_variant(probe, replace(route, layout="padded"), reach), Route)
    )


def probe_length(probe: Probe, route: Route, reach: Reach) -> int:
    """Long enough to cross every threshold that the run will, so that what we read in the config is checked too."""
    config = probe.model.config
    lengths = [min(length + PAST_A_THRESHOLD, reach.row + 1) for length in _crossed(probe, route, reach).values()]
    for window in set(filter(None, traits.layer_windows(config))):
        if route.layout != "gap" and (reach.row > window or window <= SMALL_WINDOW):
            lengths.append(window + PAST_A_THRESHOLD)
    return max(SHORT, min(max(lengths, default=0), traits.context_limit(config)[0] or 1 << 30))


def _variants(route: Route, has_window: bool) -> Iterator[Route]:
    masks = [False, True]
    if route.layout == "packed" or has_window:  # one 4D mask cannot serve layers with different windows
        masks = [False]
    elif route.window:
        masks = [True]
    attentions = dict.fromkeys([route.variable_length and route.layout == "packed", False])
    for kernels, variable_length, full_mask in product(dict.fromkeys([route.kernels, PLAIN]), attentions, masks):
        yield replace(route, kernels=kernels, variable_length=variable_length, full_mask=full_mask)
