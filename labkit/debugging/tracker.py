"""Turn each call into a pass of records, each of which knows its whole text."""

from array import array
from collections import defaultdict
from typing import Any

import numpy as np
import torch

from labkit.debugging import rules
from labkit.debugging.calls import GONE, LAST_COLUMNS, TOP, ForwardCall, ModelFacts
from labkit.debugging.key_index import HIDDEN, UNSEEN, KeyIndex
from labkit.debugging.records import Origin, Predictions, Record, RecordedInputs, SeenPass, Suspicion
from labkit.debugging.segments import Segment, cut, key_columns
from labkit.debugging.vectors import UNKNOWN

LATEST_ROWS = 64  # among which a text is looked for when its keys cannot be seen


class Tracker:
    def __init__(self, facts: ModelFacts) -> None:
        self.facts, self.key_index = facts, KeyIndex(facts)
        self.passes: list[SeenPass] = []
        self.latest: list[Record] = []  # by row
        self.doubts: dict[str, set[int]] = defaultdict(set)  # what was not checked -> in which passes
        self.edition = 0  # of the model when the block ended

    @property
    def records(self) -> list[Record]:
        return [record for pass_ in self.passes for record in pass_.records]

    @property
    def compared(self) -> bool:
        """Whether any logits were compared with those of a row alone."""
        return any(record.drift is not None for record in self.records)

    def forget_keys(self) -> None:
        self.key_index = KeyIndex(self.facts)

    def skip(self, reason: str) -> None:
        self.doubts[reason].add(len(self.passes))
        self.passes.append(SeenPass([], "padded"))

    def follow(self, call: ForwardCall) -> SeenPass:
        prints, number = key_columns(call), len(self.passes)
        segments = cut(self.facts, call, prints)
        for segment in segments:
            segment.origin = self._origin(call, segment)
        if segments:
            self._examine(segments)
        else:
            self.doubts["the mask hides every token"].add(number)
        begins = any(segment.origin.before is None or len(segment.tokens) > 1 for segment in segments)
        edition = self.facts.edition() if begins else None
        records = [make_record(segment, number, edition) for segment in segments]
        self._number_the_rows(records)
        pass_ = SeenPass(
            feeds=list(records),
            records=records,
            layout="packed" if len(call.ids) == 1 and any(record.cut_out for record in records) else "padded",
            pad_id=min(self.facts.pad_ids, default=0),
            columns=prints.shape[1],
            window=self.facts.window,
            shape=(call.ids.shape[0], call.ids.shape[1]),
            mask_width=call.mask_width,
            cache_id=call.cache_id,
            static_slots=call.static_slots,
            rounding=call.rounding,
            headless=call.headless,
            by_generate=call.by_generate,
            takes_positions=all(segment.positions is not None for segment in segments),
        )
        for segment, record in zip(segments, records, strict=True):
            pass_.scale = max(pass_.scale, keep_predictions(segment, record))
            if segment.adopted:
                self.key_index.adopt(segment, record)
            self.key_index.remember(segment, record)
        self.passes.append(pass_)
        return pass_

    def _examine(self, segments: list[Segment]) -> None:
        if self.passes:
            rules.dropped_cache(segments, self.passes[-1])
        if segments[0].has("cache_dropped"):
            return
        rules.fed_as_before(segments, self._previous)
        if doubt := rules.unmasked_pads(segments):
            self.doubts[doubt].add(len(self.passes))
        rules.hidden_tokens(segments)
        for segment in segments:
            if segment.foreign and not segment.past:  # its text is not what its mask said
                segment.origin = self._fed_again(segment)
            if segment.tokens and not rules.check_cache(segment):
                rules.check_mask(segment)
                before = segment.origin.before
                reached = max(self.latest[before.row].end, before.end) if before else 0
                rules.check_positions(segment, reached)

    def _origin(self, call: ForwardCall, segment: Segment) -> Origin:
        if call.cached_ids is not None:
            ids = np.concatenate([call.cached_ids[segment.row], call.ids[segment.row]])
            return Origin(self.key_index.root.then(ids[segment.columns[segment.cached]].tolist()))
        if call.failed and segment.past and len(self._previous) == len(call.ids):  # it never got as far as its keys
            return Origin(self._previous[segment.row].text, self._previous[segment.row])
        is_blind = call.own_attention and (segment.prints[: segment.past] == GONE).all()
        if is_blind and segment.positions is not None and segment.positions[segment.real][:1].any():
            return self.key_index.by_position(segment, self.latest[-LATEST_ROWS:])
        if call.mask_width is not None and call.mask_width < len(segment.mask):  # what the mask should have been
            segment.mask[: segment.past] = [
                key not in self.key_index.pads for key in segment.prints[: segment.past].tolist()
            ]
        if not len(segment.cached):
            return self._fed_again(segment)
        origin, is_moved = self.key_index.origin(segment, call), _is_moved(call, segment)
        if origin.opaque != UNSEEN and not is_moved:
            return origin
        if is_moved:
            segment.prints = np.full_like(segment.prints, GONE)
        if before := self._in_its_place(call, segment):
            return Origin(before.text, before, before.foreign, changed=True)
        return Origin(self.key_index.root.then([UNKNOWN] * len(segment.cached)), opaque=UNSEEN)

    def _in_its_place(self, call: ForwardCall, segment: Segment) -> Record | None:
        """Its keys are strange. But if the cache has the size that the last pass left, this is the same row."""
        if segment.cut_out or len(self._previous) != len(call.ids) or self.passes[-1].columns != segment.past:
            return None
        record = self._previous[segment.row]
        is_the_same = self.passes[-1].cache_id == call.cache_id or segment.ids[0] in record.top(record.end)
        return record if is_the_same and call.prompts is None else None

    @property
    def _previous(self) -> list[Record]:
        return self.passes[-1].records if self.passes else []

    def _fed_again(self, segment: Segment) -> Origin:
        """A loop without a cache feeds a text again, with one more token."""
        text = self.key_index.root.lookup(segment.ids[segment.real][:-1].tolist())
        records = [record for record in self._previous if record.text is text and record.count]
        in_its_place = [record for record in records if record.place == segment.place]
        return Origin(self.key_index.root, next(iter(in_its_place or records), None))

    def _number_the_rows(self, records: list[Record]) -> None:
        """A row keeps its number from pass to pass. A copy of it gets a new one, or that of a beam which has ended."""
        heirs: dict[int, Record] = {}
        for record in records:
            if record.before and (record.steps or self.latest[record.before.row] is record.before):
                heirs.setdefault(record.before.row, record)
                record.batch = record.before.batch
        rows = {id(record): row for row, record in heirs.items()}
        ended = [record for record in self._previous if record.row not in heirs]
        for record in records:
            beam = next((other for other in ended if other.batch == record.batch), None) if record.steps > 1 else None
            if id(record) not in rows and beam is not None:
                ended.remove(beam)
                rows[id(record)] = beam.row
            record.row = rows.get(id(record), len(self.latest))
            self.latest[record.row : record.row + 1] = [record]


