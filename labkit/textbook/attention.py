"""softmax(q k / sqrt(d) + mask) v, on torch's fused routines where they apply.

queries        [rows, heads, width, head_dim]
keys, values   [rows, key heads, length, head_dim]
mask           [rows, 1, width, length]
the result     [rows * width, heads, head_dim], in the order of a packed line
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from labkit.textbook.device import is_ampere

TILE = 256  # the most queries of a row that get a mask, or a table of scores, at a time


class Part(NamedTuple):
    """Attention to some of the keys."""

    values: torch.Tensor  # [tokens, heads, head_dim], in float32
    log_weight: torch.Tensor  # [tokens, heads, 1]: the log of the softmax's denominator


def additive(visible: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """The mask as numbers to add to the scores. Some models silently misread a boolean mask."""
    return torch.zeros_like(visible, dtype=dtype).masked_fill_(~visible, torch.finfo(dtype).min)


def attend(
    queries: torch.Tensor,
    keys: torch.Tensor,
    values: torch.Tensor,
    mask: torch.Tensor | None,
    scale: float,
    softcap: float | None,
) -> torch.Tensor:
    """Without a mask, one query sees every key, and several see a triangle."""
    if softcap is not None:
        whole = attend_part(queries, keys, values, mask, scale, softcap, causal=True)
        return whole.values.to(queries.dtype)
    rows, heads, width, head_dim = queries.shape
    key_heads = keys.shape[1]
    mask = mask if mask is None else mask.to(queries.device)
    if width == 1:
        # The query heads that share a key head pose as extra tokens, so its keys are read once.
        posing = queries.reshape(rows, key_heads, -1, head_dim)
        return _fused(posing, keys, values, mask, scale=scale).reshape(rows, heads, -1)
    if not queries.is_cpu:  # a GPU's fused kernels cannot take both a mask and shared heads
        keys, values = repeat_heads(keys, heads), repeat_heads(values, heads)
    if width > TILE and _holds_all_scores(queries, values):
        tiles = _tiles(queries, keys, values, mask, causal=True)
        return _joined([attend(*tile, scale, softcap) for tile in tiles], rows)
    attended = _fused(
        queries,
        keys,
        values,
        mask,
        is_causal=mask is None,
        scale=scale,
        enable_gqa=heads != keys.shape[1],
    )
    return _in_a_line(attended)


def attend_part(
    queries: torch.Tensor,
    keys: torch.Tensor,
    values: torch.Tensor,
    mask: torch.Tensor | None,
    scale: float,
    softcap: float | None,
    causal: bool,
) -> Part:
    """`causal` says what no mask means. It sums in float32: 16 bits are too few for large keys."""
    rows, heads, width, head_dim = queries.shape
    key_heads, device = keys.shape[1], queries.device
    queries, keys, values = queries.float(), keys.float(), values.float()
    fused = queries.is_cpu and softcap is None and values.shape[-1] == head_dim
    if width > TILE and not fused:
        parts = [
            attend_part(*tile, scale, softcap, causal)
            for tile in _tiles(queries, keys, values, mask, causal)
        ]
        return Part(*(_joined(each, rows) for each in zip(*parts, strict=True)))
    triangle = causal and mask is None and width > 1
    if triangle and fused:
        keys, values = repeat_heads(keys, heads), repeat_heads(values, heads)
    else:
        if triangle:
            mask = _causal_mask(queries, keys)
        queries = queries.reshape(rows, key_heads, -1, head_dim)
        if mask is not None:
            mask = mask.to(device, torch.float32)
            mask = mask if width == 1 else mask.repeat(1, 1, heads // key_heads, 1)
    if fused:  # the routine behind scaled_dot_product_attention, which also returns the denominator
        routine = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default
        attended, log_weight = routine(
            queries, keys, values, 0.0, triangle, attn_mask=mask, scale=scale
        )
    else:
        scores = queries @ keys.mT * scale
        scores = scores if softcap is None else torch.tanh(scores / softcap) * softcap
        scores = scores if mask is None else scores + mask
        attended, log_weight = scores.softmax(-1) @ values, scores.logsumexp(-1)
    return Part(
        *(_in_a_line(each.reshape(rows, heads, width, -1)) for each in (attended, log_weight))
    )


def merge(shared: Part, own: list[Part]) -> torch.Tensor:
    """Each part counts in proportion to its denominator. That is the softmax over all keys."""
    values, log_weight = (
        own[0] if len(own) == 1 else (torch.cat(each) for each in zip(*own, strict=True))
    )
    return torch.lerp(values, shared.values, (shared.log_weight - log_weight).sigmoid_())


def repeat_heads(keys: torch.Tensor, heads: int) -> torch.Tensor:
    """Under grouped-query attention, several query heads share a key head. Give each its own."""
    return keys if keys.shape[1] == heads else keys.repeat_interleave(heads // keys.shape[1], dim=1)


def misreads_views(device: torch.device) -> bool:
    """Before torch 2.13, attention on MPS could be wrong for strided inputs and broadcast masks."""
    return device.type == "mps" and torch.__version__ < (2, 13)  # type: ignore[operator]


def _holds_all_scores(queries: torch.Tensor, values: torch.Tensor) -> bool:
    """Whether torch may lack a tiled kernel for these, and hold every query against every key."""
    head_dim = queries.shape[-1]
    if queries.is_cpu:
        return values.shape[-1] != head_dim
    has_dtype = queries.dtype != torch.bfloat16 or is_ampere(queries.device)
    return not (queries.is_cuda and has_dtype and head_dim % 8 == 0)


def _tiles(
    queries: torch.Tensor,
    keys: torch.Tensor,
    values: torch.Tensor,
    mask: torch.Tensor | None,
    causal: bool,
) -> Iterator[tuple[torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor | None]]:
    """The same four, for TILE queries at a time, so that memory stays linear in the prompt."""
    for first in range(0, queries.shape[2], TILE):
        end = first + TILE
        tile = queries[:, :, first:end]
        if mask is None and causal:
            yield tile, keys[:, :, :end], values[:, :, :end], _causal_mask(tile, keys[:, :, :end])
        else:
            yield tile, keys, values, None if mask is None else mask[:, :, first:end]


def _joined(tiles: Sequence[torch.Tensor], rows: int) -> torch.Tensor:
    """A tile has some tokens of every row. In the line, a row's tokens stand together."""
    return torch.cat([tile.unflatten(0, (rows, -1)) for tile in tiles], dim=1).flatten(0, 1)


def _causal_mask(queries: torch.Tensor, keys: torch.Tensor) -> torch.Tensor:
    """[1, 1, width, length], where the last query stands at the last key."""
    width, length = queries.shape[2], keys.shape[2]
    everything = torch.ones(width, length, dtype=torch.bool, device=queries.device)
    return additive(everything.tril(length - width), queries.dtype)[None, None]


def _fused(
    queries: torch.Tensor,
    keys: torch.Tensor,
    values: torch.Tensor,
    mask: torch.Tensor | None,
    **settings: Any,
) -> torch.Tensor:
    if misreads_views(queries.device):
        queries, keys, values = queries.contiguous(), keys.contiguous(), values.contiguous()
        mask = mask if mask is None else mask.expand(*queries.shape[:3], -1).contiguous()
    return F.scaled_dot_product_attention(queries, keys, values, mask, **settings)


def _in_a_line(attended: torch.Tensor) -> torch.Tensor:
    return attended.transpose(1, 2).flatten(0, 1)
