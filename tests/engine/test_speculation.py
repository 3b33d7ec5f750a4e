"""Drafts, their schedules and the rule that checks them."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import labkit
from labkit import LabkitError
from labkit.textbook import sampling
from labkit.textbook.passes import Pass
from labkit.textbook.row import Feed, Row
from labkit.textbook.speculation import check, confident
from labkit.textbook.speculation.adaptive import Adaptive
from labkit.textbook.speculation.confident import Likeness
from tests.support.samples import fit
from tests.support.tiny import (
    VOCAB,
    alone,
    assert_exact,
    build,
    byte_tokenizer,
    ids,
    scripted,
    talking,
    tiny,
    with_prefix,
)


def oracle(model, right=lambda tokens: 99):
    """A drafter whose first `right(tokens)` guesses are the model's own, and whose others are wrong."""

    def draft(tokens, k):
        return [t if i < right(tokens) else (t + 1) % VOCAB for i, t in enumerate(alone(model.hf, tokens, k))]

    return draft


@pytest.mark.parametrize("limit", range(7))
def test_a_perfect_draft_stops_at_the_limit(limit):
    run = assert_exact(tiny(), [ids(4)], limit, draft=tiny(), draft_tokens=4)
    assert len(run.trace.of("target")) == min(limit, 2)
    assert run.trace.accepted_tokens == run.trace.drafted_tokens == max(limit - 2, 0)


@pytest.mark.parametrize("slot", range(1, 6))
@pytest.mark.parametrize("ending", ["eos", "stop"])
def test_nothing_follows_an_ending_in_any_slot(slot, ending):
    model = talking()
    script = model.tokenizer("abcdefgh").input_ids
    options = {"draft": lambda tokens, k: script[len(tokens) - 1 :], "draft_tokens": 4}
    options |= {"eos_token_id": script[slot]} if ending == "eos" else {"stop": "abcdefgh"[slot]}
    for limit, reason in ((8, ending), (slot + 1, ending), (slot, "length")):
        run = labkit.generate(model, ["x"], max_new_tokens=limit, logits_processors=[scripted(1, script)], **options)
        assert (run.token_ids, run.finish_reasons) == ([script[: min(slot + 1, limit)]], [reason])


def test_processors_run_on_the_bonus_position_with_its_own_history():
    prompt, plain = ids(4), alone(tiny().hf, ids(4), 6)

    def ban(history, scores):
        due = history[0].tolist() == prompt + plain[:5]
        return scores.index_fill(1, torch.tensor([plain[5]]), -torch.inf) if due else scores

    run = labkit.generate(tiny(), [prompt], max_new_tokens=6, draft=tiny(), draft_tokens=4, logits_processors=[ban])
    assert run.trace.accepted_tokens == 4
    assert run.token_ids == [alone(tiny().hf, prompt, 6, process=ban)] != [plain]


@pytest.mark.parametrize("layout", ["padded", "gap", "packed"])
@pytest.mark.parametrize("cache", ["static", "dynamic", "paged"])
def test_each_row_accepts_its_own_number(layout, cache):
    prompts = [[9, 9, 9, 9, n, *ids(n + 1)] for n in (0, 2, 4)]
    draft = oracle(tiny(), right=lambda tokens: tokens[4])
    run = assert_exact(tiny(), prompts, 12, draft=draft, draft_tokens=4, layout=layout, cache=cache)
    first_check = next(step for step in run.trace if step.kind == "check")
    assert {feed.row: feed.accepted for feed in first_check.feeds} == {0: 0, 1: 2, 2: 4}


@pytest.mark.parametrize("draft", [[0.1, 0.2, 0.7], [0.6, 0.3, 0.1], "lookup"])
@pytest.mark.parametrize(
    ("options", "weights"), [({"temperature": 1.0}, [6, 3, 1]), ({"temperature": 0.5, "top_k": 2}, [36, 9])]
)
def test_sampling_keeps_the_targets_distribution(draft, options, weights):
    assert fit(draft, weights, **options) > 0.001


def test_that_test_fails_on_a_broken_rule(monkeypatch):
    def resample_from_the_target(guesses, target, draft, chances, noise):
        points = range(len(guesses))
        accepted = (chances * draft[points, guesses] < target[points, guesses]) & (guesses != check.NO_GUESS)
        return torch.where(accepted, guesses, sampling.draw(target, noise))

    monkeypatch.setattr(check, "accept_or_resample", resample_from_the_target)
    assert fit([0.1, 0.2, 0.7], [6, 3, 1], temperature=1.0) < 1e-9


