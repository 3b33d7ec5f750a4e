"""The inputs of an encoder-decoder model: encoded when their row is admitted, dropped when it leaves."""

from dataclasses import dataclass
from typing import Any

from labkit.engine.row import Row
from labkit.models.model import Model
from labkit.passes.runner import Runner

STATES_PER_PASS = {"cpu": 1024, "mps": 4096, "cuda": 16384}


@dataclass
class Listener:
    """A decoder, and whose encoder it gets its states from."""

    runner: Runner
    encoder: Model | None  # None: it reuses the target's states
    kernels: list[str]


@dataclass
class Sources:
    inputs: list[Any]
    listeners: list[Listener]  # the target first; none for a decoder-only model

    def encode(self, rows: list[Row]) -> None:
        if not (rows and self.listeners):
            return
        room = STATES_PER_PASS.get(self.listeners[0].runner.model.device.type, 1024)
        size = max(1, room // max(row.source_length for row in rows))
        for first in range(0, len(rows), size):
            numbers = [row.index for row in rows[first : first + size]]
            states: list[Any] = []
            for listener in self.listeners:
                runner = listener.runner
                if listener.encoder:
                    inputs = [self.inputs[number] for number in numbers]
                    states = runner.encode(listener.encoder, numbers, inputs, listener.kernels)
                assert runner.cross
                for number, state in zip(numbers, states, strict=True):
                    runner.cross.states[number] = state.to(runner.model.device, runner.model.dtype)

    def forget(self, row: Row) -> None:
        for listener in self.listeners:
            assert listener.runner.cross
            listener.runner.cross.forget(row.index)
