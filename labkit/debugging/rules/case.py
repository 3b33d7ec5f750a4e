"""One strand under examination."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from labkit.debugging.call import Call
from labkit.debugging.lineage import Origin
from labkit.debugging.record import Finding
from labkit.debugging.strands import Strand
from labkit.debugging.subject import Subject


@dataclass
class Case:
    subject: Subject
    call: Call
    strand: Strand
    origin: Origin
    findings: list[Finding] = field(default_factory=list)
    adopted: bool = False  # its cache was filled out of sight, and the caller has said with what

    def find(self, name: str, certain: bool = True, in_logits: bool = True, **details: Any) -> None:
        may_be_made_up_for = self.call.own_attention and in_logits
        self.findings.append(Finding(name, details, certain and not may_be_made_up_for, in_logits))

    def has(self, *names: str) -> bool:
        return any(finding.name in names for finding in self.findings)

    @property
    def tokens(self) -> list[int]:
        return self.strand.ids[self.strand.real].tolist()

    @property
    def positions(self) -> np.ndarray | None:
        return None if self.strand.positions is None else self.strand.positions[self.strand.real]

    @property
    def position(self) -> int | None:
        """Of its first fed token."""
        return None if (positions := self.positions) is None else int(positions[0])

    @property
    def mask_lacks(self) -> int:
        """How many columns a 2D mask is short of."""
        return 0 if self.call.mask_width is None else max(len(self.strand.mask) - self.call.mask_width, 0)

    def mark(self, cells: np.ndarray, role: str) -> None:
        self.strand.strays |= {self.strand.past + cell: (int(self.strand.ids[cell]), role) for cell in cells.tolist()}

    def go_back_to(self, length: int) -> None:
        """What follows the first `length` tokens in the cache should not be there."""
        text = self.origin.text
        stale = zip(self.strand.cached[::-1].tolist(), text[length:][::-1], strict=False)
        strays = (self.origin.strays or {}) | {column: (token, "stale") for column, token in stale}
        self.origin = self.origin._replace(text=text.first(length), strays=strays)
