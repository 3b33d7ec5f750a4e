"""Mistakes that leave every input in order. Only the tokens that the loop went on to choose give them away.

A loop may choose any token that it likes, so each of these needs a pattern that sampling would hardly make.
"""

from collections import defaultdict
from itertools import takewhile
from math import log
from typing import Any

from labkit.debugging.calls import TOP
from labkit.debugging.records import Predictions, Record, RecordedInputs, SeenPass, Suspicion
from labkit.debugging.tracker import Tracker

ODDS = log(1000)  # that the tokens were drawn at the pads, and not at the last tokens
UNREAD = "a row ends on a pad, and nothing shows whether its next token was read there"
NEXT_TURN = (
    "new text follows a reply in the same cache. It was taken for the next turn of a chat; "
    "if it is another prompt, it needs a cache of its own"
)

Sequels = dict[int, Record]  # by the id of a record: the one that continues it


def look_back(tracker: Tracker) -> None:
    records = tracker.records
    sequels = {id(record.before): record for record in records if record.before}
    batches: dict[int, list[Record]] = defaultdict(list)
    for record in records:
        if record.count and not record.wasted:
            batches[record.batch].append(record)
    for batch in batches.values():
        _read_at_a_pad(tracker, batch, sequels)
        _stale_drafts(batch, sequels)
        _wrong_cache(tracker, batch)
        _text_after_a_reply(tracker, batch)
    _single_tokens(tracker, sequels)


def _find(record: Record, name: str, **details: Any) -> None:
    if not record.has(name):
        record.suspicions += (Suspicion(name, details, in_logits=False),)


def _chosen(record: Record) -> int:
    return record.text[record.start or record.end - 1]


def _is_greedy(records: list[Record], but: list[Record], at_least: int) -> bool:
    excused = set(map(id, but))
    ranks = [
        record.rank for record in records if record.steps and record.rank is not None and id(record) not in excused
    ]
    return len(ranks) >= at_least and not any(ranks)


def _mark_stale(record: Record, length: int) -> None:
    inputs = RecordedInputs.of(record)
    columns = inputs.held[: len(inputs.mask) - len(inputs.real)].nonzero()[0].tolist()
    stale = zip(columns[::-1], record.text[length : record.start][::-1], strict=False)
    record.foreign = (record.foreign or {}) | {column: (token, "surplus") for column, token in stale}


def _read_at_a_pad(tracker: Tracker, records: list[Record], sequels: Sequels) -> None:
    """Right padding is fine if the loop reads each row's last token, and not the last column."""
    read: list[tuple[Record, Record]] = []
    odds, follows_the_pads = 0.0, True
    for record in records:
        sequel = sequels.get(id(record))
        if record.at_the_pad is None or record.has("right_padding") or (sequel and not sequel.steps):
            continue
        if record.predictions is None or not record.top(record.end):  # there are no other logits to read
            _find(record, "right_padding")
        elif sequel is None:
            tracker.doubts[UNREAD].add(record.number)
        else:
            token = _chosen(sequel)
            read.append((record, sequel))
            follows_the_pads &= token == record.at_the_pad.tokens[0, 0]
            odds += _logprob(record.at_the_pad, 0, token, beyond=-3)
            odds -= _logprob(record.predictions, record.logits - 1, token, beyond=0)
    if any(sequel.rank for _, sequel in read):
        is_wrong = odds > ODDS or (follows_the_pads and _is_greedy(records, [sequel for _, sequel in read], at_least=1))
        for record, _ in read:
            if is_wrong:
                _find(record, "right_padding")
            elif odds > -ODDS:
                tracker.doubts[UNREAD].add(record.number)


def _logprob(predictions: Predictions, place: int, token: int, beyond: float) -> float:
    tokens, logprobs = predictions.tokens[place].tolist(), predictions.logprobs[place]
    return float(logprobs[tokens.index(token)] if token in tokens else logprobs[-1] + beyond)


