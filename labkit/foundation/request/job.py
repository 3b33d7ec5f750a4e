"""A call of `generate`, checked and planned. Bad input is refused before the model does any work."""

from dataclasses import dataclass, replace
from typing import Any

from labkit.errors import LabkitError
from labkit.foundation.inputs.kinds import kind_of
from labkit.foundation.inputs.prompts import as_list
from labkit.foundation.inputs.text import Prompt, TextInput
from labkit.foundation.kernels.choice import rounded
from labkit.foundation.models.model import Model
from labkit.foundation.models.state import goes_on_singly
from labkit.foundation.request import refusals, remarks
from labkit.foundation.request.exactness import Reach, choose_route, takes_pads
from labkit.foundation.request.memory import Sizes, stored_bytes
from labkit.foundation.request.options import Options
from labkit.foundation.request.plan import Circumstances, Plan, make_plan
from labkit.foundation.request.probe import Probe
from labkit.foundation.request.route import Route
from labkit.foundation.request.rows import make_rows, row_defaults
from labkit.textbook.device import free_gpu_bytes
from labkit.textbook.row import Row

CPU_CACHE_BYTES = 1 << 30
WIDEST_RECTANGLE = 1024  # the prompt tokens of a row that the model's own attention gets at once, by default


@dataclass(frozen=True)
class Job:
    kind: TextInput
    options: Options  # as asked, but for the defaults of single rows
    prompts: list[Prompt]
    rows: list[Row]  # one for each prompt
    plan: Plan
    draft_route: Route | None  # of a draft model
    notes: list[str]
    lossy: list[str]

    @property
    def model(self) -> Model:
        return self.kind.model


def make_job(model: Model, prompts: Any, asked: Options) -> Job:
    refusals.check_model(model, asked)
    kind = kind_of(model)
    read = kind.read(as_list(prompts), asked)
    options = replace(asked, **row_defaults(kind, read, asked))  # type: ignore[arg-type]
    rows = make_rows(kind, read, options)
    live = [row for row in rows if row.limit]
    models = [model, options.draft] if isinstance(options.draft, Model) else [model]
    if live:
        for each in models:
            refusals.check_context(each, live, options)
        refusals.check_sizes(live, options, model.window)

    for each in dict.fromkeys(models):
        each.derived.check(each.hf)
    notes: list[str] = []
    lengths = [row.slots_needed for row in live]
    reach = Reach(max(lengths, default=0), sum(lengths))
    probes = [Probe(each) for each in models]
    routes = [choose_route(probes[0], options, reach, notes)]
    routes += [
        choose_route(probe, Options(kernel=options.kernel, tuned_for=options.tuned_for), reach, [])
        for probe in probes[1:]
    ]
    if options.compile and not takes_pads(probes[0], routes[0], reach):
        raise LabkitError(f"compile pads to a fixed shape, which {model.name} cannot take. Leave it out.")

    given = Circumstances(
        on_gpu=options.for_gpu(model.device.type),
        sizes=replace(_sizes(probes, routes[0]), arrive_whole=any(prompt.front for prompt in read)),
        room=free_gpu_bytes(model.device) // 3 or CPU_CACHE_BYTES,  # the rest is for activations
        shares_keys=not kind.cross_attends,
        takes_pads=all(takes_pads(probe, route, reach) for probe, route in zip(probes, routes, strict=True)),
    )
    if goes_on_singly(model):
        options = replace(options, share_prefix=bool(options.share_prefix))
        notes.append(
            f"{model.name} goes on from its state only one token at a time, so what follows a prefix or a chunk is "
            "fed singly. A prefix is shared only with share_prefix=True."
        )
    elif _needs_chunks(live, options, routes):
        options = replace(options, chunk_size=WIDEST_RECTANGLE, chunk_remainder="short")
        notes.append(
            f"Long prompts are fed in chunks of {WIDEST_RECTANGLE:,} tokens, since outside the packed layout the "
            "memory of a pass grows with the square of its width. chunk_size sets another size."
        )
    plan = make_plan(live, options, routes[0], given, notes)
    notes += remarks.notes(kind, asked, plan.route)
    draft_route = routes[1] if len(routes) > 1 else None
    # Other guesses would give a seeded row other samples.
    may_round = options.kernel == "auto" and not any(row.temperature for row in live)
    if draft_route and may_round and (kernels := rounded(models[1], draft_route.kernels)) != draft_route.kernels:
        draft_route = replace(draft_route, kernels=kernels)
        notes.append("The draft's weights are rounded to 8 bits. That can change its guesses, but not the answer.")
    return Job(kind, options, read, rows, plan, draft_route, notes, list(remarks.lossy(model, options)))


def _needs_chunks(rows: list[Row], options: Options, routes: list[Route]) -> bool:
    is_long = any(row.prompt_length > WIDEST_RECTANGLE for row in rows)
    is_rectangle = any(route.layout != "packed" for route in routes)
    return is_long and is_rectangle and options.chunk_size is None and options.cache != "none"


def _sizes(probes: list[Probe], route: Route) -> Sizes:
    """The target's layers, and then a draft model's, which are never rounded or dropped."""
    layers = []
    for probe in probes:
        own = route if probe is probes[0] else Route(route.layout, "dynamic")
        windows = own.windows(probe.model.config) if own.cache == "sliding" else []
        for layer, *parts in probe.plainest.shapes:
            size = sum(stored_bytes(shape, probe.model.dtype.itemsize, own) for shape in parts)  # type: ignore[arg-type]
            layers.append((windows[layer] if layer < len(windows) else None, size))  # a looped model has more
    return Sizes(tuple(layers), state=0 if route.cache == "none" else probes[0].plainest.state_bytes)
