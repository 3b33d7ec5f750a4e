"""Who may look at whom. The engine and the pictures share this one rule."""

import torch


def may_see(queries: torch.Tensor, keys: torch.Tensor, window: int | None = None, sinks: int = 0) -> torch.Tensor:
    """Query places [..., Q] and key places [..., K] -> booleans [..., Q, K].

    A token sees itself and what came before. A window limits that to the last `window` places, plus the first
    `sinks`, which stay in view for ever.
    """
    queries, keys = queries[..., :, None], keys[..., None, :]
    visible = keys <= queries
    if window is not None:
        visible = visible & ((keys > queries - window) | (keys < sinks))
    return visible


def additive(visible: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """The mask as numbers to add to the scores. Some models silently misread a boolean mask."""
    return torch.zeros_like(visible, dtype=dtype).masked_fill_(~visible, torch.finfo(dtype).min)
