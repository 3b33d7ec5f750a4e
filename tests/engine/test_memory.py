"""The memory limit, preemption, the order of admission, and what a run holds."""

import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import labkit
from labkit import LabkitError, plots
from labkit.bench.machine import peak_tensor_bytes
from labkit.foundation.models.runner import TransformersRunner
from labkit.textbook.caches.store import Pool
from tests.support.strategies import rows, switches, tokens
from tests.support.tiny import SLOT, assert_exact, build, ids, tiny, with_prefix
from tests.support.tiny_encoders import SOURCES, t5_alone

PROMPTS = [[n] + ids(4 + n % 3, n) for n in range(6)]


def needed(model, prompts, **options):
    with pytest.raises(LabkitError, match="memory_limit=1\\.") as refusal:
        labkit.generate(model, prompts, memory_limit=1, **options)
    return int(re.search(r"takes ([\d,]+) bytes", str(refusal.value))[1].replace(",", ""))


@pytest.fixture(scope="module", autouse=True)
def held():
    """The bytes of both models' pools after each pass, read from the tensors."""
    sizes, measure = [], TransformersRunner.stop_the_clock

    def noting(self):
        sizes.append(sum(pool.nbytes for pool in self.store.pools.values()))
        measure(self)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(TransformersRunner, "stop_the_clock", noting)
        yield sizes


@settings(max_examples=80)
@given(st.sampled_from(["llama", "gemma2", "mistral"]), tokens, rows, switches(), st.floats(1, 2.5), st.booleans())
def test_any_switches_stay_within_the_limit_and_keep_their_tokens(held, family, prefix, rows, options, slack, sampled):
    model, prompts = tiny(family), [[*prefix, *middle, last] for middle, last, _ in rows]
    prompts, limits = [*prompts, prompts[0]], [3 * limit + 1 for _, _, limit in [*rows, rows[0]]]
    options |= {"draft": {"self": model, "other": tiny("gpt2", 1)}.get(options["draft"], options["draft"])}
    options |= {"max_new_tokens": limits, "token_budget": None} | ({"temperature": 1.0, "seed": 0} if sampled else {})
    if model.window and options["layout"] == "gap":
        options["layout"] = None
    if options["cache"] == "sliding" and options["draft"]:
        options["draft_schedule"] = "constant"
    limit = slack * needed(model, prompts, **options)
    held.clear()
    run = labkit.generate(model, prompts, memory_limit=limit, **options)
    assert 0 <= max(held) <= limit
    assert run.token_ids == labkit.generate(model, prompts, **options).token_ids


@pytest.mark.parametrize("cache", ["static", "paged", "dynamic", "sliding", "quantized"])
def test_the_size_that_a_refusal_names_is_just_enough(cache):
    model, options = tiny("gemma2"), {"max_new_tokens": 20, "cache": cache}
    size = needed(model, PROMPTS, **options)
    assert 0.9 * size <= labkit.generate(model, PROMPTS, memory_limit=size, **options).trace.peak_cache_bytes <= size
    with pytest.raises(LabkitError, match=f"{size:,} bytes"):
        labkit.generate(model, PROMPTS, memory_limit=size - 1, **options)


def test_the_youngest_is_preempted_and_the_oldest_never():
    run = assert_exact(tiny(), PROMPTS, 20, cache="paged", block_size=4, memory_limit=56 * SLOT, sort=False)
    preempted = [row for step in run.trace for row in step.preempted]
    assert run.trace.preemptions == len(preempted) > 2 and preempted[0] == 5 and 0 not in preempted
    ends = [times[-1] for times in run.token_times()]
    assert ends == sorted(ends)
    assert run.trace.tokens_computed > assert_exact(tiny(), PROMPTS, 20, cache="paged").trace.tokens_computed
    marks = plots.draw_load(run).axes[0].lines[-1]
    assert list(marks.get_xdata()) == [pass_.started for pass_ in run.trace if pass_.preempted]
    assert "preemptions" in plots.draw_timeline({"": run}).axes[0].get_title("left")


def test_paged_needs_half_the_passes_when_rows_end_early_and_quantized_fits_more():
    model, prompts = labkit.Model(build("llama", head_dim=32)), [[n] + ids(5, n) for n in range(16)]
    options = {"max_new_tokens": 60, "stop_when": lambda ids, _: len(ids) == 8, "memory_limit": 140 * 4 * SLOT}
    traces = {
        cache: labkit.generate(model, prompts, cache=cache, **options).trace
        for cache in ("static", "paged", "quantized")
    }
    assert [trace.peak_rows for trace in traces.values()] == [2, 8, 16]
    assert len(traces["paged"]) <= len(traces["static"]) / 2


