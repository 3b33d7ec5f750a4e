"""Attention, 4-bit products and CUDA graphs, with the limits that they have on a card."""

from contextlib import contextmanager
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


def attention(gpu, query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, scale=None, enable_gqa=False):
    """scaled_dot_product_attention. The math kernel holds the whole table of scores, so memory is taken for one."""
    kernel = attention_kernel(gpu.card, query, key, value, attn_mask, is_causal)
    gpu.counts[f"{kernel} attention"] += 1
    if kernel == "efficient" and attn_mask is not None and attn_mask.dtype not in (torch.bool, query.dtype):
        raise RuntimeError("invalid dtype for bias - should match query's dtype")
    _scores = torch.empty(*query.shape[:-1], key.shape[-2]) if kernel == "math" else None
    return F.scaled_dot_product_attention(
        query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
    )


def attention_kernel(card, query, key, value, mask, is_causal):
    """As torch chooses on CUDA without cuDNN. For a Mac, the worst case is taken."""
    if card.kind != "cuda":
        return "math"
    head_dim, is_square = query.shape[-1], query.shape[-2] == key.shape[-2]
    fits_flash = mask is None and (is_square or not is_causal) and head_dim == value.shape[-1] <= 256
    if card.is_ampere and query.dtype.itemsize == 2 and fits_flash:
        return "flash"
    has_dtype = card.is_ampere or query.dtype != torch.bfloat16
    return "efficient" if has_dtype and query.shape[-3] == key.shape[-3] and head_dim % 4 == 0 else "math"


def flash_attention(gpu, query, key, value, starts, key_starts, longest, longest_keys, _, is_causal, __, **more):
    """aten::_flash_attention_forward, beneath torch's varlen_attn. Tensors are [tokens, heads, head_dim]."""
    assert gpu.card.is_ampere, "FlashAttention only supports Ampere GPUs or newer."
    assert query.dtype == key.dtype == value.dtype and query.itemsize == 2, "FlashAttention needs 16 bits."
    assert all(each.dtype == torch.int32 and each.is_contiguous() for each in (starts, key_starts))
    assert query.stride(-1) == key.stride(-1) == value.stride(-1) == 1
    assert query.shape[-1] % 8 == 0 and query.shape[-1] <= 256, "FlashAttention cannot take this head_dim."
    assert key.shape == value.shape and query.shape[1] % key.shape[1] == 0
    assert starts.diff().max() <= longest and key_starts.diff().max() <= longest_keys
    assert starts[-1] == len(query) and key_starts[-1] == len(key)
    gpu.counts["variable-length attention"] += 1
    back, ahead = (more.get(side) for side in ("window_size_left", "window_size_right"))
    output = torch.empty_like(query)
    for (a, b), (c, d) in zip(pairwise(starts.tolist()), pairwise(key_starts.tolist()), strict=True):
        distance = torch.arange(d - c)[a - b :, None] - torch.arange(d - c)  # the last query stands at the last key
        visible = torch.ones_like(distance, dtype=torch.bool)
        if is_causal or ahead not in (None, -1):
            visible &= distance >= (0 if is_causal else -ahead)
        if back not in (None, -1):
            visible &= distance <= back
        row = (each.transpose(0, 1)[None].float() for each in (query[a:b], key[c:d], value[c:d]))
        attended = F.scaled_dot_product_attention(*row, visible, scale=more.get("scale"), enable_gqa=True)
        output[a:b] = attended[0].transpose(0, 1)
    return output, torch.zeros(query.shape[1], len(query)), torch.zeros(2), torch.zeros(0), torch.zeros(0)


def to_int4_tiles(gpu, pairs, inner_tiles):
    """aten::_convert_weight_to_int4pack. A card's order of the levels is its own, so here they are just reversed."""
    if gpu.card.kind == "cuda" and not gpu.card.is_ampere:
        raise RuntimeError("_convert_weight_to_int4pack_cuda is not available for this GPU")
    assert pairs.dtype == torch.uint8 and pairs.is_contiguous() and inner_tiles in (2, 4, 8)
    assert 2 * pairs.shape[1] % (16 * inner_tiles) == 0
    if len(pairs) % 8:
        raise RuntimeError("expect N to be dividable by 8")
    return pairs.flip(0, 1).view(torch.int32).view(len(pairs) // 8, -1, 32, inner_tiles // 2)


def int4_product(gpu, x, tiles, group_size, ranges):
    """aten::_weight_int4pack_mm. A byte's upper half is the earlier input, and level 8 stands for the offset."""
    assert x.dtype == ranges.dtype and (x.dtype == torch.bfloat16 or gpu.card.kind == "mps")
    assert x.ndim == 2 and x.is_contiguous() and ranges.is_contiguous() and group_size in (32, 64, 128, 256)
    gpu.counts["4-bit products"] += 1
    pairs = tiles.view(8 * len(tiles), -1).view(torch.uint8).flip(0, 1)
    levels = torch.stack([pairs >> 4, pairs & 15], -1).view(len(pairs), -1, group_size).float() - 8
    scales, offsets = ranges.float().transpose(0, 1).split(1, -1)
    return F.linear(x.float(), (levels * scales + offsets).flatten(1)).to(x.dtype)


class Graph(TorchDispatchMode):
    """torch.cuda.CUDAGraph. It replays the recorded operations on the recorded tensors, with no Python between.

    So a stale address or a frozen number gives wrong values. Unlike a real capture, recording also computes.
    """

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **(kwargs or {}))
        self.calls.append((operation, args, kwargs or {}, result))
        return result

    def replay(self):
        with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch(), torch.inference_mode():
            for operation, args, kwargs, recorded in self.calls:
                for old, new in zip(tree_leaves(recorded), tree_leaves(operation(*args, **kwargs)), strict=True):
                    if isinstance(old, torch.Tensor) and old.data_ptr() != new.data_ptr():
                        old.copy_(new)


@contextmanager
def capture(gpu, graph, *_, **__):
    """torch.cuda.graph"""
    gpu.wait("synchronize")
    gpu.counts["captures"] += 1
    gpu.capturing = True
    try:
        with graph:
            yield
    finally:
        gpu.capturing = False
