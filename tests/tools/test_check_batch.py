"""`labkit.check_batch` names the mistakes of one call, in the words of `watch`."""

import pytest
import torch

import labkit
from labkit import LabkitError
from labkit.debugging.picture import sheet_of
from tests.support.loops import PROMPTS, call, counted, padded, watched
from tests.support.tiny import talking, tiny

LEFT, MASK, POSITIONS = [[0, 0, 7, 8], [3, 4, 5, 6]], [[0, 0, 1, 1], [1, 1, 1, 1]], [[0, 0, 0, 1], [0, 1, 2, 3]]
GAP = [[1, 1, 1, 0, 0, 1, 1], [1] * 7]


@pytest.mark.parametrize(
    ("arguments", "keywords", "problems"),
    [
        ((LEFT, MASK, POSITIONS), {}, []),
        ((LEFT, MASK, [[1, 1, 0, 1], [0, 1, 2, 3]]), {}, []),
        (([[3, 0, 7, 8]], [[1, 1, 1, 1]]), {"pad_token_id": 0}, []),
        ((LEFT, None, POSITIONS), {"pad_token_id": 0}, ["pads_attended"]),
        (([[0, 7, 8], [3, 4, 5]], [[1, 1, 1]], [[0, 0, 1], [0, 1, 2]]), {"pad_token_id": 0}, ["pads_attended"]),
        (([[7], [8]], [[1, 1, 1]]), {}, ["mask_too_long"]),
        ((LEFT, MASK), {}, ["positions_count_pads"]),
        ((LEFT, MASK, [[0, 0, 1, 2], [1, 2, 3, 4]]), {}, ["positions_off_by_one"]),
        (([[7, 8, 0, 0]], [[1, 1, 0, 0]]), {}, ["right_padding"]),
        ((LEFT, GAP, [[0, 0, 3, 4], [3, 4, 5, 6]], 3), {}, []),
        ((LEFT, GAP, [[0, 0, 3, 4], [3, 4, 5, 6]], 3), {"window": 4}, ["gap_under_window"]),
        ((LEFT, GAP, POSITIONS, 3), {}, ["positions_restart"]),
        ((LEFT, MASK, [[0, 0, 3, 4], [3, 4, 5, 6]], 3), {}, ["mask_not_extended"]),
        ((LEFT, MASK, [[0, 1], [0, 1]]), {}, ["positions_shape"]),
        ((LEFT, [[0, 0, 0, 0], [1, 1, 1, 1]], POSITIONS), {}, ["mask_hides_fed"]),
        (([[7, 8]], [[2, 1]]), {}, ["mask_values"]),
    ],
)
def test_it_names_what_is_wrong(arguments, keywords, problems):
    report = labkit.check_batch(*arguments, **keywords)
    assert (list(report.problems), report.ok) == (problems, not problems)
    assert all(text.startswith("Row") for text in report.problems.values()) and "pass the model" in repr(report)


def differing(report):
    assert report.tracker.compared
    return [record.place for record in report.tracker.records if record.difference]


def test_the_picture_marks_the_wrong_cells():
    tracker = labkit.check_batch(LEFT, MASK).tracker
    lines = sheet_of(tracker.facts, tracker.passes[0], 0).lines
    assert [[sorted(cell.wrong) for cell in cells] for cells in lines.values()] == [
        [[], [], ["position"], ["position"]],
        [[]] * 4,
    ]


def test_it_agrees_with_watch():
    inputs = {"input_ids": torch.tensor(LEFT), "attention_mask": torch.tensor(MASK)}
    (problem,) = watched(tiny("gpt2"), lambda hf: hf(**inputs)).problems
    assert labkit.check_batch(**inputs, model=tiny("gpt2")).problems == {
        problem.name: f"Row 0: {problem.mistake}. {problem.effect} {problem.fix}"
    }


def test_it_compares_with_the_row_alone():
    assert differing(labkit.check_batch(LEFT, MASK, model=tiny("llama"))) == []
    assert differing(labkit.check_batch(LEFT, MASK, model=tiny("gpt2").hf)) == [0]
    cached = {"model": tiny(), "cached_ids": [9, 10, 11]}
    assert differing(labkit.check_batch(LEFT, GAP, [[0, 0, 3, 4], [3, 4, 5, 6]], **cached)) == []
    assert differing(labkit.check_batch(LEFT, GAP, POSITIONS, **cached)) == [0, 1]
    assert "also pass cached_ids" in repr(labkit.check_batch(LEFT, GAP, POSITIONS, 3, model=tiny()))


