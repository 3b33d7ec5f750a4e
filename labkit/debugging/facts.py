"""What has to be known about the watched model."""

import inspect
from collections.abc import Set
from dataclasses import dataclass
from numbers import Integral
from typing import Any

import torch

from labkit.errors import LabkitError
from labkit.foundation.models import traits
from labkit.foundation.models.model import Model

STOCK_ATTENTION = ("eager", "sdpa", "flex_attention", "flash_attention_2", "flash_attention_3", "flash_attention_4")
LISTENERS = ("transformers.", "labkit.")  # their hooks change nothing
ADAPTER_SWITCHES = ("_active_adapter", "_disable_adapters", "merged_adapters")  # PEFT's


@dataclass
class ModelFacts:
    """The defaults are for a batch that is checked without its model."""

    model: Any = None
    pad_ids: Set[int] = frozenset()
    eos_ids: Set[int] = frozenset()
    bos_ids: Set[int] = frozenset()
    window: int | None = None  # the smallest of any layer
    layer: int = 0  # whose keys are read
    layer_window: int | None = None
    limit: int = 1 << 30  # of a row's tokens
    takes_positions: bool = True
    counts_by_mask: bool = False  # when it gets no position_ids, as OPT does
    rotary: bool = False
    keeps_a_state: bool = False

    @property
    def decoder(self) -> Any:
        hf = self.model.hf
        is_the_head = hf.get_decoder() is hf.get_output_embeddings()  # some models call their head "decoder"
        return hf.base_model if is_the_head else hf.get_decoder()

    def own_attention(self) -> bool:
        """Attention that is not transformers' may hide keys, and find others, in ways that no input shows."""
        kinds = {type(module) for module in self.model.hf.modules() if type(module).__name__.endswith("Attention")}
        is_stock = all(kind.forward.__module__.startswith("transformers.") for kind in kinds)
        return self.model.attention not in STOCK_ATTENTION or not is_stock

    def rounding(self) -> float:
        """Of the coarsest type that the model now computes in."""
        device, dtypes = self.model.device.type, [self.model.dtype]
        if torch.is_autocast_enabled(device):
            dtypes.append(torch.get_autocast_dtype(device))
        if device == "cuda" and torch.backends.cuda.matmul.allow_tf32:
            dtypes.append(torch.float16)
        return max(torch.finfo(dtype).eps for dtype in dtypes)

    def label(self, token: int) -> str | None:
        return self.model and self.model.tokenizer and self.model.tokenizer.decode([token])

    def edition(self) -> int:
        """Changes when a weight, an adapter or a hook does. Unlike a `Fingerprint`, it is quick: it reads no weight."""
        if self.model is None:
            return 0
        facts: list[object] = [traits.layer_count(self.model.config)]
        for module in self.model.hf.modules():
            hooks = (*module._forward_hooks.items(), *module._forward_pre_hooks.items())
            facts += [key for key, hook in hooks if not str(getattr(hook, "__module__", "")).startswith(LISTENERS)]
            facts += [repr(vars(module)[name]) for name in ADAPTER_SWITCHES if name in vars(module)]
            weights = (weight for weight in module._parameters.values() if weight is not None)
            facts += [(id(w), w.dtype, 0 if w.is_inference() else w._version) for w in weights if not w.is_meta]
        return hash(tuple(facts))


def facts_of(model: Any, tokenizer: Any = None, pad_token_id: int | None = None) -> ModelFacts:
    if pad_token_id is not None and (not isinstance(pad_token_id, Integral) or pad_token_id < 0):
        raise LabkitError(f"pad_token_id must be a token id, not {pad_token_id!r}.")
    own_pads: set[int] = {pad_token_id} if pad_token_id is not None else set()
    if model is None:
        return ModelFacts(pad_ids=own_pads)
    model = model if isinstance(model, Model) else Model(model)
    model = model if tokenizer is None else Model(model.hf, tokenizer)
    if model.hf.config.is_encoder_decoder:
        raise LabkitError(f"Only decoder-only models are followed, and {model.name} has an encoder.")
    if tokenizer is not None and not hasattr(model.tokenizer, "decode"):
        raise LabkitError(f"tokenizer must be a transformers tokenizer, not a {type(tokenizer).__name__}.")
    config, layer = model.config, _telling_layer(model.config)
    eos_ids = _ids(model, "eos_token_id")
    return ModelFacts(
        model,
        pad_ids=own_pads or _ids(model, "pad_token_id") | eos_ids,  # a model without a pad is padded with its EOS
        eos_ids=eos_ids,
        bos_ids=_ids(model, "bos_token_id"),
        window=model.window,
        layer=layer,
        layer_window=(traits.layer_windows(config) or [None])[layer],
        limit=traits.context_limit(config)[0] or ModelFacts.limit,
        takes_positions="position_ids" in model.arguments and not getattr(config, "alibi", False),
        counts_by_mask=any(map(_reads_the_mask, model.hf.modules())),
        rotary=bool(getattr(config, "rope_parameters", None) or getattr(config, "rotary_dim", None)),
        keeps_a_state=not traits.keeps_keys(config),
    )


def _telling_layer(config: Any) -> int:
    """A late layer's keys depend on the whole text, and one without a window keeps them all."""
    windows = traits.layer_windows(config) or [None]
    kinds = getattr(config, "layer_types", None) or ["full_attention"] * len(windows)
    caching = range(len(windows) - (getattr(config, "num_kv_shared_layers", 0) or 0))
    return max(caching, key=lambda i: (kinds[i].endswith("_attention") and "linear" not in kinds[i], not windows[i], i))


def _ids(model: Model, name: str) -> set[int]:
    sources = (model.tokenizer, model.config, getattr(model.hf, "generation_config", None))
    values = [getattr(source, name, None) for source in sources]
    return {token for value in values if value is not None for token in (value if isinstance(value, list) else [value])}


def _reads_the_mask(module: Any) -> bool:
    is_table = type(module).__name__.endswith("PositionalEmbedding")
    return is_table and "attention_mask" in inspect.signature(module.forward).parameters
