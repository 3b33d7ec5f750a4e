"""What a saved notebook shows in the place of a panel, once its kernel is gone.

JupyterLab prints "Error displaying widget" there. So a second output holds the last picture, and its style sheet shows
it in place of the first when that holds no widget. Anywhere else it stays hidden.
"""

import os
from base64 import b64encode
from typing import Any

from IPython.display import display

WIDGET_VIEW = "application/vnd.jupyter.widget-view+json"
OUTPUT, PLACE = (
    ".jp-OutputArea-child",
    ".jp-OutputArea-output.lm-Panel",
)  # one of a cell's outputs; a widget's place in it
STYLE = (
    f"{OUTPUT}:has({PLACE}):not(:has({PLACE} > *)) + {OUTPUT} .labkit-saved {{display:block !important}}"
    f"{OUTPUT}:has(+ {OUTPUT} .labkit-saved) {PLACE}:not(:has(*)) {{font-size:0}}"
)


class SavedPicture:
    def __init__(self) -> None:
        self.output: Any = None

    def display(self, png: bytes) -> None:
        if "JPY_SESSION_NAME" in os.environ:  # a Jupyter server started this kernel, so someone is looking
            self.output = display(_bundle(png), raw=True, display_id=True)

    def update(self, png: bytes) -> None:
        if self.output:
            self.output.update(_bundle(png), raw=True)


def _bundle(png: bytes) -> dict[str, str]:
    image = f'<img alt="The last picture" src="data:image/png;base64,{b64encode(png).decode()}">' if png else ""
    line = "<p><i>Run this cell, and those above it, for the controls.</i></p>"
    return {"text/html": f'<style>{STYLE}</style><div class="labkit-saved" style="display:none">{line}{image}</div>'}