@pytest.mark.parametrize(("target", "draft"), [(64, 72), (72, 64)])
def test_embedding_tables_of_different_sizes(target, draft):
    model, small = (labkit.Model(build("llama", size, vocab_size=size)) for size in (target, draft))
    prompts = [[target - 1, 4, 5], ids(6)]
    assert_exact(model, prompts, 30, draft=small, draft_tokens=3)
    sampled = labkit.generate(model, prompts, max_new_tokens=30, draft=small, draft_tokens=3, temperature=2.0, seed=0)
    assert max(map(max, sampled.token_ids)) < target


def test_different_tokenizers_are_refused():
    with pytest.raises(LabkitError, match="different tokenizers"):
        labkit.generate(talking(), ["a"], draft=talking(byte_tokenizer([("a", "b")])))


@pytest.mark.parametrize("layout", ["padded", "packed"])
def test_rolling_back_across_a_windows_edge(layout):
    model = labkit.Model(build("mistral", sliding_window=8))
    wrong = oracle(model, right=lambda tokens: 0)
    run = assert_exact(model, [ids(6), ids(3, 1)], 20, cache="sliding", draft=wrong, draft_tokens=4, layout=layout)
    assert run.trace.accepted_tokens == 0 < run.trace.drafted_tokens


def test_the_heuristic_schedule_and_no_leak_between_calls():
    def lengths(draft):
        run = assert_exact(tiny(), [ids(4)], 30, draft=draft, draft_tokens=3, draft_schedule="heuristic")
        return [len(feed.draft) for feed in run.trace.feeds()][1:5]

    assert lengths(tiny()) == lengths(tiny()) == [3, 5, 7, 9]
    assert lengths(oracle(tiny(), right=lambda tokens: 0)) == [3, 2, 1, 1]


def simulate(accepts, draft_cost, rounds=100, widening=0.0):
    """The adaptive schedule on a made-up clock: a plain pass takes 1, and each checked token 0.03 more."""
    schedule, row, tokens, seconds = Adaptive(16, draft_cost), Row(0, [1, 2], 1), 0, 0.0
    for number in range(rounds):
        (k,) = schedule.choose([row])
        accepted = min(k, accepts(number))
        feed = Feed(
            0, [1, 2], 2, 1, k + 1, k + 1, draft=(0,) * k, prompt_length=1, gained=accepted + 1, accepted=accepted
        )
        passes = [Pass([Feed(0, [1], 1, 0, 1)], "packed", "draft", seconds=draft_cost)] * k
        passes.append(Pass([feed], "packed", seconds=1 + 0.03 * k + widening * bool(k)))
        schedule.observe(passes)
        tokens, seconds = tokens + feed.gained, seconds + sum(step.seconds for step in passes)
    return tokens / seconds


def test_adaptive_drafts_only_while_it_pays():
    assert simulate(lambda _: 0, draft_cost=0.4) > 0.95
    assert simulate(lambda _: 0, draft_cost=0.0) > 0.95
    assert simulate(lambda _: 99, draft_cost=0.4) > 1.8
    assert simulate(lambda _: 99, draft_cost=0.0) > 8
    assert simulate(lambda number: 0 if number < 50 else 99, draft_cost=0.2) > 2  # it tries again


def test_adaptive_knows_that_a_second_token_may_cost_far_more_than_a_third():
    """As with torch's own product. A line through all the passes would be steep, and the drafts short."""
    assert simulate(lambda number: number % 2 * 99, draft_cost=0.0, widening=0.8) > 3.5
    assert simulate(lambda number: int(number % 4 == 0), draft_cost=0.0, widening=0.8) > 0.88


@pytest.fixture
def free_guesses(monkeypatch):
    """The adaptive schedule without its clock."""

    def choose(self, rows):
        self.costs = dict.fromkeys(rows, cost[0])
        return [self.tokens] * len(rows)

    cost = [0.0]
    monkeypatch.setattr(Adaptive, "choose", choose)
    return cost


