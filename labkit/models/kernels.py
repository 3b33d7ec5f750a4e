"""Choosing, by measurement, which of the routines in `routines.py` computes a model's linear layers on a CPU.

This is no decoding technique, and has a switch of its own so that it is never credited to one. But on some
processors torch's own product is slow, above all for the few tokens that decoding feeds. Every kernel but "torch"
also brings the fusions of `fusions.py`.
"""

import time
from bisect import bisect_left

import torch
from torch import nn

from labkit.errors import LabkitError
from labkit.models.fusions import llama_blocks, replacements, rms_norms
from labkit.models.routines import STACKING, Forward, available, fits_16_bits

TOKEN_COUNTS = (1, 4, 32, 256)  # a pass takes the kernel that won at the next count up
SAMPLE_BYTES = 100e6  # more than a processor's caches hold, as in a real pass
WORTH_TUNING = 20e6  # bytes of weights
LARGEST_COPY = 4e9  # bytes of weights; some kernels keep their own copy
NEWCOMER = 1.05  # so one more kernel is taken only for a clear gain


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
        copied = (weight for module in (*layers, *rms_norms(self.model)) for weight in module.parameters())
        fingerprint: list[object] = [(weight.data_ptr(), weight.sum().item()) for weight in copied]
        fingerprint.append(tuple(map(id, (*self.model.parameters(), *self.model.modules(), *llama_blocks(self.model)))))
        if fingerprint != self.fingerprint:
            self.winners = self.winners if layers == self.layers else []
            self.layers, self.fingerprint, self.forwards = layers, fingerprint, {}

    def _measure(self) -> list[str]:
        size = sum(layer.weight.nbytes for layer in self.layers)
        if size < WORTH_TUNING:
            return ["torch"] * len(TOKEN_COUNTS)
        sample = self.layers[: max(1, round(len(self.layers) * SAMPLE_BYTES / size))]
        left_out = {"torch"} if size <= LARGEST_COPY else {*STACKING}  # "stacked" is torch's product in fewer calls
        left_out |= set() if fits_16_bits(sample[0].weight) else {"fbgemm"}
        forwards = {name: replacements(name, self.model, sample) for name in available() if name not in left_out}
        winners: list[str] = []
        for tokens in TOKEN_COUNTS:
            inputs = {layer.in_features: layer.weight.new_ones(tokens, layer.in_features) for layer in sample}
            timed = sample[: len(sample) // 2 + 1] if tokens > 32 else sample  # arithmetic rules there, not reading
            timings = [
                (_seconds(timed, forwards[name], inputs) * (1 if name in winners else NEWCOMER), name)
                for _ in range(3 if tokens > 16 else 7)
                for name in forwards
            ]
            winners.append(min(timings)[1])
        return winners


def _seconds(layers: list[nn.Linear], forwards: dict[nn.Module, Forward], inputs: dict[int, torch.Tensor]) -> float:
    started = time.perf_counter()
    for layer in layers:
        forwards[layer](inputs[layer.in_features])
    return time.perf_counter() - started


def _is_replaceable(module: nn.Linear) -> bool:
    if type(module) is not nn.Linear or "forward" in vars(module):  # quantized, or wrapped by accelerate
        return False
    weight = module.weight
    return type(weight) is nn.Parameter and weight.device.type == "cpu" and weight.dtype == torch.float32
