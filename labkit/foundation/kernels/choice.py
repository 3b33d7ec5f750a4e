"""Choosing, by measurement, which of the routines in `routines.py` computes a model's linear layers on a CPU.

This is no decoding technique, and has a switch of its own so that it is never credited to one. But on some processors
torch's own product is slow, above all for the few tokens that decoding feeds. Every kernel but "torch" also brings the
fusions of `fusions.py`, and "fused" brings nothing else.
"""

import json
from bisect import bisect_left
from collections.abc import Callable
from contextlib import nullcontext, suppress
from functools import partial
from typing import Any

import torch
import xxhash
from torch import nn

from labkit.errors import LabkitError
from labkit.foundation.files import cache_folder, write_atomically
from labkit.foundation.kernels.fusions import Replacements, fused_blocks, replacements
from labkit.foundation.kernels.native import SOURCE, library
from labkit.foundation.kernels.native_llama import LLAMAS, native_pass
from labkit.foundation.kernels.routines import HALVING, STACKING, Forward, available, fits_16_bits
from labkit.foundation.models.model import Model
from labkit.foundation.models.patch import Forwards
from labkit.foundation.notebook import notice
from labkit.foundation.quantization.layers import QuantizedLinear, weight_like
from labkit.foundation.quantization.storage import Words
from labkit.foundation.results import environment
from labkit.foundation.timing import race

TOKEN_COUNTS = (1, 4, 8, 16, 64, 256)  # a pass takes the kernel that won at the next count up
SAMPLE_BYTES = 100e6  # more than a processor's caches hold, as in a real pass
WORTH_TUNING = 20e6  # bytes of weights
LARGEST_COPY = 4e9  # bytes of weights; some kernels keep their own copy
NEWCOMER = 1.1  # so one more kernel is taken only for a clear gain

Kernels = tuple[str, ...]  # the one to use at each of TOKEN_COUNTS
PLAIN: Kernels = ("torch",) * len(TOKEN_COUNTS)
NATIVE: Kernels = ("native",) * len(TOKEN_COUNTS)


def choose_kernels(model: Model, wanted: str, for_gpu: bool = False) -> Kernels:
    wanted = "fused" if wanted == "auto" and for_gpu else wanted
    if wanted == "auto" and model.quantization:
        wanted = "native" if can_run(model, "native") else "torch"
    if wanted == "auto":
        return model.derived.get("fastest kernels", lambda: _fastest(model))
    if can_run(model, wanted):
        return (wanted,) * len(TOKEN_COUNTS)
    if wanted == "native" and isinstance(cause := library(), str):
        raise LabkitError(f"kernel='native' cannot run: {cause}. Use 'auto'.")
    if model.quantization and wanted != "native":
        raise LabkitError(f"kernel={wanted!r} cannot multiply quantized weights. Use 'auto'.")
    raise LabkitError(f"kernel={wanted!r} needs float32 linear layers on a CPU that supports it. Use 'auto'.")


def can_run(model: Model, kernel: str) -> bool:
    if kernel in ("auto", "torch", "fused"):
        return True
    return bool(_layers(model)) and kernel in available() and (kernel == "native" or not model.quantization)


def prepare_kernels(model: Model, kernels: Kernels) -> Callable[[int], Forwards]:
    """The tokens in a pass -> the forwards that stand in for the model's own."""
    ready: dict[str, Forwards] = {"torch": {}}
    for name in set(kernels) - {"torch"}:
        packed = model.derived.get(("packed weights", name), partial(_pack, model, name))
        # Hooks come and go, so what must not skip one is put together anew for each run.
        by_parts = packed.forwards | fused_blocks(model.hf, packed)
        ready[name] = native_pass(model.hf, packed, by_parts) or by_parts
    return lambda tokens: ready[kernels[min(bisect_left(TOKEN_COUNTS, tokens), len(kernels) - 1)]]


