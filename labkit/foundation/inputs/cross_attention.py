"""A decoder's view of its encoded inputs. The keys that it makes of them never change, so they are cached."""

from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import DynamicCache, EncoderDecoderCache

from labkit.foundation.models.model import Model
from labkit.foundation.models.reader import Reader
from labkit.textbook.caches.store import KeysValues, Lane
from labkit.textbook.device import put
from labkit.textbook.row import Row

Batch = tuple[torch.Tensor, torch.Tensor | None, DynamicCache]  # the states, their mask and their cache


class CrossAttention(Reader):
    def __init__(self, model: Model) -> None:
        super().__init__(model)
        self.states: dict[int, torch.Tensor] = {}  # by row number: [length, hidden]
        self.keys_values: dict[int, list[KeysValues]] = {}  # by row, then layer: [heads, length, head_dim]
        self.batch: dict[tuple[int, ...], Batch] = {}  # that of the last pass, by its rows
        self.prefix = "decoder_" if "decoder_input_ids" in self.accepted else ""

    def take(self, rows: list[int], states: list[torch.Tensor]) -> None:
        for row, state in zip(rows, states, strict=True):
            self.states[row] = state.to(self.model.device, self.model.dtype)

    def forget(self, row: int) -> None:
        self.states.pop(row, None)
        self.keys_values.pop(row, None)

    def pass_key(self, row: Row, count: int) -> Hashable:
        """transformers computes these keys for all the rows of a pass, or for none."""
        return row.index in self.keys_values

    def logits(
        self, forward: Callable[..., Any], inputs: dict[str, Any], rows: list[int], lanes: list[Lane]
    ) -> torch.Tensor:
        key = tuple(rows)
        if key not in self.batch:  # stacking copies, so only when the batch changes
            self.batch = {key: self._stacked(key)}
        states, mask, cache = self.batch[key]
        named = {self.prefix + name: inputs.pop(name) for name in ("input_ids", "position_ids", "attention_mask")}
        if self.model.config.model_type != "whisper" and self.prefix + "position_ids" not in self.accepted:
            del named[self.prefix + "position_ids"]
        if self.prefix:
            named["attention_mask"] = mask
        inputs |= {"encoder_outputs": (states,), "cache": EncoderDecoderCache(inputs["cache"], cache)}
        logits = forward(**self.spelled(inputs), **named, use_cache=True, return_dict=True).logits
        layers: list[Any] = cache.layers
        for place, row in enumerate(rows):  # views, so nothing is stored twice
            n = len(self.states[row])
            self.keys_values[row] = [(layer.keys[place, :, :n], layer.values[place, :, :n]) for layer in layers]
        return logits

    def alone(self, row: int, ids: torch.Tensor) -> dict[str, Any]:
        config = self.model.config
        size = config.d_model if hasattr(config, "d_model") else config.hidden_size
        self.take([row], [torch.arange(3 * size, device=ids.device).mul(1.0 + row).sin().view(3, size)])
        named = {self.prefix + name: value for name, value in super().alone(row, ids).items()}
        return named | {"encoder_outputs": (self.states[row][None],)}

    @property
    def nbytes(self) -> int:
        tensors = (tensor for layers in self.keys_values.values() for layer in layers for tensor in layer)
        return sum({t.untyped_storage().data_ptr(): t.untyped_storage().nbytes() for t in tensors}.values())

    def _stacked(self, rows: tuple[int, ...]) -> Batch:
        """The cache is empty if this is the rows' first pass."""
        states = pad_sequence([self.states[row] for row in rows], batch_first=True)
        lengths = [len(self.states[row]) for row in rows]
        mask = [[1] * length + [0] * (max(lengths) - length) for length in lengths]
        cache = DynamicCache()
        if rows[0] in self.keys_values:
            for layer, pairs in enumerate(zip(*(self.keys_values[row] for row in rows), strict=True)):
                cache.update(_stack([k for k, _ in pairs]), _stack([v for _, v in pairs]), layer)
        return states, put(mask, states.device) if len(set(lengths)) > 1 else None, cache


def _stack(tensors: list[torch.Tensor]) -> torch.Tensor:
    return pad_sequence([tensor.transpose(0, 1) for tensor in tensors], batch_first=True).transpose(1, 2)
