"""Noticing that a model has been edited, so that nothing derived from it is used again.

People who explore a model change its weights in place, switch adapters off and patch its code. torch's version
counters miss an edit through `.data`, so every weight is read. That takes about as long as one decode pass.
"""

import ctypes
import inspect
import site
import sys
import sysconfig
import threading
from collections.abc import Callable, Hashable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from types import FunctionType, MethodType
from typing import Any, TypeVar

import torch
import transformers
import xxhash
from torch import nn
from transformers import PreTrainedConfig
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

T = TypeVar("T")

# Held while a model is patched or read. One for the process, since two models can share their modules.
MODEL_LOCK = threading.RLock()

NOT_SETTINGS = frozenset(vars(nn.Module())) | {
    *("name_or_path", "_name_or_path", "_commit_hash", "transformers_version", "architectures", "generation_config"),
    *("_is_hf_initialized", "_output_capturing_hooks_installed", "_attn_implementation_internal", "warnings_issued"),
}
WORTH_THREADS = 20e6  # bytes
RECORDERS = "transformers.utils.output_capturing"
LISTENERS = (RECORDERS, "labkit.")  # their hooks change nothing
# What these layers compute follows from their weights and plain attributes. Other code may read anything.
KNOWN_LAYERS = ("torch.", "transformers.", "peft.", "labkit.")
ADAPTER_SWITCHES = ("_active_adapter", "_disable_adapters", "merged_adapters", "scaling")  # PEFT's


@dataclass(frozen=True)
class Fingerprint:
    weights: int
    settings: int  # the config, torch's precision, each module's class and plain attributes, its functions' places
    objects: tuple[object, ...]  # which modules, tensors and functions those are, in this process
    blind_spot: str = field(default="", compare=False)  # what the model has that could change unseen

    def gives_the_keys_of(self, other: "Fingerprint") -> bool:
        is_sure = not (self.blind_spot or other.blind_spot)
        return is_sure and (self.weights, self.settings) == (other.weights, other.settings)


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
    tensors, functions = _tensors(modules), _functions(hf, modules)
    objects = (
        *map(id, (*modules, *tensors, *functions)),
        *(id(vars(module).get("forward")) for module in modules),
        *(tensor.device for tensor in tensors),
    )
    blind_spots = {
        "hooks": _hooks(modules),
        "code of your own": _has_own_code(modules, functions),
        "offloaded or quantized weights": not all(map(_is_readable, tensors)),
    }
    blind_spot = next((name for name, found in blind_spots.items() if found), "")
    return Fingerprint(weights_digest(hf), settings_digest(hf), objects, blind_spot)


def settings_digest(hf: Any) -> int:
    modules = list(hf.modules())
    functions = [*_functions(hf, modules), *_functions_in(vars(nn.functional))]
    settings = [_plain(vars(hf.config)), hf.config._attn_implementation, rounds_products(hf.device)]
    settings += [(code.co_name, code.co_firstlineno) for f in functions if (code := getattr(f, "__code__", None))]
    settings += [(tensor.shape, tensor.dtype) for tensor in _tensors(modules)]
    settings += [(type(module).__qualname__, _attributes(module)) for module in modules]
    return xxhash.xxh3_64_intdigest(repr(settings).encode())


def edition(hf: Any, modules: list[nn.Module]) -> int:
    """Changes with a weight, a layer, an adapter or a hook. It is quick, and misses `.data` and plain attributes."""
    with MODEL_LOCK:
        versions = [(id(tensor), tensor.is_inference() or tensor._version) for tensor in _tensors(modules)]
        layers = [id(layer) for each in modules for layer in (*each._modules.values(), vars(each).get("forward"))]
    adapted = (vars(each) for each in modules if "_active_adapter" in vars(each))
    switches = repr([attributes.get(name) for attributes in adapted for name in ADAPTER_SWITCHES])
    return hash((*versions, *layers, *_hooks(modules), switches, rounds_products(hf.device)))


def rounds_products(device: torch.device) -> bool:
    """Whether torch is set to multiply float32 matrices in fewer bits."""
    backend = torch.backends.cuda if device.type == "cuda" else torch.backends.mkldnn
    precision = getattr(getattr(backend, "matmul", None), "fp32_precision", None)  # from torch 2.9 on
    if precision is None:
        return torch.get_float32_matmul_precision() != "highest"
    return precision == "bf16" or (precision == "tf32" and device.type == "cuda")


def _tensors(modules: list[nn.Module]) -> list[torch.Tensor]:
    owned = (tensor for module in modules for tensor in (*module._parameters.values(), *module._buffers.values()))
    return list({id(tensor): tensor for tensor in owned if tensor is not None}.values())


def _functions(hf: Any, modules: list[nn.Module]) -> list[Any]:
    """Those of each module, of its class and of that class's file; and the attention."""
    classes: dict[Any, None] = dict.fromkeys(map(type, modules))
    files = [sys.modules[name] for name in dict.fromkeys(c.__module__ for c in classes) if name in sys.modules]
    found = (function for holder in (*modules, *classes, *files) for function in _functions_in(vars(holder)))
    attention = ALL_ATTENTION_FUNCTIONS.get(hf.config._attn_implementation)
    return [*(each.forward for each in classes), *found, *filter(None, [attention])]


def _functions_in(names: Mapping[str, Any]) -> list[Any]:
    return [value for value in names.values() if type(value) in (FunctionType, MethodType, partial)]


def _has_own_code(modules: list[nn.Module], functions: list[Any]) -> bool:
    if any("forward" in vars(each) or not type(each).forward.__module__.startswith(KNOWN_LAYERS) for each in modules):
        return True
    packages = (str(Path(each.__path__[0]).parent) for each in (torch, transformers))
    installed = (*packages, str(Path(__file__).parents[2]), sysconfig.get_path("stdlib"), *site.getsitepackages())
    layers = (layer for each in functions for layer in (getattr(each, "func", each), inspect.unwrap(each)))
    return not all(each.__code__.co_filename.startswith(installed) for each in layers if hasattr(each, "__code__"))


def _hooks(modules: list[nn.Module]) -> list[int]:
    """The numbers of those that may change something."""
    tables = [nn.modules.module._global_forward_hooks, nn.modules.module._global_forward_pre_hooks]
    tables += [table for each in modules for table in (each._forward_hooks, each._forward_pre_hooks) if table]
    hooks = (pair for table in tables for pair in table.items())
    return [number for number, hook in hooks if not str(getattr(hook, "__module__", "")).startswith(LISTENERS)]


def _is_readable(tensor: torch.Tensor) -> bool:
    return type(tensor) in (torch.Tensor, nn.Parameter) and not tensor.is_meta


def has_hooks(module: nn.Module) -> bool:
    """Whether it runs code of its owner's."""
    everywhere = nn.modules.module._global_forward_hooks or nn.modules.module._global_forward_pre_hooks
    stock = type(module).forward.__module__.startswith(
        ("transformers.", "torch.nn.", "labkit.foundation.quantization.")
    )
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


def weights_digest(hf: Any) -> int:
    readable = [tensor for tensor in _tensors(list(hf.modules())) if _is_readable(tensor) and tensor.numel()]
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
