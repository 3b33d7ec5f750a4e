"""Whisper's decoder prompt, its language, and the tokens that it must not say."""

import torch
from transformers.models.whisper.tokenization_whisper import TO_LANGUAGE_CODE

from labkit.devices import put
from labkit.engine.options import Options
from labkit.engine.row import Row
from labkit.errors import LabkitError, unknown
from labkit.models.model import Model
from labkit.passes.runner import Runner


class Speech:
    def __init__(self, model: Model, options: Options) -> None:
        config, self.device = model.hf.generation_config, model.device
        self.languages: dict[str, int] = getattr(config, "lang_to_id", None) or {}
        self.prompt = [config.decoder_start_token_id]  # then language, task and "no timestamps", once each
        self.detects = False
        if self.languages and getattr(config, "is_multilingual", True):
            self.detects = options.language is None
            self.prompt.append(self._language_id(options.language))
            if tasks := getattr(config, "task_to_id", None):
                self.prompt.append(tasks[options.task or "transcribe"])
        elif options.language not in (None, "en", "english") or options.task == "translate":
            raise LabkitError(f"{model.name} only transcribes English. Leave out language and task.")
        if (no_timestamps := getattr(config, "no_timestamps_token_id", None)) is not None:
            self.prompt.append(no_timestamps)
        never = [token for token in config.suppress_tokens or [] if token < model._vocabulary_size]
        not_first = [token for token in config.begin_suppress_tokens or [] if token < model._vocabulary_size]
        self.never, self.not_first = put(never, self.device), put(never + not_first, self.device)

    def suppress(self, history: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        """A logits processor. It goes by the history's length, so a draft round cannot fool it about "first"."""
        banned = self.not_first if history.shape[1] == len(self.prompt) else self.never
        return scores.index_fill(1, banned.to(scores.device), -torch.inf)

    def detect_language(self, runner: Runner, rows: list[Row]) -> None:
        """The language is the model's prediction after the start token, among the language tokens."""
        if self.detects and rows:
            ids = put(sorted(self.languages.values()), self.device)
            feeds, lanes = [row.feed(1, logits=1) for row in rows], [row.lane for row in rows]
            found = runner.run(feeds, lanes, lambda logits: ids[logits[:, ids].argmax(-1, keepdim=True)])
            for row, (token,) in zip(rows, found, strict=True):
                row.tokens[1] = int(token)

    def _language_id(self, language: str | None) -> int:
        if language is None:
            return min(self.languages.values())  # holds the place until the language is detected
        code = language.lower().strip("<|>")
        token = f"<|{TO_LANGUAGE_CODE.get(code, code)}|>"
        if token not in self.languages:
            raise unknown(
                "language", language, [n for n, c in TO_LANGUAGE_CODE.items() if f"<|{c}|>" in self.languages]
            )
        return self.languages[token]
