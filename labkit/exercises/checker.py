"""Compare a learner's function with the solution, smallest case first."""

from collections.abc import Callable, Container, Mapping
from types import MappingProxyType
from typing import Any

from labkit.errors import LabkitError, unknown
from labkit.exercises import costs, decoding, masks
from labkit.exercises.attempt import attempt, clip, opaque_parts, size
from labkit.exercises.exercise import Exercise
from labkit.exercises.result import Result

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