def _stale_drafts(records: list[Record], sequels: Sequels) -> None:
    """After every check, the loop feeds the token that corrects the first wrong draft, behind all of the drafts."""
    rounds = []
    for record in records:
        sequel = sequels.get(id(record))
        if (
            record.start
            and record.logits == record.count > 1
            and sequel
            and sequel.start == record.end
            and sequel.count
        ):
            wrong = [
                length for length in range(record.start + 1, record.end) if record.best(length) != record.text[length]
            ]
            rounds += [(record, sequel, length) for length in wrong[:1]]
    if not all(_chosen(sequel) == record.best(length) for record, sequel, length in rounds):
        return
    telling = [record for record, sequel, _ in rounds if sequel.rank != 0]
    if len(telling) < 2 and not any(record.rank == 0 for record in telling):
        return
    for first in [record for record in records if not record.start]:  # it may have fed the prompt and the first drafts
        if (sequel := sequels.get(id(first))) and sequel.start == first.end and sequel.rank:
            near = range(first.end - 1, max(first.end - max(record.count for record in telling), 0), -1)
            rounds += [(first, sequel, n) for n in near if first.best(n) == _chosen(sequel) != first.text[n]][:1]
    for record, sequel, length in rounds:
        record.drafted = True
        _find(sequel, "stale_drafts", stale=record.end - length)
        _mark_stale(sequel, length)


def _wrong_cache(tracker: Tracker, records: list[Record]) -> None:
    """In a greedy loop, tokens that their own text did not predict, and another text did."""
    odd = [record for record in records if record.steps and record.rank and record.count == 1]
    if not odd or not _is_greedy(records, odd, at_least=2 if len(odd) < 3 else 0):
        return
    if all(record.rank == 1 for record in odd) or (len(odd) == 1 and odd[0].rank != TOP):  # a penalty might choose so
        return
    for record in odd:
        others = [
            other for pass_ in tracker.passes[max(record.number - 2, 0) : record.number] for other in pass_.records
        ]
        others = [other for other in others if other.number == record.number - 1 or other.batch != record.batch]
        if tracker.passes[record.number].by_generate or all(
            other.best(other.end) != _chosen(record) for other in others
        ):
            return
    for record in odd:
        _find(record, "wrong_cache")


def _text_after_a_reply(tracker: Tracker, records: list[Record]) -> None:
    """New text that does not begin with the reply's last token: the next turn of a chat, or another prompt?"""
    for record in records:
        before, pass_ = record.before, tracker.passes[record.number]
        if before is None or not before.steps or before.count > 1 or record.count < 2 or record.start != before.end:
            continue
        if record.rank in (0, None) or record.drafted or before.finished or pass_.by_generate:
            continue
        earlier = [each for each in records if each.number < record.number]
        if record.suspicions or any(each.suspicions for each in earlier):
            return
        # A greedy loop that goes on with its text feeds the token that it chose, unless that was the end.
        ends = {_chosen(record), before.best(before.end)} & tracker.facts.eos_ids
        skips = _is_greedy(earlier, [], at_least=1) and not ends
        prompts = before.prompts()
        # A prefix, then a suffix of another length (so not chunks), and no copy of the cache in between.
        has_a_prefix = len(prompts) == 2 and prompts[0].count != prompts[1].count
        if skips and has_a_prefix and tracker.passes[prompts[1].number].cache_id == pass_.cache_id:
            _find(record, "mutated_prefix", held=record.start - prompts[1].end)
            _mark_stale(record, prompts[1].end)
        elif skips and sum(other.rank != 0 and other.count > 1 for other in pass_.records) > 1:
            _find(record, "cache_reused", held=record.start)
            _mark_stale(record, 0)
        else:
            tracker.doubts[NEXT_TURN].add(record.number)


def _single_tokens(tracker: Tracker, sequels: Sequels) -> None:
    """A sampling loop that drops its cache: after a prompt, pass upon pass of one token that nothing continues."""

    def ends(pass_: SeenPass) -> bool:
        goes_on = any(
            id(record) in sequels and not sequels[id(record)].has("cache_dropped") for record in pass_.records
        )
        return bool(pass_.records) and not pass_.by_generate and not goes_on

    for number, prompts in enumerate(tracker.passes):
        if prompts.columns > 1 and ends(prompts):
            later = (tracker.passes[n] for n in range(number + 1, len(tracker.passes)))
            lone = list(takewhile(lambda pass_: pass_.columns == 1 and ends(pass_), later))
            if len(lone) > 1 and all(len(pass_.records) == len(prompts.records) for pass_ in lone):
                for pass_ in lone:
                    for record, prompt in zip(pass_.records, prompts.records, strict=True):
                        _find(record, "cache_dropped", lost=prompt.end)
