"""The static cache is allocated once, and sets aside all that a row may need when it starts.

    [ shared prefix | row 0 . . . | row 1 . . . | row 2 . . . ]

A row's reservation runs from the end of the prefix that all rows share to its last possible token.
It grows into it by `Store.extend`, so nothing is copied, and neighbours' own tokens can be read as
one view. The price is the slots that a row never fills because it ends early. It is exact because
it only decides where the numbers lie.
"""

from bisect import bisect_left, bisect_right

import torch

from labkit.textbook.caches.store import SlotTable, Store


class StaticStore(Store):
    def __init__(self, device: torch.device, capacity: int = 0) -> None:
        super().__init__(device, capacity)
        self.gaps = [range(capacity)]  # the runs of slots that nobody has reserved, in order

    def fits(self, reservations: list[range]) -> bool:
        gaps = self.gaps.copy()
        return all(take_first_fit(gaps, len(reserved)) is not None for reserved in reservations)

    def open(self, owner: int, reserved: range = range(0)) -> SlotTable:
        home = take_first_fit(self.gaps, len(reserved))
        assert home is not None, "the scheduler asks what fits, and the plan leaves room for beams"
        table = SlotTable(owner, home=home, reserved=reserved)
        self.tables.add(table)
        return table

    def release(self, table: SlotTable) -> None:
        """Its reservation becomes one gap with those that it touches."""
        super().release(table)
        start, stop = table.home, table.home + len(table.reserved)
        if start == stop:
            return
        first = bisect_left(self.gaps, start, key=lambda gap: gap.stop)
        last = bisect_right(self.gaps, stop, key=lambda gap: gap.start)
        for gap in self.gaps[first:last]:
            start, stop = min(start, gap.start), max(stop, gap.stop)
        self.gaps[first:last] = [range(start, stop)]

    def share(self, table: SlotTable, parent: SlotTable) -> None:
        """The prefix of all rows is stored once: the slot table points at its slots."""
        table.slots = parent.slots[: table.reserved.start]
        table.cached, table.state = parent.cached, parent.state
        # Anything after that is copied, so that a row's own tokens stay side by side.
        if rest := parent.slots[table.reserved.start :]:
            self.extend(table, len(rest))
            self.copy(rest, table.slots[table.reserved.start :])


def take_first_fit(gaps: list[range], size: int) -> int | None:
    """Cut `size` slots off the first gap that has them, and return the first of those."""
    if size == 0:
        return 0
    for number, gap in enumerate(gaps):
        if len(gap) >= size:
            gaps[number : number + 1] = [gap[size:]] if len(gap) > size else []
            return gap.start
    return None
