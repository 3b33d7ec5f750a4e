"""From a planned job to the parts that the loop is handed."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from numbers import Integral
from typing import Any

import torch
from transformers import TopKLogitsWarper, TopPLogitsWarper

from labkit.errors import LabkitError
from labkit.foundation.adaptive import Adaptive, ConfidentDrafter, ConfidentLookup
from labkit.foundation.gpu.graphs import Graphs
from labkit.foundation.gpu.sampling import BatchSampler
from labkit.foundation.inputs.text import Decoding
from labkit.foundation.models.model import Model
from labkit.foundation.request.callbacks import Callbacks
from labkit.foundation.request.job import Job
from labkit.foundation.request.options import Options
from labkit.foundation.request.plan import Plan
from labkit.foundation.request.prefix_cache import PrefixCache, cache_listeners
from labkit.foundation.request.probe import Probe, distance
from labkit.foundation.request.route import make_decoding, make_store
from labkit.foundation.request.stored_prefix import stored_prefix_listeners
from labkit.foundation.results.trace import Trace
from labkit.textbook.caches.sliding import SlidingStore
from labkit.textbook.device import Clock
from labkit.textbook.loop import Listener, Parts, Speculation
from labkit.textbook.preemption import PreemptingScheduler
from labkit.textbook.row import Processor, Row
from labkit.textbook.scheduler import Scheduler
from labkit.textbook.speculation.check import SpeculativeSampler
from labkit.textbook.speculation.draft_lengths import ByRule, DraftLengths, heuristic
from labkit.textbook.speculation.drafters import Drafter, FunctionDrafter, Lookup, ModelDrafter


def make_parts(job: Job) -> Parts:
    model, options, plan = job.model, job.options, job.plan
    live, trace, clock = [row for row in job.rows if row.limit], Trace(), Clock()
    scheduler = make_scheduler(live, plan, plan.route.windows(model.config), model.device, clock)
    store = scheduler.store
    columns = max((row.reserved.stop for row in live), default=0) if options.compile else 0
    common: dict[str, Any] = {"store": store, "trace": trace, "clock": clock, "prefix_length": plan.prefix_length}
    target = make_decoding(model, plan.route, **common, compiled_columns=columns, map_memory=options.map_memory)
    draft = make_decoding(options.draft, job.draft_route, **common, role="draft") if job.draft_route else None
    if options.cuda_graphs and live:
        target, draft = _with_graphs(target, job), draft and _with_graphs(draft, job)
    sampler = _sampler(job)
    listeners = [
        *(cache_listeners if isinstance(options.prefix, PrefixCache) else stored_prefix_listeners)(job, store),
        PreemptionLog(scheduler, trace),
        *job.kind.listeners(job.prompts, options, target, draft, job.notes),
    ]
    if options.on_token or options.on_progress:
        listeners.append(Callbacks(options, job.rows))
    speculation = None
    if options.draft is not None:
        speculation = _speculation(job, draft, sampler, scheduler)
    return Parts(
        scheduler=scheduler,
        target=target.runner,
        sampler=sampler if any(row.temperature or row.processors for row in live) else None,
        speculation=speculation,
        listeners=listeners,
    )


def make_scheduler(
    rows: list[Row], plan: Plan, windows: list[int | None], device: torch.device, clock: Clock
) -> Scheduler:
    memory = plan.memory
    store = make_store(plan.route, windows, device, memory.static_slots)
    store.limit = memory.slots
    if isinstance(store, SlidingStore):
        store.shares = memory.sizes.shares
    return (PreemptingScheduler if memory.preempts else Scheduler)(rows, plan.rules, store, clock)


@dataclass(frozen=True)
class PreemptionLog(Listener):
    scheduler: Scheduler
    trace: Trace

    def stepped(self) -> None:
        if self.scheduler.preempted:
            self.trace[-1].preempted, self.scheduler.preempted = self.scheduler.preempted, []


def make_schedule(plan: Plan, relative_cost: float, scheduler: Scheduler) -> DraftLengths:
    schedule = plan.draft_schedule
    if callable(schedule):
        return ByRule(plan.draft_tokens, _checked_rule(schedule))
    if schedule == "adaptive":
        return Adaptive(plan.draft_tokens, relative_cost, scheduler.waiting)
    return ByRule(plan.draft_tokens, heuristic) if schedule == "heuristic" else DraftLengths(plan.draft_tokens)


def _checked_rule(rule: Callable[[int, int], Any]) -> Callable[[int, int], int]:
    def length(drafted: int, accepted: int) -> int:
        if not isinstance(answer := rule(drafted, accepted), Integral) or int(answer) < 0:
            raise LabkitError(f"A draft_schedule function must return a whole number, 0 or more, not {answer!r:.80}.")
        return int(answer)

    return length


def _with_graphs(decoding: Decoding, job: Job) -> Decoding:
    longest = max(row.slots_needed for row in job.rows)
    allowed = 4 * Probe(decoding.call.reader.model).rounding(longest)
    graphs = Graphs(decoding.call, longest, lambda ours, plain: distance(ours, plain) <= allowed, job.notes)
    return replace(decoding, runner=replace(decoding.runner, decoder=graphs))


def _sampler(job: Job) -> SpeculativeSampler:
    options = job.options
    if not job.plan.for_gpu or not job.rows:
        return SpeculativeSampler(_filters(options))
    processors = job.rows[0].processors
    own = processors[: len(processors) - len(options.logits_processors)]
    return BatchSampler(_filters(options), own, seeded=options.seed is not None)


def _filters(options: Options) -> list[Processor]:
    filters: list[Processor] = [TopKLogitsWarper(options.top_k)] if options.top_k else []
    if options.top_p is not None and options.top_p < 1:
        filters.append(TopPLogitsWarper(options.top_p))
    return filters


def _speculation(job: Job, draft: Decoding | None, sampler: SpeculativeSampler, scheduler: Scheduler) -> Speculation:
    given, plan = job.options.draft, job.plan
    lengths = make_schedule(plan, _decoder_size(given) / _decoder_size(job.model) if draft else 0.0, scheduler)
    drafter: Drafter
    if draft:
        parts = (draft.runner, sampler, plan.rules, job.model.logits_size)
        drafter = ConfidentDrafter(*parts, lengths) if isinstance(lengths, Adaptive) else ModelDrafter(*parts)
    elif given == "lookup":
        drafter = ConfidentLookup(lengths) if isinstance(lengths, Adaptive) else Lookup()
    else:
        drafter = FunctionDrafter(_checked(given, job.model.vocabulary_size))
    return Speculation(drafter, lengths)


def _checked(function: Callable[..., Any], vocabulary: int) -> Callable[[list[int], int], list[int]]:
    def is_id(token: object) -> bool:
        return isinstance(token, Integral) and 0 <= int(token) < vocabulary

    def draft(tokens: list[int], count: int) -> list[int]:
        guess = function(tokens, count)
        guess = guess.tolist() if hasattr(guess, "tolist") else guess
        if not isinstance(guess, list | tuple) or not all(map(is_id, guess)):
            raise LabkitError(f"A draft function must return a list of the model's token ids, not {guess!r:.80}.")
        return [int(token) for token in guess]

    return draft


def _decoder_size(model: Model) -> int:
    return (model.hf.get_decoder() if model.hf.config.is_encoder_decoder else model.hf).num_parameters()
