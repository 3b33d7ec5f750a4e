"""The loads that `capacity` tests a server with, all drawn from the one that it was given."""

import random
from bisect import bisect
from dataclasses import replace
from itertools import accumulate
from statistics import fmean

import numpy as np

from labkit.simulation.load import Load, Pieces

DRAWS, TAIL = 400, (98, 99, 99.3)


def mean_reply(load: Load) -> float:
    return fmean(reply for _, reply in load.lengths)


def shortened(load: Load, most: int) -> Load:
    return replace(load, lengths=[(prompt, min(reply, most)) for prompt, reply in load.lengths])


def spaced(load: Load, seconds: float) -> Load:
    return replace(load, arrivals=[seconds * place for place in range(len(load))])


def common(load: Load) -> Pieces:
    """What all its prompts begin with."""
    same = [len(set(pieces)) == 1 for pieces in zip(*load.shared, strict=False)]
    return load.pieces(0)[: [*same, False].index(False)]


def sample(load: Load, size: int, seed: int) -> Load:
    """The same mix of requests, however often the load repeats them."""
    start = len(common(load))
    if any(len(pieces) > start for pieces in load.shared):  # keep conversations in order, and each copy to itself
        copies, indices = zip(*(divmod(place, len(load)) for place in range(size)), strict=True)
        shared = [
            load.shared[index][:start] + tuple(((name, copy), length) for name, length in load.shared[index][start:])
            for copy, index in zip(copies, indices, strict=True)
        ]
        return replace(load.pick(indices), shared=shared)
    ranked = sorted(range(len(load)), key=load.lengths.__getitem__)
    chosen = [ranked[int((place + 0.5) * len(load) / size)] for place in range(size)]
    random.Random(seed).shuffle(chosen)
    return load.pick(chosen)


def typical(load: Load, rows: float, seed: int) -> Load:
    """With Poisson arrivals, one a second. About `rows` run at once.

    A percentile rests on a run's few worst bursts, so one draw may be far calmer than a long run is. Of many draws,
    this is the one whose bursts are most like those of all the draws together.
    """
    gaps = np.random.RandomState(seed % 2**32).exponential(size=(DRAWS, len(load)))
    draws = (gaps / gaps.mean(axis=1, keepdims=True)).cumsum(axis=1)
    prompts, replies = np.array(load.lengths).T
    prompts, lives = prompts / prompts.mean(), max(rows, 1) * replies / replies.mean()
    bursts = np.array([_bursts(times, prompts, lives) for times in draws])  # [draws, measures, requests]
    own, overall = np.percentile(bursts, TAIL, axis=2), np.percentile(bursts, TAIL, axis=(0, 2))[:, None]
    times = draws[np.square(own / overall - 1).sum(axis=(0, 2)).argmin()]
    return replace(load, arrivals=(times - times[0]).tolist())


def _bursts(times: np.ndarray, prompts: np.ndarray, lives: np.ndarray) -> list[np.ndarray]:
    """For each request: the prefill that arrives during its reply, and that queues up to it at a few speeds."""
    arrived = prompts.cumsum()
    stalls = (arrived[np.searchsorted(times, times + lives, side="right") - 1] - arrived) / lives
    backlogs = (arrived - speed * times for speed in (1.25, 2, 4))
    return [1 + stalls, *(backlog - np.minimum.accumulate(backlog - prompts) for backlog in backlogs)]


def faster(load: Load, factor: float) -> Load:
    return replace(load, arrivals=[arrival / factor for arrival in load.arrivals])


def under_way(load: Load, count: int, seed: int) -> Load:
    """What a look at a busy server finds: long replies more often than short ones, each somewhere on its way."""
    generator, ranked, lengths = random.Random(seed), sorted(load.lengths), []
    ends = list(accumulate(reply for _, reply in ranked))
    for place in range(count):  # at even distances among all the new tokens
        prompt, reply = ranked[bisect(ends, (place + 0.5) * ends[-1] / count)]
        done = generator.randrange(reply)
        lengths.append((prompt + done, reply - done))
    generator.shuffle(lengths)
    return Load(lengths, [0.0] * count, shared=[common(load)] * count, prefilled=count)


def after(first: Load, load: Load) -> Load:
    """`first` are under way."""
    note = f"a sample of {len(load):,}, after {len(first):,} that were already under way"
    lengths, arrivals = first.lengths + load.lengths, first.arrivals + load.arrivals
    shared = [*first.shared, *map(load.pieces, range(len(load)))]
    return Load(lengths, arrivals, load.name, shared, len(first) + load.prefilled, (*load.notes, note))
