"""From a planned job to the parts that the loop is handed."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from numbers import Integral
from typing import Any

import numpy as np
import torch
from transformers import RepetitionPenaltyLogitsProcessor, TopKLogitsWarper, TopPLogitsWarper

from labkit.errors import LabkitError
from labkit.foundation.gpu.graphs import GraphRunner
from labkit.foundation.models.model import Model
from labkit.foundation.models.runner import TransformersRunner
from labkit.foundation.options import Options
from labkit.foundation.quantization.layers import weight_count
from labkit.foundation.request.backend import Backend, make_runner, make_store
from labkit.foundation.request.generation_config import penalises_by_row
from labkit.foundation.request.job import Job
from labkit.foundation.request.plan import Plan
from labkit.foundation.request.probe import Probe, distance
from labkit.foundation.request.reuse import prefix_caching
from labkit.foundation.results.trace import Trace
from labkit.textbook.caches.sliding import SlidingStore
from labkit.textbook.caches.store import Store
from labkit.textbook.device import Clock, put
from labkit.textbook.loop import Listener, Parts, Speculation
from labkit.textbook.row import Processor, Row, SamplePoint
from labkit.textbook.sampling import DRAWN_SEEDS, Sampler
from labkit.textbook.scheduler import Scheduler
from labkit.textbook.speculation.adaptive import Adaptive
from labkit.textbook.speculation.check import DraftSampler, SpeculativeSampler
from labkit.textbook.speculation.confident import ConfidentDrafter, ConfidentLookup
from labkit.textbook.speculation.draft_lengths import ByRule, DraftLengths, heuristic
from labkit.textbook.speculation.drafters import Drafter, FunctionDrafter, Lookup, ModelDrafter


def make_parts(job: Job) -> Parts:
    model, options, plan = job.model, job.options, job.plan
    live, trace, clock = [row for row in job.rows if row.limit], Trace(), Clock()
    store = make_store_for(plan, plan.backend.windows(model.config), model.device)
    scheduler = plan.make_scheduler(live, plan.scheduler_config, store, clock)

    def runner(model: Model, backend: Backend, **more: Any) -> TransformersRunner:
        if options.cuda_graphs and live and backend.layout == "packed":
            longest = max(row.slots_needed for row in job.rows)
            allowed = 4 * Probe(model).rounding(longest)
            more["kind"] = partial(
                GraphRunner, longest=longest, agrees=lambda *both: distance(*both) <= allowed, notes=job.notes
            )
        return make_runner(model, backend, scheduler.store, trace, clock, prefix_length=plan.prefix_length, **more)

    columns = max((row.reserved.stop for row in live), default=0) if options.compile else 0
    runners = [runner(model, plan.backend, compiled_columns=columns, map_memory=options.map_memory)]
    if job.draft_backend:
        runners.append(runner(options.draft, job.draft_backend, role="draft"))
    listeners: list[Listener] = prefix_caching(job, scheduler.store) if options.prefix else []
    listeners.append(PreemptionLog(scheduler, trace))
    listeners += runners[0].adapter.listeners(job.prompts, options, runners, job.notes)
    if job.constraints:
        listeners.append(job.constraints)
    if options.on_token or options.on_progress:
        listeners.append(Callbacks(options, job.rows))
    speculation = None if options.draft is None else _speculation(job, runners[-1], scheduler)
    sampler = _sampler(job, SpeculativeSampler if speculation else Sampler)
    is_greedy = not (sampler.processors or sampler.banned or any(row.temperature or row.processors for row in live))
    return Parts(scheduler, runners[0], None if is_greedy else sampler, speculation, listeners)


def make_store_for(plan: Plan, windows: list[int | None], device: torch.device) -> Store:
    memory = plan.memory
    store = make_store(plan.backend, windows, device, memory.static_slots)
    store.limit = memory.slots
    if isinstance(store, SlidingStore):
        store.shares = memory.sizes.shares
    return store


@dataclass(frozen=True)
class PreemptionLog(Listener):
    scheduler: Scheduler
    trace: Trace

    def stepped(self) -> None:
        if self.scheduler.preempted:
            self.trace[-1].preempted, self.scheduler.preempted = self.scheduler.preempted, []


def make_schedule(plan: Plan, draft_size: float, scheduler: Scheduler) -> DraftLengths:
    schedule = plan.draft_schedule
    if callable(schedule):
        return ByRule(plan.draft_tokens, _checked_rule(schedule))
    if schedule == "adaptive":
        return Adaptive(plan.draft_tokens, draft_size, scheduler.waiting)
    return ByRule(plan.draft_tokens, heuristic) if schedule == "heuristic" else DraftLengths(plan.draft_tokens)


def _checked_rule(rule: Callable[[int, int], Any]) -> Callable[[int, int], int]:
    def length(drafted: int, accepted: int) -> int:
        if not isinstance(answer := rule(drafted, accepted), Integral) or int(answer) < 0:
            raise LabkitError(f"A draft_schedule function must return a whole number, 0 or more, not {answer!r:.80}.")
        return int(answer)

    return length


def _sampler(job: Job, kind: type[Sampler]) -> Sampler:
    options, processors = job.options, job.adapter.processors(job.options)
    if options.repetition_penalty not in (None, 1) and not penalises_by_row(job.adapter):
        processors.insert(0, partial(_penalise, RepetitionPenaltyLogitsProcessor(float(options.repetition_penalty))))
    filters: list[Processor] = [TopKLogitsWarper(options.top_k)] if options.top_k else []
    if options.top_p is not None and options.top_p < 1:
        filters.append(TopPLogitsWarper(options.top_p))
    in_two_rounds = isinstance(options.seed, int) and options.seed in DRAWN_SEEDS
    return kind(processors, filters, in_two_rounds, job.constraints.banned if job.constraints else None)


def _penalise(penalty: Processor, points: list[SamplePoint], scores: torch.Tensor) -> torch.Tensor:
    """A token is penalised once however often it occurs, so a short history is filled up with one of its own."""
    histories = [point.history for point in points]
    longest = max(map(len, histories))
    filled = np.array([history + history[:1] * (longest - len(history)) for history in histories])
    return penalty(put(filled, scores.device), scores)


def _speculation(job: Job, runner: TransformersRunner, scheduler: Scheduler) -> Speculation:
    given, is_a_model = job.options.draft, runner.role == "draft"
    lengths = make_schedule(job.plan, _decoder_size(given) / _decoder_size(job.model) if is_a_model else 0.0, scheduler)
    drafter: Drafter
    if is_a_model:
        parts = (runner, _sampler(job, DraftSampler), scheduler.next_chunk, job.model.logits_size)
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
    return weight_count(model.hf.get_decoder() if model.hf.config.is_encoder_decoder else model.hf)


class Callbacks(Listener):
    """The caller's `on_token` and `on_progress`."""

    def __init__(self, options: Options, rows: list[Row]) -> None:
        self.on_token, self.on_progress = options.on_token, options.on_progress
        self.shown: Counter[int] = Counter()  # characters, by row
        self.total, self.done = len(rows), sum(row.finish_reason is not None for row in rows)

    def token(self, row: Row) -> None:
        self.done += row.finish_reason is not None
        if self.on_token:
            new_text, self.shown[row.index] = row.detokenizer.text[self.shown[row.index] :], len(row.detokenizer.text)
            self.on_token(row.index, row.output[-1], new_text)

    def stepped(self) -> None:
        if self.on_progress:
            self.on_progress(self.done, self.total)
