"""One row for each prompt, carrying its own settings, so that they stay with it in any batch."""

import secrets
from collections import Counter

import torch
from transformers import PrefixConstrainedLogitsProcessor, RepetitionPenaltyLogitsProcessor

from labkit.foundation.inputs.text import Prompt, TextInput
from labkit.foundation.models import traits
from labkit.foundation.request.option_values import MODELS_OWN
from labkit.foundation.request.options import Options
from labkit.textbook.detokenizer import Text
from labkit.textbook.row import Processor, Row

COLDEST, HOTTEST = 1e-30, 1e30  # past these, float32 cannot divide by a temperature


def row_defaults(kind: TextInput, prompts: list[Prompt], options: Options) -> dict[str, object]:
    """Values for the options about single rows that the caller left open."""
    model, limit, temperature = kind.model, options.max_new_tokens, options.temperature
    if limit is None:
        context = traits.context_limit(model.config)[0] or 1 << 30
        limit = max(
            1, kind.default_new_tokens(context - max((len(each.ids) - each.front for each in prompts), default=0))
        )
    if temperature is None:
        temperature = 1.0 if options.top_k or options.top_p else 0.0
    eos = model.eos_ids if options.eos_token_id == MODELS_OWN else options.eos_token_id
    eos_ids = [token for token in (eos if isinstance(eos, list) else [eos]) if token is not None]
    return {"max_new_tokens": limit, "temperature": temperature, "eos_token_id": eos_ids}


def make_rows(kind: TextInput, prompts: list[Prompt], options: Options) -> list[Row]:
    """`options` has been filled in with `row_defaults`."""
    names = ("max_new_tokens", "stop", "stop_when", "temperature", "seed", "arrivals")
    settings = zip(prompts, *(options.per_row(name, len(prompts)) for name in names), strict=True)
    own, special_ids = _processors(kind, options), kind.model.special_ids
    rows: list[Row] = []
    repeats: Counter[tuple[object, int]] = Counter()
    for index, (prompt, limit, stops, stop_when, temperature, seed, arrival) in enumerate(settings):
        row = Row(
            index,
            prompt.ids.copy(),
            len(prompt.ids),
            limit=limit,
            eos_ids=options.eos_token_id,
            stop_when=stop_when,
            processors=[*own, *(_for_row(processor, index, prompt.front) for processor in options.logits_processors)],
            temperature=min(temperature, HOTTEST) if (temperature or 0) > COLDEST else 0.0,
            arrival=arrival or 0.0,
            source_length=prompt.source_length,
            text=Text(kind.model.tokenizer, special_ids, stops),
            finish_reason=None if limit else "length",
        )
        row.text.follow(kind.prompt_ids(prompt, row) if prompt.photos else prompt.ids)
        if row.temperature:
            # Keyed by the prompt, not by its place in the list. Copies of a prompt get streams of their own.
            given = prompt.ids if prompt.source is None else prompt.source
            key = (secrets.token_hex() if seed is None else seed, hash(tuple(given[:: len(given) // 9999 + 1])))
            row.seed = f"{key} {repeats[key]}"
            repeats[key] += 1
        rows.append(row)
    return rows


def _processors(kind: TextInput, options: Options) -> list[Processor]:
    penalty = options.repetition_penalty
    penalties = [RepetitionPenaltyLogitsProcessor(float(penalty))] if penalty not in (None, 1) else []
    return [*penalties, *kind.processors(options)]


def _for_row(processor: Processor, index: int, front: int) -> Processor:
    if isinstance(processor, PrefixConstrainedLogitsProcessor):
        # It counts prompts and beams by their place in a batch, and ours hand it one row at a time.
        allowed = processor._prefix_allowed_tokens_fn
        processor = PrefixConstrainedLogitsProcessor(lambda _, history: allowed(index, history), num_beams=1)
    if not front:
        return processor

    def on_the_text(history: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        return processor(history[:, front:], scores)

    on_the_text.__name__ = getattr(processor, "__name__", type(processor).__name__)  # for error messages
    return on_the_text
