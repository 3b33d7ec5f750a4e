"""The simulator: the engine's own passes, at estimated prices."""

from dataclasses import replace
from statistics import mean, median

import pytest
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from matplotlib.text import Text

import labkit
from labkit import LabkitError, Run, plots, widgets
from labkit.cli.races import estimates
from labkit.data.task import Task
from labkit.simulation import Hardware, chat_load, highest_rate, read_load
from labkit.simulation.shapes import find_shape
from tests.support.saved_runs import FIRST_FORMAT, view
from tests.support.strategies import switches
from tests.support.tiny import SLOT, build, ids, tiny, with_prefix

FREE = {"pass_seconds": 0, "row_seconds": 0, "flops_reached": 1, "bandwidth_reached": 1}
READS = Hardware(flops=1e29, bandwidth=1, memory=1e15, **FREE)  # its seconds are the bytes that it reads
COMPUTES = Hardware(flops=1, bandwidth=1e29, memory=1e15, **FREE)


def work(run):
    return [
        (step.model, [(f.row, f.start, f.count, f.logits, f.gained) for f in step.feeds], step.columns)
        + (list(step.preempted), step.cache_tokens, step.cache_bytes)
        for step in run.trace
    ]


requests = st.lists(st.tuples(st.integers(1, 12), st.integers(1, 12)), min_size=1, max_size=6)


@settings(max_examples=60)
@given(st.sampled_from(["llama", "gemma2"]), requests, st.sampled_from([0, 5]), switches(), st.integers(60, 120))
def test_its_passes_are_those_of_a_real_run(family, requests, shared, options, slots):
    model = tiny(family)
    prompts = [[3] * shared + [4 + row] * length for row, (length, _) in enumerate(requests)]
    lengths = [(len(prompt), new) for prompt, (_, new) in zip(prompts, requests, strict=True)]
    options |= {
        "memory_limit": slots * SLOT,
        "eos_token_id": None,
        "kernel": "auto",
        "cache": options["cache"] or "paged",
    }
    options |= {"draft": model, "draft_schedule": "heuristic"} if options["draft"] else {}
    options |= {"layout": None} if model.window and options["layout"] == "gap" else {}
    options |= {"memory_limit": 500 * SLOT} if options["draft"] and options["cache"] == "none" else {}
    real = labkit.generate(model, prompts, max_new_tokens=[new for _, new in lengths], **options)
    estimate = labkit.simulate(model, lengths, shared_tokens=shared, bits=32, acceptance=1, **options)
    assert work(estimate) == work(real)


def test_rows_that_end_before_their_limit_and_preemptions():
    lengths, options = (
        [(6, 20), (5, 3), (7, 25), (6, 18)],
        {"max_new_tokens": 40, "block_size": 4, "memory_limit": 48 * SLOT},
    )
    for cache in ("static", "paged"):
        stops = [lambda ids, _, new=new: len(ids) == new for _, new in lengths]
        prompts = [[4 + row] * length for row, (length, _) in enumerate(lengths)]
        real = labkit.generate(tiny(), prompts, stop_when=stops, cache=cache, **options)
        assert work(labkit.simulate(tiny(), lengths, bits=32, cache=cache, **options)) == work(real)
    assert real.trace.preemptions > 0


def test_the_cost_of_a_pass_by_hand():
    body, head = 2 * (32 * 32 * 2 + 32 * 16 * 2 + 32 * 48 * 3 + 2 * 32) + 32, 64 * 32
    prefill, decode = labkit.simulate(tiny(), [(10, 2)] * 3, hardware=READS).trace
    assert decode.seconds == pytest.approx(2 * (body + head) + 3 * 11 * SLOT / 2)
    prefill, _ = labkit.simulate(tiny(), [(10, 2)] * 3, hardware=COMPUTES).trace
    assert prefill.seconds == pytest.approx(2 * (30 * body + 3 * head) + 3 * 55 * 2 * 4 * 32)


