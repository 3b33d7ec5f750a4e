"""From bytes to slots: how large the cache may grow, and how each format is kept within that."""

import math
from collections import Counter
from dataclasses import dataclass
from functools import cached_property

from labkit.errors import LabkitError
from labkit.foundation.options import Options
from labkit.foundation.request.backend import Backend
from labkit.foundation.request.refusals import asks
from labkit.textbook.prefix_tree import prefixes_of
from labkit.textbook.row import Row


@dataclass(frozen=True)
class Sizes:
    layers: tuple[tuple[int | None, int], ...]  # each one's window, if the cache frees by it, and its bytes for a token
    state: int = 0  # the bytes of a row's recurrent state, however long the row
    arrive_whole: bool = False  # some keys, such as those of GIT's image, cannot be computed as memory allows

    @cached_property
    def token(self) -> int:
        return max(sum(size for _, size in self.layers), 1)

    @cached_property
    def shares(self) -> dict[int | None, float]:
        """Of a token's bytes, by window."""
        sizes: Counter[int | None] = Counter()
        for window, size in self.layers:
            sizes[window] += size
        return {window: size / self.token for window, size in sizes.items()}


@dataclass(frozen=True)
class Memory:
    sizes: Sizes
    slots: float  # the limit
    static_slots: int  # the size of a static cache
    max_rows: int
    preempts: bool


class RowTooLarge(LabkitError):
    def __init__(self, row: Row, needed: int, limit: float) -> None:
        self.cause = f"{asks(row)}, which takes {needed:,} bytes of cache"
        super().__init__(
            f"{self.cause}, past memory_limit={limit:,.0f}. Raise the limit to that, or lower max_new_tokens."
        )


def plan_memory(
    rows: list[Row], options: Options, backend: Backend, sizes: Sizes, prefix_length: int, max_rows: int, budget: float
) -> Memory:
    slots, preempts = math.inf, False
    if options.memory_limit and rows:
        needs = {row: _slots_alone(row, options, backend, sizes, prefix_length) for row in rows}
        largest = max(needs, key=needs.__getitem__)
        keys = math.ceil(needs[largest]) * sizes.token if sizes.layers else 0
        needed = keys + sizes.state * options.num_beams
        if needed > options.memory_limit:
            raise RowTooLarge(largest, needed, options.memory_limit)
        for_keys = options.memory_limit
        if sizes.state:
            max_rows, for_keys = _set_states_aside(rows, options, sizes, prefix_length, max_rows, keys)
        if sizes.layers:
            slots = int(for_keys // sizes.token)
            slots -= slots % backend.block_size if backend.cache == "paged" else 0
            if _must_be_promised(largest, options, backend, sizes):
                max_rows = min(max_rows, int(slots // needs[largest]))
            else:
                preempts = backend.cache != "static"
    static_slots = 0
    if backend.cache == "static" and rows:
        static_slots, max_rows = _reserve(rows, options, prefix_length, max_rows, min(budget, slots - prefix_length))
    return Memory(sizes, slots, static_slots, max_rows, preempts)


def _set_states_aside(
    rows: list[Row], options: Options, sizes: Sizes, prefix_length: int, max_rows: int, most_keys: int
) -> tuple[int, float]:
    """How many rows may have a state at once, and the bytes that this leaves for keys and values."""
    assert options.memory_limit
    room = options.memory_limit - (sizes.state if prefix_length else 0)  # the shared prefix has one too
    state = sizes.state * options.num_beams
    own_tokens = sum(row.prompt_length - prefix_length for row in rows) / len(rows)
    prompt_keys = own_tokens * sizes.token if sizes.layers else 0
    fitting = min(max_rows, len(rows), (room - most_keys) // state, room // (state + prompt_keys))
    fitting = max(int(fitting), 1)
    return fitting, room - fitting * state


def has_room_to_share(rows: list[Row], options: Options, backend: Backend, sizes: Sizes, prefix_length: int) -> bool:
    """Whether the limit leaves a shared prefix its state, beside any one row."""
    if not (sizes.state and options.memory_limit and rows):
        return True
    slots = max(_slots_alone(row, options, backend, sizes, prefix_length) for row in rows)
    keys = math.ceil(slots) * sizes.token if sizes.layers else 0
    return keys + sizes.state * (options.num_beams + 1) <= options.memory_limit


def _must_be_promised(row: Row, options: Options, backend: Backend, sizes: Sizes) -> bool:
    """Beams move in step and an encoder's keys lie outside the store, so these get their worst case on admission."""
    return options.num_beams > 1 or bool(row.source_length) or backend.cache == "none" or sizes.arrive_whole


def _slots_alone(row: Row, options: Options, backend: Backend, sizes: Sizes, prefix_length: int) -> float:
    slots: float = options.cache_capacity or row.slots_needed
    promised = _must_be_promised(row, options, backend, sizes)
    if any(sizes.shares) and not promised:
        at_once = max(min(options.chunk_size or row.prompt_length, row.prompt_length), 1 + (options.draft_tokens or 0))
        kept = {window: window - 1 + backend.sinks + at_once if window else slots for window in sizes.shares}
        slots = sum(share * min(slots, kept[window]) for window, share in sizes.shares.items())
    if backend.cache == "paged":
        slots += 2 * backend.block_size if any(sizes.shares) else 0  # a window begins and ends inside a block
        slots += -slots % backend.block_size
        slots += backend.block_size if promised and prefix_length else 0  # the prefix keeps a last block of its own
    # An encoder's keys are stacked anew when the batch changes, so for a moment there are two of them.
    return (slots + 2 * row.source_length) * options.num_beams


def _reserve(rows: list[Row], options: Options, prefix_length: int, max_rows: int, budget: float) -> tuple[int, int]:
    """Set each row's reservation in a static cache. Returns the cache's slots, and how many rows it takes."""
    needs = {row: (options.cache_capacity or row.slots_needed) - prefix_length for row in rows}
    repeated: dict[Row, int] = {}  # prompts that are computed once and copied
    for prefix in (prefix for row in rows for prefix in prefixes_of(row)):
        if len(prefix.tokens) > prefix_length:
            repeated[prefix] = len(prefix.tokens) - prefix_length
        else:
            prefix.reserved = range(prefix_length)
    widest, beams = max(needs.values()), options.num_beams
    tables = min(len(rows), max_rows) + min(len(repeated), max_rows)
    # Slot tables of one width are read as one view. Beams need them too: any beam must fit where another has left.
    even = beams > 1 or options.compile or tables * widest <= budget
    for row, need in (needs | repeated).items():
        row.reserved = range(prefix_length, prefix_length + (widest if even else need))
    if even:
        fitting = int(max(1, min(tables, budget / (widest * beams))))
        return prefix_length + fitting * beams * widest, max_rows if fitting == tables else fitting
    alone = max(need + repeated.get(row.parent, 0) for row, need in needs.items())  # type: ignore[arg-type]
    together = sum(sorted([*needs.values(), *repeated.values()])[-tables:])
    return prefix_length + int(max(alone, min(budget, together))), max_rows
