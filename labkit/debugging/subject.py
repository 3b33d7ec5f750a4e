"""What has to be known about the watched model."""

import inspect
from typing import Any

from labkit.errors import LabkitError
from labkit.foundation.models import traits
from labkit.foundation.models.model import Model

STOCK_ATTENTION = ("eager", "sdpa", "flex_attention", "flash_attention_2", "flash_attention_3", "flash_attention_4")
LISTENERS = ("transformers.", "labkit.")  # their hooks change nothing
ADAPTER_SWITCHES = ("_active_adapter", "_disable_adapters", "merged_adapters")  # PEFT's


class Subject:
    def __init__(self, model: Any, tokenizer: Any = None, pad_token_id: int | None = None) -> None:
        given = model if isinstance(model, Model) else Model(model)
        self.model = given if tokenizer is None else Model(given.hf, tokenizer)
        self.hf, self.tokenizer, config = self.model.hf, self.model.tokenizer, self.model.config
        if self.hf.config.is_encoder_decoder:
            raise LabkitError(f"watch follows decoder-only models, and {self.model.name} has an encoder.")
        if tokenizer is not None and not hasattr(self.tokenizer, "decode"):
            raise LabkitError(f"tokenizer must be a transformers tokenizer, not a {type(tokenizer).__name__}.")
        if pad_token_id is not None and (type(pad_token_id) is not int or pad_token_id < 0):
            raise LabkitError(f"pad_token_id must be a token id, not {pad_token_id!r}.")

        sources = (self.tokenizer, config, getattr(self.hf, "generation_config", None))
        self.eos_ids, self.bos_ids = _ids(sources, "eos_token_id"), _ids(sources, "bos_token_id")
        usual_pads = _ids(sources, "pad_token_id") | self.eos_ids  # a model without a pad is padded with its EOS
        self.pad_ids = usual_pads if pad_token_id is None else {pad_token_id}

        # One layer's keys are read. A late one's depend on the whole text, and one without a window keeps them all.
        windows = traits.layer_windows(config) or [None]
        kinds = getattr(config, "layer_types", None) or ["full_attention"] * len(windows)
        caching = range(len(windows) - (getattr(config, "num_kv_shared_layers", 0) or 0))
        self.layer = max(
            caching, key=lambda i: (kinds[i].endswith("_attention") and "linear" not in kinds[i], not windows[i], i)
        )
        self.layer_window, self.window = windows[self.layer], self.model.window
        self.limit = traits.context_limit(config)[0] or 1 << 30

        self.spelling = "model" if isinstance(model, Model) else "labkit.Model(model, tokenizer)"
        self.decoder, self.head = self.hf.get_decoder(), self.hf.get_output_embeddings()
        if self.decoder is self.head:  # some models call their head "decoder"
            self.decoder = self.hf.base_model
        self.modules, self.arguments = list(self.hf.modules()), set(self.model.arguments)
        self.pad_id = self.model.pad_id if pad_token_id is None else pad_token_id
        self.keeps_a_state = not traits.keeps_keys(config)
        self.takes_positions = "position_ids" in self.arguments and not getattr(config, "alibi", False)
        self.counts_by_mask = any(map(_reads_the_mask, self.modules))  # when it gets no position_ids, as OPT does
        self.rotary = bool(getattr(config, "rope_parameters", None) or getattr(config, "rotary_dim", None))
        self.attentions = [module for module in self.modules if type(module).__name__.endswith("Attention")]

    @property
    def own_attention(self) -> bool:
        """Attention that is not transformers' may hide keys, and find others, in ways that no input shows."""
        if self.model.attention not in STOCK_ATTENTION:
            return True
        return any(not type(module).forward.__module__.startswith("transformers.") for module in self.attentions)

    def label(self, token: int) -> str:
        return repr(self.tokenizer.decode([token])) if self.tokenizer else f"token {token}"

    def edition(self) -> int:
        """Changes when a weight, an adapter or a hook does. Unlike a `Stamp`, it is quick: it reads no weight."""
        facts: list[object] = [traits.layer_count(self.model.config)]
        for module in self.hf.modules():
            hooks = (*module._forward_hooks.items(), *module._forward_pre_hooks.items())
            facts += [key for key, hook in hooks if not str(getattr(hook, "__module__", "")).startswith(LISTENERS)]
            facts += [repr(vars(module)[name]) for name in ADAPTER_SWITCHES if name in vars(module)]
            weights = (weight for weight in module._parameters.values() if weight is not None)
            facts += [(id(w), w.dtype, 0 if w.is_inference() else w._version) for w in weights if not w.is_meta]
        return hash(tuple(facts))


def _ids(sources: tuple[Any, ...], name: str) -> set[int]:
    values = [getattr(source, name, None) for source in sources]
    return {token for value in values if value is not None for token in (value if isinstance(value, list) else [value])}


def _reads_the_mask(module: Any) -> bool:
    is_table = type(module).__name__.endswith("PositionalEmbedding")
    return is_table and "attention_mask" in inspect.signature(module.forward).parameters
