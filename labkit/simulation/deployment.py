"""A model, perhaps with a draft, on one or more GPUs: the bits of its numbers, and the memory left for its cache."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from labkit.errors import LabkitError
from labkit.foundation.request.backend import Backend
from labkit.foundation.request.memory import Sizes
from labkit.simulation.caches import LayerKeys
from labkit.simulation.cost import Cost
from labkit.simulation.formats import FP8, Bits
from labkit.simulation.hardware import LAUNCHES_PER_LAYER, MORE_LAUNCHES, UNFUSED_LAUNCHES, Hardware, default_bits
from labkit.simulation.shapes import Shape

USABLE = 0.9  # of the device's memory; the rest is for activations
MOST_GPUS, ONE_MACHINE = 64, 8


@dataclass(frozen=True)
class Deployment:
    target: Shape
    draft: Shape | None
    hardware: Hardware
    gpus: int
    # As `simulate` was given them.
    bits: int | None
    weight_bits: int | None
    cache_bits: int | None = None
    cuda_graphs: bool | None = None  # labkit's option. None stands for a tuned server, whose launches are not counted
    fused: bool = True
    frees_windows: bool = False  # as a tuned server's paged cache does

    @property
    def shapes(self) -> list[Shape]:
        return [self.target, self.draft] if self.draft else [self.target]

    @property
    def place(self) -> str:
        return f"{self.gpus} × {self.hardware.name}" if self.gpus > 1 else self.hardware.name

    @property
    def number_bits(self) -> int:
        """Of a cached number."""
        return self.cache_bits or self.bits or default_bits(self.hardware)[1]

    def bits_of(self, shape: Shape) -> Bits:
        """What was asked for, or else what its weights are stored in."""
        if self.bits == 8 and not self.weight_bits:
            bits = FP8
        elif shape.stored and not (self.weight_bits or self.bits):
            bits = shape.stored
        elif shape.quantization and not (self.weight_bits or self.bits):
            raise LabkitError(
                f"Cannot size the weights of {shape.name}: labkit does not know how its quantization_config "
                f"({shape.quantization:.40}) stores them. Give weight_bits."
            )
        else:
            each = self.weight_bits or self.bits or default_bits(self.hardware)[0]
            bits = Bits(each, each, each, is_fp8=self.bits == 8)
        return replace(bits, is_fp8=bits.is_fp8 and self.hardware.has_fp8)

    @property
    def weight_bytes(self) -> float:
        return sum(shape.weight_bytes(self.bits_of(shape)) for shape in self.shapes)

    @property
    def room(self) -> float:
        """Bytes for the cache, on all the GPUs. Below 0 if the weights do not fit."""
        return self.gpus * self.hardware.memory * USABLE - self.weight_bytes

    def does_not_fit(self) -> str:
        return (
            f"{self.target.name} does not fit on {self.place}: its weights take {self.weight_bytes / 1e9:,.1f} GB, "
            f"and {(self.room + self.weight_bytes) / 1e9:,.1f} GB are usable."
        )

    def splits(self) -> list[int]:
        """The numbers of GPUs that can each take whole heads."""
        heads = [count for shape in self.shapes for count in (shape.heads, *(k.key_heads for k in shape.cache.keys))]
        return [
            gpus
            for gpus in range(1, MOST_GPUS + 1)
            if all(shape.heads % gpus == 0 for shape in self.shapes)
            and all(count % gpus == 0 or gpus % count == 0 for count in heads)
        ]

    def check_split(self) -> None:
        if self.gpus > 1 and self.gpus not in (splits := self.splits()):
            names = " and ".join(shape.name for shape in self.shapes)
            raise LabkitError(f"The heads of {names} cannot be split over {self.gpus} GPUs. Choose gpus from {splits}.")

    def check_fits(self, memory_limit: float | None) -> None:
        if self.room <= 0:
            enough = next((gpus for gpus in self.splits() if replace(self, gpus=gpus).room > 0), None)
            advice = f"Give gpus={enough} or more" if enough else "Take larger hardware"
            raise LabkitError(f"{self.does_not_fit()} {advice}, or fewer bits or weight_bits.")
        if (memory_limit or 0) > self.room:
            raise LabkitError(
                f"memory_limit does not fit on {self.place}: beside the weights, {self.room / 1e9:,.1f} GB are "
                "left. Lower it, or leave it out."
            )

    def token_bytes(self, keys: LayerKeys, backend: Backend) -> int:
        """In one layer, on all the GPUs. Where there are more GPUs than key heads, they hold copies."""
        half = (keys.key_heads, keys.numbers // (2 * keys.key_heads))
        return 2 * backend.pool.bytes_per_token(*half, self.number_bits / 8) * max(self.gpus // keys.key_heads, 1)

    def sizes(self, role: str, backend: Backend) -> Sizes:
        shape, backend = self.part(role, backend)
        frees = backend.cache == "sliding" or self.frees_windows
        layers = [(keys.window if frees else None, self.token_bytes(keys, backend)) for keys in shape.cache.kept]
        return Sizes(
            tuple(layers),
            0 if backend.cache == "none" else shape.cache.state(self.bits or default_bits(self.hardware)[1]),
        )

    def cost(self, role: str, backend: Backend) -> Cost:
        shape, own = self.part(role, backend)
        reads = 3 if own.cache in ("dynamic", "sliding") else 1  # one that grows by concatenation is also copied
        layers = [(keys, n, reads * self.token_bytes(keys, own)) for keys, n in Counter(shape.cache.keys).items()]
        cost = Cost(shape, self.hardware, self.gpus, self.bits_of(shape), layers, self.sizes(role, backend).state)
        if self.cuda_graphs is None:
            return cost
        launches = LAUNCHES_PER_LAYER + MORE_LAUNCHES.get(own.cache, 0) + (0 if self.fused else UNFUSED_LAUNCHES)
        return replace(cost, launches_per_layer=launches, cuda_graphs=self.cuda_graphs and not self.hardware.is_cpu)

    def part(self, role: str, backend: Backend) -> tuple[Shape, Backend]:
        if role != "target" and self.draft:
            return self.draft, Backend(backend.layout, "static")
        keys = tuple(replace(keys, window=backend.window or keys.window) for keys in self.target.cache.keys)
        return replace(self.target, cache=replace(self.target.cache, keys=keys)), backend

    def environment(self) -> dict[str, Any]:
        weight_bytes = self.target.weight_bytes(self.bits_of(self.target))
        dtype = "FP8" if self.bits_of(self.target).is_fp8 else f"{8 * weight_bytes / self.target.weights:.2g} bits"
        named = {"model": self.target.name, "hardware": self.place, "gpus": self.gpus, "dtype": dtype}
        named |= {"weight_bytes": round(weight_bytes), "device": "simulated"}
        return named | ({"draft": self.draft.name} if self.draft else {})

    def notes(self) -> Iterator[str]:
        target = self.target
        if target.quantization and not (self.bits or self.weight_bits):
            size = target.weight_bytes(self.bits_of(target)) / 1e9
            yield f"The weights are sized as stored ({target.quantization}): {size:,.1f} GB. Unpacking is not priced."
        if (self.bits == 8 or target.stored and target.stored.is_fp8) and not self.hardware.has_fp8:
            yield f"{self.hardware.name} has no FP8 arithmetic, so the products are priced in 16 bits."
        if self.gpus > ONE_MACHINE:
            yield f"More than {ONE_MACHINE} GPUs rarely share one link. They are priced as if they did."
