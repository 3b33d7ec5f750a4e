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
from labkit.textbook.caches.store import SHARED_ROW, Pool, Slots, SlotTable
from labkit.textbook.device import put
from labkit.textbook.passes import Layout, Pass, PassInputs
from labkit.textbook.row import Feed


def place_pads(pass_: Pass, prefix_length: int, min_columns: int = 0) -> None:
    pass_.columns = max(min_columns, *(feed.end for feed in pass_.feeds))
    for feed in pass_.feeds:
        after_the_prefix = pass_.layout == "gap" and feed.row != SHARED_ROW
        first = prefix_length if after_the_prefix else 0
        feed.pads = range(first, first + pass_.columns - feed.end)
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
        pass_ = Pass(feeds, self.name, role, self.pad_id, window=self.window, sinks=self.sinks)
        place_pads(pass_, self.prefix_length, self.fixed_columns if pass_.width == 1 else 0)
        return pass_

    def inputs(self, pass_: Pass, tables: list[SlotTable], pool: Pool) -> PassInputs:
        width = pass_.width
        new_slots: list[int] = []
        real: list[int] = []  # among the fed cells, counted row by row
        for number, (feed, table) in enumerate(zip(pass_.feeds, tables, strict=True), start=1):
            new_slots += table.slots[feed.start : feed.end]
            real += range(number * width - feed.count, number * width)
        most_logits = max(feed.logits for feed in pass_.feeds)
        return PassInputs(
            new_slots=put(new_slots, pool.device),
            logit_columns=list(range(width - most_logits, width)),
            mask=self.mask(pass_, pool.device),
            key_slots=self.key_slots(pass_, tables, pool),
            real=put(real, pool.device) if pass_.pad_tokens else None,
        )

    def key_slots(self, pass_: Pass, tables: list[SlotTable], pool: Pool) -> Slots:
        if not self.fixed_columns and not any(feed.pads for feed in pass_.feeds):
            return pool.locate(tables, 0, pass_.columns)
        slots = []
        for feed, table in zip(pass_.feeds, tables, strict=True):
            before, after = table.slots[: feed.pads.start], table.slots[feed.pads.start : feed.end]
            # A pad has no keys of its own. Its column reads any slot, and the mask hides it.
            slots.append(before + [after[-1]] * len(feed.pads) + after)
        return put(slots, pool.device)

    def mask(self, pass_: Pass, device: torch.device) -> torch.Tensor:
        """[rows, columns], or in full [rows, 1, fed, columns]."""
        if not self.full_mask:
            return put(pass_.attention_mask, device)
        columns = torch.arange(pass_.columns, device=device)
        fed = columns[-pass_.width :]
        visible = torch.stack(
            [pass_.visible(index, fed, columns) for index in range(len(pass_.feeds))]
        )
        return additive(visible, self.dtype)[:, None]
