"""The record of every forward pass.

A `Pass` is written before the model is called, and the model's inputs are read out of it. So a picture of a
pass cannot differ from what ran. It stays small because it holds ranges, and refers to each row's tokens.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch

from labkit.masks import may_see

SHARED_ROW = -1  # the row number of a prefix that several rows share


@dataclass(slots=True, eq=False)
class Feed:
    """One row's part in one pass: `count` of its tokens, from `start` on."""

    row: int  # which prompt
    history: list[int]  # the row's own list; it only ever grows, so every pass can refer to it
    known: int  # how long that list was at this pass
    start: int  # the tokens before this one come from the cache
    count: int
    logits: int = 0  # how many of the last fed tokens need a prediction
    draft: Sequence[int] = ()  # unchecked tokens that follow the known ones
    prompt_length: int = 0
    shared: int = 0  # how many of the first tokens belong to a shared prefix
    wasted: bool = False  # the row had already finished
    positions: Sequence[int] = ()
    pads: range = range(0)  # the key columns that hold none of this row's tokens
    hidden: range = range(0)  # the key columns that the 2D mask sets to 0
    gained: int = 0  # tokens that the row got from this pass
    accepted: int = 0  # how many of those were drafted

    def __post_init__(self) -> None:
        self.positions = self.positions or range(self.start, self.end)

    @property
    def end(self) -> int:
        return self.start + self.count

    def tokens(self, first: int = 0) -> list[int]:
        """The ids from `first` to the last one fed."""
        drafted = self.draft[max(first - self.known, 0) : max(self.end - self.known, 0)]
        return [*self.history[first : min(self.known, self.end)], *drafted]

    def role(self, index: int) -> str:
        if self.wasted and index >= self.start:
            return "wasted"
        if index < self.shared:
            return "shared"
        if index < self.prompt_length:
            return "prompt"
        return "generated" if index < self.known else "draft"


@dataclass(slots=True, eq=False)
class Pass:
    """One call of a model. The fed tokens form a rectangle, or one line when the layout is packed."""

    feeds: list[Feed]
    layout: str
    model: str = "target"  # or "draft", "encoder", "draft encoder"
    pad_id: int = 0
    columns: int = 0  # key columns of a rectangle: the cached ones, then the fed ones
    window: int | None = None  # of the layers that have one
    sinks: int = 0
    encoded: Sequence[int] = ()  # the rows of an encoder pass, which feeds no decoder tokens
    started: float = 0.0  # seconds since the run began
    seconds: float = 0.0
    cache_bytes: int = 0  # the size of the cache's tensors right after the pass
    cache_tokens: int = 0  # slots in use
    cache_free: int = 0  # slots allocated and empty
    memory_map: list[list[list[int]]] = field(default_factory=list)  # see Store.map

    @property
    def packed(self) -> bool:
        return self.layout == "packed"

    @property
    def rows(self) -> list[int]:
        return [feed.row for feed in self.feeds] or list(self.encoded)

    @property
    def width(self) -> int:
        return max((feed.count for feed in self.feeds), default=0)

    @property
    def tokens_computed(self) -> int:
        return sum(feed.count for feed in self.feeds) if self.packed else len(self.feeds) * self.width

    @property
    def pad_tokens(self) -> int:
        return self.tokens_computed - sum(feed.count for feed in self.feeds)

    @property
    def kind(self) -> str:
        if self.model != "target":
            return self.model
        if all(feed.row == SHARED_ROW for feed in self.feeds):
            return "prefix"
        if any(feed.draft for feed in self.feeds):
            return "check"
        prefilling = [feed.known <= feed.prompt_length for feed in self.feeds]
        return "prefill" if all(prefilling) else "mixed" if any(prefilling) else "decode"

    @property
    def input_ids(self) -> list[list[int]]:
        return self._lay_out([feed.tokens(feed.start) for feed in self.feeds], self.pad_id)

    @property
    def position_ids(self) -> list[list[int]]:
        return self._lay_out([list(feed.positions) for feed in self.feeds], 0)

    @property
    def roles(self) -> list[list[str]]:
        return self._lay_out([[f.role(i) for i in range(f.start, f.end)] for f in self.feeds], "pad")

    @property
    def attention_mask(self) -> list[list[int]]:
        """The 2D mask: for each row, 1 in the key columns that it may use."""
        return [
            [1] * f.hidden.start + [0] * len(f.hidden) + [1] * (f.end + len(f.pads) - f.hidden.stop) for f in self.feeds
        ]

    def full_mask(self, index: int, windowed: bool = True) -> torch.Tensor:
        """Booleans [fed tokens, key columns] for `feeds[index]`, on a layer with or without the window."""
        feed = self.feeds[index]
        keys = torch.arange(feed.end + len(feed.pads), device="cpu")
        # A window counts columns, not tokens. That is why pads in the middle of a row break it.
        lead = len(feed.pads) if feed.pads.start == 0 else 0
        sinks = lead + self.sinks if self.sinks else 0
        visible = may_see(keys[-feed.count :], keys, self.window if windowed else None, sinks)
        visible[:, feed.hidden.start : feed.hidden.stop] = False
        return visible

    def _lay_out(self, rows: list[list], filler: object) -> list[list]:
        if self.packed:
            return [[value for row in rows for value in row]]
        width = self.width
        return [[filler] * (width - len(row)) + row for row in rows]

    def __repr__(self) -> str:
        return f"Pass({self.kind}, rows={len(self.rows)}, tokens={self.tokens_computed}, pads={self.pad_tokens})"


class Trace(list[Pass]):
    """The passes of a run, in order."""

    @property
    def tokens_computed(self) -> int:
        """Tokens that went through a decoder, pads and the draft model's included."""
        return sum(step.tokens_computed for step in self)

    @property
    def pad_tokens(self) -> int:
        return sum(step.pad_tokens for step in self)

    @property
    def wasted_tokens(self) -> int:
        """Tokens computed for rows that had finished."""
        return sum(feed.count for feed in self.feeds() if feed.wasted)

    @property
    def drafted_tokens(self) -> int:
        return sum(len(feed.draft) for feed in self.feeds())

    @property
    def accepted_tokens(self) -> int:
        return sum(feed.accepted for feed in self.feeds())

    @property
    def peak_cache_bytes(self) -> int:
        """Of the target model's cache."""
        return max((step.cache_bytes for step in self.of("target")), default=0)

    def of(self, model: str) -> list[Pass]:
        return [step for step in self if step.model == model]

    def feeds(self) -> list[Feed]:
        return [feed for step in self.of("target") for feed in step.feeds]

    def __repr__(self) -> str:
        return f"Trace(passes={len(self)}, tokens_computed={self.tokens_computed}, pad_tokens={self.pad_tokens})"
