"""Fewer calls for the same numbers. With few tokens in a pass, a call costs as much as its arithmetic."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from inspect import signature
from itertools import groupby, pairwise, product
from operator import attrgetter
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from labkit.foundation.kernels.native import Arena
from labkit.foundation.kernels.routines import KERNELS, STACKING, Forward, native, plain
from labkit.foundation.models.fingerprint import has_hooks
from labkit.textbook.attention import TILE
from labkit.textbook.caches.store import Grid, Pool, SlotTable, evenly_spaced
from labkit.textbook.layouts.packed import Group, Groups
from labkit.textbook.row import Feed

QKV, GATE_UP = ("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj")
# By name, since a lookalike may differ only far into a text, where no short trial would see it.
LLAMA_BLOCKS = ("LlamaDecoderLayer", "MistralDecoderLayer", "Qwen2DecoderLayer")


@dataclass(frozen=True)
class Replacements:
    forwards: dict[nn.Module, Forward]
    stacks: dict[nn.Module, "Stack"]  # by the module that holds the stacked layers
    known_signs: dict[object, torch.Tensor] = field(default_factory=dict)

    def signs(self, head_dim: int, like: torch.Tensor) -> torch.Tensor:
        """-1 for the first half of a head, and 1 for the second."""
        key = (head_dim, like.device, like.dtype)
        if key not in self.known_signs:
            self.known_signs[key] = like.new_tensor([-1.0, 1.0]).repeat_interleave(head_dim // 2)
        return self.known_signs[key]


def replacements(kernel: str, model: nn.Module, layers: list[nn.Linear]) -> Replacements:
    """A new forward for each of `layers`, and for the norms around them."""
    shorten = fused_norm if kernel == "fused" else short_norm
    forwards = {norm: short for norm in rms_norms(model, kernel) if _agrees(norm, short := shorten(norm))}
    config: Any = model.config
    crosses = config.is_encoder_decoder or config.model_type in ("whisper", "idefics")  # q and k differ in input
    replaceable, stacks = set(layers), {}
    routine: Callable[..., Forward] = KERNELS.get(kernel, plain)
    if kernel == "native":
        routine = partial(native, arena=Arena(sum(4 * layer.in_features * layer.out_features for layer in layers)))
    for module, names in product(model.modules(), (QKV, GATE_UP)) if kernel in STACKING and not crosses else ():
        siblings: list[Any] = [getattr(module, name, None) for name in names]
        if replaceable.issuperset(siblings) and len({(s.in_features, s.bias is None) for s in siblings}) == 1:
            stack = stacks[module] = Stack(routine(*siblings), [layer.out_features for layer in siblings])
            forwards |= {layer: partial(stack.share, place) for place, layer in enumerate(siblings)}
    forwards |= {layer: routine(layer) for layer in layers if layer not in forwards}
    return Replacements(forwards, stacks)


def fused_blocks(model: nn.Module, packed: Replacements) -> dict[nn.Module, Forward]:
    return {block: LlamaBlock(block, packed) for block in llama_blocks(model)}


class Stack:
    """Layers that read the same input, computed as one product."""

    def __init__(self, product: Forward, widths: list[int]) -> None:
        self.product, self.widths = product, widths
        self.input: torch.Tensor | None = None
        self.waiting: dict[int, torch.Tensor] = {}

    def share(self, place: int, x: torch.Tensor) -> torch.Tensor:
        """The first layer to be called computes them all, and the others collect their part."""
        if x is not self.input or place not in self.waiting:
            self.waiting = dict(enumerate(self.product(x).split_with_sizes(self.widths, -1)))
        part = self.waiting.pop(place)
        self.input = x if self.waiting else None
        return part.contiguous()


class LlamaBlock:
    """One whole layer of a Llama, for the packed layout, without the dozen modules that transformers makes of it."""

    def __init__(self, block: Any, packed: Replacements) -> None:
        attention, mlp, forwards = block.self_attn, block.mlp, packed.forwards
        stack = packed.stacks.get(attention)
        q, k, v, gate, up = (
            forwards.get(p, p.forward) for p in attrgetter(*QKV)(attention) + attrgetter(*GATE_UP)(mlp)
        )
        qkv = stack.product if stack else lambda x: torch.cat([q(x), k(x), v(x)], dim=-1)
        both = packed.stacks.get(mlp)
        gate_up = (lambda x: both.product(x).chunk(2, -1)) if both else lambda x: (gate(x), up(x))
        parts = (block.input_layernorm, attention.o_proj, block.post_attention_layernorm, mlp.act_fn, mlp.down_proj)
        self.norm_1, self.out, self.norm_2, self.activation, self.down = (forwards.get(p, p.forward) for p in parts)
        self.original, self.attention, self.qkv, self.gate_up = block.forward, attention, qkv, gate_up
        self.heads, self.key_heads = (
            p.out_features // attention.head_dim for p in (attention.q_proj, attention.k_proj)
        )
        self.signs = packed.signs(attention.head_dim, block.input_layernorm.weight)

    def __call__(self, x: torch.Tensor, *args: Any, **inputs: Any) -> torch.Tensor:
        """x [1, tokens, width]"""
        if "packed" not in inputs:
            return self.original(x, *args, **inputs)
        layer, head_dim, tokens = self.attention.layer_idx, self.attention.head_dim, x.shape[1]
        qkv = self.qkv(self.norm_1(x)).view(1, tokens, -1, head_dim).transpose(1, 2)  # [1, all heads, tokens, head_dim]
        qk, values = qkv.split_with_sizes((self.heads + self.key_heads, self.key_heads), 1)
        cos, sin = inputs["position_embeddings"]  # rotary positions turn each pair (a, b) towards (-b, a)
        qk = (qk * cos).addcmul_(qk.roll(head_dim // 2, -1).mul_(self.signs), sin)
        queries, keys = qk.split_with_sizes((self.heads, self.key_heads), 1)
        inputs["cache" if "cache" in inputs else "past_key_values"].update(keys, values, layer)
        attended = inputs["packed"](layer, queries, self.attention.scaling, None)
        x = self.out(attended.reshape(1, tokens, -1)).add_(x)
        gate, up = self.gate_up(self.norm_2(x))
        return self.down(self.activation(gate).mul_(up)).add_(x)


def llama_blocks(model: nn.Module) -> list[Any]:
    """Those that are as transformers made them: a fused block would skip their owner's hooks and wrappers."""
    blocks = [module for module in model.modules() if type(module).__name__ in LLAMA_BLOCKS]
    return [block for block in blocks if not any(map(has_hooks, block.modules()))]