def test_the_adaptive_lookup_goes_on_right_after_a_changed_word(free_guesses):
    free_guesses[0], text = 0.02, list(range(10, 50))
    edited = [*text[:20], 5, *text[21:]]
    run = labkit.generate(tiny(), [text], max_new_tokens=40, logits_processors=[scripted(40, edited)], draft="lookup")
    after_the_edit = next(feed for feed in run.trace.feeds() if feed.known == 61)
    assert run.token_ids == [edited] and after_the_edit.accepted == len(after_the_edit.draft) > 2


@given(st.lists(st.integers(0, 3), min_size=1, max_size=30), st.integers(1, 30))
def test_likeness_is_a_fading_count_of_equal_tokens(text, known):
    likeness = Likeness()
    likeness.best(text[:known])
    place, score = likeness.best(text)
    expected = [sum(0.25 * 0.75**n * (text[at - 1 - n] == text[-1 - n]) for n in range(at)) for at in range(len(text))]
    assert likeness.scores == pytest.approx(expected) and score == pytest.approx(max(expected))
    assert expected[place] == pytest.approx(score)


@pytest.mark.parametrize("options", [{}, {"cache": "paged", "block_size": 2}, {"layout": "padded", "chunk_size": 4}])
def test_a_draft_model_that_looks_up_makes_the_same_guesses_in_fewer_passes(free_guesses, monkeypatch, options):
    def run():
        favour = torch.tensor([6.0 * (2 <= token < 5) for token in range(VOCAB)])  # so that the text repeats itself
        settings = {"max_new_tokens": 90, "logits_processors": [lambda _, scores: scores + favour], **options}
        found = labkit.generate(tiny(), [ids(6)], draft=tiny("llama", 1), **settings)
        assert found.token_ids == labkit.generate(tiny(), [ids(6)], **settings).token_ids
        return [feed.draft for pass_ in found.trace.of("target") for feed in pass_.feeds], len(found.trace.of("draft"))

    guesses, passes = run()
    monkeypatch.setattr(confident, "GOOD_MATCH", 2)
    same_guesses, more_passes = run()
    assert guesses == same_guesses and passes < more_passes


def test_adaptive_spends_its_guesses_on_the_row_that_will_end_last():
    def lengths(waiting):
        schedule, rows = Adaptive(16, 0.0, waiting), [Row(0, [1, 2], 1, limit=20), Row(1, [1, 2], 1, limit=200)]
        schedule.checks += [(2, 1.0), (12, 2.0)]  # a tenth of a pass for each further token
        schedule.gained, schedule.seconds = 2, 1
        return schedule.choose(rows)

    (ahead, behind), (one, other) = lengths([]), lengths(["a waiting row"])
    assert ahead < one == other < behind


@pytest.mark.parametrize(
    ("prompt", "done", "limit", "reads"),
    [(50, 1, 256, True), (750, 1, 256, False), (750, 128, 256, False), (750, 300, 2000, True)],
)
def test_a_draft_model_reads_a_text_only_if_the_reply_should_repay_that(prompt, done, limit, reads):
    schedule, row = Adaptive(16, 0.2), Row(0, [1] * (prompt + done), prompt, limit=limit, output=[1] * done)
    schedule.checks += [(1, 1.0), (11, 2.0)]
    schedule.prefill, schedule.draft_seconds = (750, 100.0), [0.2]
    schedule.gained = schedule.seconds = 1
    assert (schedule.choose([row]) != [0]) == reads


def test_lookup_copies_from_the_prompt():
    text = list(range(10, 30))
    run = labkit.generate(
        tiny(), [text], max_new_tokens=20, logits_processors=[scripted(20, text)], draft="lookup", draft_tokens=9
    )
    assert run.token_ids == [text] and [feed.gained for feed in run.trace.feeds()] == [1, 1, 10, 8]


def test_the_draft_shares_the_prefix_too():
    trace = assert_exact(tiny(), with_prefix(30, 2, 3, 4), 3, draft=tiny("llama", 1), draft_tokens=1).trace
    assert sum(step.tokens_computed for step in trace.of("draft")) == 30 + 9 + 3


def test_a_drafter_that_returns_nonsense_is_named():
    with pytest.raises(LabkitError, match="draft function"):
        labkit.generate(tiny(), [ids(3)], draft=lambda tokens, k: [VOCAB], draft_tokens=2)
