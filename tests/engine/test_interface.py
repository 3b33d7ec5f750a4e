"""labkit as someone meets it in a notebook: help, completion, a run's display, records, and mistaken arguments."""

import json
import pydoc
import subprocess
import sys

import pandas as pd
import pytest
from IPython.core.completer import IPCompleter, provisionalcompleter
from IPython.core.interactiveshell import InteractiveShell

import labkit
from labkit import LabkitError, Run, exercises
from labkit.data.task import Task
from labkit.foundation.options import OPTIONS, Options
from labkit.teaching.mistakes import MISTAKES, make_mistake
from tests.support import reference
from tests.support.saved_runs import FIRST_FORMAT
from tests.support.tiny import assert_exact, ids, talking, tiny, with_prefix


def test_help_and_the_reference_explain_every_option():
    text = " ".join(pydoc.render_doc(labkit.generate, renderer=pydoc.plaintext).split())
    for name, option in OPTIONS.items():
        assert f"{name} {option.line}" in text and f"{name}={getattr(Options, name)!r}" in text
    assert "'padded' or 'gap'" in text
    assert "| `max_rows` | 32; 256 on a GPU |" in reference.page()
    assert reference.PAGE.read_text(encoding="utf-8") == reference.page(), "python -m tests.support.reference"


def test_tab_completes_the_options():
    line = "labkit.generate(model, prompts, max_"
    with provisionalcompleter():
        completer = IPCompleter(InteractiveShell(), namespace={"labkit": labkit}, use_jedi=False)
        assert {"max_new_tokens=", "max_rows="} <= {each.text for each in completer.completions(line, len(line))}


def test_the_packages_are_reachable_and_cost_nothing_until_then():
    code = "import sys, labkit; assert 'widgets' in dir(labkit) and 'torch' not in sys.modules; labkit.data"
    subprocess.run([sys.executable, "-c", code], check=True)
    assert labkit.__getattr__("plots") is sys.modules["labkit.plots"]


def test_a_run_shows_its_replies_time_and_settings():
    run = labkit.generate(talking(), ["a"] * 300, max_new_tokens=1, cache="quantized", stop="<i>")
    run.texts[:2], run.seconds = ["<script>", "x" * 10**6], 1.5
    page = run._repr_html_()
    assert "&lt;script&gt;" in page and "<script>" not in page and "&#x27;&lt;i&gt;" in page and len(page) < 200_000
    assert "300 rows, 300 new tokens in 1.50 s" in page and "cache=&#x27;quantized" in page and "Lossy" in page
    assert "not measured" in labkit.simulate("llama-3-8b", [(4, 2)])._repr_html_()
    assert "Paris" in Run.load(FIRST_FORMAT)._repr_html_()


@pytest.mark.parametrize("options", [{"layout": "padded", "draft": tiny(), "draft_tokens": 2}, {"num_beams": 2}])
def test_rows_and_passes_add_up_to_the_run(options):
    run = labkit.generate(tiny(), with_prefix(6, 1, 4, 2), max_new_tokens=[4, 4, 0], **options)
    rows, passes, whole = pd.DataFrame(run.row_records()), pd.DataFrame(run.pass_records()), run.record()
    assert list(rows.prompt_tokens) == [7, 10, 8] and list(rows.first_token_seconds.isna()) == [False, False, True]
    assert rows.new_tokens.sum() == whole["new_tokens"] == 8 and len(passes) == whole["passes"]
    for name in ("tokens_computed", "pad_tokens", "drafted_tokens", "accepted_tokens", "new_tokens"):
        assert passes[name].sum() == whole[name]


def test_a_sweep_makes_a_table():
    grid = [dict(max_rows=rows, stop=stop) for rows in (1, 2) for stop in (["zz"], ["yy"])]
    runs = [labkit.generate(talking(), ["a", "b"], max_new_tokens=3, **options) for options in grid]
    table = pd.DataFrame(run.record() for run in runs)
    assert table.pivot(index="max_rows", columns="stop", values="passes").to_numpy().tolist() == [[6, 6], [3, 3]]


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [("batch_size", "max_rows"), ("stop_strings", "stop"), ("assistant_model", "draft"), ("max_length", "max_new_")],
)
def test_another_librarys_name_gets_ours(theirs, ours):
    with pytest.raises(LabkitError, match=f"no {theirs}. Give {ours}"):
        labkit.generate(tiny(), [[3]], **{theirs: 4})


@pytest.mark.parametrize(
    "options",
    [{"num_beams": 10**6}, {"draft_tokens": 10**9, "draft": "lookup"}, {"arrivals": 1e300}, {"arrivals": [1e300]}],
)
def test_an_absurd_size_is_refused_at_a_stated_limit(options):
    with pytest.raises(LabkitError, match=r"at most \d"):
        labkit.generate(tiny(), [[3]], **options)


@pytest.mark.parametrize("huge", [10**12, 10**400])
@pytest.mark.parametrize(
    "name",
    ["max_new_tokens", "max_rows", "token_budget", "pass_tokens", "chunk_size", "cache_capacity", "block_size"]
    + ["memory_limit", "window", "sink_tokens", "top_k", "seed", "eos_token_id", "length_penalty", "temperature"]
    + ["repetition_penalty"],
)
def test_any_huge_number_runs_or_is_refused(name, huge):
    beside = {"block_size": {"cache": "paged"}, "sink_tokens": {"window": 4}, "length_penalty": {"num_beams": 2}}
    try:
        run = labkit.generate(tiny(), [ids(3)], **{"max_new_tokens": 3, name: huge} | beside.get(name, {}))
    except LabkitError as error:
        assert name in str(error) or "memory" in str(error)
    else:
        assert len(run.token_ids[0]) == 3


