"""Whose text do a strand's cached keys hold? Every key that a pass wrote is remembered by its print."""

from collections import OrderedDict
from typing import NamedTuple

import numpy as np
import xxhash

from labkit.debugging.call import UNKNOWN, Call
from labkit.debugging.keys import EMPTY, GONE
from labkit.debugging.record import Line, Text
from labkit.debugging.strands import Strand
from labkit.debugging.subject import Subject

RECENT = 2048  # rows whose whole cache is recognised at a glance
UNSEEN = "the cache holds keys that were made or changed out of sight (put the whole loop inside the block)"
HIDDEN = "the attention finds its keys in a way that no input shows"

Strays = dict[int, tuple[int, str]]


class Origin(NamedTuple):
    text: Text  # what the fed tokens should continue
    before: Line | None = None
    strays: Strays | None = None
    missing: int = 0  # tokens of the text that it should see and does not
    opaque: str = ""
    changed: bool = False  # some of its keys are not as they were written


class Lineage:
    def __init__(self, subject: Subject) -> None:
        self.subject, self.root = subject, Text()
        self.keys: dict[int, tuple[Text, Line]] = {}
        self.pads: set[int] = {EMPTY}
        self.recent: OrderedDict[int, list[Line]] = OrderedDict()
        self.uncached: dict[int, list[int]] = {}  # by row: the prints of its last pass that fed it whole

    def remember(self, strand: Strand, line: Line) -> None:
        fed = strand.prints[strand.past :]
        if (fed == GONE).all():
            return
        own = fed[strand.real].tolist()
        if not line.start and line.steps:  # a loop that feeds everything each time makes new prints each time
            for stale in self.uncached.pop(line.row, ()):
                self.keys.pop(stale, None)
                self.pads.discard(stale)
            self.uncached[line.row] = [each for each in fed.tolist() if each not in self.keys and each not in self.pads]
        self.keys.update((each, (text, line)) for each, text in zip(own, line.text.since(line.start), strict=True))
        self.keys.pop(GONE, None)
        self.pads.update(fed[~strand.mask[strand.past :]].tolist())
        self.pads.update(
            int(strand.prints[c]) for c, (_, role) in strand.strays.items() if role == "pad" and c >= strand.past
        )
        digest = self._digest(strand.prints, strand.mask)
        same_pass = [other for other in self.recent.pop(digest, []) if other.number == line.number]
        self.recent[digest] = [*same_pass, line]
        if len(self.recent) > RECENT:
            self.recent.popitem(last=False)

    def adopt(self, strand: Strand, line: Line) -> None:
        """The caller has said what a cache of unknown keys holds."""
        pairs = zip(
            strand.prints[strand.cached][::-1].tolist(), line.text.first(line.start).since(0)[::-1], strict=False
        )
        self.keys.update((each, (text, line)) for each, text in pairs if each != GONE)

    def _digest(self, prints: np.ndarray, mask: np.ndarray) -> int:
        shown = slice(1 - self.subject.layer_window, None) if self.subject.layer_window else slice(None)
        return xxhash.xxh3_64_intdigest(np.append((prints * mask)[shown], len(mask)).tobytes())

    def origin(self, strand: Strand, call: Call) -> Origin:
        cached, past = strand.cached, strand.past
        if cached[-1] < past and (lines := self.recent.get(self._digest(strand.prints[:past], strand.mask[:past]))):
            line = next((line for line in lines if line.place == strand.place), lines[0])
            return Origin(line.text, line, line.strays)
        shown = cached[strand.prints[cached] != GONE]
        prints = dict(zip(shown.tolist(), strand.prints[shown].tolist(), strict=True))
        strange = {column: each for column, each in prints.items() if each not in self.keys}
        overwritten: Strays = {}
        if strange and call.written is not None:  # by a token of this very pass?
            fresh = dict(zip(call.written.ravel().tolist(), call.ids.ravel().tolist(), strict=False))
            overwritten = {
                c: (fresh[each], "stale") for c, each in strange.items() if each in fresh and each not in self.pads
            }
        newest = self.keys.get(prints[max(prints)]) if prints else None
        if strange and newest and newest[0].length == len(cached):
            return Origin(*newest, strays=overwritten or None, changed=not overwritten)
        if not prints or not self.pads.issuperset(strange.values()):
            return Origin(self.root.then([UNKNOWN] * len(cached)), opaque=UNSEEN if prints else HIDDEN)
        return self._column_by_column(strand, {column: self.keys.get(each) for column, each in prints.items()})

    def _column_by_column(self, strand: Strand, found: dict[int, tuple[Text, Line] | None]) -> Origin:
        """The cache has been cropped, joined or damaged since it was last seen."""
        strays: Strays = {column: (UNKNOWN, "pad") for column, entry in found.items() if entry is None}
        entries = {column: entry for column, entry in found.items() if entry is not None}
        if not entries:
            return Origin(self.root, strays=strays)
        texts = [text for text, _ in entries.values()]
        # Two texts can have a key in common, bit for bit. So their tokens decide, if they make a text that was seen.
        unshown = len(strand.cached) - len(found)
        start = texts[0].parent if unshown or self.subject.layer_window else self.root
        text = start.lookup(each.token for each in texts)
        newest, before = entries[max(entries)]
        if text is None or text.length != newest.length:
            text, before = self._likeliest(strand, list(entries.values()))
            own = set(map(id, text.since(0)))
            for column, (each, _) in entries.items():
                if id(each) not in own:
                    strays[column] = (each.token, "stale")
                own.discard(id(each))  # a second copy is a stray too
        needed = min(text.length, (self.subject.layer_window or 1 << 30) - 1)
        missing = max(needed - (len(found) - len(strays)), 0)
        if missing and not strand.cut_out:
            for column in np.flatnonzero(~strand.mask[: strand.past]).tolist():
                entry = self.keys.get(int(strand.prints[column]))
                if entry and text.first(entry[0].length) is entry[0]:
                    strays[column] = (entry[0].token, "hidden")
        return Origin(text, before, strays or None, missing)

    def _likeliest(self, strand: Strand, entries: list[tuple[Text, Line]]) -> tuple[Text, Line]:
        """Of several texts in one cache: the one that the positions continue, or else the newest."""
        if strand.positions is not None and strand.real.any():
            position = strand.positions[strand.real][0]
            return next((entry for entry in reversed(entries) if entry[0].length == position), entries[-1])
        return entries[-1]

    def by_position(self, strand: Strand, lines: list[Line]) -> Origin:
        """When no keys can be seen: the only recent text of that length, or the only one that predicted this token."""
        assert strand.positions is not None
        position, token = int(strand.positions[strand.real][0]), int(strand.ids[strand.real][0])
        fitting = {id(line.text.first(position)): line for line in lines if line.end >= position > 0}
        candidates = list(fitting.values())
        if len(candidates) > 1 and strand.real.sum() == 1:
            candidates = [line for line in candidates if line.best(position) == token]
        if len(candidates) != 1:
            return Origin(self.root.then([UNKNOWN] * position), opaque=HIDDEN)
        return Origin(candidates[0].text.first(position), candidates[0])
