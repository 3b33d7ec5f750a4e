"""Run notebooks on a CPU and save them for readers: `python .ci/save_notebooks.py notebooks/*.ipynb`.

It also records their panels and replays for the site.
"""

import ast
import base64
import io
import os
import sys
import time
from itertools import pairwise
from pathlib import Path
from typing import Any

import nbformat
from nbclient import NotebookClient
from nbclient.util import ensure_async, run_sync
from PIL import Image

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT))

from docs.site.recording import FOLDER, awaits_answer, code_digest, digest, kind_of  # noqa: E402

WIDGET_VIEW = "application/vnd.jupyter.widget-view+json"


def smaller(png: str) -> str:
    buffer = io.BytesIO()
    image = Image.open(io.BytesIO(base64.b64decode(png))).convert("RGB")
    image.quantize(256, Image.Quantize.MAXCOVERAGE, dither=Image.Dither.NONE).save(buffer, "png", optimize=True)
    return base64.b64encode(buffer.getvalue()).decode()


def prepare_for_readers(notebook: nbformat.NotebookNode, alts: dict[str, str]) -> None:
    notebook.metadata = {"kernelspec": notebook.metadata.kernelspec, "language_info": {"name": "python"}}
    for before, cell in pairwise(notebook.cells):
        cell.metadata.pop("jupyter", None)
        # JupyterLab folds this output until the cell is run, so that a prediction's answer is not in view.
        if awaits_answer(before.source) and cell.get("outputs"):
            cell.metadata["jupyter"] = {"outputs_hidden": True}
        if "folded" in cell.metadata.get("tags", []):  # code that a learner runs, but need not read
            cell.metadata.setdefault("jupyter", {})["source_hidden"] = True
        if "own-machine" in cell.metadata.get("tags", []):  # a reader would take our figures for theirs
            cell.outputs = [nbformat.v4.new_output("stream", text="Run this cell to see your own machine.\n")]
        for output in (output for output in cell.get("outputs", []) if "data" in output):
            data = output.data
            data.pop(WIDGET_VIEW, None)  # without a kernel it shows an error; the picture beside it shows instead
            if kind_of(output) == "replay":  # a notebook that was only opened may run no script, so keep the still
                del data["text/html"]
            if "image/png" in data:
                output.metadata["image/png"] = {"alt": alts[digest(base64.b64decode(data["image/png"]))]}
                data["image/png"] = smaller(data["image/png"])


def aside(client: NotebookClient, code: str, expression: str = "None") -> Any:
    """Run code that is no cell of the notebook, and return the value of an expression after it."""
    asked = client.kc.execute_interactive(
        code, store_history=False, user_expressions={"value": f"repr({expression})"}, output_hook=lambda _: None
    )
    reply = run_sync(ensure_async)(asked)["content"]
    if reply["status"] != "ok":
        sys.exit("\n".join(reply["traceback"]))
    return ast.literal_eval(ast.literal_eval(reply["user_expressions"]["value"]["data"]["text/plain"]))


def save(path: str) -> None:
    notebook = nbformat.read(path, as_version=4)
    start = "from docs.site.recorder import Recorder as _Recorder; _recorder = _Recorder()"
    client = NotebookClient(
        notebook,
        record_timing=False,
        store_widget_state=False,
        coalesce_streams=True,
        resources={"metadata": {"path": ROOT}},
    )
    with client.setup_kernel():
        aside(client, start)
        client.execute(cleanup_kc=False)
        outputs = [(cell, output) for cell in notebook.cells for output in cell.get("outputs", [])]
        wishes = [dict(cell.metadata.get("site", {})) for cell, output in outputs if kind_of(output) == "panel"]
        recording = str(FOLDER / f"{Path(path).stem}.zip")
        alts = aside(client, f"_recorder.finish{recording, code_digest(notebook), wishes!r}", "_recorder.alts")
    prepare_for_readers(notebook, alts)
    nbformat.write(notebook, path)


if __name__ == "__main__":
    os.environ |= {"LABKIT_DEVICE": "cpu", "LABKIT_QUIET": "1"}
    for path in sys.argv[1:]:
        started = time.perf_counter()
        save(path)
        print(f"{path}: {time.perf_counter() - started:.0f} s", flush=True)
