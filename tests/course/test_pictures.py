"""What is drawn, held cell by cell to the tensors that the model received and the keys that it read."""

import re
import tracemalloc

import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from matplotlib.legend import Legend
from matplotlib.text import Text

import labkit
from labkit import LabkitError, plots, widgets
from labkit.bench.machine import peak_tensor_bytes
from labkit.data.task import Task
from labkit.plots import schedule
from labkit.plots.passes import line_name, sheet_of
from labkit.teaching.calculator import cache_calculator
from labkit.textbook.passes import ModelRunner, Pass
from labkit.textbook.row import Feed
from tests.support import tiny_images
from tests.support.strategies import rows, switches, tokens
from tests.support.tiny import VOCAB, ids, tiny, with_prefix
from tests.support.transparent import PLACES, transparent

MODELS = {family: transparent(family) for family in ("llama", "mistral")}


def check_row(step, index, call):
    sheet = sheet_of(step, step.feeds[index].row, {}, None)
    if step.packed:
        name, line = line_name(step, index).partition(" (")[0], 0
        columns = [n for n, cell in enumerate(sheet.lines["packed"]) if cell.mask in ("all", name)]
        first = sum(feed.count for feed in step.feeds[:index])
        cells, fed_places = sheet.lines["packed"], range(first, first + step.feeds[index].count)
    else:
        cells, line = sheet.lines[line_name(step, index)], index
        columns, fed_places = range(len(cells)), range(step.width)
        mask = call.inputs["attention_mask"][index]
        if mask.ndim == 1:
            assert [int(cell.mask) for cell in cells] == mask.tolist()
        assert all((cell.role == "pad") == (cell.mask == "0") for cell in cells)
    fed = [column for column in columns if cells[column].fed]
    keys = [column for column in columns if cells[column].role != "pad"]
    for column, place in zip(fed, fed_places, strict=True):
        drawn = cells[column].fed
        assert drawn.token == call.inputs["input_ids"][line, place]
        assert drawn.position == call.inputs["position_ids"][line, place]
        assert (column in sheet.queries) == (drawn.role != "pad")
        if drawn.role != "pad":
            seen = [key for key, visible in enumerate(sheet.mask(column)[0]) if visible]
            expected = torch.zeros(VOCAB + PLACES)
            for key in seen:
                expected[[cells[key].token, VOCAB + keys.index(key)]] += 1 / len(seen)
            torch.testing.assert_close(call.read[line, place], expected, rtol=0, atol=1e-4)


@settings(max_examples=120)
@given(st.sampled_from(list(MODELS)), tokens, rows, switches(), st.sampled_from([None, (3, 0), (4, 2)]))
def test_every_cell_is_what_the_model_got_and_read(family, prefix, rows, options, forced):
    (model, calls), prompts = MODELS[family], [[*prefix, *middle, last] for middle, last, _ in rows]
    options |= {"draft": "lookup" if options["draft"] else None, "max_new_tokens": [min(n, 5) for _, _, n in rows]}
    if forced and not model.window and options["cache"] in (None, "sliding"):
        options |= {"window": forced[0], "sink_tokens": forced[1]}
    if (model.window or "window" in options) and options["layout"] == "gap":
        options["layout"] = "padded"
    calls.clear()
    trace = labkit.generate(model, prompts, **options).trace
    assert len(calls) >= len(trace) >= any(options["max_new_tokens"])
    for step, call in zip(reversed(trace), reversed(calls), strict=False):  # the probe's calls come first
        for index, feed in enumerate(step.feeds):
            # A finished row's result is thrown away, and a sliding cache has dropped a key of its repeated pass.
            if step.rows.count(feed.row) == 1 and not (feed.wasted and step.window):
                check_row(step, index, call)


def texts_by_line(picture):
    lines = {}
    for text in picture.axes[0].texts:
        lines.setdefault(round(text.get_position()[1], 2), []).append(text.get_text())
    return list(lines.values())


def test_a_prefix_under_fed_pads_is_drawn_in_full():
    run = labkit.generate(tiny(), [[5, 6, 7, 8], [5, 6, 7, 9, 10, 11]], layout="padded", share_prefix=True)
    lines = texts_by_line(plots.draw_pass(run, 1))
    assert ["pad", "pad"] in lines and ["P 8"] in lines  # fed
    keys = lines.index(["pad", "pad", "5", "6", "7", "8"])
    assert lines[keys + 1] == ["0", "0", "1", "1", "1", "1"]


@pytest.mark.parametrize("layout", ["padded", "packed"])
def test_rows_are_drawn_and_listed_in_the_order_of_their_prompts(layout):
    run = labkit.generate(tiny(), [ids(2), ids(1, 1), ids(3, 2)], max_new_tokens=2, layout=layout)
    names = [text.get_text() for text in plots.draw_pass(run).axes[0].texts if text.get_text().startswith("row ")]
    assert run.trace[0].rows == [2, 0, 1] and list(dict.fromkeys(names)) == ["row 0", "row 1", "row 2"]
    assert "row 0 '', row 1 '', row 2 ''" in widgets.PassExplorer(run).message.value.replace("&#x27;", "'")


