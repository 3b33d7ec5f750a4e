"""Plan and run a load as `generate` would, with a cost model in the place of the weights."""

from collections.abc import Hashable
from dataclasses import replace

import torch

from labkit.errors import LabkitError
from labkit.foundation.options import MOST_TOKENS, Options
from labkit.foundation.request import refusals, remarks
from labkit.foundation.request.backend import Backend, default_cache, make_layout
from labkit.foundation.request.memory import RowTooLarge, Sizes
from labkit.foundation.request.parts import PreemptionLog, make_schedule, make_store_for
from labkit.foundation.request.plan import Circumstances, Plan, make_plan
from labkit.foundation.results.run import Run
from labkit.foundation.results.trace import Trace
from labkit.simulation import virtual
from labkit.simulation.deployment import Deployment
from labkit.simulation.load import Load
from labkit.textbook.caches.store import Store
from labkit.textbook.loop import Parts, Speculation
from labkit.textbook.passes import ModelRunner
from labkit.textbook.row import Row
from labkit.textbook.sampling import Sampler
from labkit.textbook.speculation.drafters import Drafter, FunctionDrafter


def serve(deployment: Deployment, load: Load, asked: Options, guesses: virtual.Guesses) -> Run:
    backend = Backend(
        asked.layout or "packed",
        default_cache(asked, "paged"),
        block_size=asked.block_size,
        cache_bits=asked.cache_bits or 8,
        window=asked.window,
        sinks=asked.sink_tokens,
    )
    is_tuned = deployment.cuda_graphs is None and asked.cache is None and backend.cache == "paged"
    cache_bits = None if backend.cache == "quantized" else asked.cache_bits
    deployment = replace(deployment, cache_bits=cache_bits, frees_windows=is_tuned)
    notes = [*remarks.idle_options(replace(asked, cache_bits=None)), *deployment.notes()]
    notes += [f"{load.name}: {note}." for note in load.notes]
    lengths = [new for _, new in load.lengths]
    limits = lengths if asked.max_new_tokens is None else asked.max_new_tokens
    options = replace(asked, max_new_tokens=limits, memory_limit=asked.memory_limit or deployment.room)
    rows = _rows(load, options)
    live = [row for row in rows if row.limit and lengths[row.index]]
    try:
        plan = _plan(deployment, live, options, backend, notes)
    except RowTooLarge as refusal:
        if asked.memory_limit:
            raise
        raise LabkitError(
            f"{refusal.cause}. That does not fit on {deployment.place}, where the weights leave "
            f"{deployment.room:,.0f}. Give more gpus, or fewer bits."
        ) from None
    if options.policy and asked.max_new_tokens is None:  # or the limit would give the reply's length away
        for row in live:
            row.limit = (deployment.target.context or MOST_TOKENS) + 1 - row.prompt_length
    engine = virtual.VirtualEngine(_parts(deployment, live, plan, options, guesses, load.prefilled), lengths)
    engine.run()
    lossy = ["the weights are rounded to FP8"] * (deployment.bits == 8) + list(remarks.lossy_options(options))
    if deployment.number_bits < 16 and backend.cache != "quantized":
        lossy.append(f"the cache is rounded to {deployment.number_bits} bits")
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
        lossy=lossy,
        notes=[*notes, "The ids of a simulation stand for no text."],
        environment=deployment.environment(),
        estimated=True,
    )


def _rows(load: Load, options: Options) -> list[Row]:
    ids: dict[Hashable, int] = {}

    def run_of(name: Hashable, length: int) -> list[int]:
        return [ids.setdefault(name, virtual.FIRST_PROMPT_ID + len(ids))] * length

    rows = []
    limits, arrivals = (options.per_row(name, len(load)) for name in ("max_new_tokens", "arrivals"))
    for index, ((length, _), limit, arrival) in enumerate(zip(load.lengths, limits, arrivals, strict=True)):
        tokens: list[int] = []
        for name, size in (*load.pieces(index), (("own", index), length)):
            tokens += run_of(name, min(size, length - 1 - len(tokens)))
        tokens += run_of(("own", index), 1)
        rows.append(Row(index, tokens, length, limit=limit, eos_ids=(virtual.END,), arrival=arrival or 0.0))
    return rows


def _plan(deployment: Deployment, rows: list[Row], options: Options, backend: Backend, notes: list[str]) -> Plan:
    if rows:
        windows = (keys.window for keys in deployment.target.cache.keys)
        refusals.check_sizes(rows, options, min(filter(None, windows), default=None))
    sizes = deployment.sizes("target", backend)
    if deployment.draft:
        sizes = Sizes(sizes.layers + tuple((None, size) for _, size in deployment.sizes("draft", backend).layers))
    given = Circumstances(not deployment.hardware.is_cpu, sizes, deployment.room, shares_keys=True, takes_pads=True)
    return make_plan(rows, options, backend, given, notes)


def _parts(
    deployment: Deployment, rows: list[Row], plan: Plan, options: Options, guesses: virtual.Guesses, prefilled: int
) -> Parts:
    clock, trace, backend = virtual.VirtualClock(), Trace(), plan.backend

    def windows(role: str) -> list[int | None]:
        return [keys.window for keys in deployment.part(role, backend)[0].cache.keys] or [None]

    store: Store
    if deployment.frees_windows and any(plan.memory.sizes.shares):
        store = virtual.WindowedPagedStore(backend.block_size, plan.memory, options.chunk_size)
    else:
        store = make_store_for(plan, windows("target"), torch.device("cpu"))
    scheduler = plan.make_scheduler(rows, plan.scheduler_config, store, clock)

    def runner(role: str, backend: Backend) -> ModelRunner:
        cost, sizes = deployment.cost(role, backend), deployment.sizes(role, backend)
        layout = make_layout(backend, windows(role), virtual.END, torch.float16, plan.prefix_length)
        return virtual.VirtualRunner(role, layout, store, trace, clock, options.map_memory, cost, sizes)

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
    listeners = [PreemptionLog(scheduler, trace), virtual.Handover(store, prefilled)]
    return Parts(scheduler, runner("target", backend), None, speculation, listeners)
