"""A control from the values that it may take, and the pieces of text that stand beside controls."""

import signal
import threading
import time
from collections.abc import Callable, Iterable, Mapping
from datetime import datetime
from html import escape
from typing import Any

import ipywidgets as ui
from traitlets import observe

from labkit.errors import LabkitError
from labkit.foundation.notebook import UPLOAD_MEGABYTES, jupyter_kernel, literal

RED = "#d32f2f"


class Menu(ui.Dropdown):
    """ipywidgets takes the value None for "nothing chosen", and goes blank. Here None is a choice like any other."""

    @observe("value")
    def _propagate_value(self, change: Any) -> None:
        values = [value for _, value in self.options]
        if change.new is None and any(value is None for value in values):
            self.index = [value is None for value in values].index(True)
        else:
            super()._propagate_value(change)


def control(name: str, values: Any) -> Any:
    """A bool makes a checkbox, a tuple a slider, a str a text box, and a list or dict a menu. The first is chosen."""
    if isinstance(values, ui.Widget):
        return values
    look = {"description": name, "style": {"description_width": "initial"}}
    layout = {"width": "auto", "margin": "2px 18px 2px 0"}
    if isinstance(values, bool):
        return ui.Checkbox(values, indent=False, layout=layout, **look)
    if isinstance(values, str):
        return ui.Text(values, continuous_update=False, layout=layout | {"width": "380px"}, **look)
    options = _options(values)
    if not options:
        raise LabkitError(f"The control {name} needs a list of values, True, False or a string, not {values!r:.80}.")
    if isinstance(values, tuple) and all(value is not None for value in values):
        return ui.SelectionSlider(options=options, continuous_update=False, layout=layout | {"width": "300px"}, **look)
    return Menu(options=options, index=0, layout=layout, **look)


def _options(values: Any) -> list[tuple[str, Any]]:
    if isinstance(values, Mapping):
        return [(str(label), value) for label, value in values.items()]
    return [(str(value), value) for value in values] if isinstance(values, Iterable) else []


def tabs(names: Iterable[str]) -> Any:
    """A row of buttons of which one is down. Colab cannot show a real Tab."""
    return ui.ToggleButtons(options=list(names), style={"button_width": "auto"}, layout={"margin": "0 18px 0 0"})


def flow(children: list[Any]) -> ui.Box:
    return ui.Box(children, layout={"flex_flow": "row wrap", "align_items": "center"})


def as_html(text: str) -> str:
    return f'<pre style="white-space: pre-wrap; word-break: normal; line-height: 1.35">{escape(text)}</pre>'


def as_note(text: str) -> str:
    return f'<div style="line-height:1.3;font-size:12px;opacity:.85;white-space:pre-wrap">{escape(text)}</div>'


def as_error(text: str) -> str:
    style = f"line-height:1.35;padding:4px 8px;border-left:4px solid {RED};background:{RED}22;white-space:pre-wrap"
    return f'<div role="alert" style="{style}"><b style="color:{RED}">✗</b> {escape(text)}</div>'


UPLOAD_LIMITS = (
    f"An upload may have {UPLOAD_MEGABYTES} MB under labkit lab, 10 MB in another Jupyter, and 1 MB in Colab. If "
    "your file's name does not appear here, it was too large: press Clear, and give its path."
)


class Upload:
    """A server drops a message that is too large without a word, and the button that sent it stays dead.

    So this names the file that it really holds, and Clear brings a new button.
    """

    def __init__(self, accept: str = "", changed: Callable[[], None] = lambda: None) -> None:
        self.accept, self.changed, self.words = accept, changed, ui.HTML(layout={"margin": "0 8px"})
        self.clear_button = ui.Button(description="Clear", layout={"width": "auto"})
        self.clear_button.on_click(lambda _: self.clear())
        self.box = ui.VBox()
        self._new_button()

    @property
    def file(self) -> tuple[str, bytes] | None:
        """Its name and its content."""
        files = self.button.value
        if isinstance(files, dict):  # ipywidgets 7
            files = [file | {"name": name} for name, file in files.items()]
        return (files[-1]["name"], files[-1]["content"]) if files else None

    def clear(self) -> None:
        self.button.close()
        self._new_button()
        self.changed()

    def _new_button(self) -> None:
        self.button = ui.FileUpload(accept=self.accept, multiple=False)
        self.button.observe(self._received, "value")
        self.words.value = "No file."
        self.box.children = [flow([self.button, self.clear_button, self.words]), ui.HTML(as_note(UPLOAD_LIMITS))]

    def _received(self, _: object) -> None:
        if file := self.file:
            self.words.value = f"Received {literal(file[0])}, {len(file[1]):,} bytes."
        self.changed()


DOUBLE_CLICK = 0.5  # seconds


class Clicks:
    """A click from the browser: once for a double click, and where the kernel's interrupt can reach it.

    A busy kernel queues clicks, and hands them over when the work is done. So go by when each was sent.
    """

    def __init__(self, action: Callable[[], None]) -> None:
        self.action, self.deaf_until = action, 0.0

    def __call__(self, _: object) -> None:
        kernel = jupyter_kernel()
        header = kernel.get_parent().get("header", {}) if kernel else {}
        if header.get("msg_type") != "comm_msg":  # `button.click()`, from Python
            self.action()
            return
        date = header.get("date")  # by the browser's clock, which may not be ours: only differences count
        sent = date.timestamp() if isinstance(date, datetime) else time.time()
        if sent < self.deaf_until:
            return
        self.deaf_until, received = float("inf"), time.monotonic()
        if threading.current_thread() is threading.main_thread():
            self._act(sent, received)
        else:  # JupyterLab may send clicks to a subshell, which no interrupt reaches
            kernel.io_loop.add_callback(self._act, sent, received)

    def _act(self, sent: float, received: float) -> None:
        handler = signal.signal(signal.SIGINT, signal.default_int_handler)  # an idle kernel ignores it
        try:
            self.action()
        finally:
            signal.signal(signal.SIGINT, handler)
            self.deaf_until = sent + max(time.monotonic() - received + 0.02, DOUBLE_CLICK)
