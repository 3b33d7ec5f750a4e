"""Making torch and transformers believe in the card, for the length of a `with` block."""

import warnings
from contextlib import contextmanager, nullcontext
from functools import partial
from types import SimpleNamespace

import accelerate  # noqa: F401  It looks for a GPU as it is imported, and must find none.
import pytest
import torch
import transformers.modeling_utils  # noqa: F401  Likewise.
from transformers.integrations import sdpa_attention
from transformers.utils import import_utils

from labkit.foundation.models import loading
from tests.support.stand_in import kernels
from tests.support.stand_in.cards import CARDS, Gpu
from tests.support.stand_in.placement import CPU, Placement

RealGenerator = torch.Generator


@contextmanager
def stand_in(card, monkeypatch=None):
    """`card` is a Card, or the name of one of CARDS. A test gives its `monkeypatch`, so that all is undone in order."""
    gpu = Gpu(CARDS.get(card, card))
    is_mac = gpu.card.kind == "mps"
    patches = nullcontext(monkeypatch) if monkeypatch else pytest.MonkeyPatch.context()
    with patches as patch, torch.library._scoped_library("aten", "IMPL") as aten:
        patch.delenv("LABKIT_DEVICE", raising=False)
        patch.setenv("HF_DEACTIVATE_ASYNC_LOAD", "1")  # other threads would not see the device
        patch.setattr(torch, "Generator", generator_class(gpu))
        patch.setattr(torch, "compile", lambda function, **_: function)
        patch.setattr(torch.accelerator, "synchronize", lambda *_: gpu.wait("synchronize"))
        patch.setattr(torch.cuda, "is_available", answer(not is_mac))
        patch.setattr(torch.backends.mps, "is_available", answer(is_mac))
        patch.setattr(sdpa_attention, "_is_torch_mps_available", is_mac, raising=False)
        if is_mac:
            patch.setattr(torch.backends.mps, "is_macos_or_newer", answer(True))
            patch.setattr(torch.mps, "empty_cache", answer(None))
            patch.setattr(torch, "Event", InOrder)
        else:
            for name, function in cuda_functions(gpu).items():
                patch.setattr(torch.cuda, name, function)
            aten.impl("_flash_attention_forward", partial(kernels.flash_attention, gpu), "CPU")
        aten.impl("_convert_weight_to_int4pack", partial(kernels.to_int4_tiles, gpu), "CPU")
        aten.impl("_weight_int4pack_mm", partial(kernels.int4_product, gpu), "CPU")
        forget_devices()
        try:
            with Placement(gpu):
                yield gpu
        finally:
            forget_devices()


def forget_devices():
    """Some functions remember which devices they found."""
    for name, function in vars(import_utils).items():
        if hasattr(function, "cache_clear") and any(word in name for word in ("cuda", "mps", "gpu", "tf32", "device")):
            function.cache_clear()
    loading.best_device.cache_clear()


def answer(value):
    return lambda *_, **__: value


class InOrder:
    """A stream or an event. A CPU does its work in order, so there is never anything to wait for."""

    __init__ = record = synchronize = wait_stream = answer(None)


def cuda_functions(gpu):
    card = gpu.card
    properties = SimpleNamespace(total_memory=card.memory, multi_processor_count=40, L2_cache_size=4 << 20)
    properties.memory_clock_rate, properties.memory_bus_width = 5_001_000, 256

    def set_sync_debug_mode(mode):
        warnings.warn("Synchronization debug mode is a prototype feature", stacklevel=2)
        gpu.sync_debug_mode = mode

    return {
        "device_count": answer(1),
        "current_device": answer(0),
        "device": answer(nullcontext()),
        "get_device_capability": answer(card.capability),
        "get_device_name": answer(f"a CPU standing in for the {card.name}"),  # every run and report bears this name
        "get_device_properties": answer(properties),
        "is_bf16_supported": answer(True),
        "mem_get_info": answer((card.memory - (500 << 20), card.memory)),
        "memory_reserved": answer(0),
        "memory_allocated": answer(0),
        "empty_cache": answer(None),
        "synchronize": lambda *_: gpu.wait("synchronize"),
        "get_sync_debug_mode": lambda: gpu.sync_debug_mode,
        "set_sync_debug_mode": set_sync_debug_mode,
        "Stream": InOrder,
        "current_stream": InOrder,
        "stream": answer(nullcontext()),
        "is_current_stream_capturing": lambda: gpu.capturing,
        "CUDAGraph": kernels.Graph,
        "graph": partial(kernels.capture, gpu),
    }


def generator_class(gpu):
    class Generator(RealGenerator):
        """As on a card, the device's generator gives other numbers for a seed than the CPU's does."""

        def __new__(cls, device="cpu"):
            return super().__new__(cls, "cpu")

        def __init__(self, device="cpu"):
            self.is_there = gpu.is_named(device)

        @property
        def device(self):
            return gpu.device if self.is_there else CPU

        def manual_seed(self, seed):
            return super().manual_seed(seed ^ self.is_there)

    return Generator
