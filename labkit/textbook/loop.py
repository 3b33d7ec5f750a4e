"""The decoding loop. Prefill, a chunk, a decode step and the check of a draft are all one `step`.

In each, some rows feed tokens that are not in the cache yet, and get new ones. A decode step feeds
one token a row. A speculative round feeds that token and some guesses at the next ones:

    fed        is      Paris    .       It        the newest token, and three guesses
    chosen     Paris   .        The     was       what the target would say after each
    kept       Paris   .        The               up to the first wrong guess, which is corrected

Every kept token is the target's own choice after tokens that were kept too, so guessing cannot
change a greedy answer. Under sampling it cannot change the odds: see speculation/check.py.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from labkit.textbook.device import read_back
from labkit.textbook.passes import ModelRunner, Pass
from labkit.textbook.row import Choice, Feed, Row, SamplePoint
from labkit.textbook.sampling import Sampler
from labkit.textbook.scheduler import Scheduler
from labkit.textbook.speculation.draft_lengths import DraftLengths
from labkit.textbook.speculation.drafters import Drafter


class Listener:
    """Something that stands beside the loop: an encoder, a stored prefix, a user's callbacks."""

    def begin(self, rows: list[Row]) -> None:
        """These rows are about to feed their first tokens."""

    def token(self, row: Row) -> None:
        """The row has one more."""

    def leave(self, row: Row) -> None:
        """The row has finished, and is about to lose its slot table."""

    def stepped(self) -> None:
        """A step is over."""


@dataclass(frozen=True)
class Speculation:
    drafter: Drafter
    lengths: DraftLengths


@dataclass(frozen=True)
class Parts:
    """All that the loop works with. foundation/request/parts.py builds them."""

    scheduler: Scheduler
    target: ModelRunner
    sampler: Sampler | None  # None for plain greedy decoding
    speculation: Speculation | None
    listeners: Sequence[Listener]


class NoToken(Exception):
    """Raised with a row whose logits overflowed, or whose processors banned every token."""


class Engine:
    def __init__(self, parts: Parts) -> None:
        self.scheduler = parts.scheduler
        self.store = parts.scheduler.store
        self.target = parts.target
        self.sampler = parts.sampler
        self.speculation = parts.speculation
        self.listeners = parts.listeners

    def run(self) -> None:
        while self.scheduler.has_work:
            self.step()

    def step(self) -> None:
        self.admit()
        self.plan_drafts()
        counts = self.scheduler.next_pass()  # by row: how many of its tokens to feed
        counts = self.target.one_pass_of(counts)
        if not counts:  # a listener has supplied a prefix's keys, so it needs no pass
            return
        draft_passes = self.propose(list(counts))
        rows = self.target.layout.order({row: counts[row] + len(row.draft) for row in counts})
        feeds = [row.next_feed(counts[row]) for row in rows]
        logits = self.target.run(feeds, [row.slot_table for row in rows])  # [points, vocabulary]
        choices = self.choose(points_of(rows, feeds), logits)
        self.target.stop_the_clock()
        self.accept(rows, feeds, choices)
        self.learn_from(draft_passes)
        self.retire()

    def admit(self) -> None:
        if beginning := self.scheduler.admit():
            for listener in self.listeners:
                listener.begin(beginning)

    def plan_drafts(self) -> None:
        """Decide how many tokens to guess for each row that is decoding."""
        if not self.speculation:
            return
        rows = [row for row in self.scheduler.running if row.decoding and not row.finish_reason]
        for row, length in zip(rows, self.speculation.lengths.choose(rows), strict=True):
            # The check always adds one token of the target's own, so leave room for it.
            row.draft_length = min(length, row.limit - len(row.output) - 1)

    def propose(self, rows: list[Row]) -> list[Pass]:
        """Put the guesses into each row's `draft`. Returns the passes that this took."""
        if not self.speculation:
            return []
        passes_before = len(self.target.trace)
        self.speculation.drafter.propose([row for row in rows if row.draft_length])
        return self.target.trace[passes_before:]

    def choose(self, points: list[SamplePoint], logits: torch.Tensor) -> list[Choice]:
        """The target's token at each point: after a row's newest token, and after each guess."""
        if not points:
            return []
        logits = logits.float()
        logprobs = logits.log_softmax(-1)
        if self.sampler:
            scores = self.sampler.process(points, logits)
            tokens = self.sampler.choose(points, scores)[:, None]
            # If every token is banned there is no true choice. NaN tells `emit` so.
            allowed = scores.gather(1, tokens) > -math.inf
            chosen = logprobs.gather(1, tokens).where(allowed, math.nan)
        else:
            tokens = logits.max(-1, keepdim=True).indices
            chosen = logprobs.gather(1, tokens)
        # The pass's one wait for the device.
        return [Choice(*pair) for pair in read_back(tokens, chosen)]

    def accept(self, rows: list[Row], feeds: list[Feed], choices: list[Choice]) -> None:
        """Each row takes the chosen tokens while they match its draft, and then one more."""
        first = 0
        for row, feed in zip(rows, feeds, strict=True):
            for drafted, choice in enumerate(choices[first : first + feed.logits]):
                if row.finish_reason:
                    break
                self.emit(row, choice)
                feed.gained += 1
                if drafted == len(row.draft) or choice.token != row.draft[drafted]:
                    break  # later choices followed a wrong guess, so they mean nothing
                feed.accepted += 1
            first += feed.logits
            row.slot_table.cached = feed.end
            if row.draft_length:
                self.roll_back(row, feed)

    def emit(self, row: Row, choice: Choice) -> None:
        if math.isnan(choice.logprob):
            raise NoToken(row)
        row.append(choice)
        for listener in self.listeners:
            listener.token(row)

    def roll_back(self, row: Row, feed: Feed) -> None:
        """Drop the keys of rejected guesses. The newest token has none yet: it is fed next."""
        self.store.truncate(row.slot_table, len(row.tokens) - 1)
        row.draft_length, row.draft, row.draft_probs = 0, [], []

    def learn_from(self, draft_passes: list[Pass]) -> None:
        """The next draft lengths depend on how many guesses were accepted, and at what cost."""
        if self.speculation:
            self.speculation.lengths.observe([*draft_passes, self.target.trace[-1]])

    def retire(self) -> None:
        for row in self.scheduler.leaving():
            for listener in self.listeners:
                listener.leave(row)
            if self.speculation:
                self.speculation.drafter.forget(row)
            self.scheduler.remove(row)
        self.store.compact()
        for listener in self.listeners:
            listener.stepped()


def points_of(rows: list[Row], feeds: list[Feed]) -> list[SamplePoint]:
    """One for each line of the pass's logits."""
    pairs = zip(rows, feeds, strict=True)
    return [SamplePoint(row, drafted) for row, feed in pairs for drafted in range(feed.logits)]
