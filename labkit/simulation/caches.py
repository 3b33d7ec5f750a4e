"""What a model keeps in its cache, layer by layer.

No formula fits every architecture. So the model runs one pass on torch's meta device, where tensors have shapes and no
numbers, and the tensors in transformers' own cache are counted. A tensor of an unknown kind is refused.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import DynamicCache

from labkit.errors import LabkitError, describe
from labkit.foundation.models import traits

TOKENS = 2  # of that pass
KEYS = ("keys", "values")
INDEXER = ("compressed_states.indexer", "indexer_keys")
STATES = ("conv_states", "recurrent_states")


@dataclass(frozen=True)
class LayerKeys:
    """What one layer's attention reads of each token."""

    numbers: int
    key_heads: int  # 1 for a latent vector
    width: int  # the numbers that a query and its result hold, over all heads
    window: int | None = None  # older tokens can be freed
    top_k: int | None = None  # sparse attention keeps every token, and reads only so many
    is_kept: bool = True  # or else they are an earlier layer's


@dataclass(frozen=True)
class CacheShape:
    keys: tuple[LayerKeys, ...]
    state_numbers: int  # of a row's recurrent state
    state_bytes: int  # in a 16-bit model, which keeps a part of it in 32 bits

    @property
    def kept(self) -> list[LayerKeys]:
        return [layer for layer in self.keys if layer.is_kept]

    @property
    def numbers_per_token(self) -> int:
        return sum(layer.numbers for layer in self.kept)

    def numbers(self, tokens: int) -> int:
        """Of a row whose sliding layers have been freed."""
        return sum(layer.numbers * min(tokens, layer.window or tokens) for layer in self.kept)

    def state(self, bits: int) -> int:
        """Its bytes in a model of so many bits. A quantized cache leaves it as it is."""
        return 4 * self.state_numbers if bits == 32 else self.state_bytes


class AllZero(TorchDispatchMode):
    """A meta tensor has no value, so where the model asks for one, it gets 0."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        asks = func is torch.ops.aten._local_scalar_dense.default and args[0].is_meta
        return func(torch.zeros((), dtype=args[0].dtype, device="cpu")) if asks else func(*args, **kwargs or {})


def count_cache(name: str, hf: Any) -> CacheShape:
    """`hf` is on the meta device, in 16 bits."""
    layers, config = _cache_layers(name, hf), hf.config
    windows, kinds = traits.layer_windows(config), getattr(config, "layer_types", None) or [""] * len(layers)
    if len(layers) > len(windows):
        raise _refusal(name, "it runs its layers more than once")
    keys: list[LayerKeys] = []
    states: list[torch.Tensor] = []
    latest: dict[str, LayerKeys] = {}  # by the kind of layer
    for number, (window, kind) in enumerate(zip(windows, kinds, strict=False)):
        tensors = dict(_tensors(vars(layers[number]))) if number < len(layers) else {}
        if unknown := [key for key in tensors if not key.startswith((*KEYS, *INDEXER, *STATES))]:
            raise _refusal(name, f"layer {number} ({kind}) keeps {unknown[0]}")
        own = config.per_layer_config[number] if getattr(config, "per_layer_config", None) else config
        if "keys" in tensors:
            if tensors["keys"].shape[-2] > TOKENS:
                raise _refusal(name, "it adds tokens of its own to a prompt")
            window = window or (getattr(layers[number], "sliding_window", None) if kind else None)
            latest[kind] = _attention(tensors["keys"], tensors["values"], own, window)
            keys.append(latest[kind])
        elif kind in latest:
            keys.append(replace(latest[kind], is_kept=False))
        for indexer in (tensors[key] for key in INDEXER if key in tensors):  # [1, tokens, numbers]
            keys.append(LayerKeys(indexer.numel() // TOKENS, 1, own.index_n_heads * indexer.shape[-1]))
        states += [tensor for key, tensor in tensors.items() if key.startswith(STATES)]
    return CacheShape(tuple(keys), sum(state.numel() for state in states), sum(state.nbytes for state in states))


def _cache_layers(name: str, hf: Any) -> list[Any]:
    try:
        with torch.device("meta"), torch.no_grad(), AllZero():
            output = hf(torch.zeros(1, TOKENS, dtype=torch.long), use_cache=True)
    except Exception as failure:
        raise _refusal(name, f"it cannot run without its weights, and fails with {describe(failure)}") from None
    caches = (getattr(value, "self_attention_cache", value) for value in output.values())
    cache = next((cache for cache in caches if isinstance(cache, DynamicCache)), None)
    if cache is None or any(_tensors(vars(cache))):
        raise _refusal(name, "it has no KV cache, or one of its own kind")
    return cache.layers


def _attention(keys: torch.Tensor, values: torch.Tensor, config: Any, window: int | None) -> LayerKeys:
    """keys and values [1, key heads, tokens, head_dim]"""
    heads = getattr(config, "decoder_attention_heads", None) or config.num_attention_heads
    top_k = getattr(config, "index_topk", None) if window is None else None
    if rank := getattr(config, "kv_lora_rank", None):  # a server keeps the latent, even if transformers expands it
        numbers = rank + config.qk_rope_head_dim
        return LayerKeys(numbers, 1, heads * (numbers + rank), window, top_k)
    per_head = keys.shape[-1] + values.shape[-1]
    return LayerKeys(keys.shape[1] * per_head, keys.shape[1], heads * per_head, window, top_k)


def _tensors(value: Any, path: str = "") -> Iterator[tuple[str, torch.Tensor]]:
    if isinstance(value, torch.Tensor) and value.ndim:
        yield path.removeprefix("."), value
    elif isinstance(value, dict | list | tuple):
        for key, part in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _tensors(part, f"{path}.{key}")


def _refusal(name: str, why: str) -> LabkitError:
    return LabkitError(f"Cannot size the cache of {name}: {why}. labkit does not cover that.")
