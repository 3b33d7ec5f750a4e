"""Requests without text: when each arrives, how long its prompt and its reply are, and what it shares with others."""

import random
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from numbers import Integral
from typing import Any

from labkit.data.tables import MAX_ROWS
from labkit.errors import LabkitError
from labkit.foundation.option_values import number, whole

MAX_TOKENS = 50_000_000  # in all; each is a place in a list
RATE = number("a number of requests per second, from 0.001 to 1,000,000,000", lambda x: 1e-3 <= x <= 1e9)
SEED = number("a whole number", lambda x: isinstance(x, Integral), int)
Pieces = tuple[tuple[Hashable, int], ...]  # what a prompt begins with, by name and length. Equal names are equal tokens


@dataclass(frozen=True, repr=False)
class Load:
    lengths: list[tuple[int, int]]  # of each prompt and its reply
    arrivals: list[float]  # seconds
    name: str = "Requests"
    shared: Sequence[Pieces] = ()  # of each prompt, or empty
    prefilled: int = 0  # so many of the first requests bring their prompt's keys along, as from another server
    notes: tuple[str, ...] = ()  # how it was read, and what was left out

    def __len__(self) -> int:
        return len(self.lengths)

    def pieces(self, index: int) -> Pieces:
        return self.shared[index] if self.shared else ()

    def pick(self, indices: Sequence[int]) -> "Load":
        return replace(
            self,
            lengths=[self.lengths[index] for index in indices],
            arrivals=[self.arrivals[index] for index in indices],
            shared=list(map(self.pieces, indices)),
            prefilled=sum(index < self.prefilled for index in indices),
        )

    def take(self, count: int) -> "Load":
        return self.pick(range(len(self))[: whole(0).checked("count", count)])

    def within(self, tokens: int) -> "Load":
        """Without the requests whose prompt and reply together are longer."""
        tokens = whole(1).checked("tokens", tokens)
        kept = self.pick([index for index, pair in enumerate(self.lengths) if sum(pair) <= tokens])
        note = f"left out {len(self) - len(kept):,} of over {tokens:,} tokens"
        return replace(kept, notes=(*self.notes, note)) if len(kept) < len(self) else self

    def behind(self, tokens: int) -> "Load":
        """Every prompt gets the same system prompt of so many tokens in front of it."""
        tokens = whole(0).checked("tokens", tokens)
        shared = [(("system prompt", tokens), *self.pieces(index)) for index in range(len(self))]
        return replace(self, lengths=[(tokens + prompt, reply) for prompt, reply in self.lengths], shared=shared)

    def at(self, rate: float, seed: int | None = 0) -> "Load":
        """The same requests as Poisson arrivals: independent of each other, `rate` a second on average."""
        rate = RATE.checked("rate", rate)
        generator = random.Random(None if seed is None else SEED.checked("seed", seed))
        gaps = [generator.expovariate(1) / rate for _ in self.lengths[1:]]
        return replace(self, arrivals=list(accumulate(gaps, initial=0.0))[: len(self)])

    def __repr__(self) -> str:
        prompt, reply = (sum(pair[part] for pair in self.lengths) / max(len(self), 1) for part in (0, 1))
        text = f"{self.name}: {len(self):,}, of {prompt:,.0f} prompt tokens and {reply:,.0f} new ones on average"
        span = max(self.arrivals, default=0)
        return "; ".join([text + f", over {span:,.0f} s" * (span >= 1), *self.notes])


def checked_load(given: Any) -> Load:
    """From a `Load`, or from pairs of lengths."""
    pairs = given.lengths if isinstance(given, Load) else given.tolist() if hasattr(given, "tolist") else given
    if not isinstance(pairs, list | tuple):
        raise LabkitError(f"Expected a list of (prompt, new) lengths, a file or a Run, not a {type(given).__name__}.")
    for index, pair in enumerate(pairs):
        is_pair = isinstance(pair, list | tuple) and len(pair) == 2 and all(isinstance(n, Integral) for n in pair)
        if not is_pair or pair[0] < 1 or pair[1] < 0:
            raise LabkitError(f"Request {index} is {pair!r:.60}. Give two whole numbers: (prompt tokens, new tokens).")
    if isinstance(given, Load) and not (len(given.arrivals) == len(pairs) and len(given.shared) in (0, len(pairs))):
        raise LabkitError(f"The load has {len(pairs):,} pairs of lengths. Give it an arrival for each.")
    return given if isinstance(given, Load) else Load([(int(a), int(b)) for a, b in pairs], [0.0] * len(pairs))


def chat_load(count: int, seed: int = 0) -> Load:
    """Made-up lengths, spread as a chat service's are: most are modest, and a few are very long."""
    count, generator = whole(0, MAX_ROWS).checked("count", count), random.Random(f"load {seed}")

    def length(median: int, spread: float, most: int) -> int:
        return min(max(round(median * generator.lognormvariate(0, spread)), 4), most)

    lengths = [(length(800, 0.7, 3000), length(150, 0.8, 1000)) for _ in range(count)]
    return Load(lengths, [0.0] * count, "Made-up chat requests")
