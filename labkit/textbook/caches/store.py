"""The KV cache: keep each token's keys and values, so that it is fed only once.

It is exact because a token never looks ahead: what comes after it cannot change its keys and
values.

A `Pool` holds the tensors, with one slot for each token. A row's `SlotTable` lists the slots of its
tokens. A `Store` hands out the slots. It keeps the books and leaves all tensors to its pools, so it
also runs without a model.
"""

import math
from dataclasses import dataclass, field
from itertools import groupby, pairwise
from typing import Any

import torch

from labkit.textbook.device import put

SHARED_ROW = -1  # the row number of a prefix that several rows share
FREE = -2  # in a memory map, in the place of a row number
DROPPED = -1  # in a map of the slot tables, for tokens that have left a window

KeysValues = tuple[torch.Tensor, torch.Tensor]


@dataclass(slots=True, eq=False)
class SlotTable:
    owner: int  # the row number
    slots: list[int] = field(default_factory=list)  # slots[i] is for token i
    cached: int = 0  # how many of those the target model has filled
    draft_cached: int = 0  # and the draft model, which uses the same slots of a pool of its own
    # A static cache sets a run of slots aside: those from `home` on, for the tokens in `reserved`.
    home: int = 0
    reserved: range = range(0)
    state: Any = (
        None  # of recurrent layers, which have no slots: see foundation/models/recurrent.py
    )

    def __len__(self) -> int:
        return len(self.slots)


@dataclass(frozen=True)
class Grid:
    """Slots at even distances. They can be read as a view, without a copy."""

    first: int
    rows: int
    stride: int
    length: int

    def view(self, tensor: torch.Tensor) -> torch.Tensor:
        """[slots, heads, head_dim] -> [rows, heads, length, head_dim]"""
        _, heads, head_dim = tensor.shape
        slot, head, _ = tensor.stride()
        shape = (self.rows, heads, self.length, head_dim)
        return tensor.as_strided(shape, (self.stride * slot, head, slot, 1), self.first * slot)


Slots = torch.Tensor | Grid  # a tensor of slot numbers, [rows, length], has to be gathered


def evenly_spaced(left: SlotTable, right: SlotTable) -> bool:
    """Whether two reservations are of one size, and one follows the other."""
    return left.reserved == right.reserved and right.home == left.home + len(left.reserved)


class Pool:
    """One model's keys and values: for each layer, two tensors [slots, heads, head_dim]."""

    is_lossy = False

    def __init__(self, device: torch.device, capacity: int = 0) -> None:
        self.device = device
        self.capacity = capacity
        # Made at the first write, which shows the shapes.
        self.layers: dict[int, list[torch.Tensor]] = {}

    @classmethod
    def bytes_per_token(cls, heads: int, head_dim: int, bytes_per_number: float) -> int:
        """Of one layer's key, or of its value."""
        return int(heads * head_dim * bytes_per_number)

    def write(
        self, layer: int, slots: torch.Tensor, keys: torch.Tensor, values: torch.Tensor
    ) -> None:
        """slots [tokens]; keys and values [tokens, heads, head_dim]."""
        if layer not in self.layers:
            # Zeros, not torch.empty: a masked slot still meets a weight of 0, and 0 * NaN is NaN.
            self.layers[layer] = [
                new.new_zeros(self.capacity, *new.shape[1:]) for new in (keys, values)
            ]
        all_keys, all_values = self.layers[layer]
        slots = slots.to(keys.device)
        all_keys.index_copy_(0, slots, keys)
        all_values.index_copy_(0, slots, values)

    def read(self, layer: int, slots: Slots) -> KeysValues:
        """Keys and values as attention wants them: [rows, heads, length, head_dim]."""
        keys, values = self.layers[layer]
        if isinstance(slots, Grid):
            return slots.view(keys), slots.view(values)
        return gather(keys, slots).transpose(1, 2), gather(values, slots).transpose(1, 2)

    def locate(self, tables: list[SlotTable], first: int, end: int) -> Slots:
        """The slots of these rows' tokens from `first` to `end`. A mask hides a short row's end."""
        reserved = tables[0].reserved
        in_a_row = all(evenly_spaced(left, right) for left, right in pairwise(tables))
        if in_a_row and first in reserved:
            return Grid(tables[0].slots[first], len(tables), len(reserved), end - first)
        slots = [table.slots[first:end] + table.slots[-1:] * (end - len(table)) for table in tables]
        return put(slots, self.device)

    def copy(self, sources: list[int], targets: list[int]) -> None:
        if not self.layers:
            return
        source, target = put(sources, self.device), put(targets, self.device)
        for tensors in self.layers.values():
            for tensor in tensors:
                tensor.index_copy_(0, target.to(tensor.device), gather(tensor, source))

    def grow(self, slots: int) -> None:
        self.capacity += slots
        for tensors in self.layers.values():
            tensors[:] = [with_more_slots(tensor, slots) for tensor in tensors]

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensors in self.layers.values() for tensor in tensors)


