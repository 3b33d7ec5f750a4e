"""Other ways to compute a linear layer on a CPU. Each gives the same numbers, up to rounding."""

import platform
from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import nn

from labkit.foundation.kernels.native import Arena, Matrix, library

Forward = Callable[[torch.Tensor], torch.Tensor]


def plain(layer: nn.Linear) -> Forward:
    return layer.forward


def transposed(layer: nn.Linear) -> Forward:
    """W @ x.T instead of x @ W.T: the same numbers, through another routine of the BLAS library."""

    def forward(x: torch.Tensor) -> torch.Tensor:
        y = (layer.weight @ x.reshape(-1, layer.in_features).T).T.contiguous().view(*x.shape[:-1], layer.out_features)
        return y if layer.bias is None else y + layer.bias

    return forward


def stacked(*layers: nn.Linear) -> Forward:
    """torch's own product, with the outputs of all the layers side by side."""
    weight, bias = _joined(layers) if len(layers) > 1 else (layers[0].weight, layers[0].bias)
    return partial(F.linear, weight=weight, bias=bias)


def onednn(*layers: nn.Linear) -> Forward:
    """The weights are rearranged once into the order in which oneDNN reads them."""
    weight, bias = _joined(layers)
    packed, width = torch.ops.mkldnn._reorder_linear_weight(weight, 16), len(weight)
    multiply = torch.ops.mkldnn._linear_pointwise.default
    return lambda x: multiply(x, packed, bias, "none", [], "") if x.numel() else x.new_empty(*x.shape[:-1], width)


def fbgemm(*layers: nn.Linear) -> Forward:
    """Half the bytes to read: the weights lie in memory as float16, and the arithmetic stays float32.

    Most checkpoints were saved in 16 bits, so that loses nothing. Weights that need more keep torch's own product.
    """
    weight, bias = _joined(layers)
    if not fits_16_bits(weight):
        return stacked(*layers)
    packed, width = torch.ops.quantized.linear_prepack_fp16(weight, bias), len(weight)
    multiply = torch.ops.quantized.linear_dynamic_fp16.op

    def forward(x: torch.Tensor) -> torch.Tensor:
        with torch._C.DisableTorchFunction():  # else each call searches `packed` for overrides, which is slow
            return multiply(x, packed) if x.numel() else x.new_empty(*x.shape[:-1], width)

    return forward


def native(*layers: nn.Linear, arena: Arena | None = None) -> Forward:
    """Our own product, in native.c. It takes its inputs two at a time."""
    return stacked(*layers) if layers[0].in_features % 2 else Matrix(*layers, arena=arena)


def fits_16_bits(weight: torch.Tensor) -> bool:
    """Whether float16 would change every output by less than float32's own rounding may."""
    eps = torch.finfo(torch.float32).eps
    pieces = weight.split(128)  # small enough for the processor's cache
    return all(((rows - rows.half()).norm(dim=1) <= eps * rows.norm(dim=1)).all() for rows in pieces)


def _joined(layers: tuple[nn.Linear, ...]) -> tuple[torch.Tensor, torch.Tensor | None]:
    """Copies of the weight [outputs, inputs] and the bias of one layer that does the work of all."""
    bias = None if layers[0].bias is None else torch.cat([layer.bias.detach() for layer in layers])
    return torch.cat([layer.weight.detach() for layer in layers]), bias


# These take several layers that read the same input, and keep their own copy of the weights.
STACKING: dict[str, Callable[..., Forward]] = {"stacked": stacked, "onednn": onednn, "fbgemm": fbgemm, "native": native}
HALVING = frozenset({"fbgemm", "native"})  # they store a weight in 16 bits, where that loses nothing
KERNELS: dict[str, Callable[[nn.Linear], Forward]] = {"torch": plain, "transposed": transposed, **STACKING}


def available() -> list[str]:
    present = {
        "onednn": torch.backends.mkldnn.is_available() and hasattr(torch.ops.mkldnn, "_reorder_linear_weight"),
        "native": not isinstance(library(), str),
        # torch calls its engine "x86" on some ARM machines too.
        "fbgemm": platform.machine().lower() in ("x86_64", "amd64")
        and torch.backends.quantized.engine in ("x86", "fbgemm")
        and hasattr(torch.ops.quantized, "linear_prepack_fp16"),
    }
    return [name for name in KERNELS if present.get(name, True)]
