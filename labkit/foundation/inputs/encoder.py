"""Encoder-decoders, such as T5. The encoder runs once for each input, and the decoder cross-attends to its output.

The keys and values that the decoder makes of that output never change, so they are cached too.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import zip_longest
from typing import Any

import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import DynamicCache, EncoderDecoderCache

from labkit.errors import LabkitError
from labkit.foundation.inputs.adapter import InputAdapter, Prompt
from labkit.foundation.models.model import Model
from labkit.foundation.models.runner import TransformersRunner
from labkit.foundation.options import Options
from labkit.textbook.caches.store import KeysValues
from labkit.textbook.device import put
from labkit.textbook.loop import Listener
from labkit.textbook.passes import Pass
from labkit.textbook.row import Row

Batch = tuple[torch.Tensor, torch.Tensor | None, DynamicCache]  # the states, their mask and their cache


def _stack(tensors: list[torch.Tensor]) -> torch.Tensor:
    return pad_sequence([tensor.transpose(0, 1) for tensor in tensors], batch_first=True).transpose(1, 2)


STATES_PER_PASS = {"cpu": 1024, "mps": 4096, "cuda": 16384}


class EncodedText(InputAdapter):
    name = "text, through an encoder"
    cross_attends = True
    cannot_pack = "it has cross-attention"

    def __init__(self, model: Model) -> None:
        super().__init__(model)
        self.states: dict[int, torch.Tensor] = {}  # by row number: [length, hidden]
        self.keys_values: dict[int, list[KeysValues]] = {}  # by row, then layer: [heads, length, head_dim]
        self.batch: dict[tuple[int, ...], Batch] = {}  # that of the last pass, by its rows
        self.prefix = "decoder_" if "decoder_input_ids" in self.accepted else ""

    def check(self, options: Options) -> None:
        super().check(options)
        self.check_decoder_options(options)

    def check_decoder_options(self, options: Options) -> None:
        if options.prefix or options.compile:
            raise LabkitError("prefix and compile are for decoder-only models. Leave them out.")

    def read(self, prompts: list[Any], options: Options) -> list[Prompt]:
        start = self.start_token()
        return [Prompt([start], text.ids, len(text.ids)) for text in super().read(prompts, options)]

    def start_token(self) -> int:
        for config in (self.model.hf.generation_config, self.model.config):
            if (token := getattr(config, "decoder_start_token_id", None)) is not None:
                return token
        raise LabkitError(f"{self.model.name} names no decoder_start_token_id. Set it in its generation config.")

    def encode(self, inputs: Sequence[Any]) -> list[torch.Tensor]:
        """One [length, hidden] tensor for each input."""
        model = self.model
        longest, pad = max(map(len, inputs)), model.pad_id
        ids = put([[*row, *[pad] * (longest - len(row))] for row in inputs], model.device)
        mask = put([[1] * len(row) + [0] * (longest - len(row)) for row in inputs], model.device)
        states = model.hf.get_encoder()(input_ids=ids, attention_mask=mask)[0]
        return [state[: len(row)] for state, row in zip(states, inputs, strict=True)]

    def listeners(
        self, prompts: list[Prompt], options: Options, runners: list[TransformersRunner], notes: list[str]
    ) -> list[Listener]:
        target, draft = runners[0], runners[-1]
        encoders = [target]
        if draft is not target:
            has_encoder = draft.model.hf.config.is_encoder_decoder
            if options.share_encoder and (not has_encoder or same_encoder(target.model.hf, draft.model.hf)):
                notes.append("The draft reuses the output of the target's encoder.")
            else:
                encoders.append(draft if has_encoder else target)
        return [Sources([prompt.source for prompt in prompts], runners, encoders)]

    def prompt_ids(self, prompt: Prompt, row: Row) -> list[int]:
        return prompt.source

    def take(self, rows: list[int], states: list[torch.Tensor]) -> None:
        for row, state in zip(rows, states, strict=True):
            self.states[row] = state.to(self.model.device, self.model.dtype)

    def forget(self, row: int) -> None:
        self.states.pop(row, None)
        self.keys_values.pop(row, None)

    def pass_key(self, row: Row) -> Hashable:
        """transformers computes these keys for all the rows of a pass, or for none."""
        return row.index in self.keys_values

    def logits(self, forward: Callable[..., Any], inputs: dict[str, Any], pass_: Pass | None) -> torch.Tensor:
        assert pass_, "only the packed layout has CUDA graphs"
        rows = tuple(pass_.rows)
        if rows not in self.batch:  # stacking copies, so only when the batch changes
            self.batch = {rows: self._stacked(rows)}
        states, mask, cache = self.batch[rows]
        named = {self.prefix + name: inputs.pop(name) for name in ("input_ids", "position_ids", "attention_mask")}
        if self.model.config.model_type != "whisper" and self.prefix + "position_ids" not in self.accepted:
            del named[self.prefix + "position_ids"]
        if self.prefix:
            named["attention_mask"] = mask
        inputs |= {"encoder_outputs": (states,), "cache": EncoderDecoderCache(inputs["cache"], cache)}
        logits = forward(**self.spelled(inputs), **named, use_cache=True, return_dict=True).logits
        layers: list[Any] = cache.layers
        for place, row in enumerate(rows):  # views, so nothing is stored twice
            n = len(self.states[row])
            self.keys_values[row] = [(layer.keys[place, :, :n], layer.values[place, :, :n]) for layer in layers]
        return logits

    def alone(self, row: int, ids: torch.Tensor) -> dict[str, Any]:
        config = self.model.config
        size = config.d_model if hasattr(config, "d_model") else config.hidden_size
        self.take([row], [torch.arange(3 * size, device=ids.device).mul(1.0 + row).sin().view(3, size)])
        named = {self.prefix + name: value for name, value in super().alone(row, ids).items()}
        return named | {"encoder_outputs": (self.states[row][None],)}

    @property
    def nbytes(self) -> int:
        tensors = (tensor for layers in self.keys_values.values() for layer in layers for tensor in layer)
        return sum({t.untyped_storage().data_ptr(): t.untyped_storage().nbytes() for t in tensors}.values())

    def _stacked(self, rows: tuple[int, ...]) -> Batch:
        """The cache is empty if this is the rows' first pass."""
        states = pad_sequence([self.states[row] for row in rows], batch_first=True)
        lengths = [len(self.states[row]) for row in rows]
        mask = [[1] * length + [0] * (max(lengths) - length) for length in lengths]
        cache = DynamicCache()
        if rows[0] in self.keys_values:
            for layer, pairs in enumerate(zip(*(self.keys_values[row] for row in rows), strict=True)):
                cache.update(_stack([k for k, _ in pairs]), _stack([v for _, v in pairs]), layer)
        return states, put(mask, states.device) if len(set(lengths)) > 1 else None, cache


