"""The deliberate mistakes break the run in the way they say, and `check_batch` finds them in other code."""

import pytest
import torch

import labkit
from labkit import LabkitError, plots
from labkit.data.task import Task
from labkit.plots.audit import audit
from labkit.plots.batch import draw_batch
from labkit.teaching.mistakes import make_mistake
from labkit.teaching.variants import with_window
from tests.support.tiny import alone, ids, tiny, with_prefix

TASK = Task("ids", with_prefix(6, 9, 2, 4), max_new_tokens=8)


def wrong_parts(outcome):
    found = [audit(p, i, outcome.strays) for p in outcome.run.trace.of("target") for i in range(len(p.feeds))]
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
    assert plots.draw_pass(outcome.run, outcome.first_wrong_pass or 0, strays=outcome.strays).png()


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


LEFT, MASK, POSITIONS = [[0, 0, 7, 8], [3, 4, 5, 6]], [[0, 0, 1, 1], [1, 1, 1, 1]], [[0, 0, 0, 1], [0, 1, 2, 3]]
GAP = [[1, 1, 1, 0, 0, 1, 1], [1] * 7]


@pytest.mark.parametrize(
    ("arguments", "keywords", "problems"),
    [
        ((LEFT, MASK, POSITIONS), {}, []),
        ((LEFT, MASK, [[1, 1, 0, 1], [0, 1, 2, 3]]), {}, []),
        (([[3, 0, 7, 8]], [[1, 1, 1, 1]]), {"pad_token_id": 0}, []),
        ((LEFT, None, POSITIONS), {"pad_token_id": 0}, ["pads_attended"]),
        ((LEFT, MASK), {}, ["positions_count_pads"]),
        ((LEFT, MASK, [[0, 0, 1, 2], [1, 2, 3, 4]]), {}, ["positions_off_by_one"]),
        (([[7, 8, 0, 0]], [[1, 1, 0, 0]]), {}, ["right_padding"]),
        ((LEFT, GAP, [[0, 0, 3, 4], [3, 4, 5, 6]], 3), {}, []),
        ((LEFT, GAP, [[0, 0, 3, 4], [3, 4, 5, 6]], 3), {"window": 4}, ["gap_under_window"]),
        ((LEFT, GAP, POSITIONS, 3), {}, ["positions_restart"]),
        ((LEFT, MASK, [[0, 0, 3, 4], [3, 4, 5, 6]], 3), {}, ["mask_shape"]),
        ((LEFT, MASK, [[0], [0]]), {}, ["positions_shape"]),
        ((LEFT, [[0, 0, 0, 0], [1, 1, 1, 1]], POSITIONS), {}, ["empty_row"]),
        (([[7, 8]], [[-torch.inf, 0]]), {}, ["mask_values"]),
    ],
)
def test_check_batch_names_what_is_wrong(arguments, keywords, problems):
    report = labkit.check_batch(*arguments, **keywords)
    assert (list(report.problems), report.ok) == (problems, not problems)
    assert draw_batch(report).png()


def test_check_batch_compares_with_the_row_alone():
    assert labkit.check_batch(LEFT, MASK, model=tiny("llama")).agrees == [True, True]
    assert labkit.check_batch(LEFT, MASK, model=tiny("gpt2").hf).agrees == [False, True]
    cached = {"model": tiny(), "cached_ids": [9, 10, 11]}
    assert labkit.check_batch(LEFT, GAP, [[0, 0, 3, 4], [3, 4, 5, 6]], **cached).agrees == [True, True]
    assert labkit.check_batch(LEFT, GAP, POSITIONS, **cached).agrees == [False, False]
    assert "also pass cached_ids" in repr(labkit.check_batch(LEFT, GAP, POSITIONS, 3, model=tiny()))
    with pytest.raises(LabkitError, match="Pad its rows"):
        labkit.check_batch([[1], [1, 2]])
