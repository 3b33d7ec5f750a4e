"""Checked exercises: write a function, then call `check` on it."""

from labkit.exercises.checker import CATALOGUE, NotSolved, Result, check
from labkit.exercises.exercise import Exercise, Mistake

__all__ = ["CATALOGUE", "Exercise", "Mistake", "NotSolved", "Result", "check"]
