"""Tiny random models with recurrent layers. They say nothing sensible, but their caches are real."""

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from labkit.errors import LabkitError
from labkit.foundation.models.loading import quietly
from labkit.foundation.models.model import Model
from labkit.foundation.request.generate import generate

KINDS = {"A": "full_attention", "R": "linear_attention"}


def tiny_hybrid(layers: str) -> Model:
    """Granite 4's architecture, with a letter for each layer: A for attention, R for recurrent (Mamba 2)."""
    if not isinstance(layers, str) or not 0 < len(layers) <= 64 or set(layers) - KINDS.keys():
        raise LabkitError(f"Give a letter for each of up to 64 layers, A or R, such as 'RRRA', not {layers!r:.80}.")
    config = AutoConfig.for_model(
        "granitemoehybrid",
        layer_types=[KINDS[letter] for letter in layers],
        num_hidden_layers=len(layers),
        vocab_size=256,
        hidden_size=64,
        shared_intermediate_size=64,
        num_local_experts=0,
        num_attention_heads=4,
        mamba_n_heads=8,
        mamba_d_state=64,
        mamba_chunk_size=16,
        max_position_embeddings=8192,
        eos_token_id=None,
    )
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        hf = AutoModelForCausalLM.from_config(config)
    hf.name_or_path = f"tiny random {layers}"
    model = Model(hf.eval())
    with quietly():
        generate(model, [[0, 1]], max_new_tokens=2)
    return model
