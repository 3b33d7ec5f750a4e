"""Checked exercises: write a function on plain lists, then call `check` on it."""

from labkit.exercises.catalogue import CATALOGUE
from labkit.exercises.checker import check
from labkit.exercises.exercise import Exercise, Mistake
from labkit.exercises.result import Result

__all__ = ["CATALOGUE", "Exercise", "Mistake", "Result", "check"]
