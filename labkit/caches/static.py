"""A cache that is allocated once: [ shared prefix | lane 0 | lane 1 | ... ].

Nothing is copied as a row grows, and neighbouring lanes are read as one view. The price is that every lane is
as wide as the longest row may become.
"""

from itertools import count, pairwise

import torch

from labkit.caches.store import SHARED, Grid, Lane, Place, Store


class StaticStore(Store):
    def __init__(self, device: torch.device, prefix_length: int, lane_slots: int) -> None:
        super().__init__(device)
        self.prefix_length = prefix_length
        self.capacity = prefix_length + lane_slots
        self.lane_width = lane_slots

    def prepare(self, lane_width: int) -> None:
        self.lane_width = lane_width  # the same memory, cut into lanes anew

    def open(self, owner: int) -> Lane:
        taken = {lane.home for lane in self.lanes}
        lane = super().open(owner)
        lane.home = -1 if owner == SHARED else next(home for home in count() if home not in taken)
        return lane

    def extend(self, lane: Lane, count: int) -> None:
        first = len(lane) + max(lane.home, 0) * self.lane_width
        assert len(lane) + count <= self.prefix_length + self.lane_width, "the capacity was checked before the run"
        lane.slots += range(first, first + count)

    def fork(self, parent: Lane, owner: int) -> Lane:
        lane = self.open(owner)
        lane.slots = parent.slots[: self.prefix_length]  # the prefix is stored once
        if own := parent.slots[self.prefix_length :]:  # a beam also needs a copy of the rest
            self.extend(lane, len(own))
            self.copy(own, lane.slots[self.prefix_length :])
        return lane

    def adjacent(self, left: Lane, right: Lane) -> bool:
        # A GPU gathers faster than it starts another kernel; on a CPU the copy costs more than the call.
        return right.home == left.home + 1 or self.device.type != "cpu"

    def locate(self, lanes: list[Lane], first: int = 0) -> Place:
        in_a_row = all(right.home == left.home + 1 for left, right in pairwise(lanes))
        if in_a_row and first >= self.prefix_length:
            return Grid(lanes[0].slots[first], len(lanes), self.lane_width, max(map(len, lanes)) - first)
        return super().locate(lanes, first)

    @property
    def used(self) -> int:
        prefix = min(self.prefix_length, max(map(len, self.lanes), default=0))
        return prefix + sum(max(len(lane) - self.prefix_length, 0) for lane in self.lanes)
