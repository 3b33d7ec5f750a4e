"""Run a batch as the user would, and each of its rows alone."""

from typing import Any

import torch
from transformers import DynamicCache

from labkit.debugging.batch_inputs import copy_of
from labkit.debugging.batch_report import Report
from labkit.errors import LabkitError
from labkit.foundation.models import traits
from labkit.foundation.models.model import Model
from labkit.foundation.models.patch import Patch
from labkit.foundation.results.compare import ROUNDING


@torch.inference_mode()
def compare_with_alone(report: Report, model: Model, pass_positions: bool, cache: Any) -> None:
    known = report.ids[report.ids >= 0].unique().tolist()
    if max(known, default=0) >= model.vocabulary_size or (report.ids[:, report.cached :] < 0).any():
        raise LabkitError(f"An id is outside the vocabulary (0 to {model.vocabulary_size - 1}). Check the tokenizer.")
    limit = traits.context_limit(model.config)[0] or 1 << 30
    if model.tokenizer:
        report.labels = {token: model.tokenizer.decode([token]) for token in known}
    if (report.ids < 0).any():
        report.alone = ["To compare each row with the row alone, also pass cached_ids."]
    elif report.problems.keys() & {"mask_values", "mask_shape", "positions_shape", "empty_row", "cache_rows"}:
        report.alone = ["The model cannot run this batch as it is, so nothing was compared."]
    elif report.positions[report.own].min() < 0 or report.positions.max() >= limit:
        report.alone = [f"A position is outside the model's range (0 to {limit - 1}), so nothing was compared."]
    else:
        with Patch(model).applied():
            _compare(report, model, pass_positions, cache)


def _compare(report: Report, model: Model, pass_positions: bool, given: Any) -> None:
    """This calls the plain transformers model, as the user's code does, and not our engine."""

    def next_logprobs(
        ids: torch.Tensor, mask: torch.Tensor, positions: torch.Tensor | None, cache: Any
    ) -> torch.Tensor:
        inputs = {"input_ids": ids.to(model.device), "attention_mask": mask.long().to(model.device)}
        if positions is not None and "position_ids" in model.arguments:
            inputs["position_ids"] = positions.clamp(min=0).to(model.device)
        spelled = {"cache" if "cache" in model.arguments else "past_key_values": cache, "use_cache": cache is not None}
        return model.hf(**inputs, **spelled).logits[:, -1].float().log_softmax(-1)

    cached = report.cached
    is_filled = given is not None and given.get_seq_length() == cached
    cache = copy_of(given) if is_filled else DynamicCache()
    if cached and not is_filled:
        next_logprobs(report.ids[:, :cached], report.mask[:, :cached], report.ranks[:, :cached], cache)
    positions = report.positions[:, cached:] if pass_positions else None
    for row, batched in enumerate(next_logprobs(report.ids[:, cached:], report.mask, positions, cache)):
        own = report.ids[row][report.own[row]][None]
        alone = next_logprobs(own, torch.ones_like(own), None, None)[0]
        ours, right = int(batched.argmax()), int(alone.argmax())
        drift = float((batched - alone)[alone.topk(min(5, len(alone))).indices].abs().max())
        tolerance = max(ROUNDING, 64 * torch.finfo(model.dtype).eps)
        report.agrees.append(ours == right and drift < tolerance)
        shown, wanted = (repr(model.tokenizer.decode([t])) if model.tokenizer else str(t) for t in (ours, right))
        token = f"the same next token, {shown}" if ours == right else f"next token {shown}, but alone {wanted}"
        report.alone.append(
            f"Row {row}: {token}; drift {f'under {tolerance:.2g}' if drift < tolerance else f'{drift:.2g}'}"
        )
