"""Turn each call into a pass of lines, each of which knows its whole text."""

from collections import defaultdict

import numpy as np

from labkit.debugging.call import UNKNOWN, Call
from labkit.debugging.keys import GONE
from labkit.debugging.lineage import UNSEEN, Lineage, Origin
from labkit.debugging.lines import keep_predictions, make_line
from labkit.debugging.record import Line, SeenPass
from labkit.debugging.rules import caches, masks, positions
from labkit.debugging.rules.case import Case
from labkit.debugging.strands import Strand, cut, key_columns
from labkit.debugging.subject import Subject

LATEST_ROWS = 64  # among which a text is looked for when its keys cannot be seen


class Follower:
    def __init__(self, subject: Subject) -> None:
        self.subject, self.lineage = subject, Lineage(subject)
        self.passes: list[SeenPass] = []
        self.latest: list[Line] = []  # by row
        self.doubts: dict[str, set[int]] = defaultdict(set)  # what was not checked -> in which passes
        self.edition = 0  # of the model when the block ended

    def forget_keys(self) -> None:
        self.lineage = Lineage(self.subject)

    def skip(self, reason: str) -> None:
        self.doubts[reason].add(len(self.passes))
        self.passes.append(SeenPass([], "padded"))

    def follow(self, call: Call) -> SeenPass:
        prints, number = key_columns(call), len(self.passes)
        cases = [Case(self.subject, call, s, self._origin(call, s)) for s in cut(self.subject, call, prints)]
        if cases:
            self._examine(cases)
        else:
            self.doubts["the mask hides every token"].add(number)
        begins = any(case.origin.before is None or len(case.tokens) > 1 for case in cases)
        edition = self.subject.edition() if begins else None
        lines = [make_line(case, number, edition) for case in cases]
        self._number_the_rows(lines)
        pass_ = SeenPass(
            feeds=list(lines),
            lines=lines,
            layout="packed" if len(call.ids) == 1 and any(line.cut_out for line in lines) else "padded",
            pad_id=self.subject.pad_id,
            columns=prints.shape[1],
            window=self.subject.window,
            shape=(call.ids.shape[0], call.ids.shape[1]),
            mask_width=call.mask_width,
            cache_id=call.cache_id,
            rounding=call.rounding,
            headless=call.headless,
            by_generate=call.caller.is_generate,
            is_trusted=call.caller.is_generate or call.caller.is_engine,
            takes_positions=all(case.strand.positions is not None for case in cases),
        )
        for case, line in zip(cases, lines, strict=True):
            pass_.scale = max(pass_.scale, keep_predictions(case, line))
            if case.adopted:
                self.lineage.adopt(case.strand, line)
            self.lineage.remember(case.strand, line)
        self.passes.append(pass_)
        return pass_

    def _examine(self, cases: list[Case]) -> None:
        if self.passes:
            caches.dropped_cache(cases, self.passes[-1])
        if cases[0].has("cache_dropped"):
            return
        if doubt := masks.unmasked_pads(cases):
            self.doubts[doubt].add(len(self.passes))
        masks.hidden_tokens(cases)
        for case in cases:
            if case.strand.strays and not case.strand.past:  # its text is not what its mask said
                case.origin = self._fed_again(case.strand)
            if case.tokens and not caches.check_cache(case):
                masks.check_mask(case)
                positions.check_positions(case)

    def _origin(self, call: Call, strand: Strand) -> Origin:
        if strand.text is not None:
            text = self.lineage.root.then(strand.text)
            return Origin(text, next((line for line in self._previous if line.text is text), text.line))
        if call.failed and strand.past and len(self._previous) == len(call.ids):  # it never got as far as its keys
            return Origin(self._previous[strand.row].text, self._previous[strand.row])
        is_blind = call.own_attention and (strand.prints[: strand.past] == GONE).all()
        if is_blind and strand.positions is not None and strand.positions[strand.real][:1].any():
            return self.lineage.by_position(strand, self.latest[-LATEST_ROWS:])
        if call.mask_width is not None and call.mask_width < len(strand.mask):  # what the mask should have been
            strand.mask[: strand.past] = [key not in self.lineage.pads for key in strand.prints[: strand.past].tolist()]
        if not len(strand.cached):
            return self._fed_again(strand)
        origin, is_moved = self.lineage.origin(strand, call), _is_moved(call, strand)
        if origin.opaque != UNSEEN and not is_moved:
            return origin
        if is_moved:
            strand.prints = np.full_like(strand.prints, GONE)
        if before := self._in_its_place(call, strand):
            return Origin(before.text, before, before.strays, changed=True)
        return Origin(self.lineage.root.then([UNKNOWN] * len(strand.cached)), opaque=UNSEEN)

    def _in_its_place(self, call: Call, strand: Strand) -> Line | None:
        """Its keys are strange. But if the cache has the size that the last pass left, this is the same row."""
        if strand.cut_out or len(self._previous) != len(call.ids) or self.passes[-1].columns != strand.past:
            return None
        line = self._previous[strand.row]
        is_the_same = self.passes[-1].cache_id == call.cache_id or strand.ids[0] in line.top(line.end)
        return line if is_the_same and call.prompts is None else None

    @property
    def _previous(self) -> list[Line]:
        return self.passes[-1].lines if self.passes else []

    def _fed_again(self, strand: Strand) -> Origin:
        """A loop without a cache feeds a text again, with one more token."""
        text = self.lineage.root.lookup(strand.ids[strand.real][:-1].tolist())
        lines = [line for line in self._previous if line.text is text and line.count]
        in_its_place = [line for line in lines if line.place == strand.place]
        return Origin(self.lineage.root, next(iter(in_its_place or lines), None))

    def _number_the_rows(self, lines: list[Line]) -> None:
        """A row keeps its number from pass to pass. A copy of it gets a new one, or that of a beam which has ended."""
        heirs: dict[int, Line] = {}
        for line in lines:
            if line.before and (line.steps or self.latest[line.before.row] is line.before):
                heirs.setdefault(line.before.row, line)
                line.batch = line.before.batch
        rows = {id(line): row for row, line in heirs.items()}
        ended = [line for line in self._previous if line.row not in heirs]
        for line in lines:
            beam = next((other for other in ended if other.batch == line.batch), None) if line.steps > 1 else None
            if id(line) not in rows and beam is not None:
                ended.remove(beam)
                rows[id(line)] = beam.row
            line.row = rows.get(id(line), len(self.latest))
            self.latest[line.row : line.row + 1] = [line]


def _is_moved(call: Call, strand: Strand) -> bool:
    """Whether the fed keys came back in other columns than the last ones, as from a ring, or came back changed."""
    if call.written is None or strand.cut_out or strand.sight is not None:
        return False
    return bool((strand.prints[strand.past :] != call.written[strand.row])[strand.real].any())
