"""Beam search: keep the few most likely continuations of a prompt, and return the best.

It runs in the same loop. Each beam is a row, and a beam with two good continuations forks its slot
table. The tokens are those of transformers' beam search on the prompt alone, because a prompt's
beams compete only with each other.
"""

import math
from collections import defaultdict
from dataclasses import replace
from typing import NamedTuple

import torch

from labkit.textbook.device import read_back
from labkit.textbook.loop import Engine, NoToken, Parts
from labkit.textbook.row import Choice, Feed, Row, SamplePoint


class Candidate(NamedTuple):
    score: float  # of the whole continuation
    beam: Row
    choice: Choice


class BeamEngine(Engine):
    def __init__(self, parts: Parts, width: int, length_penalty: float) -> None:
        super().__init__(parts)
        self.width = width
        self.length_penalty = length_penalty
        # By prompt, from the last pass.
        self.candidates: dict[int, list[Candidate]] = defaultdict(list)
        self.finished: dict[int, list[Row]] = defaultdict(list)  # by prompt, best first
        self.best: dict[int, Row] = {}  # of the prompts whose search is over

    def choose(self, points: list[SamplePoint], logits: torch.Tensor) -> list[Choice]:
        """Note each beam's best continuations. `accept` lets them compete."""
        if not points:
            return []
        logprobs = logits.float().log_softmax(-1)
        scores = self.sampler.process(points, logprobs) if self.sampler else logprobs
        # Spare candidates, so that enough beams go on when some of the best ones end.
        count = min(self.width * max(2, 1 + len(points[0].row.eos_ids)), scores.shape[-1])
        scores, tokens = scores.topk(count)  # [beams, count]
        found = read_back(tokens, logprobs.gather(1, tokens), scores)
        for number, (token, logprob, score) in enumerate(found):
            beam = points[number // count].row
            if not beam.finish_reason:
                candidate = Candidate(beam.score + score, beam, Choice(token, logprob))
                self.candidates[beam.index].append(candidate)
        return []

    def accept(self, rows: list[Row], feeds: list[Feed], choices: list[Choice]) -> None:
        for row, feed in zip(rows, feeds, strict=True):
            row.slot_table.cached = feed.end
            if feed.logits and not feed.wasted:
                feed.gained = 1
        beams: dict[int, list[Row]] = defaultdict(list)  # by prompt
        for beam in self.scheduler.running:
            beams[beam.index].append(beam)
        for index, candidates in self.candidates.items():
            beams[index] = self.advance(beams[index], candidates)
        self.scheduler.running = [beam for own in beams.values() for beam in own]
        self.candidates.clear()

    def advance(self, old: list[Row], candidates: list[Candidate]) -> list[Row]:
        """A prompt's beams, one token later."""
        candidates = [each for each in candidates if each.score > -math.inf]  # or it is banned
        if not candidates:
            raise NoToken(old[0])
        candidates.sort(key=lambda candidate: -candidate.score)
        index = old[0].index
        finished = self.finished[index]
        going_on: list[Row] = []
        for rank, candidate in enumerate(candidates):
            if len(going_on) == self.width:
                break
            beam = branch(candidate)
            if not beam.finish_reason:
                going_on.append(beam)
            elif rank < self.width:  # this one has ended; the others go on
                beam.score = self.normalised(beam)
                finished.append(beam)
        finished.sort(key=lambda beam: -beam.score)
        del finished[self.width :]
        if going_on and self.may_improve(going_on[0], finished):
            self.hand_tables_on(old, going_on)
            return going_on
        self.best[index] = finished[0]
        self.end(old, finished[0])
        return old

    def may_improve(self, beam: Row, finished: list[Row]) -> bool:
        return len(finished) < self.width or self.normalised(beam) > finished[-1].score

    def normalised(self, beam: Row) -> float:
        return beam.score / len(beam.output) ** self.length_penalty

    def hand_tables_on(self, old: list[Row], new: list[Row]) -> None:
        """A beam's first child inherits its slot table, and any other child forks it."""
        for beam in old:
            if all(child.slot_table is not beam.slot_table for child in new):
                self.store.release(beam.slot_table)
        for place, child in enumerate(new):
            if any(child.slot_table is sibling.slot_table for sibling in new[:place]):
                child.slot_table = self.store.fork(child.slot_table, child.index)

    def end(self, beams: list[Row], best: Row) -> None:
        """The running beams end too, and idle like any finished row until they are dropped."""
        for beam in beams:
            beam.append(Choice(best.output[-1], 0.0))
            beam.finish_reason = best.finish_reason
        for listener in self.listeners:
            listener.token(best)


def branch(candidate: Candidate) -> Row:
    """A copy of the beam that goes its own way."""
    beam = candidate.beam
    child = replace(
        beam,
        tokens=beam.tokens.copy(),
        output=beam.output.copy(),
        logprobs=beam.logprobs.copy(),
        detokenizer=beam.detokenizer.copy(),
        score=candidate.score,
    )
    child.append(candidate.choice)
    return child
