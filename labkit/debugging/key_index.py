"""Whose text do a segment's cached keys hold? Every key that a pass wrote is remembered by its fingerprint."""

from collections import OrderedDict

import numpy as np
import xxhash

from labkit.debugging.calls import EMPTY, GONE, ForwardCall, ModelFacts
from labkit.debugging.records import Foreign, Origin, Record, TextNode
from labkit.debugging.segments import Segment
from labkit.debugging.vectors import UNKNOWN

RECENT = 2048  # rows whose whole cache is recognised at a glance
UNSEEN = "the cache holds keys that were made or changed out of sight (put the whole loop inside the block)"
HIDDEN = "the attention finds its keys in a way that no input shows"


class KeyIndex:
    def __init__(self, facts: ModelFacts) -> None:
        self.facts, self.root = facts, TextNode()
        self.keys: dict[int, tuple[TextNode, Record]] = {}
        self.pads: set[int] = {EMPTY}
        self.recent: OrderedDict[int, list[Record]] = OrderedDict()
        self.uncached: dict[int, list[int]] = {}  # by row: the fingerprints of its last pass that fed it whole

    def remember(self, segment: Segment, record: Record) -> None:
        fed = segment.prints[segment.past :]
        if (fed == GONE).all():
            return
        own = fed[segment.real].tolist()
        if not record.start and record.steps:  # a loop that feeds everything each time makes new fingerprints each time
            for stale in self.uncached.pop(record.row, ()):
                self.keys.pop(stale, None)
                self.pads.discard(stale)
            self.uncached[record.row] = [
                each for each in fed.tolist() if each not in self.keys and each not in self.pads
            ]
        self.keys.update(
            (each, (text, record)) for each, text in zip(own, record.text.since(record.start), strict=True)
        )
        self.keys.pop(GONE, None)
        self.pads.update(fed[~segment.mask[segment.past :]].tolist())
        self.pads.update(
            int(segment.prints[c]) for c, (_, role) in segment.foreign.items() if role == "pad" and c >= segment.past
        )
        digest = self._digest(segment.prints, segment.mask)
        same_pass = [other for other in self.recent.pop(digest, []) if other.number == record.number]
        self.recent[digest] = [*same_pass, record]
        if len(self.recent) > RECENT:
            self.recent.popitem(last=False)

    def adopt(self, segment: Segment, record: Record) -> None:
        """The caller has said what a cache of unknown keys holds."""
        pairs = zip(
            segment.prints[segment.cached][::-1].tolist(), record.text.first(record.start).since(0)[::-1], strict=False
        )
        self.keys.update((each, (text, record)) for each, text in pairs if each != GONE)

    def _digest(self, prints: np.ndarray, mask: np.ndarray) -> int:
        shown = slice(1 - self.facts.layer_window, None) if self.facts.layer_window else slice(None)
        return xxhash.xxh3_64_intdigest(np.append(np.where(mask, prints, GONE)[shown], len(mask)).tobytes())

    def origin(self, segment: Segment, call: ForwardCall) -> Origin:
        cached, past = segment.cached, segment.past
        if cached[-1] < past and (records := self.recent.get(self._digest(segment.prints[:past], segment.mask[:past]))):
            record = next((record for record in records if record.place == segment.place), records[0])
            return Origin(record.text, record, record.foreign)
        shown = cached[segment.prints[cached] != GONE]
        prints = dict(zip(shown.tolist(), segment.prints[shown].tolist(), strict=True))
        strange = {column: each for column, each in prints.items() if each not in self.keys}
        overwritten: Foreign = {}
        if strange and call.written is not None:  # by a token of this very pass?
            fresh = dict(zip(call.written.ravel().tolist(), call.ids.ravel().tolist(), strict=False))
            overwritten = {
                c: (fresh[each], "stale") for c, each in strange.items() if each in fresh and each not in self.pads
            }
        newest = self.keys.get(prints[max(prints)]) if prints else None
        if strange and newest and newest[0].length == len(cached):
            return Origin(*newest, foreign=overwritten or None, changed=not overwritten)
        if not prints or not self.pads.issuperset(strange.values()):
            return Origin(self.root.then([UNKNOWN] * len(cached)), opaque=UNSEEN if prints else HIDDEN)
        return self._column_by_column(segment, {column: self.keys.get(each) for column, each in prints.items()})

    def _column_by_column(self, segment: Segment, found: dict[int, tuple[TextNode, Record] | None]) -> Origin:
        """The cache has been cropped, joined or damaged since it was last seen."""
        foreign: Foreign = {column: (UNKNOWN, "pad") for column, entry in found.items() if entry is None}
        entries = {column: entry for column, entry in found.items() if entry is not None}
        if not entries:
            return Origin(self.root, foreign=foreign)
        texts = [text for text, _ in entries.values()]
        # Two texts can have a key in common, bit for bit. So their tokens decide, if they make a text that was seen.
        unshown = len(segment.cached) - len(found)
        start = texts[0].parent if unshown or self.facts.layer_window else self.root
        text = start.lookup(each.token for each in texts)
        newest, before = entries[max(entries)]
        if text is None or text.length != newest.length:
            text, before = self._likeliest(segment, list(entries.values()))
            own = set(map(id, text.since(0)))
            for column, (each, _) in entries.items():
                if id(each) not in own:
                    foreign[column] = (each.token, "stale")
                own.discard(id(each))  # a second copy is foreign too
        needed = min(text.length, (self.facts.layer_window or 1 << 30) - 1)
        missing = max(needed - (len(found) - len(foreign)), 0)
        if missing and not segment.cut_out:
            for column in np.flatnonzero(~segment.mask[: segment.past]).tolist():
                entry = self.keys.get(int(segment.prints[column]))
                if entry and text.first(entry[0].length) is entry[0]:
                    foreign[column] = (entry[0].token, "hidden")
        return Origin(text, before, foreign or None, missing)

    def _likeliest(self, segment: Segment, entries: list[tuple[TextNode, Record]]) -> tuple[TextNode, Record]:
        """Of several texts in one cache: the one that the positions continue, or else the newest."""
        if segment.positions is not None and segment.real.any():
            position = segment.positions[segment.real][0]
            return next((entry for entry in reversed(entries) if entry[0].length == position), entries[-1])
        return entries[-1]

    def by_position(self, segment: Segment, records: list[Record]) -> Origin:
        """When no keys can be seen: the only recent text of that length, or the only one that predicted this token."""
        assert segment.positions is not None
        position, token = int(segment.positions[segment.real][0]), int(segment.ids[segment.real][0])
        fitting = {id(record.text.first(position)): record for record in records if record.end >= position > 0}
        candidates = list(fitting.values())
        if len(candidates) > 1 and segment.real.sum() == 1:
            candidates = [record for record in candidates if record.best(position) == token]
        if len(candidates) != 1:
            return Origin(self.root.then([UNKNOWN] * position), opaque=HIDDEN)
        return Origin(candidates[0].text.first(position), candidates[0])
