"""Padding, batching and shared prefixes."""

from functools import partial
from itertools import permutations

import pytest
import torch

import labkit
from labkit import LabkitError
from labkit.foundation.kernels.fusions import Grouping
from tests.support.tiny import alone, assert_exact, build, byte_tokenizer, ids, talking, tiny, with_prefix

LAYOUTS = ["equal_length", "padded", "gap", "packed"]
every_layout = pytest.mark.parametrize("layout", LAYOUTS)
P, X = ids(5, 1), ids(3, 2)


@every_layout
@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_prompts_of_any_length_in_any_order(layout, family):
    for lengths in permutations([1, 3, 17]):
        assert assert_exact(tiny(family), [ids(n, n) for n in lengths], layout=layout, sort=False).layout == layout


@every_layout
def test_an_eos_inside_a_prompt_is_attended_to_and_ends_nothing(layout):
    model = labkit.Model(build("llama", eos_token_id=9, pad_token_id=9))
    run = assert_exact(model, [[9, 4, 9, 5, 9], [7, 9]], layout=layout)
    assert run.token_ids[0] != alone(model.hf, [4, 5], 5)


def test_a_tokenizer_needs_no_pad_token():
    model = talking()
    run = labkit.generate(model, ["a", "longer"], max_new_tokens=3, layout="padded")
    assert run.token_ids == [alone(model.hf, prompt, 3) for prompt in run.prompt_ids]
    assert model.tokenizer.pad_token is None


@every_layout
@pytest.mark.parametrize("prompts", [[P], [P, P], [P, P + X], [P + X, P], [P, X], []])
def test_sharing_at_its_edges(layout, prompts):
    run = assert_exact(tiny(), prompts, layout=layout, share_prefix=True)
    assert (len(run.trace) == 0) == (prompts == [])


def test_the_work_of_each_mode():
    prompts = with_prefix(10, 2, 6, 6)
    expected = {  # prefill, then two decode passes of three rows
        ("equal_length", False): (44 + 6, 0),
        ("padded", False): (48 + 6, 4),
        ("padded", True): (10 + 18 + 6, 4),
        ("gap", True): (10 + 18 + 6, 4),
        ("packed", True): (10 + 14 + 6, 0),
    }
    for (layout, share), work in expected.items():
        trace = assert_exact(tiny(), prompts, 3, layout=layout, share_prefix=share).trace
        assert (trace.tokens_computed, trace.pad_tokens) == work


def test_where_the_pads_go():
    prompts = [[5, 6, 7, 8, 9], [5, 6, 10]]
    padded, gap = (labkit.generate(tiny(), prompts, layout=name, share_prefix=True).trace[1] for name in LAYOUTS[1:3])
    assert padded.attention_mask == [[1, 1, 1, 1, 1], [0, 0, 1, 1, 1]]
    assert gap.attention_mask == [[1, 1, 1, 1, 1], [1, 1, 0, 0, 1]]
    assert gap.position_ids == [[2, 3, 4], [0, 0, 2]]
    assert gap.input_ids == [[7, 8, 9], [0, 0, 10]]
    assert gap.roles == [["prompt"] * 3, ["pad", "pad", "prompt"]]


@pytest.mark.parametrize(("family", "layout"), [("llama", "gap"), ("llama", "padded"), ("mistral", "padded")])
def test_the_trace_is_what_the_model_received(family, layout):
    model, calls, masks = labkit.Model(build(family, attention="eager")), [], []
    labkit.generate(model, [[3]], layout=layout)  # the probe's passes are not part of a run
    model.hf.register_forward_pre_hook(lambda _, args, kwargs: calls.append(kwargs), with_kwargs=True)
    attention = model.hf.model.layers[0].self_attn
    attention.register_forward_pre_hook(lambda _, a, kwargs: masks.append(kwargs["attention_mask"]), with_kwargs=True)
    run = labkit.generate(model, with_prefix(5, 1, 6), max_new_tokens=3, layout=layout, share_prefix=True)
    assert len(run.trace) == 4
    for step, call, mask in zip(run.trace, calls, masks, strict=True):
        for name in ("input_ids", "position_ids", "attention_mask"):
            assert call[name].tolist() == getattr(step, name)
        for i, feed in enumerate(step.feeds):
            assert torch.equal(mask[i, 0, -feed.count :] == 0, step.full_mask(i))


def test_packed_stores_the_prefix_once_and_computes_only_the_logits_it_needs():
    model, positions = labkit.Model(build("llama")), []
    labkit.generate(model, [[3]])
    model.hf.lm_head.register_forward_hook(lambda _, args, out: positions.append(out.shape[1]))
    run = labkit.generate(model, with_prefix(40, 2, 2, 2), max_new_tokens=3)
    assert (run.layout, positions) == ("packed", [0, 3, 3, 3])
    slot = 2 * 2 * 2 * 8 * 4  # keys and values, layers, key heads, head size, float32
    assert {step.cache_bytes for step in run.trace} == {(40 + 3 * 4) * slot}


