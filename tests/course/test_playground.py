"""The playground, driven from Python. tests/test_browser.py has what only a browser shows."""

import csv
import io
import weakref
from dataclasses import fields
from datetime import datetime

import ipywidgets as ui
import pytest

import labkit
from labkit import widgets
from labkit.foundation.options import Options
from labkit.plots.style import Picture
from labkit.widgets import pickers, playground
from labkit.widgets.history import SHORTER, replies_table
from labkit.widgets.switchboard import GROUPS, PRESETS
from tests.support.driving import NASTY, drive, settings_of
from tests.support.tiny import byte_tokenizer, talking


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    """Two models whose tokenizers differ."""
    root = tmp_path_factory.mktemp("models")
    for name, model in {"m": talking(), "other": talking(byte_tokenizer(bos=True))}.items():
        model.hf.save_pretrained(root / name)
        model.tokenizer.save_pretrained(root / name)
    return root


@pytest.fixture
def charted(monkeypatch):
    """The names in each chart. Drawing is the slow part, and is tested elsewhere."""
    names = []
    monkeypatch.setattr(playground, "draw_comparison", lambda runs, *_: (names.append(list(runs)), Picture(0.1))[1])
    return names


@pytest.fixture
def ground(folders, charted):
    panel = widgets.Playground(labkit.load(folders / "m"))
    panel.models.draft_name.value, panel.picker.source.value = str(folders / "m"), "typed"
    panel.controls["max_new_tokens"].value = 5
    return panel


def press(panel, label="Run"):
    panel.buttons[label].click()
    assert panel.failure is None
    return panel.refusal


def last(panel):
    return list(panel.runs.values())[-1]


def upload(panel, name, content):
    panel.picker.source.value = "an uploaded file"
    if ui.__version__.startswith("7"):
        panel.picker.upload.button.set_trait("value", {name: {"content": content}})
    else:
        file = {"name": name, "type": "", "size": 1, "content": memoryview(content), "last_modified": datetime.now()}
        panel.picker.upload.button.value = (file,)


def test_every_option_that_a_menu_can_hold_has_a_switch():
    for_code_only = {"stop_when", "eos_token_id", "prefix", "arrivals", "logits_processors", "language", "task"}
    for_code_only |= {"on_token", "on_progress", "map_memory", "json_schema", "regex", "policy"}
    assert {name for group in GROUPS.values() for name in group} == {f.name for f in fields(Options)} - for_code_only


def test_every_switch(ground, monkeypatch):
    monkeypatch.setattr(playground.Playground, "_show_runs", lambda *_: None)
    monkeypatch.setattr("torch.compile", lambda forward: forward)
    needs = {"sink_tokens": ("window", 16), "draft_tokens": ("draft", "lookup"), "draft_schedule": ("draft", "model")}
    needs |= {"block_size": ("cache", "paged"), "cache_bits": ("cache", "quantized")}
    needs |= {"length_penalty": ("num_beams", 2), "chunk_remainder": ("chunk_size", 8)}
    needs |= {"share_encoder": ("draft", "model")}
    switches = ground.board.controls
    for name, widget in switches.items():
        assert widget.disabled == (name in needs)
        other, value = needs.get(name, ("sort", True))
        before, switches[other].value = switches[other].value, value
        assert not widget.disabled
        for trait, setting in settings_of(widget):
            setattr(widget, trait, setting)
            assert not ground.buttons["Run"].disabled and press(ground) is None
            assert name == "stop" or widget.value in (None, "model", last(ground).settings[name])
        switches[other].value = before


@pytest.mark.gpu("T4")
def test_the_kernel_menu_offers_only_what_the_model_can_run(gpu):
    panel = playground.Playground(talking())
    menu = panel.controls["kernel"]
    menu.value = "stacked"
    there = talking()
    there.hf.to(gpu)
    panel.board.update(there)
    assert {value for _, value in menu.options} == {"auto", "torch", "fused"} and menu.value == "auto"
    assert panel.board.preset.value == "labkit's defaults" and not panel.board.settling


def test_a_preset_sets_every_switch_and_a_switch_unsets_the_preset(ground):
    for name, preset in PRESETS.items():
        ground.board.preset.value = name
        assert ground.board.options() == preset.options and press(ground) is None
        assert preset.options.items() <= last(ground).settings.items()
        assert bool(last(ground).lossy) == preset.line.startswith("Lossy")
    ground.controls["max_rows"].value = 2
    assert ground.board.preset.value == "your own" and "max_rows=2" in ground.board.preset_line.value


