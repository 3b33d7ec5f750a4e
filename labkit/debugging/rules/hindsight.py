"""Mistakes that leave every input in order. Only the tokens that the loop went on to choose give them away.

A loop may choose any token that it likes, so each of these needs a pattern that sampling would hardly make.
"""

from collections import defaultdict
from itertools import takewhile
from math import log
from typing import Any

from labkit.debugging.call import TOP
from labkit.debugging.follower import Follower
from labkit.debugging.record import Finding, Line, Predictions, SeenPass, Tables

ODDS = log(1000)  # that the tokens were drawn at the pads, and not at the last tokens
UNREAD = "a row ends on a pad, and nothing shows whether its next token was read there"
NEXT_TURN = (
    "new text follows a reply in the same cache. It was taken for the next turn of a chat; "
    "if it is another prompt, it needs a cache of its own"
)

Sequels = dict[int, Line]  # by the id of a line: the one that continues it


def look_back(follower: Follower) -> None:
    lines = [line for pass_ in follower.passes for line in pass_.lines]
    sequels = {id(line.before): line for line in lines if line.before}
    batches: dict[int, list[Line]] = defaultdict(list)
    for line in lines:
        if line.count and not line.wasted:
            batches[line.batch].append(line)
    for batch in batches.values():
        _read_at_a_pad(follower, batch, sequels)
        _stale_drafts(batch, sequels)
        _wrong_cache(follower, batch)
        _text_after_a_reply(follower, batch)
    _single_tokens(follower, sequels)


def _find(line: Line, name: str, **details: Any) -> None:
    if not line.has(name):
        line.findings += (Finding(name, details, in_logits=False),)


def _chosen(line: Line) -> int:
    return line.text[line.start or line.end - 1]


def _is_greedy(lines: list[Line], but: list[Line], at_least: int) -> bool:
    excused = set(map(id, but))
    ranks = [line.rank for line in lines if line.steps and line.rank is not None and id(line) not in excused]
    return len(ranks) >= at_least and not any(ranks)


def _mark_stale(line: Line, length: int) -> None:
    tables = Tables.of(line)
    columns = tables.held[: len(tables.mask) - len(tables.real)].nonzero()[0].tolist()
    stale = zip(columns[::-1], line.text[length : line.start][::-1], strict=False)
    line.strays = (line.strays or {}) | {column: (token, "surplus") for column, token in stale}


def _read_at_a_pad(follower: Follower, lines: list[Line], sequels: Sequels) -> None:
    """Right padding is fine if the loop reads each row's last token, and not the last column."""
    read: list[tuple[Line, Line]] = []
    odds, follows_the_pads = 0.0, True
    for line in lines:
        sequel = sequels.get(id(line))
        if line.at_the_pad is None or line.has("right_padding") or (sequel and not sequel.steps):
            continue
        if line.predictions is None or not line.top(line.end):  # there are no other logits to read
            _find(line, "right_padding")
        elif sequel is None:
            follower.doubts[UNREAD].add(line.number)
        else:
            token = _chosen(sequel)
            read.append((line, sequel))
            follows_the_pads &= token == line.at_the_pad.tokens[0, 0]
            odds += _logprob(line.at_the_pad, 0, token, beyond=-3)
            odds -= _logprob(line.predictions, line.logits - 1, token, beyond=0)
    if any(sequel.rank for _, sequel in read):
        is_wrong = odds > ODDS or (follows_the_pads and _is_greedy(lines, [sequel for _, sequel in read], at_least=1))
        for line, _ in read:
            if is_wrong:
                _find(line, "right_padding")
            elif odds > -ODDS:
                follower.doubts[UNREAD].add(line.number)


def _logprob(predictions: Predictions, place: int, token: int, beyond: float) -> float:
    tokens, logprobs = predictions.tokens[place].tolist(), predictions.logprobs[place]
    return float(logprobs[tokens.index(token)] if token in tokens else logprobs[-1] + beyond)


