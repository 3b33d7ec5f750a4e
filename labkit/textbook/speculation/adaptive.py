"""The adaptive draft schedule: guess a token only while it is worth more than it costs.

If each guess is right with chance a, the k-th is used with chance a ** k. Its cost is the time that
it adds to the round, counted in the tokens that this time would have given anyway. Both are
measured as the run goes.
"""

import math
from collections import defaultdict, deque
from collections.abc import Sized
from dataclasses import dataclass
from statistics import fmean, median

import torch

from labkit.textbook.device import read_back
from labkit.textbook.passes import Pass
from labkit.textbook.prefix_tree import common_length
from labkit.textbook.row import Row, SamplePoint
from labkit.textbook.speculation.draft_lengths import DraftLengths
from labkit.textbook.speculation.drafters import Lookup, ModelDrafter

RECENT = 32  # rounds that the measurements reach back
KEPT = 1 - 1 / RECENT  # what is left of a sum after one more round
USUAL_REPLY = 48  # tokens that a row is expected to have left, while it has written few


@dataclass
class Acceptance:
    """The share of recent guesses that were right."""

    prior: float = 0.75  # what is believed without evidence; it counts as much as three guesses
    right: float = 0.0
    tried: float = 0.0

    @property
    def chance(self) -> float:
        return (self.right + 3 * self.prior) / (self.tried + 3)

    def add(self, right: int, tried: int) -> None:
        """Old evidence fades, so a row that gave up on drafts tries one again after a while."""
        self.right = KEPT * self.right + right
        self.tried = KEPT * self.tried + tried


class Adaptive(DraftLengths):
    def __init__(self, tokens: int, draft_size: float, waiting: Sized = ()) -> None:
        super().__init__(tokens)
        self.draft_size = draft_size  # the draft model's weights over the target's, or 0
        self.waiting = waiting  # the scheduler's queue
        self.drafter_decides = False  # it knows each guess's chance, and stops by `costs`
        self.costs: dict[Row, float] = {}  # of a guess in the coming round, in tokens
        self.acceptance: dict[int, Acceptance] = defaultdict(Acceptance)  # by row
        self.checks: deque[tuple[int, float]] = deque(maxlen=RECENT)  # (tokens fed, seconds)
        self.prefill = (0, 0.0)  # the same, of the largest prefill
        self.draft_seconds: deque[float] = deque(maxlen=RECENT)
        self.gained = self.seconds = 0.0  # of the recent rounds

    def choose(self, rows: list[Row]) -> list[int]:
        if not self.checks or not rows:
            return [0] * len(rows)  # one plain round, as the yardstick
        checking = self.seconds_to_check_a_token()
        guess_seconds = checking + self.seconds_to_draft() / len(rows)
        token_seconds = self.seconds_to_gain_a_token(len(rows))
        # A right guess saves its own arithmetic, and the row's share of a later pass.
        pass_seconds = max(token_seconds - checking, 0)
        self.costs = {
            row: guess_seconds / (checking + share * pass_seconds)
            for row, share in self.shares(rows).items()
        }
        if self.drafter_decides:
            return [self.tokens] * len(rows)
        return [self.length(row, token_seconds) for row in rows]

    def length(self, row: Row, token_seconds: float) -> int:
        chance, cost = self.acceptance[row.index].chance, self.costs[row]
        worth = [chance**k for k in range(1, self.tokens + 1) if chance**k > cost]
        unread = len(row.tokens) - row.slot_table.draft_cached
        if not self.draft_size or unread <= 2 * self.tokens:
            return len(worth)
        # A draft model must first read the text, which a short reply never repays.
        reading = unread * self.draft_size * self.seconds_to_prefill_a_token() / token_seconds
        rounds_left = expected_tokens_left(row) / (1 + sum(worth))
        profit = sum(worth) - cost * len(worth)
        return len(worth) if profit * rounds_left > reading else 0

    def shares(self, rows: list[Row]) -> dict[Row, float]:
        """1 on average. Passes end with the last row, so hurrying one that is ahead saves few."""
        if self.waiting:  # whichever row ends makes room for another
            return dict.fromkeys(rows, 1.0)
        left = {row: row.limit - len(row.output) for row in rows}
        most = max(left.values())
        # Luck undoes a lead of about the square root of the way that is left.
        odds = {row: math.exp((left[row] - most) / math.sqrt(most + 1)) for row in rows}
        average = fmean(odds.values())
        return {row: odds[row] / average for row in rows}

    def observe(self, passes: list[Pass]) -> None:
        check = passes[-1]
        for feed in check.feeds:
            tried = min(feed.accepted + 1, len(feed.draft))  # none is tried after a miss
            self.acceptance[feed.row].add(feed.accepted, tried)
        if any(feed.prefills for feed in check.feeds):
            self.prefill = max(self.prefill, (check.tokens_computed, check.seconds))
            return
        self.checks.append((check.tokens_computed, check.seconds))
        # A wider pass of the draft is reading a text, which happens only once.
        drafts = [each.seconds for each in passes if each.model == "draft" and each.width <= 2]
        self.draft_seconds += drafts
        self.gained = KEPT * self.gained + sum(feed.gained for feed in check.feeds)
        self.seconds = KEPT * self.seconds + check.seconds + sum(drafts)

    def seconds_to_gain_a_token(self, rows: int) -> float:
        """At the recent rate, or that of plain decoding if wasted drafts have made it slower."""
        tokens, seconds = map(fmean, zip(*self.checks, strict=True))
        plain_pass = seconds - (tokens - rows) * self.seconds_to_check_a_token()
        recent = self.seconds / max(self.gained, 1)
        return min(recent, max(plain_pass / rows, seconds / tokens))

    def seconds_to_check_a_token(self) -> float:
        """The slope of a line through the recent checks. Until they differ, the prefill's."""
        tokens, seconds = map(fmean, zip(*self.checks, strict=True))
        spread = sum((count - tokens) ** 2 for count, _ in self.checks)
        together = sum((count - tokens) * (time - seconds) for count, time in self.checks)
        arithmetic = self.seconds_to_prefill_a_token()
        # In a small pass, up to half of a token's arithmetic hides behind the reading of weights.
        expected = arithmetic * min((1 + tokens * arithmetic / seconds) / 2, 1)
        slope = (together + RECENT * expected) / (spread + RECENT)
        return max(slope, seconds / tokens / RECENT)  # noise can make it look free

    def seconds_to_prefill_a_token(self) -> float:
        """The slope from the smallest check to the largest prefill."""
        (tokens, seconds), (few, least) = self.prefill, min(self.checks)
        return max(seconds - least, 0) / max(tokens - few, RECENT)

    def seconds_to_draft(self) -> float:
        """Of one pass of the draft model. Until one is measured, it is judged by its size."""
        if self.draft_seconds:
            return median(self.draft_seconds)
        return self.draft_size * median(seconds for _, seconds in self.checks)


