"""The encoder of Whisper or T5. It runs once per input, and the keys that the decoder makes of it are cached."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import DynamicCache, WhisperFeatureExtractor

from labkit.caches.store import KeysValues
from labkit.devices import put
from labkit.models.model import Model

SAMPLE_RATE = 16_000
SAMPLES_PER_STATE = 320  # Whisper's encoder makes one state of every 20 ms


def encode(model: Model, inputs: Sequence[Any]) -> list[torch.Tensor]:
    """Waveforms or lists of ids -> one [length, hidden] tensor each."""
    encoder, device = model.hf.get_encoder(), model.device
    if model._hears:
        extractor = WhisperFeatureExtractor(feature_size=model._config.num_mel_bins)
        samples = model._config.max_source_positions * SAMPLES_PER_STATE
        with torch.device("cpu"):
            features = extractor(list(inputs), sampling_rate=SAMPLE_RATE, max_length=samples, return_tensors="pt")
        return list(encoder(features.input_features.to(device, model.dtype))[0])
    longest = max(map(len, inputs))
    ids = put([[*row, *[model._pad_id] * (longest - len(row))] for row in inputs], device)
    mask = put([[1] * len(row) + [0] * (longest - len(row)) for row in inputs], device)
    states = encoder(input_ids=ids, attention_mask=mask)[0]
    return [state[: len(row)] for state, row in zip(states, inputs, strict=True)]


def same_encoder(first: Model, second: Model) -> bool:
    """Checked, not assumed: the same class, settings and weights."""
    ours, theirs = first.hf.get_encoder(), second.hf.get_encoder()
    shared = ("activation_function", "encoder_attention_heads", "num_heads", "feed_forward_proj", "scale_embedding")
    settings = (*shared, "layer_norm_epsilon", "relative_attention_max_distance")
    if type(ours) is not type(theirs) or any(
        getattr(ours.config, name, None) != getattr(theirs.config, name, None) for name in settings
    ):
        return False
    a, b = ours.state_dict(), theirs.state_dict()
    return a.keys() == b.keys() and all(
        a[name].dtype == b[name].dtype and (a[name].is_set_to(b[name]) or a[name].equal(b[name].to(a[name].device)))
        for name in a
    )


class CrossAttention:
    """One decoder's view of the encoded inputs."""

    def __init__(self, states: dict[int, torch.Tensor]) -> None:
        self.states = states  # by row number
        self.keys_values: dict[int, list[KeysValues]] = {}  # by row, then layer: [heads, length, head_dim]
        self.rows: list[int] = []
        self.batch: tuple[torch.Tensor, torch.Tensor | None, DynamicCache] | None = None

    def for_rows(self, rows: list[int]) -> tuple[torch.Tensor, torch.Tensor | None, DynamicCache]:
        """The rows' states, their mask and their cache, which is empty if this is their first pass."""
        if self.batch is None or rows != self.rows:  # stacking copies, so only when the batch changes
            states = pad_sequence([self.states[row] for row in rows], batch_first=True)
            lengths = [len(self.states[row]) for row in rows]
            mask = [[1] * length + [0] * (max(lengths) - length) for length in lengths]
            cache = DynamicCache()
            if rows[0] in self.keys_values:
                for layer, pairs in enumerate(zip(*(self.keys_values[row] for row in rows), strict=True)):
                    cache.update(_stack([k for k, _ in pairs]), _stack([v for _, v in pairs]), layer)
            self.rows = rows
            self.batch = states, put(mask, states.device) if len(set(lengths)) > 1 else None, cache
        return self.batch

    def remember(self) -> None:
        """After a pass: note where each row's keys are. These are views, so nothing is stored twice."""
        assert self.batch is not None
        layers: list[Any] = self.batch[2].layers
        for place, row in enumerate(self.rows):
            n = len(self.states[row])
            self.keys_values[row] = [(layer.keys[place, :, :n], layer.values[place, :, :n]) for layer in layers]

    def forget(self, row: int) -> None:
        self.states.pop(row, None)
        self.keys_values.pop(row, None)

    @property
    def nbytes(self) -> int:
        tensors = (tensor for layers in self.keys_values.values() for layer in layers for tensor in layer)
        return sum({t.untyped_storage().data_ptr(): t.untyped_storage().nbytes() for t in tensors}.values())


def _stack(tensors: list[torch.Tensor]) -> torch.Tensor:
    return pad_sequence([tensor.transpose(0, 1) for tensor in tensors], batch_first=True).transpose(1, 2)
