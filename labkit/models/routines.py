"""Other ways to compute a linear layer or a norm on a CPU. Each gives the same numbers, up to rounding."""

from collections.abc import Callable
from functools import partial
from inspect import signature
from itertools import product
from typing import Any

import torch
import torch.nn.functional as F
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
    """The weights are rearranged once into the order in which oneDNN reads them."""
    weight, bias = _stacked(layers)
    packed, width = torch.ops.mkldnn._reorder_linear_weight(weight, 16), len(weight)
    multiply = torch.ops.mkldnn._linear_pointwise.default
    return lambda x: multiply(x, packed, bias, "none", [], "") if x.numel() else x.new_empty(*x.shape[:-1], width)


def fbgemm(*layers: nn.Linear) -> Forward:
    """Half the bytes to read: the weights lie in memory as float16, and the arithmetic stays float32.

    Most checkpoints were saved in 16 bits, so that loses nothing. Weights that need more keep torch's own product.
    """
    weight, bias = _stacked(layers)
    if not fits_16_bits(weight):
        return layers[0].forward if len(layers) == 1 else partial(F.linear, weight=weight, bias=bias)
    packed, width = torch.ops.quantized.linear_prepack_fp16(weight, bias), len(weight)
    multiply = torch.ops.quantized.linear_dynamic_fp16.op

    def forward(x: torch.Tensor) -> torch.Tensor:
        with torch._C.DisableTorchFunction():  # else each call searches `packed` for overrides, which is slow
            return multiply(x, packed) if x.numel() else x.new_empty(*x.shape[:-1], width)

    return forward


def fits_16_bits(weight: torch.Tensor) -> bool:
    """Whether float16 would change every output by less than float32's own rounding may."""
    lost = (weight - weight.half()).norm(dim=1)
    return bool((lost <= torch.finfo(torch.float32).eps * weight.norm(dim=1)).all())


def _stacked(layers: tuple[nn.Linear, ...]) -> tuple[torch.Tensor, torch.Tensor | None]:
    """Copies of the weight [outputs, inputs] and the bias of one layer that does the work of all."""
    bias = None if layers[0].bias is None else torch.cat([layer.bias.detach() for layer in layers])
    return torch.cat([layer.weight.detach() for layer in layers]), bias


COPYING: dict[str, Callable[..., Forward]] = {"onednn": onednn, "fbgemm": fbgemm}  # these can stack layers
KERNELS: dict[str, Callable[[nn.Linear], Forward]] = {"torch": plain, "transposed": transposed, **COPYING}


def rms_norms(model: nn.Module) -> list[nn.Module]:
    def is_one(module: nn.Module) -> bool:
        weight = getattr(module, "weight", None)
        own = "forward" not in vars(module) and hasattr(module, "variance_epsilon")
        return own and isinstance(weight, nn.Parameter) and weight.is_cpu and weight.dtype == torch.float32

    return [module for module in model.modules() if type(module).__name__.endswith("RMSNorm") and is_one(module)]


def short_norm(norm: Any) -> Forward:
    """weight * x / sqrt(mean(x ** 2) + eps) in four calls instead of eight, by way of the length of x."""
    width = norm.weight.shape[-1]
    weight, eps = norm.weight.detach() * width**0.5, norm.weight.new_tensor((width * norm.variance_epsilon) ** 0.5)
    return lambda x: (x * weight).div_(torch.linalg.vector_norm(x, 2, -1, True).hypot_(eps))


def _agrees(norm: Any, forward: Forward) -> bool:
    """Families differ in the details of their norms, so each is tried first."""
    x = torch.arange(norm.weight.numel(), device="cpu").sin().view(1, *norm.weight.shape)
    return len(signature(norm.forward).parameters) == 1 and torch.allclose(forward(x), norm.forward(x), atol=1e-6)


def available() -> list[str]:
    present = {
        "onednn": torch.backends.mkldnn.is_available() and hasattr(torch.ops.mkldnn, "_reorder_linear_weight"),
        "fbgemm": torch.backends.quantized.engine in ("x86", "fbgemm")
        and hasattr(torch.ops.quantized, "linear_prepack_fp16"),
    }
    return [name for name in KERNELS if present.get(name, True)]


def replacements(kernel: str, model: nn.Module, layers: list[nn.Linear]) -> dict[nn.Module, Forward]:
    """A new forward for each of `layers`, and for the model's norms."""
    forwards = {norm: short for norm in rms_norms(model) if _agrees(norm, short := short_norm(norm))}
    replaceable = set(layers)
    config: Any = model.config
    crosses = config.is_encoder_decoder or config.model_type == "whisper"  # then queries and keys differ in input
    for module, names in product(model.modules(), SIBLINGS) if kernel in COPYING and not crosses else ():
        siblings: list[Any] = [getattr(module, name, None) for name in names]
        if replaceable.issuperset(siblings) and len({(s.in_features, s.bias is None) for s in siblings}) == 1:
            stack = Stack(COPYING[kernel](*siblings), [layer.out_features for layer in siblings])
            forwards |= {layer: partial(stack.share, place) for place, layer in enumerate(siblings)}
    return forwards | {layer: KERNELS[kernel](layer) for layer in layers if layer not in forwards}


class Stack:
    """Layers that read the same input, computed as one product. With one token, a call costs as much as its work."""

    def __init__(self, product: Forward, widths: list[int]) -> None:
        self.product, self.widths = product, widths
        self.input: torch.Tensor | None = None
        self.waiting: dict[int, torch.Tensor] = {}

    def share(self, place: int, x: torch.Tensor) -> torch.Tensor:
        """The first layer to be called computes them all, and the others collect their part."""
        if x is not self.input or place not in self.waiting:
            self.waiting = dict(enumerate(self.product(x).split_with_sizes(self.widths, -1)))
        part = self.waiting.pop(place)
        self.input = x if self.waiting else None
        return part.contiguous()
