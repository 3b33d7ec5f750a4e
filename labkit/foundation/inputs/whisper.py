"""Whisper: its audio, its decoder's prompt and language, and the tokens that it must not say."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from transformers import WhisperFeatureExtractor
from transformers.models.whisper.tokenization_whisper import TO_LANGUAGE_CODE

from labkit.errors import LabkitError, unknown
from labkit.foundation.inputs.adapter import Prompt
from labkit.foundation.inputs.audio import read_audio
from labkit.foundation.inputs.encoder import EncodedText
from labkit.foundation.models.model import Model
from labkit.foundation.models.runner import TransformersRunner
from labkit.foundation.options import Options
from labkit.textbook.device import put
from labkit.textbook.loop import Listener
from labkit.textbook.passes import ModelRunner
from labkit.textbook.row import Row, SamplePoint
from labkit.textbook.sampling import BatchProcessor

SAMPLE_RATE = 16_000
SAMPLES_PER_STATE = 320  # the encoder makes one state of every 20 ms


class Speech(EncodedText):
    name = "speech"
    applied = ("suppress_tokens", "begin_suppress_tokens", "max_length")

    def check(self, options: Options) -> None:
        if not self.model.hf.config.is_encoder_decoder:
            raise LabkitError(
                f"{self.model.name} is a Whisper decoder without an encoder. Use it as the draft of a whole one."
            )
        self.check_decoder_options(options)

    def check_draft(self, draft: Model) -> None:
        if not draft.hf.config.is_encoder_decoder and draft.config.d_model != self.model.config.d_model:
            raise LabkitError(f"The decoder {draft.name} was made for another encoder's width. Pick another draft.")

    def read(self, prompts: list[Any], options: Options) -> list[Prompt]:
        states, ids = self.model.config.max_source_positions, self.decoder_prompt(options)
        longest = states * SAMPLES_PER_STATE / SAMPLE_RATE
        return [Prompt(ids, read_audio(prompt, SAMPLE_RATE, longest), states) for prompt in prompts]

    def default_new_tokens(self, room: int) -> int:
        return room

    def processors(self, options: Options) -> list[BatchProcessor]:
        config, size = self.model.hf.generation_config, self.model.vocabulary_size
        never = [token for token in config.suppress_tokens or [] if token < size]
        not_first = [token for token in config.begin_suppress_tokens or [] if token < size]
        device = self.model.device
        return [Suppression(put(never, device), put(never + not_first, device))]

    def encode(self, inputs: Sequence[Any]) -> list[torch.Tensor]:
        model = self.model
        extractor = WhisperFeatureExtractor(feature_size=model.config.num_mel_bins)
        samples = model.config.max_source_positions * SAMPLES_PER_STATE
        with torch.device("cpu"):
            features = extractor(list(inputs), sampling_rate=SAMPLE_RATE, max_length=samples, return_tensors="pt")
        return list(model.hf.get_encoder()(features.input_features.to(model.device, model.dtype))[0])

    def listeners(
        self, prompts: list[Prompt], options: Options, runners: list[TransformersRunner], notes: list[str]
    ) -> list[Listener]:
        listeners = super().listeners(prompts, options, runners, notes)
        if self.languages and self.language_id(options) is None:
            listeners.append(LanguageDetection(runners[0], put(sorted(self.languages.values()), self.model.device)))
        return listeners

    def prompt_ids(self, prompt: Prompt, row: Row) -> list[int]:
        return row.tokens[: row.prompt_length]

    @property
    def languages(self) -> dict[str, int]:
        """Empty for a model that knows only English."""
        return (self.setting("lang_to_id") or {}) if self.setting("is_multilingual") is not False else {}

    def setting(self, name: str) -> Any:
        return getattr(self.model.hf.generation_config, name, None)

    def forced(self, place: int, allowed: dict[str, int]) -> int | None:
        """Older checkpoints name their language and task as ids, by their place in the prompt."""
        token = dict(self.setting("forced_decoder_ids") or []).get(place)
        return token if token in allowed.values() else None

    def decoder_prompt(self, options: Options) -> list[int]:
        """The start, then the language, the task and "no timestamps", once each."""
        ids = [self.start_token()]
        if self.languages:
            language = self.language_id(options)
            ids.append(min(self.languages.values()) if language is None else language)  # until it is detected
            if tasks := self.setting("task_to_id"):
                task = options.task or self.setting("task")
                ids.append(tasks[task] if task else self.forced(2, tasks) or tasks["transcribe"])
        elif options.language not in (None, "en", "english") or options.task == "translate":
            raise LabkitError(f"{self.model.name} only transcribes English. Leave out language and task.")
        if (no_timestamps := self.setting("no_timestamps_token_id")) is not None:
            ids.append(no_timestamps)
        return ids

    def language_id(self, options: Options) -> int | None:
        """None if it has to be detected."""
        language = options.language or self.setting("language")
        if language is None:
            return self.forced(1, self.languages)
        code = str(language).lower().strip("<|>")
        token = f"<|{TO_LANGUAGE_CODE.get(code, code)}|>"
        if token not in self.languages:
            known = [name for name, code in TO_LANGUAGE_CODE.items() if f"<|{code}|>" in self.languages]
            raise unknown("language", language, known)
        return self.languages[token]


@dataclass(frozen=True, eq=False)
class Suppression:
    """A logits processor that bans some tokens everywhere, and some more as a reply's first."""

    never: torch.Tensor
    not_first: torch.Tensor

    def __call__(self, points: list[SamplePoint], scores: torch.Tensor) -> torch.Tensor:
        is_first = put([[not (row.output or drafted)] for row, drafted in points], scores.device, torch.bool)
        first, later = (scores.index_fill(1, ids.to(scores.device), -torch.inf) for ids in (self.not_first, self.never))
        return torch.where(is_first, first, later)


@dataclass(frozen=True)
class LanguageDetection(Listener):
    """The language is the model's prediction after the start token, among the language tokens."""

    target: ModelRunner
    language_ids: torch.Tensor

    def begin(self, rows: list[Row]) -> None:
        logits = self.target.run([row.feed(0, 1, logits=1) for row in rows], [row.slot_table for row in rows])
        found = self.language_ids[logits[:, self.language_ids].argmax(-1)].tolist()
        self.target.stop_the_clock()
        for row, token in zip(rows, found, strict=True):
            row.tokens[1] = token
