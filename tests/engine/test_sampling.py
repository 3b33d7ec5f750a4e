"""Sampling, logits processors and beams."""

from collections import Counter

import pytest
import torch
from scipy.stats import chisquare
from transformers import NoRepeatNGramLogitsProcessor, RepetitionPenaltyLogitsProcessor

import labkit
from labkit.textbook.sampling import draw
from tests.support.samples import their_beams
from tests.support.tiny import alone, ids, talking, tiny, with_prefix


@pytest.mark.parametrize("layout", ["padded", "packed"])
def test_pads_are_not_history(layout):
    prompts, penalty = [ids(2), ids(20, 1)], RepetitionPenaltyLogitsProcessor(1.5)

    def favour_the_pad(history, scores):
        return scores.index_fill(1, torch.tensor([0]), float(scores.max()) * 1.2)

    run = labkit.generate(tiny(), prompts, max_new_tokens=12, layout=layout, repetition_penalty=1.5)
    assert run.token_ids == [alone(tiny().hf, prompt, 12, process=penalty) for prompt in prompts]
    run = labkit.generate(tiny(), prompts, max_new_tokens=1, layout=layout, logits_processors=[favour_the_pad, penalty])
    assert run.token_ids == [[0], [0]]


def test_transformers_own_processors():
    prompts, processor = [ids(2), ids(9, 1)], NoRepeatNGramLogitsProcessor(1)
    run = labkit.generate(tiny(), prompts, max_new_tokens=20, logits_processors=[processor])
    assert run.token_ids == [alone(tiny().hf, prompt, 20, process=processor) for prompt in prompts]


@pytest.mark.parametrize("draft", [{}, {"draft": "lookup"}, {"draft": tiny("llama", 1), "draft_tokens": 3}])
def test_a_seeded_row_does_not_depend_on_its_batch(draft):
    a, b, c = ids(4), ids(9, 1), ids(2, 2)

    def sample(prompts, seed=7, **options):
        return labkit.generate(tiny(), prompts, max_new_tokens=10, seed=seed, **{"temperature": 1.0} | draft | options)

    by_itself = sample([a]).token_ids[0]
    assert sample([b, c, a], layout="padded").token_ids[2] == by_itself
    assert sample([c, a, b], max_rows=2, arrivals=[0, 0.01, 0], temperature=[0, 1.0, 2.0]).token_ids[1] == by_itself
    assert sample([b, a], seed=[1, 7]).token_ids[1] == by_itself
    assert sample([a], seed=8).token_ids[0] != by_itself
    assert sample([a], seed=None).token_ids != sample([a], seed=None).token_ids


@pytest.mark.parametrize(
    ("options", "weights"),
    [
        ({"temperature": 1.0}, [0.5, 0.3, 0.15, 0.05]),
        ({"temperature": 0.5}, [0.25, 0.09, 0.0225, 0.0025]),
        ({"top_k": 2}, [0.5, 0.3]),
        ({"top_p": 0.9}, [0.5, 0.3, 0.15]),
    ],
)
def test_frequencies(options, weights):
    def fixed(history, scores):
        return torch.tensor([[0.5, 0.3, 0.15, 0.05] + [0] * 60]).log()

    run = labkit.generate(tiny(), [[3]] * 100, max_new_tokens=15, seed=0, logits_processors=[fixed], **options)
    counts = Counter(token for row in run.token_ids for token in row)
    assert set(counts) == set(range(len(weights)))
    expected = [1500 * weight / sum(weights) for weight in weights]
    assert chisquare([counts[token] for token in range(len(weights))], expected).pvalue > 0.001


