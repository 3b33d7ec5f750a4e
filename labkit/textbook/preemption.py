"""Preemption: admit rows by the memory that they use now, and take one out again if it runs out.

Most rows end long before their limit, so this runs many more at once than reserving for the worst
case would. A preempted row loses its keys and values and waits at the head of the queue. It is
exact because it keeps its tokens, from which the same keys and values are computed again.

The youngest row is the one to go, so the oldest always moves on and none starves.
"""

import heapq

from labkit.textbook.row import Row
from labkit.textbook.scheduler import PREEMPTED, Scheduler


class PreemptingScheduler(Scheduler):
    def fits(self, newcomers: list[Row]) -> bool:
        if not self.running:
            return True  # the plan has checked that any row fits alone
        return self.promised + self.needs(newcomers) <= self.store.room

    def needs(self, rows: list[Row]) -> int:
        """Slots for every token that is known so far, and for each row's next one."""
        needed = 0
        for row in rows:
            length = len(row.tokens)
            if not row.is_prefix:
                length = min(length + 1, row.slots_needed)
            inherited = len(row.parent.tokens) if row.parent else 0
            needed += self.store.cost(row.slot_table, length - max(len(row.slot_table), inherited))
        return needed

    def take_stock(self) -> None:
        super().take_stock()
        self.promised = self.needs([*self.prefixes, *self.running]) if self.waiting else 0

    def open_tables(self, row: Row) -> None:
        self.promised += self.needs(self.tables_to_open(row))
        super().open_tables(row)

    def next_pass(self) -> dict[Row, int]:
        counts = super().next_pass()
        while self.cost(counts) > self.store.room:
            if not self.free_some_memory():
                return self.what_fits(counts)
            counts = super().next_pass()
        return counts

    def free_some_memory(self) -> bool:
        if self.drop_a_prefix(keep=self.running):
            return True
        if len(self.running) > 1:
            self.preempt(self.running[-1])
            return True
        # A lone row can do without the prefixes that have been handed on.
        awaited = [row.parent for row in self.blocked]
        spent = [prefix for prefix in self.prefixes if prefix not in awaited]
        for prefix in spent:
            self.close(prefix)
        self.store.compact()
        return bool(spent)

    def cost(self, counts: dict[Row, int]) -> int:
        return sum(
            self.store.cost(row.slot_table, n + row.draft_length) for row, n in counts.items()
        )

    def preempt(self, row: Row) -> None:
        if row.finish_reason:  # it was only idling
            self.remove(row)
        else:
            if row.slot_table.cached:  # or else it has lost nothing
                self.preempted.append(row.index)
            self.running.remove(row)
            self.close(row)
            row.was_preempted, row.draft_length = True, 0
            self.preemptions += 1
            # The later it is preempted, the older it is, and the sooner it comes back.
            heapq.heappush(self.waiting, (PREEMPTED, -self.preemptions, row.index, row))
        self.store.compact()

    def what_fits(self, counts: dict[Row, int]) -> dict[Row, int]:
        """A sliding cache holds less than a whole row, so a lone row may have to feed in pieces."""
        (row, count), *_ = counts.items()
        count = min(count, int(self.store.room))
        row.draft_length = min(row.draft_length, int(self.store.room) - count)
        return {row: count}
