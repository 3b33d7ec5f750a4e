"""Packing: all the fed tokens in one line, with no pads.

    fed    a a a b c c        a, b, c: the tokens of three rows

Every part of a transformer but attention treats tokens one by one, so it does not care whose they
are. It is exact because our attention keeps the rows apart: each row's queries meet only the keys
in its own slot table.

A call for each row would do. For speed, foundation/kernels/fusions.py puts neighbours that feed
the same number of tokens into one call, and gives a long shared prefix a call of its own.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import torch

from labkit.textbook.attention import TILE, additive, attend, attend_part, merge
from labkit.textbook.caches.store import Pool, Slots, SlotTable
from labkit.textbook.device import put
from labkit.textbook.passes import Layout, Pass, PassInputs, may_see
from labkit.textbook.row import Feed, Row


@dataclass
class Group:
    """Queries that attend in one call."""

    queries: list[Sequence[int]]  # their positions in their rows, [rows, width]
    keys: range  # the positions of the keys that they read
    slots: Slots  # and where those lie
    masks: dict[int | None, torch.Tensor | None] = field(default_factory=dict)  # by window


@dataclass(frozen=True)
class Groups:
    rows: list[Group]  # in the order of the line
    prefix: Group | None  # if there is one, the others leave the shared prefix's keys out


@dataclass(frozen=True)
class Packed(Layout):
    pad_id: int
    windows: list[int | None]  # one for each layer
    sinks: int
    dtype: torch.dtype
    group: Callable[[list[Feed], list[SlotTable], Pool], Groups]

    def order(self, widths: dict[Row, int]) -> list[Row]:
        """Rows that can attend together become neighbours."""
        return sorted(widths, key=lambda row: (-widths[row], row.slot_table.home))

    def arrange(self, feeds: list[Feed], role: str) -> Pass:
        window = min(filter(None, self.windows), default=None)
        return Pass(feeds, "packed", role, self.pad_id, window=window, sinks=self.sinks)

    def inputs(self, pass_: Pass, tables: list[SlotTable], pool: Pool) -> PassInputs:
        new_slots: list[int] = []
        logit_columns: list[int] = []
        for feed, table in zip(pass_.feeds, tables, strict=True):
            new_slots += table.slots[feed.start : feed.end]
            logit_columns += range(len(new_slots) - feed.logits, len(new_slots))
        attention = self.attention(pass_.feeds, tables, pool)
        return PassInputs(put(new_slots, pool.device), logit_columns, attention=attention)

    def attention(self, feeds: list[Feed], tables: list[SlotTable], pool: Pool) -> Callable:
        return PackedAttention(self, self.group(feeds, tables, pool), pool)


@dataclass(frozen=True)
class PackedAttention:
    """Every layer calls it, after writing its keys and values."""

    layout: Packed
    groups: Groups
    pool: Pool

    def __call__(
        self, layer: int, queries: torch.Tensor, scale: float, softcap: float | None
    ) -> torch.Tensor:
        """queries [1, heads, tokens, head_dim] -> [1, tokens, heads, head_dim]"""
        _, heads, _, head_dim = queries.shape
        prefix = self.groups.prefix
        outputs, parts = [], []
        first = 0
        for group in self.groups.rows:
            rows, width = len(group.queries), len(group.queries[0])
            own = queries[0, :, first : first + rows * width].view(heads, rows, width, head_dim)
            own = own.transpose(0, 1)  # [rows, heads, width, head_dim]
            keys, values = self.pool.read(layer, group.slots)  # [rows, key heads, keys, head_dim]
            mask = self.mask(group, layer)
            if prefix:
                parts.append(attend_part(own, keys, values, mask, scale, softcap, causal=True))
            else:
                outputs.append(attend(own, keys, values, mask, scale, softcap))
            first += rows * width
        if not prefix:
            return (outputs[0] if len(outputs) == 1 else torch.cat(outputs))[None]
        # A softmax over some of the keys is right but for its denominator. So two of them can be
        # merged exactly, by weighting each with its share of the whole denominator.
        keys, values = self.pool.read(layer, prefix.slots)
        mask = self.mask(prefix, layer)
        shared = attend_part(queries, keys, values, mask, scale, softcap, causal=False)
        return merge(shared, parts).to(queries.dtype)[None]

    def mask(self, group: Group, layer: int) -> torch.Tensor | None:
        """[rows, 1, width, keys], to be added to the scores.

        None in two cases that attention knows by itself: a whole prompt sees a triangle, and
        queries that come after all the keys see them all.
        """
        window = self.layout.windows[layer]
        if window in group.masks:
            return group.masks[window]
        firsts = {positions[0] for positions in group.queries}
        is_triangle = firsts == {group.keys.start}
        sees_all = min(firsts) >= group.keys[-1]
        outgrows_window = window is not None and max(map(max, group.queries)) >= window
        mask = None
        if outgrows_window or not (is_triangle or sees_all):
            queries = put(group.queries, self.pool.device)
            keys = torch.arange(group.keys.start, group.keys.stop, device=self.pool.device)
            visible = may_see(queries, keys, window, self.layout.sinks)
            mask = additive(visible, self.layout.dtype)[:, None]
        if mask is None or len(group.queries[0]) < TILE:  # a large one is not worth its memory
            group.masks[window] = mask
        return mask
