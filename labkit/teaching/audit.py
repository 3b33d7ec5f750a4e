"""Which cells of a pass are wrong? Hold what it fed against what the row would see alone."""

from dataclasses import dataclass

import torch

from labkit.masks import may_see
from labkit.results.trace import Pass

Strays = dict[int, dict[int, str]]  # by row, then index: tokens that are not the row's own, and what they are


@dataclass
class Audit:
    """Wrong cells of one row, by key column."""

    positions: set[int]
    tokens: set[int]  # a prediction was read from a token that is not the row's
    keys: set[int]  # columns that the 2D mask should have hidden
    mask: torch.Tensor  # booleans [fed, columns]

    def __bool__(self) -> bool:
        return bool(self.positions or self.tokens or self.mask.any())


def audit(step: Pass, index: int, strays: Strays) -> Audit:
    feed = step.feeds[index]
    own = torch.ones(feed.end + len(feed.pads), dtype=torch.bool)
    own[feed.pads.start : feed.pads.stop] = False
    for stray in strays.get(feed.row, {}):
        if stray < min(feed.end, feed.known):  # while it is being checked, a draft is no stray
            own[stray + len(feed.pads) * (stray >= feed.pads.start)] = False
    rank, first = own.cumsum(0) - 1, len(own) - feed.count  # rank: each token's true position
    expected = may_see(rank[first:], rank, step.window, step.sinks) & own
    counts = own[first:] & (not feed.wasted)  # the fed tokens whose results matter
    wrong = (step.full_mask(index) != expected) & counts[:, None]
    misplaced = (torch.tensor(list(feed.positions)) != rank[first:]) & counts
    return Audit(
        positions={first + i for i in misplaced.nonzero().flatten().tolist()},
        tokens={len(own) - 1} if feed.logits and not own[-1] else set(),
        keys=set((wrong.any(0) & ~own).nonzero().flatten().tolist()),
        mask=wrong,
    )
