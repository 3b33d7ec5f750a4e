"""The last word: does each line predict what its text predicts alone, in the plain model?

A causal model gives the predictions after every token of a text in one pass. So only the longest texts are run.
"""

from collections import defaultdict
from collections.abc import Iterator
from statistics import median

import numpy as np
import torch
from transformers import DynamicCache

from labkit.debugging.follower import Follower
from labkit.debugging.record import Line, SeenPass, Text
from labkit.debugging.subject import STOCK_ATTENTION, Subject
from labkit.errors import describe
from labkit.foundation.models.patch import Patch
from labkit.foundation.results.compare import ROUNDING
from labkit.textbook.device import is_out_of_memory

CHUNK = 256  # a longer text is fed in pieces, or its logits would take gigabytes
BUDGET = 4  # tokens run alone for each that the loop fed: the dead ends of a beam search are too many to run them all
LEAST_BUDGET = 8192
SIXTEEN_BITS = 1e-4  # a type that rounds by more has no more than those
LASTING = 8  # passes over which a difference must last
FAR = 3  # times the tolerance
OUTLIER = "one prediction is far from that of the row alone, and the next are not. Use float32 to see if it is rounding"

Waiting = dict[int, list[tuple[Line, int]]]  # by the id of a text: who predicted after it, and at which of its places


def compare_with_alone(follower: Follower) -> None:
    for headless in (False, True):
        lines = _comparable(follower, headless)
        waiting: Waiting = defaultdict(list)
        texts: dict[int, Text] = {}
        for line in lines:
            assert line.predictions
            for text in line.text.since(line.predictions.lengths[0] - 1):
                if text.length in line.predictions.lengths:
                    texts[id(text)] = text
                    waiting[id(text)].append((line, line.predictions.lengths.index(text.length)))
        budget = max(LEAST_BUDGET, BUDGET * sum(pass_.tokens_computed for pass_ in follower.passes))
        reason = "the branches are too many to run each of them alone"
        ends = {id(line.text) for line in follower.latest}
        for text in sorted(texts.values(), key=lambda text: (id(text) not in ends, -text.length)):
            if id(text) in waiting and text.length <= budget:
                budget -= text.length
                try:
                    _compare(follower, text, waiting, headless)
                except Exception as error:  # the loop's own work is done, and must not be lost
                    cause = "out of memory" if is_out_of_memory(error) else describe(error)
                    reason = f"the model could not run a row alone: {cause}"
                    break
        for line in lines:
            if line.drift is None:
                follower.doubts[reason].add(line.number)
        _excuse_outliers(follower, lines)


def _comparable(follower: Follower, headless: bool) -> list[Line]:
    subject, lines = follower.subject, []
    for pass_ in follower.passes:
        for line in pass_.lines if pass_.headless == headless else ():
            if line.opaque:
                follower.doubts[line.opaque].add(line.number)
            elif line.edition != follower.edition:
                follower.doubts["the model's weights, adapters or hooks changed before the block ended"].add(
                    line.number
                )
            elif max(line.end, pass_.columns * (not pass_.packed)) > subject.limit:
                follower.doubts[f"a row is longer than the {subject.limit} tokens that the model is exact for"].add(
                    line.number
                )
            elif line.predictions is not None and not line.wasted:
                lines.append(line)
    return lines


def _compare(follower: Follower, text: Text, waiting: Waiting, headless: bool) -> None:
    texts = text.since(0)
    wanted = [index for index, each in enumerate(texts) if id(each) in waiting]
    for index, logprobs in _alone(follower.subject, text[:], wanted, headless):
        for line, place in waiting.pop(id(texts[index])):
            assert line.predictions
            tokens, theirs = line.predictions.tokens[place], line.predictions.logprobs[place]
            best = int(logprobs.argmax())
            # Their favourites must be as likely alone, and the favourite alone must not be missing from theirs.
            drift = max(np.abs(logprobs[tokens].clip(-1e4) - theirs.clip(-1e4)).max(), logprobs[best] - theirs[0])
            drift = float("inf") if np.isnan(drift) else float(drift)
            line.drift = max(line.drift or 0.0, drift)
            if drift > tolerance(follower.passes[line.number]):
                line.difference = (int(tokens[0]), best)


def _excuse_outliers(follower: Follower, lines: list[Line]) -> None:
    """In 16 bits, one prediction in thousands is far off. A mistake stays in the cache, and moves the next ones too."""
    rows: dict[int, list[Line]] = defaultdict(list)
    for line in lines:
        rows[line.row].append(line)
    for row in rows.values():
        for index, line in enumerate(row):
            pass_ = follower.passes[line.number]
            if not line.difference or pass_.rounding < SIXTEEN_BITS or any(each.certain for each in line.findings):
                continue
            drifts, allowed = [later.drift or 0.0 for later in row[index : index + LASTING]], tolerance(pass_)
            is_far = drifts[0] > FAR * allowed
            lasts = median(drifts) > allowed / 2 if len(drifts) > 2 else is_far
            if lasts:
                continue
            line.difference = None
            if is_far:
                follower.doubts[OUTLIER].add(line.number)


def tolerance(pass_: SeenPass) -> float:
    """What rounding explains. In 16 bits a large logit is itself coarse."""
    return max(ROUNDING * max(1.0, pass_.scale / 10), pass_.rounding * max(64.0, 4 * pass_.scale))


def _alone(subject: Subject, ids: list[int], wanted: list[int], headless: bool) -> Iterator[tuple[int, np.ndarray]]:
    """The log-probabilities after each of the `wanted` tokens. The attention is transformers' own."""
    model = subject.model
    attention = (
        model.attention if model.attention in STOCK_ATTENTION else "sdpa" if subject.hf._supports_sdpa else "eager"
    )
    cache = DynamicCache(config=subject.hf.config) if len(ids) > CHUNK else None
    for start in range(0, len(ids), CHUNK):
        piece = torch.tensor([ids[start : start + CHUNK]], device=model.device)
        cells = [index - start for index in wanted if start <= index < start + CHUNK]
        inputs = {"input_ids": piece, "attention_mask": piece.new_ones(1, start + piece.shape[1]), "return_dict": True}
        inputs |= {"cache" if "cache" in model.arguments else "past_key_values": cache, "use_cache": cache is not None}
        with torch.no_grad(), Patch(model).applied(attention=attention):
            if headless:
                logits = subject.head(subject.decoder(**inputs)[0][0, cells])
            elif "logits_to_keep" in model.arguments:
                logits = subject.hf(**inputs, logits_to_keep=piece.new_tensor(cells or [0])).logits[0]
            else:
                logits = subject.hf(**inputs).logits[0, cells]
        for cell, scores in zip(cells, logits, strict=False):
            yield start + cell, scores.float().log_softmax(-1).cpu().numpy()
