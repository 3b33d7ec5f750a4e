"""How many tokens to guess. Each costs the same, but is only used if all before it were right.

The choice changes the time that a run takes, and never its greedy tokens. A third schedule, which
times the passes, is in adaptive.py.
"""

from collections.abc import Callable

from labkit.textbook.passes import Pass
from labkit.textbook.row import Row


class DraftLengths:
    """As written here, the same length in every round."""

    def __init__(self, tokens: int) -> None:
        self.tokens = tokens

    def choose(self, rows: list[Row]) -> list[int]:
        return [self.tokens] * len(rows)

    def observe(self, passes: list[Pass]) -> None:
        """The passes of the last round: the draft's, then the target's."""


def heuristic(drafted: int, accepted: int) -> int:
    """Two more after a round in which all were accepted, else one fewer."""
    return drafted + 2 if accepted == drafted else max(drafted - 1, 1)


class ByRule(DraftLengths):
    """Each row's next length is a function of its last round, such as `heuristic`."""

    def __init__(self, tokens: int, rule: Callable[[int, int], int]) -> None:
        super().__init__(tokens)
        self.rule = rule
        self.by_row: dict[int, int] = {}

    def choose(self, rows: list[Row]) -> list[int]:
        return [self.by_row.get(row.index, self.tokens) for row in rows]

    def observe(self, passes: list[Pass]) -> None:
        for feed in passes[-1].feeds:
            length = self.by_row.get(feed.row, self.tokens)
            if feed.draft or length == 0:
                # A drafter may offer fewer than it was asked for, and still be all right.
                accepted = length if feed.accepted == len(feed.draft) else feed.accepted
                self.by_row[feed.row] = self.rule(length, accepted)
