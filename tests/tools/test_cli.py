import csv
import errno
import json
import os
import shutil
import signal
import subprocess
import sys
from itertools import islice
from pathlib import Path
from types import SimpleNamespace

import pytest

import labkit
from labkit.cli.main import main
from labkit.cli.races import studies
from labkit.cli.races.inputs import Inputs
from labkit.cli.races.race import Contender, Race
from labkit.foundation.kernels import choice as kernels
from tests.support.tiny import alone, ids, talking, tiny


@pytest.fixture
def here(tmp_path, monkeypatch):
    model = talking()
    model.hf.save_pretrained(tmp_path / "model")
    model.tokenizer.save_pretrained(tmp_path / "model")
    (tmp_path / "in.csv").write_text("Prompt;Answer\n007;1\n=日本;2\n", encoding="utf-16")
    monkeypatch.chdir(tmp_path)
    return model


def test_run_prints_results_and_keeps_the_rest_on_standard_error(here, capfd):
    assert main(["run", "model", "in.csv", "--max-new-tokens", "4", "--layout", "padded", "--no-sort"]) == 0
    out, err = capfd.readouterr()
    rows = [json.loads(line) for line in out.splitlines()]
    assert [row["prompt"] for row in rows] == ["007", "=日本"] and "Accuracy" in err and "padded" in err
    assert rows[0]["token_ids"] == alone(here.hf, here.tokenizer("007").input_ids, 4)


def test_run_writes_files(here):
    flags = ["--max-new-tokens=3", "--stop", r"\n", "--chat", "--draft", "model", "-o", "out.csv", "--save", "run.json"]
    assert main(["run", "model", "in.csv", *flags]) == 0
    with open("out.csv", encoding="utf-8-sig", newline="") as file:
        assert [row["prompt"] for row in csv.DictReader(file)] == ["007", "'=日本"]
    settings = labkit.Run.load("run.json").settings
    assert (settings["stop"], settings["draft"]) == (["\n"], "model")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("run model in.csv --layuot packed", "Did you mean '--layout'"),
        ("run model in.csv --cache pagd", "Did you mean 'paged'"),
        ("run model in.csv --max-rows 0", "1 or more"),
        ("run model in.csv --stop=", "not empty"),
        ("run model missing.csv", "missing.csv"),
        ("run ./no/such/model in.csv", "Found no model"),
        ("run model in.csv -o in.csv", "overwritten"),
        ("run model in.csv -o nowhere/out.csv", "Cannot write"),
        ("run model in.csv --window 100000000000000000000", "at most"),
        pytest.param(f"run model in.csv -o {'x' * 300}.csv", "255 bytes", id="a long name"),
        pytest.param(f"run {'x' * 300} in.csv", "xxx", id="a long model"),
        ("run model in.csv --save ~nobody9/x", "Cannot write"),
        ("run model ~nobody9/in.csv", "Cannot read"),
        ("bench one-roe", "Did you mean 'one-row'"),
        ("bench --repeats 0", "1 or more"),
        ("colab labkit", "unrelated package"),
        ("benhc", "Did you mean 'bench'"),
    ],
)
def test_a_mistake_is_one_line_before_torch_is_loaded(here, arguments, message):
    code = "import sys; from labkit.cli.main import main; s = main(); assert 'torch' not in sys.modules; sys.exit(s)"
    done = subprocess.run([sys.executable, "-c", code, *arguments.split()], capture_output=True, text=True)
    assert (done.returncode, done.stdout, len(done.stderr.splitlines())) == (2, "", 1)
    assert message in done.stderr


def test_a_name_that_the_outputs_encoding_lacks_is_printed_all_the_same(tmp_path):
    command = [sys.executable, "-m", "labkit", "lab", "--copy-only", "日本"]
    done = subprocess.run(command, cwd=tmp_path, env=os.environ | {"PYTHONIOENCODING": "cp1252"}, capture_output=True)
    assert done.returncode == 0 and rb"lessons to \u65e5\u672c" in done.stdout


def test_run_gives_each_rows_verdict(here, tmp_path, capfd):
    reply = labkit.generate(here, ["007"], max_new_tokens=1).texts[0]
    (tmp_path / "in.json").write_text(
        json.dumps({"prompt": ["007"] * 3, "answer": [reply, "x\n#### 77", ""]}), encoding="utf-8"
    )
    assert reply.strip() and main(["run", "model", "in.json", "--max-new-tokens=1"]) == 0
    rows = [json.loads(line) for line in capfd.readouterr().out.splitlines()]
    assert [(row["expected"], row["correct"]) for row in rows] == [(reply, True), ("77", False), ("", None)]
    assert rows[0]["got"] == reply


def after_the_first_row(monkeypatch, action):
    generate = labkit.generate

    def disturbed(*arguments, on_progress, **options):
        return generate(*arguments, on_progress=lambda done, _: done == 1 and action(), **options)

    monkeypatch.setattr(labkit, "generate", disturbed, raising=False)


TO_FOLDER = "run model in.csv --max-rows=1 --max-new-tokens=3 -o out/rows.jsonl --save out/run.json"


def kept(folder):
    rows = [json.loads(line) for line in next(folder.rglob("rows.jsonl")).read_text(encoding="utf-8").splitlines()]
    assert labkit.Run.load(next(folder.rglob("run.json"))).token_ids == [row["token_ids"] for row in rows]
    return sorted(row["finish_reason"] for row in rows)


