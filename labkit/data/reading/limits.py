"""How much input is read. Everything is held in memory, so more is refused rather than tried."""

from collections.abc import Iterable
from itertools import islice
from typing import TypeVar

from labkit.errors import LabkitError

MAX_BYTES = 50_000_000  # as stored, and again once decompressed
MAX_ROWS = 100_000
MAX_COLUMNS = 1_000

T = TypeVar("T")


def most_bytes(megabytes: int | None) -> int:
    return megabytes * 1_000_000 if megabytes else MAX_BYTES


def check_bytes(name: str, size: int, megabytes: int | None) -> None:
    if size > (most := most_bytes(megabytes)):
        raise LabkitError(f"{name} is over the limit of {most / 1e6:g} MB. Save a part, or raise --max-megabytes.")


def check_rows(name: str, count: int) -> None:
    if count > MAX_ROWS:
        raise LabkitError(f"{name} has more than the limit of {MAX_ROWS:,} rows. Save a part of it as a file.")


def check_columns(name: str, count: int) -> None:
    if count > MAX_COLUMNS:
        raise LabkitError(f"{name} has more than the limit of {MAX_COLUMNS:,} columns. Keep only those you need.")


def limited(name: str, rows: Iterable[T]) -> list[T]:
    """The rows as a list. Reading stops as soon as there are too many."""
    kept = list(islice(rows, MAX_ROWS + 1))
    check_rows(name, len(kept))
    return kept
