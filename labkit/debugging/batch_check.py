"""`labkit.check_batch`: look for the usual mistakes in a batch that your own code built."""

from collections.abc import Mapping
from numbers import Integral
from typing import Any

import torch

from labkit.debugging.batch_alone import compare_with_alone
from labkit.debugging.batch_inputs import cache_rows, read_extras, read_full_mask
from labkit.debugging.batch_report import Report
from labkit.errors import LabkitError
from labkit.foundation.models.model import Model
from labkit.foundation.request.backend import adapter_for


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
) -> Report:
    """Draw a batch and name what is wrong with it. It takes what the model takes: `check_batch(**inputs)`.

    With `model`, each row is also compared with the row alone. If there is a cache, that needs `cached_ids`: the
    tokens in it, as one row or one for each. The cache is left as it is. To check a whole loop, use `labkit.watch`.
    """
    if isinstance(input_ids, Mapping):  # what a tokenizer returns
        own = dict(model=model, cached_ids=cached_ids, pad_token_id=pad_token_id, window=window)
        tensors = dict(attention_mask=attention_mask, position_ids=position_ids, cached_length=cached_length)
        return check_batch(**own | tensors | dict(input_ids) | inputs)
    model = Model(model) if isinstance(model, torch.nn.Module) else model
    if model is not None and (not isinstance(model, Model) or adapter_for(model).cross_attends):
        raise LabkitError("model must be a decoder-only labkit.Model or transformers model.")
    if not isinstance(cached_length, int) or cached_length < 0:
        raise LabkitError(f"cached_length must be a whole number, 0 or more, not {cached_length!r}.")
    for name, value in (("pad_token_id", pad_token_id), ("window", window)):
        if value is not None and (not isinstance(value, Integral) or value < 0):
            raise LabkitError(f"{name} must be a whole number, 0 or more, not {value!r}.")
    extras = read_extras(inputs, model)
    if extras.cache is not None and cached_length not in (0, extras.cached_length):
        raise LabkitError(f"The cache holds {extras.cached_length} columns, and cached_length is {cached_length}.")
    cached_length = cached_length or extras.cached_length
    if (input_ids is None) == (extras.embedded is None):
        raise LabkitError("Give either input_ids or inputs_embeds.")
    fed = _table("input_ids", input_ids) if extras.embedded is None else torch.full(extras.embedded, -1)
    rows = len(fed)
    past = torch.full((rows, cached_length), -1) if cached_ids is None else _table("cached_ids", cached_ids, rows)
    if cached_length not in (0, past.shape[1]):
        raise LabkitError(f"cached_ids has {past.shape[1]} columns, and cached_length is {cached_length}. Fix one.")
    ids, cached = torch.cat([past, fed], dim=1), past.shape[1]
    if model:
        window = window or model.window
        pad_token_id = getattr(model.tokenizer, "pad_token_id", None) if pad_token_id is None else pad_token_id
    columns = torch.arange(ids.shape[1]).repeat(rows, 1)
    everything = torch.ones_like(ids, dtype=torch.bool)
    report = Report(ids, everything, everything, columns, cached, window)
    if isinstance(attention_mask, dict):  # one for each kind of layer
        attention_mask = attention_mask.get("full_attention", next(iter(attention_mask.values()), None))
    sight = None
    if isinstance(attention_mask, torch.Tensor) and attention_mask.ndim == 4:
        attention_mask, sight = read_full_mask(attention_mask, fed.shape[1], ids.shape[1])
    elif isinstance(attention_mask, torch.Tensor) and getattr(extras.cache, "is_compileable", False):
        attention_mask = attention_mask[..., : ids.shape[1]]  # a static cache's mask may span its empty slots too
    _check_mask(report, attention_mask, pad_token_id)
    if sight is not None and not _is_plain(report, sight):
        return report
    _check_positions(report, position_ids)
    if cached and cache_rows(extras.cache) not in (0, rows):
        report.problems["cache_rows"] = (
            f"The cache has {cache_rows(extras.cache)} rows, and the batch {rows}. Select or repeat its rows to match."
        )
    if model and extras.not_compared:
        report.alone = [f"A row of ids alone has no {extras.not_compared[0]}, so nothing was compared."]
    elif model:
        compare_with_alone(report, model, position_ids is not None, extras.cache)
    if not cached and fed.shape[1] == 1:
        report.alone.append("Each row is one token, with no cache. If it continues a text, the cache was dropped.")
    return report


def _is_plain(report: Report, sight: torch.Tensor) -> bool:
    """Whether a 4D mask is the causal one, but for pads."""
    if "mask_shape" in report.problems:
        return False
    sight, asking = sight.expand(len(report.ids), -1, -1), report.own[:, report.cached :, None]
    if (ahead := (sight.triu(report.cached + 1) & asking).flatten(1).any(1)).any():
        report.problems["mask_not_causal"] = (
            f"{_rows(ahead)}: tokens see later ones. A 4D mask is booleans, or 0 to look and -inf to hide."
        )
        return False
    causal = torch.ones_like(sight).tril(report.cached) & report.mask[:, None]
    windowed = torch.stack([report.full_mask(row) for row in range(len(sight))])
    if all(((sight != plain) & asking).any() for plain in (causal, windowed)):
        report.problems.clear()
        report.alone = ["Not checked: the 4D mask is not a causal one with pads. labkit.watch follows such masks."]
        return False
    return True


