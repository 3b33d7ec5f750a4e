"""The mistakes that one pass shows: in the cache, the mask or the positions.

Each rule also says which text the loop must have meant, so that its logits can be compared with that text alone.
"""

from collections.abc import Iterable, Set
from itertools import takewhile
from typing import Any

import numpy as np

from labkit.debugging.calls import ModelFacts
from labkit.debugging.key_index import UNSEEN
from labkit.debugging.records import Origin, Record, RecordedInputs, SeenPass
from labkit.debugging.segments import Segment
from labkit.debugging.vectors import UNKNOWN

HIDING = ("cache_mixed", "cache_short", "mask_hides_tokens", "mask_hides_eos")


def dropped_cache(segments: list[Segment], previous: SeenPass) -> None:
    """Nothing is cached, and yet the mask, the positions or the tokens go on from the pass before."""
    facts, call, fed = segments[0].facts, segments[0].call, segments[0].call.ids.shape[1]
    if len(previous.records) != len(segments) or call.by_generate:
        return
    if any(segment.past or segment.cut_out or segment.origin.before for segment in segments):
        return
    pairs = list(zip(segments, previous.records, strict=True))
    by_mask = call.mask_width in (previous.columns + fed, (previous.mask_width or previous.columns) + fed)
    by_position = all(
        segment.positions is not None and record.end and segment.positions[0] in (record.end, previous.columns)
        for segment, record in pairs
    )
    was_dropped = any(record.has("cache_dropped") for record in previous.records)
    was_predicted = all(segment.ids[0] == record.best(record.end) for segment, record in pairs)
    is_a_start = all(segment.ids[0] in facts.bos_ids for segment, _ in pairs)
    if by_mask or by_position or (fed == 1 and (was_dropped or was_predicted) and not is_a_start):
        for segment, record in pairs:
            segment.origin = Origin(record.text, record)
            segment.real[:] = segment.mask[:] = True
            segment.find("cache_dropped", lost=record.end)


def check_cache(segment: Segment) -> bool:
    """Whether it is wrong in a way that also explains the mask and the positions."""
    call = segment.call
    if len(call.ids_shape) != 2 or (call.ids_shape == (1, call.cache_rows) and call.cache_rows > 1):
        segment.find("ids_shape", given=list(call.ids_shape))
        return True
    if segment.facts.placeholder in segment.tokens[:-1]:
        segment.find("image_missing", in_logits=False)
    if not segment.past:
        return False
    if call.cache_rows not in (0, len(call.ids)):
        segment.find("cache_rows", given=call.cache_rows, needed=len(call.ids))
        return True
    if _hides_the_prefix(segment) or _is_not_the_prompt(segment):
        return True
    before = segment.origin.before
    if before is None or segment.origin.text is not before.text:
        return False
    return _fed_twice(segment) or _reused(segment, before) or _not_rolled_back(segment, before)


def _hides_the_prefix(segment: Segment) -> bool:
    before, lost = segment.origin.before, int(segment.mask.argmax())
    if before is None or before.steps or not lost or len(segment.ids) == 1 or before.end != segment.past:
        return False
    hidden = {column: (token, "hidden") for column, token in enumerate(before.text[:lost])}
    segment.origin = Origin(before.text, before, hidden)
    segment.find("pads_before_prefix", certain=segment.full_mask is None, lost=lost)
    return True


