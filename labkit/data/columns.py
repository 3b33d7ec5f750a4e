"""Which columns of a table hold the prompts and the answers."""

from labkit.data.reading.options import ANSWER_NAMES, PROMPT_NAMES
from labkit.data.reading.table import Table

# Prompts that come in two halves, as in Alpaca, Dolly, ASDiv and SVAMP, SQuAD, and BoolQ.
HALVES = (
    ("instruction", "input"),
    ("instruction", "context"),
    ("body", "question"),
    ("context", "question"),
    ("passage", "question"),
)
# Tried last, since beside a column of questions they may be mere counts or labels.
DIALOGUE_NAMES = ("turns", "conversations", "conversation")


def prompt_columns(table: Table, given: str | None) -> list[str]:
    way_out = "Name the column of prompts with --prompt-column, or join two, as in --prompt-column body+question."
    if given:
        return [table.column(name, way_out) for name in ([given] if table.has(given) else given.split("+"))]
    if len(table.columns) == 1:
        return table.columns
    for halves in () if table.has("prompt") else HALVES:
        if all(map(table.has, halves)):
            return [table.column(name, way_out) for name in halves]
    return [
        table.guess(PROMPT_NAMES, way_out) or table.guess(DIALOGUE_NAMES, way_out) or table.column("prompt", way_out)
    ]


def answer_column(table: Table, given: str | None) -> str | None:
    way_out = "Name the column of answers with --answer-column."
    if given is None:
        return table.guess(ANSWER_NAMES, way_out)
    return table.column(given, way_out) if given else None