def _is_moved(call: ForwardCall, segment: Segment) -> bool:
    """Whether the fed keys came back in other columns than the last ones, as from a ring, or came back changed."""
    if call.written is None or segment.cut_out or segment.full_mask is not None:
        return False
    return bool((segment.prints[segment.past :] != call.written[segment.row])[segment.real].any())


FAILED = "the model raised an error"


def make_record(segment: Segment, number: int, edition: int | None) -> Record:
    origin, call, tokens = segment.origin, segment.call, segment.tokens
    before = None if segment.has("cache_reused", "mutated_prefix") else origin.before
    known, text = 0, origin.text
    while known < len(tokens) and (longer := text.find(tokens[known])) is not None:
        known, text = known + 1, longer
    history: Any = text.then(tokens[known:])  # a feed takes it for a list
    record = Record(
        0, history, history.length, origin.text.length, len(tokens), prompt_length=history.length, text=history
    )
    record.number, record.place, record.before, record.batch = number, segment.place, before, number
    record.opaque = (
        FAILED if call.failed else call.opaque or origin.opaque or (before.opaque if before and record.start else "")
    )
    record.source = origin.before
    record.repeated = 0 if record.opaque else known
    record.edition = before.edition if edition is None and before else edition or 0
    if before is not None:
        _continue(record, before, segment)
    if not record.wasted and record.opaque != HIDDEN:
        record.suspicions = tuple(segment.suspicions)
        if call.training and not record.suspicions:
            record.suspicions = (Suspicion("training_mode", {}, certain=False),)
    segment.foreign = (origin.foreign or {}) | segment.foreign if segment.foreign else origin.foreign or {}
    record.foreign, record.cut_out = segment.foreign or None, segment.cut_out
    _keep_inputs(record, segment)
    return record


