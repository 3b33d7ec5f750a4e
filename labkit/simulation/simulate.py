"""`labkit.simulate`: plan and run requests as `generate` would, with a cost model in the place of the weights."""

from dataclasses import replace
from numbers import Integral, Real
from typing import Any

import torch

from labkit.errors import LabkitError
from labkit.foundation.models.model import Model
from labkit.foundation.options import Options, parse
from labkit.foundation.request import refusals, remarks
from labkit.foundation.request.backend import Backend, make_layout
from labkit.foundation.request.memory import Sizes
from labkit.foundation.request.parts import PreemptionLog, make_schedule, make_scheduler
from labkit.foundation.request.plan import Circumstances, Plan, make_plan
from labkit.foundation.results.run import Run
from labkit.foundation.results.trace import Trace
from labkit.foundation.timing import collector_paused
from labkit.simulation import virtual
from labkit.simulation.deployment import Deployment, assumed_draft, price
from labkit.simulation.hardware import THIS_MACHINE, default_bits, find_hardware
from labkit.simulation.load import Load, as_load
from labkit.simulation.shapes import find_shape
from labkit.textbook.loop import Parts, Speculation
from labkit.textbook.passes import ModelRunner
from labkit.textbook.row import Row
from labkit.textbook.sampling import Sampler
from labkit.textbook.speculation.drafters import Drafter, FunctionDrafter

NEED_A_MODEL = (
    *("stop", "stop_when", "prefix", "kernel", "compile", "temperature", "top_k", "top_p", "repetition_penalty"),
    *("logits_processors", "num_beams", "language", "task", "on_token", "on_progress", "json_schema", "regex"),
)


def simulate(
    model: Any,
    requests: Any,
    *,
    hardware: Any = "A100-40GB",
    draft: Any = None,
    acceptance: float = 0.7,
    shared_tokens: int = 0,
    rate: float | None = None,
    seed: int = 0,
    weight_bits: int | None = None,
    bits: int | None = None,
    **options: Any,
) -> Run:
    """Estimate a run without running it. docs/simulation.md has the details.

    `model` and `draft` are a built-in name such as "llama-3-8b", a config, a Hub name or folder, or a Model.
    `requests` are (prompt, new) lengths, a `Load` or its file; or a real `Run`, whose passes are then priced.
    `rate` makes them Poisson arrivals. Each guess of a draft is right with chance `acceptance`. All prompts begin with
    the same `shared_tokens`. `bits` is the size of a weight and of a cached number. `options` are those of `generate`.
    """
    _check_numbers(acceptance, shared_tokens, weight_bits, bits)
    device, target, notes = find_hardware(hardware), find_shape(model), list[str]()
    small = None if draft is None or draft == "lookup" else find_shape(draft)
    usual_weight_bits, usual_bits = default_bits(device)
    if isinstance(model, Model) and model.quantization:
        weight_bits = weight_bits or round(8 * model.weight_bytes / target.weights)
        notes.append(f"The weights are priced at {weight_bits} bits each, as if a low-bit product read them.")
    deployment = Deployment(target, small, device, weight_bits or bits or usual_weight_bits, bits or usual_bits)
    if isinstance(requests, Run):
        if options or rate or shared_tokens:
            name = next(iter(options), "rate" if rate else "shared_tokens")
            raise LabkitError(f"A real run's passes are priced as they ran. Give {name} to generate instead.")
        drafted = bool(requests.trace.of("draft"))
        small = (small or assumed_draft(requests, target, notes)) if drafted else None
        return price(requests, replace(deployment, draft=small), notes)
    load = as_load(requests) if rate is None else as_load(requests).at(rate, seed)
    asked = parse({"arrivals": load.arrivals} | options | {"draft": None if draft is None else "lookup"})
    for name in NEED_A_MODEL:
        if getattr(asked, name) != getattr(Options, name):
            raise LabkitError(f"{name} needs a real model. Run it with generate, and give simulate that run to price.")
    if "cuda_graphs" in options or device.name == THIS_MACHINE:
        deployment = replace(deployment, cuda_graphs=asked.cuda_graphs)
    deployment.check_fits(asked.memory_limit)
    with collector_paused():
        run = _serve(deployment, load, asked, shared_tokens, virtual.Guesses(acceptance, seed))
    run.notes += notes
    if draft is not None:
        run.settings |= {"draft": small.name if small else "lookup", "acceptance": acceptance}
    return run


def _check_numbers(acceptance: Any, shared_tokens: Any, weight_bits: Any, bits: Any) -> None:
    if not isinstance(acceptance, Real) or not 0 <= float(acceptance) <= 1:
        raise LabkitError(f"acceptance must be a chance, from 0 to 1, not {acceptance!r:.80}.")
    if not isinstance(shared_tokens, Integral) or int(shared_tokens) < 0:
        raise LabkitError(f"shared_tokens must be a whole number, 0 or more, not {shared_tokens!r:.80}.")
    if weight_bits not in (None, 4, 8, 16, 32) or bits not in (None, 16, 32):
        raise LabkitError("weight_bits must be 4, 8, 16 or 32, and bits 16 or 32. For a smaller cache, use cache_bits.")


