"""Weight quantization stores each weight as one of a few evenly spaced levels.

A group of neighbouring weights shares a scale and an offset:

    weight ≈ offset + scale * level        in 4 bits, the levels are -8, -7, ..., 7

A weight is then off by at most half of its group's scale. One large weight stretches that scale for
the whole group, so small groups are more precise. But each group pays 32 bits for its two numbers.

It is lossy: the rounded weights are another model. Everything else stays as it was, since the
inputs of a layer are never rounded.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F


class Rounded(NamedTuple):
    levels: torch.Tensor  # [outputs, groups, group size], int8
    scales: torch.Tensor  # [outputs, groups, 1], bfloat16
    offsets: torch.Tensor  # the same


def in_groups(weights: torch.Tensor, group_size: int) -> torch.Tensor:
    """[outputs, inputs] -> [outputs, groups, group size]. A short group repeats its last weight."""
    if missing := -weights.shape[1] % group_size:
        weights = torch.cat([weights, weights[:, -1:].expand(-1, missing)], dim=1)
    return weights.unflatten(1, (-1, group_size))


def round_to_nearest(
    groups: torch.Tensor, lows: torch.Tensor, highs: torch.Tensor, bits: int
) -> Rounded:
    """Spread the levels from each group's lowest weight to its highest, and take the nearest."""
    half = 2 ** (bits - 1)  # of the levels
    scales = ((highs - lows) / (2 * half - 1)).clamp(min=1e-30).bfloat16()
    offsets = (lows + half * scales.float()).bfloat16()
    levels = ((groups - offsets.float()) / scales.float()).round_().clamp_(-half, half - 1)
    return Rounded(levels.to(torch.int8), scales, offsets)


def restore(rounded: Rounded, dtype: torch.dtype) -> torch.Tensor:
    """-> weights [outputs, groups * group size]"""
    levels, scales, offsets = (each.to(dtype) for each in rounded)
    return levels.mul_(scales).add_(offsets).flatten(1)


def pack(levels: torch.Tensor, bits: int) -> torch.Tensor:
    """[outputs, inputs] -> int32 [outputs, words]. A word holds as many levels as fit into it."""
    unit, shifts = _units(bits)
    unsigned = levels.view(torch.uint8) + 2 ** (bits - 1)
    unsigned = F.pad(unsigned, (0, -levels.shape[1] % (32 // bits))).to(unit)
    units = torch.zeros_like(unsigned[:, :: len(shifts)])
    for place, shift in enumerate(shifts):
        units |= unsigned[:, place :: len(shifts)] << shift
    return units.view(torch.int32)


def unpack(words: torch.Tensor, bits: int) -> torch.Tensor:
    """The reverse. The last word may add a few levels that mean nothing."""
    unit, shifts = _units(bits)
    units = words.view(unit)
    if len(shifts) > 1:
        units = torch.stack([units >> shift & 2**bits - 1 for shift in shifts], dim=-1).flatten(1)
    return (units.to(torch.uint8) - 2 ** (bits - 1)).view(torch.int8)


def _units(bits: int) -> tuple[torch.dtype, range]:
    """Levels that fill a byte are handled byte by byte, which is quicker. And where each begins."""
    unit = torch.uint8 if 8 % bits == 0 else torch.int32
    return unit, range(0, 8 * unit.itemsize - bits + 1, bits)