def _continue(record: Record, before: Record, segment: Segment) -> None:
    """Is this more of a prompt, or a token that the loop chose?"""
    length = record.continued
    new = record.text[length:]
    top = before.top(length) if new else []
    record.rank = (top.index(new[0]) if new[0] in top else TOP) if top else None
    rolled_back = before.start < length < before.end and bool(record.rank == 0 or before.steps)
    before.drafted |= rolled_back and before.logits > 1
    goes_on = before.steps > 0 and length >= before.prompt_length
    if not (goes_on or rolled_back or (len(new) == 1 and (top or before.at_the_pad))):
        return
    record.steps, record.batch = before.steps + bool(new), before.batch
    record.prompt_length, record.finished = min(before.prompt_length, length), before.finished and not new
    before.gained = 1
    if len(new) == 1:
        facts = segment.facts
        is_filler = new[0] in facts.pad_ids and (record.rank != 0 or before.finished)
        before.wasted &= is_filler or not before.is_filler  # or else it had only sampled the pad's id
        # generate() never feeds a finished row a real token. A loop of one's own may.
        runs_on = not segment.call.by_generate and before.finished and not before.is_filler
        record.finished = new[0] in facts.eos_ids or is_filler or runs_on
        record.is_filler = is_filler and new[0] not in facts.eos_ids and not runs_on
        record.wasted = record.finished and len(segment.call.ids) > 1


def _keep_inputs(record: Record, segment: Segment) -> None:
    call = segment.call
    positions = segment.positions
    if positions is None:
        positions = np.maximum(record.start + segment.real.cumsum() - 1, 0)
    own, right = positions[segment.real].tolist(), range(record.start, record.end)
    record.positions = right if own == list(right) else own
    mask = segment.mask
    if call.mask is not None and call.mask_width is not None and not segment.cut_out:
        given = call.mask[segment.row % len(call.mask), : len(mask)] != 0
        mask = np.pad(given, (0, len(mask) - len(given)))
    full_mask = np.empty(0) if segment.full_mask is None else np.packbits(segment.full_mask)
    others = np.where(segment.real, 0, segment.ids)
    record.inputs = RecordedInputs(mask, segment.mask, segment.real, others, positions, full_mask).packed()


def keep_predictions(segment: Segment, record: Record) -> float:
    """Returns the size of the largest logit."""
    call = segment.call
    own = enumerate(segment.cells[segment.real].tolist(), record.start + 1)
    places = {length: call.cells[cell] for length, cell in own if cell in call.cells}
    lengths = tuple(places)[-LAST_COLUMNS:]
    wanted = [places[length] for length in lengths]
    if ends_on_a_pad := record.count and not segment.real[-1] and segment.cells[-1] in call.cells:
        wanted.append(call.cells[segment.cells[-1]])
    if call.logits is None or not wanted:
        return 0.0
    logits = call.logits[segment.row, wanted]
    logits = (segment.facts.model.hf.get_output_embeddings()(logits) if call.headless else logits).float()
    top = logits.topk(min(TOP, logits.shape[-1]))
    logprobs = (top.values - logits.logsumexp(-1, keepdim=True)).cpu().numpy().copy()
    tokens = top.indices.to("cpu", torch.int32).numpy().copy()
    record.logits = len(lengths)
    if not call.headless:  # or else this would take the head's product for every column
        best = call.logits[segment.row].argmax(-1).tolist()
        record.favourites = array("i", [best[call.cells[c]] if c in call.cells else UNKNOWN for c in segment.cells])
    if lengths:
        record.predictions = Predictions(lengths, tokens, logprobs)
    if ends_on_a_pad:
        record.at_the_pad = Predictions((record.end,), tokens[-1:], logprobs[-1:])
    return float(top.values[:, 0].nan_to_num(0, 0, 0).abs().max())