def rms_norms(model: nn.Module, kernel: str) -> list[nn.Module]:
    def is_one(module: nn.Module) -> bool:
        weight = getattr(module, "weight", None)
        own = "forward" not in vars(module) and hasattr(module, "variance_epsilon")
        if not own or not isinstance(weight, nn.Parameter) or weight.is_meta:
            return False
        return kernel == "fused" or (weight.is_cpu and weight.dtype == torch.float32)

    return [module for module in model.modules() if type(module).__name__.endswith("RMSNorm") and is_one(module)]


def fused_norm(norm: Any) -> Forward:
    """torch's own, which is one kernel on a GPU."""
    shape, eps = norm.weight.shape, norm.variance_epsilon
    # Mamba keeps its states in float32 beside weights in 16 bits, which the one kernel cannot take.
    return lambda x: F.rms_norm(x, shape, norm.weight if x.dtype == norm.weight.dtype else norm.weight.to(x.dtype), eps)


def short_norm(norm: Any) -> Forward:
    """weight * x / sqrt(mean(x ** 2) + eps) in four calls instead of eight, by way of the length of x."""
    width = norm.weight.shape[-1]
    weight, eps = norm.weight.detach() * width**0.5, norm.weight.new_tensor((width * norm.variance_epsilon) ** 0.5)
    return lambda x: (x * weight).div_(torch.linalg.vector_norm(x, 2, -1, True).hypot_(eps))


def _agrees(norm: Any, forward: Forward) -> bool:
    """Families differ in the details of their norms, so each is tried first."""
    weight = norm.weight
    x = torch.arange(weight.numel(), device=weight.device).sin().view(1, *weight.shape).to(weight.dtype)
    room = {"rtol": max(1e-5, 4 * torch.finfo(x.dtype).eps), "atol": 1e-6}
    return len(signature(norm.forward).parameters) == 1 and torch.allclose(forward(x), norm.forward(x), **room)  # type: ignore[arg-type]


CALL_COST = 512  # one more attention call takes about as long as copying this many tokens' keys


@dataclass(frozen=True)
class Grouping:
    prefix_length: int  # tokens that every row shares
    has_window: bool
    call_cost: int = CALL_COST

    def __call__(self, feeds: list[Feed], tables: list[SlotTable], pool: Pool) -> Groups:
        prefix = self.prefix_group(feeds, tables, pool)
        first_key = self.prefix_length if prefix else 0
        table_of = dict(zip(feeds, tables, strict=True))
        groups: list[Group] = []
        for width, neighbours in groupby(feeds, key=lambda feed: feed.count):
            same_width = list(neighbours)
            for first, last in pairwise(self.cuts([table_of[feed] for feed in same_width], width)):
                members = same_width[first:last]
                groups += self.tiles(members, [table_of[feed] for feed in members], pool, first_key)
        return Groups(groups, prefix)

    def prefix_group(self, feeds: list[Feed], tables: list[SlotTable], pool: Pool) -> Group | None:
        """The shared prefix is read once for all rows, if the copies or the masks that this saves pay for the call."""
        length = self.prefix_length
        is_long = any(feed.count > TILE for feed in feeds)
        if is_long and self.has_window:  # the prefix would need a mask too, for all the queries at once
            return None
        pays = (len(feeds) - 1) * length > self.call_cost or is_long
        if not length or not pays or any(feed.start < length for feed in feeds):
            return None
        positions = [position for feed in feeds for position in range(feed.start, feed.end)]
        return Group([positions], range(length), pool.locate(tables[:1], 0, length))

    def cuts(self, tables: list[SlotTable], width: int) -> list[int]:
        """Evenly spaced slot tables can be read without a copy. Cut between the others, unless the calls cost more."""
        if width > TILE:
            return list(range(len(tables) + 1))
        holes = [i for i in range(1, len(tables)) if not evenly_spaced(tables[i - 1], tables[i])]
        cost_of_copying = len(tables) * max(map(len, tables))
        return [0, *(holes if len(holes) * self.call_cost < cost_of_copying else []), len(tables)]

    def tiles(self, feeds: list[Feed], tables: list[SlotTable], pool: Pool, first_key: int) -> Iterator[Group]:
        """One group; or several for a long feed that needs a mask, so that none grows with the square of a prompt."""
        width = feeds[0].count
        is_triangle = feeds[0].start == first_key and not self.has_window
        size = width if is_triangle else TILE
        slots = pool.locate(tables, first_key, max(feed.end for feed in feeds))
        for done in range(0, width, size):
            queries: list[Sequence[int]] = [range(feed.start, feed.end)[done : done + size] for feed in feeds]
            keys = range(first_key, max(positions[-1] for positions in queries) + 1)
            own_slots = replace(slots, length=len(keys)) if isinstance(slots, Grid) else slots[:, : len(keys)]
            yield Group(queries, keys, own_slots)
