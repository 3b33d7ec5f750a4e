"""A model as the cost model sees it: a handful of sizes, counted from its config."""

import math
import os
from collections import Counter
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from types import MappingProxyType
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedConfig, PreTrainedModel

from labkit.errors import LabkitError, unknown
from labkit.foundation.models import hub, traits
from labkit.foundation.models.model import Model

SIZES = "hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads vocab_size"
# The model type, those sizes, the context, and whatever else differs from the type's defaults.
BUILT_IN: MappingProxyType[str, tuple[str, tuple[int, ...], int, dict[str, Any]]] = MappingProxyType(
    {
        "llama-2-7b": ("llama", (4096, 11008, 32, 32, 32, 32000), 4096, {}),
        "llama-3-8b": ("llama", (4096, 14336, 32, 32, 8, 128256), 8192, {}),
        "llama-3-70b": ("llama", (8192, 28672, 80, 64, 8, 128256), 8192, {}),
        "llama-3.2-1b": ("llama", (2048, 8192, 16, 32, 8, 128256), 131072, {"tie_word_embeddings": True}),
        "mistral-7b": ("mistral", (4096, 14336, 32, 32, 8, 32000), 32768, {"sliding_window": 4096}),
        "mixtral-8x7b": ("mixtral", (4096, 14336, 32, 32, 8, 32000), 32768, {}),
        "qwen2-7b": ("qwen2", (3584, 18944, 28, 28, 4, 152064), 131072, {}),
        "gpt-j-6b": ("gptj", (), 2048, {}),
        "deepseek-v3": ("deepseek_v3", (), 163840, {}),
        "smollm2-135m": ("llama", (576, 1536, 30, 9, 3, 49152), 8192, {"tie_word_embeddings": True}),
        "smollm2-360m": ("llama", (960, 2560, 32, 15, 5, 49152), 8192, {"tie_word_embeddings": True}),
        "smollm2-1.7b": ("llama", (2048, 8192, 24, 32, 32, 49152), 8192, {"tie_word_embeddings": True}),
    }
)
COVERED_LAYERS = {"full_attention", "sliding_attention"}


@dataclass(frozen=True)
class Shape:
    name: str
    layers: int
    weights: int  # all that must fit into memory
    body: int  # those that every token meets
    head: int  # those that only a token with logits meets
    experts: int  # those of all the routed experts
    expert_share: float  # the part of them that one token meets
    cached_numbers: int  # of one token in one layer
    key_heads: int
    attention_width: int  # the numbers that a query and its result hold, over all heads
    layer_windows: tuple[int | None, ...]
    context: int | None

    @property
    def windows(self) -> list[tuple[float, int]]:
        """Each window, and how many layers have it."""
        return [(window or math.inf, layers) for window, layers in Counter(self.layer_windows).items()]


def find_shape(given: Any) -> Shape:
    if isinstance(given, Shape):
        return given
    if isinstance(given, Model | PreTrainedModel):
        model = given if isinstance(given, Model) else Model(given)
        return _count(model.name, model.hf.config, None if model.quantization else model.hf)
    if isinstance(given, PreTrainedConfig):
        return _count(Path(given.name_or_path or "").name or given.model_type, given)
    if not isinstance(given, str | Path):
        raise LabkitError(f"Expected a model's name, folder, config or labkit.Model, not a {type(given).__name__}.")
    if str(given).lower() in BUILT_IN:
        return _built_in(str(given).lower())
    source = os.path.expanduser(given)
    try:
        return _count(Path(source).name, hub.read_config(source))
    except LabkitError as error:
        if "/" in source or Path(source).is_dir() or "Cannot simulate" in str(error):
            raise
        raise unknown("model", given, BUILT_IN) from error


def built_in_config(name: str) -> PreTrainedConfig:
    kind, sizes, context, rest = BUILT_IN[name]
    settings = dict(zip(SIZES.split(), sizes, strict=False)) | {"max_position_embeddings": context} | rest
    return AutoConfig.for_model(kind, **settings)


@lru_cache(len(BUILT_IN))
def _built_in(name: str) -> Shape:
    return _count(name, built_in_config(name))


def _count(name: str, whole: Any, hf: Any = None) -> Shape:
    config = traits.text_config(whole)
    odd_layers = set(getattr(config, "layer_types", None) or ()) - COVERED_LAYERS
    if whole.is_encoder_decoder or not traits.keeps_keys(config) or odd_layers or hasattr(config, "index_topk"):
        kind = f"has layers of the kind {min(odd_layers)}" if odd_layers else "is not a plain decoder with a KV cache"
        raise LabkitError(f"Cannot simulate {name}: it {kind}, which the cost model does not cover.")
    if hf is None or config is not whole:
        try:
            with torch.device("meta"):  # shapes without numbers
                hf = AutoModelForCausalLM.from_config(config, trust_remote_code=False)
        except ValueError:
            raise LabkitError(f"Cannot simulate {name}: transformers has no causal model of its type.") from None
    if getattr(hf, "_is_stateful", False) or getattr(config, "num_kv_shared_layers", 0):
        raise LabkitError(f"Cannot simulate {name}: the cost model does not cover a state, or keys that layers share.")
    head = hf.get_output_embeddings().weight
    tables = {id(module.weight) for module in hf.modules() if isinstance(module, torch.nn.Embedding)} | {id(head)}
    sizes = {path: weight.numel() for path, weight in hf.named_parameters() if id(weight) not in tables}
    experts = sum(size for path, size in sizes.items() if ".experts." in path)
    heads = config.num_attention_heads
    cached = traits.cached_numbers(config)
    if rank := getattr(config, "kv_lora_rank", None):  # each head works on the latent vector itself
        key_heads, width = 1, heads * (cached + rank)
    else:
        head_dim = getattr(config, "head_dim", None) or config.hidden_size // heads
        key_heads, width = max(cached // (2 * head_dim), 1), 2 * heads * head_dim
    return Shape(
        name=name,
        layers=traits.layer_count(config),
        weights=sum(weight.numel() for weight in hf.parameters()),
        body=sum(sizes.values()) - experts,
        head=head.numel(),
        experts=experts,
        expert_share=_expert_share(name, config) if experts else 0.0,
        cached_numbers=cached,
        key_heads=key_heads,
        attention_width=width,
        layer_windows=tuple(traits.layer_windows(config)),
        context=traits.context_limit(config)[0],
    )


def _expert_share(name: str, config: Any) -> float:
    names = ("n_routed_experts", "num_local_experts", "num_experts")
    total = next((count for key in names if (count := getattr(config, key, None))), None)
    if not total or not getattr(config, "num_experts_per_tok", None):
        raise LabkitError(f"Cannot simulate {name}: its config does not say how many experts a token visits.")
    return config.num_experts_per_tok / total
