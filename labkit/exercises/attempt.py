"""One call of a learner's function, whatever it does: mutate its input, print, raise or never return."""

import dis
import re
import sys
import traceback
from collections.abc import Callable, Container, Iterator
from contextlib import contextmanager, redirect_stdout
from copy import deepcopy
from dataclasses import dataclass
from io import StringIO
from types import FrameType
from typing import Any

from labkit.exercises.exercise import Case
from labkit.exercises.values import clip, plain, same

MAX_STEPS = 50_000  # lines run in one call; a solution needs a few hundred
IDLE = ("RESUME", "NOP", "LOAD_CONST", "POP_TOP", "RETURN_", "COPY_FREE_VARS", "LOAD_DEREF")  # an empty body's bytecode


class EndlessLoop(BaseException):
    """Not an `Exception`, so that the learner's own `except Exception` lets it through."""


@dataclass(frozen=True)
class Attempt:
    """What one call gave."""

    value: Any = None
    error: str | None = None
    printed: str = ""
    blank: bool = False  # it behaved like a stub

    def agrees_with(self, other: "Attempt") -> bool:
        if self.error or other.error:
            return _exception_type(self.error) == _exception_type(other.error)
        return same(self.value, other.value)

    def remark(self, expected: Any) -> str:
        """What a table of the two values would not make plain."""
        if self.error or self.value is not None or expected is None:
            return ""
        advice = "Printing a result does not hand it back" if self.printed else "It ended without handing a result back"
        return f"Your function returned None. {advice}: is a `return` missing?"


def attempt(function: Callable[..., Any], case: Case) -> Attempt:
    """Call `function` on a copy of the case."""
    arguments, output = deepcopy(case), StringIO()
    try:
        with redirect_stdout(output), step_limit({_filename(function)}):
            value = function(*arguments)
        value = plain(value)
    except (Exception, SystemExit, EndlessLoop) as error:
        message = clip(f"{type(error).__name__}: {error}".removesuffix(": ")) + _place(error, function)
        return Attempt(error=message, printed=output.getvalue(), blank=isinstance(error, NotImplementedError))
    blank = value is ... or (value is None and not output.getvalue() and _is_empty(function))
    return Attempt(value, printed=output.getvalue(), blank=blank)


def _exception_type(error: str | None) -> str:
    return re.split(r"[:\n]", str(error))[0]


def _place(error: BaseException, function: Callable[..., Any]) -> str:
    """The last line of the learner's own cell that ran."""
    own = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename == _filename(function)]
    if not own:  # the call itself failed
        return ""
    return f"\nat line {own[-1].lineno}" + (f": {clip(own[-1].line)}" if own[-1].line else "")


def _is_empty(function: Callable[..., Any]) -> bool:
    """Its body computes nothing, like `pass`, `...` or `return None`."""
    if not hasattr(function, "__code__"):
        return True
    return all(step.opname.startswith(IDLE) for step in dis.get_instructions(function))


def _filename(function: Callable[..., Any]) -> str | None:
    return getattr(getattr(function, "__code__", None), "co_filename", None)


@contextmanager
def step_limit(files: Container[str | None]) -> Iterator[None]:
    """Count the lines run in these files or cells. A count, unlike a clock, is the same everywhere."""
    steps = 0

    def count(frame: FrameType, event: str, argument: Any) -> Any:
        nonlocal steps
        if frame.f_code.co_filename not in files:
            return None
        steps += 1
        if steps > MAX_STEPS:
            raise EndlessLoop(f"still running after {MAX_STEPS:,} steps. Does every loop move towards its end?")
        return count

    previous = sys.gettrace()
    sys.settrace(count)
    try:
        yield
    finally:
        sys.settrace(previous)
