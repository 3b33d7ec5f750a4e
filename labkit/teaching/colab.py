"""A lesson as Colab needs it, and the badge that leads there."""

import json
import re
from typing import Any

COLAB = "https://colab.research.google.com"
BADGE = f"[![Open in Colab]({COLAB}/assets/colab-badge.svg)]"
SET_UP = 'LABKIT_SOURCE = ""'  # how every lesson's set-up cell begins
LESSON_LINK = re.compile(r"\[([^\]]+)\]\((\w+\.ipynb)\)")
# %pip goes on after a failure, and Colab hides what a subprocess prints.
INSTALL = """\
import subprocess
import sys

LABKIT_SOURCE = {source!r}  # labkit on PyPI is another project
command = [sys.executable, "-m", "pip", "install", "--quiet", LABKIT_SOURCE]
pip = subprocess.run(command, capture_output=True, encoding="utf-8", errors="replace")
if pip.returncode:
    print(pip.stdout, pip.stderr)
    raise RuntimeError({advice!r})"""


def for_colab(content: bytes, source: str, address: str | None) -> bytes:
    """`source` is what pip installs. `address` is the URL of the folder with the copies, if they have one."""
    notebook = json.loads(content)
    notebook["metadata"] |= {"accelerator": "GPU", "colab": {"gpuType": "T4"}}
    for cell in notebook["cells"]:
        text = "".join(cell["source"])
        if cell["cell_type"] == "code":
            # Colab cannot fold an output, and a saved one would give a prediction's answer away.
            cell |= {"outputs": [], "execution_count": None, "metadata": {}}
            text = _install_cell(source) if text.startswith(SET_UP) else text
        else:
            # Colab does not know which folder a notebook came from, so a relative link leads nowhere.
            text = LESSON_LINK.sub(rf"[\1]({address}/\2)" if address else r"\1 (`\2`)", text)
        cell["source"] = text.splitlines(keepends=True)
    return _as_file(notebook)


def with_badge(content: bytes, url: str) -> bytes:
    """Under the lesson's title, in the place of any badge that it had."""
    notebook = json.loads(content)
    opening = notebook["cells"][0]
    title, *paragraphs = "".join(opening["source"]).split("\n\n")
    paragraphs = [title, f"{BADGE}({url})", *(each for each in paragraphs if not each.startswith(BADGE))]
    opening["source"] = "\n\n".join(paragraphs).splitlines(keepends=True)
    return _as_file(notebook)


def _install_cell(source: str) -> str:
    way_out = "Check that its address is public" if "://" in source else f"Upload {source} in the Files pane"
    advice = f"labkit was not installed, for the reason above. {way_out}, and run this cell again."
    return INSTALL.format(source=source, advice=advice)


def _as_file(notebook: dict[str, Any]) -> bytes:
    """As Jupyter writes it, so that git shows only what changed."""
    return f"{json.dumps(notebook, indent=1, ensure_ascii=False)}\n".encode()
