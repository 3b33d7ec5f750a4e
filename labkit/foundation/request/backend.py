"""A backend is the way that a model's passes are run: the layout, the cache and the kernels. Here one is built."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from labkit.foundation.gpu.attention import PackedForGpu
from labkit.foundation.inputs.adapter import InputAdapter
from labkit.foundation.inputs.encoder import EncodedText
from labkit.foundation.inputs.git import ImagesInFront
from labkit.foundation.inputs.idefics import CrossedImages
from labkit.foundation.inputs.spliced import SplicedImages
from labkit.foundation.inputs.whisper import Speech
from labkit.foundation.kernels.choice import PLAIN, Kernels, prepare_kernels
from labkit.foundation.kernels.fusions import Grouping
from labkit.foundation.models import traits
from labkit.foundation.models.model import Model
from labkit.foundation.models.recurrent import RecurrentRunner
from labkit.foundation.models.runner import BareRunner, TransformersRunner
from labkit.foundation.models.traits import SPLICE_IMAGES
from labkit.foundation.options import Options
from labkit.textbook.caches.dynamic import DynamicPool, DynamicStore
from labkit.textbook.caches.none import NoStore
from labkit.textbook.caches.paged import PagedStore
from labkit.textbook.caches.quantized import EightBitPool, FourBitPool
from labkit.textbook.caches.sliding import SlidingStore
from labkit.textbook.caches.static import StaticStore
from labkit.textbook.caches.store import Store
from labkit.textbook.device import Clock
from labkit.textbook.layouts.packed import Packed
from labkit.textbook.layouts.padded import Padded
from labkit.textbook.passes import Layout, Pass


@dataclass(frozen=True)
class Backend:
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

    @property
    def pool(self) -> type[DynamicPool]:
        """How its numbers are stored."""
        return {8: EightBitPool, 4: FourBitPool}[self.cache_bits] if self.cache == "quantized" else DynamicPool

    def windows(self, config: Any) -> list[int | None]:
        return [self.window or own for own in traits.layer_windows(config)]


def default_cache(options: Options, otherwise: str) -> str:
    return options.cache or ("sliding" if options.window else "static" if options.cache_capacity else otherwise)


def make_store(backend: Backend, windows: list[int | None], device: torch.device, static_slots: int) -> Store:
    match backend.cache:
        case "static":
            return StaticStore(device, static_slots)
        case "paged":
            return PagedStore(device, backend.block_size)
        case "sliding":
            return SlidingStore(device, windows, backend.sinks)
        case "none":
            return NoStore(device)
    return DynamicStore(device, backend.pool)


def make_layout(
    backend: Backend,
    windows: list[int | None],
    pad_id: int,
    dtype: torch.dtype,
    prefix_length: int,
    fixed_columns: int = 0,
) -> Layout:
    if backend.layout == "packed":
        # Only the CPU has a fused kernel for attention to a prefix apart from the other keys.
        grouping = Grouping(0 if backend.for_gpu else prefix_length, any(windows))
        common = (pad_id, windows, backend.sinks, dtype, grouping)
        return PackedForGpu(*common, backend.variable_length) if backend.for_gpu else Packed(*common)
    window = min(filter(None, windows), default=None)
    return Padded(backend.layout, pad_id, prefix_length, window, backend.sinks, dtype, backend.full_mask, fixed_columns)


def make_runner(
    model: Model,
    backend: Backend,
    store: Store,
    trace: list[Pass],
    clock: Clock,
    *,
    role: str = "target",
    prefix_length: int = 0,
    compiled_columns: int = 0,
    map_memory: bool = False,
    kind: Callable[..., TransformersRunner] = TransformersRunner,
) -> TransformersRunner:
    layout = make_layout(
        backend, backend.windows(model.config), model.pad_id, model.dtype, prefix_length, compiled_columns
    )
    kind = BareRunner if backend.bare else RecurrentRunner if model.is_recurrent else kind
    kernels = prepare_kernels(model, backend.kernels)
    compiled = torch.compile(model.hf.forward) if compiled_columns else None
    return kind(role, layout, store, trace, clock, map_memory, adapter_for(model), kernels, compiled)


def adapter_for(model: Model) -> InputAdapter:
    if model.config.model_type == "whisper":
        return Speech(model)
    if (name := model.hf.config.model_type) in SPLICE_IMAGES:
        return SplicedImages(model)
    if name in ("git", "idefics"):
        return ImagesInFront(model) if name == "git" else CrossedImages(model)
    return EncodedText(model) if model.hf.config.is_encoder_decoder else InputAdapter(model)
