"""Other ways to compute a linear layer, and a norm, on a CPU.

This is no decoding technique, and has a switch of its own so that it is never credited to one. But on some
processors torch's own product is slow, above all for the few tokens that decoding feeds.
"""

import time
from bisect import bisect_left
from collections.abc import Callable
from functools import partial
from inspect import signature

import torch
from torch import nn

from labkit.errors import LabkitError

Forward = Callable[[torch.Tensor], torch.Tensor]

TOKEN_COUNTS = (1, 4, 16, 128)  # a pass takes the kernel that won at the next count up
SAMPLE_BYTES = 100e6  # more than a processor's caches hold, as in a real pass
WORTH_TUNING = 20e6  # bytes of weights
LARGEST_COPY = 4e9  # oneDNN wants its own copy of the weights


def plain(layer: nn.Linear) -> Forward:
    return layer.forward


def transposed(layer: nn.Linear) -> Forward:
    """W @ x.T instead of x @ W.T: the same numbers, through another routine of the BLAS library."""

    def forward(x: torch.Tensor) -> torch.Tensor:
        y = (layer.weight @ x.reshape(-1, layer.in_features).T).T.contiguous().view(*x.shape[:-1], layer.out_features)
        return y if layer.bias is None else y + layer.bias

    return forward


def onednn(layer: nn.Linear) -> Forward:
    """The weights are rearranged once into the order in which oneDNN reads them."""
    packed = torch.ops.mkldnn._reorder_linear_weight(layer.weight.detach(), 16)
    product, bias = torch.ops.mkldnn._linear_pointwise.default, layer.bias
    return lambda x: product(x, packed, bias, "none", [], "") if x.numel() else nn.Linear.forward(layer, x)


KERNELS = {"torch": plain, "transposed": transposed, "onednn": onednn}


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


class Kernels:
    """The replacement forwards of one model's linear layers."""

    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self.layers: list[nn.Linear] = []
        self.forwards: dict[str, dict[nn.Module, Forward]] = {}
        self.winners: list[str] = []
        self.fingerprint: object = None

    def choose(self, kernel: str) -> list[str]:
        """The kernel to use at each of TOKEN_COUNTS, ready to run."""
        if kernel == "torch":
            return [kernel] * len(TOKEN_COUNTS)
        self._forget_if_changed()
        if kernel == "auto":
            self.winners = self.winners or self._measure()
            chosen = self.winners
        elif self.layers and kernel in available():
            chosen = [kernel] * len(TOKEN_COUNTS)
        else:
            raise LabkitError(f"kernel={kernel!r} needs float32 linear layers on a CPU that supports it. Use 'auto'.")
        for name in set(chosen) - {"torch", *self.forwards}:
            self.forwards[name] = {layer: KERNELS[name](layer) for layer in self.layers} | fused_norms(self.model)
        return chosen

    def for_pass(self, chosen: list[str], tokens: int) -> dict[nn.Module, Forward]:
        return self.forwards.get(chosen[min(bisect_left(TOKEN_COUNTS, tokens), len(chosen) - 1)], {})

    def _forget_if_changed(self) -> None:
        """A copy of weights that their owner has since edited would give wrong tokens."""
        layers = [m for m in self.model.modules() if isinstance(m, nn.Linear) and _is_replaceable(m)]
        fingerprint: list[object] = [
            (id(layer), id(layer.bias), layer.weight.data_ptr(), layer.weight.sum().item()) for layer in layers
        ]
        fingerprint.append(tuple(map(id, self.model.parameters())))
        if fingerprint != self.fingerprint:
            self.winners = self.winners if layers == self.layers else []
            self.layers, self.fingerprint, self.forwards = layers, fingerprint, {}

    def _measure(self) -> list[str]:
        size = sum(layer.weight.nbytes for layer in self.layers)
        if size < WORTH_TUNING:
            return ["torch"] * len(TOKEN_COUNTS)
        sample = self.layers[: max(1, round(len(self.layers) * SAMPLE_BYTES / size))]
        names = [name for name in available() if name != "onednn" or size <= LARGEST_COPY]
        forwards = {name: [KERNELS[name](layer) for layer in sample] for name in names}
        winners = []
        for tokens in TOKEN_COUNTS:
            inputs = [layer.weight.new_ones(tokens, layer.in_features) for layer in sample]
            timings = [(_seconds(forwards[name], inputs), name) for _ in range(3) for name in names]
            winners.append(min(timings)[1])
        return winners


def _seconds(forwards: list[Forward], inputs: list[torch.Tensor]) -> float:
    started = time.perf_counter()
    for forward, x in zip(forwards, inputs, strict=True):
        forward(x)
    return time.perf_counter() - started


def _is_replaceable(module: nn.Linear) -> bool:
    if type(module) is not nn.Linear or "forward" in vars(module):  # quantized, or wrapped by accelerate
        return False
    weight = module.weight
    return type(weight) is nn.Parameter and weight.device.type == "cpu" and weight.dtype == torch.float32