def _table(name: str, values: Any, rows: int | None = None) -> torch.Tensor:
    try:
        table = torch.atleast_2d(torch.as_tensor(values)).cpu()
    except (TypeError, ValueError, RuntimeError):
        raise LabkitError(f"{name} must be a rectangle of numbers, [rows, columns]. Pad its rows first.") from None
    if table.ndim != 2 or not table.numel() or (rows and len(table) not in (1, rows)):
        raise LabkitError(f"{name} has shape {list(table.shape)}. Expected [{rows or 'rows'}, columns].")
    return table.double().clamp(-(2**31), 2**31).long().expand(rows or len(table), -1)  # an additive mask holds -inf


def _rows(flags: torch.Tensor) -> str:
    numbers = flags.nonzero().flatten().tolist()
    listed = ", ".join(map(str, numbers[:8])) + (" and others" if len(numbers) > 8 else "")
    return f"Row {listed}" if len(numbers) == 1 else f"Rows {listed}"


def _check_mask(report: Report, attention_mask: Any, pad: int | None) -> None:
    problems, cached, (rows, width) = report.problems, report.cached, report.ids.shape
    if attention_mask is not None:
        mask = _table("attention_mask", attention_mask, rows)
        if ((mask != 0) & (mask != 1)).any():
            problems["mask_values"] = (
                "The mask holds values other than 0 and 1. A 2D mask is 1 for a token, 0 for a pad."
            )
        elif mask.shape[1] != width:
            problems["mask_shape"] = (
                f"The mask has {mask.shape[1]} columns and needs {width}: {cached} cached, then {width - cached} fed."
            )
            if not cached and mask.shape[1] > width:
                problems["mask_shape"] += " Was the cache dropped? Pass it as you pass it to the model."
            if mask.shape[1] == width - cached:
                report.mask[:, cached:] = mask.bool()
        else:
            report.mask = mask.bool()
    report.own = report.mask.clone()
    # Only pads at either end of the fed tokens count. The same id inside a prompt is often a real EOS.
    is_pad = (report.ids[:, cached:] == (-2 if pad is None else pad)).long()
    at_an_end = (is_pad.cumprod(1) | is_pad.flip(1).cumprod(1).flip(1)).bool()
    unmasked = (at_an_end & report.mask[:, cached:]).any(1) & report.mask[:, cached:].all(1)
    if unmasked.any():
        report.own[:, cached:] &= ~(at_an_end & unmasked[:, None])
        problems["pads_attended"] = (
            f"{_rows(unmasked)}: pads are attended to. Pass an attention_mask that is 0 on them."
        )
    empty = ~report.own[:, cached:].any(1)
    if empty.any():
        problems["empty_row"] = f"{_rows(empty)}: every fed token is masked. Is the mask inverted?"
    if (on_the_right := ~report.own[:, -1] & ~empty).any():
        problems["right_padding"] = (
            f"{_rows(on_the_right)}: the last column is a pad, and the next token is read there. Pad on the left."
        )
    if report.window:
        wrong = [(report.full_mask(r) != report.full_mask(r, True))[report.own[r, cached:]].any() for r in range(rows)]
        if (gapped := torch.stack(wrong) & ~unmasked).any():
            problems["gap_under_window"] = (
                f"{_rows(gapped)}: pads in the middle use up the window of {report.window}. Move them to the left."
            )


def _check_positions(report: Report, position_ids: Any) -> None:
    cached, (rows, width) = report.cached, report.ids.shape
    if position_ids is not None:
        given = _table("position_ids", position_ids, rows)
        if given.shape[1] != width - cached:
            report.problems["positions_shape"] = (
                f"position_ids has {given.shape[1]} columns and needs {width - cached}: the fed tokens only."
            )
            return
        report.positions[:, cached:] = given
    positions, right, own = report.positions[:, cached:], report.ranks[:, cached:], report.own[:, cached:]

    def equal(other: torch.Tensor) -> torch.Tensor:
        return ((positions == other) | ~own).all(1)

    columns, unexplained = torch.arange(cached, width), ~equal(right)
    by_default = " (the model does that when it gets no position_ids)" if position_ids is None else ""
    causes = {
        "positions_count_pads": (equal(columns), f"count the pads{by_default}"),
        "positions_restart": (equal(own.cumsum(1) - 1) | equal(columns - cached), "start again after the cache"),
        "positions_off_by_one": (equal(right + 1), "start at 1, not 0"),
        "positions_wrong": (torch.ones(rows, dtype=torch.bool), "do not count the row's own tokens"),
    }
    for name, (matches, what) in causes.items():
        if (found := matches & unexplained).any():
            fix = f"(attention_mask.cumsum(-1) - 1).clamp(min=0){f'[:, {cached}:]' if cached else ''}"
            report.problems[name] = f"{_rows(found)}: the positions {what}. Use {fix}."
            unexplained &= ~found
