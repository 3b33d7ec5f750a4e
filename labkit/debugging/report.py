"""What `labkit.watch` saw."""

import os
import sys
from dataclasses import dataclass
from html import escape
from typing import Any
from urllib.parse import quote

from labkit.debugging.alone import compare_with_alone
from labkit.debugging.follower import Follower
from labkit.debugging.problems import Problem, gather, numbered
from labkit.debugging.rules.hindsight import look_back
from labkit.debugging.waste import Waste, measure
from labkit.errors import LabkitError
from labkit.foundation.results.trace import Trace

NO_PASS = "the model was not called inside the block. Watch the very object that the loop calls"


@dataclass(frozen=True)
class Verdict:
    problems: list[Problem]
    unchecked: list[str]
    waste: Waste
    compared: bool  # whether any logits were

    @staticmethod
    def of(follower: Follower) -> "Verdict":
        follower.forget_keys()
        compare_with_alone(follower)
        look_back(follower)
        problems = gather(follower)
        unchecked = [f"{numbered('pass', passes, 'es')}: {reason}" for reason, passes in follower.doubts.items()]
        compared = any(line.drift is not None for pass_ in follower.passes for line in pass_.lines)
        return Verdict(problems, unchecked if follower.passes else [NO_PASS], measure(follower), compared)


class Seen:
    """Print it for the verdict. In a notebook it also shows every pass."""

    def __init__(self, follower: Follower) -> None:
        self._follower, self._is_open = follower, True
        self._made: Verdict | None = None

    @property
    def _verdict(self) -> Verdict:
        if self._is_open:
            raise LabkitError("The verdict is ready when the `with labkit.watch(...)` block has ended. Ask after it.")
        self._made = self._made or Verdict.of(self._follower)
        return self._made

    @property
    def ok(self) -> bool:
        """There were passes, and none was found wrong. `unchecked` says what could not be looked at."""
        return not self.problems and bool(self._follower.passes)

    @property
    def problems(self) -> list[Problem]:
        """One for each kind of mistake, the earliest first."""
        return self._verdict.problems

    @property
    def first_wrong_pass(self) -> int | None:
        return min((problem.pass_number for problem in self.problems), default=None)

    @property
    def unchecked(self) -> list[str]:
        return self._verdict.unchecked

    @property
    def waste(self) -> Waste:
        return self._verdict.waste

    @property
    def trace(self) -> Trace:
        return Trace(self._follower.passes)

    def check(self) -> None:
        """For a test. It raises AssertionError, with the verdict, if anything was wrong or was not checked."""
        __tracebackhide__ = True  # pytest then shows the caller's line
        if not self.ok or self.unchecked:
            raise AssertionError(repr(self))

    def draw(self, number: int | None = None, row: int | None = None) -> Any:
        """The picture of a pass, by default the first wrong one, with the full mask of `row`."""
        from labkit.debugging.picture import draw_seen  # a script that only prints needs no matplotlib

        passes, first = self._follower.passes, self.first_wrong_pass or 0
        number = first if number is None else number
        if not isinstance(number, int) or not 0 <= number < len(passes):
            raise LabkitError(f"There were {len(passes)} passes, counted from 0, so there is no pass {number!r}.")
        return draw_seen(self._follower.subject, passes[number], number, row)

    def explorer(self) -> Any:
        """The pass explorer, opened on the first wrong pass."""
        from labkit.debugging.explorer import WatchExplorer

        if not any(pass_.lines for pass_ in self._follower.passes):
            raise LabkitError("No pass could be read, so there is none to show.")
        return WatchExplorer(self._follower, self.first_wrong_pass or 0)

    def __bool__(self) -> bool:
        return self.ok

    def _headline(self) -> str:
        count = len(self._follower.passes)
        passes = f"{count:,} pass{'' if count == 1 else 'es'}"
        if self.problems:
            return f"Wrong from pass {self.first_wrong_pass} (of {passes}, counted from 0)."
        if not self._verdict.compared:
            return f"No verdict: {passes}, and no row could be compared with the row alone."
        if self.unchecked:
            return f"Nothing found wrong in {passes}, but not everything was checked."
        return f"OK: {passes}, and every row's logits are those of the row alone."

    def _remarks(self) -> list[str]:
        waste = [repr(self.waste)] if self.waste.total or (self._verdict.compared and self.ok) else []
        return [*(f"Not checked: {what}." for what in self.unchecked), *waste]

    def __repr__(self) -> str:
        if self._is_open:
            return f"Watching: {len(self._follower.passes)} passes so far."
        return "\n".join([self._headline(), *map(repr, self.problems), *self._remarks()])

    def _html(self) -> str:
        parts = [f"<b>{escape(self._headline())}</b>"]
        for problem in self.problems:
            link = escape(problem.lesson)
            if "google.colab" not in sys.modules:  # there, no link leads to a file on the machine
                link = f'<a href="{quote(_from_here(problem.lesson_path))}">{link}</a>'
            parts.append(f"{escape(problem.headline)} {escape(problem.effect)}")
            parts.append(f"<b>Fix:</b> {escape(problem.fix)} Lesson: {link}")
        parts += [escape(remark).replace("\n", "<br>") for remark in self._remarks()]
        colour = "#c0392b" if self.problems else "#b7791f" if self.unchecked else "#2e7d32"
        style = f"border-left: 4px solid {colour}; padding: 2px 12px; max-width: 900px"
        body = "".join(f'<p style="margin: 4px 0">{part}</p>' for part in parts)
        return f'<div class="tex2jax_ignore mathjax_ignore" style="{style}">{body}</div>'

    def _ipython_display_(self) -> None:
        from IPython.display import display

        if self._is_open:
            print(self)
            return
        display({"text/plain": repr(self), "text/html": self._html()}, raw=True)
        if any(pass_.lines for pass_ in self._follower.passes):
            display(self.explorer())


def _from_here(path: str) -> str:
    """Jupyter follows only relative links."""
    try:
        return os.path.relpath(path).replace(os.sep, "/")
    except ValueError:  # it is on another drive
        return path
