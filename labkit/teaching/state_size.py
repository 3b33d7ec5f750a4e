"""The size of a row's recurrent state, from a config alone: its layers run on shapes without numbers."""

import inspect
from typing import Any

import torch
from torch import nn
from transformers import AutoModelForCausalLM, DynamicCache

from labkit.errors import LabkitError
from labkit.foundation.models import traits
from labkit.foundation.models.recurrent import State
from labkit.teaching.hybrids import no_kernel_advice

CACHE_NAMES = ("cache", "cache_params", "past_key_values")


def state_numbers(config: Any) -> int:
    if not traits.has_state(config):
        return 0
    try:
        with torch.device("meta"), torch.no_grad(), no_kernel_advice():
            hf = AutoModelForCausalLM.from_config(config, dtype=torch.float32, trust_remote_code=False).eval()
            mixers = [module for module in hf.modules() if _is_mixer(module)]
            sizes = {_shapes(mixer): mixer for mixer in mixers}  # most are alike, and one of each will do
            counted = {shapes: _numbers(mixer, config) for shapes, mixer in sizes.items()}
        if mixers and all(counted.values()):
            return sum(counted[_shapes(mixer)] for mixer in mixers)
    except Exception:  # a layer may need numbers, or arguments of its own
        pass
    raise LabkitError(
        f"The recurrent state of a {config.model_type} model cannot be worked out from its config. "
        "Load it, and read run.trace.peak_cache_bytes."
    )


def _is_mixer(module: nn.Module) -> bool:
    """Every kind of recurrent layer begins with a short convolution."""
    return hasattr(module, "layer_idx") and any(isinstance(child, nn.Conv1d) for child in module.children())


def _shapes(mixer: nn.Module) -> tuple[torch.Size, ...]:
    return tuple(weight.shape for weight in mixer.parameters())


def _numbers(mixer: nn.Module, config: Any) -> int:
    cache, accepted = DynamicCache(config=config), inspect.signature(mixer.forward).parameters
    name = next(name for name in CACHE_NAMES if name in accepted)
    mixer(torch.zeros(1, 2, config.hidden_size), **{name: cache})
    return sum(tensor.numel() for tensor in State(cache.layers).tensors())