def test_errors_stand_beside_their_cause(ground):
    def marked():
        return {name for name, hint in ground.board.hints.items() if 'role="alert"' in hint.value}

    ground.controls["num_beams"].value = 2
    assert ground.controls["draft"].disabled and "beams keep several" in ground.board.hints["draft"].value
    ground.controls["window"].value, ground.controls["cache"].value = 16, "paged"
    assert ground.buttons["Run"].disabled and "window belongs to" in ground.status.value
    assert marked() == {"window", "cache"}
    ground.board.preset.value = "labkit's defaults"
    ground.controls["cache_capacity"].value, ground.picker.typed.value = 256, "a" * 300
    assert "Raise cache_capacity" in press(ground) and marked() == {"cache_capacity"}
    ground.controls["cache_capacity"].value, ground.picker.typed.value = None, " "
    assert press(ground) in ground.picker.error.value and not marked() and not ground.message.value
    ground.picker.typed.value, name, ground.models.name.value = "a", ground.models.name.value, "/no/such/folder"
    assert "Found no model" in press(ground) and "Found no model" in ground.models.error.value
    ground.models.name.value = name
    assert press(ground) is None and not ground.models.error.value + ground.picker.error.value


def test_every_change_is_named_and_rows_compare_on_their_common_length(ground):
    press(ground)
    for name, value in {"max_new_tokens": 16, "draft": "lookup", "stop": r"\n\n"}.items():
        ground.controls[name].value = value
    press(ground)
    first, second = csv.DictReader(io.StringIO(ground.csv()))
    assert second["run"] == r"2. draft=lookup, max_new_tokens=16, stop='\n\n'"
    assert "max_new_tokens=16" in second["settings"] and "max_new_tokens=5" in first["settings"]
    assert (first["agreement"], second["agreement"]) == ("the reference", "2 of 2, on their common length")
    assert second["compared with"] == first["run"]


def test_run_takes_the_named_model_after_freeing_the_old_one(ground, folders, monkeypatch):
    press(ground)
    old, alive = weakref.ref(ground.models.model.hf), []
    monkeypatch.setattr(pickers, "load", lambda *a, **k: (alive.append(old()), labkit.load(*a, **k))[1])
    ground.models.name.value = str(folders / "other")
    press(ground)
    assert [record["agreement"] for record in ground.records] == ["not compared"] * 2
    old, ground.controls["dtype"].value = weakref.ref(ground.models.model.hf), "bfloat16"
    press(ground)
    assert alive == [None, None]
    assert [(r["run"].removesuffix(", max_new_tokens=5"), r["compared with"][:1]) for r in ground.records[1:]] == [
        ("2. other", ""),
        ("3. other, bfloat16", "2"),
    ]
    assert last(ground).environment["dtype"] == "bfloat16"


def test_a_model_without_a_name_is_never_lost(charted):
    panel = widgets.Playground(talking())
    panel.picker.source.value, panel.controls["dtype"].value = "typed", "float16"
    assert "Hub name" in press(panel)
    panel.controls["dtype"].value, panel.models.name.value = "float32", "/no/such/folder"
    assert "Found no model" in press(panel)
    panel.models.name.value = ""
    assert press(panel) is None


def test_a_long_chart_keeps_the_references_of_the_table(ground, charted):
    press(ground)
    ground.picker.typed.value = "others"
    for _ in range(14):
        press(ground)
    assert len(charted[-1]) == 12 and charted[-1][0] == ground.records[-1]["compared with"] == list(ground.runs)[1]


def test_a_task_brings_its_own_settings(ground):
    ground.controls["max_new_tokens"].value, ground.picker.rows.value = None, 2
    for source, limit, stop in [("stock questions", 5, ["\n"]), ("code edits", 64, []), ("uneven requests", 32, [])]:
        ground.picker.source.value = source
        assert press(ground) is None
        assert (last(ground).settings["max_new_tokens"], last(ground).settings["stop"]) == (limit, stop)
    ground.picker.source.value, ground.controls["stop"].value = "stock questions", "none"
    assert press(ground) is None and last(ground).settings["stop"] == []


@pytest.mark.parametrize("source", ["typed", "upload", "path", "stock questions"])
def test_the_python_makes_a_sampled_run_again_from_anywhere(ground, tmp_path, monkeypatch, source):
    content = b"prompt,answer\n" + b"".join(b"%d,7\n" % n for n in range(10))
    (tmp_path / "a.csv").write_bytes(content)
    monkeypatch.chdir(tmp_path)
    ground.picker.path.value, ground.picker.chat.value, ground.picker.rows.value = "a.csv", True, 2
    upload(ground, "never saved.csv", content)
    if source != "upload":
        ground.picker.source.value = "a path or a Hub data set" if source == "path" else source
    ground.controls["draft"].value, ground.controls["temperature"].value = "model", 1.5
    assert press(ground) is None
    monkeypatch.chdir(tmp_path.parent)
    names = {}
    exec(ground.history[-1].code, names)
    assert (names["run"].token_ids, names["run"].settings) == (last(ground).token_ids, last(ground).settings)
    assert ("the first 2 of 10" in ground.message.value) == (source in ("upload", "path"))
    assert ("the first 2 of 10" in ground.records[0]["data"]) == (source in ("upload", "path"))


