"""The decoding loop. Prefill, a chunk, a decode step and the check of a draft are all one `step`."""

import time

import torch

from labkit.engine import scheduler
from labkit.engine.row import Row
from labkit.engine.sampling import Spot
from labkit.engine.scheduler import Wave
from labkit.engine.setup import Setup
from labkit.results.trace import Feed


class Engine:
    def __init__(self, setup: Setup) -> None:
        self.setup, self.options = setup, setup.options
        self.runner, self.store, self.recorder = setup.runner, setup.runner.store, setup.runner.recorder
        self.sampler, self.drafter, self.schedule = setup.sampler, setup.drafter, setup.schedule
        self.active: list[Row] = []
        self.prefixes: list[Row] = []  # shared prefixes that active rows are waiting for
        self.done = sum(row.finish_reason is not None for row in setup.rows)

    def run(self) -> None:
        for wave in self.setup.waves:
            self.store.prepare(wave.lane_width)
            self.drafter.prepare(wave.lane_width)
            while wave.waiting or self.active:
                self.step(wave)

    def step(self, wave: Wave) -> None:
        self.admit(wave)
        first_pass = len(self.recorder.trace)
        plan = scheduler.plan_feeds(self.prefixes, self.active, self.options)
        rows = [row for row, _ in plan]
        self.propose(rows)
        feeds = [row.feed(count + len(row.draft)) for row, count in plan]
        choices = self.run_pass(rows, feeds)
        self.accept(rows, feeds, choices)
        self.schedule.observe(self.recorder.trace[first_pass:])
        self.retire(wave)

    def admit(self, wave: Wave) -> None:
        if not self.active and (early := wave.waiting[0].arrival - self.recorder.now()) > 0:
            time.sleep(early)
        now = self.recorder.now() if self.active else max(self.recorder.now(), wave.waiting[0].arrival)
        admitted = scheduler.admit(wave, self.active, bool(self.options.continuous), now)
        self.active += admitted
        for row in admitted:
            prefix = row.parent
            while prefix and not prefix.opened and prefix not in self.prefixes:
                self.prefixes.insert(0, prefix)
                prefix = prefix.parent
        self.setup.sources.encode(admitted)
        for row in [*sorted(self.prefixes, key=lambda prefix: prefix.prompt_length), *self.active]:
            if not row.opened and (row.parent is None or row.parent not in self.prefixes):
                self.open(row)
        if self.setup.speech:
            self.setup.speech.detect_language(self.runner, admitted)

    def open(self, row: Row) -> None:
        """Give the row a lane: a fork of its prefix's, if it has one."""
        row.opened = True
        if row.parent:
            row.lane = self.store.fork(row.parent.lane, row.index)
            row.parent.children -= 1
            if row.parent.children == 0:
                self.store.release(row.parent.lane)
            return
        row.lane = self.store.open(row.index)
        if self.options.prefix and row is self.setup.root:
            self.options.prefix.copy_into(self.store, row.lane, self.setup.stored_length)
            self.prefixes = [prefix for prefix in self.prefixes if prefix.unfed]

    def propose(self, rows: list[Row]) -> None:
        decoding = [row for row in rows if row.decoding and not row.finish_reason]
        wanted = zip(decoding, self.schedule.lengths(decoding) if decoding else [], strict=True)
        # The check always adds one token of the target's own, so leave room for it.
        lengths = {row: min(length, row.limit - len(row.output) - 1) for row, length in wanted}
        self.drafter.propose({row: length for row, length in lengths.items() if length})

    def run_pass(self, rows: list[Row], feeds: list[Feed]) -> list[list[float]]:
        spots = [Spot(row, i) for row, feed in zip(rows, feeds, strict=True) for i in range(feed.logits)]
        return self.runner.run(feeds, [row.lane for row in rows], lambda logits: self.choose(spots, logits))

    def choose(self, spots: list[Spot], logits: torch.Tensor) -> torch.Tensor:
        return self.sampler.choose(spots, logits)

    def accept(self, rows: list[Row], feeds: list[Feed], choices: list[list[float]]) -> None:
        """Each row takes chosen tokens for as long as they match its draft, and then one more."""
        remaining = iter(choices)
        for row, feed in zip(rows, feeds, strict=True):
            own = [next(remaining) for _ in range(feed.logits)]
            for (token, logprob), drafted in zip(own, [*row.draft, None], strict=False):
                if row.finish_reason:
                    break
                self.emit(row, int(token), logprob)
                feed.gained += 1
                if token != drafted:
                    break
                feed.accepted += 1
            self.roll_back(row, feed)

    def emit(self, row: Row, token: int, logprob: float) -> None:
        shown = len(row.text.text)
        row.append(token, logprob)
        self.done += row.finish_reason is not None
        if self.options.on_token:
            self.options.on_token(row.index, token, row.text.text[shown:])

    def roll_back(self, row: Row, feed: Feed) -> None:
        """Drop the keys of rejected drafts. The newest token has none yet: it is fed next."""
        if row.decoding:
            self.store.truncate(row.lane, row.to_feed - 1)
            self.drafter.roll_back(row)
            row.draft, row.draft_probs = [], []

    def retire(self, wave: Wave) -> None:
        self.prefixes = [prefix for prefix in self.prefixes if prefix.unfed]
        finished = [row for row in self.active if row.finish_reason]
        place_is_wanted = self.options.continuous and wave.waiting
        if self.options.drop_finished or place_is_wanted or len(finished) == len(self.active):
            self.active = [row for row in self.active if not row.finish_reason]
            for row in finished:
                self.release(row)
        self.store.tidy()
        if self.options.on_progress:
            self.options.on_progress(self.done, len(self.setup.rows))

    def release(self, row: Row) -> None:
        self.store.release(row.lane)
        self.drafter.forget(row)
        self.setup.sources.forget(row)