@every_layout
def test_budget_and_max_rows_bound_every_pass(layout):
    prompts = [ids(n, n) for n in (3, 9, 9, 9, 4, 20, 5, 3)]
    by_rows = assert_exact(tiny(), prompts, layout=layout, max_rows=2)
    assert max(len(step.rows) for step in by_rows.trace) == 2
    by_budget = assert_exact(tiny(), prompts, layout=layout, token_budget=30)
    assert max(len(step.rows) * max(feed.end for feed in step.feeds) for step in by_budget.trace) <= 30


def test_sorting_saves_pads():
    prompts = [ids(n, n) for n in (2, 20, 3, 21)]
    pads = [assert_exact(tiny(), prompts, layout="padded", max_rows=2, sort=s).trace.pad_tokens for s in (False, True)]
    assert pads == [36, 2]


@every_layout
@pytest.mark.parametrize("cache", ["static", "dynamic", "paged"])
def test_a_stored_prefix_is_reused_and_never_changes(layout, cache):
    prefix = labkit.prefill(tiny(), P)
    before = prefix.to_tuples()
    runs = [assert_exact(tiny(), [P + s], prefix=prefix, layout=layout, cache=cache) for s in (X, ids(7, 3), X)]
    assert runs[0].logprobs == runs[2].logprobs
    assert runs[0].trace.tokens_computed == len(X) + 4
    torch.testing.assert_close(prefix.layers, before, rtol=0, atol=0)
    assert_exact(tiny(), [P + X + [4], P + X + [5, 6], P], prefix=prefix, layout=layout, cache=cache)


def test_a_stored_prefix_of_another_model_is_refused():
    with pytest.raises(LabkitError, match="another model"):
        labkit.generate(tiny("llama", 1), [P + X], prefix=labkit.prefill(tiny(), P))


@pytest.mark.parametrize(("prefix", "suffix"), [("inter", "national"), ("go ", "north")])
def test_the_whole_text_is_encoded_across_the_seam(prefix, suffix):
    model = talking(byte_tokenizer([("r", "n"), ("Ġ", "n")]))
    whole = model.tokenizer(prefix + suffix).input_ids
    assert whole != model.tokenizer(prefix).input_ids + model.tokenizer(suffix).input_ids
    run = labkit.generate(model, [prefix + suffix], max_new_tokens=3, prefix=labkit.prefill(model, prefix))
    assert run.trace[0].feeds[0].tokens() == whole
    assert run.token_ids == [alone(model.hf, whole, 3)]
    assert "stored tokens were reused" in run.notes[0]


def test_a_chat_its_text_and_its_ids_are_one_prompt():
    model, chat = talking(byte_tokenizer(bos=True)), [{"role": "user", "content": "hi"}]
    text = model.tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True)
    expected = model.tokenizer(text, add_special_tokens=False).input_ids
    assert labkit.generate(model, [chat, text, expected], max_new_tokens=1).prompt_ids == [expected] * 3
    assert expected.count(0) == 1


@pytest.mark.parametrize("family", ["mistral", "gemma2", "gpt_neo"])
def test_the_gap_is_refused_under_a_window(family):
    with pytest.raises(LabkitError, match="window"):
        labkit.generate(tiny(family), with_prefix(6, 1, 7), layout="gap", share_prefix=True)


def test_a_window_too_long_for_the_probe_is_read_from_the_config():
    model = labkit.Model(build("mistral", sliding_window=20))
    assert_exact(model, with_prefix(6, 1, 7), layout="gap", share_prefix=True)
    assert_exact(model, with_prefix(20, 1, 9))
    with pytest.raises(LabkitError, match="window of 20"):
        labkit.generate(model, with_prefix(20, 1, 9), layout="gap")


def test_the_context_is_checked_before_any_work():
    model = labkit.Model(build("gpt2", n_positions=16))
    hook = model.hf.register_forward_pre_hook(lambda *_: pytest.fail("the model ran"))
    with pytest.raises(LabkitError, match="context"):
        labkit.generate(model, [ids(8)], max_new_tokens=40)
    hook.remove()
    assert_exact(model, [ids(8)], 9)


@pytest.mark.parametrize("family", ["llama", "gemma2"])
@pytest.mark.parametrize("options", [{}, {"chunk_size": 300}, {"cache": "paged"}])
def test_feeds_that_are_longer_than_a_tile(family, options):
    assert_exact(tiny(family), with_prefix(9, 700, 280, 3), 3, **options)


def test_the_cache_saves_work():
    work = [assert_exact(tiny(), [ids(4)], 3, cache=cache).trace.tokens_computed for cache in ("none", "dynamic")]
    assert work == [4 + 5 + 6, 4 + 1 + 1]


@pytest.mark.parametrize("family", ["llama", "mistral", "gemma2"])
@pytest.mark.parametrize("cache", ["static", "paged"])
@pytest.mark.parametrize("prefix", [0, 7])
def test_the_paths_that_packed_attention_keeps_for_large_batches(monkeypatch, family, cache, prefix):
    monkeypatch.setattr("labkit.foundation.request.backend.Grouping", partial(Grouping, call_cost=0))
    prompts, limits = with_prefix(prefix, 9, 6, 6, 4, 3, 2, 2), [8, 7, 2, 8, 8, 3, 6]
    assert_exact(tiny(family), prompts, limits, cache=cache, max_rows=5)
    assert_exact(tiny(family), prompts, limits, cache=cache, max_rows=5, draft=tiny(family), draft_tokens=2)
