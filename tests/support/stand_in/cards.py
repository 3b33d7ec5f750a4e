"""What sets the cards apart, and the state of one that is in use."""

from collections import Counter
from dataclasses import dataclass, field

import torch


@dataclass(frozen=True)
class Card:
    name: str
    kind: str  # torch's type of device
    capability: tuple[int, int] = (0, 0)
    memory: int = 0  # bytes
    has_kernels: bool = True  # or else this build of torch was not compiled for it

    @property
    def is_ampere(self):
        """Or newer: it has bfloat16 and FlashAttention."""
        return self.capability >= (8, 0)


CARDS = {
    "T4": Card("T4", "cuda", (7, 5), 15095 << 20),
    "A100": Card("A100", "cuda", (8, 0), 40960 << 20),
    "Mac": Card("Mac", "mps"),
}


@dataclass
class Gpu:
    card: Card
    counts: Counter = field(default_factory=Counter)
    sync_debug_mode: int | str = 0
    capturing: bool = False

    @property
    def device(self):
        return torch.device(self.card.kind, 0)

    def is_named(self, device):
        """Whether a `device=` argument means this one."""
        return device is not None and (isinstance(device, int) or torch.device(device).type == self.card.kind)

    def wait(self, what):
        """The host waits for the device. torch looks at its debug mode first, so CUDA never sees such a wait."""
        self.counts["waits"] += 1
        if self.sync_debug_mode in (2, "error"):
            raise RuntimeError(f"called a synchronizing CUDA operation ({what})")
        if self.capturing:
            self.counts["broken captures"] += 1
            raise RuntimeError(f"CUDA error: operation not permitted when stream is capturing ({what})")
