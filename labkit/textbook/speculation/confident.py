"""Drafters for the adaptive schedule. They stop at a guess whose chance is too low."""

import math
from collections import defaultdict
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch

from labkit.textbook.device import read_back
from labkit.textbook.row import Row, SamplePoint
from labkit.textbook.speculation.adaptive import RECENT, Acceptance, Adaptive
from labkit.textbook.speculation.drafters import Drafter, ModelDrafter, copy_from

FADING = 0.75  # what a pair of equal tokens counts, against the pair after it
GRADES = 10  # of likeness. Each has an acceptance rate of its own
GOOD_MATCH = 0.5  # a likeness that takes three equal tokens, or more with a changed one among them
MOST_COPIED = 8  # that a draft model checks in one pass


def faded(likeness: Any, is_equal: Any) -> Any:
    return FADING * likeness + (1 - FADING) * is_equal


@dataclass
class Likeness:
    """For each place in a text, from 0 to 1: how like the text's end the tokens before it are.

    Unlike an n-gram, a match outlives a changed word. So a copy goes on right after an edit.
    """

    tokens: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int64))
    scores: np.ndarray = field(default_factory=lambda: np.zeros(0))

    def best(self, text: list[int]) -> tuple[int, float]:
        """The latest of the likest places, and its score. `text` may only grow between calls."""
        known = len(self.tokens)
        self.tokens = np.append(self.tokens, np.array(text[known:], np.int64))
        first = max(known, len(text) - RECENT)  # earlier tokens have faded away
        scores = np.append(self.scores, np.zeros(first - known))
        for end in range(first, len(text)):
            scores = np.append(0, faded(scores, self.tokens[:end] == self.tokens[end]))
        self.scores = scores
        place = len(scores) - 1 - int(scores[::-1].argmax())
        return place, scores[place]


class ConfidentLookup(Drafter):
    """The better a match, the likelier it goes on. So a poor one gets a short draft, or none."""

    def __init__(self, schedule: Adaptive) -> None:
        self.schedule, schedule.drafter_decides = schedule, True
        self.likeness: dict[Row, Likeness] = defaultdict(Likeness)
        priors = (((grade + 0.5) / (GRADES + 1)) ** 1.5 for grade in range(GRADES + 1))
        self.by_grade = [Acceptance(prior) for prior in priors]
        self.last: dict[Row, tuple[int, list[tuple[int, Acceptance]]]] = {}  # length and guesses

    def propose(self, rows: list[Row]) -> None:
        for row in rows:
            self.learn(row)
            guesses, chance, profit = self.guesses(row), 1.0, 0.0
            self.last[row] = len(row.tokens), guesses
            for token, acceptance in guesses:
                chance *= acceptance.chance
                if chance <= self.schedule.costs[row]:
                    break
                row.draft.append(token)
                profit += chance - self.schedule.costs[row]
            if profit <= self.schedule.entry:
                row.draft = []

    def guesses(self, row: Row) -> list[tuple[int, Acceptance]]:
        start, likeness = self.likeness[row].best(row.tokens)
        guesses = []
        for token in copy_from(row.tokens, start, row.draft_length) if likeness else ():
            guesses.append((token, self.by_grade[int(likeness * GRADES)]))
            likeness = faded(likeness, True)
        return guesses

    def learn(self, row: Row) -> None:
        """The text shows how good the last guesses were, even those that were not checked."""
        known, guesses = self.last.pop(row, (0, []))
        for (guess, acceptance), token in zip(guesses, row.tokens[known:], strict=False):
            acceptance.add(guess == token, 1)
            if guess != token:
                break

    def forget(self, row: Row) -> None:
        self.likeness.pop(row, None)
        self.last.pop(row, None)


@dataclass(eq=False)
class ConfidentDrafter(ModelDrafter):
    """A draft model that is unsure of a guess is often wrong, and later ones are wasted.

    For one row, the draft model speculates too: it checks a good lookup in a single pass. Its
    guesses stay the same, and take fewer passes.
    """

    schedule: Adaptive

    def __post_init__(self) -> None:
        self.schedule.drafter_stops = True
        self.likeness: dict[Row, Likeness] = defaultdict(Likeness)

    def propose(self, rows: list[Row]) -> None:
        self.chances = dict.fromkeys(rows, 1.0)  # that all of a row's guesses so far are right
        super().propose(rows)

    def run_pass(self, rows: list[Row]) -> None:
        row, known = rows[0], len(rows[0].draft)
        copied = self.look_up(row) if len(self.chances) == 1 and not row.is_prefix else []
        count = self.unfed(row) + len(copied)
        if not copied or self.next_chunk(count) < count:
            return super().run_pass(rows)
        row.draft += copied
        feed = row.feed(row.slot_table.draft_cached, count, logits=len(copied) + 1)
        points = [SamplePoint(row, known + place) for place in range(feed.logits)]
        guesses = self.with_sureness(points, self.runner.run([feed], [row.slot_table]))
        del row.draft[known:]
        for (token, sureness), expected in zip(guesses, [*copied, None], strict=True):
            self.weigh(row, sureness)
            row.draft.append(token)
            if token != expected or not self.wants_more(row):
                break
        row.slot_table.draft_cached = len(row.tokens) + len(row.draft) - 1
        self.runner.stop_the_clock()

    def look_up(self, row: Row) -> list[int]:
        self.likeness[row].best(row.tokens)
        text = row.tokens + row.draft
        start, likeness = replace(self.likeness[row]).best(text)  # a copy: the draft may be wrong
        room = min(row.draft_length - len(row.draft) - 1, MOST_COPIED)
        return copy_from(text, start, room) if likeness > GOOD_MATCH else []

    def guess(self, points: list[SamplePoint], logits: torch.Tensor) -> list[int]:
        guesses = self.with_sureness(points, logits) if points else []
        for point, (_, sureness) in zip(points, guesses, strict=True):
            self.weigh(point.row, sureness)
        return [token for token, _ in guesses]

    def with_sureness(self, points: list[SamplePoint], logits: torch.Tensor) -> list[Any]:
        return read_back(self.choose(points, logits), logits.float().softmax(-1).amax(-1))

    def weigh(self, row: Row, sureness: float) -> None:
        """The coming guess is the last, unless one more would be worth its cost."""
        # The likeliest token is accepted more often than its probability says.
        self.chances[row] *= math.sqrt(sureness)
        # Likewise the next is worth more than the average, since it can lead to others.
        next_chance = self.chances[row] * math.sqrt(self.schedule.acceptance[row.index].chance)
        if next_chance <= self.schedule.costs[row]:
            row.draft_length = len(row.draft) + 1

    def forget(self, row: Row) -> None:
        self.likeness.pop(row, None)
