"""Packed attention in a constant number of calls a layer, however ragged the rows."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache
from itertools import accumulate, groupby
from typing import Any

import numpy as np
import torch

from labkit.textbook.attention import additive, attend, repeat_heads
from labkit.textbook.caches.store import Pool, SlotTable
from labkit.textbook.device import is_ampere, put
from labkit.textbook.layouts.packed import Packed
from labkit.textbook.passes import may_see
from labkit.textbook.row import Feed

FEW, MANY = 32, 1024  # queries of a row: up to FEW it is decoding, and past MANY it is too long for one mask


def bucket_size(count: int, lowest: int = 1) -> int:
    """Round up to 1, 2, 3, 4, 6, 8, 12, 16 and so on. Some kernels plan anew for every shape."""
    power = 1 << max(count - 1, 0).bit_length()
    return max(power * 3 // 4 if count <= power * 3 // 4 else power, lowest)


def slot_matrix(tables: list[SlotTable], ends: list[int], length: int) -> np.ndarray:
    """[slot tables, length]. Past its end, a slot table repeats its last slot, which the mask hides."""
    if not tables[0].reserved:
        matrix = np.empty((len(tables), length), np.int64)
        for row, table, end in zip(matrix, tables, ends, strict=True):
            row[:end], row[end:] = table.slots[:end], table.slots[end - 1]
        return matrix
    # In a static cache they can be worked out, which is far quicker than reading long lists.
    positions = np.minimum(np.arange(length), np.array(ends)[:, None] - 1)
    own, first, home = np.array([(table.reserved.start, table.slots[0], table.home) for table in tables]).T[:, :, None]
    return np.where(positions < own, first + positions, home + positions - own)


@dataclass
class Bucket:
    """Rows that attend in one call, padded to one shape. Only attention sees these pads."""

    slots: torch.Tensor  # [rows, keys]
    positions: torch.Tensor  # [rows, width], of the queries
    queries: torch.Tensor | None  # [rows * width]: their places in the line; None if they are the line
    masks: dict[int | None, torch.Tensor] = field(default_factory=dict)  # by window


@dataclass(frozen=True)
class BucketedAttention:
    """For any device and dtype, a T4 and float32 included."""

    layout: Packed
    pool: Pool
    buckets: list[Bucket]
    line: torch.Tensor | None  # where each of the line's tokens is among the buckets' results

    def __call__(self, layer: int, queries: torch.Tensor, scale: float, softcap: float | None) -> torch.Tensor:
        """queries [1, heads, tokens, head_dim] -> [1, tokens, heads, head_dim]"""
        outputs, window = [], self.layout.windows[layer]
        for bucket in self.buckets:
            if window not in bucket.masks:
                keys = torch.arange(bucket.slots.shape[1], device=self.pool.device)
                bucket.masks[window] = additive(
                    may_see(bucket.positions, keys, window, self.layout.sinks), self.layout.dtype
                )[:, None]
            own = queries if bucket.queries is None else queries.index_select(2, bucket.queries.to(queries.device))
            own = own.view(own.shape[1], *bucket.positions.shape, -1).transpose(0, 1)
            outputs.append(attend(own, *self.pool.read(layer, bucket.slots), bucket.masks[window], scale, softcap))
        joined = outputs[0] if len(outputs) == 1 else torch.cat(outputs)
        return (joined if self.line is None else joined.index_select(0, self.line.to(joined.device)))[None]


@dataclass(frozen=True)
class VariableLengthAttention:
    """FlashAttention takes the rows end to end, with no pads and no mask. It needs Ampere or newer, and 16 bits."""

    layout: Packed
    pool: Pool
    slots: torch.Tensor  # [1, all the rows' keys]
    bounds: tuple[torch.Tensor, torch.Tensor, int, int]  # where each row's queries and keys begin, and the longest

    def __call__(self, layer: int, queries: torch.Tensor, scale: float, softcap: float | None) -> torch.Tensor:
        window, routine = self.layout.windows[layer], variable_length_routine()
        if softcap is not None or routine is None:
            raise NotImplementedError("its attention caps the scores")
        keys, values = self.pool.read(layer, self.slots)
        settings = {"scale": scale, "window_size": (window - 1 if window else -1, 0)}
        if "enable_gqa" in _parameters(routine):
            settings["enable_gqa"] = keys.shape[1] != queries.shape[1]
        else:
            keys, values = (repeat_heads(each, queries.shape[1]) for each in (keys, values))
        return routine(*(each[0].transpose(0, 1) for each in (queries, keys, values)), *self.bounds, **settings)[None]


@dataclass(frozen=True)
class SplitAttention:
    """Each stretch of the line has an attention of its own."""

    tokens: list[int]
    attentions: list[Callable]

    def __call__(self, layer: int, queries: torch.Tensor, scale: float, softcap: float | None) -> torch.Tensor:
        stretches = zip(self.attentions, queries.split(self.tokens, dim=2), strict=True)
        return torch.cat([attention(layer, own, scale, softcap) for attention, own in stretches], dim=1)


@dataclass(frozen=True)
class PackedForGpu(Packed):
    variable_length: bool = False

    def attention(self, feeds: list[Feed], tables: list[SlotTable], pool: Pool) -> Callable:
        if self.variable_length:
            return self._end_to_end(feeds, tables, pool)
        table_of, tokens, attentions = dict(zip(feeds, tables, strict=True)), [], []
        for is_long, neighbours in groupby(feeds, key=lambda feed: feed.count > MANY):
            # A long prompt keeps a GPU busy however many calls it takes, so it gets the textbook's tiles.
            attention, stretch = super().attention if is_long else self._bucketed, list(neighbours)
            attentions.append(attention(stretch, [table_of[feed] for feed in stretch], pool))
            tokens.append(sum(feed.count for feed in stretch))
        return attentions[0] if len(attentions) == 1 else SplitAttention(tokens, attentions)

    def _end_to_end(self, feeds: list[Feed], tables: list[SlotTable], pool: Pool) -> VariableLengthAttention:
        counts, ends = [feed.count for feed in feeds], [feed.end for feed in feeds]
        matrix = slot_matrix(tables, ends, max(ends))
        slots = matrix[np.arange(max(ends)) < np.array(ends)[:, None]]
        starts, key_starts = put([[0, *accumulate(each)] for each in (counts, ends)], pool.device, torch.int32)
        return VariableLengthAttention(
            self, pool, put(slots[None], pool.device), (starts, key_starts, max(counts), max(ends))
        )

    def _bucketed(self, feeds: list[Feed], tables: list[SlotTable], pool: Pool) -> BucketedAttention:
        """At most two buckets: the rows that decode, and the prompts."""
        classes: dict[bool, list[int]] = {}
        for number, feed in enumerate(feeds):
            classes.setdefault(feed.prefills or feed.count > FEW, []).append(number)
        counts, starts = np.array([(feed.count, feed.start) for feed in feeds]).T
        firsts = counts.cumsum() - counts  # in the line
        buckets, line, done = [], np.empty(counts.sum(), np.int64), 0
        for members in classes.values():
            rows = members + members[-1:] * (bucket_size(len(members)) - len(members))
            ends = [feeds[row].end for row in rows]
            width = bucket_size(int(counts[rows].max()))
            offsets = np.minimum(np.arange(width), counts[rows, None] - 1)  # a pad repeats its row's last query
            queries = (firsts[rows, None] + offsets).ravel()
            line[queries] = done + np.arange(len(queries))
            done += len(queries)
            is_the_line = np.array_equal(queries, np.arange(len(line)))
            matrix = slot_matrix([tables[row] for row in rows], ends, bucket_size(max(ends), lowest=64))
            positions = put(starts[rows, None] + offsets, pool.device)
            buckets.append(
                Bucket(put(matrix, pool.device), positions, None if is_the_line else put(queries, pool.device))
            )
        return BucketedAttention(self, pool, buckets, None if buckets[0].queries is None else put(line, pool.device))


def variable_length_routine() -> Any:
    """torch has had it since 2.10, and with a window and a scale since 2.11."""
    try:
        from torch.nn.attention.varlen import varlen_attn
    except ImportError:
        return None
    return varlen_attn if {"scale", "window_size"} <= _parameters(varlen_attn) else None


def runs_variable_length(device: torch.device, dtype: torch.dtype) -> bool:
    return is_ampere(device) and dtype.itemsize == 2 and variable_length_routine() is not None


@cache
def _parameters(function: Callable) -> frozenset[str]:
    return frozenset(inspect.signature(function).parameters)
