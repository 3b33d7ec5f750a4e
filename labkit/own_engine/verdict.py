"""What the check of a stage found: as text, and in a notebook with hints and the engine's passes."""

import re
from dataclasses import dataclass
from html import escape
from typing import Literal

from IPython.display import display

from labkit.debugging.explorer import WatchExplorer
from labkit.exercises.values import clip
from labkit.own_engine.inspection import Inspection
from labkit.own_engine.small_checks import SmallChecks
from labkit.own_engine.stages import Stage

LOOKS = {"passed": ("✓", "#009e73"), "failed": ("✗", "#d55e00"), "unsolved": ("○", "#888")}


@dataclass(frozen=True, repr=False)
class Verdict:
    stage: Stage
    status: Literal["passed", "failed", "unsolved"]
    small: SmallChecks
    inspection: Inspection | None = None  # the run that is drawn
    remarks: tuple[str, ...] = ()
    show_solution: bool = True

    @property
    def passed(self) -> bool:
        return self.status == "passed"

    @property
    def mistake(self) -> str | None:
        return self.small.mistake

    @property
    def first_wrong_pass(self) -> int | None:
        return self.inspection.faults[0].pass_number if self.inspection and self.inspection.faults else None

    @property
    def headline(self) -> str:
        where = "" if self.first_wrong_pass is None else f" The first wrong pass is pass {self.first_wrong_pass}."
        endings = {
            "passed": "correct. With your code, every row gets the tokens that it gets alone.",
            "failed": f"not right yet.{where}",
            "unsolved": "not solved yet, so ours stands in.",
        }
        return f"{self.stage}: {endings[self.status]}"

    def explorer(self) -> WatchExplorer | None:
        """The engine's passes, opened on the first wrong one."""
        if self.inspection is None or not any(pass_.feeds for pass_ in self.inspection.seen.trace):
            return None
        seen, wrong = self.inspection.seen, self.first_wrong_pass
        start = self.stage.telling_pass if wrong is None else wrong
        return WatchExplorer(seen._follower, min(start, len(seen.trace) - 1))

    def _parts(self) -> list[tuple[str, str]]:
        """Each is a sentence, and perhaps a block of code or values that follows it."""
        parts = [(f"A common mistake: {self.mistake}", "")] if self.mistake else []
        for fault in self.inspection.faults if self.inspection else ():
            parts.append(("", fault.text))
        if self.small.difference:
            case, _, answers = self.small.difference.partition("\n")
            parts.append((f"A small case that fails: {case}", answers))
        if printed := self.small.printed or (self.inspection.printed if self.inspection else ""):
            parts.append(("Your code printed:", clip(printed, 1000)))
        return parts + [(remark, "") for remark in self.remarks]

    def __repr__(self) -> str:
        lines = [line for part in self._parts() for text in part for line in text.splitlines()]
        return "\n  ".join([self.headline, *lines])

    def html(self) -> str:
        sign, colour = LOOKS[self.status]
        blocks = [f"<p><b>{sign} {escape(self.headline)}</b></p>"]
        blocks += [_prose(sentence) + _block(code) for sentence, code in self._parts()]
        if not self.passed:
            blocks += [_folded(f"Hint {number}", _prose(hint)) for number, hint in enumerate(self.stage.hints, 1)]
        if self.show_solution:
            blocks.append(_folded("Compare with ours" if self.passed else "Solution", _block(self.stage.solution)))
        return f'<div style="border-left:4px solid {colour};padding:2px 12px;max-width:62em">{"".join(blocks)}</div>'

    def _ipython_display_(self) -> None:
        display({"text/plain": repr(self), "text/html": self.html()}, raw=True)
        if panel := self.explorer():
            display(panel)


def _prose(text: str) -> str:
    marked = re.sub(r"`([^`]+)`", r"<code>\1</code>", escape(text))
    return f'<p style="margin:6px 0">{marked}</p>' if text else ""


def _block(text: str) -> str:
    style = "background:#8882;color:inherit;margin:6px 0;padding:6px 8px;white-space:pre-wrap;word-break:normal"
    return f'<pre style="{style}">{escape(text)}</pre>' if text else ""


def _folded(summary: str, html: str) -> str:
    return f'<details style="margin:4px 0"><summary style="cursor:pointer">{summary}</summary>{html}</details>'
