"""Compare a learner's function with the solution, smallest case first, and word the verdict.

The verdict's text inherits its colour and every tint is translucent, so light and dark themes both work. GitHub strips
styles, so the structure is plain tables, and a cell that differs has a sign and bold type as well as a colour.
"""

import re
from collections.abc import Callable, Container, Iterator, Mapping
from dataclasses import dataclass, replace
from html import escape
from types import MappingProxyType
from typing import Any, Literal, Self

from labkit.errors import LabkitError, unknown
from labkit.exercises import costs, decoding, masks
from labkit.exercises.attempt import Attempt, attempt, clip, opaque_parts, same, show, size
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
    style = f"{_CODE};background:#8882;margin:6px 0;padding:6px 8px;white-space:pre-wrap;word-break:normal"
    return f'<pre style="{style}">{escape(text)}</pre>'


def _prose(text: str) -> str:
    """A paragraph, in which what is between backticks is set as code."""
    html = re.sub(r"`([^`]+)`", rf'<code style="{_CODE}">\1</code>', escape(text))
    return f'<p style="margin:6px 0;max-width:52em">{html}</p>'


def sentence(text: str) -> tuple[str, str]:
    return text, _prose(text)


def verbatim(text: str) -> tuple[str, str]:
    return text, _pre(text)


CATALOGUE: Mapping[str, Exercise] = MappingProxyType(
    {each.name: each for module in (masks, costs, decoding) for each in vars(module).values() if type(each) is Exercise}
)


def check(
    function: Callable[..., Any],
    name: str | Exercise | None = None,
    *,
    raises: bool = False,
    show_solution: bool = True,
) -> Result:
    """Check `function` against the exercise of the same name, the one called `name`, or an `Exercise` of your own.

    Nothing that the function does raises here, so an unsolved exercise never stops a notebook. For a grader,
    `raises=True` raises `NotSolved` unless it passes, and `show_solution=False` leaves the solution out of the verdict.
    """
    if not callable(function):
        raise LabkitError("check needs the function itself, with no quotes and no call: check(left_pad).")
    exercise = _find(name or getattr(function, "__name__", type(function).__name__))
    return judge(function, exercise).delivered(raises, show_solution)


def _find(name: object) -> Exercise:
    if isinstance(name, Exercise):
        _refuse_if_unsound(name)
        return name
    if not isinstance(name, str):
        raise LabkitError(f"check takes an Exercise, or the name of one, not a {type(name).__name__}.")
    if name not in CATALOGUE:
        raise unknown("exercise", name, CATALOGUE)
    return CATALOGUE[name]


def _refuse_if_unsound(exercise: Exercise) -> None:
    """Each of these faults would let a wrong answer pass, or a right one fail."""
    answers = []
    for case in (exercise.example, *exercise.cases):
        answer, call = attempt(exercise.solution, case), clip(exercise.call_text(case))
        if answer.error:
            raise LabkitError(f"The exercise's own solution fails on {call}: {answer.error}")
        if parts := opaque_parts(answer.value):
            raise LabkitError(
                f"The exercise's solution returns a {parts[0].kind} for {call}, which a check cannot compare. "
                "Return numbers, strings, None, or lists, tuples, arrays or tensors of them."
            )
        if not answer.agrees_with(attempt(exercise.solution, case)):
            raise LabkitError(f"The exercise's solution gives NaN, or another answer each time, for {call}.")
        answers.append(answer.value)
    if all(value is None for value in answers):
        raise LabkitError("The exercise's solution returns None for every case. A check compares what is returned.")


def judge(function: Callable[..., Any], exercise: Exercise, files: Container[str] = ()) -> Result:
    cases = sorted(exercise.cases, key=size)
    yours = tuple(attempt(function, case, files) for case in cases)

    def first_difference(other: Callable[..., Any]) -> int | None:
        return next((i for i, case in enumerate(cases) if not yours[i].agrees_with(attempt(other, case))), None)

    if all(answer.blank for answer in yours):
        goal = attempt(exercise.solution, exercise.example).value
        return Result(exercise, "unsolved", exercise.example, goal, answers=yours)
    index = first_difference(exercise.solution)
    if index is None:
        return Result(exercise, "passed")
    # A mistake is named only if it explains every case: on one small case, many wrong answers look alike.
    mistake = next((known.explanation for known in exercise.mistakes if first_difference(known.function) is None), None)
    expected = attempt(exercise.solution, cases[index]).value
    return Result(exercise, "failed", cases[index], expected, yours[index], mistake, yours)
