"""The last word: does each record predict what its text predicts alone, in the plain model?

A causal model gives the predictions after every token of a text in one pass. So only the longest texts are run.
"""

from collections import defaultdict
from collections.abc import Iterator
from statistics import median

import numpy as np
import torch
from transformers import DynamicCache

from labkit.debugging.calls import STOCK_ATTENTION, ModelFacts
from labkit.debugging.records import Record, SeenPass, TextNode
from labkit.debugging.tracker import Tracker
from labkit.errors import describe
from labkit.foundation.models.patch import Patch
from labkit.foundation.results.figures import ROUNDING
from labkit.textbook.device import is_out_of_memory

CHUNK = 256  # a longer text is fed in pieces, or its logits would take gigabytes
BUDGET = 4  # tokens run alone for each that the loop fed: the dead ends of a beam search are too many to run them all
LEAST_BUDGET = 8192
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
        budget = max(LEAST_BUDGET, BUDGET * sum(pass_.tokens_computed for pass_ in tracker.passes))
        reason = "the branches are too many to run each of them alone"
        ends = {id(record.text) for record in tracker.latest}
        for text in sorted(texts.values(), key=lambda text: (id(text) not in ends, -text.length)):
            if id(text) in waiting and text.length <= budget:
                budget -= text.length
                try:
                    _compare(tracker, text, waiting, headless)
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


def _compare(tracker: Tracker, text: TextNode, waiting: Waiting, headless: bool) -> None:
    texts = text.since(0)
    wanted = [index for index, each in enumerate(texts) if id(each) in waiting]
    for index, logprobs in _alone(tracker.facts, text[:], wanted, headless):
        for record, place in waiting.pop(id(texts[index])):
            assert record.predictions
            tokens, theirs = record.predictions.tokens[place], record.predictions.logprobs[place]
            best = int(logprobs.argmax())
            # Their favourites must be as likely alone, and the favourite alone must not be missing from theirs.
            drift = max(np.abs(logprobs[tokens].clip(-1e4) - theirs.clip(-1e4)).max(), logprobs[best] - theirs[0])
            drift = float("inf") if np.isnan(drift) else float(drift)
            record.drift = max(record.drift or 0.0, drift)
            if drift > tolerance(tracker.passes[record.number]):
                record.difference = (int(tokens[0]), best)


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


def _alone(facts: ModelFacts, ids: list[int], wanted: list[int], headless: bool) -> Iterator[tuple[int, np.ndarray]]:
    """The log-probabilities after each of the `wanted` tokens. The attention is transformers' own."""
    model = facts.model
    attention = (
        model.attention if model.attention in STOCK_ATTENTION else "sdpa" if facts.model.hf._supports_sdpa else "eager"
    )
    cache = DynamicCache(config=facts.model.hf.config) if len(ids) > CHUNK else None
    for start in range(0, len(ids), CHUNK):
        piece = torch.tensor([ids[start : start + CHUNK]], device=model.device)
        cells = [index - start for index in wanted if start <= index < start + CHUNK]
        inputs = {"input_ids": piece, "attention_mask": piece.new_ones(1, start + piece.shape[1]), "return_dict": True}
        inputs |= {"cache" if "cache" in model.arguments else "past_key_values": cache, "use_cache": cache is not None}
        with torch.no_grad(), Patch(model).applied(attention=attention):
            if headless:
                logits = facts.model.hf.get_output_embeddings()(facts.decoder(**inputs)[0][0, cells])
            elif "logits_to_keep" in model.arguments:
                logits = facts.model.hf(**inputs, logits_to_keep=piece.new_tensor(cells or [0])).logits[0]
            else:
                logits = facts.model.hf(**inputs).logits[0, cells]
        for cell, scores in zip(cells, logits, strict=False):
            yield start + cell, scores.float().log_softmax(-1).cpu().numpy()
