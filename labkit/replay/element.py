"""The player as an HTML element. The site needs it too, so this file imports no library."""

import hashlib
import json
import re
from functools import cache
from pathlib import Path
from typing import Any

FOLDER = Path(__file__).parent
MODULES = ("dom", "trace", "requests", "pass", "cache", "pointer", "player")  # each imports only earlier ones


@cache
def _source() -> str:
    """The modules as one script: a single file cannot import."""
    code = "".join((FOLDER / f"{name}.js").read_text(encoding="utf-8") for name in MODULES)
    style = (FOLDER / "player.css").read_text(encoding="utf-8")
    return re.sub(r"(?m)^import [^;]*;\n|^export ", "", code) + f"const STYLE = {json.dumps(style)};\n"


def tag() -> str:
    """A page can define a name only once, and a notebook may still hold the player of an earlier labkit."""
    return f"labkit-replay-{hashlib.sha256(_source().encode()).hexdigest()[:8]}"


def script() -> str:
    return f'(() => {{\n{_source()}define("{tag()}", STYLE);\n}})();\n'


def as_attribute(data: Any) -> str:
    """JSON in single quotes. It has none of the characters that mean something to HTML, or to a search for formulas."""
    text = json.dumps(data, separators=(",", ":"))
    return "'" + re.sub("['&<>$]", lambda found: f"\\u{ord(found[0]):04x}", text) + "'"


def element(data: Any, still: str) -> str:
    """`still` is HTML. It shows until the script has run, and so for good where scripts cannot run."""
    return f"<{tag()} data-replay={as_attribute(data)}>{still}</{tag()}>"
