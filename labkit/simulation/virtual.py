"""Stand-ins for what needs a model or takes time. Everything else in a simulation is the engine itself."""

import math
import random
from dataclasses import dataclass

import torch

from labkit.foundation.request.memory import Memory, Sizes
from labkit.simulation.cost import Cost
from labkit.textbook.caches.dynamic import DynamicStore
from labkit.textbook.caches.paged import PagedStore
from labkit.textbook.caches.store import SlotTable, Store
from labkit.textbook.device import Clock
from labkit.textbook.loop import Engine, Listener, Parts
from labkit.textbook.passes import ModelRunner, Pass
from labkit.textbook.row import Choice, Row, SamplePoint
from labkit.textbook.speculation.drafters import ModelDrafter

END, RIGHT, WRONG, FIRST_PROMPT_ID = 0, 1, 2, 3  # the ids of a simulation
SAYS_END, SAYS_MORE = Choice(END, 0.0), Choice(RIGHT, 0.0)
NO_LOGITS = torch.empty(0, device="cpu")


class VirtualClock(Clock):
    def start(self) -> None:
        self.time = 0.0

    def now(self) -> float:
        return self.time

    def wait_until(self, moment: float) -> None:
        self.time = max(self.time, moment)


@dataclass(eq=False)
class VirtualRunner(ModelRunner):
    """Moves the clock on by what the pass would take."""

    cost: Cost
    sizes: Sizes

    def forward(self, pass_: Pass, tables: list[SlotTable]) -> torch.Tensor:
        self.clock.wait_until(self.clock.now() + self.cost.seconds(pass_))
        return NO_LOGITS

    def one_pass_of(self, counts: dict[Row, int]) -> dict[Row, int]:
        return counts

    def cache_bytes(self) -> int:
        store = self.store
        states = len(store.tables) * self.sizes.state
        if isinstance(store, DynamicStore) and (store.capacity or self.role == "draft"):
            return states + sum(size * len(store.held[window]) for window, size in self.sizes.layers)
        return states + (store.capacity * self.sizes.token if self.sizes.layers else 0)


class WindowedPagedStore(PagedStore):
    """A server's paged cache gives a sliding layer's blocks back once they have left its window.

    The block tables stay whole, and what those layers would give back is counted as room. A slot that only some layers
    hold counts for their share of a slot.
    """

    def __init__(self, block_size: int, memory: Memory, chunk_size: int | None) -> None:
        super().__init__(torch.device("cpu"), block_size)
        self.limit, self.chunk_size = memory.slots, chunk_size or math.inf
        self.shares = {window: share for window, share in memory.sizes.shares.items() if window}
        self.freed = self.blocks = 0

    def compact(self) -> None:
        size, freed = self.block_size, 0.0
        for window, share in self.shares.items():
            tails = (table.slots[max(len(table) - window + 1, 0) // size * size :: size] for table in self.tables)
            freed += share * size * (len(self.references) - len(set().union(*tails)))
        self.freed = int(freed)

    def cost(self, table: SlotTable, count: int) -> int:
        """A long prompt comes in chunks, so a sliding layer never holds all of it."""
        whole = super().cost(table, count)
        spared = (share * max(count - window - self.chunk_size, 0) for window, share in self.shares.items())
        return whole - int(sum(spared)) if count > self.chunk_size else whole

    def grow(self) -> None:
        self.free.append(self.blocks)
        self.blocks += 1

    def extend(self, table: SlotTable, count: int) -> None:
        super().extend(table, count)
        if count > self.chunk_size:
            self.compact()
        self.capacity = max(self.capacity, len(self.references) * self.block_size - self.freed)

    @property
    def room(self) -> float:
        return super().room + self.freed

    @property
    def used(self) -> int:
        return max(super().used - self.freed, 0)

    def cache_groups(self) -> list[list[int]]:
        return [list(range(self.blocks * self.block_size))]


@dataclass(frozen=True)
class Handover(Listener):
    """Gives the first rows the keys of their prompts, as if another server had computed them."""

    store: Store
    rows: int

    def begin(self, rows: list[Row]) -> None:
        for row in rows:
            if 0 <= row.index < self.rows and not row.was_preempted:
                table, missing = row.slot_table, row.unfed - 1  # the last token is fed, for its logits
                while missing and self.store.cost(table, missing) > self.store.room:  # those few are computed
                    missing -= 1
                if missing:
                    self.store.extend(table, missing)
                table.cached = table.draft_cached = len(table)
                self.store.compact()


class Guesses:
    """Each is right with the given chance."""

    def __init__(self, acceptance: float, seed: int | None) -> None:
        self.acceptance, self.random = acceptance, random.Random(seed)

    def __call__(self, tokens: list[int], count: int) -> list[int]:
        return [RIGHT if self.random.random() < self.acceptance else WRONG for _ in range(count)]


class VirtualDrafter(ModelDrafter):
    guesses: Guesses

    def guess(self, points: list[SamplePoint], logits: torch.Tensor) -> list[int]:
        return self.guesses([], len(points))


class VirtualEngine(Engine):
    def __init__(self, parts: Parts, lengths: list[int]) -> None:
        super().__init__(parts)
        self.lengths = lengths  # of each row's output

    def emit(self, row: Row, choice: Choice) -> None:
        row.append(choice)  # no listener of a simulation hears tokens

    def choose(self, points: list[SamplePoint], logits: torch.Tensor) -> list[Choice]:
        """The model says one word over and over, and ends a row that is to stop before its limit."""
        lengths = self.lengths
        return [
            SAYS_END if len(row.output) + drafted + 1 == lengths[row.index] < row.limit else SAYS_MORE
            for row, drafted in points
        ]
