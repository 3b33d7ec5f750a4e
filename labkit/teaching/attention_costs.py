"""The memory, time and arithmetic that attention takes, against the length of a prompt."""

from collections.abc import Sequence
from copy import deepcopy
from functools import partial
from typing import Any

import torch
from transformers import AutoModel

from labkit.bench.machine import peak_tensor_bytes
from labkit.errors import LabkitError
from labkit.foundation.models.model import Model, can_flash
from labkit.foundation.timing import timed
from labkit.plots.charts import draw_curves
from labkit.plots.style import Picture

MAX_TOKENS = 8192  # eager attention then takes about 5 GB, for one layer of the lessons' model
SHORTEST = 64


def runnable_attention(model: Model) -> list[str]:
    """The kinds of attention that can run on this model's device, in the dtype that `measure_layer` uses."""
    flash = ["flash_attention_2"] if can_flash(model.device, _dtype(model)) else []
    return list(dict.fromkeys([*model.available_attention, *flash]))


def measure_layer(model: Model, attention: str, lengths: Sequence[int]) -> tuple[list[float], list[int]]:
    """Seconds, and peak bytes, of a prefill of each length through a copy of the model's first layer."""
    if attention not in (kinds := runnable_attention(model)):
        raise LabkitError(f"{attention!r} cannot run here. Choose from: {', '.join(kinds)}.")
    if not all(1 <= length <= MAX_TOKENS for length in lengths):
        raise LabkitError(f"Lengths must be from 1 to {MAX_TOKENS:,} tokens.")
    layer = first_layer(model, attention)
    seconds, peaks = [], []
    with torch.no_grad():
        for length in lengths:
            states = model.hf.get_input_embeddings().weight[torch.arange(length) % model.vocabulary_size]
            prefill = partial(layer, inputs_embeds=states[None].to(layer.dtype), use_cache=False)
            peaks.append(peak_tensor_bytes(prefill))  # this also warms it up
            seconds.append(min(timed(prefill, model.device)[0] for _ in range(3 if length <= 512 else 1)))
    return seconds, peaks


def draw_attention_costs(model: Model, attention: Sequence[str], longest: int) -> tuple[Picture, str]:
    """Memory and time against length, with a line for each kind of attention."""
    lengths = [SHORTEST * 2**doublings for doublings in range((longest // SHORTEST).bit_length())]
    measured = {name: measure_layer(model, name, lengths) for name in attention}
    charts = {
        "peak memory, one layer (MB)": {name: [peak / 1e6 for peak in peaks] for name, (_, peaks) in measured.items()},
        "time, one layer (ms)": {name: [s * 1e3 for s in seconds] for name, (seconds, _) in measured.items()},
    }
    caption = f"One layer of {model.name}, on the {model.device.type}, in {str(_dtype(model)).removeprefix('torch.')}."
    if len(lengths) > 1:
        growth = ", ".join(f"{name} {peaks[-1] / peaks[-2]:.1f}×" for name, (_, peaks) in measured.items())
        caption += f"\nMemory, at the last doubling: {growth}."
    if "flash_attention_2" not in runnable_attention(model):
        caption += "\nflash_attention_2 cannot run here: it needs the flash-attn package and an Ampere or newer GPU."
    return draw_curves(lengths, "prompt length (tokens)", charts, log_x=True, log_y=True), caption


def first_layer(model: Model, attention: str) -> Any:
    """A model of its own, so that the switch and the dtype leave the learner's as it was."""
    config = deepcopy(model.config)
    config.num_hidden_layers, config.vocab_size = 1, 1  # it is fed states, not tokens
    config.pad_token_id = config.bos_token_id = config.eos_token_id = None
    copy = AutoModel.from_config(config, attn_implementation=attention, dtype=_dtype(model))
    copy.layers[0].load_state_dict(model.hf.base_model.layers[0].state_dict())
    return copy.to(model.device).eval()


def _dtype(model: Model) -> torch.dtype:
    """A GPU's tiled kernels are made for 16 bits."""
    return torch.float16 if model.device.type == "cuda" else model.dtype
