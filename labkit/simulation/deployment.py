"""A model, perhaps with a draft, on a device: what its passes cost, and how much memory is left for the cache."""

from dataclasses import dataclass, replace
from typing import Any

from labkit.errors import LabkitError
from labkit.foundation.request.backend import Backend
from labkit.foundation.request.memory import Sizes
from labkit.simulation.cost import Cost
from labkit.simulation.hardware import Hardware
from labkit.simulation.shapes import Shape

USABLE = 0.9  # of the device's memory; the rest is for activations


@dataclass(frozen=True)
class Deployment:
    target: Shape
    draft: Shape | None
    hardware: Hardware
    weight_bits: int
    cache_number_bits: int

    @property
    def weight_bytes(self) -> float:
        return (self.target.weights + (self.draft.weights if self.draft else 0)) * self.weight_bits / 8

    @property
    def room(self) -> float:
        """Bytes for the cache. Below 0 if the weights do not fit."""
        return self.hardware.memory * USABLE - self.weight_bytes

    def does_not_fit(self) -> str:
        return (
            f"{self.target.name} does not fit on {self.hardware.name}: its weights take "
            f"{self.weight_bytes / 1e9:,.1f} GB in {self.weight_bits} bits, "
            f"and {self.hardware.memory * USABLE / 1e9:,.1f} GB are usable."
        )

    def check_fits(self, memory_limit: float | None) -> None:
        if self.room <= 0:
            raise LabkitError(f"{self.does_not_fit()} Take larger hardware, or fewer weight_bits.")
        if (memory_limit or 0) > self.room:
            raise LabkitError(
                f"memory_limit does not fit on {self.hardware.name}: beside the weights, {self.room / 1e9:,.1f} GB are "
                "left. Lower it, or leave it out."
            )

    def sizes(self, role: str, backend: Backend) -> Sizes:
        shape, backend = self._own(role, backend)
        if shape is None:
            return Sizes(())
        half = (shape.key_heads, shape.cached_numbers // (2 * shape.key_heads))
        size = 2 * backend.pool.bytes_per_token(*half, self.cache_number_bits / 8)
        return Sizes(tuple((window if backend.cache == "sliding" else None, size) for window in shape.layer_windows))

    def cost(self, role: str, backend: Backend) -> Cost:
        shape, own = self._own(role, backend)
        assert shape is not None
        per_number = self.sizes(role, backend).token / (shape.layers * shape.cached_numbers)
        return Cost(shape, self.hardware, self.weight_bits / 8, per_number, own.cache in ("dynamic", "sliding"))

    def environment(self) -> dict[str, Any]:
        named = {"model": self.target.name, "hardware": self.hardware.name, "dtype": f"{self.weight_bits} bits"}
        return named | {"device": "simulated"} | ({"draft": self.draft.name} if self.draft else {})

    def _own(self, role: str, backend: Backend) -> tuple[Shape | None, Backend]:
        if role != "target":
            return self.draft, Backend(backend.layout, "static")
        windows = tuple(backend.window or window for window in self.target.layer_windows)
        return replace(self.target, layer_windows=windows), backend
