"""No cache: every pass feeds the whole text again. It is exact because nothing is reused."""

import torch

from labkit.textbook.caches.dynamic import DynamicPool, DynamicStore


class ForgetfulPool(DynamicPool):
    """A layer's keys and values last only until its attention is done."""

    def write(
        self, layer: int, slots: torch.Tensor, keys: torch.Tensor, values: torch.Tensor
    ) -> None:
        self.layers.clear()
        super().write(layer, slots, keys, values)

    @property
    def nbytes(self) -> int:
        return 0


class NoStore(DynamicStore):
    def __init__(self, device: torch.device) -> None:
        super().__init__(device, ForgetfulPool)

    def compact(self) -> None:
        for table in self.tables:
            self.truncate(table, 0)
        super().compact()

    def cache_groups(self) -> list[list[int]]:
        return [[]]
