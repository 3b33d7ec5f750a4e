"""What every format is read into: rows of cells under named columns."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from labkit.data.reading.cells import is_blank
from labkit.errors import LabkitError


def fold(name: str) -> str:
    """One spelling for " Expected Answer", "expected_answer" and "expectedAnswer"."""
    return re.sub(r"[\s_\-\ufeff]", "", name).casefold()


def listed(names: Iterable[str]) -> str:
    """Names for a message, kept to one short line."""
    shown = [repr(name[:40]) for name in names]
    return ", ".join(shown[:12] + ["..."] * (len(shown) > 12))


@dataclass(frozen=True)
class Row:
    place: str  # such as "line 7", for messages
    cells: dict[str, Any]


@dataclass
class Table:
    name: str
    columns: list[str]
    rows: list[Row]
    skipped: dict[str, int] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)  # guesses made while reading, for the user to see
    delimiter: str | None = None  # a semicolon hints at decimal commas

    def __post_init__(self) -> None:
        self.rows = [row for row in self.rows if not all(map(is_blank, row.cells.values()))]

    def has(self, name: str) -> bool:
        return fold(name) in map(fold, self.columns)

    def column(self, name: str, way_out: str) -> str:
        """This table's spelling of a column that must be there, once."""
        found = [c for c in self.columns if c == name] or [c for c in self.columns if fold(c) == fold(name)]
        if not found:
            raise LabkitError(f"{self.name} has no column {name!r}, only {listed(self.columns)}. {way_out}")
        if len(found) > 1:
            raise LabkitError(f"{self.name} has {len(found)} columns called {name!r}. Rename all but one.")
        return found[0]

    def guess(self, names: Sequence[str], way_out: str) -> str | None:
        """The column with the first of these names, or else the only column with one of the others."""
        found = [self.column(name, way_out) for name in names if self.has(name)]
        if len(found) > 1 and not self.has(names[0]):
            raise LabkitError(
                f"{self.name} has several columns that could be the {names[0]}: {listed(found)}. {way_out}"
            )
        return found[0] if found else None