@pytest.mark.parametrize("layout", ["padded", "packed"])
def test_a_long_pass_costs_only_what_is_drawn(layout):
    run = labkit.generate(tiny(), [ids(3)], max_new_tokens=1, layout=layout)
    run.trace[0] = Pass([Feed(0, ids(20_000), 20_000, 0, 20_000, 1)], layout, columns=20_000)
    tracemalloc.start()
    tensors = peak_tensor_bytes(lambda: plots.draw_pass(run))
    objects = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert tensors < 2e6 and objects < 40e6


def test_a_switch_that_does_nothing_is_disabled():
    task = Task("t", with_prefix(3, 1, 2))
    panel = widgets.Experiment(tiny(), task, cache=["quantized", "static"], cache_bits=[4, 8])
    assert not panel.controls["cache_bits"].disabled
    panel.controls["cache"].value = "static"
    panel.buttons["Run"].click()
    assert panel.controls["cache_bits"].disabled and list(panel.runs) == ["1. static"]


def test_the_calculator_knows_encoders_latents_and_contexts(tmp_path):
    def calculate(kind, tokens=1000):
        transformers.AutoConfig.for_model(kind).save_pretrained(tmp_path / kind)
        return cache_calculator(str(tmp_path / kind), tokens, 1)[1]

    assert calculate("deepseek_v3").startswith(f"{61 * (512 + 64):,} numbers per token")
    with pytest.raises(LabkitError, match="no KV cache"):
        calculate("bert", 100)
    with pytest.raises(LabkitError, match="past the context.*1,024"):
        calculate("gpt2", 8192)


def texts_of(picture):
    return [text.get_text() for text in picture.findobj(Text)]


def test_a_model_without_attention_is_drawn_without_keys():
    runs = [labkit.generate(tiny(kind), [ids(4)], max_new_tokens=2, map_memory=True) for kind in ("mamba", "lfm2")]
    pure, hybrid = (" ".join(texts_of(plots.draw_pass(run, 1))) for run in runs)
    assert "attention reads" in hybrid and "attention reads" not in pure and "may look" not in pure
    with pytest.raises(LabkitError, match="no keys"):
        plots.draw_memory(runs[0])


def test_the_prefix_tree_names_its_images():
    model = tiny_images.build("llava")
    chats = [tiny_images.chat(seed, "What is it?") for seed in (0, 1)]
    labkit.generate(model, chats, max_new_tokens=1, prefix=(kept := labkit.PrefixCache(model)))
    assert sorted(re.findall(r"\[image \d\]", " ".join(texts_of(plots.draw_prefix_tree(kept))))) == [
        "[image 1]",
        "[image 2]",
    ]


def test_a_series_may_have_any_name():
    series = {"_mine": [1, 2], "theirs": [2, 1]}
    for picture in (plots.draw_bars(["a", "b"], series, "y"), plots.draw_curves([1, 2], "x", {"y": series})):
        (legend,) = picture.findobj(Legend)
        assert [text.get_text() for text in legend.get_texts()] == list(series)


def test_a_stall_is_painted_for_just_the_passes_that_a_decoding_row_shares_with_a_prefill():
    run = labkit.simulate("llama-3-8b", [(8, 100), (8, 3), (900, 1)], max_rows=2, chunk_size=300, sort=False)
    stalls = [(pass_.started, pass_.seconds) for pass_ in run.trace if 2 in pass_.rows]
    assert schedule.spans_of(run, in_seconds=True)[0, schedule.STALLED] == stalls and len(stalls) == 3
    for in_seconds in (True, False):
        (key,) = plots.draw_timeline({"": run}, in_seconds).legends
        assert (schedule.STALLED in [text.get_text() for text in key.texts]) == in_seconds


@pytest.mark.parametrize("memory_limit", [None, 4e6])
@pytest.mark.parametrize("options", [{"cache": "static"}, {"cache": "static", "shared_tokens": 6}, {"cache": "paged"}])
def test_the_reserved_memory_in_the_picture_is_what_the_store_has_handed_out(options, memory_limit, monkeypatch):
    handed_out, stop_the_clock = [], ModelRunner.stop_the_clock

    def note(runner):
        store = runner.store
        free = sum(map(len, store.gaps)) if options["cache"] == "static" else len(store.free) * store.block_size
        handed_out.append(store.capacity - free)
        stop_the_clock(runner)

    monkeypatch.setattr(ModelRunner, "stop_the_clock", note)
    lengths = [(10 + 7 * row, 40 - 5 * row) for row in range(7)]
    run = labkit.simulate("smollm2-135m", lengths, max_new_tokens=50, memory_limit=memory_limit, **options)
    drawn = [pass_.cache_tokens + empty for pass_, empty in zip(run.trace, schedule._empty_slots(run), strict=True)]
    first = bool(options.get("shared_tokens"))  # the prefix has a pass before any row has
    assert drawn[first:] == handed_out[first:]
    assert "reserved, empty" in plots.draw_load(run).axes[0].get_legend_handles_labels()[1]


def test_an_idle_server_is_drawn_with_no_request():
    run = labkit.simulate("smollm2-135m", [(8, 2)] * 2, arrivals=[0, 5])
    running = plots.draw_load(run).axes[1].lines[0]
    assert list(running.get_ydata()) == [1, 1, 0, 1, 1, 0] and running.get_xdata()[2] < 1
