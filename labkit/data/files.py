"""The one reader of a user's own prompts: from a file, an upload or the Hub."""

from collections import Counter
from dataclasses import replace
from os import PathLike
from typing import Any

from labkit.data.chats import as_prompt, is_sharegpt
from labkit.data.columns import answer_column, prompt_columns
from labkit.data.reading.cells import is_blank
from labkit.data.reading.decimals import read_answers
from labkit.data.reading.options import ReadOptions
from labkit.data.reading.sources import parse_table, read_table
from labkit.data.reading.table import Row, Table, fold
from labkit.data.scoring import is_worked
from labkit.data.task import Task
from labkit.errors import LabkitError

WORKING_TOKENS = 256  # where the answers show their working, the replies will too


def read_prompts(source: str | PathLike[str], **options: Any) -> Task:
    """Read a file, or the Hub data set "hf:owner/name". The options are the fields of `ReadOptions`."""
    chosen = ReadOptions.from_keywords(options)
    return _task(read_table(source, chosen), chosen)


def read_upload(name: str, content: bytes | memoryview, **options: Any) -> Task:
    """Read a file that is already in memory, as an upload widget gives it."""
    chosen = ReadOptions.from_keywords(options)
    return _task(parse_table(name, bytes(content), chosen), chosen)


def _task(table: Table, options: ReadOptions) -> Task:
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
    return replace(task, max_new_tokens=WORKING_TOKENS) if any(map(is_worked, answers)) else task


def _prompt(row: Row, columns: list[str], where: str) -> Any:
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


def _first_turn(row: Row) -> Row:
    """MT-Bench's later turns refer to a reply that does not exist yet. Its references are by turn too."""
    return replace(row, cells={name: cell[0] if _is_turns(cell) else cell for name, cell in row.cells.items()})
