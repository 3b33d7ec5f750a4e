"""Chunked prefill and the cache formats."""

import shutil
import sys

import pytest
import torch
from transformers import DynamicCache

import labkit
from labkit import LabkitError, Prefix
from labkit.textbook.attention import additive
from labkit.textbook.caches.paged import PagedStore
from labkit.textbook.caches.quantized import dequantize, quantize
from labkit.textbook.passes import may_see
from tests.support.tiny import SLOT, WINDOW, alone, assert_exact, build, ids, tiny, with_prefix


@pytest.mark.parametrize("remainder", ["short", "single"])
@pytest.mark.parametrize("layout", ["padded", "gap", "packed"])
@pytest.mark.parametrize("prefix", [0, 5])
def test_chunks_change_nothing(remainder, layout, prefix):
    for size in (1, 2, 10, 11, 12, 1000):
        run = assert_exact(
            tiny(), with_prefix(prefix, 3, 11), layout=layout, chunk_size=size, chunk_remainder=remainder
        )
        assert max(step.width for step in run.trace) <= size


@pytest.mark.parametrize(("remainder", "widths"), [("short", [4, 4, 3, 1]), ("single", [4, 4, 1, 1, 1, 1])])
def test_the_chunk_plan_and_the_free_capacity(remainder, widths):
    trace = assert_exact(tiny(), [ids(11)], 2, chunk_size=4, chunk_remainder=remainder, cache_capacity=20).trace
    assert [step.width for step in trace] == widths
    filled = torch.tensor(widths).cumsum(0).tolist()
    assert [(step.cache_tokens, step.cache_free) for step in trace] == [(n, 20 - n) for n in filled]


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("layout", ["padded", "packed"])
def test_half_precision_has_no_nan_and_says_it_is_lossy(attention, dtype, layout):
    prompts, model = [ids(1), ids(33)], labkit.Model(build("llama", attention=attention).to(dtype))
    run = labkit.generate(model, prompts, max_new_tokens=4, layout=layout, chunk_size=4, continuous=True)
    assert run.layout == layout and "half precision" in run.lossy[0]
    assert torch.tensor(run.logprobs).isfinite().all()
    comparison = run.compare(labkit.generate(tiny(), prompts, max_new_tokens=4))
    assert 0 < comparison.drift < 0.2


def test_static_capacity():
    with pytest.raises(LabkitError, match="takes 12 slots"):
        labkit.generate(tiny(), [ids(8)], max_new_tokens=5, cache="static", cache_capacity=11)
    for capacity in (12, 13):
        trace = assert_exact(tiny(), [ids(8)], 5, cache="static", cache_capacity=capacity).trace
        assert {step.cache_bytes for step in trace} == {capacity * SLOT}


