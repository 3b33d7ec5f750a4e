"""Answers as plain data: how they are converted, compared, measured and written."""

import math
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Opaque:
    """Stands for a value that no exercise asks for. Its text holds no address, so it is the same in every run."""

    kind: str

    def __repr__(self) -> str:
        return f"<{self.kind}>"


def plain(value: Any) -> Any:
    """A copy made of lists, numbers and strings. Tensors, arrays, tuples and booleans are all welcome."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, list | tuple | range):
        return [plain(item) for item in value]
    if isinstance(value, int):
        return int(value) if value.bit_length() < 256 else Opaque("huge integer")
    if value is None or value is ... or isinstance(value, float | str):
        return value
    return Opaque(type(value).__name__)


def opaque_parts(value: Any) -> list[Opaque]:
    """What `plain` could not convert, and so cannot be compared."""
    if isinstance(value, list):
        return [part for item in value for part in opaque_parts(item)]
    return [value] if isinstance(value, Opaque) else []


def same(yours: Any, expected: Any) -> bool:
    """Equality, with room for float32 rounding where a float is expected."""
    if isinstance(expected, list):
        return isinstance(yours, list) and len(yours) == len(expected) and all(map(same, yours, expected))
    if isinstance(expected, float) and isinstance(yours, int | float):
        return math.isclose(yours, expected, rel_tol=1e-5, abs_tol=1e-7)
    return yours == expected


def size(value: Any) -> tuple[int, float]:
    """A sort key for cases: fewer values first, then smaller ones."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, list | tuple):
        sizes = [size(item) for item in value]
        return sum(count for count, _ in sizes), sum(total for _, total in sizes)
    if isinstance(value, str):
        return 1, len(value)
    return 1, abs(value) if isinstance(value, int | float) else 0


def clip(text: str, limit: int = 200) -> str:
    return text if len(text) <= limit else text[:limit] + "..."


def show(value: Any) -> str:
    """A short `repr`, without the noise in a float's last digits."""
    if isinstance(value, list):
        return clip(f"[{', '.join(map(show, value[:100]))}]")
    return clip(repr(float(f"{value:.6g}") if isinstance(value, float) else value))
