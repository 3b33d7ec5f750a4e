"""The picture of a pass, with a slider over the passes."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

import ipywidgets as ui

from labkit.plots import draw_pass
from labkit.plots.style import Picture
from labkit.results.run import Run
from labkit.teaching.mistakes import Outcome
from labkit.widgets.panel import Panel

Subject = Run | Outcome


class PassExplorer(Panel):
    """Of one run, or of `source(**values)`: the run that the controls ask for. `start` is the first pass shown."""

    def __init__(self, source: Run | Callable[..., Subject], start: int = 0, **controls: Any) -> None:
        # Remembered, so that the slider and a switch flipped back never wait for the model.
        self.subject = lru_cache(16)(source if callable(source) else lambda: source)
        look = {"style": {"description_width": "initial"}, "continuous_update": False}
        self.slider = ui.IntSlider(start, 0, max(start, 1), description="pass", **look)
        self.row = ui.Dropdown(options=[("any", -1)], description="full mask of row", style=look["style"])
        self.row.layout.width = "auto"
        self.shown: Subject | None = None
        super().__init__(self._draw, **controls, pass_number=self.slider, row=self.row)

    def _draw(self, pass_number: int, row: int, **values: Any) -> tuple[Picture, str]:
        subject = self.subject(**values)
        run = subject.run if isinstance(subject, Outcome) else subject
        if subject is not self.shown:
            self.shown, self.slider.max = subject, len(run.trace) - 1
            self.row.options = [("any", -1), *((str(n), n) for n in range(min(len(run.texts), 200)))]
            self.row.value = row if row < len(run.texts) else -1
            self.arrive(subject)
        return self.picture(subject, self.slider.value, None if self.row.value < 0 else self.row.value)

    def arrive(self, subject: Any) -> None:
        """Another run has been chosen."""

    def picture(self, subject: Any, number: int, row: int | None) -> tuple[Picture, str]:
        trace, texts = subject.trace, ", ".join(f"{text[:40]!r}" for text in subject.texts[:3])
        caption = (
            f"The whole run: {len(trace)} passes, {trace.tokens_computed} tokens computed, {trace.pad_tokens} pads, "
            f"{subject.seconds * 1e3:.0f} ms.\nOutput: {texts}"
        )
        return draw_pass(subject, number, row), "\n".join([caption, *subject.notes])