def _is_not_the_prompt(segment: Segment) -> bool:
    """`generate` skips as many tokens of its prompt as the cache is long, whatever the cache holds."""
    prompts, origin = segment.call.prompts, segment.origin
    if prompts is None or segment.call.opaque or len(prompts) != len(segment.call.ids) or not prompts.size:
        return False
    if not np.array_equal(prompts[segment.row, segment.past : len(segment.mask)], _as_written(segment, segment.ids)):
        # It was given only the new tokens, or a prompt that is shorter than the cache.
        if not segment.mask_lacks and (segment.position is None or segment.position >= origin.text.length):
            return False
        segment.find("cache_reused", held=segment.past)
        segment.go_back_to(0)
        return True
    said, held = prompts[segment.row, segment.cached].tolist(), _as_written(segment, origin.text[:])
    if origin.opaque == UNSEEN and segment.facts.placeholder not in said:
        segment.origin, segment.adopted = Origin(origin.text.first(0).then(said)), True
        segment.find("cache_reused", certain=False, held=segment.past)
        return False
    if origin.opaque or origin.foreign or len(said) != len(held) or said == held:
        return False
    columns = zip(segment.cached.tolist(), held, said, strict=True)
    foreign = {column: (token, "surplus") for column, token, own in columns if token != own}
    segment.origin = Origin(origin.text.first(0).then(said), foreign=foreign)
    segment.find("cache_reused", held=len(held) - next(i for i, token in enumerate(held) if token != said[i]))
    return True


def _as_written(segment: Segment, ids: Iterable[int]) -> list[Any]:
    return [segment.facts.placeholder if token < UNKNOWN else token for token in ids]


def _fed_twice(segment: Segment) -> bool:
    text, tokens = segment.origin.text, segment.tokens
    if len(tokens) <= text.length or tokens[: text.length] != text[:] or len(set(tokens[: text.length + 1])) < 3:
        return False
    segment.find("fed_twice")
    segment.go_back_to(0)
    return True


def _reused(segment: Segment, before: Record) -> bool:
    """A new prompt on top of an old text. The next turn of a chat looks much the same, so that takes evidence."""
    text, tokens, position = segment.origin.text, segment.tokens, segment.position
    goes_on = tokens[0] == before.best(text.length)
    if len(segment.ids) < 2 or (goes_on and position in (None, text.length)):
        return False
    starts = {0} | {record.start for record in before.prompts()}
    opens_alike = _opens_alike(text[:], tokens, segment.facts.bos_ids)
    if position in starts and (before.steps or position):
        start = position
    elif before.steps and not goes_on and (segment.mask_lacks or opens_alike):
        start = 0 if opens_alike or segment.mask_lacks == segment.past else max(starts)
    elif not before.steps and opens_alike and (segment.mask_lacks or position == 0):
        start = 0
    else:
        return False
    segment.find("mutated_prefix" if start else "cache_reused", held=text.length - start)
    segment.go_back_to(start)
    return True


def _opens_alike(old: list[int], new: list[int], bos_ids: Set[int]) -> bool:
    """A first token that comes up again in the text marks each turn of a chat, and not the start of a prompt."""
    if old.count(old[0]) > 1:
        return len(new) >= 8 and new[:8] == old[:8]
    return new[:3] == old[:3] or (new[0] == old[0] and old[0] in bos_ids)


def _not_rolled_back(segment: Segment, before: Record) -> bool:
    """The positions or the mask go on from the middle of the last pass, and the cache from its end."""
    end, token = before.end, segment.tokens[0]
    length = segment.position if segment.position not in (None, end) else end - segment.mask_lacks
    if length is None or not before.start < length < end or segment.origin.missing:
        return False
    corrects = token == before.best(length)
    if length == end - 1:  # positions that do not advance look the same
        is_stale = corrects and before.start > 0 and token != before.best(end)
    else:
        is_stale = corrects or bool(before.steps and before.top(length))
    if not is_stale:
        return False
    before.drafted = True
    segment.find("stale_drafts", stale=end - length)
    segment.go_back_to(length)
    return True


def fed_as_before(segments: list[Segment], previous: list[Record]) -> None:
    """Without a cache, the last pass's columns are fed again. Its pads are still pads, whatever the mask now says."""
    strangers = [each for each in segments if not each.past and not each.cut_out and each.origin.before is None]
    earlier = ((RecordedInputs.of(record), record) for record in previous if strangers and not record.start)
    layouts = {tuple(inputs.ids(record)): inputs.real != 0 for inputs, record in earlier}
    for segment in strangers:
        real = layouts.get(tuple(segment.ids[:-1].tolist()))
        if real is not None and real[-1] and segment.real[-1] and (segment.real[:-1] & ~real).any():
            segment.mark(np.flatnonzero(segment.real[:-1] & ~real), "pad")
            segment.real[:-1] = real
            segment.find("pads_attended")


