"""The paged cache is cut into blocks. A row takes one whenever it has filled its last.

So it holds only what it uses, give or take half a block, and rows share the blocks that they have
in common. It is exact because it only decides where the numbers lie, and a shared block is copied
before a row adds to it.
"""

import torch

from labkit.textbook.caches.store import SlotTable, Store


class PagedStore(Store):
    def __init__(self, device: torch.device, block_size: int) -> None:
        super().__init__(device)
        self.block_size = block_size
        self.free: list[int] = []  # the free list
        self.references: dict[int, int] = {}  # for each block in use, how many slot tables use it

    def block_table(self, table: SlotTable) -> list[int]:
        return [slot // self.block_size for slot in table.slots[:: self.block_size]]

    def extend(self, table: SlotTable, count: int) -> None:
        if self.ends_in_a_shared_block(table):
            self.copy_on_write(table)
        while count:
            filled = len(table) % self.block_size  # of its last block
            first = table.slots[-1] + 1 if filled else self.take_block() * self.block_size
            taken = min(count, self.block_size - filled)
            table.slots += range(first, first + taken)
            count -= taken

    def ends_in_a_shared_block(self, table: SlotTable) -> bool:
        """One that is only partly filled. A full block never changes, so it can stay shared."""
        if len(table) % self.block_size == 0:
            return False
        return self.references[table.slots[-1] // self.block_size] > 1

    def copy_on_write(self, table: SlotTable) -> None:
        filled = len(table) % self.block_size
        shared = table.slots[-filled:]
        first = self.take_block() * self.block_size
        table.slots[-filled:] = range(first, first + filled)
        self.copy(shared, table.slots[-filled:])
        self.let_go(shared[0] // self.block_size)

    @property
    def room(self) -> float:
        return self.limit - len(self.references) * self.block_size

    def cost(self, table: SlotTable, count: int) -> int:
        length = len(table)
        new = self.whole_blocks(length + count) - self.whole_blocks(length)
        return new + self.block_size if count and self.ends_in_a_shared_block(table) else new

    def share(self, table: SlotTable, parent: SlotTable) -> None:
        super().share(table, parent)
        for block in self.block_table(parent):
            self.references[block] += 1

    def truncate(self, table: SlotTable, length: int) -> None:
        for slot in table.slots[self.whole_blocks(length) :: self.block_size]:
            self.let_go(slot // self.block_size)
        super().truncate(table, length)

    def whole_blocks(self, slots: int) -> int:
        """Round up to a multiple of the block size."""
        return slots + -slots % self.block_size

    def take_block(self) -> int:
        if not self.free:
            self.grow()
        block = self.free.pop()
        self.references[block] = 1
        return block

    def let_go(self, block: int) -> None:
        self.references[block] -= 1
        if self.references[block] == 0:
            del self.references[block]
            self.free.append(block)

    def grow(self) -> None:
        # A server takes all its memory at start-up. A laptop needs it too, so grow by a quarter.
        blocks = self.capacity // self.block_size
        more = int(min(max(blocks // 4, 1), (self.limit - self.capacity) / self.block_size))
        self.free += reversed(range(blocks, blocks + more))
        self.capacity += more * self.block_size
        for pool in self.pools.values():
            pool.grow(more * self.block_size)

    @property
    def used(self) -> int:
        last_slots = {table.slots[-1] for table in self.tables if table.slots}
        unfilled = sum(-(slot + 1) % self.block_size for slot in last_slots)
        return len(self.references) * self.block_size - unfilled
