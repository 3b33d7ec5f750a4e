"""Prefix caching: keep the prefix tree, with its keys and values, from one run to the next.

A row that begins loads what the cache holds of its prompt, and a row that leaves adds its tokens.
It is exact because a prefix has the same keys and values whatever follows it.

When the cache is full, it evicts the leaf that was used longest ago (LRU). Only a leaf can go: the
keys of a node are of no use without those of its parent.
"""

from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass, field

import torch

from labkit.textbook.caches.store import Store
from labkit.textbook.device import put
from labkit.textbook.loop import Listener
from labkit.textbook.prefix_tree import Node, PrefixTree, prefixes_of
from labkit.textbook.row import Row

Layers = dict[int, list[torch.Tensor]]  # by layer: keys and values [tokens, heads, head_dim]

REMEMBERED_EVICTIONS = 8  # for the picture


@dataclass
class CachedKeys:
    """The keys and values of the tokens that one node adds to its parent."""

    layers: Layers
    hits: int = 0

    def cut(self, start: int, end: int | None = None) -> "CachedKeys":
        """A copy, since a view would keep the whole alive."""
        layers = {n: [part[start:end].clone() for part in pair] for n, pair in self.layers.items()}
        return CachedKeys(layers, self.hits)

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for parts in self.layers.values() for part in parts)


class RadixCache:
    def __init__(self, memory_limit: float) -> None:
        self.memory_limit = memory_limit  # bytes
        self.hits = self.evictions = 0  # tokens that were reused, and that were dropped
        self.clear()

    def clear(self) -> None:
        self.nbytes = 0
        self.tree = PrefixTree()
        self.keys: OrderedDict[Node, CachedKeys] = OrderedDict()  # the least recently used first
        self.evicted: list[list[int]] = []

    def cached_length(self, token_ids: list[int]) -> int:
        """How many of these ids it holds, from the first on."""
        return self.tree.match(list(token_ids))[1]

    def read(self, tokens: list[int], start: int, end: int) -> Layers:
        """The keys and values of tokens[start:end], which it holds."""
        pieces = [
            (self.keys[node].layers, slice(max(start - node.start, 0), end - node.start))
            for node in path_to(self.tree.match(tokens[:end])[0])
            if len(node.tokens) > start
        ]
        return {
            layer: [torch.cat([each[layer][part][own] for each, own in pieces]) for part in (0, 1)]
            for layer in pieces[0][0]
        }

    def touch(self, tokens: list[int]) -> list[Node]:
        """Mark the nodes of these tokens, which it holds, as just used. Returns those nodes."""
        lower = self.tree.match(tokens)[0]
        node = self.tree.insert(tokens)
        if node is not lower:  # the tokens end in the middle of a node, which has been cut in two
            whole = self.keys[lower]
            self.keys[node] = whole.cut(0, len(tokens) - node.start)
            self.keys[lower] = whole.cut(len(tokens) - node.start)
        for each in reversed(path_to(node)):  # a parent after its child, so the oldest is a leaf
            self.keys.move_to_end(each)
        return path_to(node)

    def add(self, tokens: list[int], keys: CachedKeys) -> None:
        """`keys` are those of the last tokens, which it does not hold yet."""
        self.keys[self.tree.insert(tokens)] = keys
        self.nbytes += keys.nbytes
        self.touch(tokens)

    def make_room(self, size: float, keep: list[Node]) -> None:
        while self.nbytes + size > self.memory_limit:
            oldest = next(iter(self.keys), None)
            if oldest is None or oldest in keep:
                return
            self.evict(oldest)

    def evict(self, leaf: Node) -> None:
        assert isinstance(leaf.parent, Node)
        del leaf.parent.children[leaf.tokens[leaf.start]]
        self.nbytes -= self.keys.pop(leaf).nbytes
        self.evictions += len(leaf.tokens) - leaf.start
        self.evicted = [*self.evicted, leaf.tokens][-REMEMBERED_EVICTIONS:]

    def branches(self) -> Iterator[tuple[list[int], int, int | None]]:
        """For a picture: each node's tokens, where its own begin, and its hits; None if evicted."""
        for node, keys in self.keys.items():
            yield node.tokens, node.start, keys.hits
        for tokens in self.evicted:
            if (held := self.cached_length(tokens)) < len(tokens):
                yield tokens, held, None


@dataclass
class PrefixCaching(Listener):
    cache: RadixCache
    store: Store
    adds: bool  # or else it only reads
    counted: dict[Row, int] = field(default_factory=dict)  # a preempted row loads its hits again

    def begin(self, rows: list[Row]) -> None:
        cache = self.cache
        for row in rows:
            # A row must feed its last token, to get logits.
            tokens = row.tokens if row.is_prefix else row.tokens[:-1]
            start, end = row.slot_table.cached, cache.cached_length(tokens)
            if end > start and load_keys(self.store, row, cache.read(tokens, start, end), end):
                start = max(start, self.counted.get(row, 0))
                self.counted[row] = max(start, end)
                cache.hits += self.counted[row] - start
                for node in cache.touch(tokens[:end]):
                    cache.keys[node].hits += len(node.tokens) > start

    def leave(self, row: Row) -> None:
        if not self.adds:
            return
        cache, pool, table = self.cache, self.store.pools["target"], row.slot_table
        token_bytes = sum(part[0].nbytes for parts in pool.layers.values() for part in parts)
        # Of a row that is too long, keep the beginning.
        tokens = row.tokens[: int(min(table.cached, cache.memory_limit / token_bytes))]
        held = cache.cached_length(tokens)
        path = cache.touch(tokens[:held])
        if held < len(tokens):
            cache.make_room((len(tokens) - held) * token_bytes, keep=path)
            slots = put(table.slots[held : len(tokens)], pool.device)
            layers = {n: tokens_first(pool.read(n, slots[None])) for n in sorted(pool.layers)}
            cache.add(tokens, CachedKeys(layers))


def load_keys(store: Store, row: Row, layers: Layers, end: int) -> bool:
    """Give the row keys and values that were computed elsewhere, for its tokens up to `end`."""
    table, pool = row.slot_table, store.pools["target"]
    if store.cost(table, end - len(table)) > store.room:
        return False  # then the scheduler has them computed, as memory allows
    store.extend(table, end - len(table))
    slots = put(table.slots[table.cached : end], pool.device)
    for layer, (keys, values) in layers.items():
        pool.write(layer, slots, keys, values)
    table.cached = end
    row.shared = max(row.shared, min(end, row.prompt_length))
    return True


def tokens_first(keys_values: tuple[torch.Tensor, ...]) -> list[torch.Tensor]:
    """Each [1, heads, tokens, head_dim] -> [tokens, heads, head_dim]"""
    return [part[0].transpose(0, 1) for part in keys_values]


def path_to(node: Node) -> list[Node]:
    """From the root down, without the root."""
    return [*reversed(list(prefixes_of(node))), node] if node.tokens else []
