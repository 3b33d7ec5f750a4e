"""`labkit.check_batch`: one call of a model, held to the rules that `watch` holds every call to."""

from collections.abc import Mapping
from copy import deepcopy
from dataclasses import dataclass
from numbers import Integral
from typing import Any

import numpy as np
import torch
from transformers import DynamicCache

from labkit.debugging.alone import compare_with_alone
from labkit.debugging.blame import gather
from labkit.debugging.calls import CACHES, HARMLESS, UNDERSTOOD, ForwardCall, ModelFacts, cache_in, facts_of, read_call
from labkit.debugging.problems import numbered
from labkit.debugging.records import RecordedInputs, SeenPass, Suspicion
from labkit.debugging.tracker import Tracker
from labkit.debugging.vectors import UNKNOWN
from labkit.errors import LabkitError, describe, unknown
from labkit.foundation.inputs.adapter import InputAdapter
from labkit.foundation.models.patch import Patch

OTHER_INPUTS = ("use_cache", "return_dict", "output_attentions", "output_hidden_states", "token_type_ids")
MEDIA = ("pixel_values", "pixel_attention_mask", "image_grid_thw", "image_sizes", "encoder_hidden_states")
NO_MODEL = "the logits. To compare each row with the row alone, pass the model"
ONE_TOKEN = "each row is one token, with no cache. If it continues a text, the cache was dropped"
OWN = ("cached_length", "model", "cached_ids", "pad_token_id", "window")


@dataclass(repr=False)
class BatchReport:
    """It shows itself as text and a picture."""

    problems: dict[str, str]  # a short name -> what is wrong, and the fix
    tracker: Tracker

    @property
    def ok(self) -> bool:
        """Nothing is wrong, and all was checked: the mask and the positions, and the logits if there is a model."""
        return not self.problems and self.tracker.doubts.keys() <= {NO_MODEL, ONE_TOKEN}

    def __repr__(self) -> str:
        lines = [f"- {problem}" for problem in self.problems.values()]
        if self.ok:
            alone = " Every row's logits are those of the row alone." * self.tracker.compared
            lines = [f"Found nothing wrong with the mask or positions.{alone}"]
        elif not lines:
            lines = ["No verdict: not everything could be checked."]
        return "\n".join([*lines, *(f"Not checked: {reason}." for reason in self.tracker.doubts)])

    def _ipython_display_(self) -> None:
        from IPython.display import display

        from labkit.debugging.picture import draw_seen

        print(self)
        display(draw_seen(self.tracker.facts, self.tracker.passes[0], 0))


def check_batch(
    input_ids: Any = None,
    attention_mask: Any = None,
    position_ids: Any = None,
    cached_length: int = 0,
    *,
    model: Any = None,
    cached_ids: Any = None,
    pad_token_id: int | None = None,
    window: int | None = None,
    **inputs: Any,
) -> BatchReport:
    """Draw a batch and name what is wrong with it. It takes what the model takes: `check_batch(**inputs)`.

    With `model`, each row is also compared with the row alone. If there is a cache, that needs `cached_ids`: the
    tokens in it, as one row or one for each. The cache is left as it is. To check a whole loop, use `labkit.watch`.
    """
    if not all(isinstance(number, Integral) and int(number) >= 0 for number in (cached_length, window or 0)):
        raise LabkitError(f"cached_length and window must be whole numbers, not {cached_length!r} and {window!r}.")
    facts = facts_of(model, None, pad_token_id)
    facts.window = window or facts.window
    inputs |= {"input_ids": input_ids, "attention_mask": attention_mask, "position_ids": position_ids}
    inputs = _checked(inputs | dict(input_ids) if isinstance(input_ids, Mapping) else inputs, facts)
    call = read_call(facts, inputs)
    rows = len(call.ids)

    lengths = {call.past, cached_length} - {0}
    if cached_ids is not None:
        call.cached_ids = _table("cached_ids", cached_ids, rows).long().numpy()
        lengths.add(call.cached_ids.shape[1])
    if len(lengths) > 1:
        raise LabkitError(f"The cache, cached_length and cached_ids disagree: {sorted(lengths)} columns. Fix one.")
    call.past = max(lengths, default=0)
    if call.cached_ids is None:
        call.cached_ids = np.full((rows, call.past), UNKNOWN)
    if not model:
        call.opaque = NO_MODEL
    elif call.past and cached_ids is None:
        call.opaque = "the logits. To compare each row with the row alone, also pass cached_ids"
    elif media := inputs.keys() & {*MEDIA}:
        call.opaque, facts.placeholder = f"the logits, which depend on {min(media)}. labkit.watch follows images", None
    call.opaque = call.opaque or _run(facts, call, inputs)

    tracker = Tracker(facts)
    pass_ = tracker.follow(call)
    tracker.edition = facts.edition()
    compare_with_alone(tracker)
    _add_suspicions(pass_, width=0 if call.mask is None or call.static_slots else call.mask.shape[-1])
    if pass_.columns == 1:
        tracker.doubts[ONE_TOKEN].add(0)
    problems = {
        each.name: " ".join(filter(None, [f"{numbered('Row', each.rows)}: {each.mistake}.", each.effect, each.fix]))
        for each in gather(tracker)
    }
    return BatchReport(problems, tracker)


