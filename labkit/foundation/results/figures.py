"""A run's figures: as flat dictionaries for `pandas.DataFrame`, as latencies, and against another run."""

import math
from dataclasses import dataclass
from statistics import mean
from typing import Any

import numpy as np

from labkit.errors import LabkitError
from labkit.foundation.option_values import number
from labkit.textbook.passes import Pass
from labkit.textbook.prefix_tree import common_length

COUNTS = ("tokens_computed", "pad_tokens", "wasted_tokens", "drafted_tokens", "accepted_tokens", "preemptions")


def of_run(run: Any) -> dict[str, Any]:
    """The one table of a run's figures. Charts, printed counts and the playground all read it."""
    waits = [seconds for seconds in run.ttft() if seconds is not None]
    return {
        **{name: run.environment.get(name) for name in ("model", "dtype", "hardware")},
        "rows": len(run.texts),
        "seconds": run.seconds,
        "tokens_per_second": run.tokens_per_second,
        "first_token_seconds": mean(waits) if waits else None,
        "new_tokens": sum(map(len, run.token_ids)),
        "passes": len(run.trace),  # those of a draft model and an encoder too
        "target_passes": len(run.trace.of("target")),
        "largest_pass": max((pass_.tokens_computed for pass_ in run.trace), default=0),
        **{name: getattr(run.trace, name) for name in (*COUNTS, "recomputed_tokens", "peak_rows", "peak_cache_bytes")},
        **{name: run.environment.get(name) for name in ("weight_bytes", "quantization")},
        "lossy": bool(run.lossy),
        "estimated": run.estimated,
        **{name: _hashable(value) for name, value in run.settings.items()},
    }


def of_rows(run: Any) -> list[dict[str, Any]]:
    return [
        {
            "row": row,
            "text": run.texts[row],
            "finish_reason": run.finish_reasons[row],
            "prompt_tokens": len(run.prompt_ids[row]),
            "new_tokens": len(run.token_ids[row]),
            "logprob": sum(run.logprobs[row]),
            "arrival": run.arrivals[row],
            "first_token_seconds": times[0] if times else None,
            "last_token_seconds": times[-1] if times else None,
            "ttft": times[0] if times else None,
            "tpot": tpot(times),
            "end_to_end": times[-1] if times else None,
            "estimated": run.estimated,
        }
        for row, times in enumerate(run.token_times())
    ]


def of_pass(number: int, pass_: Pass, estimated: bool) -> dict[str, Any]:
    return {
        "pass": number,
        "kind": pass_.kind,
        "model": pass_.model,
        "rows": len(pass_.rows),
        "tokens_computed": pass_.tokens_computed,
        "pad_tokens": pass_.pad_tokens,
        "new_tokens": sum({feed.row: feed.gained for feed in pass_.feeds}.values()),  # a prompt's beams count once
        "drafted_tokens": sum(len(feed.draft) for feed in pass_.feeds) if pass_.model == "target" else 0,
        "accepted_tokens": sum(feed.accepted for feed in pass_.feeds),
        "preemptions": len(pass_.preempted),
        "cache_tokens": pass_.cache_tokens,
        "cache_bytes": pass_.cache_bytes,
        "started": pass_.started,
        "seconds": pass_.seconds,
        "estimated": estimated,
    }


def _hashable(value: Any) -> Any:
    """pandas cannot group or pivot by a list."""
    return tuple(map(_hashable, value)) if isinstance(value, list) else value


def tpot(times: list[float]) -> float | None:
    """Time per output token: the mean gap after a request's first token, if it has a second."""
    return (times[-1] - times[0]) / (len(times) - 1) if len(times) > 1 else None


@dataclass(frozen=True, repr=False)
class Latency:
    """In seconds. One value in a hundred exceeds a p99."""

    ttft_median: float  # over the requests, as are the next five
    ttft_p99: float
    tpot_median: float
    tpot_p99: float
    end_to_end_median: float
    end_to_end_p99: float
    between_tokens_median: float  # inter-token latency, over all gaps. The tokens of an accepted draft come together
    between_tokens_p99: float
    tokens_per_second: float
    requests_per_second: float
    estimated: bool

    first_token_median = property(lambda self: self.ttft_median)
    first_token_p99 = property(lambda self: self.ttft_p99)

    def __repr__(self) -> str:
        parts = [
            f"{name} {median * 1e3:,.0f} ms (p99 {p99 * 1e3:,.0f} ms)"
            for name, median, p99 in [
                ("median TTFT", self.ttft_median, self.ttft_p99),
                ("TPOT", self.tpot_median, self.tpot_p99),
                ("end to end", self.end_to_end_median, self.end_to_end_p99),
            ]
        ]
        return f"{'; '.join(parts)}; {self.tokens_per_second:,.0f} tokens/s{' (estimated)' if self.estimated else ''}"


