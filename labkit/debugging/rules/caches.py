"""Does the cache hold the row's text so far, and nothing else?"""

import numpy as np

from labkit.debugging.lineage import UNSEEN, Origin
from labkit.debugging.record import Line, SeenPass
from labkit.debugging.rules.case import Case


def dropped_cache(cases: list[Case], previous: SeenPass) -> None:
    """Nothing is cached, and yet the mask, the positions or the tokens go on from the pass before."""
    subject, call, fed = cases[0].subject, cases[0].call, cases[0].call.ids.shape[1]
    if len(previous.lines) != len(cases) or call.caller.is_generate or call.caller.is_engine:
        return
    if any(case.strand.past or case.strand.cut_out or case.origin.before for case in cases):
        return
    pairs = [(case.strand, line) for case, line in zip(cases, previous.lines, strict=True)]
    by_mask = call.mask_width in (previous.columns + fed, (previous.mask_width or previous.columns) + fed)
    by_position = all(
        strand.positions is not None and line.end and strand.positions[0] in (line.end, previous.columns)
        for strand, line in pairs
    )
    was_dropped = any(line.has("cache_dropped") for line in previous.lines)
    was_predicted = all(strand.ids[0] == line.best(line.end) for strand, line in pairs)
    is_a_start = all(strand.ids[0] in subject.bos_ids for strand, _ in pairs)
    if by_mask or by_position or (fed == 1 and (was_dropped or was_predicted) and not is_a_start):
        for case, line in zip(cases, previous.lines, strict=True):
            case.origin = Origin(line.text, line)
            case.strand.real[:] = case.strand.mask[:] = True
            case.find("cache_dropped", lost=line.end)


def check_cache(case: Case) -> bool:
    """Whether it is wrong in a way that also explains the mask and the positions."""
    if not case.strand.past:
        return False
    if case.call.failed and case.call.cache_rows not in (0, len(case.call.ids)):
        case.find("cache_rows", given=case.call.cache_rows, needed=len(case.call.ids))
        return True
    if _is_not_the_prompt(case):
        return True
    before = case.origin.before
    if before is None or case.origin.text is not before.text:
        return False
    return _fed_twice(case) or _reused(case, before) or _not_rolled_back(case, before)


def _is_not_the_prompt(case: Case) -> bool:
    """`generate` skips as many tokens of its prompt as the cache is long, whatever the cache holds."""
    prompts, strand, origin = case.call.prompts, case.strand, case.origin
    if prompts is None or case.call.opaque or len(prompts) != len(case.call.ids):
        return False
    if not np.array_equal(prompts[strand.row, strand.past : len(strand.mask)], strand.ids):
        # It was given only the new tokens, or a prompt that is shorter than the cache.
        if not case.mask_lacks and (case.position is None or case.position >= origin.text.length):
            return False
        case.find("cache_reused", held=strand.past)
        case.go_back_to(0)
        return True
    said, held = prompts[strand.row, strand.cached].tolist(), origin.text[:]
    if origin.opaque == UNSEEN:
        case.origin, case.adopted = Origin(origin.text.first(0).then(said)), True
        case.find("cache_reused", certain=False, held=strand.past)
        return False
    if origin.opaque or origin.strays or len(said) != len(held) or said == held:
        return False
    columns = zip(strand.cached.tolist(), held, said, strict=True)
    strays = {column: (token, "surplus") for column, token, own in columns if token != own}
    case.origin = Origin(origin.text.first(0).then(said), strays=strays)
    case.find("cache_reused", held=len(held) - next(i for i, token in enumerate(held) if token != said[i]))
    return True


def _fed_twice(case: Case) -> bool:
    text, tokens = case.origin.text, case.tokens
    if len(tokens) != text.length + 1 or len(set(tokens)) < 3 or tokens[:-1] != text[:]:
        return False
    case.find("fed_twice")
    case.go_back_to(0)
    return True


def _reused(case: Case, before: Line) -> bool:
    """A new prompt on top of an old text. The next turn of a chat looks much the same, so that takes evidence."""
    text, tokens, position = case.origin.text, case.tokens, case.position
    goes_on = tokens[0] == before.best(text.length)
    if len(case.strand.ids) < 2 or (goes_on and position in (None, text.length)):
        return False
    starts = {0} | {line.start for line in before.prompts()}
    opens_alike = _opens_alike(text[:], tokens, case.subject.bos_ids)
    if position in starts and (before.steps or position):
        start = position
    elif before.steps and not goes_on and (case.mask_lacks or opens_alike):
        start = 0 if opens_alike or case.mask_lacks == case.strand.past else max(starts)
    elif not before.steps and opens_alike and (case.mask_lacks or position == 0):
        start = 0
    else:
        return False
    case.find("mutated_prefix" if start else "cache_reused", held=text.length - start)
    case.go_back_to(start)
    return True


def _opens_alike(old: list[int], new: list[int], bos_ids: set[int]) -> bool:
    """A first token that comes up again in the text marks each turn of a chat, and not the start of a prompt."""
    if old.count(old[0]) > 1:
        return len(new) >= 8 and new[:8] == old[:8]
    return new[:3] == old[:3] or (new[0] == old[0] and old[0] in bos_ids)


def _not_rolled_back(case: Case, before: Line) -> bool:
    """The positions or the mask go on from the middle of the last pass, and the cache from its end."""
    end, token = before.end, case.tokens[0]
    length = case.position if case.position not in (None, end) else end - case.mask_lacks
    if length is None or not before.start < length < end:
        return False
    corrects = token == before.best(length)
    if length == end - 1:  # positions that do not advance look the same
        is_stale = corrects and before.start > 0 and token != before.best(end)
    else:
        is_stale = corrects or bool(before.steps and before.top(length))
    if not is_stale:
        return False
    before.drafted = True
    case.find("stale_drafts", stale=end - length)
    case.go_back_to(length)
    return True
