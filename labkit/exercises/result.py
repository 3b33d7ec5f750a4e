"""The verdict on one exercise, as text and as HTML.

Text inherits its colour and every tint is translucent, so light and dark themes both work. GitHub strips styles,
so the structure is plain tables, and a cell that differs is marked by a sign and bold type as well as by colour.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from html import escape
from typing import Any, Literal, Self

from labkit.exercises.attempt import Attempt, clip, same, show
from labkit.exercises.exercise import Case, Exercise
from labkit.foundation.notebook import folded


class NotSolved(AssertionError):
    """What a check raises for a grader. Its message is the verdict as text, which never holds the solution."""


@dataclass(frozen=True, repr=False)
class Result:
    """What `check` found. A notebook shows it as HTML, a terminal as text."""

    exercise: Exercise
    status: Literal["passed", "failed", "unsolved"]
    case: Case | None = None  # the smallest failing case, or the worked example
    expected: Any = None
    yours: Attempt | None = None
    mistake: str | None = None  # the explanation, if the function behaves like a known wrong answer
    answers: tuple[Attempt, ...] = ()  # yours, to every case
    show_solution: bool = True

    @property
    def passed(self) -> bool:
        return self.status == "passed"

    @property
    def headline(self) -> str:
        verdict = {
            "passed": f"correct on all {len(self.exercise.cases)} cases.",
            "failed": "not right yet. The smallest case that fails:",
            "unsolved": "not solved yet. The goal:",
        }
        return f"{self.exercise.name}: {verdict[self.status]}"

    def delivered(self, raises: bool, show_solution: bool) -> Self:
        if raises and not self.passed:
            raise NotSolved(repr(self))
        return replace(self, show_solution=show_solution and self.exercise.has_source)

    def blocks(self) -> Iterator[tuple[str, str]]:
        """What stands under the headline, each as text and as HTML."""
        yours = self.yours
        if self.case is not None:
            yield verbatim(self.exercise.call_text(self.case))
            text = f"yours:    {yours.error or show(yours.value)}\n" if yours else ""
            yield f"{text}expected: {show(self.expected)}", _comparison(self)
        if yours and (remark := yours.remark(self.expected)):
            yield sentence(remark)
        if yours and yours.printed:
            yield f"printed:  {show(yours.printed)}", _prose("Your code printed:") + _pre(clip(yours.printed, 1000))
        if self.mistake:
            yield sentence(f"A common mistake: {self.mistake}")

    def __repr__(self) -> str:
        return "\n".join([self.headline, *(text for text, _ in self.blocks())]).replace("\n", "\n  ")

    def _repr_html_(self) -> str:
        sign, colour = {"passed": ("✓", "#009e73"), "failed": ("✗", "#d55e00"), "unsolved": ("○", "#888")}[self.status]
        blocks = [f"<b>{_prose(f'{sign} {self.headline}')}</b>", *(html for _, html in self.blocks())]
        if not self.passed:
            blocks += [folded(f"Hint {number}", _prose(hint)) for number, hint in enumerate(self.exercise.hints, 1)]
        if self.show_solution:
            blocks.append(
                folded("Compare with our solution" if self.passed else "Solution", _pre(self.exercise.source))
            )
        return f'<div style="border-left:4px solid {colour};padding:2px 12px;overflow-x:auto">{"".join(blocks)}</div>'


MAX_SIDE = 24  # a longer list is shown as text, not as a grid
_CODE = "font-family:monospace;color:inherit;background:none"
_CELL = "border:1px solid #8888;padding:2px 6px;min-width:1.4em;text-align:center;font-family:monospace"
_PLAIN = "border:none;background:none;padding:4px 24px 4px 0;text-align:left;vertical-align:top"
_TABLE = "border-collapse:collapse;margin:0;width:auto;table-layout:auto;color:inherit;font-size:inherit"


def _comparison(result: Result) -> str:
    """Yours beside expected, one row for each part of the answer."""
    names, yours, expected = result.exercise.part_names(result.case or ()), result.yours, result.expected
    if yours is None or yours.error:
        rows = [["", "<b>expected</b>"]]
        rows += [[name, _value(part, part)] for name, part in _split(names, expected) or [("", expected)]]
        raised = _prose("Your code raised:") + _pre(yours.error) if yours and yours.error else ""
        return raised + _layout(rows)

    your_parts, expected_parts = _split(names, yours.value), _split(names, expected)
    if not (your_parts and expected_parts):
        your_parts, expected_parts = [("", yours.value)], [("", expected)]
    rows = [["", "<b>yours</b>", "<b>expected</b>"]]
    for (name, your_part), (_, part) in zip(your_parts, expected_parts, strict=True):
        rows.append([name, _value(your_part, part), _value(part, your_part)])
    table = _layout(rows)
    return table + ("<small>* differs from the other side</small>" if "*</b>" in table else "")


def _split(names: tuple[str, ...], value: Any) -> list[tuple[str, Any]]:
    """The named parts of an answer, or nothing if it does not have that shape."""
    fits = isinstance(value, list) and len(value) == len(names)
    return list(zip(names, value, strict=True)) if fits else []


def _rows(value: Any) -> list[list[Any]]:
    """A small matrix or list as rows of cells. Anything else has none."""
    if not isinstance(value, list):
        return []
    rows = value if any(isinstance(item, list) for item in value) else [value]
    small = len(rows) <= MAX_SIDE and all(isinstance(row, list) and 0 < len(row) <= MAX_SIDE for row in rows)
    return rows if small and not any(isinstance(cell, list) for row in rows for cell in row) else []


def _value(value: Any, other: Any) -> str:
    """A value, marked where it differs from `other`."""
    rows, other_rows = _rows(value), _rows(other)
    # A grid has no brackets, so 2, [2] and [[2]] would look alike. Sides of different depth are shown as text.
    if not rows or not other_rows or isinstance(value[0], list) != isinstance(other[0], list):
        text = escape(show(value))
        return f'<code style="{_CODE}">{text if same(value, other) else f"<b>{text}*</b>"}</code>'
    other_cells = {(r, c): cell for r, row in enumerate(other_rows) for c, cell in enumerate(row)}
    lines = (
        "".join(
            _cell(cell, (r, c) not in other_cells or not same(cell, other_cells[r, c])) for c, cell in enumerate(row)
        )
        for r, row in enumerate(rows)
    )
    return _table(list(lines))


def _cell(value: Any, differs: bool) -> str:
    text = escape(show(value))
    if differs:
        return f'<td style="{_CELL};background:#e69f0055"><b>{text}*</b></td>'
    return f'<td style="{_CELL};background:{"none" if value == 0 else "#8883"}">{text}</td>'  # shows a mask's shape


def _layout(rows: list[list[str]]) -> str:
    first = 0 if any(row[0] for row in rows) else 1  # the column of names, if there are any
    return _table(["".join(f'<td style="{_PLAIN}">{cell}</td>' for cell in row[first:]) for row in rows])


def _table(rows: list[str]) -> str:
    body = "".join(f'<tr style="background:none">{row}</tr>' for row in rows)
    return f'<table style="{_TABLE}">{body}</table>'


def _pre(text: str) -> str:
    style = f"{_CODE};background:#8882;margin:6px 0;padding:6px 8px;white-space:pre-wrap"
    return f'<pre style="{style}">{escape(text)}</pre>'


def _prose(text: str) -> str:
    """A paragraph, in which what is between backticks is set as code."""
    html = re.sub(r"`([^`]+)`", rf'<code style="{_CODE}">\1</code>', escape(text))
    return f'<p style="margin:6px 0;max-width:52em">{html}</p>'


def sentence(text: str) -> tuple[str, str]:
    return text, _prose(text)


def verbatim(text: str) -> tuple[str, str]:
    return text, _pre(text)
