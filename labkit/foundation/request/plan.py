"""The plan of a run: every option that the caller left open, decided once. Making it needs no weights."""

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from labkit.errors import LabkitError
from labkit.foundation.image_tokens import image_ends
from labkit.foundation.options import Options
from labkit.foundation.request.backend import Backend
from labkit.foundation.request.memory import Memory, Sizes, has_room_to_share, plan_memory
from labkit.foundation.request.policy import PolicyScheduler
from labkit.textbook import admission
from labkit.textbook.preemption import PreemptingScheduler
from labkit.textbook.prefix_tree import acquire, prefixes_of, share_prefixes, shared_length
from labkit.textbook.row import Row
from labkit.textbook.scheduler import Scheduler, SchedulerConfig


@dataclass(frozen=True)
class Circumstances:
    """What a plan has to know of the model and its device."""

    on_gpu: bool
    sizes: Sizes
    room: float  # the bytes that the device has for a cache, when the caller sets no limit
    shares_keys: bool  # equal tokens in two rows have equal keys
    takes_pads: bool  # or else uneven rows must run one at a time


@dataclass(frozen=True)
class Plan:
    backend: Backend
    scheduler_config: SchedulerConfig
    share_prefix: bool
    prefix_length: int  # tokens that every row shares
    memory: Memory
    draft_schedule: str | Callable[[int, int], int]
    draft_tokens: int
    for_gpu: bool
    make_scheduler: Callable[..., Scheduler]

    def settings(self, options: Options) -> dict[str, Any]:
        """The options in force."""
        config = self.scheduler_config
        decided = {"layout": self.backend.layout, "cache": self.backend.cache, "share_prefix": self.share_prefix}
        decided |= {"continuous": config.continuous, "max_rows": config.max_rows, "cache_bits": self.backend.cache_bits}
        decided["tuned_for"] = "gpu" if self.for_gpu else "cpu"
        for name, limit in (("token_budget", config.token_budget), ("pass_tokens", config.pass_tokens)):
            decided[name] = limit if limit < math.inf else None
        if options.draft is not None:
            schedule = getattr(self.draft_schedule, "__name__", self.draft_schedule)
            decided |= {"draft_schedule": schedule, "draft_tokens": self.draft_tokens}
        if options.compile:
            decided["kernel"] = "torch"
        return options.described() | decided | {"kernels": list(self.backend.kernels)}


