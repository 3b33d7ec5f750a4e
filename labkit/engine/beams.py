"""Beam search in the same loop: each beam is a row, and a beam with two good continuations forks its cache."""

from collections import defaultdict

import torch

from labkit.engine.loop import Engine
from labkit.engine.row import Row
from labkit.engine.sampling import Spot
from labkit.results.trace import Feed

Candidate = tuple[float, Row, int, float]  # the total score, the beam, its next token, and that token's log-probability


class BeamEngine(Engine):
    def choose(self, spots: list[Spot], logits: torch.Tensor) -> torch.Tensor:
        """Each beam's best continuations: [beams, candidates, 3] of token, score and log-probability."""
        logprobs = logits.float().log_softmax(-1)
        # Spare candidates, so that enough beams go on when some of the best ones end.
        count = self.options.num_beams * max(2, 1 + len(spots[0].row.eos_ids))
        scores, tokens = self.sampler.process(spots, logprobs).topk(min(count, logits.shape[-1]))
        return torch.stack([tokens.float(), scores, logprobs.gather(1, tokens)], dim=-1)

    def accept(self, rows: list[Row], feeds: list[Feed], choices: list) -> None:
        candidates: dict[int, list[Candidate]] = defaultdict(list)  # by prompt
        asked = [(row, feed) for row, feed in zip(rows, feeds, strict=True) if feed.logits]
        for (row, feed), best in zip(asked, choices, strict=True):
            if feed.wasted:
                self.roll_back(row, feed)
                continue
            feed.gained = 1
            candidates[row.index] += [(row.score + score, row, int(token), logprob) for token, score, logprob in best]
        for index, found in candidates.items():
            self.advance(index, sorted(found, key=lambda candidate: -candidate[0]))

    def advance(self, index: int, candidates: list[Candidate]) -> None:
        width, finished = self.options.num_beams, self.setup.beams[index]
        running: list[Row] = []
        for rank, (score, parent, token, logprob) in enumerate(candidates):
            if len(running) == width:
                break
            beam = parent.branch()
            beam.score = score
            beam.append(token, logprob)
            if not beam.finish_reason:
                running.append(beam)
            elif rank < width:  # this one has ended; the others go on
                beam.score = self.normalised(beam)
                finished.append(beam)
        finished.sort(key=lambda beam: -beam.score)
        del finished[width:]
        old = [row for row in self.active if row.index == index]
        if running and (len(finished) < width or self.normalised(running[0]) > finished[-1].score):
            self.replace(old, running)
        else:
            self.setup.rows[index] = finished[0]
            self.done += 1
            for beam in old:  # they end too, and idle like any finished row until they are dropped
                beam.append(finished[0].output[-1], 0.0)
                beam.finish_reason = finished[0].finish_reason
                self.store.truncate(beam.lane, beam.to_feed - 1)

    def replace(self, old: list[Row], new: list[Row]) -> None:
        """A beam's first child inherits its lane, and any other child forks it."""
        for beam in old:
            if all(child.lane is not beam.lane for child in new):
                self.store.release(beam.lane)
        for place, child in enumerate(new):
            if any(child.lane is sibling.lane for sibling in new[:place]):
                child.lane = self.store.fork(child.lane, child.index)
        self.active = [row for row in self.active if row not in old] + new

    def normalised(self, beam: Row) -> float:
        return beam.score / len(beam.output) ** self.options.length_penalty
