"""Which rows of a packed pass attend in one call. Any grouping gives the same numbers; this one suits a CPU."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby, pairwise

from labkit.textbook.attention import TILE
from labkit.textbook.caches.store import Grid, Pool, SlotTable, evenly_spaced
from labkit.textbook.layouts.packed import Group, Groups
from labkit.textbook.row import Feed

CALL_COST = 512  # one more attention call takes about as long as copying this many tokens' keys


@dataclass(frozen=True)
class Grouping:
    prefix_length: int  # tokens that every row shares
    has_window: bool
    call_cost: int = CALL_COST

    def __call__(self, feeds: list[Feed], tables: list[SlotTable], pool: Pool) -> Groups:
        prefix = self.prefix_group(feeds, tables, pool)
        first_key = self.prefix_length if prefix else 0
        table_of = dict(zip(feeds, tables, strict=True))
        groups: list[Group] = []
        for width, neighbours in groupby(feeds, key=lambda feed: feed.count):
            same_width = list(neighbours)
            for first, last in pairwise(self.cuts([table_of[feed] for feed in same_width], width)):
                members = same_width[first:last]
                groups += self.tiles(members, [table_of[feed] for feed in members], pool, first_key)
        return Groups(groups, prefix)

    def prefix_group(self, feeds: list[Feed], tables: list[SlotTable], pool: Pool) -> Group | None:
        """The shared prefix is read once for all rows, if the copies or the masks that this saves pay for the call."""
        length = self.prefix_length
        is_long = any(feed.count > TILE for feed in feeds)
        if is_long and self.has_window:  # the prefix would need a mask too, for all the queries at once
            return None
        pays = (len(feeds) - 1) * length > self.call_cost or is_long
        if not length or not pays or any(feed.start < length for feed in feeds):
            return None
        positions = [position for feed in feeds for position in range(feed.start, feed.end)]
        return Group([positions], range(length), pool.locate(tables[:1], 0, length))

    def cuts(self, tables: list[SlotTable], width: int) -> list[int]:
        """Evenly spaced slot tables can be read without a copy. Cut between the others, unless the calls cost more."""
        if width > TILE:
            return list(range(len(tables) + 1))
        holes = [i for i in range(1, len(tables)) if not evenly_spaced(tables[i - 1], tables[i])]
        cost_of_copying = len(tables) * max(map(len, tables))
        return [0, *(holes if len(holes) * self.call_cost < cost_of_copying else []), len(tables)]

    def tiles(self, feeds: list[Feed], tables: list[SlotTable], pool: Pool, first_key: int) -> Iterator[Group]:
        """One group; or several for a long feed that needs a mask, so that none grows with the square of a prompt."""
        width = feeds[0].count
        is_triangle = feeds[0].start == first_key and not self.has_window
        size = width if is_triangle else TILE
        slots = pool.locate(tables, first_key, max(feed.end for feed in feeds))
        for done in range(0, width, size):
            queries: list[Sequence[int]] = [range(feed.start, feed.end)[done : done + size] for feed in feeds]
            keys = range(first_key, max(positions[-1] for positions in queries) + 1)
            own_slots = replace(slots, length=len(keys)) if isinstance(slots, Grid) else slots[:, : len(keys)]
            yield Group(queries, keys, own_slots)
