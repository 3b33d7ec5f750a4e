"""Noticing that a model has been edited, so that nothing derived from it is used again.

People who explore a model change its weights in place, switch adapters off and patch its code. torch's version
counters miss an edit through `.data`, so every weight is read. That takes about as long as one decode pass.
"""

import ctypes
import sys
import threading
from collections.abc import Callable, Hashable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
import xxhash
from torch import nn
from transformers import PreTrainedConfig

T = TypeVar("T")

# Held while a model is patched or read. One for the process, since two models can share their modules.
MODEL_LOCK = threading.RLock()

NOT_SETTINGS = frozenset(vars(nn.Module())) | {
    *("name_or_path", "_name_or_path", "_commit_hash", "transformers_version", "architectures", "generation_config"),
    *("_is_hf_initialized", "_output_capturing_hooks_installed", "_attn_implementation_internal", "warnings_issued"),
}
WORTH_THREADS = 20e6  # bytes
RECORDERS = "transformers.utils.output_capturing"


@dataclass(frozen=True)
class Fingerprint:
    weights: int
    settings: int  # the config, each module's class and its plain attributes
    objects: tuple[object, ...]  # which modules, tensors and functions those are, in this process
    hooked: bool = field(default=False, compare=False)  # what a hook does, no fingerprint can see


class Derived:
    """Whatever has been worked out from a model: probes, packed weights and the like."""

    def __init__(self) -> None:
        self.fingerprint = Fingerprint(0, 0, ())
        self.values: dict[Hashable, Any] = {}

    def __reduce__(self) -> tuple[type, tuple[()]]:
        """A copy of a model starts afresh: packed weights are tied to this one's addresses."""
        return Derived, ()

    def check(self, hf: Any) -> None:
        """Forget it all if the model has changed. Every run begins with this."""
        with MODEL_LOCK:
            fingerprint = take_fingerprint(hf)
            if fingerprint != self.fingerprint:
                self.values = {}
            self.fingerprint = fingerprint

    def get(self, key: Hashable, make: Callable[[], T]) -> T:
        with MODEL_LOCK:
            if key not in self.values:
                self.values[key] = make()
            return self.values[key]


def take_fingerprint(hf: Any) -> Fingerprint:
    modules = list(hf.modules())
    owned = (tensor for module in modules for tensor in (*module._parameters.values(), *module._buffers.values()))
    tensors = list({id(tensor): tensor for tensor in owned if tensor is not None}.values())
    settings = [_plain(vars(hf.config)), [(tensor.shape, tensor.dtype) for tensor in tensors]]
    settings += [(type(module).__qualname__, _attributes(module)) for module in modules]
    classes: dict[Any, None] = dict.fromkeys(map(type, modules))
    code = [vars(sys.modules[name]) for name in dict.fromkeys(c.__module__ for c in classes) if name in sys.modules]
    objects = (
        *map(id, (*modules, *tensors)),
        *(id(vars(module).get("forward")) for module in modules),
        *(id(each.forward) for each in classes),
        *(id(value) for names in code for value in names.values() if callable(value)),
        *(tensor.device for tensor in tensors),
        hf.config._attn_implementation,
    )
    return Fingerprint(
        _digest(tensors), xxhash.xxh3_64_intdigest(repr(settings).encode()), objects, any(map(has_hooks, modules))
    )


def has_hooks(module: nn.Module) -> bool:
    """Whether it runs code of its owner's."""
    everywhere = nn.modules.module._global_forward_hooks or nn.modules.module._global_forward_pre_hooks
    stock = type(module).forward.__module__.startswith(("transformers.", "torch.nn."))
    # transformers leaves hooks of its own behind, which only record, once it has been asked for hidden states.
    hooks = [hook for hook in module._forward_hooks.values() if getattr(hook, "__module__", "") != RECORDERS]
    return bool(everywhere or hooks or module._forward_pre_hooks or "forward" in vars(module)) or not stock


def _attributes(module: nn.Module) -> list[object]:
    values = vars(module)
    return [(name, _plain(values[name])) for name in sorted(values.keys() - NOT_SETTINGS - {"config"})]


def _plain(value: Any) -> object:
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, PreTrainedConfig):
        value = vars(value)
    if isinstance(value, dict):
        return sorted((str(key), repr(_plain(item))) for key, item in value.items() if key not in NOT_SETTINGS)
    return getattr(value, "__qualname__", type(value).__qualname__)


def _digest(tensors: list[torch.Tensor]) -> int:
    # An offloaded or quantized weight has no bytes of its own to read. Its identity has to do.
    readable = [t for t in tensors if type(t) in (torch.Tensor, nn.Parameter) and not t.is_meta and t.numel()]
    in_memory = [tensor.contiguous() for tensor in readable if tensor.is_cpu]
    if elsewhere := [tensor for tensor in readable if not tensor.is_cpu]:
        in_memory.append(torch.cat([sums.to(elsewhere[0].device) for t in elsewhere for sums in checksums(t)]).cpu())
    buffers = [(ctypes.c_char * tensor.nbytes).from_address(tensor.data_ptr()) for tensor in in_memory]
    if sum(map(len, buffers)) < WORTH_THREADS:
        return hash(tuple(map(xxhash.xxh3_64_intdigest, buffers)))
    with ThreadPoolExecutor(torch.get_num_threads()) as threads:
        return hash(tuple(threads.map(xxhash.xxh3_64_intdigest, buffers)))


def checksums(tensor: torch.Tensor) -> list[torch.Tensor]:
    """A few bytes that change with the tensor, computed where it lies: the sums of its bits along both axes."""
    raw = tensor.detach().contiguous().view(-1).view(torch.uint8)
    row = tensor.shape[-1] * tensor.itemsize if tensor.ndim > 1 else 0
    if not row or row % 8 or raw.storage_offset() % 8:
        return [raw]
    words = raw.view(torch.int64).view(-1, row // 8)
    return [words.sum(axis).view(torch.uint8) for axis in (0, 1)]
