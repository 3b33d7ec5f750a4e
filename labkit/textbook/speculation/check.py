"""The check of a draft when tokens are sampled.

There is then no single right token to compare a guess with. `accept_or_resample` keeps or replaces
the guess, in such a way that the result follows the target's probabilities exactly. The loop then
treats that result as it would a greedy choice: a guess is accepted if it is the token that was
chosen.
"""

import torch

from labkit.textbook.device import put
from labkit.textbook.row import SamplePoint
from labkit.textbook.sampling import Sampler, draw

NO_GUESS = -1


def accept_or_resample(
    guesses: torch.Tensor,  # [points]
    target: torch.Tensor,  # [points, vocabulary]: the target's probabilities
    draft: torch.Tensor,  # and the draft's, which are all 0 where there is no guess
    chances: torch.Tensor,  # [points]: random numbers from 0 to 1
    noise: torch.Tensor,  # more of them, for `draw`
) -> torch.Tensor:
    """Keep a guess with probability min(1, target / draft).

    That gives each token the smaller of its two probabilities. The rest of the time, draw from
    max(0, target - draft). Together, that is `target`, whatever the draft is.
    """
    column = guesses.clamp(min=0)[:, None]
    target_chance, draft_chance = target.gather(1, column)[:, 0], draft.gather(1, column)[:, 0]
    accepted = (chances * draft_chance < target_chance) & (guesses != NO_GUESS)
    residual = (target - draft).clamp(min=0)
    # Equal distributions leave no residual.
    residual = torch.where(residual.sum(-1, keepdim=True) > 0, residual, target)
    return torch.where(accepted, guesses, draw(residual, noise))


class SpeculativeSampler(Sampler):
    """The target's sampler, when there is a draft."""

    def sample(self, points: list[SamplePoint], probabilities: torch.Tensor) -> torch.Tensor:
        device, vocabulary = probabilities.device, probabilities.shape[1]
        guesses = put([NO_GUESS if each.guess is None else each.guess for each in points], device)
        if known := [row.draft_probs[0] for row, _ in points if row.draft_probs]:
            zeros = torch.zeros_like(known[0])
            lines = [row.draft_probs[n] if n < len(row.draft_probs) else zeros for row, n in points]
            draft = torch.stack(lines).to(device)
        else:  # a drafter without probabilities was certain
            draft = (torch.arange(vocabulary, device=device) == guesses[:, None]).float()
        chances, noise = self.uniform(points, "target", probabilities)
        return accept_or_resample(guesses, probabilities, draft, chances, noise)


class DraftSampler(Sampler):
    """A draft model's sampler. It keeps the probabilities of its guesses, for the check."""

    def sample(self, points: list[SamplePoint], probabilities: torch.Tensor) -> torch.Tensor:
        # NaN if the processors allow only tokens that the draft lacks: any guess will do.
        probabilities = probabilities.nan_to_num(1 / probabilities.shape[1])
        for point, line in zip(points, probabilities.unbind(), strict=True):
            point.row.draft_probs.append(line)
        _, noise = self.uniform(points, "draft", probabilities)
        return draw(probabilities, noise)
