"""What a run says about itself: why it may be lossy, and which settings did nothing."""

from collections.abc import Iterator
from statistics import fmean

import torch

from labkit.foundation.inputs.adapter import InputAdapter
from labkit.foundation.kernels.choice import can_run
from labkit.foundation.models.fingerprint import rounds_products
from labkit.foundation.models.model import Model
from labkit.foundation.options import Options
from labkit.foundation.quantization.layers import full_size, listed, quantized_layers
from labkit.foundation.quantization.storage import Words
from labkit.foundation.request.backend import Backend
from labkit.foundation.request.generation_config import left_out


def lossy_options(options: Options) -> Iterator[str]:
    if options.cache == "quantized":
        yield f"the cache is rounded to {options.cache_bits or 8} bits"
    if options.window:
        yield f"a window of {options.window} is forced on a model without one"


def lossy(adapter: InputAdapter, options: Options) -> Iterator[str]:
    model = adapter.model
    if model.quantization:
        yield f"the weights are rounded to {model.quantization}"
    yield from lossy_options(options)
    if unfollowed := left_out(adapter, options)[1]:
        yield f"the checkpoint's generation config sets {', '.join(unfollowed)}, which labkit cannot follow"
    if torch.finfo(model.dtype).bits < 32:
        yield "half precision rounds differently in different batches"
    elif rounds_products(model.device):
        yield "torch is set to multiply float32 matrices in fewer bits"


def notes(adapter: InputAdapter, options: Options, backend: Backend) -> Iterator[str]:
    model = adapter.model
    if backend.layout == "packed" and model.attention == "flash_attention_2":
        yield "The packed layout runs its own attention, not flash_attention_2."
    if backend.cache == "sliding" and not (options.window or model.window):
        yield f"{model.name} has no sliding window, so nothing is freed. window=N forces one."
    if options.cuda_graphs and backend.layout != "packed":
        yield "cuda_graphs needs the packed layout, so it does nothing."
    elif options.cuda_graphs and model.device.type != "cuda":
        yield "Only CUDA can replay a graph. Here the fixed decode step runs call by call."
    if model.quantization:
        yield from _quantized(model, backend)
    yield from idle_options(options)
    if choices := left_out(adapter, options)[0]:
        yield f"The checkpoint's generation config sets {', '.join(choices)}; labkit leaves that choice to you."


def _quantized(model: Model, backend: Backend) -> Iterator[str]:
    if sizes := model.derived.get("full-size weights", lambda: full_size(model.hf)):
        yield f"These weights are not quantized: {listed(sizes)}."
    is_restored = (isinstance(layer.stored, Words) for layer in quantized_layers(model.hf))
    if "native" not in backend.kernels and fmean(is_restored) > 0.5:
        yield "No low-bit product runs here, so each pass restores the weights. That saves memory, and costs time."
        if model.device.type == "cpu" and not can_run(model, "native") and model.dtype != torch.bfloat16:
            yield "On a CPU, torch has fast products in 8 and 4 bits for a model that is loaded with dtype='bfloat16'."


def idle_options(options: Options) -> Iterator[str]:
    for name, why in options.idle().items():
        if getattr(options, name) != getattr(Options, name):
            yield f"{why}, so {name} does nothing."
