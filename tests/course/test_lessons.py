"""What nbval cannot try: a GPU, and every control of every panel. Tiny models keep that quick."""

import json
import linecache
import re
import sys
import warnings
from contextlib import contextmanager
from copy import deepcopy
from functools import cache
from traceback import walk_stack

import matplotlib
import pytest
from transformers import AutoTokenizer

import labkit
from labkit import exercises, simulation, widgets
from labkit.bench import machine
from labkit.data import builtin
from labkit.foundation.files import notebook_paths
from labkit.foundation.kernels import choice as kernels
from labkit.foundation.models import hub, loading, names
from labkit.foundation.models.loading import pick_dtype
from labkit.simulation import hardware
from labkit.teaching import devices
from labkit.widgets.panel import View
from tests.support.driving import drive, press_run
from tests.support.tiny import build
from tests.support.tiny_images import seeing

every_notebook = pytest.mark.parametrize("path", notebook_paths(), ids=lambda path: path.stem)


def code_cells(path):
    return [cell for cell in json.loads(path.read_text(encoding="utf-8"))["cells"] if cell["cell_type"] == "code"]


@cache
def small_model(name=names.CPU_MODEL, **_):
    if "whisper" in name:
        return loading.load(name, device="cpu") if name == names.WHISPER_DRAFT else small_model(names.WHISPER_DRAFT)
    if name == names.IMAGE_MODEL:
        return seeing("idefics3")
    tokenizer = AutoTokenizer.from_pretrained(names.CPU_MODEL)
    hf = build("llama", len(name), vocab_size=len(tokenizer), max_position_embeddings=8192, eos_token_id=2)
    hf.name_or_path = name
    return labkit.Model(hf, tokenizer)


def shown_code(sources):
    """The functions whose source a lesson shows. Such a cell imports them itself."""
    shown = []
    for source in sources:
        if "\nSource(" in source:
            exec(source.replace("\nSource(", "\nshow("), {"show": lambda *functions: shown.extend(functions)})
    return {function.__code__ for function in shown}


@contextmanager
def running(waiting):
    """Takes each function out of `waiting` when it runs. The probe's passes do not count."""

    def note(frame, event, argument):
        if frame.f_code in waiting and not any("probe" in each.f_code.co_filename for each, _ in walk_stack(frame)):
            waiting.remove(frame.f_code)
        if not waiting:
            sys.setprofile(None)

    sys.setprofile(note)
    try:
        yield waiting
    finally:
        sys.setprofile(None)


@pytest.fixture
def panels(monkeypatch):
    """The panels that a lesson makes. Its data and its simulations are cut short."""
    matplotlib.use("agg")  # or pandas opens a window, on a desktop
    panels, original = [], View.__init__
    monkeypatch.setattr(View, "__init__", lambda self: (panels.append(self), original(self))[1])
    monkeypatch.setattr("torch.compile", lambda forward: forward)
    monkeypatch.setattr(kernels, "WORTH_TUNING", float("inf"))
    for name in ("asdiv", "svamp"):
        monkeypatch.setattr(f"labkit.data.word_problems.{name}", lambda: builtin.stock_questions(2))
    for name, few in {"TRIES": 1, "FEWEST": 10, "MOST": 20}.items():
        monkeypatch.setattr(f"labkit.simulation.search.{name}", few)
    short = simulation.Load([(400 + 270 * row, 20) for row in range(14)] * 2, [0.0] * 28)
    monkeypatch.setattr(simulation, "chat_load", lambda *_: short)
    return panels


def sources_of(path):
    return ["".join(cell["source"]) for cell in code_cells(path)[1:]]  # the first only installs labkit


def run_cell(source, name, variables):
    linecache.cache[name] = len(source), None, source.splitlines(keepends=True), name  # as IPython does, for `inspect`
    exec(compile(source, name, "exec"), variables)


def load_with(monkeypatch, load):
    monkeypatch.setattr(labkit, "load", load, raising=False)
    monkeypatch.setattr(devices, "load", load)


@pytest.mark.checkpoint
@pytest.mark.gpu("T4")
@every_notebook
def test_every_cell_and_control_works_on_a_gpu_and_the_source_that_is_shown_has_run(
    gpu, path, panels, monkeypatch, capsys
):
    loaded = []

    def load(name=names.CPU_MODEL, dtype=None):
        small = small_model(name)
        hf = deepcopy(small.hf).to(gpu, pick_dtype(dtype, gpu))
        loaded.append(labkit.Model(hf, small.processor or small.tokenizer))
        return loaded[-1]

    load_with(monkeypatch, load)
    monkeypatch.setattr(hub, "download", lambda name: 0)
    monkeypatch.setattr(machine, "measure_speeds", lambda *_: (8e12, 3e11))  # products that take a CPU minutes
    monkeypatch.setattr(hardware, "this_machine", lambda: hardware.DEVICES["T4"])
    variables, idle, sources = {"__name__": "__main__"}, [], sources_of(path)
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        with running(shown_code(sources)) as never_ran:
            for number, source in enumerate(sources):
                run_cell(source, f"<{path.stem} {number}>", variables)
        assert not never_ran and not any(panel.refusal for panel in panels)
        for panel in panels.copy():
            assert not press_run(panel) and panel.image.value
            if not isinstance(panel, widgets.Playground):  # test_playground.py drives its switches
                # Refused: only the nonsense that `drive` types, and a model that is too large for a simulated card.
                assert all("<b>$x^$" in refusal or "does not fit on" in refusal for refusal in drive(panel, idle))
    assert not idle
    assert panels and {model.device.type for model in loaded} <= {gpu.type}
    assert not capsys.readouterr().err


@every_notebook
def test_saved_notebooks_read_well_without_a_kernel(path):
    outputs = [output for cell in code_cells(path) for output in cell["outputs"]]
    assert all(cell["execution_count"] for cell in code_cells(path))
    assert any("image/png" in output.get("data", {}) for output in outputs)
    assert not any(output.get("name") == "stderr" or output["output_type"] == "error" for output in outputs)
    assert "jupyter.widget" not in path.read_text(encoding="utf-8")
    for link in re.findall(r"\]\((\w+\.ipynb)\)", path.read_text(encoding="utf-8")):
        assert (path.parent / link).exists()


def test_every_exercise_is_in_its_lesson():
    for name, exercise in exercises.CATALOGUE.items():
        (path,) = [path for path in notebook_paths() if int(path.name[:2]) == exercise.lesson]
        sources = ["".join(cell["source"]) for cell in code_cells(path)]
        assert any(f"def {name}(" in source and source.endswith(f"exercises.check({name})") for source in sources)
