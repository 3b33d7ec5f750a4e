"""The scores and the weights of one attention head, drawn over its mask."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.patches import Rectangle

from labkit.plots.style import INK, Picture, legend, tidy, token_text

MASKED = ("white", "////")
MAX_NUMBERED = 14  # tokens; beyond that a cell is too small for its number


def draw_head(head: Any) -> Picture:
    """`head` is one of `teaching.heads.read_heads`."""
    picture = Picture(4.7)
    left, right = picture.subplots(1, 2)
    labels = dict(enumerate(head.words))
    words = [token_text(labels, place, 10) for place in labels]
    scores, weights, visible = head.scores.numpy(), head.weights.numpy(), head.visible.numpy()
    _table(left, scores, np.ones_like(visible), words, (scores.min(), scores.max()), "Oranges")
    _table(right, 100 * weights, visible, words, (0, 100), "Blues")
    tidy(left, f"Scores of {head}: every query with every key", "key", "query")
    tidy(right, "Weights in %, after the mask and the softmax", "key", "query")
    legend(picture, {"masked: a later token": MASKED})
    return picture


def _table(axes: Axes, values: Any, shown: Any, words: list[str], span: tuple[float, float], colours: str) -> None:
    size, (low, high) = len(words), span
    axes.add_patch(Rectangle((-0.5, -0.5), size, size, facecolor="white", hatch=MASKED[1], edgecolor="#aaa", zorder=-1))
    image = axes.imshow(np.ma.masked_array(values, ~shown), cmap=colours, vmin=low, vmax=high, aspect="auto")
    axes.set_xticks(range(size), words, rotation=90)
    axes.set_yticks(range(size), words)
    if size > MAX_NUMBERED:
        axes.figure.colorbar(image, ax=axes).ax.tick_params(labelsize=9)
        return
    for query, key in zip(*shown.nonzero(), strict=True):
        value = values[query, key]
        colour = "white" if value > low + 0.6 * (high - low) else INK
        axes.text(key, query, str(round(float(value))), ha="center", va="center", fontsize=9, color=colour)
