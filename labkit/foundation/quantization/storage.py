"""The ways in which a quantized matrix lies in memory. Each is the order that one routine reads, so none is copied."""

import math
from abc import ABC, abstractmethod
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from labkit.textbook.quantization import Rounded, pack, restore, unpack

RESTORED_ON_A_CPU, RESTORED_ON_A_GPU = 1 << 20, 1 << 25  # weights at a time. A CPU's stay in its caches
FEW_TOKENS = 16  # torch's 8-bit product reads the weights again for every few


def frozen(tensor: torch.Tensor) -> nn.Parameter:
    return nn.Parameter(tensor, requires_grad=False)


class Storage(nn.Module, ABC):
    """A matrix [outputs, inputs]."""

    def __init__(self, like: torch.Tensor, bits: int, group_size: int) -> None:
        super().__init__()
        self.outputs, self.inputs = like.shape
        self.bits, self.group_size = bits, group_size
        self.like = frozen(like.new_empty(self.outputs, 0))  # the dtype and device of the restored weights

    @abstractmethod
    def rows(self, index: torch.Tensor | slice) -> torch.Tensor:
        """Those of the restored weights."""

    def multiply(self, x: torch.Tensor) -> torch.Tensor:
        """[tokens, inputs] -> [tokens, outputs]. The weights are restored a block at a time, and then dropped."""
        count = 32 * math.ceil((RESTORED_ON_A_CPU if x.is_cpu else RESTORED_ON_A_GPU) / self.inputs / 32)
        blocks = [F.linear(x, self.rows(slice(first, first + count))) for first in range(0, self.outputs, count)]
        return torch.cat(blocks, dim=-1) if len(blocks) > 1 else blocks[0]

    def _save_to_state_dict(self, *_: Any) -> None:
        """Its layer saves the restored weights, which transformers can load."""


class Words(Storage):
    """For every width, and for native.c. An output has a word with each group's scale and offset, and then its levels.

    The words of `panel` outputs are interleaved, so that one vector of the processor reads them together.
    """

    def __init__(self, rounded: Rounded, like: torch.Tensor, bits: int, panel: int = 1) -> None:
        super().__init__(like, bits, group_size=rounded.levels.shape[-1])
        ranges = torch.cat([rounded.scales, rounded.offsets], dim=-1).flatten(1).view(torch.int32)
        levels = pack(rounded.levels.flatten(1)[:, : self.inputs], bits)
        self.words = frozen(in_panels(torch.cat([ranges, levels], dim=1), panel))  # [panels, words, panel]

    def lines(self, index: torch.Tensor | slice) -> torch.Tensor:
        """-> [those outputs, words]. A slice begins at a panel."""
        panel = self.words.shape[-1]
        if isinstance(index, torch.Tensor):
            return self.words[index // panel, :, index % panel].contiguous()
        first, end, _ = index.indices(self.outputs)
        return self.words[first // panel : math.ceil(end / panel)].mT.contiguous().flatten(0, 1)[: end - first]

    def rows(self, index: torch.Tensor | slice) -> torch.Tensor:
        lines, groups = self.lines(index), math.ceil(self.inputs / self.group_size)
        ranges = lines.view(torch.bfloat16)[:, : 2 * groups].unflatten(1, (groups, 2))
        levels = unpack(lines[:, groups:], self.bits)
        if missing := groups * self.group_size - levels.shape[1]:
            levels = F.pad(levels, (0, missing))
        rounded = Rounded(levels.unflatten(1, (groups, -1)), ranges[..., :1], ranges[..., 1:])
        return restore(rounded, self.like.dtype)[:, : self.inputs]


def in_panels(lines: torch.Tensor, panel: int) -> torch.Tensor:
    """[outputs, words] -> [panels, words, panel]"""
    return F.pad(lines, (0, 0, 0, -len(lines) % panel)).unflatten(0, (-1, panel)).mT.contiguous()


class Int8Rows(Storage):
    """For torch's 8-bit product, which takes one scale for each output, and no offset."""

    def __init__(self, rounded: Rounded, like: torch.Tensor, bits: int) -> None:
        super().__init__(like, bits, group_size=like.shape[1])
        self.levels = frozen(rounded.levels.flatten(1))
        self.scales, self.offsets = (frozen(each.flatten().to(like.dtype)) for each in rounded[1:])

    def rows(self, index: torch.Tensor | slice) -> torch.Tensor:
        ranges = (each[index, None, None] for each in (self.scales, self.offsets))
        return restore(Rounded(self.levels[index, None], *ranges), self.like.dtype)

    def multiply(self, x: torch.Tensor) -> torch.Tensor:
        if len(x) > FEW_TOKENS:
            return super().multiply(x)
        y = torch._weight_int8pack_mm(x.contiguous(), self.levels, self.scales).to(x.dtype)
        return y.addcmul_(x.sum(-1, keepdim=True), self.offsets)


class Int4Tiles(Storage):
    """For torch's 4-bit product. An 8-bit level is 16 times its upper half plus its lower half, so it takes two."""

    def __init__(self, rounded: Rounded, like: torch.Tensor, bits: int) -> None:
        group_size = rounded.levels.shape[-1]
        super().__init__(like, bits, group_size)
        levels, scales, offsets = rounded.levels.flatten(1)[:, : self.inputs], rounded.scales, rounded.offsets
        if bits == 8:
            levels = torch.cat([levels >> 4, (levels & 15) - 8])
            scales, offsets = torch.cat([16 * scales, scales]), torch.cat([offsets, 8 * scales])
        self.tile = math.gcd(group_size, self.inputs, 256)  # it takes groups of 32 to 256, none of them short
        ranges = torch.cat([scales, offsets], dim=-1).repeat_interleave(group_size // self.tile, dim=1)
        self.ranges = frozen(ranges[:, : self.inputs // self.tile].transpose(0, 1).contiguous().to(like.dtype))
        unsigned = (levels + 8).to(torch.uint8)
        if like.is_cpu:
            self.tiles = frozen(torch._convert_weight_to_int4pack_for_cpu(unsigned.int(), 1))
        else:
            pairs = unsigned[:, 0::2] << 4 | unsigned[:, 1::2]
            self.tiles = frozen(torch._convert_weight_to_int4pack(pairs, math.gcd(self.inputs, 128) // 16))

    def rows(self, index: torch.Tensor | slice) -> torch.Tensor:
        """Only the product knows the order of the tiles."""
        return self.multiply(torch.eye(self.inputs, dtype=self.like.dtype, device=self.like.device)).T[index]

    def multiply(self, x: torch.Tensor) -> torch.Tensor:
        product = torch._weight_int4pack_mm_for_cpu if x.is_cpu else torch._weight_int4pack_mm
        y = product(x.contiguous(), self.tiles, self.tile, self.ranges)
        return y[:, : self.outputs] + y[:, self.outputs :] if self.bits == 8 else y
