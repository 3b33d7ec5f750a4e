"""Our pool, dressed as the cache object that a transformers model expects, for one pass."""

from typing import Any

import torch
from transformers import Cache

from labkit.textbook.attention import misreads_views
from labkit.textbook.caches.store import KeysValues, Pool
from labkit.textbook.passes import Inputs


class Bridge(Cache):
    def __init__(self, pool: Pool, inputs: Inputs, past: int) -> None:
        super().__init__(layers=[])
        self.pool, self.inputs = pool, inputs
        self.past = past  # key columns before the fed ones

    def update(  # type: ignore[override]
        self, keys: torch.Tensor, values: torch.Tensor, layer_idx: int, *args: Any, **kwargs: Any
    ) -> KeysValues:
        """Each layer hands in its new keys and values [rows, heads, fed, head_dim], and gets all of them back."""
        self.pool.write(layer_idx, self.inputs.new_slots, self._tokens(keys), self._tokens(values))
        if self.inputs.key_slots is None:  # packed attention reads the pool for itself
            return keys, values
        keys, values = self.pool.read(layer_idx, self.inputs.key_slots)
        is_fussy = self.inputs.mask is not None and self.inputs.mask.ndim == 4  # see Route.full_mask
        if is_fussy or misreads_views(keys.device):
            return keys.contiguous(), values.contiguous()
        return keys, values

    def _tokens(self, states: torch.Tensor) -> torch.Tensor:
        flat = states.transpose(1, 2).flatten(0, 1)  # [rows * fed, heads, head_dim]
        return flat if self.inputs.real is None else flat.index_select(0, self.inputs.real.to(flat.device))

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return self.past

    def get_mask_sizes(self, query_length: int, layer_idx: int) -> tuple[int, int]:
        return self.past + query_length, 0
