"""The last word: does each record predict what its text predicts alone, in the plain model?

A causal model gives the predictions after every token of a text in one pass. So only the longest texts are run.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from statistics import median
from typing import Any

import numpy as np
import torch
from transformers import DynamicCache

from labkit.debugging.calls import STOCK_ATTENTION, ModelFacts
from labkit.debugging.records import Predictions, Record, SeenPass, TextNode
from labkit.debugging.tracker import Tracker
from labkit.errors import describe
from labkit.foundation.inputs.adapter import InputAdapter
from labkit.foundation.models.patch import Patch
from labkit.foundation.results.figures import ROUNDING
from labkit.textbook.device import is_out_of_memory, put
from labkit.textbook.prefix_tree import common_length

CHUNK = 256  # a longer text is fed in pieces, or its logits would take gigabytes
COMPARED = 8  # of a prediction's likeliest tokens
SIXTEEN_BITS = 1e-4  # a type that rounds by more has no more than those
LASTING = 8  # passes over which a difference must last
FAR = 3  # times the tolerance
OUTLIER = "one prediction is far from that of the row alone, and the next are not. Use float32 to see if it is rounding"

Waiting = dict[int, list[tuple[Record, int]]]  # by the id of a text: who predicted after it, and at which of its places


def compare_with_alone(tracker: Tracker) -> None:
    for headless in (False, True):
        records = _comparable(tracker, headless)
        waiting: Waiting = defaultdict(list)
        texts: dict[int, TextNode] = {}
        for record in records:
            assert record.predictions
            for text in record.text.since(record.predictions.lengths[0] - 1):
                if text.length in record.predictions.lengths:
                    texts[id(text)] = text
                    waiting[id(text)].append((record, record.predictions.lengths.index(text.length)))
        alone, reason = Alone(tracker.facts, headless), ""
        leaves = texts.keys() - {id(text.parent) for text in texts.values()}
        # In this order, each text shares most with the one before it.
        for text in sorted((texts[key] for key in leaves), key=lambda text: text[:], reverse=True):
            try:
                _compare(tracker, text, waiting, alone)
            except Exception as error:  # the loop's own work is done, and must not be lost
                cause = "out of memory" if is_out_of_memory(error) else describe(error)
                reason = f"the model could not run a row alone: {cause}"
                break
        for record in records:
            if record.drift is None:
                tracker.doubts[reason].add(record.number)
        _excuse_outliers(tracker, records)


def _comparable(tracker: Tracker, headless: bool) -> list[Record]:
    facts, records = tracker.facts, []
    for pass_ in tracker.passes:
        for record in pass_.records if pass_.headless == headless else ():
            if record.opaque:
                tracker.doubts[record.opaque].add(record.number)
            elif record.edition != tracker.edition:
                tracker.doubts["the model's weights, adapters or hooks changed before the block ended"].add(
                    record.number
                )
            elif max(record.end, pass_.columns * (not pass_.packed)) > facts.limit:
                tracker.doubts[f"a row is longer than the {facts.limit} tokens that the model is exact for"].add(
                    record.number
                )
            elif record.predictions is not None and not record.wasted:
                records.append(record)
    return records


def _compare(tracker: Tracker, text: TextNode, waiting: Waiting, alone: "Alone") -> None:
    texts = text.since(0)
    wanted = [index for index, each in enumerate(texts) if id(each) in waiting]
    for index, logprobs in alone.logprobs(text[:], wanted) if wanted else ():
        for record, place in waiting.pop(id(texts[index])):
            assert record.predictions
            record.drift = max(record.drift or 0.0, drift := drift_of(record.predictions, place, logprobs))
            has_parted = record.drafted and len(set(record.difference or ())) > 1  # at an earlier draft
            if drift > tolerance(tracker.passes[record.number]) and not has_parted:
                record.difference = int(record.predictions.tokens[place, 0]), int(logprobs.argmax())


def drift_of(predictions: Predictions, place: int, logprobs: np.ndarray) -> float:
    """As in `Run.compare`, the largest change in one token's log-probability: here over the likeliest of either side.

    If they did not keep the favourite of `logprobs`, they gave it no more than their own favourite.
    """
    tokens, theirs = predictions.tokens[place, :COMPARED], predictions.logprobs[place, :COMPARED]
    drift = max(np.abs(logprobs[tokens].clip(-1e4) - theirs.clip(-1e4)).max(), logprobs.max() - theirs[0])
    return float("inf") if np.isnan(drift) else float(drift)


def _excuse_outliers(tracker: Tracker, records: list[Record]) -> None:
    """In 16 bits, one prediction in thousands is far off. A mistake stays in the cache, and moves the next ones too."""
    rows: dict[int, list[Record]] = defaultdict(list)
    for record in records:
        rows[record.row].append(record)
    for row in rows.values():
        for index, record in enumerate(row):
            pass_ = tracker.passes[record.number]
            if (
                not record.difference
                or pass_.rounding < SIXTEEN_BITS
                or any(each.certain for each in record.suspicions)
            ):
                continue
            drifts, allowed = [later.drift or 0.0 for later in row[index : index + LASTING]], tolerance(pass_)
            is_far = drifts[0] > FAR * allowed
            lasts = median(drifts) > allowed / 2 if len(drifts) > 2 else is_far
            if lasts:
                continue
            record.difference = None
            if is_far:
                tracker.doubts[OUTLIER].add(record.number)


def tolerance(pass_: SeenPass) -> float:
    """What rounding explains. In 16 bits a large logit is itself coarse."""
    return max(ROUNDING * max(1.0, pass_.scale / 10), pass_.rounding * max(64.0, 4 * pass_.scale))


@dataclass
class Alone:
    """The plain model, with transformers' own attention, on one row."""

    facts: ModelFacts
    headless: bool
    cache: Any = None  # only for long texts, such as the many branches of a beam search
    cached: list[int] = field(default_factory=list)

    def logprobs(self, ids: list[int], wanted: list[int]) -> Iterator[tuple[int, np.ndarray]]:
        """After each of the `wanted` tokens."""
        model, is_long = self.facts.model, len(ids) > CHUNK
        first = min(common_length(ids, self.cached), wanted[0]) if is_long and not model.is_recurrent else 0
        if not first:
            self.cache = DynamicCache(config=model.config if model.is_recurrent else None) if is_long else None
        elif first < len(self.cached):
            self.cache.crop(first - len(self.cached))
        self.cached = ids if is_long else []
        for start in range(first, len(ids), CHUNK):
            piece = ids[start : start + CHUNK]
            cells = [index - start for index in wanted if start <= index < start + CHUNK]
            scores = self.run(piece, [1] * (start + len(piece)), None, self.cache, cells)
            yield from zip((start + cell for cell in cells), scores, strict=False)

    def run(self, ids: list[int], mask: list[int], positions: list[int] | None, cache: Any, cells: list[int]) -> Any:
        """One pass -> log-probabilities [cells, vocabulary]."""
        facts, model = self.facts, self.facts.model
        stock = (
            model.attention if model.attention in STOCK_ATTENTION else "sdpa" if model.hf._supports_sdpa else "eager"
        )
        with torch.no_grad(), Patch(model).applied(attention=stock):
            inputs = facts.vectors.inputs(ids) | {"attention_mask": put([mask], model.device), "cache": cache}
            inputs |= {"position_ids": put([positions], model.device)} if positions else {}
            inputs = InputAdapter(model).spelled(inputs) | {"use_cache": cache is not None, "return_dict": True}
            if self.headless:
                logits = model.hf.get_output_embeddings()(facts.decoder(**inputs)[0][0, cells])
            elif "logits_to_keep" in model.arguments:
                logits = model.hf(**inputs, logits_to_keep=put(cells or [0], model.device)).logits[0]
            else:
                logits = model.hf(**inputs).logits[0, cells]
        return logits.float().log_softmax(-1).cpu().numpy()
