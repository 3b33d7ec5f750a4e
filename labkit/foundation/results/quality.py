"""What `labkit.quality` found, and how sure it is."""

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np

RESAMPLES = 1000
BLOCK, FEWEST_BLOCKS = 32, 20  # neighbouring tokens are alike, so they are drawn again in blocks
Interval = tuple[float, float]


@dataclass(repr=False)
class Quality:
    """Each list has an entry for every scored token, of all the texts in turn. Without a reference, some are empty."""

    logprobs: list[float] = field(default_factory=list)
    reference_logprobs: list[float] = field(default_factory=list)
    divergences: list[float] = field(default_factory=list)  # KL(reference ‖ model), in nats
    agreements: list[bool] = field(default_factory=list)  # whether the two have the same likeliest token
    lossy: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    @property
    def tokens(self) -> int:
        return len(self.logprobs)

    @property
    def perplexity(self) -> float:
        return _exp(-np.mean(self.logprobs))

    @property
    def kl(self) -> float | None:
        return float(np.mean(self.divergences)) if self.divergences else None

    @property
    def top1(self) -> float | None:
        return float(np.mean(self.agreements)) if self.agreements else None

    @property
    def perplexity_ratio(self) -> float | None:
        """The model's over the reference's. Both meet the same hard tokens, so its interval is far narrower."""
        return _exp(np.mean(self._losses())) if self.reference_logprobs else None

    @property
    def drift(self) -> float | None:
        """The largest change in the log-probability of the same token after the same text, as in `Run.compare`."""
        return float(np.abs(self._losses()).max()) if self.reference_logprobs else None

    @property
    def intervals(self) -> dict[str, Interval]:
        """95% intervals, by the figure's name: where it would lie on more text of the same kind."""
        low, high = _interval(-np.array(self.logprobs))
        found = {"perplexity": (_exp(low), _exp(high))}
        if self.reference_logprobs:
            low, high = _interval(self._losses())
            found |= {"perplexity_ratio": (_exp(low), _exp(high)), "kl": _interval(self.divergences)}
            low, high = _interval(self.agreements)
            unseen = min(3 / self.tokens, 1)  # so often can a thing happen that was never seen
            found["top1"] = (min(low, 1 - unseen), max(high, unseen))
        return found

    def record(self) -> dict[str, Any]:
        """One line for `pandas.DataFrame`."""
        figures = {"tokens": self.tokens, "lossy": bool(self.lossy), "drift": self.drift}
        for name, (low, high) in self.intervals.items():
            figures |= {name: getattr(self, name), f"{name}_low": low, f"{name}_high": high}
        return figures

    def _losses(self) -> np.ndarray:
        own, theirs = np.array(self.logprobs), np.array(self.reference_logprobs)
        return np.subtract(theirs, own, out=np.zeros_like(own), where=theirs != own)  # both may ban a token

    def __repr__(self) -> str:
        shown = {"perplexity": ("perplexity", ",.1f"), "kl": ("KL", ".2g"), "top1": ("top-1 agreement", ".0%")}
        intervals, parts = self.intervals, []
        for name, (words, form) in shown.items():
            if name in intervals:
                value, low, high = (format(each, form) for each in (getattr(self, name), *intervals[name]))
                parts.append(f"{words} {value} ({low} to {high})")
        return f"Quality({', '.join(parts)}; {self.tokens:,} tokens, 95% intervals)"


def _exp(value: Any) -> float:
    return math.inf if value > 700 else math.exp(value)


def _interval(values: Any) -> Interval:
    """Of their mean, by the bootstrap: draw blocks of them again, and see how far the mean wanders."""
    starts = np.arange(0, len(values), np.clip(len(values) // FEWEST_BLOCKS, 1, BLOCK))
    sums, counts = np.add.reduceat(np.asarray(values, float), starts), np.diff(starts, append=len(values))
    random = np.random.default_rng(0)
    draws = (random.integers(len(sums), size=len(sums)) for _ in range(RESAMPLES))
    means = sorted(sums[drawn].sum() / counts[drawn].sum() for drawn in draws)
    return float(means[RESAMPLES // 40]), float(means[-1 - RESAMPLES // 40])
