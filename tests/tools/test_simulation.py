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
from labkit.simulation import Hardware, Load, chat_load
from labkit.simulation.shapes import find_shape
from tests.support.saved_runs import FIRST_FORMAT, view
from tests.support.strategies import switches
from tests.support.tiny import SLOT, ids, tiny, with_prefix

FREE = {
    "pass_seconds": 0,
    "row_seconds": 0,
    "token_seconds": 0,
    "rounding_seconds": 0,
    "flops_reached": 1,
    "bandwidth_reached": 1,
}
READS = Hardware(flops=1e29, bandwidth=1, memory=1e15, **FREE)  # its seconds are the bytes that it reads
SHEET = {"flops": 1e15, "bandwidth": 1e12, "memory": 1e11}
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
    options = {"chunk_size": None} | options | {"max_rows": options["max_rows"] or 8}  # a server has other defaults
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


@pytest.mark.parametrize(
    ("model", "requests", "options", "message"),
    [
        ("llama-3-70b", [(5, 5)], {"hardware": "H100"}, "does not fit on H100.*141.1 GB.*gpus=2"),
        ("llama-3-8b", [(5, 5)], {"memory_limit": 1e12}, "memory_limit does not fit"),
        ("llama-2-7b", [(3000, 5)], {"hardware": "T4"}, "takes [\\d,]+ bytes"),
        ("llama-2-7b", [(5, 5), (4000, 98)], {}, r"Request 1 has 4,098 tokens.*context.*load.within\(4096\)"),
        ("llama-3-8b", [(374, 5)], {"shared_tokens": 1500}, r"only 374 tokens.*load.behind\(1500\)"),
        ("llama-3-8b", [(5, 5)], {"gpus": 3}, r"cannot be split over 3 GPUs.*\[1, 2, 4, 8, 16, 32\]"),
        ("llama-3-8b", [(5, 5)], {"gpus": 1.5}, "gpus must be"),
        ("llama-3-8b", [(5, 5)], {"bits": 4}, "bits must be 8 or 16 or 32"),
        ("llama-3-8b", [(5, 5)], {"rate": 10**400}, "rate must be"),
        ("llama-3-8b", [(5, 5)], {"acceptance": 10**400}, "acceptance must be"),
        ("llama-3-8b", [(5, 5)], {"hardware": SHEET | {"pass_seconds": -1}}, "pass_seconds must be"),
        ("llama-3-8b", [(5, 5)], {"hardware": SHEET | {"link_bandwidth": 10**400}}, "link_bandwidth must be"),
        ("llama-3-8b", [(5, 5)], {"hardware": "A100"}, "Did you mean 'A100-"),
        ("llama-3-8b", [(5, 5)], {"hardware": {"flops": 1}}, "needs flops"),
        ("llama-3-8b", [(5, 5)], {"hardware": {"flops": 1, "bandwidth": 0, "memory": 1}}, "bandwidth must be"),
        ("llama-3-8b", [(5, 5), (0, 1)], {}, "Request 1"),
        ("llama-3-8b", ["text"], {}, "two whole numbers"),
        ("llama-3-8b", [(10**9, 1)], {}, "limit of a simulation"),
        ("llama-3-8b", [(5, 5)], {"stop": "x"}, "needs a real model"),
        ("llama-3-8b", [(5, 5)], {"rate": 0}, "rate must be"),
        (3, [(5, 5)], {}, "not a int"),
        (tiny("lfm2"), [(5, 5)], {"draft": "lookup"}, "recurrent state"),
        (transformers.AutoConfig.for_model("t5"), [(5, 5)], {}, "encoder-decoder"),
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


def test_all_reduces_by_hand():
    free = replace(READS, bandwidth=1e29, link_reached=1)
    by_bytes, by_count = replace(free, link_bandwidth=1, all_reduce_seconds=0), replace(free, all_reduce_seconds=1)

    def prefill(hardware, gpus):
        return labkit.simulate("llama-3-70b", [(10, 1)], hardware=hardware, gpus=gpus).seconds

    assert prefill(by_bytes, 4) == pytest.approx(160 * 1.5 * 10 * 8192 * 2)
    assert [prefill(by_count, gpus) for gpus in (1, 2, 8)] == pytest.approx([0, 160, 480], abs=0.01)


def test_gpus_share_the_work_but_copy_key_heads_that_are_too_few():
    def run(name, gpus):
        no_link = replace(READS, link_bandwidth=1e29, all_reduce_seconds=0)
        return labkit.simulate(name, [(16, 1)], hardware=no_link, gpus=gpus)

    assert run("llama-3-70b", 4).seconds == pytest.approx(run("llama-3-70b", 1).seconds / 4)
    assert [run("llama-3-70b", gpus).trace.peak_cache_bytes / 16 for gpus in (1, 8, 16)] == [327_680, 327_680, 655_360]
    assert run("deepseek-v3", 8).trace.peak_cache_bytes == 8 * 16 * 61 * 576 * 2
    assert "rarely share one link" in run("llama-3-70b", 16).notes[0]
    assert "4 × H100" in repr(labkit.simulate("llama-3-70b", [(5, 5)], hardware="H100", gpus=4))


def test_fp8_halves_the_weights_the_cache_and_the_products_but_not_the_head():
    shape = find_shape("llama-3-8b")
    reads = labkit.simulate(shape, [(16, 1)], hardware=READS, bits=8)
    assert reads.seconds == pytest.approx(shape.body + 2 * shape.head + 16 * 65_536) and len(reads.lossy) == 2
    with_fp8, without = (
        labkit.simulate(shape, [(16, 1)], hardware=replace(COMPUTES, has_fp8=has), bits=8) for has in (True, False)
    )
    assert without.seconds - with_fp8.seconds == pytest.approx(16 * shape.body)
    assert "no FP8 arithmetic" in without.notes[0] and with_fp8.environment["dtype"] == "FP8"


def test_an_8_bit_cache_is_paged_and_holds_twice_the_rows():
    whole, half = (labkit.simulate("llama-2-7b", [(250, 6)] * 30, hardware="T4", cache_bits=n) for n in (None, 8))
    assert half.settings["cache"] == "paged" and half.lossy == ["the cache is rounded to 8 bits"] and not whole.lossy
    assert whole.settings["memory_limit"] == pytest.approx(0.9 * 14.74 * 2**30 - 2 * find_shape("llama-2-7b").weights)
    assert (whole.trace.peak_rows, half.trace.peak_rows) == (5, 11)
    assert "cache_bits does nothing" in labkit.generate(tiny(), [[1]], max_new_tokens=1, cache_bits=8).notes[0]


@pytest.mark.parametrize(
    ("options", "largest"),
    [({}, 2048), ({"hardware": "H100"}, 8192), ({"pass_tokens": 512}, 512), ({"chunk_size": None}, 20_000)],
)
def test_a_tuned_server_chunks_its_prefills_as_vllm_does(options, largest):
    assert labkit.simulate("llama-3.2-1b", [(20_000, 2)], **options).record()["largest_pass"] == largest


def test_a_tuned_server_frees_what_has_left_a_window():
    config = transformers.AutoConfig.for_model("gemma3_text", num_hidden_layers=6, sliding_window=128)
    per_layer, server = 2 * 4 * 256 * 2, {"chunk_size": 64, "memory_limit": 2 * 6 * 2100 * 2 * 4 * 256 * 2}
    tuned, keeping = (labkit.simulate(config, [(2000, 400)] * 9, **server, cache=cache) for cache in (None, "paged"))
    assert keeping.trace.peak_rows == 2 and tuned.trace.peak_rows >= 7
    assert tuned.trace.peak_cache_bytes <= server["memory_limit"]
    alone = labkit.simulate(config, [(2000, 17)], chunk_size=64).trace[-1]
    used = alone.cache_bytes * alone.cache_tokens / (alone.cache_tokens + alone.cache_free)
    assert used == pytest.approx(per_layer * (2016 + 5 * 128), rel=0.04)


def test_a_hybrid_models_state_is_held_and_read():
    real = labkit.generate(tiny("lfm2"), [ids(9)], max_new_tokens=1, cache="dynamic")
    estimate = labkit.simulate(tiny("lfm2"), [(9, 1)], bits=32, cache="dynamic")
    assert estimate.trace.peak_cache_bytes == real.trace.peak_cache_bytes
    shape = find_shape(tiny("mamba2"))
    one, three = (labkit.simulate(shape, [(9, 2)] * rows, hardware=READS).trace[-1].seconds for rows in (1, 3))
    assert three - one == pytest.approx(2 * 2 * shape.cache.state_bytes)
    assert labkit.simulate(shape, [(9, 2)] * 5, memory_limit=2.5 * shape.cache.state_bytes).trace.peak_rows == 2


def test_prefilled_requests_start_by_decoding():
    run = labkit.simulate("llama-3-8b", Load([(100, 3)] * 3, [0.0] * 3, prefilled=2))
    assert sorted((feed.row, feed.start, feed.count) for feed in run.trace[0].feeds) == [
        (0, 99, 1),
        (1, 99, 1),
        (2, 0, 100),
    ]


def test_the_latencies_of_each_request_by_hand():
    second_a_pass = replace(READS, bandwidth=1e29, pass_seconds=1)
    run = labkit.simulate(
        "llama-3-8b", Load([(4, 3), (4, 1), (4, 7)], [0, 0.5, 0.5]), hardware=second_a_pass, max_rows=1
    )
    assert run.ttft() == run.first_token_seconds() == pytest.approx([1, 3.5, 4.5])
    assert run.tpot() == pytest.approx([1, None, 1]) and run.end_to_end() == pytest.approx([3, 3.5, 10.5])
    assert run.meets(ttft=4) == [True, True, False] and run.meets(tpot=0.9) == [False, True, False]
    assert run.goodput(ttft=4, end_to_end=3.2) == pytest.approx(1 / 11) and run.goodput() == pytest.approx(3 / 11)
    found = run.latency()
    assert (found.ttft_median, found.tpot_p99, found.end_to_end_median) == pytest.approx((3.5, 1, 3.5))
    with pytest.raises(LabkitError, match="ttft must be"):
        run.goodput(ttft="1 s")


def test_a_draft_lowers_the_tpot_though_its_tokens_come_in_bursts():
    plain, drafted = (
        labkit.simulate("llama-3-70b", [(20, 200)] * 4, hardware="H100", gpus=2, **draft).latency()
        for draft in ({}, {"draft": "llama-3.2-1b", "draft_tokens": 3})
    )
    assert drafted.tpot_p99 < plain.tpot_median < drafted.between_tokens_p99 and "TPOT" in repr(drafted)
    assert labkit.generate(tiny(), [[1]], max_new_tokens=3, eos_token_id=None).tpot()[0] > 0


def test_latency_rises_with_the_rate():
    calm, busy = (labkit.simulate("llama-3-8b", chat_load(60), rate=rate).latency() for rate in (1, 50))
    assert calm.first_token_p99 < 1 < busy.first_token_p99 and calm.tokens_per_second < busy.tokens_per_second


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "every"), [("gpu-latencies", 3), ("gpu-latencies-sharded", 7), ("gpu-latencies-fp8", 1)]
)
def test_the_error_on_runs_that_it_was_not_fitted_on(shared_data, tmp_path, name, every):
    heading, *lines = (shared_data / f"{name}.csv").read_text(encoding="utf-8").splitlines()
    sample = [line for line in lines if "Llama-2-7b" not in line][::every]  # `labkit bench cost-model` takes them all
    (tmp_path / "runs.csv").write_text("\n".join([heading, *sample]), encoding="utf-8")
    runs = [run for run in estimates.measured_runs(tmp_path / "runs.csv") if not run.is_fitted]
    assert median(abs(run.error({})) for run in runs) < (0.1 if "sharded" in name else 0.06)


def test_the_fit_prices_a_run_as_the_simulator_does(tmp_path):
    seconds = labkit.simulate("llama-3-8b", [(40, 40)] * 3, hardware="H100", gpus=2, bits=8).seconds
    heading = "Hardware,Num of Hardware,Model,Input Output Length,Batch Size,kv_cache_dtype,latency"
    line = f"Nvidia H100 GPU,2,meta-llama/Meta-Llama-3-8B,40,3,fp8,{seconds}"
    (tmp_path / "runs.csv").write_text(f"{heading}\n{line}", encoding="utf-8")
    (run,) = estimates.measured_runs(tmp_path / "runs.csv")
    assert run.error({}) == pytest.approx(0, abs=1e-9)
    assert estimates.fit([run], {"pass_seconds": 1e-3})["pass_seconds"] == pytest.approx(2.7e-3, rel=0.02)
