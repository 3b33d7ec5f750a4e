"""What `labkit.watch` saw."""

import os
import sys
from dataclasses import dataclass
from functools import cached_property
from html import escape
from typing import Any
from urllib.parse import quote

from labkit.debugging.alone import compare_with_alone
from labkit.debugging.hindsight import look_back
from labkit.debugging.problems import Problem, gather, numbered
from labkit.debugging.tracker import Tracker
from labkit.errors import LabkitError
from labkit.foundation.results.trace import Trace

SHORTEST_PREFIX = 4  # tokens; prompts that share fewer do so by chance


@dataclass(frozen=True, repr=False)
class Waste:
    """Work that a loop did not need, as counts of tokens, and the call that leaves it out."""

    computed: int = 0
    pads: int = 0
    finished: int = 0  # fed to rows after their end
    prefix: int = 0  # of a prompt, and computed before for another
    uncached: int = 0  # computed before for the same row
    call: str = ""

    @property
    def total(self) -> int:
        return self.pads + self.finished + self.prefix + self.uncached

    def __repr__(self) -> str:
        if not self.total:
            return "No waste: no pads, no finished rows, no prefix computed again."
        kinds = {
            "on pads": self.pads,
            "on finished rows": self.finished,
            "on a prefix computed again": self.prefix,
            "for want of a cache": self.uncached,
        }
        parts = ", ".join(f"{count:,} {kind}" for kind, count in kinds.items() if count)
        share = f"{self.total:,} of {self.computed:,} tokens ({self.total / self.computed:.0%})"
        return f"Waste: {share}: {parts}.\n  To avoid it: {self.call}"


def measure(tracker: Tracker, spelling: str) -> Waste:
    pads = finished = prefix = uncached = 0
    for pass_ in tracker.passes:
        pads += pass_.pad_tokens
        for record in pass_.records:
            if record.wasted:
                finished += record.count
            elif record.steps and not record.start:
                uncached += record.count - 1
            elif not record.steps and record.repeated >= SHORTEST_PREFIX:
                prefix += min(record.repeated, record.count - 1)  # a prompt's last token is fed for its logits
    facts = tracker.facts
    longest = max((record.end - record.prompt_length + 1 for record in tracker.latest), default=1)
    can_pack = facts.takes_positions and facts.model.hf._supports_attention_backend
    options = [f"max_new_tokens={longest}"]
    options += [f'layout="{"packed" if can_pack else "equal_length"}"'] if pads else []
    options += ["drop_finished=True"] if finished else []
    options += ["share_prefix=True"] if prefix else []
    call = f"labkit.generate({spelling}, prompts, {', '.join(options)})"
    return Waste(sum(pass_.tokens_computed for pass_ in tracker.passes), pads, finished, prefix, uncached, call)


NO_PASS = "the model was not called inside the block. Watch the very object that the loop calls"


class Seen:
    """Print it for the verdict. In a notebook it also shows every pass."""

    def __init__(self, tracker: Tracker, spelling: str) -> None:
        self._tracker, self._is_open = tracker, True
        self._spelling = spelling  # of the model, in a call of labkit.generate

    @cached_property
    def problems(self) -> list[Problem]:
        """One for each kind of mistake, the earliest first."""
        if self._is_open:
            raise LabkitError("The verdict is ready when the `with labkit.watch(...)` block has ended. Ask after it.")
        self._tracker.forget_keys()
        compare_with_alone(self._tracker)
        look_back(self._tracker)
        return gather(self._tracker)

    @property
    def ok(self) -> bool:
        """There were passes, and none was found wrong. `unchecked` says what could not be looked at."""
        return not self.problems and bool(self._tracker.passes)

    @property
    def first_wrong_pass(self) -> int | None:
        return min((problem.pass_number for problem in self.problems), default=None)

    @property
    def unchecked(self) -> list[str]:
        if not self.problems and not self._tracker.passes:
            return [NO_PASS]
        return [f"{numbered('pass', passes, 'es')}: {reason}" for reason, passes in self._tracker.doubts.items()]

    @property
    def waste(self) -> Waste:
        return measure(self._tracker, self._spelling)

    @property
    def trace(self) -> Trace:
        return Trace(self._tracker.passes)

    def check(self) -> None:
        """For a test. It raises AssertionError, with the verdict, if anything was wrong or was not checked."""
        __tracebackhide__ = True  # pytest then shows the caller's line
        if not self.ok or self.unchecked:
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
        return f"OK: {passes}, and every row's logits are those of the row alone."

    def _remarks(self) -> list[str]:
        waste = [repr(self.waste)] if self.waste.total or (self._tracker.compared and self.ok) else []
        return [*(f"Not checked: {what}." for what in self.unchecked), *waste]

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
        if any(pass_.records for pass_ in self._tracker.passes):
            display(self.explorer())


def _from_here(path: str) -> str:
    """Jupyter follows only relative links."""
    try:
        return os.path.relpath(path).replace(os.sep, "/")
    except ValueError:  # it is on another drive
        return path
