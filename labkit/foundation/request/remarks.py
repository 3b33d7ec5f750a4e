"""What a run says about itself: why it may be lossy, and which settings did nothing."""

import re
from collections.abc import Iterator

import torch
from transformers import GenerationConfig

from labkit.foundation.inputs.adapter import InputAdapter
from labkit.foundation.models.model import Model
from labkit.foundation.options import Options
from labkit.foundation.request.backend import Backend

# In a generation config, these are followed or cannot change a token.
HARMLESS = re.compile(
    "_|transformers_version|(pad|bos|eos|decoder_start)_token_id|output_|return_dict|use_cache|cache_|max_cache_len"
    "|compile_|disable_compile|continuous_|low_memory|prefill_|is_assistant|(num_)?assistant_|target_lookbehind"
    "|prompt_lookup_|max_matching"
)
NEUTRAL = {
    **dict.fromkeys(("temperature", "top_p", "typical_p", "num_beams", "num_beam_groups", "num_return_sequences"), 1),
    **dict.fromkeys(("repetition_penalty", "encoder_repetition_penalty", "length_penalty", "guidance_scale"), 1),
    **{"top_k": 50, "max_length": 20, "forced_bos_token_id": None, "forced_eos_token_id": None},
}


def lossy_options(options: Options) -> Iterator[str]:
    if options.cache == "quantized":
        yield f"the cache is rounded to {options.cache_bits} bits"
    if options.window:
        yield f"a window of {options.window} is forced on a model without one"


def lossy(model: Model, options: Options) -> Iterator[str]:
    yield from lossy_options(options)
    if torch.finfo(model.dtype).bits < 32:
        yield "half precision rounds differently in different batches"
    elif _rounds_products(model.device):
        yield "torch is set to multiply float32 matrices in fewer bits"


def notes(adapter: InputAdapter, options: Options, backend: Backend) -> Iterator[str]:
    model = adapter.model
    if backend.layout == "packed" and model.attention == "flash_attention_2":
        yield "The packed layout runs its own attention, not flash_attention_2."
    if backend.cache == "sliding" and not (options.window or model.window):
        yield f"{model.name} has no sliding window, so nothing is freed. window=N forces one."
    if options.cuda_graphs and backend.layout != "packed":
        yield "cuda_graphs needs the packed layout, so it does nothing."
    elif options.cuda_graphs and model.device.type != "cuda":
        yield "Only CUDA can replay a graph. Here the fixed decode step runs call by call."
    yield from idle_options(options)
    if ignored := sorted(_ignored_settings(adapter, options)):
        yield f"The checkpoint's generation config sets {', '.join(ignored)}; labkit does not apply it."


def idle_options(options: Options) -> Iterator[str]:
    for name, why in options.idle().items():
        if getattr(options, name) != getattr(Options, name):
            yield f"{why}, so {name} does nothing."


def _ignored_settings(adapter: InputAdapter, options: Options) -> Iterator[str]:
    config = getattr(adapter.model.hf, "generation_config", None)
    overridden = ("max_length", "max_new_tokens") if options.max_new_tokens is not None else ()
    for name in [*vars(GenerationConfig()), "return_timestamps"]:
        value = getattr(config, name, None)
        is_set = value not in (None, NEUTRAL[name]) if name in NEUTRAL else bool(value)
        if is_set and not HARMLESS.match(name) and name not in (*adapter.applied, *overridden):
            yield name


def _rounds_products(device: torch.device) -> bool:
    backend = torch.backends.cuda if device.type == "cuda" else torch.backends.mkldnn
    precision = getattr(getattr(backend, "matmul", None), "fp32_precision", None)  # from torch 2.9 on
    if precision is None:
        return torch.get_float32_matmul_precision() != "highest"
    return precision == "bf16" or (precision == "tf32" and device.type == "cuda")
