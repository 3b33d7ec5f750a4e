"""Moving small things to and from a device, waiting for one, and the clock of a run."""

import time
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch


def put(
    values: Sequence[Any] | np.ndarray | torch.Tensor,
    device: torch.device,
    dtype: torch.dtype = torch.long,
) -> torch.Tensor:
    """The host's numbers as a tensor on `device`. A blocking copy would wait for a GPU."""
    return torch.as_tensor(values, dtype=dtype, device="cpu").to(
        device, non_blocking=device.type == "cuda"
    )


def read_back(tokens: torch.Tensor, *numbers: torch.Tensor) -> list[tuple[Any, ...]]:
    """Ids and float32 numbers of one shape -> (id, number, ...) for each place, in one wait."""
    words = [tokens.int(), *(each.view(torch.int32) for each in numbers)]
    ids, *bits = torch.stack(words).flatten(1).tolist()
    return list(zip(ids, *np.array(bits, np.int32).view(np.float32).tolist(), strict=True))


def synchronize(device: torch.device) -> None:
    """Wait for queued work. A GPU call returns before it is done, so a clock alone would lie."""
    if device.type != "cpu":
        torch.accelerator.synchronize(device)


def is_ampere(device: torch.device) -> bool:
    """An A100 or newer, which has bfloat16 and FlashAttention. Colab's T4 is older."""
    return device.type == "cuda" and torch.cuda.get_device_capability(device)[0] >= 8


def free_gpu_bytes(device: torch.device) -> int:
    """With what torch holds and does not use. 0 on other devices."""
    if device.type != "cuda":
        return 0
    idle = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + idle


def is_out_of_memory(error: BaseException) -> bool:
    words = ("out of memory", "can't allocate memory", "not enough memory")
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or (
        isinstance(error, RuntimeError) and any(word in str(error) for word in words)
    )


class Clock:
    """The engine reads no other time, so a simulation can hand it a clock that only pretends."""

    def __init__(self) -> None:
        self.start()

    def start(self) -> None:
        self.began = time.perf_counter()

    def now(self) -> float:
        """Seconds since the start."""
        return time.perf_counter() - self.began

    def wait_until(self, moment: float) -> None:
        while (early := moment - self.now()) > 0:
            time.sleep(early)
