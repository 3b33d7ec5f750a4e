"""Padded layouts: every row ends in the same column, so the model's own attention can run.

    padded   . . P P a a        gap   P P . . a a        P: shared prefix   .: pad
             P P b b b b              P P b b b b

The fed tokens are the last columns. A row that feeds fewer than the others is filled up on the left with pad
tokens, whose results are thrown away: that is the work that padding wastes.
"""

from typing import Any

import torch

from labkit.caches.store import Lane, Store
from labkit.devices import put
from labkit.masks import additive, may_see
from labkit.passes.bridge import Bridge
from labkit.results.trace import SHARED_ROW, Pass


def place_pads(step: Pass, prefix_length: int, min_columns: int = 0) -> None:
    step.columns = max(min_columns, *(feed.end for feed in step.feeds))
    for feed in step.feeds:
        first = prefix_length if step.layout == "gap" and feed.row != SHARED_ROW else 0
        feed.pads = feed.hidden = range(first, first + step.columns - feed.end)


def bridge(step: Pass, lanes: list[Lane], store: Store, slots: torch.Tensor, fixed_shape: bool) -> Bridge:
    width = step.width
    real = [row * width + column for row, feed in enumerate(step.feeds) for column in range(width - feed.count, width)]
    if fixed_shape or any(feed.pads for feed in step.feeds):
        # A pad column has no keys of its own. It reads any slot, and the mask hides it.
        tables = [
            lane.slots[: feed.pads.start] + lane.slots[-1:] * len(feed.pads) + lane.slots[feed.pads.start :]
            for feed, lane in zip(step.feeds, lanes, strict=True)
        ]
        place: Any = put(tables, store.device)
    else:
        place = store.locate(lanes)
    return Bridge(store, slots, put(real, store.device) if step.pad_tokens else None, place, step.columns - width)


def mask_4d(step: Pass, mask_2d: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """[rows, columns] -> [rows, 1, fed, columns]. For a forced window, and for models that misread a 2D mask."""
    columns = torch.arange(step.columns, device=mask_2d.device)
    fed = columns[-step.width :]
    sinks = (mask_2d.cumsum(-1) <= step.sinks)[:, None, :] & may_see(fed, columns)
    visible = (may_see(fed, columns, step.window) | sinks) & mask_2d.bool()[:, None, :]
    return additive(visible, dtype)[:, None]
