"""One row for each prompt, carrying its own settings, so that they stay with it in any batch."""

import secrets
from collections import Counter
from typing import Any

from labkit.engine.options import MODELS_OWN, Options
from labkit.engine.row import Row
from labkit.engine.speech import Speech
from labkit.engine.text import Text
from labkit.errors import LabkitError
from labkit.models import traits
from labkit.models.model import Model

DEFAULT_NEW_TOKENS = 64


def make_rows(model: Model, inputs: list[Any], options: Options, speech: Speech | None) -> list[Row]:
    o, count = options, len(inputs)
    prompts, lengths = inputs, [0] * count
    if model._cross_attends:  # the prompt goes to the encoder, and the decoder starts from a token of its own
        prompts = [speech.prompt if speech else [_start_token(model)]] * count
        lengths = [model._config.max_source_positions if speech else len(ids) for ids in inputs]
    _fill_in_defaults(model, o, max(map(len, prompts), default=0))
    names = ("max_new_tokens", "stop", "stop_when", "temperature", "seed", "arrivals")
    settings = zip(*(o.per_row(name, count) for name in names), strict=True)
    rows: list[Row] = []
    repeats: Counter[tuple[object, int]] = Counter()
    for index, (limit, stops, stop_when, temperature, seed, arrival) in enumerate(settings):
        ids, source = prompts[index], inputs[index]
        row = Row(index, ids.copy(), len(ids), limit, o.eos_token_id, stop_when, temperature or 0.0)
        row.arrival, row.source_length = arrival or 0.0, lengths[index]
        if temperature:
            # Keyed by the prompt, not by its place in the list. Copies of a prompt get streams of their own.
            key = (secrets.token_hex() if seed is None else seed, hash(tuple(source[:: len(source) // 9999 + 1])))
            row.seed = f"{key} {repeats[key]}"
            repeats[key] += 1
        row.text = Text(model.tokenizer, model._special_ids, stops)
        row.text.follow(ids)
        row.finish_reason = None if limit else "length"
        rows.append(row)
    return rows


def _fill_in_defaults(model: Model, o: Options, longest_prompt: int) -> None:
    if o.max_new_tokens is None:
        room = (traits.context_limit(model._config)[0] or 1 << 30) - longest_prompt
        o.max_new_tokens = max(1, room if model._hears else min(room, DEFAULT_NEW_TOKENS))
    eos = model._eos_ids if o.eos_token_id == MODELS_OWN else o.eos_token_id
    o.eos_token_id = [token for token in (eos if isinstance(eos, list) else [eos]) if token is not None]
    if o.temperature is None:
        o.temperature = 1.0 if o.top_k or o.top_p else 0.0


def _start_token(model: Model) -> int:
    for config in (model.hf.generation_config, model._config):
        if (token := getattr(config, "decoder_start_token_id", None)) is not None:
            return token
    raise LabkitError(f"{model.name} names no decoder_start_token_id. Set it in its generation config.")
