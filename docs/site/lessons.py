"""A saved notebook, with its recording, as a page of Markdown."""

import base64
import json
import re
import struct
from collections.abc import Iterator
from html import escape
from pathlib import Path
from typing import Any

from docs.site.recording import FOLDER, Recording, awaits_answer, code_digest, digest, kind_of
from labkit.replay.element import as_attribute, element

FENCE = "`" * 6  # longer than any that a cell holds
COLAB_BADGE = re.compile(r"!\[(Open in Colab)\]\([^)]*\)")  # its picture lies on another site


def raw(html: str) -> str:
    return f"{FENCE}{{raw}} html\n{html}\n{FENCE}"


def folded(kind: str, summary: str, content: str) -> str:
    return f'<details class="{kind}"><summary>{escape(summary)}</summary>\n\n{content}\n\n</details>'


def image(picture: dict[str, Any], up: str = "../") -> str:
    size = f'width="{picture["width"]}" height="{picture["height"]}"'
    return f'<img src="{up}pictures/{picture["file"]}" alt="{escape(picture["alt"])}" {size} loading="lazy">'


class Lesson:
    def __init__(self, path: Path) -> None:
        self.path, notebook = path, json.loads(path.read_bytes())
        recorded = FOLDER / f"{path.stem}.zip"
        recording = Recording.read(recorded) if recorded.exists() else Recording()
        if recording.code != code_digest(notebook):
            raise SystemExit(
                f"The code of {path.name} has changed since it was recorded. "
                f"Save it again: python .ci/save_notebooks.py notebooks/{path.name}"
            )
        self.pictures = recording.pictures  # and its other pictures join them
        self.replays: list[tuple[dict[str, Any], dict[str, Any]]] = []  # each with its still
        self._recorded = {"panel": iter(recording.panels), "replay": iter(recording.replays)}
        self.link = f'<a href="{path.name}" download>the notebook</a>'
        self._is_predicted = False
        opening, _set_up, *cells = notebook["cells"]
        self.markdown = "\n\n".join(
            [
                COLAB_BADGE.sub(r"\1", "".join(opening["source"])),
                raw(
                    '<p class="aside">On this page, “this machine” is a CPU with two cores. Replays play, and panels '
                    f"show recorded results. To run or change the code, open {self.link} in "
                    '<a href="../docs/install.html">your own labkit</a>. '
                    '<span class="narrow">Tap a picture to enlarge it.</span></p>'
                ),
                *(block for cell in cells for block in self._blocks(cell)),
            ]
        )

    def _blocks(self, cell: dict[str, Any]) -> Iterator[str]:
        source = "".join(cell["source"])
        if cell["cell_type"] == "markdown":
            self._is_predicted = awaits_answer(source)
            yield source
            return
        code, tags = f"{FENCE}python\n{source}\n{FENCE}", cell["metadata"].get("tags", [])
        yield folded("code", f"Code: {source.splitlines()[0].lstrip('# ')}", code) if "folded" in tags else code
        if "own-machine" in tags:
            yield raw(f'<p class="aside">In {self.link}, this cell describes your own machine.</p>')
            return
        if "raise NotImplementedError" in source:
            yield raw(f'<p class="aside">To have your own answer checked, open {self.link}.</p>')
        outputs = "\n\n".join(map(self._output, cell["outputs"]))
        yield (
            folded("result", "Predict first, then show the result", outputs)
            if outputs and self._is_predicted
            else outputs
        )

    def _output(self, output: dict[str, Any]) -> str:
        data = {kind: "".join(content) for kind, content in output.get("data", {}).items()}
        if kind_of(output) == "panel":
            return raw(self._panel(next(self._recorded["panel"])))
        if kind_of(output) == "replay":
            self.replays.append((next(self._recorded["replay"]), still := self._picture(output)))
            return raw(element(self.replays[-1][0], image(still)))
        if "image/png" in data:
            return raw(f'<div class="picture">{image(self._picture(output))}</div>')
        if "text/markdown" in data:
            return data["text/markdown"]
        if "text/html" in data:
            html = re.sub(r'(href="\w+)\.ipynb', r"\1.html", data["text/html"])
            return raw(f'<div class="output">{html}</div>')
        text = "".join(output.get("text", "")) or data["text/plain"]
        return raw(f'<pre class="printed" tabindex="0">{escape(text.rstrip())}</pre>')

    def _picture(self, output: dict[str, Any]) -> dict[str, Any]:
        png = base64.b64decode("".join(output["data"]["image/png"]))
        self.pictures[name := f"{digest(png)}.png"] = png
        width, height = struct.unpack(">II", png[16:24])  # from its header
        return {"file": name, "alt": output["metadata"]["image/png"]["alt"], "width": width, "height": height}

    def _panel(self, panel: dict[str, Any]) -> str:
        """Its first picture stands inside, for a browser without scripts."""
        first = panel["states"][0]["picture"]
        data = as_attribute(panel | {"notebook": self.path.name})
        return (
            f'<labkit-panel data-panel={data}><div class="picture">{image(first) if first else ""}</div></labkit-panel>'
        )
