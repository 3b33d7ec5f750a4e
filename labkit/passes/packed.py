"""The packed layout: all fed tokens in one line, with no pads.

Every part of a transformer but attention treats tokens one by one, so it does not care whose they are. Only
attention has to keep the rows apart, and transformers lets us register our own.
"""

from dataclasses import dataclass
from itertools import groupby, pairwise
from typing import Any

import torch
import torch.nn.functional as F
from transformers import AttentionInterface

from labkit.caches.store import KeysValues, Lane, Place, Store
from labkit.devices import put
from labkit.masks import additive, may_see
from labkit.results.trace import Feed, Pass

NAME = "labkit_packed"
CALL_COST = 512  # one more attention call takes about as long as copying this many tokens' keys
FEW_QUERIES = 16  # up to here, reading the keys costs more than the arithmetic on them


@dataclass
class Group:
    """Neighbouring rows that feed the same number of tokens, and attend in one call."""

    tokens: slice
    width: int
    prefix: Place | None  # the shared prefix, when it is read once for the whole group
    own: Place
    masks: dict[int | None, torch.Tensor | None]  # by window: [rows, 1, width, keys]; None where none is needed


class PackedAttention:
    """The plan of one pass. Made once, used by every layer."""

    def __init__(
        self,
        step: Pass,
        lanes: list[Lane],
        store: Store,
        prefix_length: int,
        windows: list[int | None],
        dtype: torch.dtype,
        eager: bool,
    ) -> None:
        self.store, self.windows, self.sinks, self.dtype, self.eager = store, windows, step.sinks, dtype, eager
        self.calls = 0
        self.groups: list[Group] = []
        offset = 0
        for _, pairs in groupby(zip(step.feeds, lanes, strict=True), key=lambda pair: pair[0].count):
            feeds, same_width = map(list, zip(*pairs, strict=True))
            for first, last in pairwise(self._cuts(same_width)):
                self.groups.append(self._group(feeds[first:last], same_width[first:last], offset, prefix_length))
                offset = self.groups[-1].tokens.stop

    def _cuts(self, lanes: list[Lane]) -> list[int]:
        """Neighbouring lanes are read without a copy. Cut at the holes, if that saves more than the calls cost."""
        holes = [i for i in range(1, len(lanes)) if not self.store.adjacent(lanes[i - 1], lanes[i])]
        pays = len(holes) * CALL_COST < len(lanes) * max(map(len, lanes))
        return [0, *(holes if pays else []), len(lanes)]

    def _group(self, feeds: list[Feed], lanes: list[Lane], offset: int, prefix_length: int) -> Group:
        width, device = feeds[0].count, self.store.device
        shared = min(prefix_length, *(feed.start for feed in feeds))
        apart = width <= FEW_QUERIES and shared == prefix_length and (len(feeds) - 1) * shared > CALL_COST
        starts, length = [feed.start for feed in feeds], max(feed.end for feed in feeds)
        # One last token sees every key, and a whole prompt needs the plain triangle. Both go without a mask.
        simple = set(starts) == {0} or set(starts) == {length - 1}
        masks: dict[int | None, torch.Tensor | None] = {}
        for window in set(self.windows):
            masks[window] = None
            if not simple or apart or self.eager or (window is not None and window < length):
                queries = put(starts, device)[:, None] + torch.arange(width, device=device)  # [rows, width]
                visible = may_see(queries, torch.arange(length, device=device), window, self.sinks)
                masks[window] = additive(visible, self.dtype)[:, None]
        prefix = put([lanes[0].slots[:prefix_length]], device) if apart else None
        own = self.store.locate(lanes, prefix_length if apart else 0)
        return Group(slice(offset, offset + len(feeds) * width), width, prefix, own, masks)

    def __call__(self, layer: int, query: torch.Tensor, scale: float, softcap: float | None) -> torch.Tensor:
        """query [1, heads, tokens, head_dim] -> [1, tokens, heads, head_dim]"""
        self.calls += 1
        outputs, (_, heads, _, head_dim) = [], query.shape
        for group in self.groups:
            q = query if len(self.groups) == 1 else query[:, :, group.tokens]
            q = q.view(heads, -1, group.width, head_dim).transpose(0, 1)  # [rows, heads, width, head_dim]
            mask = group.masks[self.windows[layer]]
            mask = mask if mask is None else mask.to(q.device)
            own = self.store.read(layer, group.own)
            if group.prefix is not None or self.eager:
                prefix = None if group.prefix is None else self.store.read(layer, group.prefix)
                out = attend_by_hand(q, prefix, own, mask, scale, softcap if self.eager else None)
            else:
                out = attend_fused(q, *own, mask, scale)
            outputs.append(out.transpose(1, 2).reshape(1, -1, heads, out.shape[-1]))
        return outputs[0] if len(outputs) == 1 else torch.cat(outputs, dim=1)


def attend_fused(
    q: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, mask: torch.Tensor | None, scale: float
) -> torch.Tensor:
    rows, heads, width, _ = q.shape
    key_heads = keys.shape[1]
    if width == 1:  # the query heads that share a key head pose as extra tokens, so its keys are read once
        out = F.scaled_dot_product_attention(
            q.reshape(rows, key_heads, -1, q.shape[-1]), keys, values, mask, scale=scale
        )
        return out.reshape(rows, heads, 1, -1)
    if heads != key_heads and not q.is_cpu:  # a GPU's fused kernels cannot take both a mask and shared heads
        keys, values = (x.repeat_interleave(heads // key_heads, dim=1) for x in (keys, values))
    return F.scaled_dot_product_attention(
        q, keys, values, mask, is_causal=mask is None, scale=scale, enable_gqa=heads != keys.shape[1]
    )


def attend_by_hand(
    q: torch.Tensor,
    prefix: KeysValues | None,
    own: KeysValues,
    mask: torch.Tensor | None,
    scale: float,
    softcap: float | None,
) -> torch.Tensor:
    """softmax(q k / sqrt(d) + mask) v, with the prefix's keys read once for all rows."""
    rows, heads, width, head_dim = q.shape
    key_heads = own[0].shape[1]
    q = (q * scale).reshape(rows, key_heads, -1, head_dim)
    scores = q @ own[0].mT  # [rows, key heads, queries, keys]
    if prefix is not None:
        scores = torch.cat([torch.einsum("rhqd,hkd->rhqk", q, prefix[0][0]), scores], dim=-1)
    if softcap is not None:
        scores = torch.tanh(scores / softcap) * softcap
    scores = scores.view(rows, heads, width, -1)
    scores = scores if mask is None else scores + mask
    weights = scores.softmax(-1, dtype=torch.float32).to(q.dtype).view(rows, key_heads, -1, scores.shape[-1])
    split = weights.shape[-1] - own[0].shape[2]
    out = weights[..., split:] @ own[1]
    if prefix is not None:
        out += torch.einsum("rhqk,hkd->rhqd", weights[..., :split], prefix[1][0])
    return out.view(rows, heads, width, -1)


def _attention(
    module: Any, query: torch.Tensor, *_: Any, packed: PackedAttention, scaling: float | None = None, **extra: Any
) -> tuple[torch.Tensor, None]:
    """What the model calls. The plan arrives as a forward argument; the keys are already in the store."""
    if any(extra.get(name) is not None for name in ("position_bias", "s_aux", "alibi")):
        raise NotImplementedError("its attention adds a bias")
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    return packed(module.layer_idx, query, scale, extra.get("softcap")).contiguous(), None


AttentionInterface.register(NAME, _attention)
