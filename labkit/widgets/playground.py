"""Every switch on one panel, with the learner's own model and prompts."""

import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import ipywidgets as ui

from labkit.data.export import write_csv
from labkit.data.scoring import RULE
from labkit.errors import LabkitError, expect
from labkit.foundation.models.model import Model
from labkit.foundation.notebook import download
from labkit.foundation.results.run import Run
from labkit.plots.comparison import draw_comparison, latest
from labkit.widgets.controls import as_error, as_html, as_note, control, flow, tabs
from labkit.widgets.experiment import MAX_BARS
from labkit.widgets.explorer import PassExplorer
from labkit.widgets.history import ChartedRun, History, replies_table, runs_table, scrolling
from labkit.widgets.panel import View
from labkit.widgets.pickers import NAMED, UPLOADED, ModelPicker, PromptPicker, loading_code
from labkit.widgets.progress import Progress
from labkit.widgets.switchboard import Switchboard

CHARTS = ("time", "throughput", "memory", "agreement")
QUANTIZED_CHARTS = ("time", "weights", "memory", "agreement")
RUNS, REPLIES, PASSES, PYTHON = "Runs", "Replies", "Passes", "In Python"


class Playground(View):
    """From the top: what to run, the switches, the button, and one view of the results at a time."""

    def __init__(self, model: Model) -> None:
        expect("model", model, Model)
        super().__init__()
        self.history, self.progress = History(), Progress(expected=1)
        self.models, self.picker = ModelPicker(model, self.progress.say), PromptPicker()
        self.board = Switchboard(self._check_switches)
        self.controls = (
            self.picker.controls | self.board.controls | {"dtype": self.models.dtype, "weights": self.models.bits}
        )
        self.status, self.links, self.text = ui.HTML(), ui.HTML(), ui.HTML()
        self.table = ui.HTML(as_note("Press Run. The results appear here."))
        self.view, self.results = tabs([RUNS, REPLIES, PASSES, PYTHON]), ui.VBox()
        self.chosen = control("of run", {"(none yet)": None})
        self.blamed: ui.HTML | None = None  # where the next error is shown
        self.explorer: PassExplorer | None = None  # it is made when it is first asked for
        self.models.name.layout.width = "315px"
        loading = self.button("Load", self.load_model)
        loading.layout.margin = "2px 18px 2px -14px"
        self.box.children = [
            flow([self.models.name, loading, self.models.dtype, self.models.bits]),
            flow([self.picker.source, self.picker.rows]),
            self.models.error,
            self.picker.box,
            self.board.box,
            self.models.draft_name,
            self.status,
            flow([self.button("Run", self.add_run, "primary"), self.progress.box]),
            self.message,
            flow([self.view, self.chosen, self.links]),
            self.results,
        ]
        for widget in (self.models.name, self.models.dtype, self.models.bits):
            widget.observe(lambda _: self._check_switches(), "value")
        for widget in (self.view, self.chosen):
            widget.observe(lambda _: self._show_view(), "value")
        self._check_switches()
        self._show_view()

    @property
    def runs(self) -> dict[str, Run]:
        return {entry.name: entry.run for entry in self.history}

    @property
    def records(self) -> list[dict[str, Any]]:
        """One for each run, for `pandas.DataFrame`."""
        return self.history.records()

    def csv(self) -> str:
        """The table of runs."""
        return write_csv(self.records)

    def outputs_csv(self) -> str:
        """Every prompt with its reply and verdict, for every run."""
        return write_csv([reply for entry in self.history for reply in entry.replies()])

    def load_model(self) -> None:
        with self.progress.running(), self._blaming(self.models.error):
            self.message.value = as_note(f"Loaded {self.models.current()}.")
        self._check_switches()

    def add_run(self) -> None:
        self.message.value = ""
        with self.progress.running():
            changed = self.board.options()
            if changed.keys() & {"temperature", "top_k", "top_p"}:
                changed.setdefault("seed", secrets.randbelow(10_000))  # so that the run can be made again
            with self._blaming(self.models.error):
                model = self.models.quantized()
            with self._blaming(self.picker.error):
                self.progress.say("Reading the prompts.")
                picked = self.picker.read(model)
            options = picked.task.options | changed
            if options.get("draft") == "model":
                options["draft"] = self.models.draft()
                changed["draft"] = options["draft"].name
            run = self.progress.generate(model, picked.task.prompts, **options)
            self.history.add(run, picked, changed, self.models.loaded[0], _code(picked.code, model, options))
            self.progress.say("Drawing.")
            self._show_runs()

    def complain(self, text: str) -> None:
        (self.blamed or self.message).value = as_error(text)
        if not self.blamed:
            self.board.blame(text)
        self.blamed = None

    @contextmanager
    def _blaming(self, place: ui.HTML) -> Iterator[None]:
        place.value, self.blamed = "", None
        try:
            yield
        except LabkitError:
            self.blamed = place
            raise

    def _check_switches(self) -> None:
        refusal = self.board.update(self.models.model if self.models.wanted == self.models.loaded else None)
        self.buttons["Run"].disabled = bool(refusal)
        self.status.value = as_error(f"Cannot run: {refusal}") if refusal else ""
        self.models.draft_name.layout.display = None if self.board.controls["draft"].value == "model" else "none"
        if self.refusal:  # it was about the settings before this change
            self.refusal, self.message.value, self.models.error.value = None, "", ""

    def _show_runs(self) -> None:
        entry = self.history[-1]
        self.table.value = runs_table(self.history)
        tasks = {each.name: each.picked.task for each in self.history}
        charts = CHARTS if not any(each.figures["quantization"] for each in self.history) else QUANTIZED_CHARTS
        self.show(draw_comparison(latest(self.runs, MAX_BARS), tasks, charts))
        lossy = [f"Lossy: {reason}." for reason in entry.run.lossy]
        self.message.value = as_note(
            "\n".join([entry.picked.description, *self._scoring(entry), *lossy, *entry.run.notes])
        )
        files = {"runs.csv": self.csv(), "outputs.csv": self.outputs_csv()}
        self.links.value = " · ".join(download(name, text.encode("utf-8-sig")) for name, text in files.items())
        # The newest is first, which is where a menu lands when its entries change.
        self.chosen.options = [(each.name, each.number - 1) for each in reversed(self.history)]
        self.chosen.value = entry.number - 1
        self._show_view()

    def _scoring(self, entry: ChartedRun) -> list[str]:
        if self.picker.source.value not in (UPLOADED, NAMED):
            return []
        if accuracy := entry.figures["accuracy"]:
            return [f"Right answers: {accuracy}", RULE]
        return ['Nothing is scored. If the file has answers, choose their column under "answers".']

    def _show_view(self) -> None:
        view = self.view.value
        self.chosen.layout.display = None if self.history and view != RUNS else "none"
        self.links.layout.display = None if view == RUNS else "none"
        if not self.history or self.chosen.value is None:
            self.results.children = [self.table]
            return
        entry = self.history[self.chosen.value]
        if view == RUNS:
            self.results.children = [self.table, self.image]
        elif view == PASSES:
            if not self.explorer or self.explorer.shown is not entry.run:
                self.explorer = PassExplorer(entry.run)
            self.results.children = [self.explorer.box]
        else:
            self.text.value = replies_table(entry) if view == REPLIES else scrolling(as_html(entry.code), 300)
            self.results.children = [self.text]


def _code(task_code: str, model: Model, options: dict[str, Any]) -> str:
    lines = ["import labkit", task_code, f"model = {loading_code(model)}"]
    arguments = {name: repr(value) for name, value in options.items()}
    if isinstance(options.get("draft"), Model):
        lines.append(f"draft = {loading_code(options['draft'])}")
        arguments["draft"] = "draft"
    call = ", ".join(["model", "task.prompts", *(f"{name}={value}" for name, value in arguments.items())])
    return "\n".join([*lines, f"run = labkit.generate({call})"])
