"""Caches that grow by concatenation: no slot is ever empty, and every pass copies the whole pool.

Here a slot number is a ticket. Tickets are handed out in rising order and the pool keeps that order, so a
binary search finds a token however many were removed before it.
"""

from collections.abc import Sequence

import torch

from labkit.caches.store import KeysValues, Lane, Place, Store, take
from labkit.devices import put


class DynamicStore(Store):
    """With `windows`, one per layer, this is the sliding cache: a layer drops what it can no longer see."""

    def __init__(self, device: torch.device, windows: Sequence[int | None] = (), sinks: int = 0) -> None:
        super().__init__(device)
        self.windows, self.sinks = dict(enumerate(windows)), sinks
        self.held: dict[int | None, list[int]] = {window: [] for window in windows or [None]}  # tickets, by window
        self.index: dict[int | None, torch.Tensor] = {}  # the same lists, on the device
        self.issued = 0

    def extend(self, lane: Lane, count: int) -> None:
        tickets = range(self.issued, self.issued + count)
        self.issued += count
        lane.slots += tickets
        for held in self.held.values():
            held += tickets
        self._changed()

    def write(self, layer: int, slots: torch.Tensor, keys: torch.Tensor, values: torch.Tensor) -> None:
        new = self.encode(keys, values)
        old = self.pools.get(layer) or [part[:0] for part in new]
        self.pools[layer] = [torch.cat(parts) for parts in zip(old, new, strict=True)]

    def read(self, layer: int, place: Place) -> KeysValues:
        assert isinstance(place, torch.Tensor)
        window = self.windows.get(layer)
        if window not in self.index:
            self.index[window] = put(self.held[window], self.device)
        # A dropped ticket finds its neighbour instead. That is harmless: the window's mask hides it.
        found = torch.searchsorted(self.index[window], place)
        keys, values = self.decode([take(pool, found) for pool in self.pools[layer]])
        return keys.transpose(1, 2), values.transpose(1, 2)

    def encode(self, keys: torch.Tensor, values: torch.Tensor) -> list[torch.Tensor]:
        return [keys, values]

    def decode(self, stored: list[torch.Tensor]) -> KeysValues:
        return stored[0], stored[1]

    def tidy(self) -> None:
        for window, held in self.held.items():
            wanted = set().union(*(self.still_visible(lane, window) for lane in self.lanes))
            keep = [place for place, ticket in enumerate(held) if ticket in wanted]
            if len(keep) < len(held):
                held[:] = [held[place] for place in keep]
                index = put(keep, self.device)
                for layer, pools in self.pools.items():
                    if self.windows.get(layer) == window:
                        pools[:] = [pool.index_select(0, index.to(pool.device)) for pool in pools]
        self._changed()

    def still_visible(self, lane: Lane, window: int | None) -> list[int]:
        """The next token's window holds that token and the `window - 1` before it."""
        if window is None:
            return lane.slots
        return lane.slots[: self.sinks] + lane.slots[max(len(lane) - window + 1, 0) :]

    def shelves(self) -> list[list[int]]:
        return list(self.held.values())

    @property
    def used(self) -> int:
        return self.capacity

    def _changed(self) -> None:
        self.index.clear()
        self.capacity = max(map(len, self.held.values()))


class NoStore(DynamicStore):
    """No cache: a layer's keys and values last until its attention is done, so each pass starts from scratch."""

    def write(self, layer: int, slots: torch.Tensor, keys: torch.Tensor, values: torch.Tensor) -> None:
        self.pools = {layer: [keys, values]}

    def end_pass(self) -> None:
        self.pools = {}
        for lane in self.lanes:
            self.truncate(lane, 0)
        self.tidy()
