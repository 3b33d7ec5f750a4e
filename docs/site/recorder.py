"""Runs in a lesson's kernel while it is saved. It moves each panel's controls, and keeps what the panel shows.

A cell's metadata may have `"site": {...}`, with
    states: the most to keep of a panel that follows its controls
    runs:   for how many settings to press Run. By default for none, and the site says that it needs a model
    texts:  by a text box's name, other texts to try
"""

import inspect
import io
from collections.abc import Callable, Iterator
from itertools import islice, product
from pathlib import Path
from typing import Any

import ipywidgets as ui
from bs4 import BeautifulSoup
from PIL import Image

from docs.site.recording import Recording, digest
from labkit.plots import Diagram, Picture
from labkit.replay.page import Replay
from labkit.widgets import Experiment, FindTheBug, MistakePanel, Panel, PassExplorer, Trial
from labkit.widgets.controls import control
from labkit.widgets.panel import View

STATES = 64
CELL_TEXT = 20  # characters. A shorter text in a sheet of cells is a token or a number, and no heading
OF_A_PASS = ("pass_number", "row")  # the controls that every explorer has


def describe(picture: Picture) -> str:
    """Its alt text: the titles, axes and legends, or all the words of a drawing."""
    parts = [picture.get_suptitle(), *(text.get_text() for text in picture.texts)]
    for axes in picture.axes:
        names = " against ".join(filter(None, (axes.get_ylabel(), axes.get_xlabel())))
        parts += [axes.get_title("left"), axes.get_title(), names and f"A chart of {names}"]
        if not axes.axison:
            texts = [text.get_text() for text in axes.texts]
            parts += [text for text in texts if isinstance(picture, Diagram) or len(text) > CELL_TEXT]
    for legend in filter(None, [*picture.legends, *(axes.get_legend() for axes in picture.axes)]):
        parts.append("Legend: " + ", ".join(text.get_text() for text in legend.get_texts()))
    words = ". ".join(dict.fromkeys(" ".join(part.split()).rstrip(".") for part in parts if part.strip()))
    return words if len(words) <= 400 else words[:399] + "…"


def labels_of(widget: Any) -> list[str]:
    if isinstance(widget, ui.Checkbox):
        return ["off", "on"]
    if isinstance(widget, ui.IntSlider):
        return [str(value) for value in range(widget.min, widget.max + 1)]
    return [widget.value] if isinstance(widget, ui.Text) else [label for label, _ in widget.options]


def place_of(widget: Any) -> int:
    """Among its labels."""
    if isinstance(widget, ui.Checkbox | ui.IntSlider):
        return int(widget.value) - getattr(widget, "min", 0)
    return 0 if isinstance(widget, ui.Text) else widget.index


def kind_of_control(widget: Any) -> str:
    kinds = {ui.Checkbox: "checkbox", ui.IntSlider: "slider", ui.SelectionSlider: "slider", ui.Text: "text"}
    return kinds.get(type(widget), "menu")


def move(widget: Any, place: int) -> None:
    if isinstance(widget, ui.Checkbox | ui.IntSlider):
        widget.value = type(widget.value)(place + getattr(widget, "min", 0))
    elif not isinstance(widget, ui.Text):
        widget.index = place


def settings_of(controls: dict[str, Any]) -> list[dict[str, int]]:
    """All of them. Those that differ least from the present one come first."""
    present = [place_of(widget) for widget in controls.values()]
    every = product(*(range(len(labels_of(widget))) for widget in controls.values()))
    nearest = sorted(every, key=lambda places: sum(a != b for a, b in zip(places, present, strict=True)))
    return [dict(zip(controls, places, strict=True)) for places in nearest]


def set_all(panel: Any, controls: dict[str, Any], setting: dict[str, int]) -> None:
    """With one drawing at the end, if anything has changed."""
    changes = {name: place for name, place in setting.items() if place != place_of(controls[name])}
    panel.drawing = True
    for name, place in changes.items():
        move(controls[name], place)
    panel.drawing = False
    if changes and isinstance(panel, Panel):
        panel.refresh()


def tour_of_panel(panel: Panel, controls: dict[str, Any]) -> Iterator[None]:
    """Each tour yields whenever the panel shows a state to keep."""
    for setting in settings_of(controls):
        set_all(panel, controls, setting)
        yield


def tour_of_explorer(panel: PassExplorer, controls: dict[str, Any]) -> Iterator[None]:
    """Every pass of every run, and after that the other rows' masks."""
    runs, start = settings_of({name: w for name, w in controls.items() if name not in OF_A_PASS}), panel.slider.value
    for of_rows, setting in product((False, True), runs):
        set_all(panel, controls, setting | {"row": 0})
        if not isinstance(panel, MistakePanel):  # which moves to its first wrong pass
            panel.slider.value = start
        for number in sorted(range(panel.slider.max + 1), key=lambda number: abs(number - panel.slider.value)):
            if not of_rows:
                set_all(panel, controls, {"pass_number": number})
                yield
            for row in range(1, len(panel.row.options)) if of_rows else ():
                set_all(panel, controls, {"pass_number": number, "row": row})
                if panel.row.disabled:
                    break
                yield


