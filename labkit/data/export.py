"""Write results as CSV that is safe to open in a spreadsheet."""

import csv
import io
import json
import re
from collections.abc import Mapping, Sequence
from numbers import Number
from typing import Any

FORMULA_START = re.compile(r"[\t\r]|\s*[-+=@＝＋－＠]")
SIGNED_NUMBER = re.compile(r" *[-+](\d+(\.\d*)?|\.\d+)([eE][-+]?\d+)? *")


def write_csv(rows: Sequence[Mapping[str, Any]]) -> str:
    """The rows as CSV text, under a header of all their keys. Chats and other lists are written as JSON."""
    if not rows:
        return ""
    columns = list(dict.fromkeys(column for row in rows for column in row))
    text = io.StringIO()
    # Quote all text, so that a spreadsheet which splits at semicolons is less apt to find a formula inside a cell.
    writer = csv.writer(text, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n")
    writer.writerow(map(_cell, columns))
    writer.writerows([_cell(row.get(column)) for column in columns] for row in rows)
    return text.getvalue()


def _cell(value: object) -> object:
    if value is None or isinstance(value, Number):
        return value
    text = json.dumps(value, ensure_ascii=False) if isinstance(value, list | tuple | dict) else str(value)
    # Quotes do not stop a spreadsheet from running "=1+1"; a leading apostrophe does. "-5" is only a number.
    return "'" + text if FORMULA_START.match(text) and not SIGNED_NUMBER.fullmatch(text) else text
