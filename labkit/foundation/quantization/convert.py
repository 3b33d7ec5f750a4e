"""`labkit.quantize`: from a model to a smaller one. The rounding itself is in textbook/quantization.py."""

import ctypes
from collections.abc import Iterator
from contextlib import suppress
from copy import deepcopy
from typing import Any

import torch
from torch import nn

from labkit.errors import LabkitError
from labkit.foundation.kernels.native import Arena, library
from labkit.foundation.models.fingerprint import MODEL_LOCK, has_hooks
from labkit.foundation.models.model import Model
from labkit.foundation.option_values import Values, whole
from labkit.foundation.quantization.layers import QuantizedEmbedding, QuantizedLinear, Rounding, full_size, listed
from labkit.foundation.quantization.storage import Int4Tiles, Int8Rows, Storage, Words, frozen
from labkit.foundation.request.refusals import check_is_a_model
from labkit.textbook.device import is_ampere
from labkit.textbook.quantization import Rounded, in_groups, round_to_nearest

LINEAR_LAYERS = ("Linear", "FalconLinear", "Conv1D")
GROUP_SIZE = Values(
    "'channel', 'tensor' or a whole number, 2 or more",
    lambda value: value in ("channel", "tensor") if isinstance(value, str) else whole(2).allows(value),
    int,
)
# An error in the head moves a logit directly, so it keeps more bits. Many models use their table of tokens as the head.
HEAD = Rounding(8, "channel")
AT_A_TIME = 1 << 18  # weights, so that rounding them needs little memory


def quantize(model: Model, bits: int = 4, group_size: int | str = 32) -> Model:
    """A new, lossy Model whose weights have `bits` bits, from 2 to 8. `model` is left as it is.

    `group_size` weights in a row share a scale and an offset. "channel" is a whole row, and "tensor" a whole matrix.
    The embedding and the head keep 8 bits. docs/quantization.md has the details.
    """
    check_is_a_model(model)
    rounding = Rounding(whole(2, 8).checked("bits", bits), GROUP_SIZE.checked("group_size", group_size))
    with MODEL_LOCK, torch.no_grad():
        layers = _layers(model)
        tables = (model.hf.get_input_embeddings().weight, model.hf.get_output_embeddings().weight)
        store = Storing(model)
        stored: dict[torch.Tensor, Storage] = {}  # layers that are tied stay so
        copies: dict[int, Any] = {}  # what deepcopy takes in the place of each layer
        for name, layer in layers.items():
            is_transposed = type(layer).__name__ == "Conv1D"
            if layer.weight not in stored:
                sizes = HEAD if any(layer.weight is each for each in tables) else rounding
                stored[layer.weight] = store(name, layer.weight.T if is_transposed else layer.weight, *sizes)
            if isinstance(layer, nn.Embedding):
                copies[id(layer)] = QuantizedEmbedding(stored[layer.weight], rounding, layer)
            else:
                copies[id(layer)] = QuantizedLinear(stored[layer.weight], rounding, deepcopy(layer.bias), is_transposed)
        return Model(deepcopy(model.hf, copies).train(model.hf.training), model.processor or model.tokenizer)


def _layers(model: Model) -> dict[str, Any]:
    """Those that can be quantized, by name. A model whose memory would hardly fall is refused."""
    if model.quantization or getattr(model.hf, "is_quantized", False):
        raise LabkitError(f"{model.name} is quantized already. Start from its full-size weights.")
    if any(weight.is_meta for weight in model.hf.parameters()):
        raise LabkitError(f"{model.name} has offloaded weights. Load it on one device to quantize it.")
    layers: dict[str, Any] = {}
    table, hooked = model.hf.get_input_embeddings().weight, False
    for name, module in model.hf.named_modules():
        kind = type(module).__name__
        is_table = (kind == "Embedding" or kind.endswith("ScaledWordEmbedding")) and module.weight is table
        if (kind in LINEAR_LAYERS or is_table) and type(module.weight) is nn.Parameter:
            if has_hooks(module):
                hooked = True
            else:
                layers[name] = module
    tables = [each for each in model.hf.modules() if isinstance(each, nn.Embedding)]  # those of positions may stay
    left = full_size(model.hf, taken=[layer.weight for layer in (*layers.values(), *tables)])
    if not layers or left.total() > model.weight_bytes / 2:
        raise LabkitError(
            f"{model.name} cannot be quantized: most of its weights are in {listed(left)}. labkit takes linear layers "
            + ("without hooks or wrappers. Remove those first." if hooked else "only, so pick a model without experts.")
        )
    return layers


class Storing:
    """Rounds a matrix, and stores it for the fastest product that its device and dtype have."""

    def __init__(self, model: Model) -> None:
        self.arena = None
        if model.device.type == "cpu" and model.dtype == torch.float32 and isinstance(native := library(), ctypes.CDLL):
            self.panel, self.arena = native.panel_size(), Arena(model.weight_bytes)

    def __call__(self, name: str, weight: torch.Tensor, bits: int, group_size: int | str) -> Storage:
        rounded = _rounded(weight, bits, group_size)
        if not (rounded.scales + rounded.offsets).isfinite().all():
            raise LabkitError(f"The weights of {name} are not finite, so they cannot be quantized.")
        if self.arena:
            words = Words(rounded, weight, bits, self.panel)
            words.words = frozen(self.arena.empty(words.words.shape, torch.int32).copy_(words.words))
            return words
        words = Words(rounded, weight, bits)
        for kind in _torchs_own(weight, bits, words.group_size):
            # Which shapes and cards these serve differs between the versions of torch, so each is tried.
            with suppress(RuntimeError):
                if _agree(quick := kind(rounded, weight, bits), words):
                    return quick
        return words


def _rounded(weight: torch.Tensor, bits: int, group_size: int | str) -> Rounded:
    inputs, parts = weight.shape[1], []
    whole_range = [bound.float() for bound in weight.aminmax()] if group_size == "tensor" else None
    for rows in weight.split(max(AT_A_TIME // inputs, 1) if weight.is_cpu else 4096):
        groups = in_groups(rows.float(), inputs if isinstance(group_size, str) else min(group_size, inputs))
        lows, highs = groups.amin(-1, keepdim=True), groups.amax(-1, keepdim=True)
        if whole_range:
            lows, highs = (bound.expand_as(lows) for bound in whole_range)
        parts.append(round_to_nearest(groups, lows, highs, bits))
    return Rounded(*map(torch.cat, zip(*parts, strict=True)))


def _torchs_own(weight: torch.Tensor, bits: int, group_size: int) -> Iterator[type[Int8Rows | Int4Tiles]]:
    """On a CPU they have vector code for bfloat16 only, and in other dtypes are slower than restoring the weights."""
    inputs = weight.shape[1]
    if (weight.is_cpu and weight.dtype != torch.bfloat16) or inputs % 32 or group_size % 32:
        return
    if bits == 8 and group_size == inputs:
        yield Int8Rows
    elif bits in (4, 8) and (
        weight.is_cpu or weight.is_mps or (is_ampere(weight.device) and weight.dtype == torch.bfloat16)
    ):
        yield Int4Tiles


def _agree(quick: Storage, plain: Storage) -> bool:
    x = torch.arange(plain.inputs, device=plain.like.device).sin().to(plain.like.dtype)[None]
    found, expected = quick.multiply(x).float(), plain.multiply(x).float()
    return bool((found - expected).norm() <= max(8 * torch.finfo(x.dtype).eps, 1e-5) * expected.norm())
