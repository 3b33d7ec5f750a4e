"""A transformers model with its tokenizer."""

import inspect
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedModel
from transformers.convert_slow_tokenizer import bytes_to_unicode
from transformers.utils import is_flash_attn_2_available

from labkit.errors import LabkitError
from labkit.foundation.models import traits
from labkit.foundation.models.fingerprint import Derived
from labkit.foundation.quantization.layers import Rounding, quantized_layers, weight_like
from labkit.textbook.detokenizer import UNFINISHED
from labkit.textbook.device import is_ampere

BYTES = {symbol: byte for byte, symbol in bytes_to_unicode().items()}  # how a vocabulary writes each byte


class Model:
    """Wraps `hf_model` and leaves it as it was found. Token ids need no tokenizer; images need a processor.

    Its owner may edit either between runs, so every property looks afresh.
    """

    def __init__(self, hf_model: Any, tokenizer: Any = None) -> None:
        self.hf: Any = _unwrapped(hf_model)
        if not isinstance(self.hf, PreTrainedModel) or self.hf.get_output_embeddings() is None:
            raise LabkitError(
                f"Expected a transformers model that predicts tokens, not a {type(hf_model).__name__}. "
                "Use AutoModelForCausalLM, or labkit.load(name)."
            )
        self.tokenizer = getattr(tokenizer, "tokenizer", tokenizer)  # a processor holds one
        self.processor: Any = tokenizer if hasattr(tokenizer, "image_processor") else None
        self.derived = Derived()

    @property
    def name(self) -> str:
        return Path(self.hf.name_or_path).name or type(self.hf).__name__

    @property
    def device(self) -> torch.device:
        device = weight_like(self.hf.get_input_embeddings()).device
        return torch.device("cpu") if device.type == "meta" else device  # accelerate has offloaded it

    @property
    def dtype(self) -> torch.dtype:
        return self.hf.dtype

    @property
    def weight_bytes(self) -> int:
        """Of its parameters as they are stored, with the scales of quantized ones."""
        return sum(weight.nbytes for weight in self.hf.parameters())

    @property
    def quantization(self) -> Rounding | None:
        """The `bits` and `group_size` of `labkit.quantize`, if that made it."""
        return next((layer.rounding for layer in quantized_layers(self.hf)), None)

    @property
    def attention(self) -> str:
        return self.config._attn_implementation or "eager"

    @property
    def available_attention(self) -> list[str]:
        """The values of `load(attention=...)` that can run with this model, device and dtype."""
        offered = {
            "eager": True,
            "sdpa": self.hf._supports_sdpa,
            "flash_attention_2": self.hf._supports_flash_attn and can_flash(self.device, self.dtype),
        }
        return [name for name, works in offered.items() if works]

    @property
    def config(self) -> Any:
        """That of its text decoder."""
        return traits.text_config(self.hf.config)

    @property
    def arguments(self) -> Mapping[str, inspect.Parameter]:
        """The names that its forward method takes."""
        return inspect.signature(type(self.hf).forward).parameters

    @property
    def vocabulary_size(self) -> int:
        embeddings = self.hf.get_input_embeddings()  # Idefics keeps its added tokens in a second table
        return len(weight_like(embeddings)) + getattr(embeddings, "num_additional_embeddings", 0)

    @property
    def logits_size(self) -> int:
        head = self.hf.get_output_embeddings()
        return len(weight_like(head)) + getattr(head, "out_additional_features", 0)

    @property
    def image_token_id(self) -> int | None:
        """The placeholder that stands for an image in its prompts."""
        config = self.hf.config
        if config.model_type == "idefics" and self.tokenizer is not None:  # its config does not say
            return self.tokenizer.get_added_vocab().get("<image>")
        return getattr(config, "image_token_id", None) if hasattr(config, "vision_config") else None

    @property
    def is_recurrent(self) -> bool:
        """Whether some of its layers keep a state of a fixed size."""
        return traits.has_state(self.config)

    @property
    def window(self) -> int | None:
        """The smallest sliding window of any layer."""
        return min(filter(None, traits.layer_windows(self.config)), default=None)

    @property
    def eos_ids(self) -> list[int]:
        ids = getattr(getattr(self.hf, "generation_config", self.config), "eos_token_id", None)
        return [] if ids is None else [ids] if isinstance(ids, int) else list(ids)

    @property
    def pad_id(self) -> int:
        """Any id would do, since the mask hides it. The usual one makes the pictures familiar."""
        candidates = [getattr(self.tokenizer, "pad_token_id", None), *self.eos_ids, 0]
        return next(token for token in candidates if token is not None and 0 <= token < self.vocabulary_size)

    @property
    def special_ids(self) -> frozenset[int]:
        added = getattr(self.tokenizer, "added_tokens_decoder", {})
        return frozenset([*getattr(self.tokenizer, "all_special_ids", []), *(i for i in added if added[i].special)])

    @property
    def vocabulary_hash(self) -> int:
        """Equal for two models whose ids mean the same."""
        key = ("vocabulary", self.tokenizer, len(self.tokenizer))
        return self.derived.get(key, lambda: hash(frozenset(self.tokenizer.get_vocab().items())))

    @property
    def unknown_lengths(self) -> dict[str, int]:
        def find() -> dict[str, int]:
            try:
                files = {inspect.getmodule(type(module)) for module in self.hf.modules()}
                source = "".join(inspect.getsource(file) for file in files if file and file.__name__[:6] != "torch.")
            except (OSError, TypeError):  # a class from a notebook's cell may read any key
                return traits.unknown_lengths(self.config, lambda key: True)
            return traits.unknown_lengths(self.config, set(re.findall(r"""[."'](\w+)""", source)).__contains__)

        return self.derived.get("unknown lengths", find)

    def __repr__(self) -> str:
        facts = [self.name, self.device.type, str(self.dtype).removeprefix("torch."), self.quantization]
        return f"Model({', '.join(str(fact) for fact in facts if fact)})"


def can_flash(device: torch.device, dtype: torch.dtype) -> bool:
    return is_ampere(device) and dtype.itemsize == 2 and is_flash_attn_2_available()


def _unwrapped(hf_model: Any) -> Any:
    """torch.compile and PEFT wrap a model. Adapters such as LoRA sit inside it, so they run without the wrapper."""
    hf_model = getattr(hf_model, "_orig_mod", hf_model)
    if isinstance(hf_model, PreTrainedModel) or not hasattr(hf_model, "get_base_model"):
        return hf_model
    config = hf_model.active_peft_config
    if config.is_prompt_learning or getattr(config, "alora_invocation_tokens", None):
        raise LabkitError(
            f"This {type(hf_model).__name__} changes the inputs of each call ({type(config).__name__}), and labkit "
            "calls the model inside it. Use an adapter that changes only layers, such as LoRA."
        )
    return hf_model.get_base_model()


def spell(tokenizer: Any, token: int) -> str:
    """The token's text. Bytes that are only a part of a character are written in hexadecimal, as <E78C>."""
    text = tokenizer.decode([token], clean_up_tokenization_spaces=False)
    if UNFINISHED not in text or not BYTES.keys() >= set(symbols := tokenizer.convert_ids_to_tokens(token)):
        return text
    text = bytes(BYTES[symbol] for symbol in symbols).decode(errors="surrogateescape")
    return re.sub("[\udc80-\udcff]+", lambda part: f"<{part[0].encode(errors='surrogateescape').hex().upper()}>", text)
