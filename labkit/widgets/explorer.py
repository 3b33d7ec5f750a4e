"""The picture of a pass, with a slider over the passes."""

from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache
from itertools import product
from math import prod
from typing import Any

import ipywidgets as ui

from labkit.errors import LabkitError
from labkit.foundation.results.run import Run
from labkit.plots import draw_pass
from labkit.plots.passes import MAX_ROWS
from labkit.plots.style import Picture
from labkit.teaching.mistakes import Outcome
from labkit.widgets.panel import Panel

Subject = Run | Outcome
MAX_RUNS = 16


class PassExplorer(Panel):
    """Of one run, or of `source(**values)`: the run that the controls ask for. `start` is the first pass shown."""

    packed_masks = MAX_ROWS  # how many rows' masks the picture of a packed pass shows at once

    def __init__(self, source: Run | Callable[..., Subject], start: int = 0, **controls: Any) -> None:
        if not callable(source) and not hasattr(source, "trace") and not isinstance(source, Outcome):
            raise LabkitError(f"A pass explorer needs a Run, or a function that returns one, not {source!r:.80}.")
        if not hasattr(start, "__index__") or start < 0:
            raise LabkitError(f"start must be the number of a pass, 0 or more, not {start!r:.80}.")
        self.subject = lru_cache(MAX_RUNS)(source if callable(source) else lambda: source)
        look = {"style": {"description_width": "initial"}, "continuous_update": False}
        self.slider = ui.IntSlider(start, 0, max(start, 1), description="pass", **look)
        self.row = ui.Dropdown(options=[("any", -1)], description="full mask of row", style=look["style"])
        self.row.layout.width = "auto"
        self.shown: Subject | None = None
        super().__init__(self._draw, **controls, pass_number=self.slider, row=self.row)
        self._run_ahead({name: [False, True] if isinstance(v, bool) else v for name, v in controls.items()})

    def _run_ahead(self, choices: dict[str, Any]) -> None:
        """A few short runs are made now, so that no control has to wait for the model."""
        if all(isinstance(v, list | tuple) for v in choices.values()) and prod(map(len, choices.values())) <= MAX_RUNS:
            for values in product(*choices.values()):
                with suppress(LabkitError):  # shown when the learner gets there
                    self.subject(**dict(zip(choices, values, strict=True)))

    def _draw(self, pass_number: int, row: int, **values: Any) -> tuple[Picture, str]:
        subject = self.subject(**values)
        run = subject.run if isinstance(subject, Outcome) else subject
        if not getattr(run, "trace", None):
            raise LabkitError(f"A pass explorer needs a Run with at least one pass, not {run!r:.80}.")
        if subject is not self.shown:
            self.shown, self.slider.max = subject, len(run.trace) - 1
            self.row.options = [("any", -1), *((str(n), n) for n in range(min(len(run.texts), 200)))]
            self.row.value = row if row < len(run.texts) else -1
            self.arrive(subject)
        pass_ = run.trace[self.slider.value]
        self.row.disabled = len(pass_.feeds) <= (self.packed_masks if pass_.packed else 1)  # all are in view already
        return self.picture(subject, self.slider.value, None if self.row.value < 0 else self.row.value)

    def arrive(self, subject: Any) -> None:
        """Another run has been chosen."""

    def picture(self, subject: Any, number: int, row: int | None) -> tuple[Picture, str]:
        trace = subject.trace
        texts = ", ".join(f"row {row} {text[:40]!r}" for row, text in enumerate(subject.texts[:3]))
        caption = (
            f"The whole run: {len(trace)} passes, {trace.tokens_computed} tokens computed, {trace.pad_tokens} pads, "
            f"{subject.seconds * 1e3:.0f} ms{', estimated' if subject.estimated else ''}.\nOutput: {texts}"
        )
        return draw_pass(subject, number, row), "\n".join([caption, *subject.notes])
