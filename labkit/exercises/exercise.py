"""What an exercise is made of."""

import ast
import inspect
import re
import textwrap
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from labkit.errors import LabkitError

Case = tuple[Any, ...]  # the arguments of one call


@dataclass(frozen=True)
class Mistake:
    """A known wrong answer, and what to tell a learner whose function behaves like it."""

    explanation: str
    function: Callable[..., Any]

    def __post_init__(self) -> None:
        if not isinstance(self.explanation, str) or not callable(self.function):
            raise LabkitError("A Mistake takes its explanation first, and then the wrong function.")


@dataclass(frozen=True, repr=False)
class Exercise:
    """A function to write. The solution supplies its name, its stub and the expected answers."""

    lesson: int
    solution: Callable[..., Any]
    task: str = ""  # Markdown, for your notebook
    hints: tuple[str, ...] = ()
    example: Case = ()  # shown as the goal until the learner has started
    cases: tuple[Case, ...] = ()
    mistakes: tuple[Mistake, ...] = ()
    parts: tuple[str, ...] = ()  # the names of the results, when there are several
    imports: str = ""  # what a notebook cell needs above the function

    def __post_init__(self) -> None:
        if not inspect.isfunction(self.solution) or not self.name.isidentifier():
            raise LabkitError("An exercise's solution must be a function made with `def`, since it gives the name.")
        if not isinstance(self.task, str):
            raise LabkitError(f"The task of {self.name} must be text, not a {type(self.task).__name__}.")
        object.__setattr__(self, "task", inspect.cleandoc(self.task))
        for field, kind in (("hints", str), ("cases", tuple), ("mistakes", Mistake), ("parts", str)):
            given = getattr(self, field)
            items = tuple(given) if isinstance(given, Iterable) and not isinstance(given, str) else None
            if items is None or not all(isinstance(item, kind) for item in items):
                raise LabkitError(f"The {field} of {self.name} must be a list, with a {kind.__name__} for each.")
            object.__setattr__(self, field, items)
        if not self.cases:
            raise LabkitError(f"{self.name} has no cases, so any function would pass. Give it some.")
        signature = inspect.signature(self.solution)
        for case in (self.example, *self.cases):
            if not _fits(case, signature):
                raise LabkitError(
                    f"{case!r} is not a tuple of arguments for {self.name}{signature}. One argument is written (x,)."
                )

    def __repr__(self) -> str:
        return f"<Exercise {self.name}, lesson {self.lesson}>"

    @property
    def name(self) -> str:
        return self.solution.__name__

    @property
    def has_source(self) -> bool:
        """Python keeps none for a function that was compiled, or made by `exec`."""
        try:
            return bool(self.source)
        except OSError:
            return False

    @property
    def source(self) -> str:
        """The solution, ready to paste into a cell."""
        function = textwrap.dedent(inspect.getsource(self.solution))
        return f"{self.imports}\n\n\n{function}" if self.imports else function

    @property
    def stub(self) -> str:
        """The solution with its body taken out."""
        return without_bodies(self.source)

    def part_names(self, case: Case) -> tuple[str, ...]:
        return self.parts

    def call_text(self, case: Case) -> str:
        """The call that a case stands for, as a learner would type it."""
        values = inspect.signature(self.solution).bind(*case).arguments
        arguments = (f"{name}={_as_typed(value)}" for name, value in values.items())
        return f"{self.name}({', '.join(arguments)})"


def _fits(case: object, signature: inspect.Signature) -> bool:
    try:
        return isinstance(case, tuple) and bool(signature.bind(*case))
    except TypeError:
        return False


def _as_typed(value: Any) -> str:
    """On one line, which a tensor's `repr` is not."""
    return getattr(value, "__name__", None) or re.sub(r"\n\s*", " ", repr(value))


def without_bodies(source: str) -> str:
    """Each function and method keeps its signature and its docstring, and raises NotImplementedError."""
    tree, lines = ast.parse(source), source.splitlines()
    definitions = [part for node in tree.body for part in (node.body if isinstance(node, ast.ClassDef) else [node])]
    for function in reversed([node for node in definitions if isinstance(node, ast.FunctionDef)]):
        first = function.body[0]
        if ast.get_docstring(function):
            kept = lines[: first.end_lineno]
        else:
            kept = [*lines[: first.lineno - 1], lines[first.lineno - 1][: first.col_offset].rstrip()]
            while not kept[-1].strip() or kept[-1].lstrip().startswith("#"):  # a comment could give the answer away
                kept.pop()
        lines = [*kept, " " * (function.col_offset + 4) + "raise NotImplementedError", *lines[function.end_lineno :]]
    return "\n".join(lines) + "\n"
