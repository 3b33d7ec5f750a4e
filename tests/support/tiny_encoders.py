"""Sources for the tiny T5 and Whisper, and the references that their runs are held to."""

import numpy as np
import torch
from transformers import WhisperFeatureExtractor

import labkit
from tests.support.tiny import alone, build, ids, tiny

SOURCES = [ids(3), ids(9, 1), ids(5, 2)]
WAVES = [np.random.default_rng(n).normal(0, 0.1 * n, 4000 * n).astype("float32") for n in (1, 2, 3)]
PROMPT = [1, 51, 52, 54]  # start, German, transcribe, no timestamps


def t5_alone(source, new_tokens):
    return alone(tiny("t5").hf, [0], new_tokens, input_ids=torch.tensor([source]))


def whisper(seed=0, **generation):
    hf = build("whisper", seed)
    settings = {"lang_to_id": {"<|en|>": 50, "<|de|>": 51}, "task_to_id": {"transcribe": 52, "translate": 53}}
    settings["forced_decoder_ids"] = [[1, None], [2, 52]]  # as in OpenAI's checkpoints
    for name, value in (settings | {"no_timestamps_token_id": 54, "is_multilingual": True} | generation).items():
        setattr(hf.generation_config, name, value)
    return labkit.Model(hf)


def hear_alone(model, wave, new_tokens, prompt=PROMPT, **settings):
    return alone(model.hf, prompt, new_tokens, input_features=features(wave), **settings)


def features(wave):
    return WhisperFeatureExtractor()(wave, sampling_rate=16000, max_length=16000, return_tensors="pt").input_features
