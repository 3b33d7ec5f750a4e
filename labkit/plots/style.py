"""One look for every picture. Colours are tints of Okabe and Ito's palette, and each comes with a second cue."""

import io
from collections.abc import Iterable, Mapping
from functools import cache
from typing import Any

import numpy as np
from matplotlib import font_manager
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.colors import to_rgba
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.text import Text
from matplotlib.textpath import text_to_path
from PIL import Image

from labkit.errors import expect
from labkit.foundation.image_tokens import ImageToken
from labkit.foundation.results.run import Run

WIDTH = 9.6  # inches: a notebook's column on a laptop
SMALL = 9  # points: the smallest text that reads well there
MARGIN = 6  # pixels around a picture's content
INK, FAINT, WRONG = "#222222", "#595959", "#d55e00"
BLUE, ORANGE, GREEN, PURPLE, GREY, RED = "#9fd2f1", "#f5cd73", "#8fd8bf", "#e3b6cf", "#dddddd", "#eba575"
SERIES = (("#0072b2", "o", "-"), ("#d55e00", "s", "--"), ("#009e73", "^", "-."), ("#cc79a7", "D", ":"))
FILLS = ((BLUE, ""), (ORANGE, "//"), (GREEN, ".."), (PURPLE, "xx"), (GREY, "\\\\"))
FALLBACK_FONTS = ("Noto Sans CJK JP", "PingFang SC", "Microsoft YaHei", "Segoe UI Emoji", "Noto Emoji", "Symbola")


class Picture(Figure):
    """A figure that shows itself in a notebook. pyplot never hears of it, so none piles up."""

    def __init__(self, height: float, layout: Any = "constrained") -> None:
        super().__init__(figsize=(WIDTH, height), dpi=100, facecolor="white", layout=layout)

    def png(self) -> bytes:
        for axis in (axis for axes in self.axes for axis in (axes.xaxis, axes.yaxis)):
            labels = [label.get_text() for label in axis.get_ticklabels()]
            if labels != (shown := [drawable(label) for label in labels]):
                axis.set_ticklabels(shown)  # an axis writes its labels anew each time that it is drawn
        for text in self.findobj(Text):
            text.set_parse_math(False)  # a prompt's "$x^$" is text, not a formula
            if not text.get_text().isascii():
                text.set_fontfamily(_fonts())
                text.set_text(drawable(text.get_text()))
        canvas, buffer = FigureCanvasAgg(self), io.BytesIO()
        canvas.draw()
        Image.fromarray(_cropped(np.asarray(canvas.buffer_rgba())[..., :3])).save(buffer, "png")
        return buffer.getvalue()

    def _repr_mimebundle_(self, **_: Any) -> dict[str, Any]:
        return {"image/png": self.png(), "text/plain": repr(self)}

    def __repr__(self) -> str:
        return "<picture>"


def _cropped(pixels: np.ndarray) -> np.ndarray:
    """[height, width, 3], without the blank around it. matplotlib's own cropping would draw it all twice."""
    inked = (pixels[..., 0] & pixels[..., 1] & pixels[..., 2]) != 255
    rows, columns = np.flatnonzero(inked.any(1)), np.flatnonzero(inked.any(0))
    if not len(rows):
        return pixels[:1, :1]
    top, left = max(rows[0] - MARGIN, 0), max(columns[0] - MARGIN, 0)
    return pixels[top : rows[-1] + 1 + MARGIN, left : columns[-1] + 1 + MARGIN]


def tidy(axes: Axes, title: str = "", x: str = "", y: str = "") -> None:
    axes.set_title(title, loc="left", fontsize=10, color=INK)
    axes.set_xlabel(x, fontsize=9)
    axes.set_ylabel(y, fontsize=9)
    axes.tick_params(labelsize=9)
    axes.spines[["top", "right"]].set_visible(False)


def fill(colour: str, hatch: str = "") -> dict[str, Any]:
    return {"facecolor": colour, "hatch": hatch, "edgecolor": FAINT, "linewidth": 0.5}


