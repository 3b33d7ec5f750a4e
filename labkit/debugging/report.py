"""What `labkit.watch` saw."""

import os
import sys
from functools import cached_property
from html import escape
from typing import Any
from urllib.parse import quote

from labkit.debugging.alone import compare_with_alone
from labkit.debugging.blame import gather
from labkit.debugging.choices import judge_choices
from labkit.debugging.problems import Problem, numbered
from labkit.debugging.tracker import Tracker
from labkit.debugging.waste import Waste, measure
from labkit.errors import LabkitError
from labkit.foundation.results.trace import Trace

NO_PASS = "the model was not called inside the block. Watch the very object that the loop calls"


class Seen:
    """Print it for the verdict. In a notebook it also shows every pass."""

    def __init__(self, tracker: Tracker, spelling: str) -> None:
        self._tracker, self._is_open = tracker, True
        self._spelling = spelling  # of the model, in a call of labkit.generate
        self._flaws: list[Problem] = []

    @cached_property
    def problems(self) -> list[Problem]:
        """One for each kind of mistake, the earliest first and the harmless ones last."""
        if self._is_open:
            raise LabkitError("The verdict is ready when the `with labkit.watch(...)` block has ended. Ask after it.")
        self._tracker.forget_keys()
        compare_with_alone(self._tracker)
        judge_choices(self._tracker)
        found = gather(self._tracker)
        # A right loop is not failed for a flaw of the model's that left every token as it is alone.
        if set(self._ranks) == {0} and all(
            each.name == "model_at_fault" and not each.changes_a_token for each in found
        ):
            self._flaws, found = found, []
        return found

    @property
    def _ranks(self) -> list[int | None]:
        return [record.rank for record in self._tracker.records if record.steps and not record.wasted]

    @property
    def ok(self) -> bool:
        """Every pass was checked, and none was wrong."""
        return not self.problems and not self.unchecked

    @property
    def first_wrong_pass(self) -> int | None:
        return self.problems[0].pass_number if self.problems else None

    @property
    def unchecked(self) -> list[str]:
        if not self.problems and not self._tracker.compared and not self._tracker.doubts:
            return [NO_PASS]
        return [f"{numbered('pass', passes, 'es')}: {reason}" for reason, passes in self._tracker.doubts.items()]

    @property
    def waste(self) -> Waste:
        return measure(self._tracker, self._spelling if self.ok else "")

    @property
    def trace(self) -> Trace:
        return Trace(self._tracker.passes)

    def check(self) -> None:
        """For a test. It raises AssertionError, with the verdict, if anything was wrong or was not checked."""
        __tracebackhide__ = True  # pytest then shows the caller's line
        if not self.ok:
            raise AssertionError(repr(self))

    def draw(self, number: int | None = None, row: int | None = None) -> Any:
        """The picture of a pass, by default the first wrong one, with the full mask of `row`."""
        from labkit.debugging.picture import draw_seen  # a script that only fingerprints needs no matplotlib

        passes, first = self._tracker.passes, self.first_wrong_pass or 0
        number = first if number is None else number
        if not isinstance(number, int) or not 0 <= number < len(passes):
            raise LabkitError(f"There were {len(passes)} passes, counted from 0, so there is no pass {number!r}.")
        return draw_seen(self._tracker.facts, passes[number], number, row)

    def explorer(self) -> Any:
        """The pass explorer, opened on the first wrong pass."""
        from labkit.debugging.picture import WatchExplorer

        if not any(pass_.records for pass_ in self._tracker.passes):
            raise LabkitError("No pass could be read, so there is none to show.")
        return WatchExplorer(self._tracker, self.first_wrong_pass or 0)

    def __bool__(self) -> bool:
        return self.ok

    def _headline(self) -> str:
        count = len(self._tracker.passes)
        passes = f"{count:,} pass{'' if count == 1 else 'es'}"
        if self.problems:
            return f"Wrong from pass {self.first_wrong_pass} (of {passes}, counted from 0)."
        if not self._tracker.compared:
            return f"No verdict: {passes}, and no row could be compared with the row alone."
        if self.unchecked:
            return f"Nothing found wrong in {passes}, but not everything was checked."
        if self._flaws:
            return f"OK: {passes}, and every row's tokens are those of the row alone. Its logits are not."
        return f"OK: {passes}, and every row's logits are those of the row alone."

    def _choices(self) -> str:
        """What the verdict says of the tokens that the loop chose."""
        if not (ranks := self._ranks):
            return "Every pass was taken for a prompt or a part of one, so no choice of token was judged."
        if others := len(ranks) - ranks.count(0):
            share = f"{others:,} of the {len(ranks):,} new tokens that were fed"
            return (
                f"{share} were not the likeliest, as when they are sampled, forced or kept by a beam. "
                "How they were chosen cannot be judged. If the loop samples, watch it once more with argmax."
            )
        return "Every new token that was fed is the likeliest one. The last token and the stop are not seen."

    def _remarks(self) -> list[str]:
        waste = [repr(self.waste)] if self.waste.total or (self._tracker.compared and self.ok) else []
        choices = [self._choices()] if self._tracker.compared and not self.problems else []
        flaws = [f"{flaw.headline} {flaw.effect} On another input, a token may change." for flaw in self._flaws]
        return [*flaws, *choices, *(f"Not checked: {what}." for what in self.unchecked), *waste]

    def __repr__(self) -> str:
        if self._is_open:
            return f"Watching: {len(self._tracker.passes)} passes so far."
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
        colour = "#c0392b" if self.problems else "#2e7d32" if self.ok else "#b7791f"
        style = f"border-left: 4px solid {colour}; padding: 2px 12px; max-width: 900px"
        body = "".join(f'<p style="margin: 4px 0">{part}</p>' for part in parts)
        return f'<div class="tex2jax_ignore mathjax_ignore" style="{style}">{body}</div>'

    def _ipython_display_(self) -> None:
        from IPython.display import display

        if self._is_open:
            print(self)
            return
        display({"text/plain": repr(self), "text/html": self._html()}, raw=True)
        if any(pass_.records for pass_ in self._tracker.passes):
            display(self.explorer())


def _from_here(path: str) -> str:
    """Jupyter follows only relative links."""
    try:
        return os.path.relpath(path).replace(os.sep, "/")
    except ValueError:  # it is on another drive
        return path