def _stale_drafts(lines: list[Line], sequels: Sequels) -> None:
    """After every check, the loop feeds the token that corrects the first wrong draft, behind all of the drafts."""
    rounds = []
    for line in lines:
        sequel = sequels.get(id(line))
        if line.start and line.logits == line.count > 1 and sequel and sequel.start == line.end and sequel.count:
            wrong = [length for length in range(line.start + 1, line.end) if line.best(length) != line.text[length]]
            rounds += [(line, sequel, length) for length in wrong[:1]]
    if not all(_chosen(sequel) == line.best(length) for line, sequel, length in rounds):
        return
    telling = [line for line, sequel, _ in rounds if sequel.rank != 0]
    if len(telling) < 2 and not any(line.rank == 0 for line in telling):
        return
    for first in [line for line in lines if not line.start]:  # it may have fed the prompt and the first drafts
        if (sequel := sequels.get(id(first))) and sequel.start == first.end and sequel.rank:
            near = range(first.end - 1, max(first.end - max(line.count for line in telling), 0), -1)
            rounds += [(first, sequel, n) for n in near if first.best(n) == _chosen(sequel) != first.text[n]][:1]
    for line, sequel, length in rounds:
        line.drafted = True
        _find(sequel, "stale_drafts", stale=line.end - length)
        _mark_stale(sequel, length)


def _wrong_cache(follower: Follower, lines: list[Line]) -> None:
    """In a greedy loop, tokens that their own text did not predict, and another text did."""
    odd = [line for line in lines if line.steps and line.rank and line.count == 1]
    if not odd or not _is_greedy(lines, odd, at_least=2 if len(odd) < 3 else 0):
        return
    if all(line.rank == 1 for line in odd) or (len(odd) == 1 and odd[0].rank != TOP):  # a penalty might choose so
        return
    for line in odd:
        others = [other for pass_ in follower.passes[max(line.number - 2, 0) : line.number] for other in pass_.lines]
        others = [other for other in others if other.number == line.number - 1 or other.batch != line.batch]
        if follower.passes[line.number].is_trusted or all(other.best(other.end) != _chosen(line) for other in others):
            return
    for line in odd:
        _find(line, "wrong_cache")


def _text_after_a_reply(follower: Follower, lines: list[Line]) -> None:
    """New text that does not begin with the reply's last token: the next turn of a chat, or another prompt?"""
    for line in lines:
        before, pass_ = line.before, follower.passes[line.number]
        if before is None or not before.steps or before.count > 1 or line.count < 2 or line.start != before.end:
            continue
        if line.rank in (0, None) or line.drafted or before.finished or pass_.by_generate:
            continue
        earlier = [each for each in lines if each.number < line.number]
        if line.findings or any(each.findings for each in earlier):
            return
        # A greedy loop that goes on with its text feeds the token that it chose, unless that was the end.
        ends = {_chosen(line), before.best(before.end)} & follower.subject.eos_ids
        skips = _is_greedy(earlier, [], at_least=1) and not ends
        prompts = before.prompts()
        # A prefix, then a suffix of another length (so not chunks), and no copy of the cache in between.
        has_a_prefix = len(prompts) == 2 and prompts[0].count != prompts[1].count
        if skips and has_a_prefix and follower.passes[prompts[1].number].cache_id == pass_.cache_id:
            _find(line, "mutated_prefix", held=line.start - prompts[1].end)
            _mark_stale(line, prompts[1].end)
        elif skips and sum(other.rank != 0 and other.count > 1 for other in pass_.lines) > 1:
            _find(line, "cache_reused", held=line.start)
            _mark_stale(line, 0)
        elif not pass_.is_trusted:
            follower.doubts[NEXT_TURN].add(line.number)


def _single_tokens(follower: Follower, sequels: Sequels) -> None:
    """A sampling loop that drops its cache: after a prompt, pass upon pass of one token that nothing continues."""

    def ends(pass_: SeenPass) -> bool:
        goes_on = any(id(line) in sequels and not sequels[id(line)].has("cache_dropped") for line in pass_.lines)
        return bool(pass_.lines) and not pass_.is_trusted and not goes_on

    for number, prompts in enumerate(follower.passes):
        if prompts.columns > 1 and ends(prompts):
            later = (follower.passes[n] for n in range(number + 1, len(follower.passes)))
            lone = list(takewhile(lambda pass_: pass_.columns == 1 and ends(pass_), later))
            if len(lone) > 1 and all(len(pass_.lines) == len(prompts.lines) for pass_ in lone):
                for pass_ in lone:
                    for line, prompt in zip(pass_.lines, prompts.lines, strict=True):
                        _find(line, "cache_dropped", lost=prompt.end)
