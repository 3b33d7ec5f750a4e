"""From logits to tokens: greedy, sampled, or by the rule that checks a draft."""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from transformers import RepetitionPenaltyLogitsProcessor, TopKLogitsWarper, TopPLogitsWarper

from labkit.devices import put
from labkit.engine.options import Options
from labkit.engine.row import Row

Processor = Callable[..., torch.Tensor]  # (history [1, length], scores [1, vocabulary]) -> scores


@dataclass
class Spot:
    """A place where a token is chosen: after a row's known tokens and the first `drafted` of its draft."""

    row: Row
    drafted: int = 0


class Sampler:
    def __init__(self, options: Options, first: Sequence[Processor] = ()) -> None:
        penalty = options.repetition_penalty
        penalties = [RepetitionPenaltyLogitsProcessor(float(penalty))] if penalty not in (None, 1) else []
        self.processors: list[Processor] = [*penalties, *first, *options.logits_processors]
        self.filters: list[Processor] = [TopKLogitsWarper(options.top_k)] if options.top_k else []
        if options.top_p is not None and options.top_p < 1:
            self.filters.append(TopPLogitsWarper(options.top_p))

    def choose(self, spots: list[Spot], logits: torch.Tensor) -> torch.Tensor:
        """logits [spots, vocabulary] -> [spots, 2]: the token, and its log-probability.

        A drafted token is accepted exactly when it is the one chosen at its spot.
        """
        logits = logits.float()
        scores = self.process(spots, logits)
        tokens = scores.max(-1).indices
        for i, spot in enumerate(spots):
            if spot.row.temperature:
                tokens[i] = self.sample(spot, self.probabilities(spot, scores[i]))
        logprobs = logits.log_softmax(-1).gather(1, tokens[:, None])
        return torch.cat([tokens[:, None].float(), logprobs], dim=1)

    def process(self, spots: list[Spot], scores: torch.Tensor) -> torch.Tensor:
        """Every spot gets the processors, with its own history: no pads, and no drafts that come after it."""
        if not self.processors:
            return scores
        processed = scores.clone()
        for i, spot in enumerate(spots):
            if spot.row.finish_reason is None:
                history = put([spot.row.tokens + spot.row.draft[: spot.drafted]], scores.device)
                for processor in self.processors:
                    processed[i : i + 1] = processor(history, processed[i : i + 1])
        return processed

    def probabilities(self, spot: Spot, scores: torch.Tensor) -> torch.Tensor:
        scores = (scores - scores.max())[None] / spot.row.temperature
        for keep_best in self.filters:
            scores = keep_best(None, scores)
        return scores[0].softmax(-1)

    def sample(self, spot: Spot, target: torch.Tensor) -> torch.Tensor:
        row, random = spot.row, randomness(spot, "target", target.device)
        if spot.drafted == len(row.draft):
            return draw(target, random)
        token = row.draft[spot.drafted]
        if row.draft_probs:
            draft = row.draft_probs[spot.drafted].to(target.device)
        else:  # a drafter without probabilities was certain
            draft = (torch.arange(len(target), device=target.device) == token).float()
        return accept_or_resample(token, target, draft, random)


def accept_or_resample(token: int, target: torch.Tensor, draft: torch.Tensor, random: torch.Generator) -> torch.Tensor:
    """Keep a drafted token with probability min(1, target / draft); else draw from what the draft undersupplies.

    The result follows `target` exactly, whatever the draft is.
    """
    accepted = torch.rand((), generator=random, device=target.device) * draft[token] < target[token]
    residual = (target - draft).clamp(min=0)
    residual = torch.where(residual.sum() > 0, residual, target)  # equal distributions leave none
    return torch.where(accepted, token, draw(residual, random))


def draw(weights: torch.Tensor, random: torch.Generator) -> torch.Tensor:
    """A race in which every token has a random time, divided by its weight. Rounding rarely changes the winner."""
    times = torch.empty_like(weights).exponential_(generator=random).clamp_(min=1e-30)
    return (weights / times).argmax()


def randomness(spot: Spot, purpose: str, device: torch.device) -> torch.Generator:
    """Random numbers that depend on the row's seed and how far it has come, and so never on its batch-mates."""
    key = f"{spot.row.seed} {len(spot.row.output) + spot.drafted} {purpose}"
    return torch.Generator(device).manual_seed(int.from_bytes(hashlib.blake2b(key.encode(), digest_size=7).digest()))
