"""What this machine can do at best, and how much memory a piece of work takes."""

import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from labkit.bench.operations import storages
from labkit.errors import LabkitError
from labkit.foundation.kernels import routines
from labkit.foundation.kernels.choice import choose_kernels
from labkit.foundation.models.model import Model
from labkit.foundation.results.run import Run
from labkit.foundation.timing import timed


@dataclass(frozen=True)
class Roofline:
    """A pass reads every weight once, and does two operations per weight and token. The slower of the two rules."""

    flops: float  # operations per second
    bandwidth: float  # bytes per second
    body: int  # weights that every token meets
    head: int  # weights that only the tokens with logits meet
    bytes_per_weight: int

    def pass_seconds(self, tokens: float, logits: float) -> float:
        compute = 2 * (tokens * self.body + logits * self.head) / self.flops
        traffic = (self.body + self.head) * self.bytes_per_weight / self.bandwidth
        return max(compute, traffic)

    def share_reached(self, run: Run) -> float:
        """The least time that the run's linear layers could take, over the time it took."""
        passes = run.trace.of("target")
        return sum(self.pass_seconds(p.tokens_computed, sum(f.logits for f in p.feeds)) for p in passes) / run.seconds


@torch.inference_mode()
def measure_roofline(model: Model) -> Roofline:
    if model.quantization:
        raise LabkitError("The roofline is measured for full-size weights. Give the model that was quantized.")
    head, table = model.hf.get_output_embeddings().weight, model.hf.get_input_embeddings().weight
    body = sum(weight.numel() for weight in model.hf.parameters() if weight is not head and weight is not table)
    model.derived.check(model.hf)
    stored = 2 if choose_kernels(model, "auto")[0] in routines.HALVING else model.dtype.itemsize
    return Roofline(*measure_speeds(model.device, model.dtype), body, head.numel(), stored)


@torch.inference_mode()
def measure_speeds(device: torch.device, dtype: torch.dtype) -> tuple[float, float]:
    """Operations and bytes a second: the best of several tries, with every kernel that labkit could use."""
    size = 1536 if device.type == "cpu" else 8192
    # Together the layers are larger than the processor's caches, so one token's product streams from memory.
    count = 24 if device.type == "cpu" else 4
    with torch.device("meta"):
        layers = [torch.nn.Linear(size, size, bias=False) for _ in range(count)]
    for layer in layers:  # 0.1 needs every bit, so no kernel stores it in fewer
        layer.weight = torch.nn.Parameter(torch.full((size, size), 0.1, device=device, dtype=dtype))
    many, one = (torch.ones(tokens, size, device=device, dtype=dtype) for tokens in (size // 2, 1))
    on_cpu = device.type == "cpu" and dtype == torch.float32
    reading = min(_best([layer.weight.sum for layer in layers], device) for _ in range(2))
    computing = float("inf")
    for name in {*routines.available()} - {"fbgemm", "stacked"} if on_cpu else ["torch"]:  # on these weights, as torch
        forwards = [routines.KERNELS[name](layer) for layer in layers]
        reading = min(reading, _best([lambda f=f: f(one) for f in forwards], device))
        computing = min(computing, _best([lambda f=forwards[0]: f(many)], device))
    return size**3 / computing, count * size**2 * dtype.itemsize / reading


def _best(calls: list[Any], device: torch.device) -> float:
    return min(timed(lambda: [call() for call in calls], device)[0] for _ in range(5))


def peak_tensor_bytes(work: Callable[[], object]) -> int:
    """The most bytes of new tensors alive at one time. Watching slows the work, so time it separately.

    The process's size would not do: an allocator keeps what it once took, which hides every later, smaller peak.
    """
    with _TensorWatch() as watch:
        work()
    return watch.peak


class _TensorWatch(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.alive = self.peak = 0

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = operation(*args, **(kwargs or {}))
        old = storages((args, kwargs))
        for address, storage in storages(result).items():
            if address not in old:  # else a view, or written in place
                self._change(storage.nbytes())
                weakref.finalize(storage, self._change, -storage.nbytes())
        return result

    def _change(self, size: int) -> None:
        self.alive += size
        self.peak = max(self.peak, self.alive)
