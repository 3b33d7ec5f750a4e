"""A transformers model with its tokenizer."""

import inspect
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedModel
from transformers.utils import is_flash_attn_2_available

from labkit.errors import LabkitError
from labkit.models import traits
from labkit.models.kernels import Kernels
from labkit.models.routines import Forward


class Model:
    """Wraps `hf_model` and leaves it as it was found. Prompts of token ids need no tokenizer."""

    def __init__(self, hf_model: Any, tokenizer: Any = None) -> None:
        if not isinstance(hf_model, PreTrainedModel) or hf_model.get_output_embeddings() is None:
            raise LabkitError(
                f"Expected a transformers model that predicts tokens, not a {type(hf_model).__name__}. "
                "Use AutoModelForCausalLM, or labkit.load(name)."
            )
        self.hf: Any = hf_model
        self.tokenizer = getattr(tokenizer, "tokenizer", tokenizer)  # a processor holds one
        self._config = traits.text_config(hf_model.config)
        self._arguments = inspect.signature(type(hf_model).forward).parameters
        self._kernels = Kernels(hf_model)
        self._probes: dict[object, Any] = {}
        self._refresh()

    @property
    def name(self) -> str:
        return Path(self.hf.name_or_path).name or type(self.hf).__name__

    @property
    def device(self) -> torch.device:
        device = self.hf.get_input_embeddings().weight.device
        return torch.device("cpu") if device.type == "meta" else device  # accelerate has offloaded it

    @property
    def dtype(self) -> torch.dtype:
        return self.hf.dtype

    @property
    def attention(self) -> str:
        return self._config._attn_implementation or "eager"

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
    def _hears(self) -> bool:
        return self._config.model_type == "whisper"

    @property
    def _cross_attends(self) -> bool:
        """True for an encoder-decoder, and for a Whisper decoder loaded alone."""
        return self.hf.config.is_encoder_decoder or self._hears

    @property
    def _eos_ids(self) -> list[int]:
        ids = getattr(getattr(self.hf, "generation_config", self._config), "eos_token_id", None)
        return [] if ids is None else [ids] if isinstance(ids, int) else list(ids)

    @cached_property
    def _pad_id(self) -> int:
        """Any id would do, since the mask hides it. The usual one makes the pictures familiar."""
        candidates = [getattr(self.tokenizer, "pad_token_id", None), *self._eos_ids, 0]
        return next(token for token in candidates if token is not None and 0 <= token < self._vocabulary_size)

    @cached_property
    def _special_ids(self) -> frozenset[int]:
        added = getattr(self.tokenizer, "added_tokens_decoder", {})
        return frozenset([*getattr(self.tokenizer, "all_special_ids", []), *(i for i in added if added[i].special)])

    @cached_property
    def _vocabulary_hash(self) -> int:
        return hash(frozenset(self.tokenizer.get_vocab().items()))

    @contextmanager
    def _borrowed(self, forwards: Mapping[torch.nn.Module, Forward], attention: str | None = None) -> Iterator[None]:
        """For one pass: no dropout, our kernels and our attention. Callbacks between passes see the user's model."""
        own_attention = self._config._attn_implementation_internal
        training = [module for module in self._submodules if module.training]

        def give_back() -> None:
            self._config._attn_implementation_internal = own_attention
            for module in forwards:
                vars(module).pop("forward", None)
            for module in training:
                module.training = True

        try:
            self._config._attn_implementation_internal = attention or own_attention
            for module, forward in forwards.items():
                vars(module)["forward"] = forward
            for module in training:
                module.training = False
            yield
        finally:
            try:
                give_back()
            except KeyboardInterrupt:
                give_back()
                raise

    def _refresh(self) -> None:
        """What every pass needs is looked up once a run. The model's owner may have changed it since the last."""
        self._submodules = list(self.hf.modules())
        self._vocabulary_size: int = self.hf.get_input_embeddings().weight.shape[0]
        self._windows = traits.layer_windows(self._config)
        self._window = min(filter(None, self._windows), default=None)

    def __repr__(self) -> str:
        return f"Model({self.name}, {self.device.type}, {str(self.dtype).removeprefix('torch.')})"


def can_flash(device: torch.device, dtype: torch.dtype) -> bool:
    return (
        device.type == "cuda"
        and dtype in (torch.float16, torch.bfloat16)
        and torch.cuda.get_device_capability(device)[0] >= 8
        and is_flash_attn_2_available()
    )