def test_grouped_heads_windows_latents_and_experts():
    def decode_bytes(name, rows, length):
        return labkit.simulate(name, [(length, 2)] * rows, hardware=READS, pass_tokens=10**6).trace[-1].seconds

    def per_token(name):
        return (decode_bytes(name, 1, 2000) - decode_bytes(name, 1, 1000)) / 1000

    assert [per_token(name) for name in ("llama-2-7b", "llama-3-8b")] == pytest.approx([524288, 131072])
    assert per_token("deepseek-v3") == pytest.approx(61 * 576 * 2)
    assert decode_bytes("mistral-7b", 1, 5000) == decode_bytes("mistral-7b", 1, 9000)
    assert decode_bytes("mixtral-8x7b", 1, 1) == pytest.approx(2 * 12.75e9, rel=0.01)
    assert decode_bytes("mixtral-8x7b", 64, 1) == pytest.approx(2 * 46.6e9, rel=0.01)
    sizes = [round(find_shape(name).weights / 1e9, 1) for name in ("llama-3-8b", "llama-3-70b", "qwen2-7b", "gpt-j-6b")]
    assert sizes == [8.0, 70.6, 7.6, 6.1]


def test_a_config_a_folder_and_a_model_are_one_shape(tmp_path):
    tiny("mixtral").hf.config.save_pretrained(tmp_path)
    shapes = [replace(find_shape(given), name="") for given in (tiny("mixtral"), tiny("mixtral").hf.config, tmp_path)]
    assert shapes[0] == shapes[1] == shapes[2] and shapes[0].experts


@pytest.mark.parametrize(
    ("model", "requests", "options", "message"),
    [
        ("llama-3-70b", [(5, 5)], {"hardware": "H100"}, "does not fit on H100.*141.1 GB"),
        ("llama-3-8b", [(5, 5)], {"memory_limit": 1e12}, "memory_limit does not fit"),
        ("llama-2-7b", [(9000, 5)], {"hardware": "T4"}, "takes [\\d,]+ bytes"),
        ("llama-3-8b", [(5, 5)], {"hardware": "A100"}, "Did you mean 'A100-"),
        ("llama-3-8b", [(5, 5)], {"hardware": {"flops": 1}}, "needs flops"),
        ("llama-3-8b", [(5, 5)], {"hardware": {"flops": 1, "bandwidth": 0, "memory": 1}}, "bandwidth must be"),
        ("llama-3-8b", [(5, 5), (0, 1)], {}, "Request 1"),
        ("llama-3-8b", ["text"], {}, "two whole numbers"),
        ("llama-3-8b", [(10**9, 1)], {}, "limit of a simulation"),
        ("llama-3-8b", [(5, 5)], {"stop": "x"}, "needs a real model"),
        ("llama-3-8b", [(5, 5)], {"rate": 0}, "rate must be"),
        (3, [(5, 5)], {}, "not a int"),
        (transformers.AutoConfig.for_model("mamba2"), [(5, 5)], {}, "Cannot simulate"),
        (transformers.AutoConfig.for_model("qwen3_next"), [(5, 5)], {}, "linear_attention"),
        (transformers.AutoConfig.for_model("t5"), [(5, 5)], {}, "Cannot simulate"),
    ],
)
def test_refusals(model, requests, options, message):
    with pytest.raises(LabkitError, match=message):
        labkit.simulate(model, requests, **options)


def test_a_real_run_is_priced_with_its_own_acceptance():
    real = labkit.generate(
        tiny(), with_prefix(6, 2, 5), max_new_tokens=20, draft=tiny(), draft_tokens=3, arrivals=[0, 0.02]
    )
    before = view(real)
    small, large = (
        labkit.simulate("llama-3-70b", real, hardware="H100", draft=d) for d in ("llama-3.2-1b", "llama-3-8b")
    )
    assert [each[:3] for each in work(small)] == [each[:3] for each in work(real)] and view(real) == before
    assert small.estimated and small.token_ids == real.token_ids and small.seconds < large.seconds
    assert "does not fit" in small.notes[-1] and min(small.first_token_seconds()) > 0
    assert "priced as 10%" in labkit.simulate("llama-3-8b", real).notes[-2]


