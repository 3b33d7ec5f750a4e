"""The static cache is allocated once, and sets aside all that a row may need when it starts.

    [ shared prefix | row 0 . . . | row 1 . . . | row 2 . . . ]

A row's reservation runs from the end of the prefix that all rows share to its last possible token.
It grows into it by `Store.extend`, so nothing is copied, and neighbours' own tokens can be read as
one view. The price is the slots that a row never fills because it ends early. It is exact because
it only decides where the numbers lie.
"""

from labkit.textbook.caches.store import SlotTable, Store


class StaticStore(Store):
    def fits(self, reservations: list[range]) -> bool:
        gaps = self.gaps()
        return all(take_first_fit(gaps, len(reserved)) is not None for reserved in reservations)

    def open(self, owner: int, reserved: range = range(0)) -> SlotTable:
        home = take_first_fit(self.gaps(), len(reserved))
        assert home is not None, "the scheduler asks what fits, and the plan leaves room for beams"
        table = SlotTable(owner, home=home, reserved=reserved)
        self.tables.add(table)
        return table

    def share(self, table: SlotTable, parent: SlotTable) -> None:
        """The prefix of all rows is stored once: the slot table points at its slots."""
        table.slots = parent.slots[: table.reserved.start]
        table.cached, table.state = parent.cached, parent.state
        # Anything after that is copied, so that a row's own tokens stay side by side.
        if rest := parent.slots[table.reserved.start :]:
            self.extend(table, len(rest))
            self.copy(rest, table.slots[table.reserved.start :])

    def gaps(self) -> list[range]:
        """The runs of slots that no slot table has reserved."""
        gaps = []
        start = 0
        for table in sorted(self.tables, key=lambda table: table.home):
            gaps.append(range(start, table.home))
            start = max(start, table.home + len(table.reserved))
        return [*gaps, range(start, self.capacity)]


def take_first_fit(gaps: list[range], size: int) -> int | None:
    """Cut `size` slots off the first gap that has them, and return the first of those."""
    for number, gap in enumerate(gaps):
        if len(gap) >= size:
            gaps[number] = gap[size:]
            return gap.start
    return None
