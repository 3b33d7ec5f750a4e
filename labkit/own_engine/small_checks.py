"""A stage's pieces on its small cases, against our solution and against the usual wrong answers."""

import inspect
import math
import traceback
from collections.abc import Callable
from contextlib import redirect_stdout
from dataclasses import dataclass
from io import StringIO
from typing import Any

from labkit.exercises.attempt import EndlessLoop, step_limit
from labkit.exercises.values import clip, plain, show
from labkit.own_engine.assembly import Pieces, assemble, functions_of
from labkit.own_engine.stages import Stage


@dataclass(frozen=True)
class Answer:
    """What one case saw, or the error that ended it."""

    values: dict[str, Any]
    error: BaseException | None = None
    printed: str = ""

    def agrees_with(self, other: "Answer") -> bool:
        if self.error or other.error:
            return type(self.error) is type(other.error)
        return _close(list(self.values.values()), list(other.values.values()))


@dataclass(frozen=True)
class SmallChecks:
    is_blank: bool = False  # a piece is still a stub
    is_endless: bool = False
    difference: str = ""  # the first case that fails, with both answers
    printed: str = ""  # by the learner's code, in that case
    mistake: str | None = None  # the explanation of the wrong answer that behaves alike on every case


def check_small(stage: Stage, pieces: Pieces) -> SmallChecks:
    def answers(engine: Any) -> list[Answer]:
        return [_answer(case, engine, pieces) for case in stage.cases]

    yours, ours = answers(assemble(pieces)), answers(assemble({}))
    if any(isinstance(answer.error, NotImplementedError) for answer in yours):
        return SmallChecks(is_blank=True)
    for case, answer, expected in zip(stage.cases, yours, ours, strict=True):
        if not answer.agrees_with(expected):
            alike = (slip for slip in stage.mistakes if all(map(Answer.agrees_with, yours, answers(slip.engine()))))
            return SmallChecks(
                is_endless=any(isinstance(each.error, EndlessLoop) for each in yours),
                difference=f"{inspect.getdoc(case)}\n{_contrast(answer, expected, pieces)}",
                printed=answer.printed,
                mistake=next((slip.explanation for slip in alike), None),
            )
    return SmallChecks()


def describe_error(error: BaseException, pieces: Pieces) -> str:
    """With the last of the learner's own lines that ran, if one did."""
    text, own = clip(f"{type(error).__name__}: {error}".removesuffix(": ")), _files(pieces)
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename in own]
    if frames:
        return f"{text}\nin {frames[-1].name}, line {frames[-1].lineno}: {frames[-1].line}".removesuffix(": ")
    return f"{text}\nIs a `return` missing?" if "NoneType" in text else text


def _answer(case: Callable[[Any], dict[str, Any]], engine: Any, pieces: Pieces) -> Answer:
    output = StringIO()
    try:
        with redirect_stdout(output), step_limit(_files(pieces)):
            values = {name: plain(value) for name, value in case(engine).items()}
    except (Exception, SystemExit, EndlessLoop) as error:
        return Answer({}, error, output.getvalue())
    return Answer(values, printed=output.getvalue())


def _contrast(yours: Answer, ours: Answer, pieces: Pieces) -> str:
    if yours.error:
        return describe_error(yours.error, pieces)
    wrong = [name for name in ours.values if not _close(yours.values[name], ours.values[name])]
    return "\n".join(
        f"{name}\n  yours:    {show(yours.values[name])}\n  expected: {show(ours.values[name])}" for name in wrong
    )


def _close(yours: Any, ours: Any) -> bool:
    """There are many right orders in which to add up floats."""
    if isinstance(ours, list):
        return isinstance(yours, list) and len(yours) == len(ours) and all(map(_close, yours, ours))
    if isinstance(ours, float) and isinstance(yours, int | float):
        return math.isclose(yours, ours, abs_tol=1e-4) or (math.isnan(yours) and math.isnan(ours))
    return yours == ours


def _files(pieces: Pieces) -> set[str]:
    return {function.__code__.co_filename for piece in pieces.values() for function in functions_of(piece)}
