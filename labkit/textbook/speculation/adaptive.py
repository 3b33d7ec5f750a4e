"""The adaptive draft schedule: guess a token only while its chance of being used is worth more than its measured cost.

If each guess is right with chance a, the k-th is used with chance a ** k. Its cost is the time that it adds to the
round, counted in the tokens that this time would have given anyway.
"""

import math
from collections import Counter, defaultdict, deque
from collections.abc import Sized
from dataclasses import dataclass
from statistics import fmean, median

import torch

from labkit.textbook.device import read_back
from labkit.textbook.passes import Pass
from labkit.textbook.prefix_tree import common_length
from labkit.textbook.row import Feed, Row, SamplePoint
from labkit.textbook.speculation.draft_lengths import DraftLengths
from labkit.textbook.speculation.drafters import Lookup, ModelDrafter

MEMORY = 0.95  # what is left of old measurements after a round
USUAL_REPLY = 48  # tokens that a row is expected to have left, while it has few
UPSET = 0.05  # the odds that a row far ahead ends last after all, because the others stop early
TRUST = 20  # in the prefill's seconds for a token, as squared tokens: checks of such a spread count as much


@dataclass
class Evidence:
    """How one row's drafts have fared lately."""

    accepted: float = 0.0
    tried: float = 0.0
    rested: int = 0  # rounds since its last draft
    patience: int = 10  # after so many it tries again, in case its text has become easier

    @property
    def chance(self) -> float:
        return (self.accepted + 2.25) / (self.tried + 3)  # hopeful while little is known

    def add(self, feed: Feed) -> None:
        if not feed.draft:
            self.rested += 1
            return
        if self.rested >= self.patience:
            if feed.accepted == len(feed.draft):
                self.accepted = self.tried = 0.0  # it has: forget the bad times
            else:
                self.patience = min(2 * self.patience, 48)
        self.rested = 0
        self.accepted = MEMORY * self.accepted + feed.accepted
        self.tried = MEMORY * self.tried + min(
            feed.accepted + 1, len(feed.draft)
        )  # none is tried after a miss


class Adaptive(DraftLengths):
    def __init__(self, tokens: int, relative_cost: float, waiting: Sized = ()) -> None:
        super().__init__(tokens)
        self.waiting = waiting  # the scheduler's queue
        self.relative_cost = (
            relative_cost  # a draft pass against a target pass: a guess, until one is measured
        )
        self.drafter_decides = False  # it knows each guess's chance, and stops by `costs`
        self.costs: dict[Row, float] = {}  # of a guess in the coming round, in tokens
        self.evidence: dict[int, Evidence] = defaultdict(Evidence)
        self.checks: deque[tuple[int, float]] = deque(
            maxlen=32
        )  # tokens and seconds of the target's passes
        self.prefill = (0, 0.0)  # the same, of its largest prefill
        self.draft_seconds: deque[float] = deque(maxlen=32)
        self.gained = self.seconds = 0.0

    def choose(self, rows: list[Row]) -> list[int]:
        if not self.checks or not rows:
            return [0] * len(rows)  # one plain round, as the yardstick
        # Wasted drafts lower the recent rate, and must not make the next ones look cheap.
        tokens_a_second = max(self.gained / self.seconds, len(rows) / self.plain_seconds(len(rows)))
        checking = self.checking_seconds(len(rows))
        guess = checking + self.drafting_seconds() / len(rows)
        # A token that is gained saves its own arithmetic, and the row's share of a pass that is no longer needed.
        rest = max(1 / tokens_a_second - checking, 0)
        self.costs = {
            row: guess / (checking + share * rest) for row, share in self.shares(rows).items()
        }
        if self.drafter_decides:
            return [self.tokens] * len(rows)
        return [self.length(row, tokens_a_second) for row in rows]

    def shares(self, rows: list[Row]) -> dict[Row, float]:
        """1 on average. If none is waiting, the passes end with the last row, so a row that is ahead saves few."""
        if self.waiting:
            return dict.fromkeys(rows, 1.0)
        left = {row: row.limit - len(row.output) for row in rows}
        most = max(left.values())
        luck = math.sqrt(most + 1) / 2  # a lead that chance could still undo
        odds = {row: math.exp((left[row] - most) / luck) + UPSET for row in rows}
        average = fmean(odds.values())
        return {row: odds[row] / average for row in rows}

    def observe(self, passes: list[Pass]) -> None:
        check = passes[-1]
        for feed in check.feeds:
            self.evidence[feed.row].add(feed)
        if any(feed.prefills for feed in check.feeds):
            self.prefill = max(self.prefill, (check.tokens_computed, check.seconds))
            return
        self.checks.append((check.tokens_computed, check.seconds))
        # A draft that catches up on a long text pays once, and that says nothing of the rounds to come.
        drafts = [pass_.seconds for pass_ in passes if pass_.model == "draft" and pass_.width <= 2]
        self.draft_seconds += drafts
        self.gained = MEMORY * self.gained + sum(feed.gained for feed in check.feeds)
        self.seconds = MEMORY * self.seconds + check.seconds + sum(drafts)

    def length(self, row: Row, tokens_a_second: float) -> int:
        evidence, cost = self.evidence[row.index], self.costs[row]
        profits = [
            profit for k in range(1, self.tokens + 1) if (profit := evidence.chance**k - cost) > 0
        ]
        if (
            self.relative_cost
            and (behind := len(row.tokens) - row.slot_table.draft_cached) > 2 * self.tokens
        ):
            # A draft model must first read the text, which a short reply never repays. One that has gone on for a
            # while is taken to go on for about as long again, though seldom right up to its limit.
            room = row.limit - len(row.output)
            tokens_left = max(min(room, USUAL_REPLY), len(row.output) * room / row.limit)
            rounds_left = tokens_left / (1 + sum(profits) + len(profits) * cost)
            reading = behind * self.relative_cost * self.prefill_seconds() * tokens_a_second
            return len(profits) if sum(profits) * rounds_left > reading else 0
        if evidence.rested >= evidence.patience and cost < 0.7:
            return max(len(profits), min(2, self.tokens))
        return len(profits)

    def prefill_seconds(self) -> float:
        """What one more token added to the largest prefill."""
        (tokens, seconds), (few, least) = self.prefill, min(self.checks)
        return max(seconds - least, 0) / (tokens - few) if tokens > few + 4 else 0.0

    def checking_seconds(self, rows: int) -> float:
        """What one more token adds to a check: the slope of a line through the recent ones."""
        tokens, seconds = map(fmean, zip(*self.checks, strict=True))
        spread = sum((count - tokens) ** 2 for count, _ in self.checks)
        together = sum((count - tokens) * (time - seconds) for count, time in self.checks)
        trust = TRUST * rows if self.prefill_seconds() else 1e-9
        # Left of the knee, part of a token's arithmetic hides behind the reading of the weights.
        expected = self.prefill_seconds() * min(0.4 + tokens * self.prefill_seconds() / seconds, 1)
        slope = (together + trust * expected) / (spread + trust)
        return max(slope, 0.02 * seconds / rows)  # noise can make it look free

    def plain_seconds(self, rows: int) -> float:
        """What a pass without drafts would take: that line, at one token a row."""
        tokens, seconds = map(fmean, zip(*self.checks, strict=True))
        return max(
            seconds - (tokens - rows) * self.checking_seconds(rows), seconds * min(rows / tokens, 1)
        )

    def drafting_seconds(self) -> float:
        if self.draft_seconds:
            return median(self.draft_seconds)
        return self.relative_cost * median(seconds for _, seconds in self.checks)


