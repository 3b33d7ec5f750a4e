"""JSON and JSON Lines. One parser reads both, since each is often saved under the other's name."""

import json
import re
from collections.abc import Iterator
from decimal import Decimal
from typing import Any

from labkit.data.reading.cells import is_chat
from labkit.data.reading.limits import check_columns, check_rows, limited
from labkit.data.reading.options import ReadOptions
from labkit.data.reading.table import Row, Table, fold, listed
from labkit.errors import LabkitError

NOT_SPACE = re.compile(r"\S")


def read_json(name: str, text: str, options: ReadOptions) -> Table:
    values = limited(name, _values(name, text))
    records = _records(name, values[0], options) if len(values) == 1 else values
    check_rows(name, len(records))
    spellings: dict[str, str] = {}  # "Prompt" in one record and "prompt" in the next are one column
    rows = []
    for number, record in enumerate(records, 1):
        fields = record if isinstance(record, dict) else {options.prompt_names[0]: record}
        cells = {spellings.setdefault(fold(key), key): value for key, value in fields.items()}
        if len(cells) < len(fields):
            raise LabkitError(f"{name}, record {number}: two of {listed(fields)} are the same name. Rename one.")
        check_columns(name, len(spellings))
        rows.append(Row(f"record {number}", cells))
    return Table(name, list(spellings.values()) or [options.prompt_names[0]], rows)


def _values(name: str, text: str) -> Iterator[Any]:
    """Each JSON value in the text, in turn."""

    def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if len(dict(pairs)) < len(pairs):  # json would keep the last and lose the rest
            raise LabkitError(f"{name} repeats a key among {listed(key for key, _ in pairs)}. Keep one of each.")
        return dict(pairs)

    # Decimal keeps 1.50 as it was typed; strict=False allows a real tab or line break in a string.
    decoder = json.JSONDecoder(parse_float=Decimal, strict=False, object_pairs_hook=unique)
    position = 0
    while start := NOT_SPACE.search(text, position):
        try:
            value, position = decoder.raw_decode(text, start.start())
        except json.JSONDecodeError as error:
            raise LabkitError(
                f"{name}, line {error.lineno}, column {error.colno}: not valid JSON ({error.msg}). "
                "Correct it, or give another --format."
            ) from None
        except (RecursionError, ValueError, ArithmeticError):
            raise LabkitError(f"{name} nests too deeply or holds too large a number. Simplify it.") from None
        yield value


def _records(name: str, document: Any, options: ReadOptions) -> list[Any]:
    """The records in a file that holds a single value."""
    if isinstance(document, list):
        return [document] if is_chat(document) else document
    if not isinstance(document, dict) or ("turns" in document and isinstance(document["turns"], list)):
        return [document]
    names = set(map(fold, options.prompt_names))
    lists = {key: value for key, value in document.items() if isinstance(value, list) and value and not is_chat(value)}
    prompts = next((value for key, value in document.items() if fold(key) in names), None)
    if isinstance(prompts, dict):  # pandas: {"prompt": {"0": ...}, "answer": {"0": ...}}
        columns = {key: value for key, value in document.items() if isinstance(value, dict)}
        return [{key: column.get(index) for key, column in columns.items()} for index in prompts]
    if prompts is not None and not any(value is prompts for value in lists.values()):
        return [document]  # a single record
    if prompts is not None and not isinstance(prompts[0], dict):  # {"prompt": [...], "answer": [...]}
        check_rows(name, len(prompts))
        if any(len(column) != len(prompts) for column in lists.values()):
            raise LabkitError(f"{name} has lists of different lengths under {listed(lists)}. Make them equal.")
        return [dict(zip(lists, cells, strict=True)) for cells in zip(*lists.values(), strict=True)]
    if len(lists) > 1 and prompts is None:
        raise LabkitError(f"{name} has several lists: {listed(lists)}. Name the prompts' with --prompt-column.")
    return prompts or next(iter(lists.values()), [document])  # {"data": [...]}
