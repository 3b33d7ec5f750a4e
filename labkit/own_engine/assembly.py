"""A copy of our engine, with some of its definitions replaced."""

import inspect
from collections.abc import Mapping
from functools import lru_cache
from types import CodeType, FunctionType, ModuleType
from typing import Any

from labkit.own_engine import engine

Pieces = Mapping[str, Any]  # functions and classes, by their names in engine.py
SOURCE = inspect.getsource(engine)


def assemble(pieces: Pieces, source: str = SOURCE) -> Any:
    """The rest of the engine looks its pieces up by name, so it calls the ones put in here."""
    module = ModuleType(engine.__name__)
    exec(_compiled(source), vars(module))
    vars(module).update(pieces)
    return module


@lru_cache(64)
def _compiled(source: str) -> CodeType:
    return compile(source, engine.__file__, "exec")


def functions_of(piece: Any) -> list[FunctionType]:
    """A function itself, or the methods of a class."""
    members = vars(piece).values() if inspect.isclass(piece) else [piece]
    return [function for member in members if inspect.isfunction(function := inspect.unwrap(member))]
