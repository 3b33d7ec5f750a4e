"""The one place where the engine calls a transformers model."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import torch

from labkit.foundation.models.borrowing import PACKED, Forwards, Loan
from labkit.foundation.models.bridge import Bridge
from labkit.foundation.models.model import Model
from labkit.foundation.models.reader import Reader
from labkit.textbook.caches.store import SHARED_ROW, Lane, Pool, Store
from labkit.textbook.device import put, synchronize
from labkit.textbook.passes import Inputs, Layout, Pass
from labkit.textbook.row import Row

FREE = -2  # in a memory map; any other owner is a row number


@dataclass
class PackedPass:
    """Travels to every layer as a forward argument. Calling it is the layout's attention."""

    step: Pass | None
    lanes: list[Lane]
    layout: Layout
    pool: Pool
    inputs: Inputs
    caps_scores: bool
    was_called: bool = False

    def __call__(self, layer: int, queries: torch.Tensor, scale: float, softcap: float | None) -> torch.Tensor:
        assert self.inputs.attention
        self.was_called = True
        return self.inputs.attention(layer, queries, scale, softcap if self.caps_scores else None)


class Call:
    """The textbook's `Decoder`, for one model and one run."""

    def __init__(
        self,
        reader: Reader,
        store: Store,
        pool: Pool,
        kernels: Callable[[int], Forwards],
        compiled: Callable[..., Any] | None = None,
        map_memory: bool = False,
    ) -> None:
        model: Model = reader.model
        self.reader, self.store, self.pool, self.map_memory = reader, store, pool, map_memory
        self.kernels = kernels  # by the tokens in a pass
        self.compiled = compiled  # takes the passes of one token a row
        self.hf, self.loan, self.device = model.hf, Loan(model), model.device
        self.last_id = model.vocabulary_size - 1
        self.caps_scores = model.attention == "eager"  # transformers' sdpa ignores a soft cap, so then we do too

    def pass_key(self, row: Row, count: int) -> Hashable:
        return self.reader.pass_key(row, count)

    def forward(self, step: Pass, lanes: list[Lane], layout: Layout) -> torch.Tensor:
        self.reader.place(step)
        inputs = layout.inputs(step, lanes, self.pool)
        ids = put(step.input_ids, self.device)
        if step.model == "draft":  # the target's table may be the larger one; a wrong id only costs a bad guess
            ids = ids.clamp(max=self.last_id)
        columns = put(inputs.logit_columns, self.device)
        logits = self.logits(step, lanes, layout, inputs, ids, put(step.position_ids, self.device), columns)
        if not inputs.logit_columns:  # nobody will wait for a token, and the clock must not run ahead
            synchronize(self.device)
        if step.packed or all(feed.logits == len(columns) for feed in step.feeds):
            return logits.flatten(0, 1)
        return torch.cat([row[len(columns) - feed.logits :] for row, feed in zip(logits, step.feeds, strict=True)])

    def logits(
        self,
        step: Pass | None,
        lanes: list[Lane],
        layout: Layout,
        inputs: Inputs,
        ids: torch.Tensor,
        positions: torch.Tensor,
        columns: torch.Tensor,
    ) -> torch.Tensor:
        """[rows or 1, columns, vocabulary]. A fixed step has no `step`: its tensors say everything."""
        is_packed = step is None or step.packed
        past = 0 if step is None or is_packed else step.columns - step.width
        arguments: dict[str, Any] = {
            "input_ids": ids,
            "position_ids": positions,
            "cache": Bridge(self.pool, inputs, past),
        }
        packed = PackedPass(step, lanes, layout, self.pool, inputs, self.caps_scores)
        arguments |= {"packed": packed} if is_packed else {"attention_mask": inputs.mask}
        picks_columns = "logits_to_keep" in self.reader.accepted
        if picks_columns:
            arguments["logits_to_keep"] = columns
        forward = self.compiled if self.compiled and ids.shape[1] == 1 else self.hf
        with self.loan(self.kernels(ids.numel()), PACKED if is_packed else None):
            logits = self.run_model(forward, arguments, step, lanes).to(self.device)
        if is_packed and not packed.was_called:
            raise NotImplementedError("its attention cannot be replaced")
        return logits if picks_columns else logits[:, columns]

    def run_model(
        self, forward: Callable[..., Any], arguments: dict[str, Any], step: Pass | None, lanes: list[Lane]
    ) -> torch.Tensor:
        if step is None:
            return self.reader.logits(forward, arguments, [], lanes)
        return self.reader.logits(forward, self.reader.with_images(arguments, step), step.rows, lanes)

    def measure(self, step: Pass) -> None:
        step.cache_bytes = self.pool.nbytes + self.reader.nbytes
        step.cache_tokens = self.store.used
        step.cache_free = self.store.capacity - step.cache_tokens
        if self.map_memory:
            step.memory_map = memory_map(self.store)


def memory_map(store: Store) -> list[list[list[int]]]:
    """Who holds each slot: for each kind of layer, runs of [owner, length]."""
    owners: dict[int, int] = {}
    for lane in store.lanes:
        for slot in lane.slots:
            owners[slot] = SHARED_ROW if slot in owners else lane.owner
    return [
        [[owner, len(list(run))] for owner, run in groupby(owners.get(slot, FREE) for slot in shelf)]
        for shelf in store.shelves()
    ]