@pytest.mark.parametrize("wrong", [object(), {"a": 1}, [object()], b"x"], ids=type)
def test_a_wrong_type_is_refused(wrong):
    run = assert_exact(tiny(), [[3]], 1)
    calls = [labkit.load, labkit.Model, labkit.read_prompts, labkit.PrefixCache, run.compare, run.save, Run.load]
    calls += [lambda value: labkit.generate(value, [[3]]), lambda value: labkit.prefill(value, [3])]
    calls += [lambda value: labkit.simulate(value, [(3, 2)]), lambda value: labkit.simulate("llama-3-8b", value)]
    calls += [lambda value, name=name: labkit.generate(tiny(), [[3]], **{name: value}) for name in OPTIONS]
    for call in calls:
        with pytest.raises(LabkitError):
            call(wrong)


@pytest.mark.parametrize(
    "damage",
    [
        *(lambda run, name=name: run[name].pop() for name in ("token_ids", "texts", "logprobs", "arrivals", "beams")),
        lambda run: [run[name].pop() for name in run if isinstance(run[name], list) and len(run[name]) == 3],
        lambda run: run["token_ids"][0].pop(),
        lambda run: run["histories"][0].clear(),
        lambda run: run["trace"][1]["feeds"][0].update(row=7),
        lambda run: run["trace"][1].update(seconds="1"),
        lambda run: run.update(seconds=None),
        lambda run: run["settings"].clear(),
    ],
)
def test_a_saved_run_whose_parts_do_not_fit_is_refused_on_loading(tmp_path, damage):
    document = json.loads(FIRST_FORMAT.read_text(encoding="utf-8"))
    damage(document)
    (tmp_path / "run.json").write_text(json.dumps(document), encoding="utf-8")
    with pytest.raises(LabkitError, match="damaged"):
        Run.load(tmp_path / "run.json")


def test_every_adapter_for_sound_run_loads(tmp_path):
    prompts, guess = with_prefix(6, 1, 4, 2), {"draft": lambda tokens, k: tokens[1 : k + 1], "draft_tokens": 2}
    task = Task("t", prompts, max_new_tokens=4)
    runs = [
        labkit.generate(tiny(), prompts, max_new_tokens=[9, 2, 0], **options)
        for options in (
            {"draft": tiny("llama", 1), "draft_tokens": 3, "chunk_size": 2},
            {"num_beams": 2, "layout": "padded", "drop_finished": False},
            {"cache": "none"},
            {"window": 4, "sink_tokens": 1},
        )
    ]
    runs.append(labkit.generate(tiny("t5"), prompts, max_new_tokens=3))
    runs.append(labkit.simulate("llama-3-8b", [(20, 9)] * 3, draft="llama-3.2-1b", shared_tokens=8))
    runs.append(labkit.simulate("llama-3-8b", [(20, 40)] * 3, memory_limit=13e6))
    for name in MISTAKES.keys() - {"gap_under_window"}:
        runs.append(make_mistake(name, tiny(), task, **guess if "draft_schedule" in MISTAKES[name].needs else {}).run)
    assert any(run.trace.preemptions for run in runs)
    for run in runs:
        run.save(tmp_path / "run.json")
        loaded = Run.load(tmp_path / "run.json")
        assert (loaded.row_records(), loaded.pass_records()) == (run.row_records(), run.pass_records())


def test_an_exercise_that_forgets_to_return_is_told_so():
    def prints(prompts, pad_id):
        print("<rows>", prompts)

    def computes(prompts, pad_id):
        prompts.append([pad_id])

    def empty(prompts, pad_id):
        """Not begun."""

    result = exercises.check(prints, "left_pad")
    assert result.status == "failed" and "returned None" in repr(result) and "<rows>" in repr(result)
    assert "returned None" in result._repr_html_() and "&lt;rows&gt; [[5]]" in result._repr_html_()
    assert "returned None" in repr(exercises.check(computes, "left_pad"))
    assert exercises.check(empty, "left_pad").status == "unsolved"


def test_an_exercise_that_raises_names_the_learners_line():
    def left_pad(prompts, pad_id):
        return json.loads("")

    result, line = exercises.check(left_pad), left_pad.__code__.co_firstlineno + 1
    assert f"at line {line}: return json.loads" in repr(result) and f"at line {line}" in result._repr_html_()


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"n": 4}, r"\[prompt\] \* 4"),
        ({"stream": True}, "on_token"),
        ({"min_p": 0.1}, "logits_processors"),
        ({"cache_capacity": 10**18}, "at most 1,000,000,000"),
        ({"window": 10**20}, "at most"),
        ({"window": 4, "sink_tokens": 10**20}, "at most"),
        ({"max_new_tokens": 10**18}, "at most"),
    ],
)
def test_the_way_out_is_named(options, words):
    with pytest.raises(LabkitError, match=words):
        labkit.generate(tiny("bloom"), [ids(3)], **options)