LONE_PAD = "a prompt begins or ends with one pad id under a mask of 1. It was taken for text"


def unmasked_pads(segments: list[Segment]) -> str | None:
    """Runs of pads at either end of a prompt, when the mask hides nothing. Returns a doubt, if one is left."""
    facts, call, doubt = segments[0].facts, segments[0].call, None
    if call.ids.shape[1] == 1 or any(segment.cut_out or not segment.real.all() for segment in segments):
        return None
    befores = [segment.origin.before for segment in segments if segment.origin.before]
    if any(before.steps or not segments[0].past for before in befores):  # not prompts
        return None
    for name, order in (("pads_attended", 1), ("right_padding", -1)):
        rows = [segment.ids[::order].tolist() for segment in segments]
        runs = [_run_of_pads(facts, row) for row in rows]
        # One such token in every row is a BOS, or an EOS.
        kept = int(min(runs) == 1 or (min(runs) > 1 and rows[0][0] in facts.bos_ids))
        has_a_mask = call.mask is not None or call.by_generate  # which drops a mask of ones
        if max(runs) == 1 and not kept and has_a_mask and call.cached_ids is None:  # check_batch is stricter
            doubt = LONE_PAD
            continue
        for segment, run in zip(segments, runs, strict=True):
            if run > kept and min(runs) < len(rows[0]):
                pads = segment.cells[::order][: run - kept]
                segment.real[pads] = False
                segment.mark(pads, "pad")
                segment.find(name, in_logits=name == "pads_attended")
    return doubt


def _run_of_pads(facts: ModelFacts, tokens: list[int]) -> int:
    run = len(list(takewhile(tokens[0].__eq__, tokens)))
    is_zeros = tokens[0] == 0 and run > 1  # the pad of many a loop, whatever the model's is
    return run if tokens[0] in facts.pad_ids or is_zeros else 0


def hidden_tokens(segments: list[Segment]) -> None:
    """A mask may hide pads, and the tokens of a finished row. But some row must be left, and an EOS is no pad."""
    facts, call = segments[0].facts, segments[0].call
    if call.mask_width is None:
        return
    nothing_is_left = all(set(segment.tokens) <= facts.pad_ids for segment in segments)
    gaps = [_inner_gaps(segment) for segment in segments]
    for segment, gap in zip(segments, gaps, strict=True):
        before = segment.origin.before
        hidden = set(segment.ids[~segment.mask[segment.past :]].tolist())
        # Padding leaves the longest row whole, and comes in runs.
        is_scattered = all(map(len, gaps)) and 1 not in np.diff(gap) and before is None
        if nothing_is_left and hidden - facts.pad_ids - {0} and not (before and before.finished):
            segment.find("mask_hides_fed", in_logits=False)
        elif is_scattered and set(segment.ids[gap].tolist()) <= facts.eos_ids - set(segment.tokens):
            segment.real[gap] = True
            segment.mark(gap, "hidden")
            segment.find("mask_hides_eos")


def _inner_gaps(segment: Segment) -> np.ndarray:
    shown = segment.mask[segment.past :]
    return np.flatnonzero(~shown & (shown.cumsum() > 0) & (shown[::-1].cumsum()[::-1] > 0))


