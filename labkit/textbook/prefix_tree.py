"""A shared prefix: what several prompts begin with is computed once, and each starts from there.

It is exact because a token never looks ahead: a prefix has the same keys and values whatever
follows it.

The prefixes form a tree. Each node is a row that generates nothing, and goes through the same
passes as any other.

    "You are a tutor." ┬ " Q: What is" ┬ row 0
                       │               └ row 1
                       └ row 2

Before the run, `share_prefixes` gives each row its parent. The scheduler then computes a node when
the first row needs it, starts the rows from it with `Store.share`, and frees it when the last of
them has left.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field

from labkit.textbook.caches.store import SHARED_ROW
from labkit.textbook.row import Row


@dataclass(slots=True, eq=False)
class Node(Row):
    """Its `tokens` are the whole prefix, from the root on."""

    children: dict[int, "Node"] = field(default_factory=dict)  # by the first token that each adds
    users: int = 0  # rows that still need it

    @property
    def start(self) -> int:
        """Where the tokens begin that it adds to its parent."""
        return len(self.parent.tokens) if self.parent else 0


class PrefixTree:
    def __init__(self) -> None:
        self.root = Node(SHARED_ROW, [], 0)

    def match(self, tokens: list[int]) -> tuple[Node, int]:
        """Follow `tokens` as far as the tree holds them: the last node, and how many matched."""
        node, matched = self.root, 0
        while matched < len(tokens) and tokens[matched] in node.children:
            node = node.children[tokens[matched]]
            matched += common_length(node.tokens[matched:], tokens[matched : len(node.tokens)])
            if matched < len(node.tokens):
                break
        return node, matched

    def insert(self, tokens: list[int]) -> Node:
        """The node that ends with the last of `tokens`."""
        node, matched = self.match(tokens)
        if matched < len(node.tokens):  # they part in the middle of a node, so cut it in two
            lower = node
            node = self.attach(tokens[:matched], lower.parent)
            node.users = lower.users
            node.children[lower.tokens[matched]] = lower
            lower.parent = node
        if matched < len(tokens):
            node = self.attach(tokens, node)
        return node

    def attach(self, tokens: list[int], parent: Row | None) -> Node:
        assert isinstance(parent, Node)
        node = Node(SHARED_ROW, tokens, len(tokens), parent=parent, shared=len(tokens))
        parent.children[tokens[len(parent.tokens)]] = node
        return node


def prefixes_of(row: Row) -> Iterator[Node]:
    """The longest first."""
    while isinstance(row.parent, Node) and row.parent.tokens:
        row = row.parent
        yield row


def acquire(row: Row) -> None:
    for node in prefixes_of(row):
        node.users += 1


def release(row: Row) -> list[Node]:
    """The row needs its prefixes no more. Returns those that no row needs."""
    nodes = list(prefixes_of(row))
    for node in nodes:
        node.users -= 1
    return [node for node in nodes if node.users == 0]


def share_prefixes(lengths: dict[Row, int]) -> None:
    """Make each row's parent the longest prefix that it shares, of at most its given length."""
    tree = PrefixTree()
    for row, length in lengths.items():
        row.parent = tree.insert(row.tokens[:length])
        acquire(row)
    for row in lengths:
        row.parent = next((node for node in prefixes_of(row) if node.users > 1), None)
        row.shared = len(row.parent.tokens) if row.parent else 0


def shared_length(rows: list[Row]) -> int:
    """How many tokens can be computed once for all the rows."""
    if len(rows) < 2:
        return 0
    # One token of every prompt stays unfed: feeding it is what gives the row its first logits.
    return min(common_length(rows[0].tokens, row.tokens[:-1]) for row in rows)


def common_length(first: list[int], second: list[int]) -> int:
    """How many ids two lists have in common at their start."""
    for index, (one, other) in enumerate(zip(first, second, strict=False)):
        if one != other:
            return index
    return min(len(first), len(second))
