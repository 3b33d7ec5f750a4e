"""The quantized cache stores each number as one of 256 or 16 evenly spaced levels.

It is lossy: attention reads the rounded numbers, so the tokens may change.
"""

import torch

from labkit.textbook.caches.dynamic import DynamicPool
from labkit.textbook.caches.store import KeysValues

SMALLEST_GROUP = 32  # a group pays 4 bytes for its range, so narrow heads share one


class EightBitPool(DynamicPool):
    bits = 8
    is_lossy = True

    @classmethod
    def bytes_per_token(cls, heads: int, head_dim: int, bytes_per_number: float) -> int:
        groups = heads if head_dim >= SMALLEST_GROUP else 1
        return heads * head_dim * cls.bits // 8 + 4 * groups

    def encode(self, keys: torch.Tensor, values: torch.Tensor) -> list[torch.Tensor]:
        self.dtype = keys.dtype
        return [*quantize(keys, self.bits), *quantize(values, self.bits)]

    def decode(self, stored: list[torch.Tensor]) -> KeysValues:
        key_levels, key_ranges, value_levels, value_ranges = stored
        keys = dequantize(key_levels, key_ranges, bits=self.bits)
        values = dequantize(value_levels, value_ranges, bits=self.bits)
        return keys.to(self.dtype), values.to(self.dtype)


class FourBitPool(EightBitPool):
    bits = 4


def quantize(numbers: torch.Tensor, bits: int) -> tuple[torch.Tensor, torch.Tensor]:
    """[tokens, heads, head_dim] -> bytes, and each group's (lowest value, step) as float16."""
    group = (-1,) if numbers.shape[-1] >= SMALLEST_GROUP else (-2, -1)
    numbers = numbers.float()
    top = 2**bits - 1
    low = numbers.amin(group, keepdim=True).half()
    step = ((numbers.amax(group, keepdim=True) - low) / top).clamp(min=1e-6).half()
    levels = ((numbers - low) / step).round().clamp(0, top).to(torch.uint8)
    if bits == 4:
        levels = levels[..., 0::2] << 4 | levels[..., 1::2]  # two numbers to a byte
    return levels, torch.cat([low, step], dim=-1)


def dequantize(levels: torch.Tensor, ranges: torch.Tensor, *, bits: int) -> torch.Tensor:
    if bits == 4:
        levels = torch.stack([levels >> 4, levels & 15], dim=-1).flatten(-2)
    low, step = ranges.float().split(1, dim=-1)
    return torch.addcmul(low, levels.float(), step)  # low + levels * step
