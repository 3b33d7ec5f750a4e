"""A model as the cost model sees it: a handful of sizes, counted from its config."""

import json
import os
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path
from types import MappingProxyType
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedConfig, PreTrainedModel

from labkit.errors import LabkitError, describe, unknown
from labkit.foundation.models import hub, traits
from labkit.foundation.models.loading import quietly
from labkit.foundation.models.model import Model
from labkit.simulation.caches import CacheShape, count_cache
from labkit.simulation.formats import Bits, stored_bits

SIZES = "hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads vocab_size"
# The model type, those sizes, the context, and whatever else differs from the type's defaults.
BUILT_IN: MappingProxyType[str, tuple[str, tuple[int, ...], int, dict[str, Any]]] = MappingProxyType(
    {
        "llama-2-7b": ("llama", (4096, 11008, 32, 32, 32, 32000), 4096, {}),
        "llama-2-70b": ("llama", (8192, 28672, 80, 64, 8, 32000), 4096, {}),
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
EXPERTS = ("n_routed_experts", "num_local_experts", "num_experts", "moe_num_experts")
CHOSEN_EXPERTS = ("num_experts_per_tok", "num_experts_per_token", "top_k_experts", "moe_topk", "moe_k")


@dataclass(frozen=True)
class Shape:
    name: str
    layers: int
    hidden_size: int
    heads: int
    weights: int  # all that must fit into memory
    body: int  # those that every token meets
    head: int  # those that only a token with logits meets
    experts: int  # those of all the routed experts
    expert_share: float  # the part of them that one token meets
    cache: CacheShape
    context: int | None
    quantization: str = ""  # the name of the format that its weights are stored in, if not in 16 bits
    stored: Bits | None = None  # None also if that format is not understood

    def weight_bytes(self, bits: Bits) -> float:
        tables = self.weights - self.body - self.experts
        return (self.body * bits.body + self.experts * bits.experts + tables * bits.tables) / 8


def find_shape(given: Any) -> Shape:
    if isinstance(given, Shape):
        return given
    if isinstance(given, Model | PreTrainedModel):
        model = given if isinstance(given, Model) else Model(given)
        shape = _of_config(model.name, model.hf.config)
        if not model.quantization:
            return shape
        bits = 8 * model.weight_bytes / shape.weights
        return replace(shape, quantization=str(model.quantization), stored=Bits(bits, bits, bits))
    if isinstance(given, PreTrainedConfig):
        return _of_config(Path(given.name_or_path or "").name or given.model_type, given)
    if not isinstance(given, str | Path):
        raise LabkitError(f"Expected a model's name, folder, config or labkit.Model, not a {type(given).__name__}.")
    if (name := str(given).lower()) in BUILT_IN:
        kind, sizes, context, rest = BUILT_IN[name]
        settings = dict(zip(SIZES.split(), sizes, strict=False)) | {"max_position_embeddings": context} | rest
        return _of_config(name, AutoConfig.for_model(kind, **settings))
    source = os.path.expanduser(given)
    try:
        config = hub.read_config(source)
    except LabkitError as error:
        if "/" in source or Path(source).exists():
            raise
        raise unknown("model", given, BUILT_IN) from error
    return _of_config(Path(source.removesuffix("config.json") or ".").absolute().name, config)


def _of_config(name: str, whole: Any) -> Shape:
    config = traits.text_config(whole)
    if whole.is_encoder_decoder:
        raise LabkitError(f"Cannot size {name}: it is an encoder-decoder, and only decoders are covered.")
    if not traits.has_state(config) and not traits.keeps_keys(config):
        raise LabkitError(f"{name} has no KV cache: it is an encoder, or has no attention heads. Name a decoder.")
    quantization = getattr(whole, "quantization_config", None) or getattr(config, "quantization_config", None) or {}
    quantization = quantization if isinstance(quantization, dict) else quantization.to_dict()
    kind: Any = type(config)
    return _count(name, kind, *(json.dumps(each, default=str) for each in (config.to_dict(), quantization)))


@lru_cache(64)  # which is why the settings come as text
def _count(name: str, kind: type[PreTrainedConfig], settings: str, quantization: str) -> Shape:
    with quietly():
        try:
            config = kind.from_dict(json.loads(settings))
            with torch.device("meta"):  # shapes without numbers
                choices = {"attn_implementation": "eager", "experts_implementation": "batched_mm"}
                hf = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16, trust_remote_code=False, **choices)
        except Exception as failure:
            raise LabkitError(f"Cannot size {name}: transformers cannot build it: {describe(failure)}.") from None
        cache = count_cache(name, hf.eval())
    head = hf.get_output_embeddings().weight
    tables = {id(module.weight) for module in hf.modules() if isinstance(module, torch.nn.Embedding)} | {id(head)}
    weights = {path: weight for path, weight in hf.named_parameters() if id(weight) not in tables}
    count, chosen = _first(config, EXPERTS), _first(config, CHOSEN_EXPERTS)
    routed = {path for path, each in weights.items() if ".experts." in path or (each.ndim, len(each)) == (3, count)}
    if routed and not (count and chosen):
        raise LabkitError(f"Cannot size {name}: its config does not say how many experts a token visits.")
    body = {path: weight.numel() for path, weight in weights.items() if path not in routed}
    experts = {path: weights[path].numel() for path in routed}
    stored = json.loads(quantization)
    return Shape(
        name=name,
        layers=traits.layer_count(config),
        hidden_size=head.shape[1],
        heads=_first(config, ("num_attention_heads", "num_heads")) or head.shape[1],
        weights=sum(weight.numel() for weight in hf.parameters()),
        body=sum(body.values()),
        head=head.numel(),
        experts=sum(experts.values()),
        expert_share=chosen / count if routed else 0.0,
        cache=cache,
        context=_first(config, traits.CONTEXT_KEYS) or None,
        quantization=str(stored.get("quant_method", "an unnamed format")) if stored else "",
        stored=stored_bits(stored, body, experts),
    )


def _first(config: Any, names: tuple[str, ...]) -> int:
    """The first of these settings that is a number above 0, or else 0."""
    settings = config.to_dict()
    values = (settings.get(config.attribute_map.get(name, name)) for name in names)
    return next((value for value in values if isinstance(value, int) and value > 0), 0)
