"""A pass is one call of a model: some rows each feed some tokens, and logits come back.

The `Pass` is written before the model is called, and the model's inputs are read out of it. So a
picture of a pass cannot differ from what ran.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

import torch

from labkit.textbook.caches.store import SHARED_ROW, Pool, Slots, SlotTable, Store
from labkit.textbook.device import Clock
from labkit.textbook.row import Feed, Row

T = TypeVar("T")


def may_see(
    queries: torch.Tensor, keys: torch.Tensor, window: int | None = None, sinks: int = 0
) -> torch.Tensor:
    """The causal mask. Positions of queries [..., Q] and of keys [..., K] -> booleans [..., Q, K].

    A token sees itself and what came before. A window limits that to the last `window` tokens, plus
    the first `sinks`, which stay in view for ever.
    """
    queries, keys = queries[..., :, None], keys[..., None, :]
    visible = keys <= queries
    if window is not None:
        visible = visible & ((keys > queries - window) | (keys < sinks))
    return visible


@dataclass(slots=True, eq=False)
class Pass:
    """The fed tokens form a rectangle, or one line when the layout is packed."""

    feeds: list[Feed]
    layout: str
    model: str = "target"  # or "draft", "encoder", "draft encoder"
    pad_id: int = 0
    columns: int = 0  # key columns of a rectangle: the cached ones, then the fed ones
    window: int | None = None  # of the layers that have one
    sinks: int = 0
    encoded: Sequence[int] = ()  # the rows of an encoder pass, which feeds no decoder tokens
    preempted: Sequence[int] = ()  # the rows that were taken out to make room for this pass
    # Measured as it runs.
    started: float = 0.0  # seconds since the run began
    seconds: float = 0.0
    cache_bytes: int = 0  # the size of the cache's tensors right after the pass
    cache_tokens: int = 0  # slots in use
    cache_free: int = 0  # slots allocated and empty
    memory_map: list[list[list[int]]] = field(default_factory=list)  # who holds each slot
    table_map: list[list[list[int]]] = field(default_factory=list)  # each row's slots, in order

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
        if self.packed:
            return sum(feed.count for feed in self.feeds)
        return len(self.feeds) * self.width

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
        if all(feed.prefills for feed in self.feeds):
            return "prefill"
        return "mixed" if any(feed.prefills for feed in self.feeds) else "decode"

    @property
    def input_ids(self) -> list[list[int]]:
        return self.lay_out([feed.tokens(feed.start) for feed in self.feeds], self.pad_id)

    @property
    def position_ids(self) -> list[list[int]]:
        return self.lay_out([list(feed.positions) for feed in self.feeds], 0)

    @property
    def roles(self) -> list[list[str]]:
        roles = [list(map(feed.role, range(feed.start, feed.end))) for feed in self.feeds]
        return self.lay_out(roles, "pad")

    @property
    def attention_mask(self) -> list[list[int]]:
        """The 2D mask: for each row, 1 in the key columns that it may use."""
        masks = []
        for feed in self.feeds:
            mask = [1] * (feed.end + len(feed.pads))
            mask[feed.hidden.start : feed.hidden.stop] = [0] * len(feed.hidden)
            masks.append(mask)
        return masks

    def full_mask(self, index: int, windowed: bool = True) -> torch.Tensor:
        """Booleans [fed tokens, key columns] for `feeds[index]`, with or without the window."""
        feed = self.feeds[index]
        keys = torch.arange(feed.end + len(feed.pads), device="cpu")
        return self.visible(index, keys[-feed.count :], keys, windowed)

    def visible(
        self, index: int, queries: torch.Tensor, keys: torch.Tensor, windowed: bool = True
    ) -> torch.Tensor:
        """Part of that mask: columns [Q] and [K] -> booleans [Q, K]."""
        feed = self.feeds[index]
        sinks = self.sinks
        if sinks and feed.pads.start == 0:  # the first tokens stand after the pads
            sinks += len(feed.pads)
        # A window counts columns, not tokens. That is why pads in the middle of a row break it.
        visible = may_see(queries, keys, self.window if windowed else None, sinks)
        return visible & ((keys < feed.hidden.start) | (keys >= feed.hidden.stop))

    def lay_out(self, rows: list[list[T]], filler: T) -> list[list[T]]:
        if self.packed:
            return [[value for row in rows for value in row]]
        width = self.width
        return [[filler] * (width - len(row)) + row for row in rows]

    def __repr__(self) -> str:
        counts = f"rows={len(self.rows)}, tokens={self.tokens_computed}, pads={self.pad_tokens}"
        return f"Pass({self.kind}, {counts})"


@dataclass(frozen=True)
class PassInputs:
    """What the model needs for a pass, besides its input_ids and position_ids."""

    new_slots: torch.Tensor  # [fed tokens]: where each layer writes their keys and values
    logit_columns: list[int]  # the vocabulary is large, so only these columns get logits
    # A rectangle uses the model's own attention.
    mask: torch.Tensor | None = None
    key_slots: Slots | None = None  # [rows, key columns]: what each layer reads back
    real: torch.Tensor | None = None  # which fed cells are not pads, if any are
    # A packed line brings its own: (layer, queries, scale, a cap on the scores) -> values.
    attention: Callable[[int, torch.Tensor, float, float | None], torch.Tensor] | None = None


class Layout(ABC):
    """A way to put the feeds of several rows into one tensor."""

    def order(self, widths: dict[Row, int]) -> list[Row]:
        return list(widths)

    @abstractmethod
    def arrange(self, feeds: list[Feed], role: str) -> Pass: ...

    @abstractmethod
    def inputs(self, pass_: Pass, tables: list[SlotTable], pool: Pool) -> PassInputs: ...


@dataclass(eq=False)
class ModelRunner(ABC):
    """Runs the passes of one model, and records them. See foundation/models/runner.py."""

    role: str  # "target" or "draft"
    layout: Layout
    store: Store
    trace: list[Pass]  # the target and the draft write into the same one
    clock: Clock
    map_memory: bool
    fed: list[SlotTable] = field(default_factory=list, init=False)  # the latest pass's tables

    @abstractmethod
    def forward(self, pass_: Pass, tables: list[SlotTable]) -> torch.Tensor:
        """Call the model. In outline:

        inputs = layout.inputs(pass_, tables, pool)
        states = embed(pass_.input_ids)
        for each layer:
            queries, keys, values = project(states, pass_.position_ids)
            pool.write(layer, inputs.new_slots, keys, values)
            states = feed_forward(states + inputs.attention(layer, queries, ...))
        return predict(states[inputs.logit_columns])
        """

    @abstractmethod
    def cache_bytes(self) -> int: ...

    def pass_key(self, row: Row, count: int) -> Hashable:
        """Only feeds with the same key can share a pass. For most models, all can."""
        return None

    def one_pass_of(self, counts: dict[Row, int]) -> dict[Row, int]:
        """The first row, and those that can share its pass. The others wait for the next pass."""
        keys = {row: self.pass_key(row, count) for row, count in counts.items()}
        first = next(iter(keys.values()), None)
        return {row: count for row, count in counts.items() if keys[row] == first}

    def run(self, feeds: list[Feed], tables: list[SlotTable]) -> torch.Tensor:
        """Feed the tokens. Returns logits [points, vocabulary], feed by feed."""
        pass_ = self.layout.arrange(feeds, self.role)
        pass_.started = self.clock.now()
        for feed, table in zip(feeds, tables, strict=True):
            if (missing := feed.end - len(table)) > 0:
                self.store.extend(table, missing)
        logits = self.forward(pass_, tables)
        self.trace.append(pass_)
        self.fed = tables
        return logits

    def stop_the_clock(self) -> None:
        """Call this once the tokens have been read. Until then, a GPU may still be at work."""
        pass_ = self.trace[-1]
        pass_.seconds = self.clock.now() - pass_.started
        pass_.cache_bytes = self.cache_bytes()
        pass_.cache_tokens = self.store.used
        pass_.cache_free = self.store.capacity - pass_.cache_tokens
        if self.map_memory:
            pass_.memory_map = self.store.memory_map()
            pass_.table_map = self.store.table_map(self.fed)
