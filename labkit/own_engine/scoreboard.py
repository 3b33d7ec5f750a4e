"""Engines on one workload: their time, beside the passes and the tokens that explain it."""

from collections.abc import Sequence
from typing import NamedTuple

from matplotlib.ticker import MaxNLocator

from labkit.plots.style import BLUE, GREEN, GREY, INK, RED, Picture, fill, legend, tidy

LOOKS = {"yours": (GREEN, ""), "ours": (BLUE, "//"), "rival": (GREY, ".."), "slower": (RED, "xxx")}
MEANINGS = {
    "yours": "your code",
    "ours": "ours, standing in",
    "rival": "for comparison",
    "slower": "slower than the line above",
}


class Standing(NamedTuple):
    name: str
    owner: str  # "yours", "ours" or "rival"; the first two are each compared with the entry before
    seconds: float
    passes: int
    tokens: int
    is_exact: bool


class Scoreboard(Picture):
    def __init__(self, entries: Sequence[Standing]) -> None:
        super().__init__(1.25 + 0.3 * len(entries))
        self.entries = list(entries)
        time, passes, tokens = self.subplots(1, 3, sharey=True, width_ratios=(2, 1, 1))
        used = set()
        for place, entry in enumerate(entries):
            before = entries[place - 1] if place and entry.owner != "rival" else entry
            timing = "slower" if entry.seconds > before.seconds else entry.owner
            used |= {timing, entry.owner}
            for axes, value, label, look in (
                (time, entry.seconds, f"{entry.seconds:.2f}{_change(before, entry)}", timing),
                (passes, entry.passes, f"{entry.passes:,}", entry.owner),
                (tokens, entry.tokens, f"{entry.tokens:,}", entry.owner),
            ):
                axes.bar_label(axes.barh(place, value, 0.65, **fill(*LOOKS[look])), [label], padding=3, fontsize=9)
        for axes, title, unit in (
            (time, "Time", "seconds"),
            (passes, "Passes", ""),
            (tokens, "Tokens fed", "with pads"),
        ):
            tidy(axes, title, unit)
            axes.set_xlim(0, axes.get_xlim()[1] * (1.6 if axes is time and len(entries) < 3 else 1.3))
            axes.xaxis.set_major_locator(MaxNLocator(4, integer=axes is not time))
        names = [entry.name + ("" if entry.is_exact else "\n(other tokens!)") for entry in entries]
        time.set_yticks(range(len(entries)), names, color=INK)
        time.set_ylim(len(entries) - 0.5, -0.5)
        legend(self, {MEANINGS[name]: look for name, look in LOOKS.items() if name in used})

    def __repr__(self) -> str:
        """The counts, which are the same on every machine."""
        lines = []
        for entry in self.entries:
            warning = "" if entry.is_exact else "; other tokens!"
            lines.append(f"{entry.name}: {entry.passes} passes, {entry.tokens:,} tokens fed{warning}")
        return "\n".join(lines)


def _change(before: Standing, entry: Standing) -> str:
    if before is entry:
        return ""
    if entry.seconds > before.seconds:
        return f" ({entry.seconds / before.seconds:.2f}× slower)"
    return f" ({before.seconds / entry.seconds:.2f}× faster)"
