"""Comparing, saving and loading runs, and what they cost to keep."""

import gc
import json
import os
import weakref
from dataclasses import replace

import pytest

import labkit
from labkit import LabkitError, Run, plots
from labkit.bench.machine import peak_tensor_bytes
from labkit.data.task import Task
from tests.support.driving import words_in
from tests.support.saved_runs import FIRST_FORMAT, view
from tests.support.tiny import ids, scripted, talking, tiny, with_prefix


def test_equal_accuracy_is_not_agreement():
    model, task = talking(), Task("t", ["a", "b"], ["1", "1"])
    runs = [
        labkit.generate(model, task.prompts, max_new_tokens=2, logits_processors=[scripted(1, script)])
        for script in model.tokenizer(["23", "24"]).input_ids
    ]
    assert task.score(runs[0]) == task.score(runs[1]) and task.score(runs[0]).cut_off == 2
    comparison = runs[0].compare(runs[1])
    assert (comparison.same, comparison.agreeing, comparison.first_difference) == (False, 0, [1, 1])


def test_the_second_format_opens_whole():
    run = labkit.Run.load(FIRST_FORMAT.with_name("run-v2.json"))  # never regenerate it either
    assert (run.estimated, run.trace.preemptions, len(run.trace)) == (True, 3, 24)
    assert run.token_ids[0] == [27, 27, 5, 46, 52, 19, 32, 19, 32, 20] and run.seconds == pytest.approx(
        0.19284, abs=1e-5
    )


@pytest.mark.parametrize("options", [{"layout": "gap", "draft": "lookup"}, {"num_beams": 2, "map_memory": True}])
def test_a_run_comes_back_whole(tmp_path, options):
    run = labkit.generate(talking(), ["same 日本", "same <b>"], max_new_tokens=6, stop=["zz"], **options)
    run.save(tmp_path / "run.json")
    assert view(Run.load(tmp_path / "run.json")) == view(run)
    (tmp_path / "wide.json").write_text((tmp_path / "run.json").read_text(encoding="utf-8"), encoding="utf-16")
    assert view(Run.load(tmp_path / "wide.json")) == view(run)


def test_the_first_format_still_opens():
    run = Run.load(FIRST_FORMAT)
    assert run.texts[0].startswith(" Paris") and run.environment["model"] == "SmolLM2-135M-Instruct"
    assert (run.layout, run.trace[1].pad_tokens, run.trace[0].kind) == ("gap", 5, "prefix")
    assert any("gap layout" in text and "pads: 5;" in text for text in words_in(plots.draw_pass(run, 1)))


def test_a_failed_save_keeps_the_old_file(tmp_path, monkeypatch):
    def full(_):
        raise OSError(28, "No space left on device")

    (tmp_path / "run.json").write_text("old", encoding="utf-8")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(LabkitError, match="No space"):
        Run.load(FIRST_FORMAT).save(tmp_path / "run.json")
    assert [path.read_text(encoding="utf-8") for path in tmp_path.iterdir()] == ["old"]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda text: text[:100], "cut short"),
        (lambda text: "[]", "not a saved labkit run"),
        (lambda text: json.dumps(json.loads(text) | {"version": 99}), "Upgrade labkit"),
        (lambda text: json.dumps(json.loads(text) | {"histories": []}), "damaged"),
        (lambda text: text.replace('"memory_map":', '"table_map":[[["x"]]],"memory_map":'), "damaged"),
    ],
)
def test_a_bad_file_is_named(tmp_path, change, message):
    (tmp_path / "run.json").write_text(change(FIRST_FORMAT.read_text(encoding="utf-8")), encoding="utf-8")
    with pytest.raises(LabkitError, match=message):
        Run.load(tmp_path / "run.json")


@pytest.mark.parametrize("layout", ["padded", "packed"])
def test_the_trace_grows_no_faster_than_the_work(tmp_path, layout):
    def size(rows, length, new_tokens):
        prompts = [ids(length + n % 3, n) for n in range(rows)]
        labkit.generate(tiny(), prompts, max_new_tokens=new_tokens, layout=layout).save(tmp_path / "run.json")
        return (tmp_path / "run.json").stat().st_size

    base = size(4, 10, 10)
    assert max(size(40, 10, 10), size(4, 100, 10), size(4, 10, 100)) < 10.5 * base


