"""Whisper: its audio, read without FFmpeg; its decoder's prompt and language; and the tokens that it must not say."""

import io
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import soundfile
import soxr
import torch
from transformers import WhisperFeatureExtractor
from transformers.models.whisper.tokenization_whisper import TO_LANGUAGE_CODE

from labkit.errors import LabkitError, unknown
from labkit.foundation.files import existing_path
from labkit.foundation.inputs.adapter import Prompt
from labkit.foundation.inputs.encoder import EncodedText
from labkit.foundation.models.model import Model
from labkit.foundation.models.runner import TransformersRunner
from labkit.foundation.options import Options
from labkit.textbook.device import put
from labkit.textbook.loop import Listener
from labkit.textbook.passes import ModelRunner
from labkit.textbook.row import Row, SamplePoint
from labkit.textbook.sampling import BatchProcessor

MAX_CHANNELS = 8
LOUDEST = 64  # floats overshoot 1 by a little. Past this, they are int16 samples that were only cast
INT16 = 2.0**15


def read_audio(audio: Any, rate: int, longest: float = 30.0) -> np.ndarray:
    """A path, an array at `rate`, a pair (array, its rate), or {"array": ..., "sampling_rate": ...}."""
    name, own_rate = "The audio", rate
    if isinstance(audio, Mapping) and "audio" in audio:  # a whole row of a data set
        audio = audio["audio"]
    if isinstance(audio, str | Path):
        name = Path(audio).name
        audio, own_rate = _read_file(existing_path(audio), name, longest)
    elif hasattr(audio, "get_all_samples"):  # a row of a `datasets` audio column
        samples = audio.get_all_samples()
        audio, own_rate = samples.data, samples.sample_rate
    elif isinstance(audio, Mapping) and "array" not in audio and audio.get("bytes"):  # the same, undecoded
        audio, own_rate = _read_file(audio["bytes"], name, longest)
    elif isinstance(audio, Mapping) and audio.keys() == {"bytes", "path"}:
        return read_audio(audio["path"], rate, longest)
    elif isinstance(audio, Mapping) and {"array", "sampling_rate"} <= audio.keys():
        audio, own_rate = audio["array"], audio["sampling_rate"]
    elif isinstance(audio, tuple) and len(audio) == 2 and np.ndim(audio[1]) == 0:
        audio, own_rate = audio
    if not isinstance(own_rate, int | float | np.number) or not own_rate >= 1:
        raise LabkitError(f"The sample rate must be a positive number, not {own_rate!r}.")
    wave = _mono(audio.detach().cpu().numpy() if hasattr(audio, "detach") else audio, name)
    _check_length(name, len(wave) / own_rate, longest)
    return wave if own_rate == rate else soxr.resample(wave, own_rate, rate)


def _read_file(source: Path | bytes, name: str, longest: float) -> tuple[np.ndarray, int]:
    try:
        with (
            source.open("rb") if isinstance(source, Path) else io.BytesIO(source) as raw,
            soundfile.SoundFile(raw) as file,
        ):
            _check_length(name, file.frames / file.samplerate, longest)
            return file.read(dtype="float32"), file.samplerate
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", error)
        raise LabkitError(f"Cannot read the audio file {str(source)!r:.200}: {cause}. Check the path.") from None
    except soundfile.SoundFileError:
        raise LabkitError(f"{name} is corrupt, or is not WAV, FLAC, OGG or MP3 audio. Convert it to WAV.") from None


def _mono(audio: Any, name: str) -> np.ndarray:
    try:
        wave = np.asarray(audio)
    except ValueError:  # ragged
        wave = np.empty(0)
    if wave.dtype.kind not in "fiu" or wave.ndim not in (1, 2) or not wave.size or not np.isfinite(wave).all():
        raise LabkitError(f"{name} must hold finite samples, as [samples] or [samples, channels], in a list of clips.")
    if wave.dtype.kind != "f":  # PCM, as other readers return it
        if wave.dtype.itemsize > 4:
            raise LabkitError(f"{name} holds whole numbers of unknown scale. Pass floats from -1 to 1, or int16.")
        half = 2.0 ** (8 * wave.dtype.itemsize - 1)
        wave = (wave - half * (wave.dtype.kind == "u")) / half
    elif (peak := float(np.abs(wave).max())) > LOUDEST:
        if peak > 2 * INT16:
            raise LabkitError(f"{name} has samples up to {peak:.3g}, on an unknown scale. Pass floats from -1 to 1.")
        wave = wave / INT16
    if wave.ndim == 2:
        if min(wave.shape) > MAX_CHANNELS:
            raise LabkitError(f"{name} has shape {wave.shape}, which is no waveform. Pass samples, not features.")
        wave = wave.mean(axis=int(np.argmin(wave.shape)))
    return np.ascontiguousarray(wave, dtype=np.float32)


def _check_length(name: str, seconds: float, longest: float) -> None:
    if seconds > longest:
        raise LabkitError(f"{name} lasts {seconds:.2f} s, and Whisper hears {longest:g} s at most. Split it at pauses.")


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

    def forced(self, options: Options) -> dict[int, int]:
        """Older checkpoints give the prompt as ids, by their place. A language or a task by name overrides them all."""
        if self.languages and (options.language or options.task or self.setting("language") or self.setting("task")):
            return {}
        pairs = self.setting("forced_decoder_ids") or getattr(self.model.config, "forced_decoder_ids", None) or []
        return {place: token for place, token in pairs if token is not None}

    def decoder_prompt(self, options: Options) -> list[int]:
        """As transformers makes it: the start, then the language, the task and "no timestamps"."""
        tokens, is_english = self.forced(options), options.language in (None, "en", "english")
        if self.languages:
            language = self.language_id(options)
            tokens[1] = min(self.languages.values()) if language is None else language  # until it is detected
            task = options.task or self.setting("task")
            if (tasks := self.setting("task_to_id")) and (task or options.language or self.setting("language")):
                tokens[2] = tasks[task or "transcribe"]
        elif not is_english or options.task == "translate" or (len(tokens) > 1 and (options.language or options.task)):
            raise LabkitError(
                f"{self.model.name} only transcribes English, or is too old to list its languages. "
                "Leave out language and task."
            )
        ids = [self.start_token(), *(tokens[place] for place in sorted(tokens))]
        no_timestamps = self.setting("no_timestamps_token_id")
        return ids if no_timestamps in (None, ids[-1]) else [*ids, no_timestamps]

    def language_id(self, options: Options) -> int | None:
        """None if it has to be detected."""
        language = options.language or self.setting("language")
        if language is None:
            return self.forced(options).get(1)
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
