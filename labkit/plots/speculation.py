"""What became of each drafted token, and where a speculative run's time went."""

from collections.abc import Mapping

from matplotlib.patches import Rectangle

from labkit.foundation.results.run import Run
from labkit.plots.style import (
    BLUE,
    FILLS,
    GREEN,
    INK,
    ORANGE,
    RED,
    Picture,
    bar_look,
    fill,
    legend,
    mark_estimates,
    tidy,
    token_text,
)

FATES = {
    "✓ accepted": (GREEN, ""),
    "✗ rejected": (RED, ""),
    "→ the target's own token": (BLUE, ""),
    "+ bonus, after a perfect draft": (ORANGE, ""),
}
MAX_ROUNDS = 14


def draw_rounds(run: Run, row: int = 0) -> Picture:
    """One line for each pass of the target."""
    feeds = [feed for feed in run.trace.feeds() if feed.row == row and feed.gained]
    shown = feeds[:MAX_ROUNDS]
    picture = Picture(1.0 + 0.27 * len(shown))
    axes, columns = picture.subplots(), max([8, *(len(feed.draft) + 1 for feed in shown)])
    colours = {name[0]: colour for name, (colour, _) in FATES.items()}
    for y, feed in enumerate(shown):
        cells = [("✓" if i < feed.accepted else "✗", token) for i, token in enumerate(feed.draft)]
        if feed.gained > feed.accepted:
            perfect = feed.accepted == len(feed.draft) > 0
            cells.append(("+" if perfect else "→", feed.history[feed.known + feed.accepted]))
        for x, (sign, token) in enumerate(cells):
            axes.add_patch(Rectangle((x, y - 0.42), 0.96, 0.84, **fill(colours[sign])))
            text = f"{sign} {token_text(run.labels, token, max(3, 98 // columns - 2))}"
            axes.text(x + 0.04, y, text, va="center", fontsize=9, color=INK)
    gained, more = sum(feed.gained for feed in feeds), f" (the first {len(shown)} are shown)" * (feeds != shown)
    tidy(axes, f"Row {row}: {gained} tokens from {len(feeds)} passes of the target{more}")
    axes.set_yticks(range(len(shown)), [f"round {number}" for number in range(len(shown))])
    axes.set(xlim=(0, columns), ylim=(len(shown) - 0.5, -0.5), xticks=[])
    axes.spines[:].set_visible(False)
    legend(picture, FATES)
    mark_estimates(picture, [run])
    return picture


def draw_time_by_model(runs: Mapping[str, Run]) -> Picture:
    names = {"encoder": "encoder", "draft encoder": "encoder, for the draft", "draft": "drafting"}
    names |= {"target": "the target's decoder", "": "between passes"}
    picture = Picture(1.2 + 0.4 * len(runs))
    axes, used = picture.subplots(), {}
    for y, run in enumerate(runs.values()):
        left = 0.0
        for (model, name), look in zip(names.items(), FILLS, strict=True):
            seconds = sum(pass_.seconds for pass_ in run.trace.of(model)) if model else run.seconds - left
            if seconds > 0:
                axes.barh(y, seconds, 0.6, left, **bar_look(*look, run.estimated))
                left, used[name] = left + seconds, look
        axes.annotate(f"{run.seconds:.2f}", (left, y), (3, 0), textcoords="offset points", va="center", fontsize=9)
    axes.set_yticks(range(len(runs)), list(runs))
    axes.invert_yaxis()
    axes.margins(x=0.08)
    tidy(axes, "Where the time went", "seconds")
    legend(picture, {name: used[name] for name in names.values() if name in used})
    mark_estimates(picture, runs.values())
    return picture
