"""A decode step with fixed shapes and addresses, which a GPU replays as one CUDA graph instead of a thousand launches.

A pass is rounded up to a power of two in rows and in keys, so a run needs only a few sizes. On other devices the same
step runs on the same buffers without a graph, which is how it is tested.
"""

import warnings
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import torch

from labkit.errors import describe
from labkit.foundation.gpu.attention import Bucket, BucketedAttention, slot_matrix
from labkit.foundation.models.runner import TransformersRunner
from labkit.textbook.caches.store import SlotTable
from labkit.textbook.device import is_out_of_memory
from labkit.textbook.passes import Pass, PassInputs

FEWEST_KEYS = 256


class FixedStep:
    def __init__(self, runner: TransformersRunner, rows: int, keys: int) -> None:
        self.rows, self.keys = rows, keys
        # One buffer, filled by one copy: the ids, the positions, the new slots, and every row's table of slots.
        self.buffer = torch.zeros(rows * (3 + keys), dtype=torch.long, device=runner.device)
        self.columns = torch.arange(rows, device=runner.device)
        self.logits: torch.Tensor | None = None  # [rows, vocabulary]
        self.runner = weakref.proxy(runner)  # it holds this step, and a cycle would keep a GPU's memory
        self.graph: torch.cuda.CUDAGraph | None = None

    def fill(self, pass_: Pass, tables: list[SlotTable]) -> None:
        """Spare rows repeat the last one: they write the same keys into the same slot, and are not read."""
        spare = self.rows - len(tables)
        feeds, tables = pass_.feeds + pass_.feeds[-1:] * spare, tables + tables[-1:] * spare
        ids = [min(feed.tokens(feed.start)[0], self.runner.last_id) for feed in feeds]
        slots = [table.slots[feed.start] for feed, table in zip(feeds, tables, strict=True)]
        matrix = slot_matrix(tables, [feed.end for feed in feeds], self.keys).ravel()
        staged = torch.from_numpy(np.concatenate([ids, [feed.start for feed in feeds], slots, matrix]))
        self.buffer.copy_(staged, non_blocking=self.buffer.is_cuda)

    def compute(self) -> None:
        """It reads only the buffers, and never reads a value back to the host."""
        ids, positions, slots, matrix = self.buffer.split([self.rows] * 3 + [self.rows * self.keys])
        bucket = Bucket(matrix.view(self.rows, self.keys), positions[:, None], None)
        inputs = PassInputs(
            slots, [], attention=BucketedAttention(self.runner.layout, self.runner.pool, [bucket], None)
        )
        logits = self.runner.logits(None, [], inputs, ids[None], positions[None], self.columns)[0]
        self.logits = logits.clone() if self.logits is None else self.logits.copy_(logits)

    def capture(self) -> None:
        if not self.buffer.is_cuda:
            return
        with torch.cuda.device(self.buffer.device):
            stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
            stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(stream):  # a warm-up, in which the model may wait: it skips its checks in a capture
                self.compute()
            torch.cuda.current_stream().wait_stream(stream)
            with torch.cuda.graph(graph), _waits_as_errors():
                self.compute()
            self.graph = graph

    def run(self, rows: int) -> torch.Tensor:
        if self.graph:
            self.graph.replay()
        else:
            self.compute()
        assert self.logits is not None
        return self.logits[:rows]


@dataclass(eq=False)
class GraphRunner(TransformersRunner):
    """Passes of one token a row take a fixed step."""

    longest: int  # keys of any row
    agrees: Callable[[torch.Tensor, torch.Tensor], bool]
    notes: list[str]
    steps: dict[tuple[int, int], FixedStep] = field(default_factory=dict)
    gave_up: bool = False

    def forward(self, pass_: Pass, tables: list[SlotTable]) -> torch.Tensor:
        plain = partial(super().forward, pass_, tables)
        if self.gave_up or any(feed.count != 1 or not feed.logits for feed in pass_.feeds):
            return plain()
        keys = max(_power_of_two(max(feed.end for feed in pass_.feeds)), FEWEST_KEYS)
        size = _power_of_two(len(tables)), min(keys, self.longest + -self.longest % 16)
        if size in self.steps:
            self.steps[size].fill(pass_, tables)
            return self.steps[size].run(len(tables))
        expected = plain()
        if problem := self._add(FixedStep(self, *size), pass_, tables, expected):
            self.gave_up = True
            self.steps.clear()
            self.notes.append(f"The fixed decode step {problem}, so ordinary passes are used and no CUDA graph.")
            return plain()  # it may have written wrong keys
        return expected

    def _add(self, fixed: FixedStep, pass_: Pass, tables: list[SlotTable], expected: torch.Tensor) -> str | None:
        """On its first use, a size repeats a pass that has just run in the ordinary way."""
        try:
            fixed.fill(pass_, tables)
            fixed.capture()
            logits = fixed.run(len(tables))
        except Exception as error:  # a model may do anything that a capture forbids
            return "ran out of memory" if is_out_of_memory(error) else f"failed with {describe(error)}"
        self.steps[fixed.rows, fixed.keys] = fixed
        return None if self.agrees(logits, expected) else "gave other logits"


@contextmanager
def _waits_as_errors() -> Iterator[None]:
    """A wait that reaches CUDA during a capture leaves the stream broken. This way torch refuses it first."""
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Synchronization debug mode is a prototype")
        try:
            torch.cuda.set_sync_debug_mode("error")
            yield
        finally:
            torch.cuda.set_sync_debug_mode(before)


def _power_of_two(count: int) -> int:
    return 1 << (count - 1).bit_length()
