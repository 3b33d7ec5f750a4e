"""A user's scheduling policy, on the real engine and in the simulator."""

import random
from dataclasses import asdict

import pytest
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

import labkit
from labkit import Decision, LabkitError
from labkit.simulation import Load, chat_load
from labkit.textbook.policy import first_come_first_served
from tests.support.strategies import rows
from tests.support.tiny import SLOT, assert_exact, ids, tiny, with_prefix


def work(run):
    return [([(f.row, f.start, f.count) for f in pass_.feeds], list(pass_.preempted)) for pass_ in run.trace]


def wild(seed):
    """Anything that is possible, and nothing that depends on the clock."""
    chance = random.Random(seed)

    def policy(server):
        preempt = [request for request in server.running if chance.random() < 0.08]
        slots = server.free_slots + sum(request.slots for request in preempt)
        admit = []
        for request in chance.sample(server.waiting, len(server.waiting))[: server.free_rows + len(preempt)]:
            if request.slots <= slots and chance.random() < 0.8:
                admit.append(request)
                slots -= request.slots
        stay = [request for request in server.running + admit if request not in preempt]
        each = {request: chance.randint(min(1, request.unfed), request.unfed) for request in stay}
        return Decision(admit, preempt, chance.choice([None, chance.randint(0, 9), each]))

    return policy


switches = st.fixed_dictionaries(
    {
        "cache": st.sampled_from([None, "dynamic", "sliding"]),
        "layout": st.sampled_from([None, "padded"]),
        "block_size": st.integers(1, 5),
        "max_rows": st.sampled_from([None, 2]),
        "memory_limit": st.sampled_from([None, 30 * SLOT, 50 * SLOT]),
        "share_prefix": st.sampled_from([None, False]),
    }
)


@settings(max_examples=60)
@given(st.sampled_from(["llama", "gemma2"]), rows, st.sampled_from([0, 6]), switches, st.booleans(), st.integers(0, 99))
def test_no_policy_changes_a_token_or_exceeds_the_memory(family, rows, shared, options, drafts, seed):
    prompts, limits = [ids(shared) + [*start, last] for start, last, _ in rows], [new for *_, new in rows]
    options |= {"draft": "lookup", "draft_tokens": 2} if drafts else {}
    run = assert_exact(tiny(family), prompts, limits, policy=wild(seed), **options)
    assert run.trace.peak_cache_bytes <= (options["memory_limit"] or float("inf"))


@settings(max_examples=40)
@given(st.lists(st.tuples(st.integers(1, 12), st.integers(1, 9)), min_size=1, max_size=6), switches, st.integers(0, 99))
def test_one_policy_makes_the_same_passes_in_the_engine_and_the_simulator(requests, options, seed):
    prompts = [[3] * 5 + [4 + row] * length for row, (length, _) in enumerate(requests)]
    lengths = [(len(prompt), new) for prompt, (_, new) in zip(prompts, requests, strict=True)]
    options |= {"max_new_tokens": [new for _, new in lengths], "memory_limit": 40 * SLOT, "chunk_size": None}
    options |= {"max_rows": options["max_rows"] or 8}
    real = labkit.generate(tiny(), prompts, eos_token_id=None, policy=wild(seed), **options)
    assert work(labkit.simulate(tiny(), lengths, shared_tokens=5, bits=32, policy=wild(seed), **options)) == work(real)


@pytest.mark.parametrize("seed", range(4))
def test_samples_a_state_a_draft_model_and_a_prefix_cache_survive_it(seed):
    prompts = with_prefix(6, 2, 9, 5, 5)
    sampled = {"temperature": 1.0, "seed": 3, "max_new_tokens": 8, "eos_token_id": None}
    for more in ({}, {"draft": tiny(seed=1), "draft_tokens": 2}):
        run = labkit.generate(tiny(), prompts, policy=wild(seed), **sampled, **more)
        assert run.token_ids == labkit.generate(tiny(), prompts, **sampled, **more).token_ids
    assert_exact(tiny("lfm2"), prompts, 6, policy=wild(seed))
    stored = labkit.PrefixCache(tiny())
    for _ in range(2):
        assert_exact(tiny(), prompts, 6, policy=wild(seed), prefix=stored)
    assert stored.hits


def test_first_come_first_served_is_the_engines_own_policy():
    load, server = chat_load(60).at(30), {"memory_limit": 1.5e9, "max_new_tokens": 1000}
    own = labkit.simulate("llama-3-8b", load, **server)
    assert work(labkit.simulate("llama-3-8b", load, policy=first_come_first_served, **server)) == work(own)
    assert own.trace.preemptions


def test_a_sliding_layer_counts_only_for_its_window():
    config = transformers.AutoConfig.for_model("gemma3_text", num_hidden_layers=6, sliding_window=128)
    own, asked = (
        labkit.simulate(config, [(2000, 50)] * 30, memory_limit=2e8, policy=policy).trace.peak_rows
        for policy in (None, first_come_first_served)
    )
    assert own > 2e8 / (2050 * 6 * 4096) * 3 and asked >= 0.8 * own