class ConfidentLookup(Lookup):
    """The longer a match, the likelier it goes on. So a short one gets a short draft, or none."""

    NGRAMS = (*Lookup.NGRAMS, 1)
    CHANCES = (
        0.0,
        0.2,
        0.4,
        0.5,
        0.6,
        0.65,
        0.7,
        0.75,
        0.8,
        0.8,
        0.85,
        0.85,
        0.9,
    )  # by its length, to begin with

    def __init__(self, schedule: Adaptive) -> None:
        super().__init__()
        self.schedule, schedule.drafter_decides = schedule, True
        self.right: Counter[int] = Counter()  # by the length of the match
        self.tried: Counter[int] = Counter()
        self.last: dict[
            Row, tuple[int, int, list[int]]
        ] = {}  # where a row stood, its match, and all that followed it

    def propose(self, rows: list[Row]) -> None:
        longest = len(self.CHANCES) - 1
        for row in rows:
            self.learn(row)
            if (start := self.find(row)) is None:
                continue
            matched = common_length(
                row.tokens[max(start - longest, 0) : start][::-1], row.tokens[-longest:][::-1]
            )
            guesses, chance = self.copy(row, start), 1.0
            self.last[row] = len(row.tokens), matched, guesses
            for token in guesses:
                length = min(matched + len(row.draft), longest)
                chance *= (self.right[length] + 8 * self.CHANCES[length]) / (self.tried[length] + 8)
                if chance <= self.schedule.costs[row]:
                    break
                row.draft.append(token)

    def learn(self, row: Row) -> None:
        """The text shows how good the last guesses were, even those that were not checked."""
        known, matched, guesses = self.last.pop(row, (0, 0, []))
        for length, (guess, token) in enumerate(
            zip(guesses, row.tokens[known:], strict=False), start=matched
        ):
            self.tried[min(length, len(self.CHANCES) - 1)] += 1
            if guess != token:
                break
            self.right[min(length, len(self.CHANCES) - 1)] += 1

    def forget(self, row: Row) -> None:
        super().forget(row)
        self.last.pop(row, None)


@dataclass(eq=False)
class ConfidentDrafter(ModelDrafter):
    """A draft model that is unsure of a guess is often wrong, and then every later guess is wasted."""

    schedule: Adaptive

    def propose(self, rows: list[Row]) -> None:
        self.chances = dict.fromkeys(rows, 1.0)  # that all of a row's guesses so far are right
        for row in rows:  # while it is sure, it may go on for longer than the average says
            row.draft_length = min(
                2 * row.draft_length, self.schedule.tokens, row.limit - len(row.output) - 1
            )
        super().propose(rows)

    def guess(self, points: list[SamplePoint], logits: torch.Tensor) -> list[int]:
        if not points:
            return []
        tokens, sureness = zip(
            *read_back(self.choose(points, logits), logits.float().softmax(-1).amax(-1)),
            strict=True,
        )
        for (row, drafted), sure in zip(points, sureness, strict=True):
            usual = self.schedule.evidence[row.index].chance
            self.chances[row] *= min(sure**0.6 * (0.5 + 0.6 * usual), 1)
            if self.chances[row] * usual <= self.schedule.costs[row]:
                row.draft_length = drafted + 1
        return list(tokens)
