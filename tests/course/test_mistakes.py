"""The deliberate mistakes break the run in the way they say."""

import pytest
import torch

import labkit
from labkit import plots
from labkit.data.task import Task
from labkit.plots.passes import audit
from labkit.teaching.mistakes import make_mistake
from labkit.teaching.variants import with_window
from tests.support.driving import words_in
from tests.support.tiny import alone, ids, tiny, with_prefix

TASK = Task("ids", with_prefix(6, 9, 2, 4), max_new_tokens=8)


def wrong_parts(outcome):
    found = [audit(p, i, outcome.foreign) for p in outcome.run.trace.of("target") for i in range(len(p.feeds))]
    flags = {"positions": [a.positions for a in found], "mask": [a.mask for a in found]}
    return {name for name, each in (flags | {"token": [a.tokens for a in found]}).items() if any(each)}


@pytest.mark.parametrize(
    ("name", "family", "options", "parts"),
    [
        ("no_mask", "llama", {}, {"mask"}),
        ("right_padding", "llama", {}, {"token"}),
        ("positions_count_pads", "gpt2", {}, {"positions"}),
        ("positions_restart", "llama", {}, {"positions"}),
        ("mutated_prefix", "llama", {}, {"mask", "positions"}),
        ("gap_under_window", "mistral", {}, {"mask"}),
        ("stale_drafts", "llama", {"draft": tiny("llama", 1), "draft_tokens": 3}, {"mask", "positions"}),
        ("stop_together", "llama", {"max_new_tokens": [2, 8, 8]}, set()),
        ("unprocessed_bonus", "llama", {"draft": tiny(), "draft_tokens": 1, "repetition_penalty": 9.0}, set()),
    ],
)
def test_each_mistake_changes_tokens_and_shows_its_wrong_cells(name, family, options, parts):
    outcome = make_mistake(name, tiny(family), TASK, **options)
    assert not outcome.run.compare(outcome.reference).same and "deliberate" in outcome.run.lossy[0]
    assert wrong_parts(outcome) == parts
    assert not any(audit(p, i, {}) for p in outcome.reference.trace.of("target") for i in range(len(p.feeds)))
    picture = plots.draw_pass(outcome.run, outcome.first_wrong_pass or 0, foreign=outcome.foreign)
    assert ("wrong" in words_in(picture)) == bool(parts)  # the legend names the outline only if a cell has it


def test_counting_pads_is_harmless_under_rotary_positions():
    outcome = make_mistake("positions_count_pads", tiny(), TASK)
    assert wrong_parts(outcome) == {"positions"} and outcome.run.compare(outcome.reference).same


def test_the_mistakes_are_the_ones_that_plain_transformers_makes():
    hf, short = tiny().hf, TASK.prompts[1]
    mask = torch.tensor([[1] * 8 + [0] * 7])
    padded = hf(torch.tensor([short + [0] * 7]), attention_mask=mask, position_ids=(mask.cumsum(1) - 1) * mask)
    assert make_mistake("right_padding", tiny(), TASK).run.token_ids[1][0] == padded.logits[0, -1].argmax()
    mutated = make_mistake("mutated_prefix", tiny(), TASK, sort=False).run
    assert mutated.token_ids[1] == alone(hf, TASK.prompts[0] + mutated.token_ids[0][:-1] + short[6:], 8)


def test_a_llama_with_a_window():
    model = with_window(tiny(), 5)
    assert alone(model.hf, ids(2), 4) == alone(tiny().hf, ids(2), 4)
    run = labkit.generate(model, [ids(12)], max_new_tokens=6, cache="sliding")
    assert run.token_ids == [alone(model.hf, ids(12), 6)] != [alone(tiny().hf, ids(12), 6)]