def _serve(deployment: Deployment, load: Load, asked: Options, shared_tokens: int, guesses: virtual.Guesses) -> Run:
    lengths, notes = [new for _, new in load.lengths], list(remarks.idle_options(asked))
    limits = lengths if asked.max_new_tokens is None else asked.max_new_tokens
    options = replace(asked, max_new_tokens=limits, memory_limit=asked.memory_limit or deployment.room)
    rows = _rows(load, options, shared_tokens)
    live = [row for row in rows if row.limit and lengths[row.index]]
    plan = _plan(deployment, live, options, notes)
    engine = virtual.VirtualEngine(_parts(deployment, live, plan, options, guesses), lengths)
    engine.run()
    return Run(
        texts=[""] * len(rows),
        token_ids=[row.output for row in rows],
        finish_reasons=[row.finish_reason or "length" for row in rows],
        logprobs=[row.logprobs for row in rows],
        prompt_ids=[row.tokens[: row.prompt_length] for row in rows],
        arrivals=[row.arrival for row in rows],
        beams=[[] for _ in rows],
        trace=Trace(engine.target.trace),
        seconds=engine.target.clock.now(),
        settings=plan.settings(options),
        lossy=list(remarks.lossy_options(options)),
        notes=[*notes, "The ids of a simulation stand for no text."],
        environment=deployment.environment(),
        estimated=True,
    )


def _rows(load: Load, options: Options, shared_tokens: int) -> list[Row]:
    rows = []
    settings = zip(
        load.lengths, *(options.per_row(name, len(load)) for name in ("max_new_tokens", "arrivals")), strict=True
    )
    for index, ((length, _), limit, arrival) in enumerate(settings):
        shared = min(shared_tokens, length - 1)
        tokens = [virtual.FIRST_PROMPT_ID] * shared + [virtual.FIRST_PROMPT_ID + 1 + index] * (length - shared)
        rows.append(Row(index, tokens, length, limit=limit, eos_ids=(virtual.END,), arrival=arrival or 0.0))
    return rows


def _plan(deployment: Deployment, rows: list[Row], options: Options, notes: list[str]) -> Plan:
    target = deployment.target
    if rows:
        refusals.check_sizes(rows, options, min(filter(None, target.layer_windows), default=None))
        if target.context and (longest := max(row.slots_needed for row in rows)) > target.context:
            notes.append(f"A row of {longest:,} tokens is past the context of {target.name}. It is priced anyway.")
    backend = Backend(
        options.layout or "packed",
        options.cache or ("sliding" if options.window else "static" if options.cache_capacity else "paged"),
        block_size=options.block_size,
        cache_bits=options.cache_bits,
        window=options.window,
        sinks=options.sink_tokens,
    )
    sizes = Sizes(deployment.sizes("target", backend).layers + deployment.sizes("draft", backend).layers)
    given = Circumstances(not deployment.hardware.is_cpu, sizes, deployment.room, shares_keys=True, takes_pads=True)
    return make_plan(rows, options, backend, given, notes)


def _parts(deployment: Deployment, rows: list[Row], plan: Plan, options: Options, guesses: virtual.Guesses) -> Parts:
    clock, trace, backend = virtual.VirtualClock(), Trace(), plan.backend
    windows = [backend.window or window for window in deployment.target.layer_windows]
    scheduler = make_scheduler(rows, plan, windows, torch.device("cpu"), clock)

    def runner(role: str, backend: Backend) -> ModelRunner:
        cost, sizes = deployment.cost(role, backend), deployment.sizes(role, backend)

        layout = make_layout(backend, list(cost.shape.layer_windows), virtual.END, torch.float16, plan.prefix_length)
        return virtual.VirtualRunner(role, layout, scheduler.store, trace, clock, options.map_memory, cost, sizes)

    speculation = None
    if options.draft is not None:
        drafter: Drafter = FunctionDrafter(guesses)
        if deployment.draft:
            drafter = virtual.VirtualDrafter(
                runner("draft", Backend("packed", backend.cache)), Sampler(), scheduler.next_chunk, 0
            )
            drafter.guesses = guesses
        draft_size = deployment.draft.weights / deployment.target.weights if deployment.draft else 0.0
        speculation = Speculation(drafter, make_schedule(plan, draft_size, scheduler))
    return Parts(scheduler, runner("target", backend), None, speculation, [PreemptionLog(scheduler, trace)])


STEPS = 6  # of halving the interval, which leaves under 2% of the ceiling


def highest_rate(model: Any, requests: Any, first_token: float, between_tokens: float, **options: Any) -> float:
    """An estimate of the most requests per second, as Poisson arrivals, that meet both targets.

    The targets are seconds, for the 99th percentile. `options` go to `simulate`. It is 0 if no rate meets them.
    """
    load = as_load(requests)
    # A short burst can be absorbed, but nothing above what a saturated server gets through can be kept up.
    saturated = simulate(model, load.lengths, **options)
    low, high = 0.0, saturated.latency().requests_per_second
    for _ in range(STEPS if high else 0):
        rate = (low + high) / 2
        found = simulate(model, load.at(rate), **options).latency()
        meets = found.first_token_p99 <= first_token and found.between_tokens_p99 <= between_tokens
        low, high = (rate, high) if meets else (low, rate)
    return low
