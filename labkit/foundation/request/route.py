"""A route is the way that a model's passes take: the layout, the cache and the kernels. Here one is built."""

from dataclasses import dataclass
from typing import Any

import torch

from labkit.foundation.gpu.attention import PackedForGpu
from labkit.foundation.inputs.kinds import kind_of
from labkit.foundation.inputs.text import Decoding
from labkit.foundation.kernels.choice import PLAIN, Kernels, prepare_kernels
from labkit.foundation.kernels.grouping import Grouping
from labkit.foundation.models import traits
from labkit.foundation.models.call import Call
from labkit.foundation.models.model import Model
from labkit.foundation.models.reader import BareReader
from labkit.foundation.models.state import StatefulCall, goes_on_singly
from labkit.foundation.models.turns import TakingTurns
from labkit.textbook.caches.dynamic import DynamicStore
from labkit.textbook.caches.none import NoStore
from labkit.textbook.caches.paged import PagedStore
from labkit.textbook.caches.quantized import EightBitPool, FourBitPool
from labkit.textbook.caches.sliding import SlidingStore
from labkit.textbook.caches.static import StaticStore
from labkit.textbook.caches.store import Store
from labkit.textbook.device import Clock
from labkit.textbook.layouts.packed import Packed
from labkit.textbook.layouts.padded import Padded
from labkit.textbook.passes import Layout, Pass, Runner


@dataclass(frozen=True)
class Route:
    layout: str
    cache: str
    kernels: Kernels = PLAIN
    full_mask: bool = False  # a rectangle gets a 4D mask, not a 2D one, and contiguous keys
    bare: bool = False  # the model gets one row's ids, and nothing else
    for_gpu: bool = False
    variable_length: bool = False  # of a GPU's two kinds of packed attention, the one without pads
    block_size: int = 16
    cache_bits: int = 8
    window: int | None = None  # a forced one
    sinks: int = 0

    def windows(self, config: Any) -> list[int | None]:
        return [self.window or own for own in traits.layer_windows(config)]


def make_store(route: Route, windows: list[int | None], device: torch.device, static_slots: int) -> Store:
    match route.cache:
        case "static":
            return StaticStore(device, static_slots)
        case "paged":
            return PagedStore(device, route.block_size)
        case "sliding":
            return SlidingStore(device, windows, route.sinks)
        case "quantized":
            return DynamicStore(device, EightBitPool if route.cache_bits == 8 else FourBitPool)
        case "none":
            return NoStore(device)
    return DynamicStore(device)


def make_layout(
    route: Route, windows: list[int | None], pad_id: int, dtype: torch.dtype, prefix_length: int, fixed_columns: int = 0
) -> Layout:
    if route.layout == "packed":
        # Only the CPU has a fused kernel for attention to a prefix apart from the other keys.
        grouping = Grouping(0 if route.for_gpu else prefix_length, any(windows))
        common = (pad_id, windows, route.sinks, dtype, grouping)
        return PackedForGpu(*common, route.variable_length) if route.for_gpu else Packed(*common)
    window = min(filter(None, windows), default=None)
    return Padded(route.layout, pad_id, prefix_length, window, route.sinks, dtype, route.full_mask, fixed_columns)


def make_decoding(
    model: Model,
    route: Route,
    store: Store,
    trace: list[Pass],
    clock: Clock,
    *,
    role: str = "target",
    prefix_length: int = 0,
    compiled_columns: int = 0,
    map_memory: bool = False,
) -> Decoding:
    layout = make_layout(route, route.windows(model.config), model.pad_id, model.dtype, prefix_length, compiled_columns)
    reader = BareReader(model) if route.bare else kind_of(model).reader()
    compiled = torch.compile(model.hf.forward) if compiled_columns else None
    parts = (reader, store, store.pools[role], prepare_kernels(model, route.kernels), compiled, map_memory)
    if model.is_recurrent and not route.bare:
        call: Call = StatefulCall(*parts)
        return Decoding(TakingTurns(role, call, layout, store, trace, clock, goes_on_singly(model)), call)
    call = Call(*parts)
    return Decoding(Runner(role, call, layout, store, trace, clock), call)
