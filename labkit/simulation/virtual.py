"""Stand-ins for what needs a model or takes time. Everything else in a simulation is the engine itself."""

import random
from dataclasses import dataclass

import torch

from labkit.foundation.request.memory import Sizes
from labkit.simulation.cost import Cost
from labkit.textbook.caches.dynamic import DynamicStore
from labkit.textbook.caches.store import SlotTable
from labkit.textbook.device import Clock
from labkit.textbook.loop import Engine, Parts
from labkit.textbook.passes import ModelRunner, Pass
from labkit.textbook.row import Choice, SamplePoint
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

    def cache_bytes(self) -> int:
        store = self.store
        if isinstance(store, DynamicStore) and (store.capacity or self.role == "draft"):
            return sum(size * len(store.held[window]) for window, size in self.sizes.layers)
        return store.capacity * self.sizes.token


class Guesses:
    """Each is right with the given chance."""

    def __init__(self, acceptance: float, seed: int) -> None:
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

    def choose(self, points: list[SamplePoint], logits: torch.Tensor) -> list[Choice]:
        """The model says one word over and over, and ends a row that is to stop before its limit."""
        lengths = self.lengths
        return [
            SAYS_END if len(row.output) + drafted + 1 == lengths[row.index] < row.limit else SAYS_MORE
            for row, drafted in points
        ]