def test_every_row_shows_its_prompt_reply_answer_and_verdict(ground):
    ground.picker.typed.value = "\n".join(NASTY)
    press(ground)
    assert [row["prompt"] for row in csv.DictReader(io.StringIO(ground.outputs_csv()))] == [*NASTY[:3], "'=1+1"]
    entry = ground.history[0]
    entry.run.texts[:] = [" 7", " 8", "", "<script>"]
    object.__setattr__(entry.picked.task, "answers", ["7", "<script>", "", "7"])
    assert [reply["verdict"] for reply in entry.replies()] == ["right", "wrong", "", "wrong"]
    ground.view.value = "Replies"
    shown = ground.text.value
    assert shown.count("<b>wrong</b>") == 2 and shown.count("&lt;script&gt;") == 3 and NASTY[2] in shown
    assert "<script>" not in shown + ground.message.value + ground.text.value + ground.table.value


def test_the_passes_of_any_run_can_be_seen(ground):
    ground.view.value = "Passes"
    press(ground)
    ground.controls["layout"].value = "padded"
    press(ground)
    assert ground.explorer.box in ground.results.children and ground.explorer.shown is last(ground)
    ground.chosen.value = 0
    assert ground.explorer.shown.layout == "packed" and drive(ground.explorer) == []


def test_uploads_and_paths_are_read_with_flags(ground, tmp_path):
    content = b"ask;reply\r\n007;1,5\r\n"
    ground.picker.source.value = "an uploaded file"
    assert "No file" in press(ground)
    upload(ground, "a.csv", content)
    assert "--prompt-column" in press(ground)
    ground.picker.flags.value = "--prompt-column ask --answer-column=reply"
    assert press(ground) is None
    (tmp_path / "a.csv").write_bytes(content)
    ground.picker.source.value, ground.picker.path.value = "a path or a Hub data set", str(tmp_path / "a.csv")
    assert press(ground) is None
    assert [(e.picked.task.prompts, e.picked.task.answers) for e in ground.history] == [(["007"], ["1.5"])] * 2


def test_questions_go_as_chats_with_room_for_a_sentence_and_the_rule_is_on_screen(ground):
    ground.controls["max_new_tokens"].value = None
    upload(ground, "quiz.csv", b"Question,Answer\nWhat is the capital of France?,Paris\n")
    assert press(ground) is None and "quiz.csv" in ground.picker.upload.words.value
    assert last(ground).settings["max_new_tokens"] == 32 and "as chats" in list(ground.runs)[0]
    assert "No reply matched" in ground.message.value and "first sentence" in ground.message.value
    ground.picker.chat.value = False
    press(ground)
    assert [row["as chats"] for row in csv.DictReader(io.StringIO(ground.csv()))] == ["True", "False"]
    ground.picker.upload.clear_button.click()
    assert "No file has arrived" in press(ground)


def test_a_model_without_a_chat_template_says_what_to_untick(ground):
    ground.models.current().tokenizer.chat_template = None
    ground.picker.typed.value = "Why?"
    assert press(ground) is None
    ground.picker.chat.value = True
    assert 'Untick "as chats"' in press(ground)


def test_the_column_of_answers_can_be_chosen(ground, tmp_path):
    (path := tmp_path / "quiz.csv").write_text("Prompt,Key\nOne,Two\n", encoding="utf-8")
    ground.picker.source.value, ground.picker.path.value = pickers.NAMED, str(path)
    press(ground)
    assert "choose their column" in ground.message.value
    ground.picker.answers.label = "in Key"
    press(ground)
    assert ground.history[-1].picked.task.answers == ["Two"] and "answer_column='Key'" in ground.history[-1].code


def test_replies_of_different_lengths_are_not_simply_the_same(ground):
    for limit in (5, 16, 5):
        ground.controls["max_new_tokens"].value = limit
        press(ground)
    assert [entry.replies()[0]["same tokens"] for entry in ground.history] == [None, SHORTER, True]
    assert f"same {SHORTER}" in replies_table(ground.history[1])


def test_quantized_weights_are_a_switch_whose_code_repeats_the_run(ground):
    press(ground)
    ground.controls["weights"].value = 3
    assert press(ground) is None
    entry, repeated = ground.history[-1], {}
    assert entry.name.startswith("2. weights in 3 bits") and "3 bits" in ground.records[-1]["lossy"]
    assert entry.figures["weight_bytes"] < ground.history[0].figures["weight_bytes"] / 3
    exec(entry.code, repeated)
    assert repeated["run"].logprobs == entry.run.logprobs != ground.history[0].run.logprobs
    small = ground.models.quantized()
    assert ground.models.quantized() is small
    ground.models.model.hf.lm_head.weight.data *= 2
    assert ground.models.quantized() is not small
    ground.controls["weights"].value = None
    assert press(ground) is None and not last(ground).lossy