def expected_tokens_left(row: Row) -> float:
    """A long reply tends to go on for as long again, though seldom right up to its limit."""
    room = row.limit - len(row.output)
    return max(min(room, USUAL_REPLY), len(row.output) * room / row.limit)


class ConfidentLookup(Lookup):
    """The longer a match, the likelier it goes on. So a short one gets a short draft, or none."""

    NGRAMS = (*Lookup.NGRAMS, 1)
    LONGEST = 12  # longer matches count as this long

    def __init__(self, schedule: Adaptive) -> None:
        super().__init__()
        self.schedule, schedule.drafter_decides = schedule, True
        self.by_match = [Acceptance(prior=n / (n + 3)) for n in range(self.LONGEST + 1)]
        self.last: dict[Row, tuple[int, int, list[int]]] = {}  # its length, match and guesses

    def propose(self, rows: list[Row]) -> None:
        for row in rows:
            self.learn(row)
            if (start := self.find(row)) is None:
                continue
            earlier = row.tokens[max(start - self.LONGEST, 0) : start]
            matched = common_length(earlier[::-1], row.tokens[-self.LONGEST :][::-1])
            guesses, chance = self.copy(row, start), 1.0
            self.last[row] = len(row.tokens), matched, guesses
            for length, token in enumerate(guesses, start=matched):
                chance *= self.by_match[min(length, self.LONGEST)].chance
                if chance <= self.schedule.costs[row]:
                    break
                row.draft.append(token)

    def learn(self, row: Row) -> None:
        """The text shows how good the last guesses were, even those that were not checked."""
        known, matched, guesses = self.last.pop(row, (0, 0, []))
        pairs = zip(guesses, row.tokens[known:], strict=False)
        for length, (guess, token) in enumerate(pairs, start=matched):
            self.by_match[min(length, self.LONGEST)].add(guess == token, 1)
            if guess != token:
                break

    def forget(self, row: Row) -> None:
        super().forget(row)
        self.last.pop(row, None)


@dataclass(eq=False)
class ConfidentDrafter(ModelDrafter):
    """A draft model that is unsure of a guess is often wrong, and later ones are wasted."""

    schedule: Adaptive

    def propose(self, rows: list[Row]) -> None:
        self.chances = dict.fromkeys(rows, 1.0)  # that all of a row's guesses so far are right
        for row in rows:  # while it is sure, it may go on for longer than the average says
            room = row.limit - len(row.output) - 1
            row.draft_length = min(2 * row.draft_length, self.schedule.tokens, room)
        super().propose(rows)

    def guess(self, points: list[SamplePoint], logits: torch.Tensor) -> list[int]:
        if not points:
            return []
        top_probabilities = logits.float().softmax(-1).amax(-1)  # [points]
        guesses = read_back(self.choose(points, logits), top_probabilities)
        for (row, drafted), (_, sureness) in zip(points, guesses, strict=True):
            # The likeliest token is accepted more often than its probability says.
            self.chances[row] *= math.sqrt(sureness)
            next_chance = self.chances[row] * self.schedule.acceptance[row.index].chance
            if next_chance <= self.schedule.costs[row]:
                row.draft_length = drafted + 1
        return [token for token, _ in guesses]
