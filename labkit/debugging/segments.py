"""Cut a call into segments: the columns that belong to one text. A row is one segment, unless it is packed."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from labkit.debugging.calls import GONE, ForwardCall, ModelFacts
from labkit.debugging.records import Foreign, Origin, Suspicion


@dataclass(slots=True)
class Segment:
    """Its columns are the cached ones, then one for each of `cells`."""

    facts: ModelFacts
    call: ForwardCall
    place: int  # its row in the batch; in a packed pass, its number there
    row: int
    cells: np.ndarray  # which columns of input_ids
    ids: np.ndarray  # [cells]
    positions: np.ndarray | None  # [cells]; None if the model needs none
    columns: np.ndarray  # which key columns of the batch
    mask: np.ndarray  # [columns]: what it may use
    prints: np.ndarray  # [columns]
    real: np.ndarray  # [cells]: the fed tokens that are its own
    full_mask: np.ndarray | None = None  # [cells, columns], if the mask was given in full
    cut_out: bool = False  # its columns are not those of the batch
    foreign: Foreign = field(default_factory=dict)
    origin: Origin = field(init=False)
    suspicions: list[Suspicion] = field(default_factory=list)
    adopted: bool = False  # its cache was filled out of sight, and the caller has said with what

    @property
    def past(self) -> int:
        return len(self.mask) - len(self.cells)

    @property
    def cached(self) -> np.ndarray:
        """The columns that it may use, and does not feed."""
        visible = self.mask.copy()
        visible[self.past :] &= ~self.real
        return np.flatnonzero(visible)

    def find(self, name: str, certain: bool = True, in_logits: bool = True, **details: Any) -> None:
        may_be_made_up_for = self.call.own_attention and in_logits
        self.suspicions.append(Suspicion(name, details, certain and not may_be_made_up_for, in_logits))

    def has(self, *names: str) -> bool:
        return any(suspicion.name in names for suspicion in self.suspicions)

    @property
    def tokens(self) -> list[int]:
        return self.ids[self.real].tolist()

    @property
    def real_positions(self) -> np.ndarray | None:
        return None if self.positions is None else self.positions[self.real]

    @property
    def position(self) -> int | None:
        """Of its first fed token."""
        return None if (positions := self.real_positions) is None else int(positions[0])

    @property
    def mask_lacks(self) -> int:
        """How many columns a 2D mask is short of."""
        return 0 if self.call.mask_width is None else max(len(self.mask) - self.call.mask_width, 0)

    def mark(self, cells: np.ndarray, role: str) -> None:
        self.foreign |= {self.past + cell: (int(self.ids[cell]), role) for cell in cells.tolist()}

    def go_back_to(self, length: int) -> None:
        """What follows the first `length` tokens in the cache should not be there."""
        text = self.origin.text
        stale = zip(self.cached[::-1].tolist(), text[length:][::-1], strict=False)
        foreign = (self.origin.foreign or {}) | {column: (token, "stale") for column, token in stale}
        self.origin = self.origin._replace(text=text.first(length), foreign=foreign)


def key_columns(call: ForwardCall) -> np.ndarray:
    """The fingerprints [rows, cached + fed columns]. A static cache shows more columns, and a sliding one fewer."""
    (rows, fed), read, written = call.ids.shape, call.read, call.written
    width = call.past + fed
    if read is None or written is None or len(read) != rows:
        return np.full((rows, width), GONE)
    if read.shape[1] > width and (read[:, width - 1] == written[:, -1]).all():
        return read[:, :width]
    return np.pad(read, ((0, 0), (max(width - read.shape[1], 0), 0)), constant_values=GONE)


def cut(facts: ModelFacts, call: ForwardCall, prints: np.ndarray) -> list[Segment]:
    (rows, fed), width = call.ids.shape, prints.shape[1]
    segments: list[Segment] = []
    cells, positions = np.arange(fed), _positions(facts, call)
    for row in range(rows):
        own_positions = None if positions is None else positions[row]
        mask = np.ones(width, dtype=bool)
        if call.mask is not None and (call.mask_width or 0) >= width:
            mask = call.mask[row % len(call.mask), :width] != 0
        elif call.mask is not None and 1 < fed <= (call.mask_width or 0):  # too short: it leaves the cache out
            mask[-fed:] = call.mask[row % len(call.mask), -fed:] != 0
        segment = Segment(
            facts,
            call,
            row,
            row,
            cells,
            call.ids[row],
            own_positions,
            np.arange(width),
            mask,
            prints[row],
            mask[-fed:].copy(),
        )
        if call.mask is not None and call.mask.ndim == 3:
            segments += _by_full_mask(call, segment)
        elif _is_packed(facts, call) and own_positions is not None:
            segments += _by_positions(facts, segment)
        else:
            segments.append(segment)
    for place, segment in enumerate(segments if rows == 1 else ()):
        segment.place = place
    return segments


def _positions(facts: ModelFacts, call: ForwardCall) -> np.ndarray | None:
    (rows, fed), given = call.ids.shape, call.positions
    if not facts.takes_positions:
        return None
    if given is None:
        return None if facts.counts_by_mask else np.broadcast_to(np.arange(fed) + call.past, (rows, fed))
    fits = given.ndim == 2 and len(given) in (1, rows) and given.shape[1] in (1, fed)
    return np.broadcast_to(given, (rows, fed)).astype(np.int64) if fits else None


def _is_packed(facts: ModelFacts, call: ForwardCall) -> bool:
    """Without a mask and a cache, transformers takes a break in the positions for the start of another text."""
    if call.mask is not None or call.positions is None or call.cached_ids is not None:
        return False
    if call.own_attention:
        return len(call.ids) == 1 and (call.read is None or call.read.shape[1] == call.ids.shape[1])
    return not call.past and (call.written is None or "flash" in facts.model.attention)


def _by_positions(facts: ModelFacts, segment: Segment) -> list[Segment]:
    assert segment.positions is not None
    pieces = np.split(segment.cells, np.flatnonzero(np.diff(segment.positions) != 1) + 1)
    if len(pieces) == 1:
        return [segment]
    texts = [
        cells
        for cells in pieces
        if len(cells) > 1 or segment.ids[cells[0]] not in facts.pad_ids or segment.positions[cells[0]] > 1
    ]
    return [_cut_out(segment, cells, segment.past + cells) for cells in texts]


def _by_full_mask(call: ForwardCall, whole: Segment) -> list[Segment]:
    """A token continues the last fed token that it sees. So packed texts and trees of drafts come apart."""
    assert call.mask is not None
    fed, width = len(whole.cells), len(whole.mask)
    given = np.broadcast_to(call.mask[whole.row % len(call.mask)], (fed, call.mask.shape[2]))
    sees = np.pad(given[:, :width], ((0, 0), (max(width - given.shape[1], 0), 0)))  # [fed, key columns]
    columns, real = _own_keys(call, whole, sees)
    sees_fed = sees[:, columns]  # [fed, fed]

    if fed > 1:  # a pad is shown everything, or only itself, lest its softmax be NaN
        sees_others = sees.sum(1) > 1
        real &= ~given.all(1) | sees_fed[-1]
        real &= sees_others | (sees_fed[real].sum(0) > 1)

    parents: dict[int, list[int]] = {}  # of each fed token: one, or none
    leaves = set(np.flatnonzero(real).tolist())
    for cell in sorted(leaves):
        parents[cell] = np.flatnonzero((sees_fed[cell] & real)[:cell])[-1:].tolist()
        leaves -= {*parents[cell]}
    if len(leaves) <= 1 and (columns == whole.past + whole.cells).all():  # an ordinary row
        whole.mask, whole.real, whole.full_mask = sees[real].any(0), real, sees
        return [whole]

    texts = []
    for leaf in sorted(leaves):
        path = [leaf]
        while parents[path[0]]:
            path = parents[path[0]] + path
        cached = np.setdiff1d(np.flatnonzero(sees[path[0]]), columns[real])
        own = np.concatenate([cached, columns[path]])
        texts.append(_cut_out(whole, np.array(path), own, sees[path][:, own]))
    return texts


def _own_keys(call: ForwardCall, whole: Segment, sees: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The column of each fed token's own key, and whether it sees that key. A cache may have put it anywhere."""
    columns = whole.past + whole.cells
    is_seen = sees[whole.cells, columns]
    if call.written is not None and (whole.prints != GONE).any() and not call.opaque:
        written = call.written[whole.row]
        for cell in np.flatnonzero(whole.prints[columns] != written):
            found = np.flatnonzero((whole.prints == written[cell]) & sees[cell])
            columns[cell], is_seen[cell] = (found[-1], True) if len(found) else (columns[cell], False)
    return columns, is_seen


def _cut_out(whole: Segment, cells: np.ndarray, columns: np.ndarray, full_mask: np.ndarray | None = None) -> Segment:
    positions = None if whole.positions is None else whole.positions[cells]
    mask, real = np.ones(len(columns), dtype=bool), np.ones(len(cells), dtype=bool)
    own = (cells, whole.ids[cells], positions, columns, mask, whole.prints[columns], real, full_mask)
    return Segment(whole.facts, whole.call, whole.place, whole.row, *own, cut_out=True)
