"""Write down what is to be kept of a strand."""

from typing import Any

import numpy as np
import torch

from labkit.debugging.call import LAST_COLUMNS, TOP
from labkit.debugging.lineage import HIDDEN
from labkit.debugging.record import Finding, Line, Predictions, Tables
from labkit.debugging.rules.case import Case

FAILED = "the model raised an error"


def make_line(case: Case, number: int, edition: int | None) -> Line:
    strand, origin, call, tokens = case.strand, case.origin, case.call, case.tokens
    before = None if case.has("cache_reused", "mutated_prefix") else origin.before
    known, text = 0, origin.text
    while known < len(tokens) and (longer := text.find(tokens[known])) is not None:
        known, text = known + 1, longer
    history: Any = text.then(tokens[known:])  # a feed takes it for a list
    line = Line(0, history, history.length, origin.text.length, len(tokens), prompt_length=history.length, text=history)
    line.number, line.place, line.before, line.batch = number, strand.place, before, number
    line.opaque = (
        FAILED if call.failed else call.opaque or origin.opaque or (before.opaque if before and line.start else "")
    )
    line.source = origin.before
    line.repeated = 0 if line.opaque else known
    line.edition = before.edition if edition is None and before else edition or 0
    if before is not None:
        _continue(line, before, case)
    if not line.wasted and line.opaque != HIDDEN:
        line.findings = tuple(case.findings)
        if call.training and not line.findings:
            line.findings = (Finding("training_mode", {}, certain=False),)
    strand.strays = (origin.strays or {}) | strand.strays if strand.strays else origin.strays or {}
    line.strays, line.cut_out = strand.strays or None, strand.cut_out
    _keep_tables(line, case)
    for each in line.text.since(line.start):
        each.line = line
    return line


def _continue(line: Line, before: Line, case: Case) -> None:
    """Is this more of a prompt, or a token that the loop chose?"""
    length = line.start or line.end - 1  # of the text that it continues
    new = line.text[length:]
    top = before.top(length) if new else []
    line.rank = (top.index(new[0]) if new[0] in top else TOP) if top else None
    rolled_back = before.start < length < before.end and bool(line.rank == 0 or before.steps)
    before.drafted |= rolled_back and before.logits > 1
    goes_on = before.steps > 0 and length >= before.prompt_length
    if not (goes_on or rolled_back or (len(new) == 1 and (top or before.at_the_pad))):
        return
    line.steps, line.batch = before.steps + bool(new), before.batch
    line.prompt_length, line.finished = min(before.prompt_length, length), before.finished and not new
    before.gained = 1
    if len(new) == 1:
        subject, caller = case.subject, case.call.caller
        is_filler = new[0] in subject.pad_ids and (line.rank != 0 or before.finished)
        repeats = before.text is line.text and before.number == line.number - 1  # as labkit's finished rows do
        # These two never feed a finished row a real token. A loop of one's own may.
        runs_on = not (caller.is_generate or caller.is_engine) and before.finished and not before.is_filler
        line.finished = new[0] in subject.eos_ids or is_filler or repeats or runs_on
        line.is_filler = is_filler and new[0] not in subject.eos_ids and not runs_on
        line.wasted = line.finished and len(case.call.ids) > 1


def _keep_tables(line: Line, case: Case) -> None:
    strand, call = case.strand, case.call
    positions = strand.positions
    if positions is None:
        positions = np.maximum(line.start + strand.real.cumsum() - 1, 0)
    own = positions[strand.real]
    shifts = set((own - np.arange(line.start, line.end)).tolist())
    shifts |= {line.before.shift} if line.before and line.start and line.before.end else set()
    line.shift = shifts.pop() if len(shifts) == 1 else None
    line.positions = own.tolist() if line.shift is None else range(line.start + line.shift, line.end + line.shift)
    mask = strand.mask
    if call.mask is not None and call.mask_width is not None and not strand.cut_out:
        given = call.mask[strand.row % len(call.mask), : len(mask)] != 0
        mask = np.pad(given, (0, len(mask) - len(given)))
    sight = np.empty(0) if strand.sight is None else np.packbits(strand.sight)
    others = np.where(strand.real, 0, strand.ids)
    line.tables = Tables(mask, strand.mask, strand.real, others, positions, sight).packed()


def keep_predictions(case: Case, line: Line) -> float:
    """Returns the size of the largest logit."""
    strand, call = case.strand, case.call
    own = enumerate(strand.cells[strand.real].tolist(), line.start + 1)
    places = {length: call.cells[cell] for length, cell in own if cell in call.cells}
    lengths = tuple(places)[-LAST_COLUMNS:]
    wanted = [places[length] for length in lengths]
    if ends_on_a_pad := line.count and not strand.real[-1] and strand.cells[-1] in call.cells:
        wanted.append(call.cells[strand.cells[-1]])
    if call.logits is None or not wanted:
        return 0.0
    logits = call.logits[strand.row, wanted]
    logits = (case.subject.head(logits) if call.headless else logits).float()
    top = logits.topk(min(TOP, logits.shape[-1]))
    logprobs = (top.values - logits.logsumexp(-1, keepdim=True)).cpu().numpy().copy()
    tokens = top.indices.to("cpu", torch.int32).numpy().copy()
    line.logits = len(lengths)
    if lengths:
        line.predictions = Predictions(lengths, tokens, logprobs)
    if ends_on_a_pad:
        line.at_the_pad = Predictions((line.end,), tokens[-1:], logprobs[-1:])
    return float(top.values[:, 0].nan_to_num(0, 0, 0).abs().max())