def test_it_takes_what_the_model_takes():
    model = talking()
    model.tokenizer.pad_token, model.tokenizer.padding_side = "<|end|>", "left"
    batch = model.tokenizer(["a", "bcd"], padding=True, return_tensors="pt", return_token_type_ids=True)
    for report in (labkit.check_batch(**batch, model=model), labkit.check_batch(batch, model=model, use_cache=True)):
        assert (list(report.problems), differing(report)) == (["positions_count_pads"], [])

    hf, (tokens, mask) = tiny().hf, padded(PROMPTS)
    _, cache = call(hf, tokens, attention_mask=mask, position_ids=counted(mask, 9))
    longer = torch.nn.functional.pad(mask, (0, 1), value=1)
    inputs = {"input_ids": tokens[:, -1:], "attention_mask": longer, "position_ids": counted(longer, 1)}
    for name in ("cache", "past_key_values"):
        report = labkit.check_batch(**inputs, **{name: cache}, model=hf, cached_ids=tokens, logits_to_keep=1)
        assert report.ok and differing(report) == [] and cache.get_seq_length() == 9
    swapped = labkit.check_batch(**inputs, cache=cache, model=hf, cached_ids=tokens.flip(0))
    assert (list(swapped.problems), differing(swapped)) == (["differs"], [0, 2])
    assert "cache dropped" in labkit.check_batch(**inputs, past_key_values=None).problems["mask_too_long"]
    two_rows = {name: tensor[:2] for name, tensor in inputs.items()}
    assert list(labkit.check_batch(**two_rows, cache=cache).problems) == ["cache_rows"]

    full = (torch.ones(9, 9).tril().bool() & mask.bool()[:, None])[:, None]
    report = labkit.check_batch(tokens, full, counted(mask, 9), model=hf)
    assert report.ok and differing(report) == []
    assert "mask_not_causal" in labkit.check_batch(tokens, full.float(), counted(mask, 9)).problems

    embedded = labkit.check_batch(inputs_embeds=torch.randn(3, 9, 32), attention_mask=mask, model=hf)
    assert list(embedded.problems) == ["positions_count_pads"] and differing(embedded) == []


@pytest.mark.parametrize(
    ("arguments", "keywords", "words"),
    [
        (([[1], [1, 2]],), {}, "Pad its rows"),
        ((LEFT,), {"atention_mask": MASK}, "Did you mean 'attention_mask'"),
        ((), {}, "Give either"),
        ((LEFT, GAP, POSITIONS, 2), {"cached_ids": [9, 10, 11]}, "disagree"),
        (([[999]],), {"model": tiny()}, "outside the vocabulary"),
        ((LEFT,), {"model": tiny("t5")}, "decoder-only"),
        ((LEFT,), {"window": -1}, "whole numbers"),
        ((LEFT, torch.ones(2, 1, 3, 4)), {}, "Expected"),
    ],
)
def test_bad_input_is_named(arguments, keywords, words):
    with pytest.raises(LabkitError, match=words):
        labkit.check_batch(*arguments, **keywords)


def odd(change):
    mask = torch.full((1, 2, 5, 5), -torch.inf).triu(1)
    change(mask)
    return mask


@pytest.mark.parametrize("model", [None, tiny()])
@pytest.mark.parametrize(
    "mask",
    [
        odd(lambda mask: mask[:, :, 3, 1].fill_(-torch.inf)),
        odd(lambda mask: mask[:, :, 3, 1].fill_(-5)),
        odd(lambda mask: mask[:, 1, 1, 3].fill_(0)),
        odd(lambda mask: mask[:, :, 2, 2].fill_(-torch.inf)),
        odd(lambda mask: mask.fill_(-torch.inf)),
        torch.eye(5, dtype=torch.bool)[None, None],
        torch.ones(1, 1, 5, 5, dtype=torch.bool).triu(),
        torch.ones(1, 1, 5, 3, dtype=torch.bool).tril(),
        torch.ones(1, 1, 5, 7, dtype=torch.bool).tril(),
    ],
)
def test_an_odd_full_mask_is_never_ok(mask, model):
    assert labkit.check_batch([[3, 4, 5, 6, 7]], odd(lambda _: None)[:, :1], model=model).ok
    assert not labkit.check_batch([[3, 4, 5, 6, 7]], mask.repeat_interleave(len(mask[0]), 1), model=model).ok


def test_with_a_model_it_is_ok_only_if_the_logits_were_compared():
    report = labkit.check_batch(LEFT, GAP, [[0, 0, 3, 4], [3, 4, 5, 6]], 3, model=tiny())
    assert not (report.ok or report.problems) and repr(report).startswith("No verdict")


@pytest.mark.parametrize("family", ["qwen3_5", "lfm2", "granitemoehybrid"])
def test_a_hybrid_gets_a_report(family):
    hf = tiny(family).hf
    for cache in (None, call(hf, torch.tensor([[3, 4, 5]]))[1]):
        report = labkit.check_batch([[6]], cached_ids=[3, 4, 5], cache=cache, model=hf)
        assert report.ok and differing(report) == []
