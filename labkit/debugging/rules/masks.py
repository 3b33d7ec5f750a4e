"""Does the mask hide the pads, and nothing else?"""

from itertools import takewhile

import numpy as np

from labkit.debugging.rules.case import Case
from labkit.debugging.strands import Strand
from labkit.debugging.subject import Subject

LONE_PAD = "a prompt begins or ends with one pad id under a mask of 1. It was taken for text"


def unmasked_pads(cases: list[Case]) -> str | None:
    """Runs of pads at either end of a prompt, when the mask hides nothing. Returns a doubt, if one is left."""
    subject, call, doubt = cases[0].subject, cases[0].call, None
    if call.ids.shape[1] == 1 or any(case.strand.cut_out or not case.strand.real.all() for case in cases):
        return None
    befores = [case.origin.before for case in cases if case.origin.before]
    if any(before.steps or not cases[0].strand.past for before in befores):  # not prompts
        return None
    for name, order in (("pads_attended", 1), ("right_padding", -1)):
        rows = [case.strand.ids[::order].tolist() for case in cases]
        runs = [_run_of_pads(subject, row) for row in rows]
        # One such token in every row is a BOS, or an EOS.
        kept = int(min(runs) == 1 or (min(runs) > 1 and rows[0][0] in subject.bos_ids))
        if (
            max(runs) == 1 and not kept and (call.mask is not None or call.caller.is_generate)
        ):  # it drops a mask of ones
            doubt = LONE_PAD
            continue
        for case, run in zip(cases, runs, strict=True):
            if run > kept and min(runs) < len(rows[0]):
                pads = case.strand.cells[::order][: run - kept]
                case.strand.real[pads] = False
                case.mark(pads, "pad")
                case.find(name, in_logits=name == "pads_attended")
    return doubt


def _run_of_pads(subject: Subject, tokens: list[int]) -> int:
    run = len(list(takewhile(tokens[0].__eq__, tokens)))
    is_zeros = tokens[0] == 0 and run > 1  # the pad of many a loop, whatever the model's is
    return run if tokens[0] in subject.pad_ids or is_zeros else 0


def hidden_tokens(cases: list[Case]) -> None:
    """A mask may hide pads, and the tokens of a finished row. But some row must be left, and an EOS is no pad."""
    subject, call = cases[0].subject, cases[0].call
    if call.mask_width is None or call.caller.is_engine:
        return
    nothing_is_left = all(set(case.tokens) <= subject.pad_ids for case in cases)
    gaps = [_inner_gaps(case.strand) for case in cases]
    for case, gap in zip(cases, gaps, strict=True):
        strand, before = case.strand, case.origin.before
        hidden = set(strand.ids[~strand.mask[strand.past :]].tolist())
        # Padding leaves the longest row whole, and comes in runs.
        is_scattered = all(map(len, gaps)) and 1 not in np.diff(gap) and before is None
        if nothing_is_left and hidden - subject.pad_ids - {0} and not (before and before.finished):
            case.find("mask_hides_fed", in_logits=False)
        elif is_scattered and set(strand.ids[gap].tolist()) <= subject.eos_ids - set(case.tokens):
            strand.real[gap] = True
            case.mark(gap, "hidden")
            case.find("mask_hides_eos")


def _inner_gaps(strand: Strand) -> np.ndarray:
    shown = strand.mask[strand.past :]
    return np.flatnonzero(~shown & (shown.cumsum() > 0) & (shown[::-1].cumsum()[::-1] > 0))


def check_mask(case: Case) -> None:
    strand, origin, call = case.strand, case.origin, case.call
    # A full mask can do what it likes with the columns, so only the logits can convict it.
    is_2d, roles = strand.sight is None, {role for _, role in (origin.strays or {}).values()}
    if case.mask_lacks:
        case.find("mask_not_extended", given=call.mask_width, needed=len(strand.mask))
        return
    if call.mask is not None and is_2d and not np.isin(call.mask[strand.row % len(call.mask)], (0, 1)).all():
        case.find("mask_values")
    if "pad" in roles and not case.has("pads_attended"):
        case.find("pads_attended", certain=is_2d)
    if origin.changed:
        case.find("cache_changed", certain=False)
    if "stale" in roles:
        case.find("cache_mixed", certain=False)
    elif "hidden" in roles and origin.missing:
        case.find("mask_hides_tokens", certain=is_2d, lost=origin.missing)
    elif _crowds_the_window(case):
        case.find("gap_under_window", certain=is_2d, window=case.subject.window)
    elif origin.missing:
        case.find("cache_short", certain=is_2d, lost=origin.missing)
    if strand.sight is not None and np.triu(strand.sight[strand.real][:, strand.past :][:, strand.real], 1).any():
        case.find("mask_not_causal", certain=False)


def _crowds_the_window(case: Case) -> bool:
    """The oldest token that a fed one should see must stand within the window's columns."""
    window, columns = case.subject.window, np.flatnonzero(case.strand.mask)
    if not window:
        return False
    if case.strand.sight is not None and case.subject.layer_window:  # that mask has the window in it already
        return bool(case.origin.missing)
    ranks = np.arange(len(columns))[-len(case.tokens) :]
    return bool((columns[ranks] - columns[np.maximum(ranks - window + 1, 0)] >= window).any())