def test_a_draft_that_is_right_seven_times_in_ten():
    run = labkit.simulate("llama-3-8b", [(20, 400)] * 4, draft="llama-3.2-1b", acceptance=0.7, draft_tokens=3)
    gains = [feed.gained for feed in run.trace.feeds() if len(feed.draft) == 3]
    assert mean(gains) == pytest.approx(1 + 0.7 + 0.49 + 0.343, rel=0.06) and list(map(len, run.token_ids)) == [400] * 4


def test_an_estimate_is_marked_wherever_it_goes(tmp_path):
    run = labkit.simulate("llama-3-8b", [(9, 4), (5, 6)], cache="static", map_memory=True)
    run.save(tmp_path / "run.json")
    assert view(Run.load(tmp_path / "run.json")) == view(run) and not Run.load(FIRST_FORMAT).estimated
    assert "estimated" in repr(run) and "estimated" in repr(run.latency())
    of_one = (
        plots.draw_pass,
        plots.draw_batches,
        plots.draw_memory,
        plots.draw_handover,
        plots.draw_load,
        plots.draw_rounds,
    )
    of_many = (plots.draw_comparison, plots.draw_timeline, plots.draw_time_by_model)
    for picture in [*(draw(run) for draw in of_one), *(draw({"a": run}) for draw in of_many)]:
        assert any("estimated" in text.get_text().lower() for text in picture.findobj(Text))
    real = labkit.generate(tiny(), [ids(4)], max_new_tokens=2)
    bars = plots.draw_comparison({"real": real, "not": run}, show=["time"]).axes[0].patches
    assert [bar.get_linestyle() for bar in bars] == ["solid", "--"]


def test_a_comparison_can_be_priced_from_its_menu():
    task = Task("t", with_prefix(5, 2, 3))
    panel = widgets.Experiment(tiny(), task, {"first": labkit.generate(tiny(), task.prompts, **task.options)})
    pictures = set()
    for index in range(len(panel.pricing.options)):
        panel.pricing.index = index
        pictures.add(bytes(panel.image.value))
    assert len(pictures) == 5 and panel.refusal is None and not panel.runs["first"].estimated


def test_latency_rises_with_the_rate_and_the_highest_rate_meets_its_target():
    load = chat_load(60)
    arrivals = chat_load(2000).at(4).arrivals
    assert arrivals[-1] == pytest.approx(500, rel=0.1) and arrivals == sorted(arrivals)
    calm, busy = (labkit.simulate("llama-3-8b", load, rate=rate).latency() for rate in (1, 50))
    assert calm.first_token_p99 < 1 < busy.first_token_p99 and calm.tokens_per_second < busy.tokens_per_second
    small = load.take(20)
    rate = highest_rate("llama-3-8b", small, first_token=0.3, between_tokens=0.1)
    found = labkit.simulate("llama-3-8b", small, rate=rate).latency()
    assert rate > 0 and found.first_token_p99 <= 0.3 and found.between_tokens_p99 <= 0.1
    assert highest_rate("llama-3-8b", small.take(3), first_token=1e-3, between_tokens=1) == 0


def test_a_file_of_requests(tmp_path):
    path = tmp_path / "load.csv"
    path.write_text("A trace\n\nArrived At;ContextTokens;GeneratedTokens\n10,5;1.200;7\n12;30;2\n", encoding="utf-16")
    assert (read_load(path).lengths, read_load(path).arrivals) == ([(1200, 7), (30, 2)], [0, 1.5])
    assert labkit.simulate(labkit.Model(build("llama")), path).trace[-1].started > 1.5
    path.write_text("prompt_tokens,new_tokens\n5,many\n", encoding="utf-8")
    with pytest.raises(LabkitError, match="line 2: new_tokens is 'many'"):
        read_load(path)


@pytest.mark.slow
def test_the_error_on_a_model_that_it_was_not_fitted_on(shared_data, tmp_path):
    lines = (shared_data / "gpu-latencies.csv").read_text(encoding="utf-8").splitlines()
    sample = [line for line in lines if "Qwen" in line][::3]  # `labkit bench cost-model` takes them all
    (tmp_path / "runs.csv").write_text("\n".join([lines[0], *sample]), encoding="utf-8")
    assert median(abs(run.error({})) for run in estimates.measured_runs(tmp_path / "runs.csv")) < 0.1
