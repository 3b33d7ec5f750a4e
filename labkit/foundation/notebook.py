"""Pieces of HTML for a notebook, and the notice of a long wait.

Text stays text, and colours are inherited, so that a dark theme works too.
"""

import os
import sys
from base64 import b64encode
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from html import escape
from typing import Any

UPLOAD_MEGABYTES = 200  # what `labkit lab` lets through. Jupyter's own limit is 10
CELL = "padding:3px 8px;text-align:left;vertical-align:top;border-bottom:1px solid #8884"


def literal(text: str, limit: int = 2000) -> str:
    """A prompt or a reply, with its spaces and line breaks."""
    if not text:
        return "<i>(empty)</i>"
    more = f"<i>… and {len(text) - limit:,} more characters</i>" if len(text) > limit else ""
    # JupyterLab looks for formulas between dollar signs everywhere but in code.
    style = "white-space:pre-wrap;overflow-wrap:anywhere;background:none;color:inherit;padding:0;font-size:inherit"
    return f'<code style="{style}">{escape(text[:limit])}</code>{more}'


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """The header is text, and the cells are HTML."""
    head = "".join(f'<th style="{CELL};white-space:nowrap">{escape(name)}</th>' for name in header)
    body = "".join("<tr>" + "".join(f'<td style="{CELL}">{cell}</td>' for cell in row) + "</tr>" for row in rows)
    style = "border-collapse:collapse;margin:0;line-height:1.3;font-size:13px;table-layout:auto;color:inherit"
    return f'<table style="{style}"><thead><tr>{head}</tr></thead><tbody>{body}</tbody></table>'


def folded(summary: str, content: str) -> str:
    """Both are HTML."""
    return f'<details><summary style="cursor:pointer">{summary}</summary>{content}</details>'


def download(name: str, content: bytes) -> str:
    address = f"data:application/octet-stream;base64,{b64encode(content).decode()}"
    return f'<a download="{name}" href="{address}"><u>Download {name}</u></a>'


def jupyter_kernel() -> Any:
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    kernel = getattr(shell, "kernel", None)
    return kernel if hasattr(kernel, "get_parent") else None


@contextmanager
def notice(text: str) -> Iterator[None]:
    """Say what a long wait is for, in a line that goes away afterwards. LABKIT_QUIET=1 turns it off."""
    if os.environ.get("LABKIT_QUIET"):
        yield
    elif jupyter_kernel():
        shown = sys.modules["IPython"].display.display({"text/plain": text}, raw=True, display_id=True)
        try:
            yield
        finally:
            shown.update({"text/plain": ""}, raw=True)
    else:
        print(text, end="\r" if sys.stderr.isatty() else "\n", file=sys.stderr, flush=True)
        try:
            yield
        finally:
            if sys.stderr.isatty():
                print(" " * len(text), end="\r", file=sys.stderr, flush=True)