def test_a_run_keeps_no_tensor_alive(monkeypatch):
    from labkit.textbook.caches.store import Store

    stores, original = [], Store.__init__
    monkeypatch.setattr(
        Store, "__init__", lambda self, *given: (stores.append(weakref.ref(self)), original(self, *given))[1]
    )
    gc.disable()  # a cycle would hold a GPU's memory until the collector happened to run
    try:
        run = labkit.generate(tiny(), with_prefix(5, 2, 3), max_new_tokens=4, draft=tiny(), draft_tokens=2)
        assert len(run.trace) and stores and not any(store() for store in stores)
    finally:
        gc.enable()


def test_peak_tensor_bytes_counts_what_is_alive_together():
    import torch

    def work():
        kept = torch.ones(1000)
        for _ in range(3):
            kept.view(10, 100).add_(1)
            torch.ones(500)

    assert peak_tensor_bytes(work) == 4 * 1500


@pytest.mark.skipif(os.name != "posix", reason="file modes are POSIX's")
@pytest.mark.parametrize("mode", [0o600, 0o400, 0o664])
def test_saving_over_a_file_keeps_its_mode_and_syncs_all_of_it(mode, tmp_path, monkeypatch):
    run, path, synced = labkit.generate(tiny(), [[3]], max_new_tokens=1), tmp_path / "run.json", []
    path.touch()
    path.chmod(mode)
    monkeypatch.setattr(os, "fsync", lambda file: synced.append(os.fstat(file).st_size))
    run.save(path)
    assert (path.stat().st_mode & 0o777, synced) == (mode, [path.stat().st_size])


@pytest.mark.parametrize("name", ["x" * 300, "~nobody9/run.json"])
def test_a_name_that_cannot_be_is_refused(name):
    for use in (labkit.generate(tiny(), [[3]], max_new_tokens=1).save, labkit.Run.load, labkit.read_prompts):
        with pytest.raises(labkit.LabkitError, match="Cannot (read|write)"):
            use(name)


@pytest.mark.parametrize("chunk_size", [None, 3])
@pytest.mark.parametrize("shared_tokens", [0, 8])
def test_recomputed_tokens_are_what_a_lack_of_memory_adds(chunk_size, shared_tokens, tmp_path):
    roomy, tight = (
        labkit.simulate(
            "smollm2-135m", [(20, 40)] * 6, chunk_size=chunk_size, shared_tokens=shared_tokens, memory_limit=limit
        )
        for limit in (None, 4e6)
    )
    added = tight.trace.tokens_computed - roomy.trace.tokens_computed
    assert roomy.trace.recomputed_tokens == 0 and tight.record()["recomputed_tokens"] == added > 0
    tight.save(tmp_path / "run.json")
    picture = plots.draw_timeline({"": Run.load(tmp_path / "run.json")})
    title = picture.axes[0].get_title("left")
    assert f"{added} recomputed tokens" in title and "wasted" not in title and "recomputed" in words_in(picture)


def test_a_row_without_a_cache_or_with_rejected_drafts_has_recomputed_nothing():
    for options in ({"cache": "none"}, {"draft": lambda tokens, count: [3] * count}, {"drop_finished": False}):
        assert not labkit.generate(tiny(), [ids(4), ids(6)], max_new_tokens=[3, 8], **options).trace.recomputed_tokens


def test_drift_compares_only_the_same_tokens_after_the_same_text():
    run = labkit.generate(tiny(), [[5, 6]], max_new_tokens=3)
    reference = replace(run, token_ids=[[1, 2, 3]], logprobs=[[-1.0, -1.0, -1.0]])
    parts_later = replace(run, token_ids=[[1, 9, 3]], logprobs=[[-1.25, -8.0, -9.0]]).compare(reference)
    assert parts_later.drift == 0.25 and repr(parts_later).endswith("drift 0.25 where they still agree")
    parts_at_once = replace(run, token_ids=[[9, 2, 3]], logprobs=[[-8.0] * 3]).compare(reference)
    assert repr(parts_at_once) == "0 of 1 rows agree; first difference: row 0, token 0"
