"""Checked exercises: write a function, then call `check` on it."""

from labkit.exercises.checker import CATALOGUE, check
from labkit.exercises.exercise import Exercise, Mistake
from labkit.exercises.result import NotSolved, Result

__all__ = ["CATALOGUE", "Exercise", "Mistake", "NotSolved", "Result", "check"]