@pytest.mark.parametrize("cache", ["static", "paged", "dynamic"])
def test_beams_and_encoders_stay_within_the_limit(cache):
    options = {"max_new_tokens": 9, "num_beams": 3, "cache": cache, "block_size": 4}
    prompts = with_prefix(5, 1, 6, 3, 2)
    limit = 2.2 * needed(tiny(), prompts, **options)
    run = labkit.generate(tiny(), prompts, memory_limit=limit, **options)
    assert run.trace.peak_cache_bytes <= limit and run.trace.peak_rows == 2
    assert run.token_ids == labkit.generate(tiny(), prompts, **options).token_ids

    options = {"max_new_tokens": [9, 2, 7], "cache": cache, "block_size": 4, "continuous": True}
    limit = 2.2 * needed(tiny("t5"), SOURCES, **options)
    run = labkit.generate(tiny("t5"), SOURCES, memory_limit=limit, **options)
    assert run.trace.peak_cache_bytes <= limit
    assert run.token_ids == [t5_alone(source, n) for source, n in zip(SOURCES, (9, 2, 7), strict=True)]


def test_no_option_escapes_the_default_budget(monkeypatch):
    monkeypatch.setattr("labkit.foundation.request.job.CPU_CACHE_BYTES", 1000 * SLOT)
    for options in ({"cache_capacity": 400}, {"num_beams": 8, "max_new_tokens": 50}, {"draft": tiny()}):
        run = labkit.generate(tiny(), [ids(9, n) for n in range(32)], **{"max_new_tokens": 30} | options)
        assert run.trace.peak_cache_bytes <= (500 if "draft" in options else 1000) * SLOT


def test_a_few_tokens_in_common_do_not_make_a_mask_of_the_whole_prompt():
    model = labkit.Model(build("llama", max_position_embeddings=8000))

    def peak(shared):
        prompts = with_prefix(shared, 6000, 6000)
        labkit.generate(model, with_prefix(shared, 2, 2), max_new_tokens=1)
        return peak_tensor_bytes(lambda: labkit.generate(model, prompts, max_new_tokens=1))

    assert peak(8) < 1.5 * peak(0)


def test_a_long_prefix_is_read_once_a_layer_however_wide_the_feeds(monkeypatch):
    prompts, read, original = with_prefix(300, *range(20, 44)), [], Pool.read
    assert_exact(tiny(), prompts[:4], 2)

    def counting(self, layer, slots):
        keys, values = original(self, layer, slots)
        read.append(keys.shape[0] * keys.shape[2])
        return keys, values

    monkeypatch.setattr(Pool, "read", counting)
    run = labkit.generate(tiny(), prompts, max_new_tokens=1)
    assert len(run.trace) == 2 and sum(read) == 2 * (300 + 300 + sum(range(20, 44)))


def test_a_row_does_not_wait_for_one_of_another_length():
    run = assert_exact(tiny(), [[3, 4], [3, 4, 5]], 2, arrivals=[0, 0.3], layout="equal_length")
    assert [step.rows for step in run.trace] == [[0], [0], [1], [1]]


@pytest.mark.parametrize("cache", [None, "dynamic", "paged"])
@pytest.mark.parametrize("prefix", [0, 6])
def test_each_of_several_repeated_prompts_is_prefilled_once(cache, prefix):
    different = [ids(prefix, 99) + [10 + n] + ids(19, n) for n in range(5)]
    run = assert_exact(tiny(), different * 4, 1, cache=cache, max_rows=6)
    assert run.trace.tokens_computed == prefix + 5 * 19 + 20


@pytest.mark.parametrize(
    ("order", "expected"),
    [
        ("first_come", [0, 1, 2, 3]),
        ("longest_first", [2, 1, 3, 0]),
        ("shortest_first", [3, 1, 0, 2]),
        ("longest_prefix_first", [1, 3, 0, 2]),
        (lambda request: -request.index, [3, 2, 1, 0]),
    ],
)
def test_the_order_of_admission(order, expected):
    prompts = [[2, 3], [9] * 5 + [4, 5], ids(12), [9] * 5 + [6]]
    run = assert_exact(tiny(), prompts, [9, 2, 2, 2], cache="paged", max_rows=1, order=order)
    assert list(dict.fromkeys(row for step in run.trace for row in step.rows if row >= 0)) == expected


def test_a_draft_schedule_of_ones_own():
    run = assert_exact(tiny(), [ids(4)], 30, draft=tiny(), draft_tokens=1, draft_schedule=lambda k, right: 2 * right)
    assert [len(feed.draft) for feed in run.trace.feeds()][1:5] == [1, 2, 4, 8]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"order": lambda request: None}, "order function must return a number"),
        ({"order": "shortest"}, "Did you mean 'shortest_first'"),
        ({"memory_limit": "1GB"}, "number of bytes"),
        ({"draft": tiny(), "draft_schedule": lambda *_: -1}, "whole number"),
    ],
)
def test_bad_policies_are_named(options, message):
    with pytest.raises(LabkitError, match=message):
        labkit.generate(tiny(), PROMPTS, max_new_tokens=9, **options)
