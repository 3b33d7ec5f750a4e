"""The deliberate mistakes. Each is the real engine with one method overridden, so the engine knows none of them."""

from collections import defaultdict
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import torch

from labkit.foundation.request.job import Job
from labkit.foundation.request.parts import make_parts
from labkit.textbook.caches.store import SHARED_ROW, Pool, SlotTable
from labkit.textbook.loop import Engine, Listener
from labkit.textbook.passes import Layout, Pass, PassInputs
from labkit.textbook.row import Choice, Feed, Row, SamplePoint

BATCH: dict[str, Any] = {"layout": "padded", "cache": "dynamic", "share_prefix": False, "drop_finished": False}


@dataclass(frozen=True)
class Tampered(Layout):
    honest: Layout
    engine: "Faulty"

    def arrange(self, feeds: list[Feed], role: str) -> Pass:
        return self.engine.tamper(self.honest.arrange(feeds, role))

    def inputs(self, pass_: Pass, tables: list[SlotTable], pool: Pool) -> PassInputs:
        return self.honest.inputs(pass_, tables, pool)


class Faulty(Engine, Listener):
    title: ClassVar[str]
    explanation: ClassVar[str]
    needs: ClassVar[dict[str, Any]] = BATCH  # the options under which the mistake can be made

    def __init__(self, job: Job) -> None:
        super().__init__(make_parts(job))
        self.target.layout = Tampered(self.target.layout, self)
        self.listeners = [*self.listeners, self]
        self.job, self.pad_id = job, job.model.pad_id
        # By row, then index: tokens that got into the row and are not its own. The pictures mark them.
        self.foreign: dict[int, dict[int, str]] = defaultdict(dict)
        job.lossy.append(f"a deliberate mistake ({self.title.lower()})")

    def tamper(self, pass_: Pass) -> Pass:
        """Change a pass after it is planned, and before the model reads it."""
        return pass_

    def insert(self, row: Row, at: int, tokens: list[int], role: str) -> None:
        row.tokens = row.tokens[:at] + tokens + row.tokens[at:]
        self.foreign[row.index] |= dict.fromkeys(range(at, at + len(tokens)), role)
        if not row.decoding:
            row.prompt_length += len(tokens)


class NoMask(Faulty):
    title = "No attention mask"
    explanation = "The rows are padded, but the model is not told. It reads the pads as if they were text."

    def begin(self, rows: list[Row]) -> None:
        longest = max(row.prompt_length for row in self.scheduler.running)
        for row in rows:
            if not row.is_prefix:
                self.insert(row, self.pad_place(row), [self.pad_id] * (longest - row.prompt_length), "pad")

    def pad_place(self, row: Row) -> int:
        return 0

    def tamper(self, pass_: Pass) -> Pass:
        for feed in pass_.feeds:  # the positions stay right: they skip the pads
            pads = self.foreign[feed.row]
            feed.positions = [0 if i in pads else i - sum(pad < i for pad in pads) for i in feed.positions]
        return pass_


class RightPadding(NoMask):
    title = "Right padding"
    explanation = "The next token is read from the last column. In a short row, that column is a pad."

    def pad_place(self, row: Row) -> int:
        return row.prompt_length

    def tamper(self, pass_: Pass) -> Pass:
        for feed in pass_.feeds:
            if (pads := self.foreign[feed.row]) and not feed.wasted:  # the mask is right too
                feed.hidden = range(min(pads), max(pads) + 1)
        return super().tamper(pass_)


class PositionsCountPads(Faulty):
    title = "position_ids count the pads"
    explanation = (
        "Every position of a padded row is too large by the same amount. Rotary positions only use distances, so "
        "nothing changes. A model that looks each position up in a table, as GPT-2 does, gets the wrong entries."
    )

    def tamper(self, pass_: Pass) -> Pass:
        longest = max(row.prompt_length for row in self.scheduler.running)
        for feed in pass_.feeds:
            feed.positions = [position + longest - feed.prompt_length for position in feed.positions]
        return pass_


class PositionsRestart(Faulty):
    title = "Positions restart after the prefix"
    explanation = "The suffix counts from 0 again, so the model sees it lying on top of the prefix, not after it."
    needs = BATCH | {"layout": "gap", "share_prefix": True}

    def tamper(self, pass_: Pass) -> Pass:
        for feed in pass_.feeds:
            if feed.start >= feed.shared:
                feed.positions = [position - feed.shared for position in feed.positions]
        return pass_


class MutatedPrefix(Faulty):
    title = "The prefix's cache is changed by each batch"
    explanation = (
        "A forward pass appends to the cache that it is given. Without a copy, the next batch finds the last one's "
        "tokens after the prefix."
    )
    needs = BATCH | {"layout": "gap", "share_prefix": True, "max_rows": 1}

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self.leftovers: list[int] = []  # the tokens whose keys have piled up behind the prefix
        self.pile = self.store.open(SHARED_ROW)

    def begin(self, rows: list[Row]) -> None:
        for row in rows:
            if not row.is_prefix and self.leftovers:
                self.insert(row, row.shared, self.leftovers, "stale")
                self.store.share(row.slot_table, self.pile)

    def leave(self, row: Row) -> None:
        """Everything that was fed stays, where the next row will find it."""
        if row.parent:
            self.store.share(self.pile, row.slot_table)
            self.leftovers = row.tokens[row.shared : row.slot_table.cached]


class GapUnderWindow(Faulty):
    title = "The gap layout under a sliding window"
    explanation = "A window counts columns. The pads in the gap use it up, and push the prefix out of view too soon."
    needs = BATCH | {"share_prefix": True}

    def __init__(self, job: Job) -> None:
        backend = replace(job.plan.backend, layout="gap")  # behind the back of the check that refuses it
        super().__init__(replace(job, plan=replace(job.plan, backend=backend)))


class StaleDrafts(Faulty):
    title = "Rejected drafts stay in the cache"
    explanation = "The cache is not rolled back after a check, so later tokens attend to words that were never said."
    needs = BATCH | {"draft_schedule": "constant"}

    def roll_back(self, row: Row, feed: Feed) -> None:
        if not row.finish_reason and (rejected := list(feed.draft[feed.accepted :])):
            row.slot_table.draft_cached = min(row.slot_table.draft_cached, len(row.tokens) - 1)
            self.insert(row, len(row.tokens) - 1, rejected, "stale")
        super().roll_back(row, feed)


class UnprocessedBonus(Faulty):
    title = "Logits processors skip the bonus token"
    explanation = (
        "A check of k drafts has k + 1 places, and the processors ran on k. When every draft is accepted, the last "
        "token is chosen without them. The masks and positions are all right."
    )
    needs = BATCH | {"draft_schedule": "constant"}

    def choose(self, points: list[SamplePoint], logits: torch.Tensor) -> list[Choice]:
        choices, unprocessed = super().choose(points, logits), logits.float().log_softmax(-1).max(-1)
        for i, point in enumerate(points):
            if point.drafted == len(point.row.draft) > 0:
                choices[i] = Choice(int(unprocessed.indices[i]), float(unprocessed.values[i]))
        return choices


class StopTogether(Faulty):
    title = "The batch stops when any row does"
    explanation = "One row's stop ends the loop, and cuts the others short. The masks and positions are all right."

    def retire(self) -> None:
        if any(row.finish_reason for row in self.scheduler.running):
            for row in self.scheduler.running:
                row.finish(row.finish_reason or "stop")
        super().retire()