def tour_of_trial(panel: Trial, controls: dict[str, Any], runs: int) -> Iterator[None]:
    """Each run stands alone beside the bars that the panel opened with."""
    found = inspect.getclosurevars(panel.draw)
    held = [*found.nonlocals.values(), *found.globals.values()]
    before = [(each, each.copy()) for each in held if type(each) is dict]
    bars = dict(panel.runs) if isinstance(panel, Experiment) else {}
    switches = {name: widget for name, widget in controls.items() if name != "pricing"}
    for setting in settings_of(switches)[:runs]:
        for each, content in before:
            each.clear()
            each |= content
        if isinstance(panel, Experiment):
            panel.runs, panel.count = bars.copy(), 0
        set_all(panel, controls, setting)
        panel.buttons["Run"].click()
        yield from tour_of_prices(controls)


def tour_of_prices(controls: dict[str, Any]) -> Iterator[None]:
    yield
    if pricing := controls.get("pricing"):
        for place in range(1, len(pricing.options)):
            move(pricing, place)
            yield
        move(pricing, 0)


def as_menus(panel: FindTheBug) -> dict[str, Any]:
    """Its buttons deal and reveal. Here a menu and a checkbox do."""
    order = [panel.secret, *reversed(panel.deck)]
    controls = {"bug": control("bug", range(1, len(order) + 1)), "answer": control("show the answer", False)}

    def deal(_: object) -> None:
        bug = controls["bug"].index
        panel.deck, panel.drawing = order[bug:][::-1], False  # a button draws, and then moves to the right pass
        panel.deal()
        if controls["answer"].value:
            panel.give_up()

    for widget in controls.values():
        widget.observe(deal, "value")
    return controls


def menu_for(box: Any, texts: list[str]) -> Any:
    menu = control(box.description, [box.value, *texts])
    ui.dlink((menu, "value"), (box, "value"))
    return menu


class Recorder:
    """Made before the lesson's first cell, it notes all that is shown."""

    def __init__(self) -> None:
        self.recording = Recording()
        self.shown: list[View] = []
        self.alts: dict[str, str] = {}  # by a PNG's digest
        _after(Picture, "png", lambda picture, png: self.alts.update({digest(png): describe(picture)}))
        _after(View, "_ipython_display_", lambda panel, _: self.shown.append(panel))
        _after(Replay, "_repr_mimebundle_", lambda replay, _: self.recording.replays.append(replay.data))

    def finish(self, path: str, code: str, wishes: list[dict[str, Any]]) -> None:
        """`wishes` has each panel's cell's metadata."""
        self.recording.code = code
        self.recording.panels = [self.record(panel, **wish) for panel, wish in zip(self.shown, wishes, strict=True)]
        self.recording.write(Path(path))

    def record(self, panel: View, states: int = STATES, runs: int = 0, texts: Any = None) -> dict[str, Any]:
        controls = dict(panel.controls) if isinstance(panel, Panel | Trial) else {}
        controls |= {name: menu_for(controls[name], others) for name, others in (texts or {}).items()}
        if isinstance(panel, FindTheBug):
            controls = as_menus(panel) | controls
        if isinstance(panel, Experiment) and panel.runs:
            controls["pricing"] = panel.pricing
        described = {name: {"name": w.description, "kind": kind_of_control(w)} for name, w in controls.items()}
        kept = []

        def keep(tour: Iterator[None], has_run: bool = False) -> None:
            for _ in tour:
                kept.append(self.state(panel, controls) | {"has_run": has_run})
                for name, widget in controls.items():  # an explorer's slider is as long as its run
                    described[name]["labels"] = max(described[name].get("labels", []), labels_of(widget), key=len)

        if isinstance(panel, Panel):
            tour = tour_of_explorer if isinstance(panel, PassExplorer) else tour_of_panel
            keep(islice(tour(panel, controls), states))  # type: ignore[arg-type]
        else:
            keep(tour_of_prices(controls))
        if isinstance(panel, Trial):
            keep(tour_of_trial(panel, controls, runs), has_run=True)
        if panel.failure:
            raise panel.failure
        for name, each in described.items():
            each["waits"] = not isinstance(panel, Panel) and name != "pricing"  # for the Run button
            each["follows"] = isinstance(panel, MistakePanel) and name == "pass_number"
        return {"controls": list(described.values()), "has_button": not isinstance(panel, Panel), "states": kept}

    def state(self, panel: View, controls: dict[str, Any]) -> dict[str, Any]:
        png = bytes(panel.image.value) if panel.image.layout.display != "none" else b""
        return {
            "places": [place_of(widget) for widget in controls.values()],
            "sizes": [0 if widget.disabled else len(labels_of(widget)) for widget in controls.values()],
            "message": BeautifulSoup(panel.message.value, "html.parser").get_text(),
            "picture": self.picture(png) if png else None,
        }

    def picture(self, png: bytes) -> dict[str, Any]:
        name, image = f"{digest(png)}.webp", Image.open(io.BytesIO(png))
        if name not in self.recording.pictures:
            buffer = io.BytesIO()
            few_colours = image.quantize(96, Image.Quantize.MAXCOVERAGE, dither=Image.Dither.NONE)
            few_colours.save(buffer, "webp", lossless=True)
            self.recording.pictures[name] = buffer.getvalue()
        return {"file": name, "alt": self.alts[digest(png)], "width": image.width, "height": image.height}


def _after(kind: type, name: str, note: Callable[[Any, Any], None]) -> None:
    """From now on, `note(instance, result)` hears of every call of this method."""
    method = getattr(kind, name)

    def noted(instance: Any, **keywords: Any) -> Any:
        result = method(instance, **keywords)
        note(instance, result)
        return result

    setattr(kind, name, noted)