@dataclass(frozen=True)
class Sources(Listener):
    """The inputs are encoded when their row begins, and dropped when it leaves."""

    inputs: list[Any]
    decoders: list[Any]  # the runners of the target and of a draft model
    encoders: list[Any]  # whose encoder each of those uses; a draft that shares the target's output has none

    def begin(self, rows: list[Row]) -> None:
        room = STATES_PER_PASS.get(self.decoders[0].device.type, 1024)
        size = max(1, room // max(row.source_length for row in rows))
        for first in range(0, len(rows), size):
            self.encode(rows[first : first + size])

    def encode(self, rows: list[Row]) -> None:
        numbers = [row.index for row in rows]
        inputs = [self.inputs[number] for number in numbers]
        for decoder, encoder in zip_longest(self.decoders, self.encoders):
            if encoder:  # or else it keeps the output that the target's encoder has just made
                encode = partial(encoder.adapter.encode, inputs)
                output = encoder.run_encoder(encode, numbers, sum(map(len, inputs)), decoder.role)
            decoder.adapter.take(numbers, output)

    def leave(self, row: Row) -> None:
        for decoder in self.decoders:
            decoder.adapter.forget(row.index)


def same_encoder(first: Any, second: Any) -> bool:
    """Checked, not assumed: the same class, settings and weights."""
    ours, theirs = first.get_encoder(), second.get_encoder()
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