def test_it_may_change_the_lists_that_it_is_shown():
    def policy(server):
        admit = [server.waiting.pop(0)] if server.waiting else []
        return Decision(admit, prompt_tokens={request: request.unfed for request in admit})

    assert_exact(tiny(), with_prefix(0, 2, 5), policy=policy)


def test_it_is_obeyed():
    def policy(server):
        if len(server.waiting) == 3:
            return Decision(admit=[server.waiting[2], server.waiting[0]], prompt_tokens=7)
        if server.running and server.running[0].generated == 2 and server.running[0].index == 2 and server.waiting:
            return Decision(admit=server.waiting, preempt=server.running[:1], prompt_tokens={server.waiting[0]: 2})
        return Decision(admit=[] if server.running else server.waiting)

    assert work(labkit.simulate("llama-3-8b", [(5, 4)] * 3, policy=policy))[:3] == [
        ([(2, 0, 5), (0, 0, 2)], []),
        ([(0, 2, 3), (2, 5, 1)], []),
        ([(1, 0, 2), (0, 5, 1)], [2]),
    ]


@pytest.mark.parametrize("options", [{}, {"max_new_tokens": 64}, {"order": "shortest_first"}, {"cache": "dynamic"}])
def test_it_cannot_tell_a_short_reply_from_a_long_one(options):
    def seen(replies):
        views = []
        policy = lambda server: views.append(asdict(server)) or first_come_first_served(server)  # noqa: E731
        run = labkit.simulate("llama-3-8b", [(16, n) for n in replies], policy=policy, max_rows=2, **options)
        assert list(map(len, run.token_ids)) == replies
        return views

    assert seen([5, 40, 1])[:5] == seen([50, 5, 33])[:5]


def test_a_policy_may_wait_for_the_clock_or_for_more_requests():
    def patient(server):
        is_due = len(server.waiting) == 2 or any(server.now > request.arrival + 0.5 for request in server.waiting)
        return Decision(server.waiting if is_due else [])

    run = labkit.simulate("llama-3-8b", Load([(5, 1)] * 3, [0, 0.2, 100]), policy=patient)
    assert [pass_.rows for pass_ in run.trace] == [[0, 1], [2]]
    assert run.trace[0].started == 0.2 and 100.5 < run.trace[1].started < 100.6


@pytest.mark.parametrize(
    ("policy", "message"),
    [
        (lambda s: s.waiting, "must return a labkit.Decision"),
        (lambda s: Decision([0]), "admit must hold requests"),
        (lambda s: Decision(s.waiting[0]), "admit must hold requests"),
        (lambda s: Decision(s.waiting[:1] * 2), "admit names request 0, twice"),
        (lambda s: Decision(s.running or s.waiting[:1]), "admit names request 0, which is not waiting"),
        (lambda s: Decision(preempt=s.waiting), "preempt names request 0, which is not running"),
        (lambda s: Decision(s.waiting), "4 rows would run, past max_rows=3"),
        (lambda s: Decision(s.waiting[:3]), "admits request 0, 1, 2, so the cache would need 48 slots, and it has 32"),
        (lambda s: Decision(s.waiting[:1], prompt_tokens=-1), "prompt_tokens must be a whole number"),
        (lambda s: Decision(s.waiting[:1], prompt_tokens={s.waiting[1]: 1}), "names request 1, which is not admitted"),
        (
            lambda s: Decision(s.waiting[:1], prompt_tokens={s.waiting[0]: 9}),
            "9 prompt tokens to request 0, which has 8",
        ),
        (lambda s: Decision(), "no progress.*4 waiting and 0 admitted"),
        (lambda s: Decision([] if s.running else s.waiting[:1], prompt_tokens=0), "no progress.*1 admitted"),
        (lambda s: Decision(s.waiting[:1], s.running, prompt_tokens=2), "no progress: it has preempted"),
    ],
)
def test_what_is_impossible_is_refused_by_name(policy, message, monkeypatch):
    monkeypatch.setattr("labkit.foundation.request.policy.LONGEST_IDLE", 0.02)
    options = {"policy": policy, "max_rows": 3, "memory_limit": 32 * SLOT, "max_new_tokens": 4, "eos_token_id": None}
    with pytest.raises(LabkitError, match=message):
        labkit.generate(tiny(), [[row] * 8 for row in range(4)], **options)
    with pytest.raises(LabkitError, match=message):
        labkit.simulate(tiny(), [(8, 4)] * 4, bits=32, **options)


@pytest.mark.parametrize("options", [{"cache": "static"}, {"continuous": False}, {"num_beams": 2}, {"compile": True}])
def test_options_that_leave_a_policy_no_choice_are_refused(options):
    with pytest.raises(LabkitError, match="policy"):
        labkit.generate(tiny(), [[1]], policy=first_come_first_served, **options)


def test_an_encoder_decoder_is_refused():
    with pytest.raises(LabkitError, match="encoder's keys cannot be preempted"):
        labkit.generate(tiny("t5"), [[1, 2]], policy=first_come_first_served)