def gather(tensor: torch.Tensor, slots: torch.Tensor) -> torch.Tensor:
    """[slots, ...] and slot numbers [rows, length] -> [rows, length, ...], as a copy."""
    copied = tensor.index_select(0, slots.flatten().to(tensor.device))
    return copied.view(*slots.shape, *tensor.shape[1:])


def with_more_slots(tensor: torch.Tensor, slots: int) -> torch.Tensor:
    return torch.cat([tensor, tensor.new_zeros(slots, *tensor.shape[1:])])


class Store:
    """The verbs of every format. As written here, a row grows into the slots set aside for it."""

    def __init__(self, device: torch.device, capacity: int = 0) -> None:
        self.capacity = capacity  # the slots that exist
        self.limit = math.inf  # the most that may exist
        self.tables: set[SlotTable] = set()
        self.pools = {"target": Pool(device, capacity), "draft": Pool(device, capacity)}

    def fits(self, reservations: list[range]) -> bool:
        """Whether slot tables with these reservations could be opened now."""
        return True

    @property
    def room(self) -> float:
        """The slots that can still be handed out."""
        return self.limit - self.used if self.limit < math.inf else math.inf

    def cost(self, table: SlotTable, count: int) -> int:
        """The slots that `extend` would take."""
        return count

    def open(self, owner: int, reserved: range = range(0)) -> SlotTable:
        """An empty slot table. Only the static cache reads `reserved`."""
        table = SlotTable(owner)
        self.tables.add(table)
        return table

    def extend(self, table: SlotTable, count: int) -> None:
        """Give the slot table slots for `count` more tokens."""
        assert len(table) + count <= table.reserved.stop, "a row never outgrows its reservation"
        first = table.home + len(table) - table.reserved.start
        table.slots += range(first, first + count)

    def share(self, table: SlotTable, parent: SlotTable) -> None:
        """Start an empty table with the parent's tokens. Neither sees what the other adds later."""
        table.slots = parent.slots.copy()  # the slot numbers, not the keys and values
        table.cached, table.state = parent.cached, parent.state

    def fork(self, parent: SlotTable, owner: int) -> SlotTable:
        """A new slot table that starts with the parent's tokens."""
        table = self.open(owner, parent.reserved)
        self.share(table, parent)
        return table

    def truncate(self, table: SlotTable, length: int) -> None:
        del table.slots[length:]
        table.cached = min(table.cached, length)
        table.draft_cached = min(table.draft_cached, length)

    def release(self, table: SlotTable) -> None:
        self.truncate(table, 0)
        self.tables.remove(table)

    def compact(self) -> None:
        """Give back memory. Called between steps, when nothing can be rolled back any more."""

    def copy(self, sources: list[int], targets: list[int]) -> None:
        for pool in self.pools.values():
            pool.copy(sources, targets)

    @property
    def used(self) -> int:
        """The slots that hold a token."""
        return sum(max(len(table) - table.reserved.start, 0) for table in self.tables)

    @property
    def is_lossy(self) -> bool:
        """Whether it rounds or drops any of the keys and values that it is given."""
        return self.pools["target"].is_lossy

    def cache_groups(self) -> list[list[int]]:
        """The slots that exist, in memory order: one list for each kind of layer."""
        return [list(range(self.capacity))]

    def memory_map(self) -> list[list[list[int]]]:
        """Who holds each slot: for each cache group, runs of [owner, length]."""
        owners: dict[int, int] = {}
        for table in self.tables:
            for slot in table.slots:
                owners[slot] = SHARED_ROW if slot in owners else table.owner
        groups = ([owners.get(slot, FREE) for slot in group] for group in self.cache_groups())
        return [[[owner, len(list(run))] for owner, run in groupby(group)] for group in groups]

    def table_map(self, fed: list[SlotTable]) -> list[list[list[int]]]:
        """Where the tokens lie in the first cache group: for each table, [owner, place, length]s.

        The tables of a pass come first, in its order.
        """
        places = {slot: place for place, slot in enumerate(self.cache_groups()[0])}
        others = sorted(self.tables - set(fed), key=lambda table: (table.owner, table.slots))
        tables = [table for table in [*fed, *others] if table.slots]
        return [runs_of(table, places) for table in tables]


def runs_of(table: SlotTable, places: dict[int, int]) -> list[list[int]]:
    """Neighbours in memory form one run, and so do dropped tokens."""
    runs: list[list[int]] = []
    expected = None
    for slot in table.slots:
        place = places.get(slot, DROPPED)
        if place != expected:
            runs.append([table.owner, place, 0])
        runs[-1][-1] += 1
        expected = DROPPED if place == DROPPED else place + 1
    return runs
