"""The one exception that labkit raises on purpose."""

from collections.abc import Iterable
from difflib import get_close_matches


class LabkitError(Exception):
    """A refusal. Its message names the cause and the way out."""


def unknown(what: str, given: object, known: Iterable[str]) -> LabkitError:
    """The error for a misspelt name, with the nearest real one."""
    names = list(known)
    nearest = get_close_matches(str(given).lower(), names, n=1)
    hint = f"Did you mean {nearest[0]!r}?" if nearest else f"Choose from: {', '.join(names)}."
    return LabkitError(f"Unknown {what} {given!r}. {hint}")