def stored_bytes(model: Model, kernels: Kernels) -> int:
    """Of the weights that a decode pass works on. Some kernels have a copy in 16 bits, where that loses nothing."""

    def count() -> int:
        weights = [] if model.quantization or kernels[0] not in HALVING else [each.weight for each in _layers(model)]
        fits = fits_16_bits if kernels[0] == "fbgemm" else lambda weight: weight.bfloat16().float().equal(weight)
        return model.weight_bytes - (sum(each.nbytes for each in weights) // 2 if weights and fits(weights[0]) else 0)

    return model.derived.get(("stored bytes", kernels[0]), count)


def _pack(model: Model, name: str) -> Replacements:
    layers = [] if name == "fused" else _layers(model)
    takes_long = not model.quantization and sum(layer.weight.nbytes for layer in layers) > WORTH_TUNING
    with notice(f"Packing the weights of {model.name} for the {name} kernel.") if takes_long else nullcontext():
        return replacements(name, model.hf, layers)


def _fastest(model: Model) -> Kernels:
    """Measured once for a model's sizes on this machine, and then read from a file."""
    layers = _layers(model)
    size = sum(layer.weight.nbytes for layer in layers)
    if size < WORTH_TUNING:
        return PLAIN
    left_out = {"torch"} if size <= LARGEST_COPY else {*STACKING}  # "stacked" is torch's product in fewer calls
    left_out |= set() if fits_16_bits(layers[0].weight) else {"fbgemm"}
    names = [name for name in available() if name not in left_out]
    shapes = [layer.weight.shape for layer in layers]
    facts = (environment.describe(model.device), names, TOKEN_COUNTS, shapes, SOURCE.read_bytes())
    path = cache_folder() / f"kernels-{xxhash.xxh3_64_hexdigest(repr((facts, type(model.hf).__name__)).encode())}.json"
    with suppress(OSError, ValueError, TypeError):
        known = tuple(json.loads(path.read_bytes()))
        if len(known) == len(TOKEN_COUNTS) and set(known) <= set(names):
            return known
    with notice(f"Timing the CPU kernels on {model.name}, once for this machine."):
        winners = _measure(model.hf, layers[: max(1, round(len(layers) * SAMPLE_BYTES / size))], names)
    with suppress(LabkitError):  # then it is measured again next time
        write_atomically(path, json.dumps(winners).encode())
    return winners


def _measure(hf: nn.Module, sample: list[nn.Linear], names: list[str]) -> Kernels:
    forwards = {name: replacements(name, hf, sample).forwards for name in names}
    # For a Llama, the native kernel also saves the time between the products, which this does not see.
    favoured = {"native"} if type(hf).__name__ in LLAMAS else set()
    winners: list[str] = []
    for tokens in TOKEN_COUNTS:
        inputs = {layer.in_features: layer.weight.new_ones(tokens, layer.in_features) for layer in sample}
        timed = sample[: len(sample) // 2 + 1] if tokens > 16 else sample  # arithmetic rules there, not reading
        handicaps = {name: 1 if name in winners else NEWCOMER for name in names}
        handicaps |= dict.fromkeys(favoured, 0.75)
        contenders = {name: partial(_multiply, timed, forwards[name], inputs) for name in names}
        seconds = race(contenders, 3 if tokens > 4 else 5, torch.device("cpu"))
        winners.append(min((min(seconds[name]) * handicaps[name], name) for name in names)[1])
    return tuple(winners)


def _multiply(layers: list[nn.Linear], forwards: dict[nn.Module, Forward], inputs: dict[int, torch.Tensor]) -> None:
    for layer in layers:
        forwards[layer](inputs[layer.in_features])


def _layers(model: Model) -> list[Any]:
    def find() -> list[Any]:
        is_ours = _is_in_words if model.quantization else _is_replaceable
        # One with a forward of its own has been wrapped, as by accelerate.
        return [module for module in model.hf.modules() if "forward" not in vars(module) and is_ours(module)]

    return model.derived.get("linear layers", find)


def _is_replaceable(module: nn.Module) -> bool:
    """Not if another library has quantized it."""
    return type(module) is nn.Linear and type(module.weight) is nn.Parameter and _is_float32_on_a_cpu(module.weight)


def _is_in_words(module: nn.Module) -> bool:
    """native.c takes its inputs two at a time."""
    in_words = type(module) is QuantizedLinear and isinstance(module.stored, Words) and module.in_features % 2 == 0
    return in_words and _is_float32_on_a_cpu(weight_like(module))


def _is_float32_on_a_cpu(weight: torch.Tensor) -> bool:
    return weight.device.type == "cpu" and weight.dtype == torch.float32
