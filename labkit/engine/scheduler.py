"""Which rows run together, and which of their tokens go into the next pass."""

from collections import deque
from dataclasses import dataclass
from itertools import groupby

from labkit.engine.options import Options
from labkit.engine.row import Row


@dataclass
class Wave:
    """Rows that take turns in the same places. Without continuous batching, a wave is usually one batch."""

    waiting: deque[Row]
    places: int
    lane_width: int  # cache slots of one place


def plan_waves(rows: list[Row], options: Options, prefix_length: int) -> list[Wave]:
    assert options.token_budget and options.max_rows
    budget, max_rows = options.token_budget, options.max_rows
    # Sorted rows need few pads. The longest go first, so that running out of memory happens at once.
    rows = sorted(rows, key=lambda row: (row.arrival, -row.prompt_length - row.source_length if options.sort else 0))
    groups = [rows]
    if options.layout == "equal_length":
        by_length = sorted(rows, key=lambda row: -row.prompt_length)
        groups = [list(group) for _, group in groupby(by_length, key=lambda row: row.prompt_length)]

    def size(row: Row) -> int:
        """What a row costs of the budget. Only the packed layout never lays the prefix out again."""
        own = row.slots_needed - (prefix_length if options.layout == "packed" else 0)
        return (own + row.source_length) * options.num_beams

    def places(largest: int) -> int:
        return max(1, min(max_rows, budget // largest))

    def joins(row: Row, wave: list[Row], largest: int) -> bool:
        if options.arrivals is not None:
            return True
        if options.continuous:  # start afresh only when shorter rows would have twice the places
            return len(wave) < places(largest) or places(size(row)) < 2 * places(largest)
        return len(wave) < places(max(largest, size(row)))

    waves: list[list[Row]] = []
    for group in groups:
        largest = 0
        for row in group:
            if not largest or not joins(row, waves[-1], largest):
                waves.append([])
                largest = 0
            waves[-1].append(row)
            largest = max(largest, size(row))
    return [
        Wave(
            deque(wave),
            min(len(wave), places(max(map(size, wave)))),
            (options.cache_capacity or max(row.slots_needed for row in wave)) - prefix_length,
        )
        for wave in waves
    ]


def admit(wave: Wave, active: list[Row], continuous: bool, now: float) -> list[Row]:
    """A batch waits until the last one has left. Continuous batching fills a free place at once."""
    free = wave.places - len({row.index for row in active}) if continuous or not active else 0
    admitted: list[Row] = []
    while wave.waiting and len(admitted) < free and wave.waiting[0].arrival <= now:
        admitted.append(wave.waiting.popleft())
    return admitted


def plan_feeds(prefixes: list[Row], active: list[Row], options: Options) -> list[tuple[Row, int]]:
    """The rows of the next pass, each with how many of its known tokens it feeds."""
    starting = [row for row in [*prefixes, *active] if row.opened and not row.decoding]
    decoding = [row for row in active if row.decoding]
    if not options.continuous:  # one phase at a time: the prefixes, the prompts, then decoding
        starting = [row for row in starting if row.is_prefix] or starting
        decoding = [] if starting else decoding
    plan, room = [(row, row.unfed) for row in decoding], options.pass_tokens or float("inf")
    for row in starting:
        count = chunk(row.unfed, options)
        if count > room and len(plan) > len(decoding):
            break
        plan.append((row, count))
        room -= count
    return plan


def chunk(unfed: int, options: Options) -> int:
    """Chunked prefill is no more than this slice."""
    if options.chunk_size is None:
        return unfed
    if unfed >= options.chunk_size:
        return options.chunk_size
    return unfed if options.chunk_remainder == "short" else 1
