"""Finding what prompts have in common, on token ids."""

from collections import defaultdict

from labkit.engine.row import Row
from labkit.results.compare import common_length
from labkit.results.trace import SHARED_ROW


def shared_length(rows: list[Row]) -> int:
    """One token of every prompt stays unfed: feeding it is what gives the row its first logits."""
    if len(rows) < 2:
        return 0
    prompts = [row.tokens for row in rows]
    # What the first and the last in dictionary order have in common, all have.
    return min(common_length(min(prompts), max(prompts)), min(map(len, prompts)) - 1)


def share(rows: list[Row], length: int, parent: Row | None = None) -> Row | None:
    """Make the rows' first `length` tokens a row of their own, to be computed once and forked."""
    if length <= (len(parent.tokens) if parent else 0):
        return parent
    prefix = Row(SHARED_ROW, rows[0].tokens[:length], length, parent=parent, children=len(rows))
    if parent:
        parent.children += 1 - len(rows)
    for row in rows:
        row.parent = prefix
    return prefix


def share_deeper(rows: list[Row], root: Row | None) -> None:
    """Below the prefix of all rows, groups of them have longer ones. Together these form a tree."""
    unexplored = [(root, rows)]
    while unexplored:
        parent, group = unexplored.pop()
        depth = len(parent.tokens) if parent else 0
        branches = defaultdict(list)
        for row in group:
            if len(row.tokens) - 1 > depth:
                branches[row.tokens[depth]].append(row)
        for branch in branches.values():
            if len(branch) > 1:
                unexplored.append((share(branch, shared_length(branch), parent), branch))
