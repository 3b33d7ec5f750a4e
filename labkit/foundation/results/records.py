"""A run as flat dictionaries, which `pandas.DataFrame` and `csv.DictWriter` take as they are."""

from statistics import mean
from typing import Any

from labkit.textbook.passes import Pass

COUNTS = ("tokens_computed", "pad_tokens", "wasted_tokens", "drafted_tokens", "accepted_tokens", "preemptions")


def of_run(run: Any) -> dict[str, Any]:
    waits = [seconds for seconds in run.first_token_seconds() if seconds is not None]
    return {
        **{name: run.environment.get(name) for name in ("model", "dtype", "hardware")},
        "rows": len(run.texts),
        "seconds": run.seconds,
        "tokens_per_second": run.tokens_per_second,
        "first_token_seconds": mean(waits) if waits else None,
        "new_tokens": sum(map(len, run.token_ids)),
        "passes": len(run.trace),
        **{name: getattr(run.trace, name) for name in (*COUNTS, "peak_rows", "peak_cache_bytes")},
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
