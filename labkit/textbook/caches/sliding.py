"""The sliding cache drops the keys and values that have left a layer's window.

It is exact for a model that was made with that window, since its mask hides them anyway. A window
that is forced on another model is lossy.
"""

from collections.abc import Sequence

import torch

from labkit.textbook.caches.dynamic import DynamicStore
from labkit.textbook.caches.store import SlotTable


class SlidingStore(DynamicStore):
    def __init__(self, device: torch.device, windows: Sequence[int | None], sinks: int) -> None:
        """`windows` has one entry for each layer: None where the layer sees everything."""
        super().__init__(device)
        self.sinks = sinks
        self.windows = list(dict.fromkeys(windows))
        self.shares: dict[int | None, float] = {}  # of a token's bytes, by window
        for layer, window in enumerate(windows):
            self.target.groups[layer] = self.held.setdefault(window, [])

    @property
    def room(self) -> float:
        """A slot that only some layers hold counts for their share of a slot."""
        return self.limit - sum(share * len(self.held[key]) for key, share in self.shares.items())

    @property
    def is_lossy(self) -> bool:
        return any(self.windows)

    def still_needed(self, table: SlotTable, window: int | None) -> list[int]:
        if window is None:
            return table.slots
        # The next token's window holds that token and the `window - 1` before it.
        oldest = max(len(table) - window + 1, 0)
        return table.slots[: self.sinks] + table.slots[oldest:]

    def cache_groups(self) -> list[list[int]]:
        return [self.held[window] for window in self.windows]
