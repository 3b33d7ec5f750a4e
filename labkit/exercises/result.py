"""The verdict on one exercise."""

from dataclasses import dataclass
from typing import Any, Literal

from labkit.exercises.attempt import Attempt
from labkit.exercises.exercise import Case, Exercise
from labkit.exercises.values import show
from labkit.exercises.view import render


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

    def __repr__(self) -> str:
        lines = [self.headline]
        if self.case is not None:
            lines.append(self.exercise.call_text(self.case))
            if self.yours:
                lines.append(f"yours:    {self.yours.error or show(self.yours.value)}")
            lines.append(f"expected: {show(self.expected)}")
        if self.yours and (remark := self.yours.remark(self.expected)):
            lines.append(remark)
        if self.yours and self.yours.printed:
            lines.append(f"printed:  {show(self.yours.printed)}")
        if self.mistake:
            lines.append(f"A common mistake: {self.mistake}")
        return "\n  ".join(lines)

    def _repr_html_(self) -> str:
        return render(self)