def _checked(inputs: dict[str, Any], facts: ModelFacts) -> dict[str, Any]:
    """Without those that are None, and with tensors in the place of lists."""
    inputs = {name: value for name, value in inputs.items() if value is not None}
    known = {*UNDERSTOOD, *HARMLESS, *CACHES, *OTHER_INPUTS, *MEDIA, *OWN, *getattr(facts.model, "arguments", ())}
    for name in inputs.keys() - known:
        raise unknown("input", name, sorted(known))
    if (cache := cache_in(inputs)) is not None and not hasattr(cache, "get_seq_length"):
        raise LabkitError(f"The cache must be a transformers Cache, not a {type(cache).__name__}.")
    if ("input_ids" in inputs) == (getattr(inputs.get("inputs_embeds"), "ndim", 0) == 3):
        raise LabkitError("Give either input_ids, or inputs_embeds as a tensor [rows, columns, hidden size].")
    if "input_ids" in inputs:
        inputs["input_ids"] = _table("input_ids", inputs["input_ids"]).long()
    rows, fed = inputs["input_ids" if "input_ids" in inputs else "inputs_embeds"].shape[:2]
    for name in inputs.keys() & {"attention_mask", "position_ids"}:
        if not isinstance(inputs[name], dict) and getattr(inputs[name], "ndim", 2) != 4:
            inputs[name] = _table(name, inputs[name], rows)
        elif torch.is_tensor(full := inputs[name]) and (len(full) not in (1, rows) or full.shape[2] not in (1, fed)):
            raise LabkitError(f"{name} has shape {list(inputs[name].shape)}. Expected [{rows}, 1, {fed}, columns].")
    inputs.pop("token_type_ids", None)  # a tokenizer's, which a decoder does not read
    return inputs


def _table(name: str, values: Any, rows: int | None = None) -> torch.Tensor:
    try:
        table = torch.atleast_2d(torch.as_tensor(values)).cpu()
    except (TypeError, ValueError, RuntimeError):
        raise LabkitError(f"{name} must be a rectangle of numbers, [rows, columns]. Pad its rows first.") from None
    if table.ndim != 2 or not table.numel() or (rows and len(table) not in (1, rows)):
        raise LabkitError(f"{name} has shape {list(table.shape)}. Expected [{rows or 'rows'}, columns].")
    return table.expand(rows or len(table), -1)


@torch.inference_mode()
def _run(facts: ModelFacts, call: ForwardCall, inputs: dict[str, Any]) -> str:
    """Note the logits of the plain transformers model in `call`, or return why there are none."""
    model, cached = facts.model, torch.as_tensor(call.cached_ids)
    ids = torch.cat([cached, inputs.get("input_ids", cached.new_zeros(len(cached), 1))], dim=1)
    if ids.min() < 0 or ids.max() >= model.vocabulary_size:
        raise LabkitError(f"An id is outside the vocabulary (0 to {model.vocabulary_size - 1}). Check the tokenizer.")
    if call.positions is not None and call.positions.max() >= facts.limit:
        return f"a position is past the model's limit of {facts.limit}"

    def logits(ids: Any, mask: Any, positions: Any, cache: Any) -> torch.Tensor:
        given = {"input_ids" if ids.ndim == 2 else "inputs_embeds": ids, "attention_mask": mask}
        if positions is not None and "position_ids" in model.arguments:
            given["position_ids"] = positions.long().clamp(min=0)
        given = {name: value.to(model.device) if torch.is_tensor(value) else value for name, value in given.items()}
        return model.hf(**InputAdapter(model).spelled(given | {"cache": cache}), use_cache=True).logits

    mask, cache = inputs.get("attention_mask"), _copy_of(cache_in(inputs))
    try:
        with Patch(model).applied():
            if call.past and not (cache and cache.get_seq_length()):
                cache, seen = DynamicCache(config=model.config), torch.ones_like(cached)
                if call.mask is not None:
                    seen = torch.as_tensor(call.mask if call.mask_width else call.mask.any(1))[:, : call.past].long()
                logits(cached, seen, seen.cumsum(1) - 1, cache)
            call.note_logits(
                logits(inputs.get("input_ids", inputs.get("inputs_embeds")), mask, inputs.get("position_ids"), cache)
            )
    except Exception as error:  # whatever the model raises is the answer
        return f"the model cannot run this batch: {describe(error)}"
    call.rounding = facts.rounding()
    return ""


def _copy_of(cache: Any) -> Any:
    """deepcopy refuses the tensors of a pass that ran with gradients."""
    held = (value for layer in getattr(cache, "layers", ()) for value in vars(layer).values())
    parts = (part for value in held for part in (value.values() if isinstance(value, dict) else [value]))
    return deepcopy(cache, {id(part): part.detach().clone() for part in parts if isinstance(part, torch.Tensor)})


def _add_suspicions(pass_: SeenPass, width: int) -> None:
    """`watch` learns these from the passes around one. A lone batch is taken to be read at its last column."""
    for record in pass_.records:
        found = [each._replace(certain=each.certain or record.drift is None) for each in record.suspicions]
        if not record.count:
            found.append(Suspicion("mask_hides_fed", {}, in_logits=False))
        elif not RecordedInputs.of(record).real[-1] and not record.has("right_padding"):
            found.append(Suspicion("right_padding", {}, in_logits=False))
        if width > pass_.columns:
            found = [Suspicion("mask_too_long", {"given": width, "needed": pass_.columns}, in_logits=False)]
        record.suspicions = tuple(found)