def test_the_dynamic_cache_holds_just_its_tokens():
    trace = assert_exact(tiny(), [ids(4), ids(2, 1)], [2, 4], cache="dynamic").trace
    assert [step.cache_bytes // SLOT for step in trace] == [6, 8, 4, 5]


@pytest.mark.parametrize("layout", ["padded", "packed"])
@pytest.mark.parametrize("cache", ["none", "dynamic", "static", "paged", "sliding", "quantized"])
def test_the_longest_row_can_leave_first(layout, cache):
    model, prompts, limits = tiny("mistral"), [ids(2), ids(5, 1), ids(12, 2)], [8, 6, 1]
    if cache != "quantized":
        assert_exact(model, prompts, limits, cache=cache, layout=layout)
    together = labkit.generate(model, prompts, max_new_tokens=limits, cache=cache, layout=layout)
    apart = labkit.generate(model, prompts, max_new_tokens=limits, cache=cache, layout=layout, max_rows=1)
    assert together.token_ids == apart.token_ids


@pytest.mark.parametrize("layout", ["padded", "gap", "packed"])
def test_pages_compute_each_of_three_system_prompts_once(layout):
    systems = [[5, 5, 10 + n, *ids(18, n)] for n in range(3)]
    prompts = [system + [20 + n, 3] for n in range(4) for system in systems]
    trace = assert_exact(tiny(), prompts, 1, cache="paged", block_size=4, layout=layout, max_rows=5).trace
    assert trace.tokens_computed - trace.pad_tokens == 2 + 3 * 19 + 12 * 2


def test_pages_count_references_and_copy_on_write():
    store = PagedStore(torch.device("cpu"), block_size=4)
    parent = store.open(0)
    store.extend(parent, 6)
    numbers = torch.arange(6.0).view(6, 1, 1)
    store.pools["target"].write(0, torch.tensor(parent.slots), numbers, numbers)
    child, pool = store.fork(parent, 1), store.pools["target"]
    assert store.references == {0: 2, 1: 2}
    store.extend(child, 1)
    assert (store.block_table(parent), store.block_table(child)) == ([0, 1], [0, 2])
    assert pool.read(0, pool.locate([child], 0, 7))[0].flatten().tolist()[:6] == [0, 1, 2, 3, 4, 5]
    store.release(parent)
    assert store.free == [1]
    store.release(child)
    assert sorted(store.free) == [0, 1, 2]


@pytest.mark.parametrize(("family", "windowed_layers"), [("mistral", 2), ("gemma2", 1)])
def test_sliding_frees_per_layer(family, windowed_layers):
    last = assert_exact(tiny(family), [ids(10)], 21, cache="sliding").trace[-1]
    assert last.cache_bytes == (windowed_layers * WINDOW + (2 - windowed_layers) * 30) * SLOT // 2


@pytest.mark.parametrize("layout", ["padded", "packed"])
@pytest.mark.parametrize("sinks", [0, 2])
def test_a_forced_window_is_lossy_and_is_the_window_it_says(layout, sinks):
    prompts = with_prefix(5, 2, 9)
    run = labkit.generate(tiny(), prompts, max_new_tokens=6, window=4, sink_tokens=sinks, layout=layout, chunk_size=3)
    assert "forced" in run.lossy[0] and run.token_ids != [alone(tiny().hf, prompt, 6) for prompt in prompts]
    for prompt, output in zip(prompts, run.token_ids, strict=True):
        places = torch.arange(len(prompt) + 5)
        mask = additive(may_see(places, places, 4, sinks), torch.float32)[None, None]
        logits = tiny().hf(torch.tensor([prompt + output[:-1]]), attention_mask=mask).logits
        assert logits[0, -6:].argmax(-1).tolist() == output


def test_the_mask_rule():
    rows = may_see(torch.arange(5), torch.arange(5), window=2, sinks=1).int().tolist()
    assert rows == [[1, 0, 0, 0, 0], [1, 1, 0, 0, 0], [1, 1, 1, 0, 0], [1, 0, 1, 1, 0], [1, 0, 0, 1, 1]]


def test_quantized_is_small_and_drifts_more_at_four_bits():
    model = labkit.Model(build("llama", head_dim=64))
    full, eight, four = (
        labkit.generate(model, [ids(20)], max_new_tokens=4, **options)
        for options in ({"cache": "dynamic"}, {"cache": "quantized"}, {"cache": "quantized", "cache_bits": 4})
    )
    assert eight.trace.peak_cache_bytes / full.trace.peak_cache_bytes == (64 + 4) / 256
    assert four.trace.peak_cache_bytes / full.trace.peak_cache_bytes == (32 + 4) / 256
    assert eight.lossy and 0 < eight.compare(full).drift < 0.3 and four.logprobs != eight.logprobs


@pytest.mark.parametrize("bits", [4, 8])
def test_rounding_is_within_half_a_step(bits):
    x = torch.randn(5, 2, 64, generator=torch.Generator().manual_seed(0))
    x[0] = 0
    step = (x.amax(-1, keepdim=True) - x.amin(-1, keepdim=True)) / (2**bits - 1)
    assert ((dequantize(*quantize(x, bits), bits=bits) - x).abs() <= step / 2 + 5e-3).all()


@pytest.mark.parametrize("family", ["llama", "gpt2", "mistral"])
def test_exchange_with_tuples_and_transformers(family):
    model, start, prompt = tiny(family), ids(9), ids(9) + [4, 5]
    ours = labkit.prefill(model, start)
    with pytest.warns(DeprecationWarning):
        again = Prefix.from_tuples(start, ours.to_tuples())
    torch.testing.assert_close(again.layers, ours.layers, rtol=0, atol=0)
    assert_exact(model, [prompt], prefix=again)

    name = "cache" if "cache" in model.arguments else "past_key_values"
    inputs = {"input_ids": torch.tensor([prompt]), "attention_mask": torch.ones(1, 11, dtype=torch.long)}
    continued = model.hf.generate(**inputs, **{name: ours.to_transformers()}, max_new_tokens=5, do_sample=False)
    assert continued[0, 11:].tolist() == alone(model.hf, prompt, 5)

    theirs = DynamicCache()
    model.hf(torch.tensor([start]), **{name: theirs})
    imported = Prefix.from_transformers(start, theirs)
    torch.testing.assert_close(imported.layers, ours.layers, rtol=1e-4, atol=1e-4)
    assert assert_exact(model, [prompt], prefix=imported).trace.tokens_computed == 2 + 4
    with pytest.raises(LabkitError, match="one row of 11 tokens"):
        Prefix.from_transformers(prompt, theirs)


def test_rotary_scaling_that_changes_with_the_length_is_refused_past_the_change():
    factors = {"short_factor": [1.0] * 4, "long_factor": [4.0] * 4, "original_max_position_embeddings": 16}
    longrope = {"rope_type": "longrope", "rope_theta": 1e4, "factor": 4.0, **factors}
    dynamic = {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 4.0}
    for rope, context in ((longrope, 64), (dynamic, 16)):
        model = labkit.Model(build("llama", rope_parameters=rope, max_position_embeddings=context))
        assert_exact(model, [ids(10), ids(3)], 7)
        with pytest.raises(LabkitError, match="16"):
            labkit.generate(model, [ids(10)], max_new_tokens=8)


def test_compile_makes_one_graph_for_every_token(monkeypatch):
    graphs, real_compile = [], torch.compile

    def counting(graph, inputs):
        graphs.append(graph)
        return graph

    torch.compiler.reset()
    monkeypatch.setattr(torch, "compile", lambda forward: real_compile(forward, backend=counting))
    model = labkit.Model(build("llama"))
    for _ in range(2):
        assert_exact(model, with_prefix(5, 2, 6), 12, compile=True)
    assert len(graphs) == 1


@pytest.mark.slow
@pytest.mark.skipif(
    sys.platform != "linux" or not shutil.which("g++"), reason="torch.compile is tested with Linux's g++"
)
@pytest.mark.skipif(" " in torch.__file__, reason="torch.compile cannot link against a path with a space in it")
def test_compile_with_the_real_compiler():
    torch.compiler.reset()
    assert_exact(labkit.Model(build("llama", num_hidden_layers=1)), with_prefix(5, 2, 6), 6, compile=True)


def test_a_sliding_cache_without_a_window_says_that_it_frees_nothing():
    assert "nothing is freed" in assert_exact(tiny(), [ids(9)], cache="sliding").notes[0]
