"""A lossy cache that stores each number as one of 256 or 16 evenly spaced levels."""

import torch

from labkit.caches.dynamic import DynamicStore
from labkit.caches.store import KeysValues

SMALLEST_GROUP = 32  # a group pays 4 bytes for its range, so narrow heads share one


class QuantizedStore(DynamicStore):
    def __init__(self, device: torch.device, dtype: torch.dtype, bits: int) -> None:
        super().__init__(device)
        self.dtype, self.bits = dtype, bits

    def encode(self, keys: torch.Tensor, values: torch.Tensor) -> list[torch.Tensor]:
        return [*quantize(keys, self.bits), *quantize(values, self.bits)]

    def decode(self, stored: list[torch.Tensor]) -> KeysValues:
        keys, values = (dequantize(*stored[i : i + 2], bits=self.bits).to(self.dtype) for i in (0, 2))
        return keys, values


def quantize(x: torch.Tensor, bits: int) -> tuple[torch.Tensor, torch.Tensor]:
    """[tokens, heads, head_dim] -> bytes, and each group's (lowest value, step) as float16."""
    group = (-1,) if x.shape[-1] >= SMALLEST_GROUP else (-2, -1)
    x, top = x.float(), 2**bits - 1
    low = x.amin(group, keepdim=True).half()
    step = ((x.amax(group, keepdim=True) - low) / top).clamp(min=1e-6).half()
    levels = ((x - low) / step).round().clamp(0, top).to(torch.uint8)
    if bits == 4:
        levels = levels[..., 0::2] << 4 | levels[..., 1::2]  # two numbers to a byte
    return levels, torch.cat([low, step], dim=-1)


def dequantize(levels: torch.Tensor, ranges: torch.Tensor, *, bits: int) -> torch.Tensor:
    if bits == 4:
        levels = torch.stack([levels >> 4, levels & 15], dim=-1).flatten(-2)
    low, step = ranges.float().split(1, dim=-1)
    return torch.addcmul(low, levels.float(), step)
