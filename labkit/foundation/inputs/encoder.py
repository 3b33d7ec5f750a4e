"""Encoder-decoders, such as T5. The encoder runs once for each input, and the decoder cross-attends to its output."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from labkit.errors import LabkitError
from labkit.foundation.inputs.cross_attention import CrossAttention
from labkit.foundation.inputs.text import Decoding, Prompt, TextInput
from labkit.foundation.models.model import Model
from labkit.foundation.request.options import Options
from labkit.textbook.device import put, synchronize
from labkit.textbook.loop import Listener
from labkit.textbook.passes import Pass
from labkit.textbook.row import Row

STATES_PER_PASS = {"cpu": 1024, "mps": 4096, "cuda": 16384}
Encode = Callable[[Model, Sequence[Any]], list[torch.Tensor]]  # one [length, hidden] tensor for each input


class EncodedText(TextInput):
    name = "text, through an encoder"
    cross_attends = True
    cannot_pack = "it has cross-attention"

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

    def reader(self) -> CrossAttention:
        return CrossAttention(self.model)

    @staticmethod
    def encode(model: Model, inputs: Sequence[Any]) -> list[torch.Tensor]:
        longest, pad = max(map(len, inputs)), model.pad_id
        ids = put([[*row, *[pad] * (longest - len(row))] for row in inputs], model.device)
        mask = put([[1] * len(row) + [0] * (longest - len(row)) for row in inputs], model.device)
        states = model.hf.get_encoder()(input_ids=ids, attention_mask=mask)[0]
        return [state[: len(row)] for state, row in zip(states, inputs, strict=True)]

    def listeners(
        self, prompts: list[Prompt], options: Options, target: Decoding, draft: Decoding | None, notes: list[str]
    ) -> list[Listener]:
        readers = [Hearer(target, encoder=target)]
        if draft:
            has_encoder = draft.call.hf.config.is_encoder_decoder
            if options.share_encoder and (not has_encoder or same_encoder(target.call.hf, draft.call.hf)):
                notes.append("The draft reuses the output of the target's encoder.")
                readers.append(Hearer(draft, encoder=None))
            else:
                readers.append(Hearer(draft, encoder=draft if has_encoder else target))
        return [Sources([prompt.source for prompt in prompts], readers, self.encode)]

    def prompt_ids(self, prompt: Prompt, row: Row) -> list[int]:
        return prompt.source


@dataclass(frozen=True)
class Hearer:
    """A decoder, and whose encoder it gets its states from."""

    decoder: Decoding
    encoder: Decoding | None  # None: it reuses the target's states

    @property
    def cross_attention(self) -> CrossAttention:
        assert isinstance(self.decoder.call.reader, CrossAttention)
        return self.decoder.call.reader


@dataclass(frozen=True)
class Sources(Listener):
    """The inputs are encoded when their row begins, and dropped when it leaves."""

    inputs: list[Any]
    hearers: list[Hearer]  # the target first
    run_encoder: Encode

    def begin(self, rows: list[Row]) -> None:
        room = STATES_PER_PASS.get(self.hearers[0].decoder.call.device.type, 1024)
        size = max(1, room // max(row.source_length for row in rows))
        for first in range(0, len(rows), size):
            self.encode(rows[first : first + size])

    def encode(self, rows: list[Row]) -> None:
        numbers = [row.index for row in rows]
        states: list[torch.Tensor] = []
        for hearer in self.hearers:
            if hearer.encoder:  # or else it keeps the states that the target's encoder has just made
                states = self.encoder_pass(hearer.encoder, hearer.decoder.runner.role, numbers)
            hearer.cross_attention.take(numbers, states)

    def encoder_pass(self, encoder: Decoding, role: str, numbers: list[int]) -> list[torch.Tensor]:
        inputs, call, clock = [self.inputs[number] for number in numbers], encoder.call, encoder.runner.clock
        step = Pass([], "padded", "encoder" if role == "target" else "draft encoder", encoded=numbers)
        step.started = clock.now()
        with call.loan(call.kernels(sum(map(len, inputs)))):
            states = self.run_encoder(call.reader.model, inputs)
        synchronize(call.device)
        step.seconds = clock.now() - step.started
        encoder.runner.trace.append(step)
        return states

    def leave(self, row: Row) -> None:
        for hearer in self.hearers:
            hearer.cross_attention.forget(row.index)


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
