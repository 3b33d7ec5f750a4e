"""The check of a draft when tokens are sampled.

There is then no single right token to compare a guess with. `accept_or_resample` keeps or replaces
the guess, in such a way that the result follows the target's probabilities exactly. The loop then
treats that result as it would a greedy choice: a guess is accepted if it is the token that was
chosen.
"""

import torch

from labkit.textbook.row import Spot
from labkit.textbook.sampling import Sampler, draw, randomness


def accept_or_resample(
    token: int, target: torch.Tensor, draft: torch.Tensor, random: torch.Generator
) -> torch.Tensor:
    """Keep a drafted token with probability min(1, target / draft). Both are [vocabulary].

    That gives each token the smaller of its two probabilities. The rest of the time, draw from what
    the draft offers too rarely. Together, that is `target`, whatever the draft is.
    """
    chance = torch.rand((), generator=random, device=random.device)
    accepted = chance * draft[token] < target[token]
    residual = (target - draft).clamp(min=0)
    residual = torch.where(residual.sum() > 0, residual, target)  # equal distributions leave none
    return torch.where(accepted, token, draw(residual, random))


class SpeculativeSampler(Sampler):
    def guess(self, spots: list[Spot], scores: torch.Tensor) -> torch.Tensor:
        """A draft model's scores [spots, vocabulary] -> guesses [spots]. Their odds are kept."""
        tokens = scores.max(-1).indices
        for index, spot in enumerate(spots):
            if spot.row.temperature:
                probabilities = self.probabilities(spot, scores[index])
                # NaN if the processors allow only tokens that the draft lacks: any guess will do.
                probabilities = probabilities.nan_to_num(1 / len(probabilities))
                spot.row.draft_probs.append(probabilities)
                tokens[index] = draw(probabilities, randomness(spot, "draft"))
        return tokens

    def sample(self, spot: Spot, probabilities: torch.Tensor) -> torch.Tensor:
        row, drafted = spot
        if drafted == len(row.draft):  # after the last guess, there is nothing to check
            return super().sample(spot, probabilities)
        token, device = row.draft[drafted], probabilities.device
        if row.draft_probs:
            draft = row.draft_probs[drafted].to(device)
        else:  # a drafter without probabilities was certain
            draft = (torch.arange(len(probabilities), device=device) == token).float()
        return accept_or_resample(token, probabilities, draft, randomness(spot, "target"))
