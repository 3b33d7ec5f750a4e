"""Hybrid and state-space models against the row alone."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import labkit
from labkit import LabkitError
from labkit.foundation.models.recurrent import goes_on_singly
from labkit.teaching.calculator import cache_calculator
from labkit.teaching.hybrids import tiny_hybrid
from tests.support.strategies import rows, switches, tokens
from tests.support.tiny import RECURRENT, assert_exact, ids, tiny, with_prefix

every_family = pytest.mark.parametrize("family", RECURRENT)


def own_cache_bytes(family, length):
    """(state, keys and values) in transformers' own cache, after one row."""
    with torch.no_grad():
        output = tiny(family).hf(torch.tensor([ids(length)]), use_cache=True)
    cache = next(output[name] for name in ("cache", "cache_params", "past_key_values") if name in output)

    def size(*names):
        found = [getattr(layer, name, None) for layer in cache.layers for name in names]
        parts = [part for each in found for part in (each.values() if isinstance(each, dict) else [each])]
        return sum(part.nbytes for part in parts if part is not None)

    return size("conv_states", "recurrent_states"), size("keys", "values")


@every_family
def test_uneven_rows_decode_together_and_a_newcomer_joins_at_once(family):
    run = assert_exact(tiny(family), with_prefix(6, 9, 5, 1, 3), [12, 2, 3, 3], max_rows=2, share_prefix=True)
    decoding = [step for step in run.trace if step.kind == "decode"]
    assert run.trace.pad_tokens == 0 and run.trace[0].kind == "prefix"
    assert {frozenset(step.rows) for step in decoding} >= {frozenset({0, other}) for other in (2, 3)}
    assert run.trace.tokens_computed == 6 + (9 + 5 + 1 + 3) + (11 + 1 + 2 + 2)


@settings(max_examples=25)
@given(st.sampled_from(["lfm2", "granitemoehybrid", "mamba"]), tokens, rows, switches())
def test_any_switches_give_the_tokens_of_the_row_alone(family, prefix, rows, options):
    options = {name: value for name, value in options.items() if not name.startswith("draft")}
    prompts = [[*prefix, *middle, last] for middle, last, _ in rows]
    assert_exact(tiny(family), prompts, [limit for _, _, limit in rows], **options)


@pytest.mark.parametrize("family", ["qwen3_5", "qwen3_next"])
def test_chunks_and_a_tree_of_prefixes(family):
    prompts = [ids(5) + ids(4, 1) + [7], ids(5) + ids(4, 1) + [8, 9], ids(5) + [3]]
    run = assert_exact(tiny(family), prompts, 3, cache="paged", block_size=4, chunk_size=3)
    assert sum(feed.count for feed in run.trace.feeds() if feed.prefills) == 5 + 4 + 1 + 2 + 1


def test_only_a_model_that_would_forget_its_state_is_fed_singly():
    assert [family for family in RECURRENT if goes_on_singly(tiny(family))] == ["mamba"]
    run = assert_exact(tiny("mamba"), with_prefix(6, 3, 2), 2)
    assert [feed.count for feed in run.trace.feeds() if feed.prefills] == [9, 8] and "singly" in run.notes[1]


@pytest.mark.parametrize("family", ["lfm2", "mamba2"])
def test_beams_fork_their_states(family):
    model, prompts = tiny(family), with_prefix(5, 1, 4)
    run = labkit.generate(model, prompts, num_beams=3, max_new_tokens=5)
    for prompt, output in zip(prompts, run.token_ids, strict=True):
        theirs = model.hf.generate(torch.tensor([prompt]), num_beams=3, max_new_tokens=5, use_cache=False)
        assert output == theirs[0, len(prompt) :].tolist()


@every_family
def test_reported_bytes_are_those_of_transformers_own_cache(family):
    for length in (5, 20):
        run = labkit.generate(tiny(family), [ids(length)], max_new_tokens=1, cache="dynamic")
        assert run.trace.peak_cache_bytes == sum(own_cache_bytes(family, length))
    assert own_cache_bytes(family, 5)[0] == own_cache_bytes(family, 20)[0] > 0


@pytest.mark.parametrize(
    ("family", "cache"), [("granitemoehybrid", "static"), ("granitemoehybrid", "paged"), ("mamba2", "dynamic")]
)
def test_the_memory_limit_counts_the_state(family, cache):
    model, prompts, (state, keys) = tiny(family), with_prefix(4, 1, 2, 3, 2), own_cache_bytes(family, 16)
    options = dict(cache=cache, block_size=2)
    free = assert_exact(model, prompts, 10, **options)
    for limit in (state + keys, 2 * state + keys, 3 * state + 1.2 * keys):
        run = labkit.generate(model, prompts, max_new_tokens=10, memory_limit=limit, **options)
        assert run.token_ids == free.token_ids
        assert run.trace.peak_cache_bytes <= limit < free.trace.peak_cache_bytes
    assert run.trace.peak_rows == 2 or (cache == "static" and keys)
    assert bool(run.trace.preemptions) == bool(keys and cache != "static")
    with pytest.raises(LabkitError, match=f"takes {state + keys:,} bytes"):
        labkit.generate(model, prompts, max_new_tokens=10, memory_limit=state + keys - 1, **options)


def test_what_would_cut_a_state_back_is_refused_with_that_reason():
    model = tiny("lfm2")
    attempts = [
        lambda: labkit.generate(model, [ids(4)], draft="lookup"),
        lambda: labkit.generate(tiny(), [ids(4)], draft=model),
        lambda: labkit.generate(model, [ids(4)], prefix=labkit.prefill(tiny(), ids(3))),
        lambda: labkit.prefill(model, ids(4)),
        lambda: labkit.PrefixCache(model),
    ]
    for attempt in attempts:
        with pytest.raises(LabkitError, match="recurrent state, which cannot be cut back"):
            attempt()


@every_family
def test_the_calculator_counts_the_state_and_only_the_layers_with_keys(family, tmp_path):
    state, keys = own_cache_bytes(family, 5)
    tiny(family).hf.config.save_pretrained(tmp_path)
    picture, caption = cache_calculator(str(tmp_path), 5, 3)
    assert picture.axes[0].patches[0].get_height() == pytest.approx(3 * (state + keys) / 1e6)
    assert f"state of {state // 4:,} numbers" in caption


def test_the_lessons_cache_does_not_grow_and_loses_on_short_rows():
    def size(layers, length):
        return labkit.generate(tiny_hybrid(layers), [[5] * length], max_new_tokens=1).trace.peak_cache_bytes

    assert size("A", 16) < size("R", 16) == size("R", 256) < size("A", 256)
