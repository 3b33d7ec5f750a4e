"""The verbs that every cache format shares.

Each layer keeps its keys and its values in a pool of slots, one slot per token: [slots, heads, head_dim].
A row's `Lane` lists the slots of its tokens. The formats differ only in how they hand out slots.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from itertools import groupby

import torch

from labkit.devices import put

FREE, SHARED = -2, -1  # in a memory map; any other owner is a row number

KeysValues = tuple[torch.Tensor, torch.Tensor]


@dataclass(eq=False)
class Lane:
    owner: int  # the row number
    slots: list[int] = field(default_factory=list)  # slots[i] holds the keys and values of token i
    home: int = 0  # static caches: which preallocated lane this is

    def __len__(self) -> int:
        return len(self.slots)


@dataclass
class Grid:
    """Slots at even distances. They can be read as a view, without a copy."""

    first: int
    rows: int
    stride: int
    length: int

    def view(self, pool: torch.Tensor) -> torch.Tensor:
        """[slots, heads, head_dim] -> [rows, heads, length, head_dim]"""
        (_, heads, head_dim), (slot, head, _) = pool.shape, pool.stride()
        shape = (self.rows, heads, self.length, head_dim)
        return pool.as_strided(shape, (self.stride * slot, head, slot, 1), self.first * slot)


Place = torch.Tensor | Grid  # a tensor of slot numbers, [rows, length], has to be gathered


class Store(ABC):
    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.pools: dict[int, list[torch.Tensor]] = {}  # by layer; made at the first write, which shows the shapes
        self.lanes: list[Lane] = []
        self.capacity = 0  # slots per layer

    @abstractmethod
    def extend(self, lane: Lane, count: int) -> None:
        """Give the lane slots for `count` more tokens."""

    def open(self, owner: int) -> Lane:
        self.lanes.append(Lane(owner))
        return self.lanes[-1]

    def fork(self, parent: Lane, owner: int) -> Lane:
        """A lane that starts with the parent's tokens. Neither sees what the other adds later."""
        lane = self.open(owner)
        lane.slots = parent.slots.copy()
        return lane

    def truncate(self, lane: Lane, length: int) -> None:
        del lane.slots[length:]

    def release(self, lane: Lane) -> None:
        self.truncate(lane, 0)
        self.lanes.remove(lane)

    def prepare(self, lane_width: int) -> None:  # noqa: B027
        """The coming rows need at most this many slots each, besides a shared prefix."""

    def end_pass(self) -> None:  # noqa: B027
        """Every layer has written and read."""

    def tidy(self) -> None:  # noqa: B027
        """Give back memory. Called between rounds, when nothing can be rolled back any more."""

    def adjacent(self, left: Lane, right: Lane) -> bool:
        """Whether reading two lanes together is as cheap as reading them apart."""
        return True

    def locate(self, lanes: list[Lane], first: int = 0) -> Place:
        """Where the lanes' tokens are, from `first` on. Short lanes are filled up with slots to be masked."""
        longest = max(map(len, lanes))
        return put([lane.slots[first:] + lane.slots[-1:] * (longest - len(lane)) for lane in lanes], self.device)

    def write(self, layer: int, slots: torch.Tensor, keys: torch.Tensor, values: torch.Tensor) -> None:
        """slots [tokens]; keys and values [tokens, heads, head_dim]."""
        if layer not in self.pools:
            # Zeros, not torch.empty: a masked slot still meets a weight of 0, and 0 * NaN is NaN.
            self.pools[layer] = [new.new_zeros(self.capacity, *new.shape[1:]) for new in (keys, values)]
        (key_pool, value_pool), slots = self.pools[layer], slots.to(keys.device)
        key_pool.index_copy_(0, slots, keys)
        value_pool.index_copy_(0, slots, values)

    def read(self, layer: int, place: Place) -> KeysValues:
        """Keys and values as attention wants them: [rows, heads, length, head_dim]."""
        keys, values = self.pools[layer]
        if isinstance(place, Grid):
            return place.view(keys), place.view(values)
        return take(keys, place).transpose(1, 2), take(values, place).transpose(1, 2)

    def copy(self, sources: list[int], targets: list[int]) -> None:
        source, target = put(sources, self.device), put(targets, self.device)
        for pools in self.pools.values():
            for pool in pools:
                pool.index_copy_(0, target.to(pool.device), pool.index_select(0, source.to(pool.device)))

    @property
    def nbytes(self) -> int:
        return sum(pool.untyped_storage().nbytes() for pools in self.pools.values() for pool in pools)

    @property
    def used(self) -> int:
        return len(set().union(*(lane.slots for lane in self.lanes)))

    def shelves(self) -> list[list[int]]:
        """The slots that exist, in memory order: one list for each kind of layer."""
        return [list(range(self.capacity))]

    def map(self) -> list[list[list[int]]]:
        """Who owns each slot: for each shelf, runs of [owner, length]."""
        owners: dict[int, int] = {}
        for lane in self.lanes:
            for slot in lane.slots:
                owners[slot] = SHARED if slot in owners else lane.owner
        return [
            [[owner, len(list(run))] for owner, run in groupby(owners.get(slot, FREE) for slot in shelf)]
            for shelf in self.shelves()
        ]


def take(pool: torch.Tensor, slots: torch.Tensor) -> torch.Tensor:
    """[slots, ...] -> [rows, length, ...], as a copy."""
    return pool.index_select(0, slots.flatten().to(pool.device)).view(*slots.shape, *pool.shape[1:])
