"""Counting what a piece of work asks of torch. On a GPU, nearly every operation is the launch of a kernel."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

WAITS = ("tolist", "item", "cpu", "numpy", "nonzero", "__bool__", "__int__", "__float__", "__index__")


@dataclass
class Counts:
    by_name: Counter[str] = field(default_factory=Counter)  # without views, which start no kernel
    views: int = 0
    attention_shapes: list[object] = field(default_factory=list)  # one entry for each call
    waits: int = 0  # times that the host needed a value, and so had to wait for the device

    @property
    def operations(self) -> int:
        return self.by_name.total()

    def __repr__(self) -> str:
        attention = f"{len(self.attention_shapes):,} attention calls in {len(set(self.attention_shapes))} shapes"
        return f"{self.operations:,} operations, {attention}, {self.waits:,} waits"


def count_operations(work: Callable[[], object]) -> Counts:
    """Call `work` once beforehand, or its probes and other first-time work are counted too."""
    counts = Counts()

    class Operations(TorchDispatchMode):
        def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            result = operation(*args, **(kwargs or {}))
            name, returned = operation.overloadpacket.__name__, storages(result).keys()
            if returned - storages((args, kwargs)).keys() or operation._schema.is_mutable or not returned:
                counts.by_name[name] += 1
            else:
                counts.views += 1
            if "attention" in name:
                counts.attention_shapes.append((args[0].shape, args[1].shape))
            return result

    class Waits(TorchFunctionMode):
        def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            counts.waits += getattr(function, "__name__", "") in WAITS
            return function(*args, **(kwargs or {}))

    with torch.inference_mode(), Operations(), Waits():
        work()
    return counts


def storages(values: Any) -> dict[int, torch.UntypedStorage]:
    tensors = (leaf for leaf in tree_leaves(values) if isinstance(leaf, torch.Tensor) and leaf.layout == torch.strided)
    return {tensor.untyped_storage().data_ptr(): tensor.untyped_storage() for tensor in tensors}
