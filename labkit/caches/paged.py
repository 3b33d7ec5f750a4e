"""A cache of fixed-size blocks. A row takes one block at a time, and rows share the blocks they have in common."""

from collections import Counter

import torch

from labkit.caches.store import Lane, Store


class PagedStore(Store):
    def __init__(self, device: torch.device, block_size: int) -> None:
        super().__init__(device)
        self.block_size = block_size
        self.free: list[int] = []  # the free list
        self.references: Counter[int] = Counter()  # how many lanes use each block

    def block_table(self, lane: Lane) -> list[int]:
        return [slot // self.block_size for slot in lane.slots[:: self.block_size]]

    def extend(self, lane: Lane, count: int) -> None:
        filled = len(lane) % self.block_size
        if filled and self.references[lane.slots[-1] // self.block_size] > 1:
            # Copy on write: the half-filled last block is shared, and our next token is ours alone.
            sources = lane.slots[-filled:]
            self.truncate(lane, len(lane) - filled)
            self.extend(lane, filled)
            self.copy(sources, lane.slots[-filled:])
        for _ in range(count):
            block_is_full = len(lane) % self.block_size == 0
            lane.slots.append(self._take_block() * self.block_size if block_is_full else lane.slots[-1] + 1)

    def fork(self, parent: Lane, owner: int) -> Lane:
        self.references.update(self.block_table(parent))
        return super().fork(parent, owner)

    def truncate(self, lane: Lane, length: int) -> None:
        blocks_kept = -(-length // self.block_size)
        for slot in lane.slots[blocks_kept * self.block_size :: self.block_size]:
            block = slot // self.block_size
            self.references[block] -= 1
            if self.references[block] == 0:
                self.free.append(block)
        super().truncate(lane, length)

    def _take_block(self) -> int:
        if not self.free:
            self._grow()
        block = self.free.pop()
        self.references[block] = 1
        return block

    def _grow(self) -> None:
        # A server takes all the memory there is at start-up. A laptop has other uses for it, so grow by a quarter.
        blocks = self.capacity // self.block_size
        more = max(blocks // 4, 1)
        self.free += reversed(range(blocks, blocks + more))
        self.capacity += more * self.block_size
        for pools in self.pools.values():
            pools[:] = [torch.cat([pool, pool.new_zeros(more * self.block_size, *pool.shape[1:])]) for pool in pools]
