"""A stand-in for a GPU, on a CPU: the code takes a card's branches, with real values, and a card's refusals.

    with stand_in("T4") as gpu:
        model = labkit.load()  # Model(SmolLM2-135M-Instruct, cuda, float16)
    gpu.counts  # what ran: attention kernels, graphs, waits

    python -m tests.support.stand_in T4 labkit run MODEL FILE

It shows nothing of a card's speed, its kernels' own rounding and bugs, or its memory running out. It has one card and
one thread, and torch.compile does nothing on it.
"""

from tests.support.stand_in.cards import CARDS, Card
from tests.support.stand_in.patches import stand_in

__all__ = ["CARDS", "Card", "stand_in"]
