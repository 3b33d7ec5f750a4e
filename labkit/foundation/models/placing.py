"""Choosing a model's device, and its dtype there."""

import os
import sys
from functools import cache

import torch

from labkit.errors import LabkitError, describe, unknown
from labkit.textbook.device import is_ampere

DTYPES = {"float32": torch.float32, "float16": torch.float16, "bfloat16": torch.bfloat16}
KINDS = ("cuda", "mps", "cpu")
SMALLEST_CARD = 3.5e9  # bytes: the speculation lesson holds 2 GB of weights, beside its caches and CUDA's own


def pick_device(device: str | torch.device | None = None) -> torch.device:
    """The one asked for, else LABKIT_DEVICE, else the best there is."""
    wanted = device or os.environ.get("LABKIT_DEVICE")
    if not wanted:
        return best_device(SMALLEST_CARD)
    if wanted == "auto":  # the model is spread over every device, so a small card helps too
        return best_device(0)
    kind, _, number = str(wanted).partition(":")
    if kind not in KINDS or not (number or "0").isdigit():
        raise unknown("device" if device else "LABKIT_DEVICE", wanted, [*KINDS, "auto"])
    way_out = "Leave device out, or use 'cpu'." if device else "Unset LABKIT_DEVICE, or set it to 'cpu'."
    if kind not in (*gpus_found(), "cpu") or (kind == "cuda" and int(number or 0) >= torch.cuda.device_count()):
        raise LabkitError(f"This machine has no {wanted} device that torch can use. {way_out}")
    if fault := fault_of(torch.device(wanted)):
        raise LabkitError(f"{fault}. {way_out}")
    return torch.device(wanted)


@cache  # so that the reason is given once
def best_device(least_memory: float) -> torch.device:
    """CUDA, then MPS, then the CPU. A GPU that cannot do the work is passed over."""
    device = torch.device(next(iter(gpus_found()), "cpu"))
    if fault := fault_of(device):
        reason = f"{fault}. Another build of torch may work. Set LABKIT_DEVICE=cpu to skip this check."
    elif device.type == "cuda" and (memory := torch.cuda.mem_get_info()[1]) < least_memory:
        reason = f"The GPU has only {memory / 1e9:.1f} GB. Set LABKIT_DEVICE=cuda to use it anyway."
    else:
        return device
    print(f"labkit is using the CPU. {reason}", file=sys.stderr)
    return torch.device("cpu")


def fault_of(device: torch.device) -> str | None:
    """torch calls a card available even if it was built without kernels for it. Only running one shows that."""
    try:
        torch.ones(2, device=device).sum().item()
    except RuntimeError as error:
        return f"torch {torch.__version__} cannot compute on the {device} device: {describe(error)}"
    return None


def pick_dtype(dtype: str | torch.dtype | None, device: torch.device) -> torch.dtype:
    """A checkpoint's own dtype is often bfloat16, which most CPUs and older GPUs only emulate."""
    if dtype is not None:
        name = str(dtype).removeprefix("torch.")
        if name not in DTYPES:
            raise unknown("dtype", name, DTYPES)
        return DTYPES[name]
    if is_ampere(device):
        return torch.bfloat16
    return torch.float32 if device.type == "cpu" else torch.float16


def gpus_found() -> list[str]:
    """The kinds that torch reports, best first, whether they work or not."""
    found = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available()}
    return [kind for kind in found if found[kind]]
