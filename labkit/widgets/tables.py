"""The playground's two tables, as HTML: a line for each run, and a line for each row of one run."""

from base64 import b64encode
from collections.abc import Mapping
from html import escape
from typing import Any

from labkit.foundation.notebook import folded, literal, table
from labkit.widgets.controls import RED
from labkit.widgets.history import Entry, History

VERDICTS = {"right": "✓ right", "wrong": f'<b style="color:{RED}">✗</b> <b>wrong</b>', "": ""}
ENDS = {"eos": "", "stop": "", "length": " <i>(cut off)</i>"}
TAIL = 50  # characters of a prompt that show before it is unfolded


def runs_table(history: History) -> str:
    """The newest comes first, so that it is in view."""
    header = ("run", "seconds", "first token (s)", "tokens/s", "cache (MB)", "right answers", "same tokens")
    return scrolling(table(header, map(_run_line, history[::-1], history.records()[::-1])), 150)


def _run_line(entry: Entry, record: dict[str, Any]) -> list[str]:
    accuracy = entry.figures["accuracy"]
    return [
        escape(entry.name) + (f' <b title="{escape(record["lossy"])}">(lossy)</b>' if record["lossy"] else ""),
        *(f"{record[name]:,}" for name in ("seconds", "first token (s)", "tokens/s", "cache (MB)")),
        f"{accuracy.correct:,} of {accuracy.total:,}" if accuracy else "no answers",
        record["agreement"] + (f" (against run {entry.reference.number})" if entry.reference else ""),
    ]


def replies_table(entry: Entry) -> str:
    header = ["row", "prompt", "reply"]
    header += ["expected", "verdict"] if entry.picked.task.answers else []
    header += [f"against run {entry.reference.number}"] if entry.reference else []
    lines = []
    for row, reply in enumerate(entry.replies()):
        line = [str(row), _prompt(reply["prompt"]), literal(reply["text"]) + ENDS.get(reply["finish_reason"], "")]
        if entry.picked.task.answers:
            line += [literal(reply["expected"]), VERDICTS[reply["verdict"]]]
        if entry.reference:
            theirs = literal(entry.reference.run.texts[row])
            line.append("same" if reply["same tokens"] else f"<b>differs:</b> {theirs}")
        lines.append(line)
    return scrolling(table(header, lines), 300)


def _prompt(prompt: Any) -> str:
    """Prompts often begin alike, so a long one is shown by its end."""
    text = prompt if isinstance(prompt, str) else "\n".join(map(_message, prompt))
    if len(text) <= TAIL:
        return literal(text)
    return folded(literal("…" + text[-TAIL:].replace("\n", "↵")), literal(text, 5000))


def _message(message: Any) -> str:
    return f"{message.get('role')}: {message.get('content')}" if isinstance(message, Mapping) else str(message)


def scrolling(content: str, height: int) -> str:
    return f'<div style="max-height:{height}px;overflow:auto" tabindex="0">{content}</div>'


def download(name: str, text: str) -> str:
    data = b64encode(text.encode("utf-8-sig")).decode()
    return f'<a download="{name}" href="data:text/csv;base64,{data}"><u>Download {name}</u></a>'
