"""The loads that `capacity` tests a server with, all drawn from the one that it was given."""

import random
from bisect import bisect
from dataclasses import replace
from itertools import accumulate
from statistics import fmean

from labkit.simulation.load import Load, Pieces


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