def test_logprobs_are_the_models_own():
    run = labkit.generate(tiny(), [ids(4)], max_new_tokens=3, temperature=3.0, seed=0)
    logprobs = tiny().hf(torch.tensor([ids(4) + run.token_ids[0]])).logits[0, 3:-1].log_softmax(-1)
    assert run.logprobs[0] == pytest.approx(logprobs[range(3), run.token_ids[0]].tolist(), abs=1e-4)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"cache": "paged", "block_size": 3, "max_rows": 2},
        {"cache": "dynamic", "layout": "padded", "drop_finished": False, "chunk_size": 3},
        {"cache": "none", "drop_finished": False},
        {"cache": "sliding", "continuous": True, "layout": "padded", "max_rows": 2},
    ],
)
@pytest.mark.parametrize(
    "settings",
    [
        {"num_beams": 2},
        {"num_beams": 4, "eos_token_id": list(range(10, 18))},
        {"num_beams": 3, "eos_token_id": list(range(20, 30)), "length_penalty": 0.0, "repetition_penalty": 1.3},
    ],
)
def test_beams_match_transformers(options, settings):
    model, prompts = tiny("mistral"), with_prefix(5, 1, 6, 3, 2)
    run = labkit.generate(model, prompts, max_new_tokens=9, **settings, **options)
    assert run.token_ids == [their_beams(model, prompt, max_new_tokens=9, **settings) for prompt in prompts]


def test_a_stopped_beam_ends_and_the_others_go_on():
    model = talking()
    letters = model.tokenizer("abcd").input_ids

    def prefer_letters(history, scores):
        chosen = torch.full_like(scores, -torch.inf)
        chosen[0, letters] = torch.tensor([-1.0, -0.5, -2.0, -3.0] if history.shape[1] == 1 else [-9, -0.1, -1, -2])
        return chosen

    run = labkit.generate(model, ["x"], max_new_tokens=4, num_beams=3, stop="a", logits_processors=[prefer_letters])
    assert (run.texts, run.finish_reasons) == (["bbbb"], ["length"])
    short = labkit.generate(
        model, ["x"], max_new_tokens=4, num_beams=3, stop="a", logits_processors=[prefer_letters], length_penalty=0
    )
    assert [(beam["text"], beam["reason"]) for beam in short.beams[0][:2]] == [("bbbb", "length"), ("", "stop")]
    assert [len(step.rows) for step in short.trace] == [1, 3, 3, 3]


@pytest.mark.parametrize("asked", [{"top_p": 1.0}, {"top_k": 50}, {"temperature": [1.0, 0]}])
@pytest.mark.parametrize("draft", [None, "lookup", tiny("llama", 1)])
def test_a_sampled_run_says_so_with_the_seed_that_repeats_it(asked, draft):
    prompts, options = [ids(4) * 2, ids(9, 1)], {"max_new_tokens": 20, "draft": draft} | asked
    run = labkit.generate(tiny(), prompts, **options)
    seed = run.settings["seed"]
    for shown in (repr(run), run._repr_html_()):
        assert f"sampled with seed={seed}" in shown and "exact" not in shown
    elsewhere = {"layout": "padded", "max_rows": 1, "tuned_for": "gpu"}
    assert labkit.generate(tiny(), prompts, seed=seed, **options, **elsewhere).token_ids == run.token_ids
    assert labkit.generate(tiny(), prompts, **options).token_ids != run.token_ids


def test_a_list_of_seeds_is_filled_in_and_a_greedy_run_draws_none():
    options = {"max_new_tokens": 20, "temperature": 1.0}
    run = labkit.generate(tiny(), [ids(4), ids(5)], seed=[3, None], **options)
    again = labkit.generate(tiny(), [ids(4), ids(5)], seed=run.settings["seed"], **options)
    assert again.token_ids == run.token_ids and run.settings["seed"][0] == 3
    assert labkit.generate(tiny(), [ids(4)], max_new_tokens=1).settings["seed"] is None


def test_two_rounds_draw_by_the_weights_from_a_vocabulary_that_is_no_square():
    weights = torch.arange(23.0).flip(0) * (torch.arange(23) % 5 > 0)
    tokens = draw(weights.expand(20_000, -1), torch.rand(20_000, 10, generator=torch.Generator().manual_seed(0)))
    counts, allowed = tokens.bincount(minlength=23), weights > 0
    assert counts[allowed].sum() == 20_000
    assert chisquare(counts[allowed], 20_000 * weights[allowed].double() / weights.sum()).pvalue > 0.001


def test_beams_hold_no_banned_token():
    def only_seven(history, scores):
        return scores.masked_fill(torch.arange(64) != 7, -torch.inf)

    run = labkit.generate(tiny(), [ids(4)], max_new_tokens=3, num_beams=3, logits_processors=[only_seven])
    assert [beam["token_ids"] for beam in run.beams[0]] == [[7, 7, 7]]
