"""A token's position is the number of its own row's tokens before it."""

from typing import Any

import numpy as np

from labkit.debugging.rules.case import Case


def check_positions(case: Case) -> None:
    strand, given, before, start = case.strand, case.call.positions, case.origin.before, case.origin.text.length
    positions = case.positions
    if positions is None:
        if case.subject.takes_positions and given is not None and given.ndim == 2:
            case.find("positions_shape", given=list(given.shape), needed=list(case.call.ids.shape))
        return
    right, cells = start + np.arange(len(positions)), np.flatnonzero(strand.real)
    if (positions == right).all() or case.has("cache_mixed", "cache_short", "mask_hides_tokens", "mask_hides_eos"):
        return
    wrong = np.flatnonzero(positions != right)[0]
    details: dict[str, Any] = {"given": int(positions[wrong]), "right": int(right[wrong]), "by_default": given is None}
    is_known = not case.origin.opaque  # otherwise `start` is only a count of columns
    # Its row had come further than this cache has.
    was_further = before is not None and (before.end >= positions[0] or (before.gained and before.steps))
    if (positions == strand.past + cells).all():
        case.find("positions_count_pads", **details)
    elif was_further and positions[0] > start:
        case.find("cache_short", lost=int(positions[0]) - start)
    elif before is not None and before.count and positions[-1] == before.positions[-1] and len(positions) == 1:
        case.find("positions_stuck", **details)
    elif start and ((positions == right - start).all() or (positions == cells).all()):
        case.find("positions_restart", **details)
    elif abs(positions - right).max() == 1:
        case.find("positions_off_by_one", certain=is_known, **details)
    else:
        case.find("positions_wrong", certain=is_known, **details)
