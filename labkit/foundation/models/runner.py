"""The one place where the engine calls a transformers model."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

import torch
from transformers import Cache

from labkit.foundation.inputs.adapter import InputAdapter
from labkit.foundation.models.patch import PACKED, Forwards, Patch
from labkit.textbook.attention import misreads_views
from labkit.textbook.caches.store import KeysValues, Pool, SlotTable
from labkit.textbook.device import put, synchronize
from labkit.textbook.passes import Layout, ModelRunner, Pass, PassInputs
from labkit.textbook.row import Row


class CacheAdapter(Cache):
    """Our pool, dressed as the cache object that a transformers model expects, for one pass."""

    def __init__(self, pool: Pool, inputs: PassInputs, past: int) -> None:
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
        is_fussy = self.inputs.mask is not None and self.inputs.mask.ndim == 4  # see Backend.full_mask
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


@dataclass
class PackedPass:
    """Travels to every layer as a forward argument. Calling it is the layout's attention."""

    pass_: Pass | None
    tables: list[SlotTable]
    layout: Layout
    pool: Pool
    inputs: PassInputs
    caps_scores: bool
    was_called: bool = False

    def __call__(self, layer: int, queries: torch.Tensor, scale: float, softcap: float | None) -> torch.Tensor:
        assert self.inputs.attention
        self.was_called = True
        return self.inputs.attention(layer, queries, scale, softcap if self.caps_scores else None)


@dataclass(eq=False)
class TransformersRunner(ModelRunner):
    adapter: InputAdapter
    kernels: Callable[[int], Forwards]  # by the tokens in a pass
    compiled: Callable[..., Any] | None  # takes the passes of one token a row

    def __post_init__(self) -> None:
        self.model = model = self.adapter.model
        self.pool, self.patch, self.device = self.store.pools[self.role], Patch(model), model.device
        self.last_id = model.vocabulary_size - 1
        self.caps_scores = model.attention == "eager"  # transformers' sdpa ignores a soft cap, so then we do too

    def pass_key(self, row: Row, count: int) -> Hashable:
        return self.adapter.pass_key(row)

    def forward(self, pass_: Pass, tables: list[SlotTable]) -> torch.Tensor:
        self.adapter.place(pass_)
        inputs = self.layout.inputs(pass_, tables, self.pool)
        ids = put(pass_.input_ids, self.device)
        if self.role == "draft":  # the target's vocabulary may be the larger one; a wrong id only costs a bad guess
            ids = ids.clamp(max=self.last_id)
        columns = put(inputs.logit_columns, self.device)
        logits = self.logits(pass_, tables, inputs, ids, put(pass_.position_ids, self.device), columns)
        if not inputs.logit_columns:  # nobody will wait for a token, and the clock must not run ahead
            synchronize(self.device)
        if pass_.packed or all(feed.logits == len(columns) for feed in pass_.feeds):
            return logits.flatten(0, 1)
        return torch.cat([row[len(columns) - feed.logits :] for row, feed in zip(logits, pass_.feeds, strict=True)])

    def logits(
        self,
        pass_: Pass | None,
        tables: list[SlotTable],
        inputs: PassInputs,
        ids: torch.Tensor,
        positions: torch.Tensor,
        columns: torch.Tensor,
    ) -> torch.Tensor:
        """[rows or 1, columns, vocabulary]. A CUDA graph's step has no `pass_`: its tensors say everything."""
        past = 0 if pass_ is None or pass_.packed else pass_.columns - pass_.width
        arguments: dict[str, Any] = {
            "input_ids": ids,
            "position_ids": positions,
            "cache": CacheAdapter(self.pool, inputs, past),
        }
        packed = PackedPass(pass_, tables, self.layout, self.pool, inputs, self.caps_scores)
        arguments |= {"packed": packed} if inputs.attention else {"attention_mask": inputs.mask}
        picks_columns = "logits_to_keep" in self.adapter.accepted
        if picks_columns:
            arguments["logits_to_keep"] = columns
        with self.patch.applied(self.kernels(ids.numel()), PACKED if inputs.attention else None):
            logits = self.call_model(arguments, pass_, tables).to(self.device)
        if inputs.attention and not packed.was_called:
            raise NotImplementedError("its attention cannot be replaced")
        return logits if picks_columns else logits[:, columns]

    def call_model(self, arguments: dict[str, Any], pass_: Pass | None, tables: list[SlotTable]) -> torch.Tensor:
        forward = self.compiled if self.compiled and arguments["input_ids"].shape[1] == 1 else self.model.hf
        return self.adapter.logits(forward, arguments, pass_)

    def run_encoder(self, encode: Callable[[], Any], rows: list[int], tokens: int, role: str) -> Any:
        """Call `encode` on this model's kernels, and record that as a pass for the model with that role."""
        kind = "encoder" if role == "target" else "draft encoder"
        pass_ = Pass([], "padded", kind, encoded=rows, started=self.clock.now())
        with self.patch.applied(self.kernels(tokens)):
            encoded = encode()
        synchronize(self.device)
        pass_.seconds = self.clock.now() - pass_.started
        self.trace.append(pass_)
        return encoded

    def cache_bytes(self) -> int:
        return self.pool.nbytes + self.adapter.nbytes


class BareRunner(TransformersRunner):
    """Leaves everything to the model: one row, its ids and nothing else."""

    def pass_key(self, row: Row, count: int) -> Hashable:
        return row

    def call_model(self, arguments: dict[str, Any], pass_: Pass | None, tables: list[SlotTable]) -> torch.Tensor:
        del arguments["cache"], arguments["position_ids"]
        return self.model.hf(**arguments, use_cache=False, return_dict=True).logits
