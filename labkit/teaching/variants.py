"""Models made from another's weights, for lessons that need a kind too large to download."""

import copy

import torch
from transformers import MistralConfig, MistralForCausalLM, WhisperForCausalLM

from labkit.errors import LabkitError
from labkit.foundation.models.model import Model


def with_window(model: Model, window: int) -> Model:
    """A Llama's weights in the Mistral architecture, which is the same but for its sliding window."""
    if model.hf.config.model_type != "llama":
        raise LabkitError(f"with_window needs a Llama model such as SmolLM2, and {model.name} is not one.")
    settings = {name: value for name, value in model.hf.config.to_dict().items() if name != "model_type"}
    with torch.device("meta"):
        hf = MistralForCausalLM(MistralConfig.from_dict(settings | {"sliding_window": window}))
    hf.load_state_dict(model.hf.state_dict(), assign=True)  # the same tensors, not copies
    hf.model.rotary_emb = model.hf.model.rotary_emb
    hf.generation_config, hf.name_or_path = model.hf.generation_config, f"{model.name} with a window of {window}"
    return Model(hf.eval(), model.tokenizer)


def decoder_draft(model: Model, layers: list[int]) -> Model:
    """A Whisper decoder made of some of the model's own layers. Distil-Whisper starts so, and is then trained."""
    decoder = model.hf.get_decoder() if model.config.model_type == "whisper" else None
    if decoder is None or not layers or not all(0 <= layer < len(decoder.layers) for layer in layers):
        raise LabkitError("decoder_draft needs a Whisper model, and the numbers of some of its decoder's layers.")
    config = copy.deepcopy(model.hf.config)
    config.decoder_layers = len(layers)
    with torch.device("meta"):
        hf = WhisperForCausalLM(config)
    own = hf.model.decoder
    for layer, number in zip(own.layers, layers, strict=True):
        layer.load_state_dict(decoder.layers[number].state_dict(), assign=True)
    own.embed_tokens, own.embed_positions = decoder.embed_tokens, decoder.embed_positions
    own.layer_norm, hf.proj_out = decoder.layer_norm, model.hf.proj_out
    hf.name_or_path = f"{len(layers)} decoder layers of {model.name}"
    return Model(hf.eval(), model.tokenizer)