@pytest.mark.filterwarnings("ignore:Interrupted")
@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_a_run_that_is_told_to_stop_keeps_its_finished_rows(here, tmp_path, monkeypatch, stop):
    (tmp_path / "out").mkdir()
    before, save = signal.getsignal(stop), labkit.Run.save
    after_the_first_row(monkeypatch, lambda: signal.raise_signal(stop))
    monkeypatch.setattr(labkit.Run, "save", lambda *given: (signal.raise_signal(stop), save(*given)))  # and again
    assert main(TO_FOLDER.split()) == 128 + stop
    assert kept(tmp_path / "out") == ["interrupted", "length"] and signal.getsignal(stop) == before


def test_a_folder_that_is_removed_midway_is_made_again(here, tmp_path, monkeypatch):
    (tmp_path / "out").mkdir()
    after_the_first_row(monkeypatch, lambda: shutil.rmtree("out", ignore_errors=True))
    assert main(TO_FOLDER.split()) == 0 and kept(tmp_path / "out") == ["length", "length"]


def test_results_that_cannot_go_where_they_were_sent_are_kept_elsewhere(here, tmp_path, monkeypatch, capfd):
    out = tmp_path / "out"
    out.mkdir()
    after_the_first_row(monkeypatch, lambda: (shutil.rmtree(out, ignore_errors=True), out.touch()))
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    assert main(TO_FOLDER.split()) == 2 and kept(tmp_path) == ["length", "length"]
    assert f"kept in {next(tmp_path.rglob('rows.jsonl'))}" in capfd.readouterr().err


def test_the_benchmark_runs_on_a_random_model(capfd):
    assert main(["bench", "word-problems", "one-row", "--random", "tiny", "--rows", "6", "--repeats", "1"]) == 0
    report = capfd.readouterr().out
    assert report.count("6/6") + report.count("could not run") == 5 and report.count(" 1/1") == 3


def test_the_four_modes_study_reports_accuracy_and_agreement(here, tmp_path, capfd):
    problems = [
        {"Body": f"Bo has {'9' * n} hats.", "Question": "How many?", "Answer": n, "Equation": ""} for n in (1, 3)
    ]
    (tmp_path / "svamp.json").write_text(json.dumps(problems), encoding="utf-8")
    model = talking(max_position_embeddings=512)
    model.hf.save_pretrained(tmp_path / "model")
    assert main(["bench", "four-modes", "--model", "model", "--data", "svamp.json"]) == 0
    report = capfd.readouterr().out
    assert report.count(" 2/2 ") == report.count("95% interval") == 4


def test_the_scale_study_counts_the_work_and_not_the_kernels_copy_of_the_weights(monkeypatch):
    monkeypatch.setattr(kernels, "_fastest", lambda model: ("stacked",) * len(kernels.TOKEN_COUNTS))
    _, _, line = islice(studies.scale(Inputs(shape="tiny", device="cpu", rows=1)), 3)
    name, _, tokens, _, _, peak, *_ = line.replace("x", "").split()
    assert name == "prompts" and float(tokens) == 10 and 7 < float(peak) < 11


def test_the_benchmark_interleaves_and_notices_other_tokens():
    order, run = [], labkit.generate(tiny(), [ids(3)], max_new_tokens=2)
    ours = Contender("ours", {"": lambda: (order.append("a"), run)[1]})
    theirs = Contender("theirs", {"": lambda: (order.append("b"), [[5, 5, 5]])[1]})
    race = Race("title", tiny(), [ours, theirs])
    race.run(repeats=2)
    assert "".join(order) == "ababba" and not race.agrees and "0/1" in race.report()


def full_disk(*_):
    raise OSError(errno.ENOSPC, "No space left on device")


@pytest.mark.parametrize(
    "flags", [["-o", "out.csv"], ["--save", "run.json"], ["-o", "out.jsonl", "--save", "run.json"]]
)
def test_on_a_full_disk_the_rows_are_printed(here, flags, capfd, monkeypatch):
    monkeypatch.setattr(os, "fsync", full_disk)
    assert main(["run", "model", "in.csv ", "--max-new-tokens=2", *flags]) == 2
    out, err = capfd.readouterr()
    assert [json.loads(line)["prompt"] for line in out.splitlines()] == ["007", "=日本"] and "No space left" in err
    assert sorted(os.listdir()) == ["in.csv", "model"]


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="no /dev/full")
@pytest.mark.parametrize("disk_is_full", [False, True])
def test_rows_that_cannot_be_printed_go_to_a_file_or_to_standard_error(here, disk_is_full, tmp_path):
    code = "import os, sys; from labkit.cli.main import main\n"
    code += "os.fsync = lambda _: os.write(os.open('/dev/full', os.O_WRONLY), b'x')\n" * disk_is_full
    with open("/dev/full", "wb") as full:
        command = [sys.executable, "-c", code + "sys.exit(main())", "run", "model", "in.csv", "--max-new-tokens=2"]
        variables = os.environ | {"TMPDIR": str(tmp_path)}
        done = subprocess.run(command, stdout=full, stderr=subprocess.PIPE, encoding="utf-8", env=variables)
    kept = done.stderr if disk_is_full else next(tmp_path.glob("labkit-*/rows.jsonl")).read_text(encoding="utf-8")
    assert done.returncode == 2 and kept.count('{"prompt"') == 2
    assert "Traceback" not in done.stderr and "Exception" not in done.stderr and done.stderr.count("labkit:") == 1


def test_neither_a_full_standard_error_nor_half_an_emoji_loses_the_rows(here, monkeypatch):
    Path("in.jsonl").write_text('{"prompt": "hi", "answer": "\\ud83d x"}', encoding="utf-8")
    monkeypatch.setattr(sys, "stderr", SimpleNamespace(write=full_disk, flush=full_disk, isatty=bool))
    assert main(["run", "model", "in.jsonl", "--max-new-tokens=2", "-o", "out.csv"]) == 0
    assert '"hi"' in Path("out.csv").read_text(encoding="utf-8")
