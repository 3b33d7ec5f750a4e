"""Other ways to compute a linear layer or a norm on a CPU. Each gives the same numbers, up to rounding."""

from collections.abc import Callable
from functools import partial
from inspect import signature
from itertools import product
from typing import Any

import torch
from torch import nn

Forward = Callable[[torch.Tensor], torch.Tensor]

SIBLINGS = (("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj"))


def plain(layer: nn.Linear) -> Forward:
    return layer.forward


def transposed(layer: nn.Linear) -> Forward:
    """W @ x.T instead of x @ W.T: the same numbers, through another routine of the BLAS library."""

    def forward(x: torch.Tensor) -> torch.Tensor:
        y = (layer.weight @ x.reshape(-1, layer.in_features).T).T.contiguous().view(*x.shape[:-1], layer.out_features)
        return y if layer.bias is None else y + layer.bias

    return forward


def onednn(*layers: nn.Linear) -> Forward:
    """The weights are rearranged once into the order in which oneDNN reads them. Several layers are stacked."""
    packed = torch.ops.mkldnn._reorder_linear_weight(torch.cat([layer.weight.detach() for layer in layers]), 16)
    bias = None if layers[0].bias is None else torch.cat([layer.bias.detach() for layer in layers])
    multiply, width = torch.ops.mkldnn._linear_pointwise.default, sum(layer.out_features for layer in layers)
    return lambda x: multiply(x, packed, bias, "none", [], "") if x.numel() else x.new_empty(*x.shape[:-1], width)


KERNELS: dict[str, Callable[[nn.Linear], Forward]] = {"torch": plain, "transposed": transposed, "onednn": onednn}


def fused_norms(model: nn.Module) -> dict[nn.Module, Forward]:
    """An RMS norm as one call instead of eight. Families differ in the details, so each is tried first."""
    forwards: dict[nn.Module, Forward] = {}
    for norm in model.modules():
        weight, eps = getattr(norm, "weight", None), getattr(norm, "variance_epsilon", None)
        is_norm = type(norm).__name__.endswith("RMSNorm") and "forward" not in vars(norm) and eps is not None
        if is_norm and isinstance(weight, nn.Parameter) and weight.is_cpu and weight.dtype == torch.float32:
            fused = partial(torch.rms_norm, normalized_shape=weight.shape, weight=weight, eps=eps)
            x = torch.arange(weight.numel(), device="cpu").sin().view(1, *weight.shape)
            if len(signature(norm.forward).parameters) == 1 and torch.allclose(fused(x), norm.forward(x), atol=1e-6):
                forwards[norm] = fused
    return forwards


def available() -> list[str]:
    has_onednn = torch.backends.mkldnn.is_available() and hasattr(torch.ops.mkldnn, "_reorder_linear_weight")
    return [name for name in KERNELS if name != "onednn" or has_onednn]


def replacements(kernel: str, model: nn.Module, layers: list[nn.Linear]) -> dict[nn.Module, Forward]:
    """A new forward for each of `layers`, and for the model's norms."""
    forwards, replaceable = fused_norms(model), set(layers)
    config: Any = model.config
    crosses = config.is_encoder_decoder or config.model_type == "whisper"  # then queries and keys differ in input
    for module, names in product(model.modules(), SIBLINGS) if kernel == "onednn" and not crosses else ():
        siblings: list[Any] = [getattr(module, name, None) for name in names]
        if replaceable.issuperset(siblings) and len({(s.in_features, s.bias is None) for s in siblings}) == 1:
            stack = Stack(siblings)
            forwards |= {layer: partial(stack.share, place) for place, layer in enumerate(siblings)}
    return forwards | {layer: KERNELS[kernel](layer) for layer in layers if layer not in forwards}


class Stack:
    """Layers that read the same input, computed as one product. With one token, a call costs as much as its work."""

    def __init__(self, layers: list[nn.Linear]) -> None:
        self.product, self.widths = onednn(*layers), [layer.out_features for layer in layers]
        self.input: torch.Tensor | None = None
        self.waiting: dict[int, torch.Tensor] = {}

    def share(self, place: int, x: torch.Tensor) -> torch.Tensor:
        """The first layer to be called computes them all, and the others collect their part."""
        if x is not self.input or place not in self.waiting:
            self.waiting = dict(enumerate(self.product(x).split_with_sizes(self.widths, -1)))
        part = self.waiting.pop(place)
        self.input = x if self.waiting else None
        return part.contiguous()
