"""What stands in a quantized model in the place of its linear layers and its table of tokens."""

from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import nn

from labkit.foundation.quantization.storage import Storage


class Rounding(NamedTuple):
    """What `quantize` was asked for."""

    bits: int
    group_size: int | str

    def __str__(self) -> str:
        group = self.group_size if isinstance(self.group_size, str) else f"{self.group_size} weights"
        return f"{self.bits} bits, with a scale for each {group}"


class QuantizedLayer(nn.Module):
    def __init__(self, stored: Storage, rounding: Rounding, transposed: bool = False) -> None:
        super().__init__()
        self.stored, self.transposed = stored, transposed  # GPT-2 keeps its weights as [inputs, outputs]
        self.rounding = rounding

    @property
    def weight(self) -> torch.Tensor:
        """Restored anew at each look, so an edit to it changes nothing."""
        weight = self.stored.rows(slice(None))
        return weight.T if self.transposed else weight

    def extra_repr(self) -> str:
        stored = self.stored
        return f"{stored.outputs} x {stored.inputs}, bits={stored.bits}, group_size={stored.group_size}"

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        destination[f"{prefix}weight"] = self.weight.contiguous()
        super()._save_to_state_dict(destination, prefix, keep_vars)


class QuantizedLinear(QuantizedLayer):
    def __init__(
        self, stored: Storage, rounding: Rounding, bias: nn.Parameter | None, transposed: bool = False
    ) -> None:
        super().__init__(stored, rounding, transposed)
        self.in_features, self.out_features, self.bias = stored.inputs, stored.outputs, bias

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        tokens = x.reshape(-1, self.in_features)
        y = self.stored.multiply(tokens) if len(tokens) else tokens.new_empty(0, self.out_features)
        return (y if self.bias is None else y + self.bias).view(*x.shape[:-1], self.out_features)


class QuantizedEmbedding(QuantizedLayer):
    def __init__(self, stored: Storage, rounding: Rounding, table: nn.Embedding) -> None:
        super().__init__(stored, rounding)
        self.num_embeddings, self.embedding_dim, self.padding_idx = stored.outputs, stored.inputs, table.padding_idx
        self.embed_scale = float(getattr(table, "embed_scale", 1))  # Gemma's and BART's

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        vectors = self.stored.rows(ids.flatten()).reshape(*ids.shape, self.embedding_dim)
        return (vectors if self.embed_scale == 1 else vectors * self.embed_scale).contiguous()


def weight_like(layer: Any) -> torch.Tensor:
    """A tensor with the length, dtype and device of a layer's weight, which need not be restored for that."""
    return layer.stored.like if isinstance(layer, QuantizedLayer) else layer.weight


def quantized_layers(hf: nn.Module) -> Iterator[QuantizedLayer]:
    return (module for module in hf.modules() if isinstance(module, QuantizedLayer))


def weight_count(module: nn.Module) -> int:
    """Its parameters, as they were before any was quantized."""
    stored = [each for each in module.modules() if isinstance(each, Storage)]
    others = {*module.parameters()} - {weight for each in stored for weight in each.parameters()}
    return sum(each.outputs * each.inputs for each in stored) + sum(weight.numel() for weight in others)


def full_size(hf: nn.Module, taken: Iterable[torch.Tensor] = ()) -> Counter[str]:
    """The bytes of the matrices that are neither quantized nor `taken`, by name, with * for a layer's number."""
    small = {*taken, *(weight for layer in quantized_layers(hf) for weight in layer.parameters())}
    sizes: Counter[str] = Counter()
    for path, weight in hf.named_parameters():
        if weight.ndim > 1 and weight not in small:
            parts = ["*" if part.isdigit() else part for part in path.removesuffix(".weight").split(".")]
            sizes[".".join(parts)] += weight.nbytes
    return sizes


def listed(sizes: Counter[str], most: int = 4) -> str:
    names = ", ".join(f"{name} ({size / 1e6:,.3g} MB)" for name, size in sizes.most_common(most))
    return names + (f" and {len(sizes) - most} more" if len(sizes) > most else "")
