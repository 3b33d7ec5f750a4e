"""The adaptive draft schedule: guess a token only while it is worth more than it costs.

If each guess is right with chance a, the k-th is used with chance a ** k. Its cost is the time that
it adds to the round, counted in the tokens that this time would have given anyway. Both are
measured as the run goes. The drafters in confident.py know more than the average chance.
"""

import math
from collections import defaultdict, deque
from collections.abc import Sequence, Sized
from dataclasses import dataclass
from statistics import fmean, median

from labkit.textbook.passes import Pass
from labkit.textbook.row import Row
from labkit.textbook.speculation.draft_lengths import DraftLengths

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
        self.drafter_stops = False  # it knows that only once it has guessed
        self.costs: dict[Row, float] = {}  # of a guess in the coming round, in tokens
        self.entry = 0.0  # and of guessing at all
        self.acceptance: dict[int, Acceptance] = defaultdict(Acceptance)  # by row
        self.checks: deque[tuple[int, float]] = deque(maxlen=RECENT)  # (tokens fed, seconds)
        self.prefill = (0, 0.0)  # the same, of the largest prefill
        self.draft_seconds: deque[float] = deque(maxlen=RECENT)
        self.gained = self.seconds = 0.0  # of the recent rounds

    def choose(self, rows: list[Row]) -> list[int]:
        if not self.checks or not rows:
            return [0] * len(rows)  # one plain round, as the yardstick
        self.costs, checking = {}, self.seconds_to_check_a_token()
        guess_seconds = checking + self.seconds_to_draft() / len(rows)
        plain = self.seconds_to_decode_a_token(len(rows))
        recent = min(self.seconds / max(self.gained, 1), plain)  # unless wasted drafts slowed it
        widening = self.seconds_to_widen() if len(rows) == 1 else 0.0
        lengths = []
        for row, share in self.shares(rows).items():
            # A right guess saves its own arithmetic, and the row's share of a later pass.
            saved, plainly = (checking + share * max(s - checking, 0) for s in (recent, plain))
            self.costs[row], self.entry = guess_seconds / saved, widening / saved
            pays = self.drafter_decides or self.pays(row, guess_seconds, widening, plainly)
            lengths.append(self.length(row) if pays else 0)
        return lengths

    def length(self, row: Row) -> int:
        if self.drafter_decides or self.drafter_stops:
            return self.tokens
        chance = self.acceptance[row.index].chance
        return max(sum(chance**k > self.costs[row] for k in range(1, self.tokens + 1)), 1)

    def pays(self, row: Row, guess_seconds: float, widening: float, saved: float) -> bool:
        chance, cost = self.acceptance[row.index].chance, guess_seconds / saved
        worth = [chance**k for k in range(1, self.tokens + 1) if chance**k > cost]
        profit = sum(worth) - cost * len(worth) - widening / saved
        unread = len(row.tokens) - row.slot_table.draft_cached
        if not self.draft_size or unread <= 2 * self.tokens:
            return profit > 0
        # A draft model must first read the text, which a short reply never repays.
        reading = unread * self.draft_size * self.seconds_to_prefill_a_token() / saved
        rounds_left = expected_tokens_left(row) / (1 + sum(worth))
        return profit * rounds_left > reading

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
        drafts = [each for each in passes if each.model == "draft" and not is_reading(each)]
        drafting = sum(each.seconds for each in drafts)
        if drafts:
            self.draft_seconds.append(drafting / max(len(feed.draft) or 1 for feed in check.feeds))
        self.gained = KEPT * self.gained + sum(feed.gained for feed in check.feeds)
        self.seconds = KEPT * self.seconds + check.seconds + drafting

    def seconds_to_decode_a_token(self, rows: int) -> float:
        """Without drafts."""
        tokens, seconds = map(fmean, zip(*self.checks, strict=True))
        plain_pass = seconds - (tokens - rows) * self.seconds_to_check_a_token()
        if rows == 1 and (singles := self.singles()):
            plain_pass = fmean(singles)
        return max(plain_pass / rows, seconds / tokens)

    def singles(self) -> list[float]:
        """A pass of one token has a routine of its own, so it says little about the others."""
        return [seconds for tokens, seconds in self.checks if tokens == 1]

    def wide_checks(self) -> Sequence[tuple[int, float]]:
        return [check for check in self.checks if check[0] > 1] or self.checks

    def seconds_to_widen(self) -> float:
        """How far a pass of one token lies below the line through the wider ones."""
        wide, singles = self.wide_checks(), self.singles()
        tokens, seconds = map(fmean, zip(*wide, strict=True))
        on_the_line = seconds - (tokens - 1) * self.seconds_to_check_a_token()
        sureness = len(wide) / (len(wide) + 1)  # one slow pass may be chance
        return sureness * max(on_the_line - fmean(singles), 0) if singles else 0.0

    def seconds_to_check_a_token(self) -> float:
        """The slope of a line through the recent checks. Until they differ, the prefill's."""
        checks = self.wide_checks()
        tokens, seconds = map(fmean, zip(*checks, strict=True))
        spread = sum((count - tokens) ** 2 for count, _ in checks)
        together = sum((count - tokens) * (time - seconds) for count, time in checks)
        arithmetic = self.seconds_to_prefill_a_token()
        # In a small pass, up to half of a token's arithmetic hides behind the reading of weights.
        expected = arithmetic * min((1 + tokens * arithmetic / seconds) / 2, 1)
        slope = (together + RECENT * expected) / (spread + RECENT)
        if tokens > 1 and (singles := self.singles()):
            slope = min(slope, (seconds - fmean(singles)) / (tokens - 1))
        return max(slope, seconds / tokens / RECENT)  # noise can make it look free

    def seconds_to_prefill_a_token(self) -> float:
        """The slope from the smallest check to the largest prefill."""
        (tokens, seconds), (few, least) = self.prefill, min(self.checks)
        return max(seconds - least, 0) / max(tokens - few, RECENT)

    def seconds_to_draft(self) -> float:
        """Of one guess for each row. Until that is measured, the draft is judged by its size."""
        if self.draft_seconds:
            return median(self.draft_seconds)
        return self.draft_size * median(seconds for _, seconds in self.checks)


def is_reading(pass_: Pass) -> bool:
    """Whether the draft model is catching up on a text, which happens only once."""
    return any(feed.count > feed.logits + 1 for feed in pass_.feeds)


def expected_tokens_left(row: Row) -> float:
    """A long reply tends to go on for as long again, though seldom right up to its limit."""
    room = row.limit - len(row.output)
    return max(min(room, USUAL_REPLY), len(row.output) * room / row.limit)
