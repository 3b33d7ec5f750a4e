"""The benchmark's own workings. Nothing here asserts a time."""

import json
import sys

import pytest

from labkit import LabkitError
from labkit.cli.main import main
from labkit.cli.races import drafting, gpu_report, studies, workloads
from labkit.cli.races.inputs import Inputs
from labkit.foundation.results import environment
from tests.support.tiny import talking


@pytest.fixture
def as_on_a_gpu(monkeypatch):
    monkeypatch.setattr(Inputs, "on_gpu", True)
    return Inputs(shape="tiny", device="cpu", rows=6)


@pytest.mark.parametrize("workload", [workloads.one_row, workloads.word_problems])
def test_a_gpu_races_the_compiled_static_cache_last(as_on_a_gpu, workload):
    *_, race = workload(as_on_a_gpu)
    race.run(repeats=1)
    assert "compiled static cache" in race.report() and "could not run" not in race.report() and race.agrees


@pytest.mark.parametrize(("rows_that_fit", "sizes"), [(1000, [32, 96]), (50, [25, 32, 50]), (12, [6, 12]), (0, [1])])
def test_batch_sizes_fit_the_card(rows_that_fit, sizes):
    assert workloads.fitting_sizes(96, rows_that_fit) == sizes


def test_the_first_run_on_new_shapes():
    *_, labkit, peer, ratio = studies.first_run(Inputs(shape="tiny", device="cpu"))
    assert labkit.split()[0] == "labkit" and peer.split()[0] == "generate()" and "same tokens: True" in ratio


def test_the_gpu_report_survives_a_step_that_fails_and_one_that_hangs(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "hangs.py").write_text("import time; print('halfway'); time.sleep(600)", encoding="utf-8")
    steps = {"a": (9, ["no_such_module"]), "b": (9, ["json.tool", "--help"]), "c": (1, ["hangs"]), "d": (19, [])}
    monkeypatch.setattr(gpu_report, "_steps", lambda *_: steps)
    monkeypatch.setattr(gpu_report, "SECONDS", 60)
    assert main(["bench", "gpu-report", "--random", "tiny"]) == 0
    _, *parts = (tmp_path / "labkit-gpu-report.txt").read_text(encoding="utf-8").split("\n== ")
    assert "FAILED" in parts[0] and "usage" in parts[1] and "halfway\nSTOPPED" in parts[2] and "Not run" in parts[3]
    assert main(["bench", "gpu-report", "--device", "cpu"]) == 2 and "needs a CUDA" in capsys.readouterr().err


@pytest.mark.parametrize("has_card", [True, False])
def test_the_gpu_report_runs_the_gpu_tests_only_on_a_card(has_card):
    """Elsewhere they would pass on stand-ins, and read as a card's."""
    assert ("The GPU tests" in gpu_report._steps(Inputs(), "tiny", has_card)) == has_card


@pytest.mark.gpu("T4")
def test_the_benchmark_runs_on_a_gpu_and_names_it(gpu, capsys, monkeypatch):
    monkeypatch.setattr("labkit.bench.machine.measure_speeds", lambda *_: (8e12, 3e11))
    monkeypatch.setattr("labkit.cli.races.peers.generate_batch", lambda *_, **__: 1 / 0)  # it works in another thread
    flags = ["--random", "tiny", "--rows", "6", "--repeats", "1", "--dtype", "float32"]
    assert main(["bench", "word-problems", "one-row", *flags]) == 0
    report = capsys.readouterr().out
    assert environment.describe(gpu)["hardware"] in report and "6/6" in report


def test_the_race_with_llama_cpp_says_what_it_lacks(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "llama_cpp", None)
    assert main(["bench", "llama-cpp"]) == 2 and "needs llama-cpp-python" in capsys.readouterr().err
    monkeypatch.setitem(sys.modules, "llama_cpp", json)
    assert main(["bench", "llama-cpp"]) == 2 and "--gguf FILE" in capsys.readouterr().err


def test_spec_bench_reports_every_kind(tmp_path, monkeypatch):
    path, model = tmp_path / "question.jsonl", talking()
    model.tokenizer.chat_template = "{{ messages[0].content }}"
    rows = [{"category": names[-1], "turns": ["a b a b a"]} for names in drafting.KINDS.values()]
    path.write_text("\n".join(map(json.dumps, rows)), encoding="utf-8")
    monkeypatch.setattr(Inputs, "_load", lambda self, name: model)
    monkeypatch.setattr(drafting, "NEW_TOKENS", 4)
    lines = list(drafting.spec_bench(Inputs(data=path, rows=1)))[2:]
    assert [line.split(",")[0].strip() for line in lines[:7]] == list(drafting.KINDS)
    assert len(lines) > 7 and all(line.endswith("True") for line in lines)
    path.write_text(json.dumps(rows[0]), encoding="utf-8")
    with pytest.raises(LabkitError, match="no prompts for translation"):
        drafting.read_kinds(Inputs(data=path))