def percentiles(token_times: list[list[float]], percent: float) -> dict[str, float]:
    """Of each latency, or 0 where there is none."""
    served = [times for times in token_times if times]
    values: dict[str, Any] = {
        "ttft": [times[0] for times in served],
        "tpot": [each for each in map(tpot, served) if each is not None],
        "end_to_end": [times[-1] for times in served],
        "between_tokens": np.concatenate([np.zeros(0), *map(np.diff, served)]),
    }
    return {name: float(np.percentile(each, percent)) if len(each) else 0.0 for name, each in values.items()}


def summarise(token_times: list[list[float]], seconds: float, estimated: bool) -> Latency:
    return Latency(
        **{f"{name}_median": each for name, each in percentiles(token_times, 50).items()},
        **{f"{name}_p99": each for name, each in percentiles(token_times, 99).items()},
        tokens_per_second=sum(map(len, token_times)) / seconds if seconds else 0.0,
        requests_per_second=sum(map(bool, token_times)) / seconds if seconds else 0.0,
        estimated=estimated,
    )


TARGET = number("a number of seconds, above 0", lambda x: x > 0)


def meets(token_times: list[list[float]], **targets: float | None) -> list[bool]:
    """For each request, whether it was served within all the targets."""
    most = {
        name: math.inf if each in (None, math.inf) else TARGET.checked(name, each) for name, each in targets.items()
    }
    return [
        bool(times)
        and times[0] <= most["ttft"]
        and (tpot(times) or 0) <= most["tpot"]
        and times[-1] <= most["end_to_end"]
        for times in token_times
    ]


ROUNDING = 1e-3  # float32 sums taken in another order move a log-probability by less than this


@dataclass(frozen=True)
class Comparison:
    first_difference: list[int | None]  # per row: the index of the first token that differs
    drift: float  # the largest change in the log-probability of a token that both runs chose after the same text
    shortened: bool = False  # some row agrees only as far as the shorter of the two goes

    @property
    def agreeing(self) -> int:
        return self.first_difference.count(None)

    @property
    def same(self) -> bool:
        return self.agreeing == len(self.first_difference)

    def __repr__(self) -> str:
        text = f"{self.agreeing} of {len(self.first_difference)} rows agree"
        if self.shortened:
            text += " on their common length"
        for row, index in enumerate(self.first_difference):
            if index is not None:
                text += f"; first difference: row {row}, token {index}"
                break
        if self.drift < ROUNDING:  # if rows part, that may only mean that they part at once
            return f"{text}; drift under {ROUNDING}" if self.same else text
        return f"{text}; drift {self.drift:.2g}{'' if self.same else ' where they still agree'}"


def compare(run: Any, reference: Any, may_end_early: bool = False) -> Comparison:
    if not hasattr(reference, "token_ids") or not hasattr(reference, "logprobs"):
        raise LabkitError(f"A run can only be compared with another Run, not with {reference!r:.80}.")
    if len(run.token_ids) != len(reference.token_ids):
        raise LabkitError(
            f"One run has {len(run.token_ids)} rows and the other {len(reference.token_ids)}. "
            "Compare runs of the same prompts."
        )
    differences: list[int | None] = []
    drift, shortened = 0.0, False
    for row, (ours, theirs) in enumerate(zip(run.token_ids, reference.token_ids, strict=True)):
        same = common_length(ours, theirs)
        ends_early = may_end_early and same == min(len(ours), len(theirs)) and ours != theirs
        shortened |= ends_early
        differences.append(None if ours == theirs or ends_early else same)
        pairs = zip(run.logprobs[row][:same], reference.logprobs[row][:same], strict=False)
        drift = max([drift, *(abs(a - b) for a, b in pairs)])
    return Comparison(differences, drift, shortened)
