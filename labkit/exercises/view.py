"""A `Result` as HTML.

Text inherits its colour and every tint is translucent, so light and dark themes both work. GitHub strips styles,
so the structure is plain tables, and a cell that differs is marked by a sign and bold type as well as by colour.
"""

import re
from html import escape
from typing import Any

from labkit.exercises.values import clip, same, show

MAX_SIDE = 24  # a longer list is shown as text, not as a grid
_CODE = "font-family:monospace;color:inherit;background:none"
_CELL = "border:1px solid #8888;padding:2px 6px;min-width:1.4em;text-align:center;font-family:monospace"
_PLAIN = "border:none;background:none;padding:4px 24px 4px 0;text-align:left;vertical-align:top"
_TABLE = "border-collapse:collapse;margin:0;width:auto;table-layout:auto;color:inherit;font-size:inherit"


def render(result: Any) -> str:
    exercise = result.exercise
    sign, colour = {"passed": ("✓", "#009e73"), "failed": ("✗", "#d55e00"), "unsolved": ("○", "#888")}[result.status]
    blocks = [_paragraph(f"<b>{sign} {escape(result.headline)}</b>")]
    if result.case is not None:
        blocks += [_pre(exercise.call_text(result.case)), _comparison(result)]
    if result.yours and (remark := result.yours.remark(result.expected)):
        blocks.append(_paragraph(_prose(remark)))
    if result.yours and result.yours.printed:
        blocks += [_paragraph("Your function printed:"), _pre(clip(result.yours.printed, 1000))]
    if result.mistake:
        blocks.append(_paragraph(f"<b>A common mistake:</b> {_prose(result.mistake)}"))
    if not result.passed:
        blocks += [_details(f"Hint {n}", _paragraph(_prose(hint))) for n, hint in enumerate(exercise.hints, 1)]
    if result.show_solution:
        blocks.append(_details("Compare with our solution" if result.passed else "Solution", _pre(exercise.source)))
    return f'<div style="border-left:4px solid {colour};padding:2px 12px;overflow-x:auto">{"".join(blocks)}</div>'


def _comparison(result: Any) -> str:
    """Yours beside expected, one row for each part of the answer."""
    names, yours, expected = result.exercise.parts, result.yours, result.expected
    if yours is None or yours.error:
        rows = [["", "<b>expected</b>"]]
        rows += [[name, _value(part, part)] for name, part in _split(names, expected) or [("", expected)]]
        raised = _paragraph("Your function raised:") + _pre(yours.error) if yours and yours.error else ""
        return raised + _layout(rows)

    your_parts, expected_parts = _split(names, yours.value), _split(names, expected)
    if not (your_parts and expected_parts):
        your_parts, expected_parts = [("", yours.value)], [("", expected)]
    rows = [["", "<b>yours</b>", "<b>expected</b>"]]
    for (name, your_part), (_, part) in zip(your_parts, expected_parts, strict=True):
        rows.append([name, _value(your_part, part), _value(part, your_part)])
    table = _layout(rows)
    return table + (_paragraph("<small>* differs from the other side</small>") if "*</b>" in table else "")


def _split(names: tuple[str, ...], value: Any) -> list[tuple[str, Any]]:
    """The named parts of an answer, or nothing if it does not have that shape."""
    fits = isinstance(value, list) and len(value) == len(names)
    return list(zip(names, value, strict=True)) if fits else []


def _rows(value: Any) -> list[list[Any]]:
    """A small matrix or list as rows of cells. Anything else has none."""
    if not isinstance(value, list):
        return []
    rows = value if any(isinstance(item, list) for item in value) else [value]
    small = len(rows) <= MAX_SIDE and all(isinstance(row, list) and 0 < len(row) <= MAX_SIDE for row in rows)
    return rows if small and not any(isinstance(cell, list) for row in rows for cell in row) else []


def _value(value: Any, other: Any) -> str:
    """A value, marked where it differs from `other`."""
    rows, other_rows = _rows(value), _rows(other)
    # A grid has no brackets, so 2, [2] and [[2]] would look alike. Sides of different depth are shown as text.
    if not rows or not other_rows or isinstance(value[0], list) != isinstance(other[0], list):
        text = escape(show(value))
        return f'<code style="{_CODE}">{text if same(value, other) else f"<b>{text}*</b>"}</code>'
    other_cells = {(r, c): cell for r, row in enumerate(other_rows) for c, cell in enumerate(row)}
    lines = (
        "".join(
            _cell(cell, (r, c) not in other_cells or not same(cell, other_cells[r, c])) for c, cell in enumerate(row)
        )
        for r, row in enumerate(rows)
    )
    return _table(list(lines))


def _cell(value: Any, differs: bool) -> str:
    text = escape(show(value))
    if differs:
        return f'<td style="{_CELL};background:#e69f0055"><b>{text}*</b></td>'
    return f'<td style="{_CELL};background:{"none" if value == 0 else "#8883"}">{text}</td>'  # shows a mask's shape


def _layout(rows: list[list[str]]) -> str:
    first = 0 if any(row[0] for row in rows) else 1  # the column of names, if there are any
    return _table(["".join(f'<td style="{_PLAIN}">{cell}</td>' for cell in row[first:]) for row in rows])


def _table(rows: list[str]) -> str:
    body = "".join(f'<tr style="background:none">{row}</tr>' for row in rows)
    return f'<table style="{_TABLE}">{body}</table>'


def _paragraph(html: str) -> str:
    return f'<p style="margin:6px 0;max-width:52em">{html}</p>'


def _pre(text: str) -> str:
    style = f"{_CODE};background:#8882;margin:6px 0;padding:6px 8px;white-space:pre-wrap"
    return f'<pre style="{style}">{escape(text)}</pre>'


def _prose(text: str) -> str:
    """Escape a sentence, and set what is between backticks as code."""
    return re.sub(r"`([^`]+)`", rf'<code style="{_CODE}">\1</code>', escape(text))


def _details(summary: str, html: str) -> str:
    return f'<details style="margin:4px 0"><summary style="cursor:pointer">{summary}</summary>{html}</details>'
