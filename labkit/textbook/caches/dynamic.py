"""The dynamic cache grows by concatenation: no slot is ever empty, and every pass copies all of it.

It is exact because it only decides where the numbers lie. They move whenever earlier ones are
removed, so here a slot id is not a place in the tensors. The ids are handed out in rising order,
and the tensors keep that order. So a binary search finds a token, however many have been removed.

A cache group is the layers that hold the same slots. Only the sliding cache has more than one.
"""

from bisect import bisect_left

import torch

from labkit.textbook.caches.store import (
    KeysValues,
    Pool,
    Slots,
    SlotTable,
    Store,
    gather,
    with_more_slots,
)
from labkit.textbook.device import put


class DynamicPool(Pool):
    def __init__(
        self, device: torch.device, groups: dict[int, list[int]], others: list[int]
    ) -> None:
        super().__init__(device)
        self.groups = groups  # by layer: the slots that it holds, in order
        self.others = others  # the same, for every layer that is not named there
        self.on_device: dict[int, torch.Tensor] = {}  # those lists as tensors, until they change

    def group_of(self, layer: int) -> list[int]:
        return self.groups.get(layer, self.others)

    def find(self, layer: int, slots: torch.Tensor) -> torch.Tensor:
        """A dropped slot finds its neighbour instead, which a window's mask then hides."""
        group = self.group_of(layer)
        if id(group) not in self.on_device:
            self.on_device[id(group)] = put(group, self.device)
        return torch.searchsorted(self.on_device[id(group)], slots)

    def write(
        self, layer: int, slots: torch.Tensor, keys: torch.Tensor, values: torch.Tensor
    ) -> None:
        parts = self.encode(keys, values)
        tensors = self.layers.setdefault(layer, [part[:0] for part in parts])
        places = self.find(layer, slots).to(keys.device)
        for number, part in enumerate(parts):
            longer = with_more_slots(
                tensors[number], len(self.group_of(layer)) - len(tensors[number])
            )
            tensors[number] = longer.index_copy_(0, places, part)

    def read(self, layer: int, slots: Slots) -> KeysValues:
        assert isinstance(slots, torch.Tensor), "only reserved slots form a grid"
        places = self.find(layer, slots)
        keys, values = self.decode([gather(tensor, places) for tensor in self.layers[layer]])
        return keys.transpose(1, 2), values.transpose(1, 2)

    def keep(self, group: list[int], places: list[int]) -> None:
        """The layers of this group drop all but these places."""
        kept = None
        for layer, tensors in self.layers.items():
            if self.group_of(layer) is group:
                kept = put(places, self.device) if kept is None else kept
                written = bisect_left(places, len(tensors[0]))  # a draft model may lag behind
                tensors[:] = [gather(tensor, kept[:written]) for tensor in tensors]

    def encode(self, keys: torch.Tensor, values: torch.Tensor) -> list[torch.Tensor]:
        return [keys, values]

    def decode(self, stored: list[torch.Tensor]) -> KeysValues:
        return stored[0], stored[1]


class DynamicStore(Store):
    def __init__(self, device: torch.device, pool: type[DynamicPool] = DynamicPool) -> None:
        super().__init__(device)
        self.issued = 0
        # The slots of the layers with each window.
        self.held: dict[int | None, list[int]] = {None: []}
        self.target = pool(device, {}, self.held[None])
        self.draft = DynamicPool(device, {}, self.held[None])
        self.pools = {"target": self.target, "draft": self.draft}

    def extend(self, table: SlotTable, count: int) -> None:
        slots = range(self.issued, self.issued + count)
        self.issued += count
        table.slots += slots
        for group in self.held.values():
            group += slots
        self.changed()

    def compact(self) -> None:
        for window, group in self.held.items():
            wanted = set().union(*(self.still_needed(table, window) for table in self.tables))
            if len(wanted) < len(group):
                places = [place for place, slot in enumerate(group) if slot in wanted]
                self.target.keep(group, places)
                self.draft.keep(group, places)
                group[:] = [group[place] for place in places]
        self.changed()

    def still_needed(self, table: SlotTable, window: int | None) -> list[int]:
        return table.slots

    def changed(self) -> None:
        self.target.on_device.clear()
        self.draft.on_device.clear()
        self.capacity = max(map(len, self.cache_groups()))

    def cache_groups(self) -> list[list[int]]:
        return list(self.held.values())

    @property
    def used(self) -> int:
        return self.capacity
