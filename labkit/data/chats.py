"""A cell of a file as a prompt: text, or the same chat that Python would pass."""

import ast
import json
import re
from decimal import Decimal
from typing import Any

from labkit.data.reading.cells import as_text, is_chat
from labkit.errors import LabkitError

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
