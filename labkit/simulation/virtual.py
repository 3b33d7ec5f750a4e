"""Stand-ins for what needs a model or takes time. Everything else in a simulation is the engine itself."""

import random
from collections.abc import Hashable
from dataclasses import dataclass

import torch

from labkit.foundation.models.call import memory_map
from labkit.foundation.request.memory import Sizes
from labkit.simulation.cost import Cost
from labkit.textbook.caches.dynamic import DynamicStore
from labkit.textbook.caches.store import Lane, Store
from labkit.textbook.device import Clock
from labkit.textbook.loop import Engine, Parts
from labkit.textbook.passes import Layout, Pass
from labkit.textbook.row import Choice, Row, Spot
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


@dataclass(frozen=True)
class PricedDecoder:
    """Moves the clock on by what the pass would take."""

    cost: Cost
    clock: VirtualClock
    store: Store
    sizes: Sizes
    map_memory: bool

    def forward(self, step: Pass, lanes: list[Lane], layout: Layout) -> torch.Tensor:
        self.clock.time += self.cost.seconds(step)
        return NO_LOGITS

    def pass_key(self, row: Row, count: int) -> Hashable:
        return None

    def measure(self, step: Pass) -> None:
        store = self.store
        step.cache_tokens = store.used
        step.cache_free = store.capacity - step.cache_tokens
        step.cache_bytes = store.capacity * self.sizes.token
        if isinstance(store, DynamicStore) and (store.capacity or step.model == "draft"):
            step.cache_bytes = sum(size * len(store.held[window]) for window, size in self.sizes.layers)
        if self.map_memory:
            step.memory_map = memory_map(store)


class Guesses:
    """Each is right with the given chance."""

    def __init__(self, acceptance: float, seed: int) -> None:
        self.acceptance, self.random = acceptance, random.Random(seed)

    def __call__(self, tokens: list[int], count: int) -> list[int]:
        return [RIGHT if self.random.random() < self.acceptance else WRONG for _ in range(count)]


class VirtualDrafter(ModelDrafter):
    guesses: Guesses

    def guess(self, spots: list[Spot], logits: torch.Tensor) -> list[int]:
        return self.guesses([], len(spots))


class VirtualEngine(Engine):
    def __init__(self, parts: Parts, lengths: list[int]) -> None:
        super().__init__(parts)
        self.lengths = lengths  # of each row's output

    def choose(self, spots: list[Spot], logits: torch.Tensor) -> list[Choice]:
        """The model says one word over and over, and ends a row that is to stop before its limit."""
        lengths = self.lengths
        return [
            SAYS_END if len(row.output) + drafted + 1 == lengths[row.index] < row.limit else SAYS_MORE
            for row, drafted in spots
        ]
