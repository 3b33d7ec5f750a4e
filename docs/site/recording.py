"""What a lesson's panels and replays showed when it was saved: one zip file, with `recording.json` and pictures."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from zipfile import ZIP_DEFLATED, ZipFile, ZipInfo

FOLDER = Path(__file__).parent / "recordings"
INDEX = "recording.json"


def digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:12]


def code_digest(notebook: Mapping[str, Any]) -> str:
    """Prose may change without a new recording, and so may the first cell, which only installs labkit."""
    sources = ["".join(cell["source"]) for cell in notebook["cells"] if cell["cell_type"] == "code"]
    return digest(json.dumps(sources[1:]).encode())


def awaits_answer(markdown: str) -> bool:
    """Whether it asks for a prediction after its last answer. The results that follow are then folded."""
    return "**Predict:**" in markdown.rpartition("</details>")[2]


def kind_of(output: Mapping[str, Any]) -> str | None:
    """Whether the output is the saved picture of a panel, or of a replay."""
    text = "".join(output.get("data", {}).get("text/plain", ""))
    if text.startswith("<Replay:"):
        return "replay"
    return "panel" if text.endswith(": run this cell for its controls>") else None


@dataclass
class Recording:
    code: str = ""  # the digest of the cells that made it
    panels: list[dict[str, Any]] = field(default_factory=list)  # in the order of the notebook's outputs
    replays: list[dict[str, Any]] = field(default_factory=list)
    pictures: dict[str, bytes] = field(default_factory=dict)  # by file name

    def write(self, path: Path) -> None:
        index = json.dumps({"code": self.code, "panels": self.panels, "replays": self.replays}, separators=(",", ":"))
        with ZipFile(path, "w") as archive:
            for name, content in {INDEX: index.encode(), **self.pictures}.items():
                archive.writestr(ZipInfo(name), content, ZIP_DEFLATED)  # without a date

    @staticmethod
    def read(path: Path) -> "Recording":
        with ZipFile(path) as archive:
            pictures = {name: archive.read(name) for name in archive.namelist()}
        return Recording(**json.loads(pictures.pop(INDEX)), pictures=pictures)
