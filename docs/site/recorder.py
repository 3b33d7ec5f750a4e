"""Runs in a lesson's kernel while it is saved, and keeps what its panels show. docs/site.md lists the options."""

import io
from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from bs4 import BeautifulSoup
from PIL import Image

from docs.site import tours
from docs.site.recording import Recording, digest
from labkit.plots import Diagram, Picture
from labkit.replay.page import Replay
from labkit.widgets import Experiment, FindTheBug, MistakePanel, Panel, PassExplorer, Trial
from labkit.widgets.panel import View

STATES = 64
CELL_TEXT = 20  # characters. A shorter text in a sheet of cells is a token or a number, and no heading


def describe(picture: Picture) -> str:
    """Its alt text: the titles, axes and legends, or all the words of a drawing."""
    parts = [picture.get_suptitle(), *(text.get_text() for text in picture.texts)]
    for axes in picture.axes:
        names = " against ".join(filter(None, (axes.get_ylabel(), axes.get_xlabel())))
        parts += [axes.get_title("left"), axes.get_title(), names and f"A chart of {names}"]
        if axes.images and not names:  # a photo
            parts.append(f"An image, with the title “{parts.pop(-2)}”")
        if not axes.axison:
            texts = [text.get_text() for text in axes.texts]
            parts += [text for text in texts if isinstance(picture, Diagram) or len(text) > CELL_TEXT]
    for legend in filter(None, [*picture.legends, *(axes.get_legend() for axes in picture.axes)]):
        parts.append("Legend: " + ", ".join(text.get_text() for text in legend.get_texts()))
    words = ". ".join(dict.fromkeys(" ".join(part.split()).rstrip(".") for part in parts if part.strip()))
    return words if len(words) <= 400 else words[:399] + "…"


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

    def record(
        self, panel: View, states: int = STATES, runs: int = 0, together: tours.Groups = (), texts: Any = None
    ) -> dict[str, Any]:
        controls = dict(panel.controls) if isinstance(panel, Panel | Trial) else {}
        controls |= {name: tours.menu_for(controls[name], others) for name, others in (texts or {}).items()}
        if isinstance(panel, FindTheBug):
            controls = tours.as_menus(panel) | controls
        if isinstance(panel, Experiment) and panel.runs:
            controls["pricing"] = panel.pricing
        described = {name: {"name": w.description, "kind": tours.kind_of_control(w)} for name, w in controls.items()}
        kept = []

        def keep(tour: Iterator[None], has_run: bool = False) -> None:
            for _ in tour:
                kept.append(self.state(panel, controls) | {"has_run": has_run})
                for name, widget in controls.items():  # an explorer's slider is as long as its run
                    described[name]["labels"] = max(described[name].get("labels", []), tours.labels_of(widget), key=len)

        if isinstance(panel, PassExplorer):
            keep(islice(tours.of_explorer(panel, controls), states))
        elif isinstance(panel, Panel):
            keep(islice(tours.of_panel(panel, controls, together), states))
        else:
            keep(tours.of_prices(controls))
        if isinstance(panel, Trial):
            keep(tours.of_trial(panel, controls, runs, together), has_run=True)
        if panel.failure:
            raise panel.failure
        for name, each in described.items():
            each["waits"] = not isinstance(panel, Panel) and name != "pricing"  # for the Run button
            each["follows"] = isinstance(panel, MistakePanel) and name == "pass_number"
        return {"controls": list(described.values()), "has_button": not isinstance(panel, Panel), "states": kept}

    def state(self, panel: View, controls: dict[str, Any]) -> dict[str, Any]:
        png = bytes(panel.image.value) if panel.image.layout.display != "none" else b""
        return {
            "places": [tours.place_of(widget) for widget in controls.values()],
            "sizes": [0 if widget.disabled else len(tours.labels_of(widget)) for widget in controls.values()],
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