def bar_look(colour: str, hatch: str, estimated: bool) -> dict[str, Any]:
    """An estimate is hollow, with a dashed outline."""
    if not estimated:
        return fill(colour, hatch)
    return {"facecolor": to_rgba(colour, 0.25), "hatch": hatch, "edgecolor": INK, "linewidth": 1, "linestyle": "--"}


def says_estimate(label: str) -> bool:
    """A chart of plain numbers knows an estimate by its label."""
    return "estimate" in label.lower()


def expect_runs(runs: Mapping[Any, Run]) -> None:
    expect("runs", runs, Mapping)
    for name, run in runs.items():
        expect(f"runs[{name!r}]", run, Run)


def write(axes: Axes, x: float, y: float, text: str, **look: Any) -> None:
    """Small text, centred on a point unless `look` says otherwise."""
    usual: dict[str, Any] = {"ha": "center", "va": "center", "fontsize": SMALL, "color": INK}
    axes.text(x, y, text, **usual | look)


def mark_estimates(picture: Picture, runs: Iterable[Any]) -> None:
    """A heading that no estimated run is drawn without."""
    places = (f"{run.environment['model']} on {run.environment['hardware']}" for run in runs if run.estimated)
    if named := list(dict.fromkeys(places)):
        listed = "; ".join(named[:3]) + (" and others" if len(named) > 3 else "")
        picture.set_figheight(picture.get_figheight() + 0.25)
        picture.suptitle(
            f"Estimated, not measured: {listed}", x=0.005, ha="left", fontsize=10, style="italic", color=INK
        )


def legend(picture: Picture, fills: dict[str, tuple[str, str]]) -> None:
    handles = [Patch(label=name, **fill(*look)) for name, look in fills.items()]
    picture.legend(handles=handles, loc="outside lower center", ncols=len(handles), frameon=False, fontsize=9)


def token_text(labels: dict[int, str], token: int, room: int = 7) -> str:
    """A token as it fits a cell, with its spaces and line breaks made visible."""
    if isinstance(token, ImageToken) and token.image:
        return f"img {token.number}"
    text = (
        labels.get(token, labels.get(int(token), str(int(token))))
        .replace(" ", "·")
        .replace("\n", "↵")
        .replace("\t", "→")
    )
    text = drawable(text.replace("<|", "<").replace("|>", ">"))
    return text if len(text) <= room else text[: room - 1] + "…"


def inches(text: str) -> float:
    """The width of a line of small text."""
    return SMALL / 72 * sum(map(_ems, text))


def clipped(text: str, width: float) -> str:
    """As much of a line of small text as fits in `width` inches."""
    if inches(text) <= width:
        return text
    kept = text[:60]
    while kept and inches(kept + "…") > width:
        kept = kept[:-1]
    return kept + "…"


def wrapped(text: str, width: float) -> list[str]:
    """Small text, as lines of at most `width` inches."""
    lines: list[str] = []
    for word in text.split(" "):
        if lines and inches(f"{lines[-1]} {word}") <= width:
            lines[-1] += f" {word}"
        else:
            lines.append(word)
    return lines


def drawable(text: str) -> str:
    """A character that no installed font has is shown by its code, which says more than an empty box."""
    return "".join(c if c == "\n" or (c.isprintable() and _has_glyph(c)) else f"U+{ord(c):X}" for c in text)


@cache
def _fonts() -> list[str]:
    installed = {font.name for font in font_manager.fontManager.ttflist}
    return ["DejaVu Sans", *(name for name in FALLBACK_FONTS if name in installed)]


@cache
def _has_glyph(character: str) -> bool:
    fonts = (font_manager.get_font(font_manager.findfont(name)) for name in _fonts())
    return any(font.get_char_index(ord(character)) for font in fonts)


@cache
def _ems(character: str) -> float:
    font = font_manager.FontProperties(family=_fonts(), size=100)
    return text_to_path.get_text_width_height_descent(character * 10, font, ismath=False)[0] / 1000
