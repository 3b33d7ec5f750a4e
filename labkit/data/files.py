"""The one reader of a user's own prompts: from a file, an upload or the Hub."""

import ast
import json
import re
from collections import Counter
from dataclasses import replace
from decimal import Decimal
from os import PathLike
from typing import Any

from labkit.data.scoring import is_worked
from labkit.data.sources import read_table
from labkit.data.tables import (
    ANSWER_NAMES,
    PROMPT_NAMES,
    ReadOptions,
    Table,
    TableRow,
    as_text,
    fold,
    is_blank,
    is_chat,
    read_answers,
)
from labkit.data.task import Task
from labkit.errors import LabkitError, unknown

SENTENCE_TOKENS = 32  # a model seldom gives an answer alone
WORKING_TOKENS = 256  # where the answers show their working, the replies will too


def read_prompts(source: str | PathLike[str], **options: Any) -> Task:
    """Read a file, or the Hub data set "hf:owner/name". The options are the fields of `ReadOptions`."""
    chosen = read_options(options)
    return task_of(read_table(source, chosen), chosen)


def read_options(given: dict[str, Any]) -> ReadOptions:
    for name in given.keys() - vars(ReadOptions()):
        raise unknown("option", name, vars(ReadOptions()))
    return ReadOptions(**given)


def task_of(table: Table, options: ReadOptions) -> Task:
    columns, of_answers = prompt_columns(table, options.prompt_column), answer_column(table, options.answer_column)
    # Say which columns were used, and how, so that a wrong guess is seen.
    source = ["prompts from " + " and ".join(map(repr, columns))] if len(table.columns) > 1 else []
    # A bare list of strings, with no name and nothing beside it, could be anything.
    if (source or fold(columns[0]) == "turns") and any(_is_turns(row.cells.get(columns[0])) for row in table.rows):
        table = replace(table, rows=list(map(_first_turn, table.rows)))
        source.append("the first turn of each")
    recorded = any(is_sharegpt(row.cells.get(columns[0])) for row in table.rows)
    source += ["each up to its last question"] if recorded else []

    rows, prompts, skipped = [], [], Counter(table.skipped)
    for row in table.rows:
        where = f"{table.name}, {row.place}"
        if prompt := _prompt(row, columns, where):
            rows.append(row)
            prompts.append(prompt)
        elif options.skip_empty or recorded:  # ShareGPT has conversations that are empty, or all replies
            skipped["empty prompt"] += 1
        else:
            raise LabkitError(f"{where}: the prompt is empty. Fill it in, or leave such rows out with --skip-empty.")
    if not prompts:
        raise LabkitError(f"{table.name} holds no prompts. Add at least one.")

    answers = read_answers(table, rows, of_answers, options.decimal) if of_answers else []
    source += [f"answers from {of_answers!r}"] if any(answers) else []
    task = Task(table.name, prompts, answers if any(answers) else None, ", ".join(source + table.notes), dict(skipped))
    return replace(task, max_new_tokens=WORKING_TOKENS if any(map(is_worked, answers)) else SENTENCE_TOKENS)


def _prompt(row: TableRow, columns: list[str], where: str) -> Any:
    parts = [as_prompt(row.cells[column], where) for column in columns if not is_blank(row.cells.get(column))]
    if len(parts) == 1:
        return parts[0]
    texts = [part for part in parts if isinstance(part, str)]
    if len(texts) < len(parts):
        raise LabkitError(f"{where}: a chat cannot be joined to another column. Name one with --prompt-column.")
    # A word problem's question ends its paragraph, and sometimes its sentence.
    return " ".join(map(str.strip, texts)) if fold(columns[0]) == "body" else "\n\n".join(texts)


def _is_turns(cell: Any) -> bool:
    return isinstance(cell, list) and bool(cell) and all(isinstance(turn, str) for turn in cell)


def _first_turn(row: TableRow) -> TableRow:
    """MT-Bench's later turns refer to a reply that does not exist yet. Its references are by turn too."""
    return replace(row, cells={name: cell[0] if _is_turns(cell) else cell for name, cell in row.cells.items()})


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


Chat = list[dict[str, Any]]

SHAREGPT_ROLES = {"human": "user", **dict.fromkeys(("gpt", "chatgpt", "bard", "bing"), "assistant")}
WRITTEN_CHAT = re.compile(r"""\s*\[\s*\{\s*["']""")


def as_prompt(cell: Any, where: str) -> str | Chat:
    """A prompt keeps its spaces, because they change its tokens. A conversation in which nobody asks is empty."""
    cell = _written_chat(cell) or cell
    if isinstance(cell, list | dict | bytes) and not is_chat(cell):
        raise LabkitError(
            f"{where}: the prompt is neither text nor a chat (a list of messages, each with a role and content). "
            "Correct it, or choose another --prompt-column."
        )
    try:
        as_text(cell).encode()
    except UnicodeEncodeError:  # JSON can spell half of an emoji, which no tokenizer accepts
        raise LabkitError(f"{where}: the prompt holds half of a \\u escape pair. Complete or remove it.") from None
    if not is_chat(cell):
        return as_text(cell)
    return _from_sharegpt(cell) if is_sharegpt(cell) else _with_floats(cell)


def is_sharegpt(cell: Any) -> bool:
    return is_chat(cell) and not all("role" in message for message in cell)


def _from_sharegpt(conversation: Chat) -> Chat:
    """It records the last reply too. That is what the model is asked for, so it is left out."""
    chat = [{"role": SHAREGPT_ROLES.get(turn["from"], turn["from"]), "content": turn["value"]} for turn in conversation]
    while chat and chat[-1]["role"] != "user":
        chat.pop()
    return chat


def _written_chat(cell: Any) -> Chat | None:
    """A spreadsheet's cell can hold a chat only as text: JSON, or the Python that pandas writes."""
    if not isinstance(cell, str) or not WRITTEN_CHAT.match(cell):
        return None
    for parse in (json.loads, ast.literal_eval):
        try:
            value = parse(cell.strip())
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            continue
        return value if is_chat(value) else None
    return None


def _with_floats(value: Any) -> Any:
    """The JSON reader keeps 1.50 as it was typed, but a template needs a tool's arguments as ordinary numbers."""
    if isinstance(value, dict):
        return {key: _with_floats(part) for key, part in value.items()}
    if isinstance(value, list):
        return [_with_floats(part) for part in value]
    return float(value) if isinstance(value, Decimal) else value
