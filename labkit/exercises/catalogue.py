"""Every exercise by name, in lesson order."""

from collections.abc import Mapping
from types import MappingProxyType

from labkit.exercises.exercise import Exercise
from labkit.exercises.lessons import (
    attention,
    caches,
    chunks,
    decoding,
    padding,
    prefix,
    roofline,
    server,
    speculation,
    stopping,
    whisper,
)

_LESSONS = (decoding, padding, prefix, chunks, caches, roofline, stopping, speculation, whisper, server, attention)

CATALOGUE: Mapping[str, Exercise] = MappingProxyType(
    {exercise.name: exercise for lesson in _LESSONS for exercise in lesson.EXERCISES}
)
