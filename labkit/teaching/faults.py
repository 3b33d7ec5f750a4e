"""The deliberate mistakes. Each is the real engine with one method overridden, so the engine knows none of them."""

from collections import defaultdict
from typing import Any, ClassVar

import torch

from labkit.engine.loop import Engine
from labkit.engine.row import Row
from labkit.engine.sampling import Spot
from labkit.engine.scheduler import Wave
from labkit.engine.setup import Setup
from labkit.results.trace import Feed, Pass

BATCH: dict[str, Any] = {"layout": "padded", "cache": "dynamic", "share_prefix": False, "drop_finished": False}


class Faulty(Engine):
    title: ClassVar[str]
    explanation: ClassVar[str]
    needs: ClassVar[dict[str, Any]] = BATCH  # the options under which the mistake can be made

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        # By row, then index: tokens that got into the row and are not its own. The pictures mark them.
        self.strays: dict[int, dict[int, str]] = defaultdict(dict)
        arrange = self.runner.arrange
        self.runner.arrange = lambda feeds: self.tamper(arrange(feeds))  # type: ignore[method-assign]
        setup.remarks.lossy.append(f"a deliberate mistake ({self.title.lower()})")

    def tamper(self, step: Pass) -> Pass:
        """Change a pass after it is planned, and before the model reads it."""
        return step

    def insert(self, row: Row, at: int, tokens: list[int], role: str) -> None:
        row.tokens = row.tokens[:at] + tokens + row.tokens[at:]
        self.strays[row.index] |= dict.fromkeys(range(at, at + len(tokens)), role)
        if not row.decoding:
            row.prompt_length += len(tokens)


class NoMask(Faulty):
    title = "No attention mask"
    explanation = "The rows are padded, but the model is not told. It reads the pads as if they were text."

    def open(self, row: Row) -> None:
        missing = max(other.prompt_length for other in self.active) - row.prompt_length
        self.insert(row, self.pad_place(row), [self.setup.model._pad_id] * missing, "pad")
        super().open(row)

    def pad_place(self, row: Row) -> int:
        return 0

    def tamper(self, step: Pass) -> Pass:
        for feed in step.feeds:  # the positions stay right: they skip the pads
            pads = self.strays[feed.row]
            feed.positions = [0 if i in pads else i - sum(pad < i for pad in pads) for i in feed.positions]
        return step


class RightPadding(NoMask):
    title = "Right padding"
    explanation = "The next token is read from the last column. In a short row, that column is a pad."

    def pad_place(self, row: Row) -> int:
        return row.prompt_length

    def tamper(self, step: Pass) -> Pass:
        for feed in step.feeds:
            if (pads := self.strays[feed.row]) and not feed.wasted:  # the mask is right too
                feed.hidden = range(min(pads), max(pads) + 1)
        return super().tamper(step)


class PositionsCountPads(Faulty):
    title = "position_ids count the pads"
    explanation = (
        "Every position of a padded row is too large by the same amount. Rotary positions only use distances, so "
        "nothing changes. A model that looks each position up in a table, as GPT-2 does, gets the wrong entries."
    )

    def tamper(self, step: Pass) -> Pass:
        longest = max(row.prompt_length for row in self.active)
        for feed in step.feeds:
            feed.positions = [position + longest - feed.prompt_length for position in feed.positions]
        return step


class PositionsRestart(Faulty):
    title = "Positions restart after the prefix"
    explanation = "The suffix counts from 0 again, so the model sees it lying on top of the prefix, not after it."
    needs = BATCH | {"layout": "gap", "share_prefix": True}

    def tamper(self, step: Pass) -> Pass:
        for feed in step.feeds:
            if feed.start >= feed.shared:
                feed.positions = [position - feed.shared for position in feed.positions]
        return step


class MutatedPrefix(Faulty):
    title = "The prefix's cache is changed by each batch"
    explanation = (
        "A forward pass appends to the cache that it is given. Without a copy, the next batch finds the last one's "
        "tokens after the prefix."
    )
    needs = BATCH | {"layout": "gap", "share_prefix": True, "max_rows": 1}

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.held: list[int] = []  # the tokens whose keys the prefix's lane holds

    def open(self, row: Row) -> None:
        if row.parent is None:
            return super().open(row)
        leftovers = self.held[row.shared : len(row.parent.lane)]
        self.insert(row, row.shared, leftovers, "stale")
        row.lane, row.opened, self.held = row.parent.lane, True, row.tokens  # the very lane, not a fork

    def roll_back(self, row: Row, feed: Feed) -> None:
        """Everything that was fed stays."""

    def release(self, row: Row) -> None:
        """The lane is the prefix's, so it stays too."""


class GapUnderWindow(Faulty):
    title = "The gap layout under a sliding window"
    explanation = "A window counts columns. The pads in the gap use it up, and push the prefix out of view too soon."
    needs = BATCH | {"share_prefix": True}

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.runner.layout = self.options.layout = "gap"  # behind the back of the check that refuses it


class StaleDrafts(Faulty):
    title = "Rejected drafts stay in the cache"
    explanation = "The cache is not rolled back after a check, so later tokens attend to words that were never said."
    needs = BATCH | {"draft_schedule": "constant"}

    def roll_back(self, row: Row, feed: Feed) -> None:
        if not row.finish_reason and (rejected := list(feed.draft[feed.accepted :])):
            self.drafter.roll_back(row)
            self.insert(row, len(row.tokens) - 1, rejected, "stale")
        super().roll_back(row, feed)


class UnprocessedBonus(Faulty):
    title = "Logits processors skip the bonus token"
    explanation = (
        "A check of k drafts has k + 1 places, and the processors ran on k. When every draft is accepted, the last "
        "token is chosen without them. The masks and positions are all right."
    )
    needs = BATCH | {"draft_schedule": "constant"}

    def choose(self, spots: list[Spot], logits: torch.Tensor) -> torch.Tensor:
        chosen, unprocessed = super().choose(spots, logits), logits.float().log_softmax(-1).max(-1)
        for i, spot in enumerate(spots):
            if spot.drafted == len(spot.row.draft) > 0:
                chosen[i, 0], chosen[i, 1] = unprocessed.indices[i], unprocessed.values[i]
        return chosen


class StopTogether(Faulty):
    title = "The batch stops when any row does"
    explanation = "One row's stop ends the loop, and cuts the others short. The masks and positions are all right."

    def retire(self, wave: Wave) -> None:
        if any(row.finish_reason for row in self.active):
            for row in self.active:
                row.finish(row.finish_reason or "stop")
        super().retire(wave)
