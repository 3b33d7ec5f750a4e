"""The textbook's sampling, penalties and check of a draft, for all the spots of a pass at once."""

import secrets
from collections.abc import Sequence

import numpy as np
import torch
from transformers import RepetitionPenaltyLogitsProcessor

from labkit.foundation.inputs.whisper import Suppression
from labkit.textbook.device import put
from labkit.textbook.row import Processor, Spot
from labkit.textbook.sampling import race, randomness, uniform
from labkit.textbook.speculation.check import SpeculativeSampler

STEPS = 2**31 - 1  # between 0 and 1, in the random numbers that a device makes


class BatchSampler(SpeculativeSampler):
    def __init__(self, filters: Sequence[Processor], own: Sequence[Processor], seeded: bool) -> None:
        """`own` are labkit's processors, with which every row's list begins. The user's still get a row at a time."""
        super().__init__(filters)
        self.own, self.seeded = own, seeded

    def process(self, spots: list[Spot], scores: torch.Tensor, skip: int = 0) -> torch.Tensor:
        lengths = [len(row.tokens) + drafted for row, drafted in spots]
        for processor in self.own:
            if isinstance(processor, Suppression):
                scores = processor.for_all(put(lengths, scores.device), scores)
                continue
            assert isinstance(processor, RepetitionPenaltyLogitsProcessor)
            history = np.empty((len(spots), max(lengths)), np.int64)
            for line, (row, drafted), length in zip(history, spots, lengths, strict=True):
                # A token is penalised once however often it occurs, so a short row is filled up with one of its own.
                line[:length], line[length:] = row.tokens + row.draft[:drafted], row.tokens[0]
            scores = processor(put(history, scores.device), scores)  # type: ignore[arg-type]
        return super().process(spots, scores, skip=len(self.own))

    def choose(self, spots: list[Spot], scores: torch.Tensor) -> torch.Tensor:
        if not any(row.temperature for row, _ in spots):
            return scores.argmax(-1)
        weights = self.distributions(spots, scores)
        chance, chances = self.chances(spots, "target", weights)
        guesses = [row.draft[drafted] if drafted < len(row.draft) else -1 for row, drafted in spots]
        if max(guesses) < 0:
            return self.unless_greedy(spots, scores, race(weights, chances))
        tokens, draft = put(guesses, scores.device), self.draft_distributions(spots, guesses, weights)
        at = tokens.clamp(min=0)[:, None]
        accepted = (chance * draft.gather(1, at)[:, 0] < weights.gather(1, at)[:, 0]) & (tokens >= 0)
        residual = (weights - draft).clamp_(min=0)
        residual = torch.where(residual.sum(-1, keepdim=True) > 0, residual, weights)
        return self.unless_greedy(spots, scores, torch.where(accepted, tokens, race(residual, chances)))

    def guess(self, spots: list[Spot], scores: torch.Tensor) -> torch.Tensor:
        if not any(row.temperature for row, _ in spots):
            return scores.argmax(-1)
        weights = self.distributions(spots, scores).nan_to_num_(1 / scores.shape[1])
        for (row, _), own in zip(spots, weights.unbind(), strict=True):
            row.draft_probs.append(own)
        _, chances = self.chances(spots, "draft", weights)
        return self.unless_greedy(spots, scores, race(weights, chances))

    def distributions(self, spots: list[Spot], scores: torch.Tensor) -> torch.Tensor:
        temperatures = put([[row.temperature or 1.0] for row, _ in spots], scores.device, torch.float32)
        scores = (scores - scores.amax(-1, keepdim=True)).div_(temperatures)
        for keep_the_best in self.filters:
            scores = keep_the_best(None, scores)
        return scores.softmax(-1)

    def draft_distributions(self, spots: list[Spot], guesses: list[int], like: torch.Tensor) -> torch.Tensor:
        """Zeros where there is no guess to check, so that the residual is the target's own distribution."""
        if not any(row.draft_probs for row, _ in spots):  # a drafter without probabilities was certain
            return (torch.arange(like.shape[1], device=like.device) == put(guesses, like.device)[:, None]).float()
        known = next(row.draft_probs[0] for row, _ in spots if row.draft_probs)
        nothing = torch.zeros_like(known)
        lines = [row.draft_probs[n] if n < len(row.draft_probs) else nothing for row, n in spots]
        return torch.stack(lines).to(like.device)

    def chances(self, spots: list[Spot], purpose: str, like: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Uniform numbers: [spots] to check a guess with, and [spots, vocabulary] for the race."""
        shape = len(spots), 1 + like.shape[1]
        if self.seeded:  # the textbook's own numbers, in its order. The host makes them a row at a time, which is slow
            numbers = torch.zeros(shape, device="cpu")
            for index, spot in enumerate(spots):
                if spot.row.temperature:
                    random = randomness(spot, purpose)
                    if purpose == "target" and spot.drafted < len(spot.row.draft):
                        numbers[index, 0] = torch.rand((), generator=random, device="cpu")
                    numbers[index, 1:] = uniform(like.shape[1], random)
            numbers = put(numbers, like.device, torch.float32)
        else:  # nobody can ask for these again, so the device makes them all at once. None is 0: see `uniform`
            random = torch.Generator(like.device)
            random.manual_seed(secrets.randbits(63))
            numbers = torch.randint(1, STEPS, shape, generator=random, dtype=torch.int32, device=like.device) / STEPS
        return numbers[:, 0], numbers[:, 1:]

    def unless_greedy(self, spots: list[Spot], scores: torch.Tensor, drawn: torch.Tensor) -> torch.Tensor:
        samples = [row.temperature > 0 for row, _ in spots]
        return drawn if all(samples) else torch.where(put(samples, scores.device, torch.bool), drawn, scores.argmax(-1))
