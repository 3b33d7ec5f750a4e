"""Cut a call into strands: the columns that belong to one text. A row is one strand, unless it is packed."""

from dataclasses import dataclass, field

import numpy as np

from labkit.debugging.call import Call
from labkit.debugging.keys import GONE
from labkit.debugging.subject import Subject


@dataclass(slots=True)
class Strand:
    """Its columns are the cached ones, then one for each of `cells`."""

    place: int  # its row in the batch; in a packed pass, its number there
    row: int
    cells: np.ndarray  # which columns of input_ids
    ids: np.ndarray  # [cells]
    positions: np.ndarray | None  # [cells]; None if the model needs none
    mask: np.ndarray  # [columns]: what it may use
    prints: np.ndarray  # [columns]
    real: np.ndarray  # [cells]: the fed tokens that are its own
    sight: np.ndarray | None = None  # [cells, columns], if the mask was given in full
    cut_out: bool = False  # its columns are not those of the batch
    text: list[int] | None = None  # the tokens before the fed ones, if the caller has said
    strays: dict[int, tuple[int, str]] = field(default_factory=dict)  # column -> the token, and what is wrong with it

    @property
    def past(self) -> int:
        return len(self.mask) - len(self.cells)

    @property
    def cached(self) -> np.ndarray:
        """The columns that it may use, and does not feed."""
        visible = self.mask.copy()
        visible[self.past :] &= ~self.real
        return np.flatnonzero(visible)


def key_columns(call: Call) -> np.ndarray:
    """The prints [rows, cached + fed columns]. A static cache shows more columns than that, a sliding one fewer."""
    (rows, fed), read, written = call.ids.shape, call.read, call.written
    width = call.past + fed
    if read is None or written is None or len(read) != rows:
        return np.full((rows, width), GONE)
    if read.shape[1] > width and (read[:, width - 1] == written[:, -1]).all():
        return read[:, :width]
    return np.pad(read, ((0, 0), (max(width - read.shape[1], 0), 0)), constant_values=GONE)


def cut(subject: Subject, call: Call, prints: np.ndarray) -> list[Strand]:
    (rows, fed), width = call.ids.shape, prints.shape[1]
    if call.plan is not None:
        return _planned(call)
    strands: list[Strand] = []
    cells, positions = np.arange(fed), _positions(subject, call)
    for row in range(rows):
        own_positions = None if positions is None else positions[row]
        mask = np.ones(width, dtype=bool)
        if call.mask is not None and (call.mask_width or 0) >= width:
            mask = call.mask[row % len(call.mask), :width] != 0
        elif call.mask is not None and 1 < fed <= (call.mask_width or 0):  # too short: it leaves the cache out
            mask[-fed:] = call.mask[row % len(call.mask), -fed:] != 0
        strand = Strand(row, row, cells, call.ids[row], own_positions, mask, prints[row], mask[-fed:].copy())
        if call.mask is not None and call.mask.ndim == 3:
            strands += _by_full_mask(call, strand)
        elif _is_packed(subject, call) and own_positions is not None:
            strands += _by_positions(subject, strand)
        else:
            if call.written is not None and call.caller.is_engine and not call.opaque:
                strand.real &= prints[row, -fed:] == call.written[row]  # it feeds pads over the keys of a short row
            strands.append(strand)
    for place, strand in enumerate(strands if rows == 1 else ()):
        strand.place = place
    return strands


def _positions(subject: Subject, call: Call) -> np.ndarray | None:
    (rows, fed), given = call.ids.shape, call.positions
    if not subject.takes_positions:
        return None
    if given is None:
        return None if subject.counts_by_mask else np.broadcast_to(np.arange(fed) + call.past, (rows, fed))
    fits = given.ndim == 2 and len(given) in (1, rows) and given.shape[1] in (1, fed)
    return np.broadcast_to(given, (rows, fed)).astype(np.int64) if fits else None


