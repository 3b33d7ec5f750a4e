"""The one exception that labkit raises on purpose, and the wording of its messages."""

from collections.abc import Iterable
from difflib import get_close_matches
from typing import Any


class LabkitError(Exception):
    """A refusal. Its message names the cause and the way out."""


def describe(failure: BaseException) -> str:
    """Another library's error, short enough for the middle of a sentence."""
    message = " ".join(str(failure).split())[:160].rstrip(".")
    return f"{type(failure).__name__} ({message})" if message else type(failure).__name__


def unknown(what: str, given: object, known: Iterable[str]) -> LabkitError:
    """The error for a misspelt name, with the nearest real one."""
    names = list(known)
    folded, typed = {name.lower(): name for name in names}, str(given).lower()
    longer = [name for name in folded if len(typed) > 2 and name.startswith(typed)]
    nearest = [folded[name] for name in get_close_matches(typed, longer or folded, n=1, cutoff=0 if longer else 0.6)]
    hint = f"Did you mean {nearest[0]!r}?" if nearest else f"Choose from: {', '.join(names)}."
    return LabkitError(f"Unknown {what} {given!r}. {hint}")


def expect(name: str, value: object, kind: Any) -> None:
    """Refuse an argument of the wrong kind at the door, where the cause is still plain."""
    if not isinstance(value, kind):
        raise LabkitError(f"{name} must be a {kind.__name__}, not {value!r:.80}.")
