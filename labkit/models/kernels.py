"""Choosing, by measurement, which of the routines in `routines.py` computes a model's linear layers on a CPU.

This is no decoding technique, and has a switch of its own so that it is never credited to one. But on some
processors torch's own product is slow, above all for the few tokens that decoding feeds.
"""

import time
from bisect import bisect_left

import torch
from torch import nn

from labkit.errors import LabkitError
from labkit.models.routines import KERNELS, Forward, available, replacements

TOKEN_COUNTS = (1, 4, 16, 128)  # a pass takes the kernel that won at the next count up
SAMPLE_BYTES = 100e6  # more than a processor's caches hold, as in a real pass
WORTH_TUNING = 20e6  # bytes of weights
LARGEST_COPY = 4e9  # oneDNN wants its own copy of the weights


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
            self.forwards[name] = replacements(name, self.model, self.layers)
        return chosen

    def for_pass(self, chosen: list[str], tokens: int) -> dict[nn.Module, Forward]:
        return self.forwards.get(chosen[min(bisect_left(TOKEN_COUNTS, tokens), len(chosen) - 1)], {})

    def _forget_if_changed(self) -> None:
        """A copy of weights that their owner has since edited would give wrong tokens."""
        layers = [m for m in self.model.modules() if isinstance(m, nn.Linear) and _is_replaceable(m)]
        fingerprint: list[object] = [
            (weight.data_ptr(), weight.sum().item()) for layer in layers for weight in layer.parameters()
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
