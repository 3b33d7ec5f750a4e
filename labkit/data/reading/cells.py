"""One cell, of whatever type its format gave it."""

import datetime
import json
import math
from typing import Any


def is_blank(cell: object) -> bool:
    if isinstance(cell, str):
        return not cell.strip()
    return cell is None or cell == [] or (isinstance(cell, float) and math.isnan(cell))


def as_text(cell: object) -> str:
    if isinstance(cell, str):
        return cell
    if is_blank(cell):
        return ""
    if isinstance(cell, float):
        return f"{cell:.15g}"  # as a spreadsheet shows it: 51.0 is "51", and 0.1 + 0.2 is "0.3"
    if isinstance(cell, datetime.datetime) and cell.time() == datetime.time():
        return cell.date().isoformat()
    if isinstance(cell, list | dict):
        return json.dumps(cell, ensure_ascii=False, default=str)
    return str(cell)


def is_chat(cell: Any) -> bool:
    """A list of messages, spelt as transformers or as ShareGPT spells them."""
    if not isinstance(cell, list) or not cell or not all(isinstance(message, dict) for message in cell):
        return False
    return all(map(_is_message, cell)) or all(isinstance(turn.get("from"), str) and "value" in turn for turn in cell)


def _is_message(message: dict[str, Any]) -> bool:
    says_something = isinstance(message.get("content"), str | list) or bool(message.get("tool_calls"))
    return isinstance(message.get("role"), str) and says_something
