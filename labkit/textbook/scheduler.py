"""Batching: which rows run together, and how many tokens each feeds in the next pass.

    arriving ──► waiting ──► running ──► gone

With continuous batching, a waiting row takes a place as soon as one is free. Without it, a batch
runs until its last row has finished. Either is exact, because a row attends only to itself, whoever
else is in the pass.

Nothing here touches a tensor, and the time comes from a clock that is handed in.
"""

import heapq
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from labkit.textbook.caches.store import Store
from labkit.textbook.chunked_prefill import chunk
from labkit.textbook.device import Clock
from labkit.textbook.prefix_tree import prefixes_of, release
from labkit.textbook.row import Row

PREEMPTED, NEW = 0, 1  # in the queue, a row that has run before goes first


@dataclass(frozen=True)
class SchedulerConfig:
    order: Callable[[Row], Any]  # among the waiting rows, the one with the lowest value goes first
    max_rows: int
    token_budget: float  # bounds rows × the largest row's size
    equal_lengths: bool  # batch only prompts of one length, so that none needs a pad
    continuous: bool
    drop_finished: bool
    pass_tokens: float  # prompt tokens in one pass
    chunk_size: int | None
    chunk_remainder: str


class Scheduler:
    def __init__(
        self, rows: list[Row], config: SchedulerConfig, store: Store, clock: Clock
    ) -> None:
        self.config = config
        self.store = store
        self.clock = clock
        self.arriving = deque(sorted(rows, key=lambda row: row.arrival))
        self.waiting: list[tuple[int, Any, int, Row]] = []  # a heap, with the next to start on top
        self.running: list[Row] = []
        self.prefixes: list[Row] = []  # the shared prefixes that have a slot table
        self.blocked: dict[Row, None] = {}  # in order: those whose prefix is still being computed
        self.gone: set[int] = set()  # row numbers
        self.preemptions = 0  # see preemption.py
        self.preempted: list[int] = []  # row numbers, until the trace has noted them

    @property
    def has_work(self) -> bool:
        return bool(self.running or self.waiting or self.arriving)

    def admit(self) -> list[Row]:
        """Let waiting rows in while they fit. Returns the rows and prefixes that can now begin."""
        self.receive()
        self.take_stock()
        batch_is_open = self.config.continuous or not self.running
        while batch_is_open and self.waiting and self.has_room_for(self.waiting[0][-1]):
            row = heapq.heappop(self.waiting)[-1]
            self.open_tables(row)
        return self.unblock()

    def receive(self) -> None:
        if not self.running and not self.waiting:
            self.clock.wait_until(self.arriving[0].arrival)
        now = self.clock.now()
        while self.arriving and self.arriving[0].arrival <= now:
            row = self.arriving.popleft()
            heapq.heappush(self.waiting, (NEW, self.config.order(row), row.index, row))

    def take_stock(self) -> None:
        """Once a step. `open_tables` then keeps count, so admission is quick in any batch."""
        self.batch_size = len({row.index for row in self.running})  # beams share a row number
        self.largest = max((row.size for row in self.running), default=0)

    def has_room_for(self, row: Row) -> bool:
        if self.running:  # a row that has the engine to itself may break the rules of a batch
            if self.batch_size >= self.config.max_rows:
                return False
            if (self.batch_size + 1) * max(self.largest, row.size) > self.config.token_budget:
                return False
            if self.config.equal_lengths and row.prompt_length != self.running[0].prompt_length:
                return False
        while not self.fits(self.tables_to_open(row)):
            if not self.drop_a_prefix(keep=[*self.running, row] if self.running else []):
                return False
            self.take_stock()
        return True

    def fits(self, newcomers: list[Row]) -> bool:
        return self.store.fits([row.reserved for row in newcomers])

    def drop_a_prefix(self, keep: list[Row]) -> bool:
        """Free one that the rows in `keep` do not start from. It is computed again if needed."""
        needed = {prefix for row in keep for prefix in prefixes_of(row)}
        for prefix in reversed(self.prefixes):
            if prefix not in needed:
                self.close(prefix)
                self.store.compact()
                return True
        return False

    def tables_to_open(self, row: Row) -> list[Row]:
        """Those of its prefixes that have no slot table yet, shortest first, and then the row."""
        missing = [row]
        for prefix in prefixes_of(row):
            if prefix in self.prefixes:
                break
            missing.insert(0, prefix)
        return missing

    def open_tables(self, row: Row) -> None:
        for each in self.tables_to_open(row):
            each.slot_table = self.store.open(each.index, each.reserved)
            self.blocked[each] = None
            if each.is_prefix:
                self.prefixes.append(each)
        self.running.append(row)
        self.batch_size += 1
        self.largest = max(self.largest, row.size)

    def unblock(self) -> list[Row]:
        """A row begins once its prefix is computed, with that prefix's keys and values."""
        beginning = []
        for row in self.blocked:
            prefix = next(prefixes_of(row), None)
            if prefix is None:
                beginning.append(row)
            elif prefix.unfed == 0:
                self.store.share(row.slot_table, prefix.slot_table)
                beginning.append(row)
        for row in beginning:
            del self.blocked[row]
        return beginning

    def next_pass(self) -> dict[Row, int]:
        """The rows of the next pass, each with how many of its known tokens it feeds."""
        ready = [row for row in self.running if row not in self.blocked]
        prefixes = [row for row in self.prefixes if row.unfed and row not in self.blocked]
        prompts = [row for row in ready if not row.decoding]
        decoding = {row: row.unfed for row in ready if row.decoding}
        if self.config.continuous:
            return decoding | self.prefill(prefixes + prompts)
        # One phase at a time: the prefixes, then the prompts, then decoding.
        if prefixes:
            return self.prefill(prefixes)
        return self.prefill(prompts) if prompts else decoding

    def prefill(self, rows: list[Row]) -> dict[Row, int]:
        """The first of these rows, and as many more as fit into one pass."""
        counts: dict[Row, int] = {}
        room = self.config.pass_tokens
        for row in rows:
            count = self.next_chunk(row.unfed)
            if counts and count > room:
                break
            counts[row] = count
            room -= count
        return counts

    def next_chunk(self, unfed: int) -> int:
        return chunk(unfed, self.config.chunk_size, self.config.chunk_remainder)

    def leaving(self) -> list[Row]:
        """The finished rows, unless they have to idle until their batch ends."""
        finished = [row for row in self.running if row.finish_reason]
        batch_is_over = len(finished) == len(self.running)
        place_is_wanted = self.config.continuous and (self.waiting or self.arriving)
        if self.config.drop_finished or batch_is_over or place_is_wanted:
            return finished
        return []

    def remove(self, row: Row) -> None:
        self.running.remove(row)
        self.close(row)
        if row.index in self.gone:
            return  # a prompt's beams leave together, and the first has let its prefixes go
        self.gone.add(row.index)
        for prefix in release(row):
            if prefix in self.prefixes:
                self.close(prefix)

    def close(self, row: Row) -> None:
        self.store.release(row.slot_table)
        if row.is_prefix:
            self.prefixes.remove(row)
        self.blocked.pop(row, None)
