"""Timing work fairly. Whatever labkit measures, from a kernel to a whole benchmark, is timed here."""

import gc
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import TypeVar

import torch

from labkit.textbook.device import synchronize

Name = TypeVar("Name")
Outcome = TypeVar("Outcome")


def timed(work: Callable[[], Outcome], device: torch.device) -> tuple[float, Outcome]:
    """Its seconds, with what it left queued on the device, and what it returned."""
    synchronize(device)
    started = time.perf_counter()
    outcome = work()
    synchronize(device)
    return time.perf_counter() - started, outcome


def race(
    contenders: Mapping[Name, Callable[[], object]], repeats: int, device: torch.device
) -> dict[Name, list[float]]:
    """Each one's seconds in each round. They take turns, so that a drift in the machine's speed hits all alike."""
    seconds: dict[Name, list[float]] = {name: [] for name in contenders}
    for repeat in range(repeats):
        for name in reversed(seconds) if repeat % 2 else seconds:
            seconds[name].append(timed(contenders[name], device)[0])
    return seconds


@contextmanager
def collector_paused() -> Iterator[None]:
    """For work that makes very many objects: the garbage collector would walk all of torch's too, which is slow."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()
