"""What a long press of Run is doing, how far it has got, and how to stop it."""

import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import ipywidgets as ui

from labkit.errors import LabkitError
from labkit.foundation.models.model import Model
from labkit.foundation.options import parse
from labkit.foundation.request.generate import make_engine, run_job
from labkit.foundation.request.job import Job
from labkit.foundation.results.run import Run
from labkit.textbook.loop import Engine, Listener
from labkit.textbook.row import Row
from labkit.textbook.scheduler import Scheduler
from labkit.widgets.controls import as_note

EVERY = 0.25  # seconds between updates, which are made inside a timed run
HOW_TO_STOP = "To stop, interrupt the kernel (■ in the toolbar)."


class Stopped(LabkitError):
    def __init__(self) -> None:
        super().__init__("Stopped. The interrupted run is not charted.")


class Progress:
    """One bar for all the runs of a press. While it cannot know how much is left, it only shows that it is busy.

    `expected` is the number of runs in a press. If it is not given, the last press tells.
    """

    def __init__(self, expected: int = 0) -> None:
        self.expected, self.finished = expected, 0
        self.bar = ui.FloatProgress(0, min=0, max=1, layout={"width": "140px", "min_width": "140px"})
        self.busy = ui.HTML('<progress style="width:140px;vertical-align:middle"></progress>')
        self.words = ui.HTML(layout={"margin": "0 0 0 8px"})
        self.box = ui.HBox(layout={"align_items": "center", "flex": "1 1 300px", "overflow": "hidden"})

    @contextmanager
    def running(self) -> Iterator[None]:
        self.finished, self.bar.value = 0, 0
        self.say("Starting.")
        try:
            yield
            self.expected = self.finished or self.expected
        finally:
            self.box.children, self.words.value = [], ""

    def say(self, text: str) -> None:
        self.words.value = as_note(f"{text} {HOW_TO_STOP}")
        is_known = self.bar.value > 0 and self.finished <= self.expected
        self.box.children = [self.bar if is_known else self.busy, self.words]

    def generate(self, model: Model, prompts: Any, **options: Any) -> Run:
        """`labkit.generate`, which moves the bar. An interrupt ends the whole press."""

        def watched(job: Job) -> Engine:
            engine = make_engine(job)
            engine.listeners = [*engine.listeners, Gauge(job.rows, engine.scheduler, self._advance)]
            self.say(f"{self._title()}: reading the prompts.")
            return engine

        if self.finished >= self.expected:
            self.expected = 0
        self.say(f"{self._title()}: checking the model and choosing kernels.")
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Interrupted")
            run = run_job(model, prompts, parse(options), watched)
        if run.interrupted:
            raise Stopped
        self._advance(1.0, "done.")
        self.finished += 1
        return run

    def _title(self) -> str:
        if self.expected == 1:
            return "Running"
        return f"Run {self.finished + 1}" + (f" of {self.expected}" if self.expected else "")

    def _advance(self, share: float, text: str) -> None:
        # A preempted row loses its keys, but not its place on the bar.
        self.bar.value = max(self.bar.value, (self.finished + share) / self.expected) if self.expected else 0
        self.say(f"{self._title()}: {text}")


class Gauge(Listener):
    """The share of a run that is done. A row's prompt counts as one step, and each token that it may get as another."""

    def __init__(self, rows: list[Row], scheduler: Scheduler, report: Callable[[float, str], None]) -> None:
        self.total, self.scheduler, self.report = len(rows), scheduler, report
        self.done = {row.index for row in rows if row.finish_reason}
        self.steps, self.due = 0, 0.0

    def token(self, row: Row) -> None:
        if row.finish_reason:
            self.done.add(row.index)

    def stepped(self) -> None:
        self.steps += 1
        if time.monotonic() < self.due:
            return
        self.due = time.monotonic() + EVERY
        live = (row for row in self.scheduler.running if not row.is_prefix and row.index not in self.done)
        shares = {row.index: _share(row) for row in live}
        text = f"step {self.steps:,}, {len(self.done):,} of {self.total:,} rows finished."
        self.report((len(self.done) + sum(shares.values())) / self.total, text)


def _share(row: Row) -> float:
    read = 1 if row.output else row.slot_table.cached / row.prompt_length
    return (read + len(row.output)) / (1 + row.limit)