def check_mask(segment: Segment) -> None:
    origin, call = segment.origin, segment.call
    # A full mask can do what it likes with the columns, so only the logits can convict it.
    is_2d, roles = segment.full_mask is None, {role for _, role in (origin.foreign or {}).values()}
    if segment.mask_lacks:
        segment.find("mask_not_extended", given=call.mask_width, needed=len(segment.mask))
        return
    if call.mask is not None and is_2d and not np.isin(call.mask[segment.row % len(call.mask)], (0, 1)).all():
        segment.find("mask_values")
    if not is_2d:
        _check_full_mask(segment)
    if "pad" in roles and not segment.has("pads_attended"):
        segment.find("pads_attended", certain=is_2d)
    if origin.changed:
        segment.find("cache_changed", certain=False)
    if "stale" in roles:
        segment.find("cache_mixed", certain=False)
    elif "hidden" in roles and origin.missing:
        segment.find("mask_hides_tokens", certain=is_2d, lost=origin.missing)
    elif _crowds_the_window(segment):
        segment.find("gap_under_window", certain=is_2d, window=segment.facts.window)
    elif origin.missing:
        segment.find("cache_short", certain=is_2d, lost=origin.missing)


def _check_full_mask(segment: Segment) -> None:
    assert segment.full_mask is not None
    own = np.flatnonzero(segment.mask)
    queries = segment.past + np.flatnonzero(segment.real)
    sees, distance = segment.full_mask[segment.real][:, own], queries[:, None] - own
    if (sees & (distance < 0)).any():
        segment.find("mask_not_causal", certain=False)
    elif segment.call.has_odd_mask:
        segment.find("mask_values", certain=False)
    elif (~sees & (distance >= 0) & (distance < (segment.facts.window or np.inf))).any():
        segment.find("mask_has_holes", certain=False)


def _crowds_the_window(segment: Segment) -> bool:
    """The oldest token that a fed one should see must stand within the window's columns."""
    window, columns = segment.facts.window, np.flatnonzero(segment.mask)
    if not window:
        return False
    if segment.full_mask is not None and segment.facts.layer_window:  # that mask has the window in it already
        return bool(segment.origin.missing)
    ranks = np.arange(len(columns))[-len(segment.tokens) :]
    return bool((columns[ranks] - columns[np.maximum(ranks - window + 1, 0)] >= window).any())


def _lost(segment: Segment, reached: int) -> int:
    """The positions, or else the mask, say how long the loop takes its text to be. Is the cache shorter?"""
    call, before, start = segment.call, segment.origin.before, segment.origin.text.length
    if before is None or not (isinstance(before.positions, range) or before.has("cache_short")):
        return 0
    if call.positions is None or segment.position is None:
        spare = 0 if call.static_slots else (call.mask_width or 0) - len(segment.mask)
        return spare if start + spare <= reached else 0
    skips_a_token = before.steps and segment.tokens[0] != before.best(start)
    counts_pads = segment.position == segment.past + segment.real.argmax()
    return segment.position - start if (reached > start or skips_a_token) and not counts_pads else 0


def check_positions(segment: Segment, reached: int) -> None:
    """`reached` is the length that its row had after its last pass."""
    call, before, start = segment.call, segment.origin.before, segment.origin.text.length
    given, positions = call.positions, segment.real_positions
    if (lost := _lost(segment, reached)) > 0 and not segment.suspicions:
        segment.find("cache_short", in_logits=given is not None, lost=lost)
    if positions is None:
        if segment.facts.takes_positions and given is not None and given.ndim == 2:
            segment.find("positions_shape", given=list(given.shape), needed=list(call.ids.shape))
        return
    right, cells = start + np.arange(len(positions)), np.flatnonzero(segment.real)
    if (positions == right).all() or segment.has(*HIDING):
        return
    wrong = np.flatnonzero(positions != right)[0]
    details: dict[str, Any] = {"given": int(positions[wrong]), "right": int(right[wrong]), "by_default": given is None}
    is_known = not segment.origin.opaque  # otherwise `start` is only a count of columns
    if (positions == segment.past + cells).all():
        segment.find("positions_count_pads", **details)
    elif before is not None and before.count and positions[-1] == before.positions[-1] and len(positions) == 1:
        segment.find("positions_stuck", **details)
    elif start and ((positions == right - start).all() or (positions == cells).all()):
        segment.find("positions_restart", **details)
    elif abs(positions - right).max() == 1:
        segment.find("positions_off_by_one", certain=is_known, **details)
    else:
        segment.find("positions_wrong", certain=is_known, **details)
