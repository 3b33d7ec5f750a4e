"""One call of a learner's function, whatever it does, and its answer as plain data that can be compared."""

import dis
import inspect
import math
import re
import sys
import traceback
from collections.abc import Callable, Container, Iterator
from contextlib import contextmanager, redirect_stdout
from copy import deepcopy
from dataclasses import dataclass
from io import StringIO
from types import FrameType, FunctionType
from typing import Any

from labkit.exercises.exercise import Case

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


def attempt(function: Callable[..., Any], case: Case, files: Container[str] = ()) -> Attempt:
    """Call `function` on a copy of the case. `files` are the learner's cells, if not that of the function itself."""
    arguments, output = deepcopy(case), StringIO()
    files = files or files_of(function)
    try:
        with redirect_stdout(output), step_limit(files):
            value = function(*arguments)
        value = plain(value)
    except (Exception, SystemExit, EndlessLoop) as error:
        is_a_stub = isinstance(error, NotImplementedError)
        return Attempt(error=describe_error(error, files), printed=output.getvalue(), blank=is_a_stub)
    blank = value is ... or (value is None and not output.getvalue() and _is_empty(function))
    return Attempt(value, printed=output.getvalue(), blank=blank)


def _exception_type(error: str | None) -> str:
    return re.split(r"[:\n]", str(error))[0]


def describe_error(error: BaseException, files: Container[str]) -> str:
    """With the last of the learner's own lines that ran, if one did."""
    text = clip(f"{type(error).__name__}: {error}".removesuffix(": "))
    if own := [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename in files]:
        return f"{text}\nin {own[-1].name}, at line {own[-1].lineno}: {clip(own[-1].line or '')}".removesuffix(": ")
    return f"{text}\nIs a `return` missing?" if "NoneType" in text else text


def _is_empty(function: Callable[..., Any]) -> bool:
    """Its body computes nothing, like `pass`, `...` or `return None`."""
    if not hasattr(function, "__code__"):
        return True
    return all(step.opname.startswith(IDLE) for step in dis.get_instructions(function))


def functions_of(piece: Any) -> list[FunctionType]:
    """A function itself, or the methods of a class."""
    members = vars(piece).values() if inspect.isclass(piece) else [piece]
    return [function for member in members if inspect.isfunction(function := inspect.unwrap(member))]


def files_of(*pieces: Any) -> set[str]:
    return {function.__code__.co_filename for piece in pieces for function in functions_of(piece)}


@contextmanager
def step_limit(files: Container[str]) -> Iterator[None]:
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


@dataclass(frozen=True)
class Opaque:
    """Stands for a value that no exercise asks for. Its text holds no address, so it is the same in every run."""

    kind: str

    def __repr__(self) -> str:
        return f"<{self.kind}>"


def plain(value: Any) -> Any:
    """A copy made of lists, numbers and strings. Tensors, arrays, tuples and booleans are all welcome."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, list | tuple | range):
        return [plain(item) for item in value]
    if isinstance(value, int):
        return int(value) if value.bit_length() < 256 else Opaque("huge integer")
    if value is None or value is ... or isinstance(value, float | str):
        return value
    return Opaque(type(value).__name__)


def opaque_parts(value: Any) -> list[Opaque]:
    """What `plain` could not convert, and so cannot be compared."""
    if isinstance(value, list):
        return [part for item in value for part in opaque_parts(item)]
    return [value] if isinstance(value, Opaque) else []


def same(yours: Any, expected: Any) -> bool:
    """Equality, with room for float32 rounding where a float is expected."""
    if isinstance(expected, list):
        return isinstance(yours, list) and len(yours) == len(expected) and all(map(same, yours, expected))
    if isinstance(expected, float) and isinstance(yours, int | float):
        return math.isclose(yours, expected, rel_tol=1e-5, abs_tol=1e-6)
    return yours == expected


def size(value: Any) -> tuple[int, float]:
    """A sort key for cases: fewer values first, then smaller ones."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, list | tuple):
        sizes = [size(item) for item in value]
        return sum(count for count, _ in sizes), sum(total for _, total in sizes)
    if isinstance(value, str):
        return 1, len(value)
    return 1, abs(value) if isinstance(value, int | float) else 0


def clip(text: str, limit: int = 200) -> str:
    return text if len(text) <= limit else text[:limit] + "..."


def show(value: Any) -> str:
    """A short `repr`, without the noise in a float's last digits."""
    if isinstance(value, list):
        return clip(f"[{', '.join(map(show, value[:100]))}]")
    return clip(repr(float(f"{value:.6g}") if isinstance(value, float) else value))
