"""Padding: fill short rows up, so that the model's own attention gets a rectangle.

    padded   . . P P a a        gap   P P . . a a        P: shared prefix   .: pad
             P P b b b b              P P b b b b

It is exact because the mask hides the pads, and the position_ids do not count them.

With the gap, a shared prefix stays in the same columns of every row.

The fed tokens are the last columns. A row that feeds fewer than the others is filled up on the left
with pad tokens, whose results are thrown away: that is the work that padding wastes.
"""

from dataclasses import dataclass

import torch

from labkit.textbook.attention import additive
from labkit.textbook.caches.store import SHARED_ROW, Lane, Pool, Slots
from labkit.textbook.device import put
from labkit.textbook.passes import Inputs, Layout, Pass
from labkit.textbook.row import Feed


def place_pads(step: Pass, prefix_length: int, min_columns: int = 0) -> None:
    step.columns = max(min_columns, *(feed.end for feed in step.feeds))
    for feed in step.feeds:
        after_the_prefix = step.layout == "gap" and feed.row != SHARED_ROW
        first = prefix_length if after_the_prefix else 0
        feed.pads = range(first, first + step.columns - feed.end)
        feed.hidden = feed.pads


@dataclass(frozen=True)
class Padded(Layout):
    name: str  # "padded" or "gap"; or "equal_length", whose batches need no pads
    pad_id: int
    prefix_length: int  # tokens that every row shares
    window: int | None
    sinks: int
    dtype: torch.dtype
    full_mask: (
        bool  # pass the full mask, not the 2D one: for a forced window, or a model that misreads it
    )
    fixed_columns: int  # for torch.compile: every decode pass has this many

    def arrange(self, feeds: list[Feed], role: str) -> Pass:
        step = Pass(feeds, self.name, role, self.pad_id, window=self.window, sinks=self.sinks)
        place_pads(step, self.prefix_length, self.fixed_columns if step.width == 1 else 0)
        return step

    def inputs(self, step: Pass, lanes: list[Lane], pool: Pool) -> Inputs:
        width = step.width
        new_slots: list[int] = []
        real: list[int] = []  # among the fed cells, counted row by row
        for number, (feed, lane) in enumerate(zip(step.feeds, lanes, strict=True), start=1):
            new_slots += lane.slots[feed.start : feed.end]
            real += range(number * width - feed.count, number * width)
        most_logits = max(feed.logits for feed in step.feeds)
        return Inputs(
            new_slots=put(new_slots, pool.device),
            logit_columns=list(range(width - most_logits, width)),
            mask=self.mask(step, pool.device),
            key_slots=self.key_slots(step, lanes, pool),
            real=put(real, pool.device) if step.pad_tokens else None,
        )

    def key_slots(self, step: Pass, lanes: list[Lane], pool: Pool) -> Slots:
        if not self.fixed_columns and not any(feed.pads for feed in step.feeds):
            return pool.locate(lanes, 0, step.columns)
        tables = []
        for feed, lane in zip(step.feeds, lanes, strict=True):
            before, after = lane.slots[: feed.pads.start], lane.slots[feed.pads.start : feed.end]
            # A pad has no keys of its own. Its column reads any slot, and the mask hides it.
            tables.append(before + [after[-1]] * len(feed.pads) + after)
        return put(tables, pool.device)

    def mask(self, step: Pass, device: torch.device) -> torch.Tensor:
        """[rows, columns], or in full [rows, 1, fed, columns]."""
        if not self.full_mask:
            return put(step.attention_mask, device)
        columns = torch.arange(step.columns, device=device)
        fed = columns[-step.width :]
        visible = torch.stack(
            [step.visible(index, fed, columns) for index in range(len(step.feeds))]
        )
        return additive(visible, self.dtype)[:, None]