def make_plan(rows: list[Row], options: Options, backend: Backend, given: Circumstances, notes: list[str]) -> Plan:
    """It also gives each row its parent, its size and its reservation."""
    share_prefix, prefix_length = plan_sharing(rows, options, backend, given.shares_keys, given.sizes, notes)
    packed = backend.layout == "packed"
    # In a rectangle, a newcomer's prompt would pad every decoding row. Rows with a state take turns instead.
    pads_nobody = packed or bool(given.sizes.state and backend.layout != "equal_length")
    continuous = pads_nobody and options.drop_finished if options.continuous is None else options.continuous
    continuous = continuous or bool(options.policy)
    max_rows = options.max_rows or (256 if given.on_gpu else 32)
    if given.sizes.state and not (options.max_rows or options.memory_limit):
        max_rows = int(max(1, min(max_rows, given.room // (given.sizes.state * options.num_beams))))
    uneven = options.draft is not None or options.prefix or continuous or not options.drop_finished
    if uneven and not given.takes_pads:
        max_rows = 1
        notes.append("Rows of uneven length need pads, which the model cannot take, so they run one at a time.")
    is_bounded = options.memory_limit or options.policy
    budget = options.token_budget or (math.inf if is_bounded else max(given.room // given.sizes.token, 1))
    for row in rows:
        # Only a CPU's packed attention never lays the prefix out again for each row.
        own = (options.cache_capacity or row.slots_needed) - (prefix_length if packed and not given.on_gpu else 0)
        row.size = (own + row.source_length) * options.num_beams
    memory = plan_memory(rows, options, backend, given.sizes, prefix_length, max_rows, budget)
    default_pass = 16384 if given.on_gpu else 1024  # on a CPU, larger passes fall out of its caches
    config = SchedulerConfig(
        order=_order(rows, options, backend),
        max_rows=memory.max_rows,
        token_budget=budget,
        equal_lengths=backend.layout == "equal_length",
        continuous=continuous,
        drop_finished=options.drop_finished,
        pass_tokens=options.pass_tokens or (default_pass if packed else math.inf),
        chunk_size=options.chunk_size,
        chunk_remainder=options.chunk_remainder,
    )
    schedule = _draft_schedule(rows, options, notes)
    draft_tokens = options.draft_tokens or (16 if schedule == "adaptive" else 5)
    scheduler: Callable[..., Scheduler] = PreemptingScheduler if memory.preempts else Scheduler
    if options.policy:
        if given.sizes.arrive_whole or any(row.source_length for row in rows):
            raise LabkitError("Rows that start from an encoder's keys cannot be preempted. Leave out policy.")
        scheduler = partial(
            PolicyScheduler, policy=options.policy, request_of=partial(_request, options), sizes=given.sizes
        )
    return Plan(backend, config, share_prefix, prefix_length, memory, schedule, draft_tokens, given.on_gpu, scheduler)


def _request(options: Options, row: Row) -> admission.Request:
    cached, stored = row.shared, getattr(options.prefix, "cached_length", None)
    if stored and not row.slot_table.cached and (options.order or options.policy):  # it changes as the run goes on
        cached = max(cached, stored(row.tokens[: row.prompt_length - 1]))
    return admission.Request(row.index, row.arrival, row.source_length or row.prompt_length, row.limit, cached)


def _order(rows: list[Row], options: Options, backend: Backend) -> Callable[[Row], Any]:
    name = options.order or ("longest_first" if options.sort else "first_come")
    rank = name if callable(name) else getattr(admission, name)
    group = {row.parent: row.index for row in reversed(rows)}

    def order(row: Row) -> Any:
        value = rank(_request(options, row))
        if not all(isinstance(part, int | float) for part in (value if isinstance(value, tuple) else [value])):
            raise LabkitError(f"An order function must return a number or a tuple of numbers, not {value!r:.80}.")
        value = value if isinstance(value, tuple) else (value,)
        if backend.layout == "equal_length" and not options.order:
            value = (-row.prompt_length, *value)
        # In a tie, rows with one prefix stay together, so that it need not be kept for long.
        return value, group[row.parent] if name in ("longest_first", "longest_prefix_first") else 0

    return order


def _draft_schedule(rows: list[Row], options: Options, notes: list[str]) -> Any:
    schedule = options.draft_schedule or ("constant" if options.draft_tokens else "adaptive")
    if options.draft is not None and schedule == "adaptive" and any(row.temperature for row in rows):
        notes.append(
            "The adaptive schedule reads the clock, which no seed repeats, so sampling uses the heuristic one."
        )
        return "heuristic"
    return schedule


WORTH_SHARING = 4  # tokens; a shorter prefix does not pay for its extra pass


def plan_sharing(
    rows: list[Row], options: Options, backend: Backend, shares_keys: bool, sizes: Sizes, notes: list[str]
) -> tuple[bool, int]:
    """Give each row its parent. Returns whether anything is shared, and how many tokens all the rows share."""
    if options.share_prefix and not shares_keys:
        notes.append("An encoder-decoder's rows have no keys in common, so nothing is shared.")
    if options.share_prefix is False or backend.cache == "none" or not shares_keys:
        return False, 0
    common, paged = shared_length(rows), backend.cache == "paged"
    wanted = bool(options.share_prefix or options.prefix or paged or common >= WORTH_SHARING)
    common = common if wanted else 0
    if common and not has_room_to_share(rows, options, backend, sizes, common):
        notes.append("The memory limit has no room for a shared prefix's recurrent state, so nothing is shared.")
        return False, 0
    # Below the prefix of all rows they part unevenly, and under a limit some rows are promised their memory in advance.
    promised = options.num_beams > 1 or sizes.state or sizes.arrive_whole
    goes_deeper = backend.layout != "equal_length" and not (promised and options.memory_limit)
    if paged and goes_deeper:
        share_prefixes({row: row.prompt_length - 1 for row in rows})
        return True, common
    copies = _copies(rows, options, common, sizes) if goes_deeper and options.num_beams == 1 else {}
    if wanted or copies:
        share_prefixes({row: copies.get(row, common) for row in rows})
        _flatten(rows, common)
    return wanted or bool(copies), common


def _copies(rows: list[Row], options: Options, common: int, sizes: Sizes) -> dict[Row, int]:
    """The length of what a row has in common with some others: a whole prompt, as for sampling, or up to an image."""
    if options.compile:
        return {}
    ends = {row: sorted({*image_ends(row.tokens), row.prompt_length}) for row in rows}
    counts = Counter(tuple(row.tokens[:end]) for row in rows for end in ends[row])
    slots = options.memory_limit / sizes.token if options.memory_limit else options.token_budget or float("inf")
    lengths = {}
    for row in rows:
        repeated = max((end for end in ends[row] if counts[tuple(row.tokens[:end])] > 1), default=0)
        length = min(repeated, row.prompt_length - 1)
        fits = length + 1 + (options.cache_capacity or row.slots_needed) <= slots  # a static cache holds it and a copy
        if fits and length - common >= WORTH_SHARING:
            lengths[row] = length
    return lengths


def _flatten(rows: list[Row], common: int) -> None:
    """Only blocks share for free. Elsewhere, a repeated prompt starts straight from the prefix of all rows."""
    chains = [list(prefixes_of(row)) for row in rows]
    for chain in filter(None, chains):
        if len(chain[0].tokens) > common:
            chain[0].parent = chain[-1] if common else None
        chain[0].users = chain[-1].users = 0
    for row in rows:
        acquire(row)
