"""Lesson 6: what fewer bits save and cost, and how rounding differs from a bug."""

import ast
import re
from copy import deepcopy
from types import SimpleNamespace

import pytest
import torch

import labkit
from tests.support.lessons import after, defined_in, falls, printed
from tests.support.tiny import ids, tiny


def number_after(words):
    return float(re.match(r"[\d.]+", after(6, words))[0])


def test_float16_is_more_precise_and_only_bfloat16_has_the_range():
    half, brain = (re.search(rf"(?m)^{name} {{3}}(.*)", printed(6))[1].split() for name in ("float16", "bfloat16"))
    assert abs(float(half[2]) - 0.1) < abs(float(brain[2]) - 0.1)
    assert half[3:] == ["too", "large"] and brain[3:] == ["70,144"]


def by_bits():
    lines = re.findall(r"(?m)^(\d+) +(\d+) +(\d+|over 1,000) +([\d.]+) +(\d+)% +(.*)", printed(6))
    return {
        int(bits): (int(mb), int(ppl.removeprefix("over ").replace(",", "")), float(kl), int(top), text)
        for bits, mb, ppl, kl, top, text in lines
    }


def test_8_bits_change_almost_nothing_4_are_usable_and_fewer_are_not():
    megabytes, perplexity, kl, top1, text = ({bits: row[n] for bits, row in by_bits().items()} for n in range(5))
    assert list(megabytes) == [32, 8, 4, 3, 2] and falls(list(megabytes.values())) and falls(list(top1.values()))
    assert perplexity[8] == perplexity[32] and text[8] == text[32] and kl[8] < 0.01
    assert perplexity[32] < perplexity[4] < 1.5 * perplexity[32] and "tea" in text[4]
    assert perplexity[3] > 2 * perplexity[4] and perplexity[2] >= 1000


def test_every_norm_has_outliers_and_the_middle_alpha_protects_best():
    found, norms = re.search(r"In (\d+) of (\d+) norms", printed(6)).groups()
    plain, middle, most = (number_after(f"alpha {alpha}: KL") for alpha in (0, 0.5, 1))
    assert found == norms and plain == by_bits()[4][2] and middle < 0.7 * min(plain, most)


@torch.no_grad()
def test_protecting_channels_changes_the_weights_and_not_the_logits():
    original, tokens = tiny().hf, torch.tensor([ids(12)])
    known = {"torch": torch, "norms_and_readers": defined_in(6, "norms_and_readers"), "device": "cpu"}
    known |= {"tokenizer": lambda text: SimpleNamespace(input_ids=text), "CALIBRATION": ids(20, 1)}
    loader = SimpleNamespace(load=lambda name, dtype: labkit.Model(deepcopy(original)))
    protected = defined_in(
        6, "protected", **known, labkit=loader, channel_sizes=defined_in(6, "channel_sizes", **known)
    )
    changed = protected("tiny", 0.5).hf
    torch.testing.assert_close(changed(tokens).logits, original(tokens).logits, atol=1e-4, rtol=0)
    assert not changed.model.layers[1].mlp.up_proj.weight.allclose(original.model.layers[1].mlp.up_proj.weight)


def test_at_equal_megabytes_the_larger_model_keeps_most_of_its_lead():
    small, rounded, large = (tuple(map(int, pair)) for pair in re.findall(r"(\d+) MB, perplexity (\d+)", printed(6)))
    assert 0.85 * small[0] < rounded[0] < small[0] and rounded[0] == pytest.approx(large[0] / 3, rel=0.05)
    assert large[1] <= rounded[1] < (small[1] + large[1]) / 2
    assert float(re.search(r"Its perplexity is [\d.]+ to ([\d.]+)", printed(6))[1]) < 1


def test_fewer_bits_gain_nothing_once_a_pass_is_launch_bound():
    gains = {
        name: tuple(map(float, after(6, name).split())) for name in ("1.7B on a T4", "1.7B on an A100", "8B on an A100")
    }
    assert all(server > 1.5 and server > loop for loop, server in gains.values())
    assert gains["1.7B on an A100"][0] == 1 < gains["1.7B on a T4"][0]


def test_the_order_of_a_sum_matters():
    assert after(6, "(256 + 1) + 1 =") != after(6, "256 + (1 + 1) =")


def test_the_saved_page_shows_a_text_that_flipped_in_16_bits_only():
    """Which replies flip depends on the CPU, so nbval does not hold this."""
    changed = dict(re.findall(r"(\w+): (\d+) of \d+ replies changed", printed(6)))
    assert changed["float32"] == "0"
    assert int(changed["bfloat16"]) == printed(6).count("  before: ") > 0


def test_every_machine_shows_a_tie_that_bfloat16_cannot_resolve_and_what_its_flip_changes():
    assert int(re.search(r"(\d+) of \d+ tokens won by less than", printed(6))[1]) >= 5
    best, second = re.findall(r"has the logit ([\d.]+), which is ([\d.]+) in bfloat16", printed(6))
    assert float(best[0]) > float(second[0]) and best[1] == second[1]
    first, flipped = (ast.literal_eval(text).split() for text in re.findall(r"and leads to (.*)", printed(6)))
    assert first[0] != flipped[0] and first[1] != flipped[1]


def test_float32_removes_the_drift_of_rounding_and_keeps_that_of_the_bug():
    assert dict(re.findall(r"(.*): the drift is (.*)", printed(6))) == {
        "float32, correct": "under 0.001",
        "float32, with the bug": "over 2",
        "bfloat16, correct": "under 2",
        "bfloat16, with the bug": "over 2",
    }
