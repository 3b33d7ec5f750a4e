"""The dynamic cache grows by concatenation: no slot is ever empty, and every pass copies all of it.

It is exact because it only decides where the numbers lie. They move whenever earlier ones are
removed, so here a slot number is a ticket. Tickets are handed out in rising order and the tensors
keep that order, so a binary search finds a token however many were removed before it.
"""

from bisect import bisect_left

import torch

from labkit.textbook.caches.store import (
    KeysValues,
    Lane,
    Pool,
    Slots,
    Store,
    gather,
    with_more_slots,
)
from labkit.textbook.device import put


class TicketPool(Pool):
    def __init__(
        self, device: torch.device, shelves: dict[int, list[int]], others: list[int]
    ) -> None:
        super().__init__(device)
        self.shelves = shelves  # by layer: the tickets that it holds, in order
        self.others = others  # the same, for every layer that is not named there
        self.on_device: dict[int, torch.Tensor] = {}  # those lists as tensors, until they change

    def shelf(self, layer: int) -> list[int]:
        return self.shelves.get(layer, self.others)

    def find(self, layer: int, tickets: torch.Tensor) -> torch.Tensor:
        """A dropped ticket finds its neighbour instead, which a window's mask then hides."""
        shelf = self.shelf(layer)
        if id(shelf) not in self.on_device:
            self.on_device[id(shelf)] = put(shelf, self.device)
        return torch.searchsorted(self.on_device[id(shelf)], tickets)

    def write(
        self, layer: int, slots: torch.Tensor, keys: torch.Tensor, values: torch.Tensor
    ) -> None:
        parts = self.encode(keys, values)
        tensors = self.layers.setdefault(layer, [part[:0] for part in parts])
        places = self.find(layer, slots).to(keys.device)
        for number, part in enumerate(parts):
            longer = with_more_slots(tensors[number], len(self.shelf(layer)) - len(tensors[number]))
            tensors[number] = longer.index_copy_(0, places, part)

    def read(self, layer: int, slots: Slots) -> KeysValues:
        assert isinstance(slots, torch.Tensor), "only reserved slots form a grid"
        places = self.find(layer, slots)
        keys, values = self.decode([gather(tensor, places) for tensor in self.layers[layer]])
        return keys.transpose(1, 2), values.transpose(1, 2)

    def keep(self, shelf: list[int], places: list[int]) -> None:
        """The layers on this shelf drop all but these places."""
        kept = None
        for layer, tensors in self.layers.items():
            if self.shelf(layer) is shelf:
                kept = put(places, self.device) if kept is None else kept
                written = bisect_left(places, len(tensors[0]))  # a draft model may lag behind
                tensors[:] = [gather(tensor, kept[:written]) for tensor in tensors]

    def encode(self, keys: torch.Tensor, values: torch.Tensor) -> list[torch.Tensor]:
        return [keys, values]

    def decode(self, stored: list[torch.Tensor]) -> KeysValues:
        return stored[0], stored[1]


class DynamicStore(Store):
    def __init__(self, device: torch.device, pool: type[TicketPool] = TicketPool) -> None:
        super().__init__(device)
        self.issued = 0
        # The tickets of the layers with each window.
        self.held: dict[int | None, list[int]] = {None: []}
        self.target = pool(device, {}, self.held[None])
        self.draft = TicketPool(device, {}, self.held[None])
        self.pools = {"target": self.target, "draft": self.draft}

    def extend(self, lane: Lane, count: int) -> None:
        tickets = range(self.issued, self.issued + count)
        self.issued += count
        lane.slots += tickets
        for shelf in self.held.values():
            shelf += tickets
        self.changed()

    def tidy(self) -> None:
        for window, shelf in self.held.items():
            wanted = set().union(*(self.still_needed(lane, window) for lane in self.lanes))
            if len(wanted) < len(shelf):
                places = [place for place, ticket in enumerate(shelf) if ticket in wanted]
                self.target.keep(shelf, places)
                self.draft.keep(shelf, places)
                shelf[:] = [shelf[place] for place in places]
        self.changed()

    def still_needed(self, lane: Lane, window: int | None) -> list[int]:
        return lane.slots

    def changed(self) -> None:
        self.target.on_device.clear()
        self.draft.on_device.clear()
        self.capacity = max(map(len, self.shelves()))

    def shelves(self) -> list[list[int]]:
        return list(self.held.values())

    @property
    def used(self) -> int:
        return self.capacity