def _is_packed(subject: Subject, call: Call) -> bool:
    """Without a mask and a cache, transformers takes a break in the positions for the start of another text."""
    if call.mask is not None or call.positions is None:
        return False
    if call.own_attention:
        return len(call.ids) == 1 and (call.read is None or call.read.shape[1] == call.ids.shape[1])
    return not call.past and (call.written is None or "flash" in subject.model.attention)


def _by_positions(subject: Subject, strand: Strand) -> list[Strand]:
    assert strand.positions is not None
    pieces = np.split(strand.cells, np.flatnonzero(np.diff(strand.positions) != 1) + 1)
    if len(pieces) == 1:
        return [strand]
    texts = [
        cells
        for cells in pieces
        if len(cells) > 1 or strand.ids[cells[0]] not in subject.pad_ids or strand.positions[cells[0]] > 1
    ]
    return [_cut_out(strand, cells, strand.prints[strand.past + cells]) for cells in texts]


def _by_full_mask(call: Call, strand: Strand) -> list[Strand]:
    """A token continues the last fed token that it sees. So packed texts and trees of drafts come apart."""
    assert call.mask is not None
    fed, width = len(strand.cells), len(strand.mask)
    given = np.broadcast_to(call.mask[strand.row % len(call.mask)], (fed, call.mask.shape[2]))
    sight = np.pad(given[:, :width], ((0, 0), (max(width - given.shape[1], 0), 0)))
    columns = strand.past + strand.cells
    live = sight[strand.cells, columns]
    if call.written is not None and (strand.prints != GONE).any() and not call.opaque:
        for cell in np.flatnonzero(strand.prints[columns] != call.written[strand.row]):  # it was put somewhere else
            found = np.flatnonzero((strand.prints == call.written[strand.row, cell]) & sight[cell])
            columns[cell], live[cell] = (found[-1], True) if len(found) else (columns[cell], False)
    among = sight[:, columns]
    if fed > 1:  # a pad is shown everything, or only itself, lest its softmax be NaN
        live &= ~(given.all(1) & ~among[-1]) & ((sight.sum(1) > 1) | (among.sum(0) > 1))
        live &= (sight.sum(1) > 1) | (among[live].sum(0) > 1)
    earlier = np.tril(among & live, -1)
    parents = np.where(earlier.any(1), fed - 1 - earlier[:, ::-1].argmax(1), -1)
    ends = sorted(set(np.flatnonzero(live)) - set(parents[live]))
    if len(ends) <= 1 and (columns == strand.past + strand.cells).all():
        strand.mask, strand.real, strand.sight = sight[live].any(0), live, sight
        return [strand]
    strands = []
    for end in ends:
        path = [end]
        while parents[path[-1]] >= 0:
            path.append(parents[path[-1]])
        cells = np.array(path[::-1])
        own = np.concatenate([np.setdiff1d(np.flatnonzero(sight[cells[0]]), columns[live]), columns[cells]])
        strands.append(_cut_out(strand, cells, strand.prints[own], sight[cells][:, own]))
    return strands


def _cut_out(whole: Strand, cells: np.ndarray, prints: np.ndarray, sight: np.ndarray | None = None) -> Strand:
    positions = None if whole.positions is None else whole.positions[cells]
    mask, real = np.ones(len(prints), dtype=bool), np.ones(len(cells), dtype=bool)
    return Strand(whole.place, whole.row, cells, whole.ids[cells], positions, mask, prints, real, sight, cut_out=True)


def _planned(call: Call) -> list[Strand]:
    """labkit's packed attention reads its pool for itself. Its plan says whose text each token should continue."""
    assert call.positions is not None
    strands, first = [], 0
    for place, feed in enumerate(call.plan.feeds):
        cells, first = np.arange(first, first + feed.count), first + feed.count
        mask, real = np.ones(feed.end, dtype=bool), np.ones(feed.count, dtype=bool)
        strand = Strand(
            place, 0, cells, call.ids[0, cells], call.positions[0, cells], mask, np.full(feed.end, GONE), real
        )
        strand.cut_out, strand.text = True, feed.tokens()[: feed.start]
        strands.append(strand)
    return strands
