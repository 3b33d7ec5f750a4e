"""transformers' own ways of generating, each set up as well as we know how."""

from typing import Any

import torch
import transformers

from labkit.foundation.inputs.whisper import SAMPLE_RATE
from labkit.foundation.models.model import Model

Tokens = list[list[int]]


def greedy(model: Model, new_tokens: int, eos: bool = True) -> dict[str, Any]:
    ends = (model.eos_ids or None) if eos else None
    return {"max_new_tokens": new_tokens, "do_sample": False, "pad_token_id": model.pad_id, "eos_token_id": ends}


def generate(model: Model, prompts: Tokens, batch_size: int, **settings: Any) -> Tokens:
    """`generate()` on left-padded batches of prompts sorted by length."""
    order = sorted(range(len(prompts)), key=lambda index: len(prompts[index]))
    results: Tokens = [[] for _ in prompts]
    for first in range(0, len(order), batch_size):
        batch = order[first : first + batch_size]
        width = len(prompts[batch[-1]])
        ids = [[model.pad_id] * (width - len(prompts[i])) + prompts[i] for i in batch]
        mask = [[0] * (width - len(prompts[i])) + [1] * len(prompts[i]) for i in batch]
        inputs = {"input_ids": ids, "attention_mask": mask}
        with torch.inference_mode():
            tensors = {name: torch.tensor(value, device=model.device) for name, value in inputs.items()}
            output = model.hf.generate(**tensors, **settings)
        for index, tokens in zip(batch, output[:, width:].tolist(), strict=True):
            results[index] = tokens
    return results


def static_cache(longest: int) -> dict[str, Any]:
    """One size for all batches, in the versions that take one: each new size is compiled anew."""
    sized = {"max_cache_len": longest} if hasattr(transformers.GenerationConfig(), "max_cache_len") else {}
    return {"cache_implementation": "static", **sized}


def generate_batch(
    model: Model, prompts: Tokens, new_tokens: int, rows_that_fit: int, page_size: int, batch_tokens: int
) -> Tokens:
    """transformers' continuous batching. Small pages let it share more of a short prefix."""
    pages = sum((len(prompt) + new_tokens) // page_size + 2 for prompt in prompts)
    if rows_that_fit < len(prompts):
        pages = min(pages, max(rows_that_fit * (max(map(len, prompts)) + new_tokens) // page_size, 2))
    config = transformers.ContinuousBatchingConfig
    spelling = "page_size" if "page_size" in config.__dataclass_fields__ else "block_size"
    sizes: dict[str, Any] = {spelling: page_size, "num_blocks": pages, "max_batch_tokens": batch_tokens}
    attention = model.attention
    try:
        results = model.hf.generate_batch(
            prompts,
            generation_config=transformers.GenerationConfig(**greedy(model, new_tokens)),
            continuous_batching_config=config(**sizes),
            progress_bar=False,
            warmup=model.device.type == "cuda",
        )
    finally:
        model.hf.set_attn_implementation(attention)
    return [result.generated_tokens for result in results.values()]


def transcribe(model: Model, wave: Any, **settings: Any) -> Tokens:
    extractor = transformers.WhisperFeatureExtractor(feature_size=model.hf.config.num_mel_bins)
    features = extractor(wave, sampling_rate=SAMPLE_RATE, return_tensors="pt").input_features
    with torch.inference_mode():
        return model.hf.generate(features.to(model.device, model.dtype), **settings).tolist()
