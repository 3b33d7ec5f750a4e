"""How a notebook shows a run: its time, its replies and its settings."""

from html import escape
from typing import Any

from labkit.foundation.notebook import folded, literal, table

FIRST_ROWS, MAX_ROWS = 10, 200
MAIN_SETTINGS = ("layout", "cache", "share_prefix", "max_rows", "max_new_tokens")
MAIN_IF_SET = ("draft", "temperature", "stop", "chunk_size", "memory_limit")


def as_html(run: Any) -> str:
    settings = {name: value for name, value in run.settings.items() if name != "kernels"}  # those vary by machine
    main = [name for name in settings if name in MAIN_SETTINGS or (name in MAIN_IF_SET and settings[name])]
    every = table(("option", "in force"), ([escape(name), literal(repr(v), 200)] for name, v in settings.items()))
    summary = ", ".join(f"{name}={settings[name]!r:.40}" for name in main)
    remarks = [*(f"Lossy: {reason}." for reason in run.lossy), *run.notes]
    return "".join(
        [
            f"<div><p>{_headline(run)}</p>",
            _replies(run),
            folded(f"Settings: {literal(summary)}" if summary else "Settings", every),
            *(f"<div>{escape(remark)}</div>" for remark in remarks),
            "</div>",
        ]
    )


def _headline(run: Any) -> str:
    rows, tokens = len(run.texts), sum(map(len, run.token_ids))
    time = f"{run.seconds:,.2f} s" if run.seconds >= 0.1 else f"{run.seconds * 1e3:.1f} ms"
    promise = "lossy" if run.lossy else "exact"
    if run.estimated:
        promise = f"estimated for {run.environment.get('hardware')}, not measured"
    facts = f"{run.environment.get('model')}, {len(run.trace):,} passes, {promise}"
    return f"<b>{rows:,} {'row' if rows == 1 else 'rows'}, {tokens:,} new tokens in {time}</b> ({escape(facts)})"


def _replies(run: Any) -> str:
    def rows(numbers: range) -> str:
        lines = ([str(n), _reply(run, n), str(len(run.token_ids[n])), escape(run.finish_reasons[n])] for n in numbers)
        return table(("row", "reply", "tokens", "ended by"), lines)

    count = len(run.texts)
    if count <= FIRST_ROWS:
        return rows(range(count))
    shown = min(count, MAX_ROWS)
    rest = f"; run.texts has all {count:,}" if count > shown else ""
    return rows(range(FIRST_ROWS)) + folded(f"Rows {FIRST_ROWS} to {shown - 1}{rest}", rows(range(FIRST_ROWS, shown)))


def _reply(run: Any, row: int) -> str:
    if run.texts[row] or run.labels:
        return literal(run.texts[row])
    return "<i>(no text)</i>" if run.estimated else literal(str(run.token_ids[row]))  # there was no tokenizer
