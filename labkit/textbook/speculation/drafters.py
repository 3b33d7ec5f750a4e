"""Drafters guess a row's next tokens. A bad guess only costs time, since the check drops it."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F

from labkit.textbook.passes import ModelRunner
from labkit.textbook.prefix_tree import common_length, prefixes_of
from labkit.textbook.row import Row, SamplePoint
from labkit.textbook.sampling import Sampler


class Drafter(ABC):
    @abstractmethod
    def propose(self, rows: list[Row]) -> None:
        """Fill each row's `draft` with at most `draft_length` tokens."""

    def forget(self, row: Row) -> None:  # noqa: B027
        """The row has left."""


class FunctionDrafter(Drafter):
    """A learner's own: function(tokens so far, k) -> up to k ids."""

    def __init__(self, function: Callable[[list[int], int], list[int]]) -> None:
        self.function = function

    def propose(self, rows: list[Row]) -> None:
        for row in rows:
            row.draft = self.function(row.tokens.copy(), row.draft_length)[: row.draft_length]


def copy_from(tokens: list[int], start: int, count: int) -> list[int]:
    """A match near the end is a loop, which goes round again."""
    copied = tokens[start : start + count]
    return [copied[i % len(copied)] for i in range(count)]


class Lookup(Drafter):
    """Find the row's last few tokens earlier in its text, and guess that the same follows."""

    NGRAMS = (6, 4, 3, 2)  # a longer match is a better guide

    def __init__(self) -> None:
        self.follows: dict[Row, dict[tuple[int, ...], int]] = {}  # n-gram -> where it last went on
        self.indexed: dict[Row, int] = {}  # how much of each row is in there

    def propose(self, rows: list[Row]) -> None:
        for row in rows:
            if (start := self.find(row)) is not None:
                row.draft = copy_from(row.tokens, start, row.draft_length)

    def find(self, row: Row) -> int | None:
        """Where the longest match went on."""
        follows = self.index(row)
        endings = (tuple(row.tokens[-size:]) for size in self.NGRAMS)
        return next((follows[ending] for ending in endings if ending in follows), None)

    def index(self, row: Row) -> dict[tuple[int, ...], int]:
        follows = self.follows.setdefault(row, {})
        for end in range(self.indexed.get(row, 1), len(row.tokens)):
            for size in self.NGRAMS:
                if size <= end:
                    follows[tuple(row.tokens[end - size : end])] = end
        self.indexed[row] = len(row.tokens)
        return follows

    def forget(self, row: Row) -> None:
        self.follows.pop(row, None)
        self.indexed.pop(row, None)


@dataclass(eq=False)
class ModelDrafter(Drafter):
    """A smaller model decodes ahead, a pass for each guess.

    It keeps its keys and values under the row's own slot numbers, in a pool of its own. So when the
    loop cuts a slot table back after the check, the draft model forgets the rejected guesses too.
    """

    runner: ModelRunner
    sampler: Sampler
    next_chunk: Callable[[int], int]  # the scheduler's
    vocabulary: int  # the target's

    def propose(self, rows: list[Row]) -> None:
        for row in rows:
            if row.slot_table.draft_cached == 0:
                self.inherit_prefixes(row)
        while rows := [row for row in rows if self.wants_more(row)]:
            self.run_pass(rows)

    def wants_more(self, row: Row) -> bool:
        ended = bool(row.draft) and row.draft[-1] in row.eos_ids
        return len(row.draft) < row.draft_length and not ended

    def inherit_prefixes(self, row: Row) -> None:
        """The draft model computes a shared prefix once too, when the first row needs it."""
        prefixes = [prefix for prefix in prefixes_of(row) if prefix.unfed == 0]
        parent = None
        for each in [*reversed(prefixes), row]:
            if parent and each.slot_table.draft_cached == 0:
                # It inherits the slots that are its parent's very own, not copies made earlier.
                each.slot_table.draft_cached = common_length(
                    each.slot_table.slots, parent.slot_table.slots
                )
            while each.is_prefix and self.unfed(each):
                self.run_pass([each])
            parent = each

    def unfed(self, row: Row) -> int:
        return len(row.tokens) + len(row.draft) - row.slot_table.draft_cached

    def run_pass(self, rows: list[Row]) -> None:
        """Rows catch up on tokens that the draft model has not seen, and then get a guess."""
        counts = self.runner.one_pass_of({row: self.next_chunk(self.unfed(row)) for row in rows})
        rows = self.runner.layout.order(counts)
        feeds, points = [], []
        for row in rows:
            is_due = counts[row] == self.unfed(row) and not row.is_prefix
            feeds.append(row.feed(row.slot_table.draft_cached, counts[row], logits=int(is_due)))
            row.slot_table.draft_cached += counts[row]
            if is_due:
                points.append(SamplePoint(row, len(row.draft)))
        # [points, the draft's vocabulary].
        logits = self.runner.run(feeds, [row.slot_table for row in rows])
        for point, token in zip(points, self.guess(points, logits), strict=True):
            point.row.draft.append(token)
        self.runner.stop_the_clock()

    def guess(self, points: list[SamplePoint], logits: torch.Tensor) -> list[int]:
        return self.choose(points, logits).tolist() if points else []

    def choose(self, points: list[SamplePoint], logits: torch.Tensor) -> torch.Tensor:
        # Two models with one tokenizer can still round their tables up to different sizes.
        logits = F.pad(logits.float(), (0, self.vocabulary - logits.shape[-1]), value=-torch.inf)
        return self.sampler.choose(points, self.sampler.process(points, logits))
