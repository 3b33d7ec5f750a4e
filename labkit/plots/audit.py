"""Which cells of a pass are wrong? Hold what it fed against what the row would see alone."""

from dataclasses import dataclass

import torch

from labkit.textbook.passes import Pass, may_see

Foreign = dict[int, dict[int, str]]  # by row, then index: tokens that are not the row's own, and what they are
TILE = 256  # queries that are checked at a time


@dataclass
class Audit:
    """Wrong cells of one row, by key column."""

    positions: set[int]
    tokens: set[int]  # a prediction was read from a token that is not the row's
    keys: set[int]  # columns that the 2D mask should have hidden
    mask: bool  # whether any cell of the full mask is wrong

    def __bool__(self) -> bool:
        return bool(self.positions or self.tokens or self.mask)


def audit(pass_: Pass, index: int, foreign: Foreign) -> Audit:
    feed, own = pass_.feeds[index], _own_columns(pass_, index, foreign)
    rank, first = own.cumsum(0) - 1, len(own) - feed.count  # rank: each token's true position
    misplaced = (torch.tensor(list(feed.positions)) != rank[first:]) & own[first:] & (not feed.wasted)
    wrong = torch.zeros_like(own)
    for queries in torch.arange(first, len(own)).split(TILE):
        wrong |= wrong_cells(pass_, index, foreign, queries).any(0)
    return Audit(
        positions={first + i for i in misplaced.nonzero().flatten().tolist()},
        tokens={len(own) - 1} if feed.logits and not own[-1] else set(),
        keys=set((wrong & ~own).nonzero().flatten().tolist()),
        mask=bool(wrong.any()),
    )


def wrong_cells(pass_: Pass, index: int, foreign: Foreign, queries: torch.Tensor) -> torch.Tensor:
    """Booleans [queries, columns]. Only the fed tokens whose results matter can be wrong."""
    own = _own_columns(pass_, index, foreign)
    rank = own.cumsum(0) - 1
    expected = may_see(rank[queries], rank, pass_.window, pass_.sinks) & own
    matters = own[queries] & (not pass_.feeds[index].wasted)
    return (pass_.visible(index, queries, torch.arange(len(own))) != expected) & matters[:, None]


def _own_columns(pass_: Pass, index: int, foreign: Foreign) -> torch.Tensor:
    feed = pass_.feeds[index]
    own = torch.ones(feed.end + len(feed.pads), dtype=torch.bool)
    own[feed.pads.start : feed.pads.stop] = False
    for stray in foreign.get(feed.row, {}):
        if stray < min(feed.end, feed.known):  # while it is being checked, a draft is not foreign
            own[stray + len(feed.pads) * (stray >= feed.pads.start)] = False
    return own
