"""Our store, dressed as the cache object that a transformers model expects, for one pass."""

from typing import Any

import torch
from transformers import Cache

from labkit.caches.store import KeysValues, Place, Store


class Bridge(Cache):
    def __init__(
        self, store: Store, slots: torch.Tensor, real: torch.Tensor | None, place: Place | None, past: int
    ) -> None:
        super().__init__(layers=[])
        self.store = store
        self.slots = slots  # where the new keys go
        self.real = real  # which fed tokens are not pads; None when all are
        self.place = place  # what attention reads; None when packed attention reads for itself
        self.past = past  # key columns before the fed ones

    def update(  # type: ignore[override]
        self, keys: torch.Tensor, values: torch.Tensor, layer_idx: int, *args: Any, **kwargs: Any
    ) -> KeysValues:
        """Each layer hands in its new keys and values [rows, heads, fed, head_dim], and gets all of them back."""
        self.store.write(layer_idx, self.slots, self._tokens(keys), self._tokens(values))
        return (keys, values) if self.place is None else self.store.read(layer_idx, self.place)

    def _tokens(self, states: torch.Tensor) -> torch.Tensor:
        flat = states.transpose(1, 2).flatten(0, 1)  # [rows * fed, heads, head_dim]
        return flat if self.real is None else flat.index_select(0, self.real.to(flat.device))

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return self.past

    def get_mask_sizes(self, query_length: int, layer_idx: int) -> tuple[int, int]:
        return self.past + query_length, 0
