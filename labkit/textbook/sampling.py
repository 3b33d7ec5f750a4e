"""Sampling: draw each token at random, by the model's probabilities, instead of taking the best.

A seeded row gets the same tokens in any batch, because its random numbers depend only on its seed
and on how far it has come. They come from the CPU, since a GPU's generator gives other numbers for
the same seed. Logits processors, which edit the scores first, see the row's own history and no
pads.
"""

import hashlib
from collections.abc import Sequence

import torch

from labkit.textbook.device import put
from labkit.textbook.row import Processor, Spot


class Sampler:
    def __init__(self, filters: Sequence[Processor]) -> None:
        self.filters = filters  # top-k and top-p, which cut the unlikely tokens off

    def process(self, spots: list[Spot], scores: torch.Tensor, skip: int = 0) -> torch.Tensor:
        """scores [spots, vocabulary] -> the same, after each row's processors from `skip` on."""
        if not any(spot.row.processors[skip:] for spot in spots):
            return scores
        processed = scores.clone()
        for index, (row, drafted) in enumerate(spots):
            if row.finish_reason:
                continue
            history = put([row.tokens + row.draft[:drafted]], scores.device)
            for processor in row.processors[skip:]:
                processed[index : index + 1] = processor(history, processed[index : index + 1])
        return processed

    def choose(self, spots: list[Spot], scores: torch.Tensor) -> torch.Tensor:
        """scores [spots, vocabulary] -> tokens [spots]. A temperature of 0 takes the best."""
        tokens = scores.max(-1).indices
        for index, spot in enumerate(spots):
            if spot.row.temperature:
                tokens[index] = self.sample(spot, self.probabilities(spot, scores[index]))
        return tokens

    def probabilities(self, spot: Spot, scores: torch.Tensor) -> torch.Tensor:
        """[vocabulary] -> [vocabulary]"""
        scores = (scores - scores.max())[None] / spot.row.temperature
        for keep_the_best in self.filters:
            scores = keep_the_best(None, scores)
        return scores[0].softmax(-1)

    def sample(self, spot: Spot, probabilities: torch.Tensor) -> torch.Tensor:
        return draw(probabilities, randomness(spot, "target"))


def draw(weights: torch.Tensor, random: torch.Generator) -> torch.Tensor:
    """weights [vocabulary] -> a token, with a chance in proportion to its weight."""
    return race(weights, put(uniform(len(weights), random), weights.device, torch.float32))


def race(weights: torch.Tensor, chances: torch.Tensor) -> torch.Tensor:
    """Each token gets a random time, divided by its weight. Rounding rarely changes the winner."""
    times = -torch.log1p(-chances)  # from uniform numbers to exponential ones
    return (weights / times.clamp(1e-30, 1e2)).argmax(-1)


def uniform(count: int, random: torch.Generator) -> torch.Tensor:
    """In float32, one in 17 million would be 0, and its token would win with any weight."""
    return torch.rand(count, generator=random, dtype=torch.float64, device=random.device)


def randomness(spot: Spot, purpose: str) -> torch.Generator:
    return torch.Generator("cpu").manual_seed(seed_of(spot, purpose))


def seed_of(spot: Spot, purpose: str) -> int:
    key = f"{spot.row.seed} {len(spot.row.output) + spot.drafted} {purpose}"
    return int.from_bytes(hashlib.blake2b(key.encode(), digest_size=7).digest())
