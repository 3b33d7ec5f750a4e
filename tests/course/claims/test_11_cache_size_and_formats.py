"""Lesson 11: how large a cache is, and what each smaller format costs."""

import math
import re

import pytest
import torch

import labkit
from labkit.teaching.calculator import cache_calculator
from tests.support.driving import words_in
from tests.support.lessons import after, defined_in, printed
from tests.support.tiny import ids, tiny


def number(words):
    return int(re.search(r"[\d,]+", after(11, words))[0].replace(",", ""))


def costs():
    """{format: (kB of cache, what became of the predictions)}"""
    lines = re.findall(r"(?m)^(.+?) {3,}([\d,]+) {3,}[\d.]+× {3,}(.+)$", printed(11))
    return {name: (int(size.replace(",", "")), verdict) for name, size, verdict in lines}


def test_the_formula_gives_the_real_cache_which_outweighs_the_model():
    assert number("by the formula:") == number("real tensors:") > number("Weights:")


def test_8_bits_are_nearly_free_and_4_bits_are_not():
    exact, eight, four = (costs()[name] for name in ("exact (32 bits)", "8 bits", "4 bits"))
    assert exact[0] > 3.5 * eight[0] > 6 * four[0]
    assert (eight[1], four[1]) == ("as good", "worse")


def test_a_window_saves_most_of_the_memory_and_needs_its_sinks():
    exact, bare, sinks = (costs()[name] for name in ("exact (32 bits)", "window 64", "window 60, 4 sinks"))
    assert bare[0] == sinks[0] < exact[0] / 4
    assert (bare[1], sinks[1]) == ("much worse", "worse")


def test_only_the_window_loses_the_password():
    replies = dict(re.findall(r"(?m)^(.+?) +'(.*)'$", printed(11)))
    assert {name: "7391" in reply for name, reply in replies.items()} == {
        "exact": True,
        "8 bits": True,
        "window 60, 4 sinks": False,
    }


def test_a_state_loses_on_short_rows_and_wins_on_long_rows():
    attention, hybrid, recurrent = (
        [int(size) for size in re.findall(r"\d+", after(11, f"{layers}:"))] for layers in ("AAAA", "RRRA", "RRRR")
    )
    assert attention[0] < recurrent[0] == recurrent[1] < hybrid[1] < attention[1]


@pytest.mark.parametrize("options", [{}, dict(window=5, sink_tokens=1)])
def test_the_forced_text_has_the_perplexity_that_transformers_finds(options):
    model, text = tiny("llama"), ids(40)
    force = defined_in(11, "force_the_text", text_ids=text)
    read = defined_in(11, "read_text", labkit=labkit, model=model, text_ids=text, force_the_text=force)
    run = read(eos_token_id=None, **options)
    assert run.token_ids == [text[1:]]
    query, key = torch.arange(40)[:, None], torch.arange(40)
    visible = (key <= query) & ((query - key < options.get("window", 40)) | (key < 1))
    mask = torch.where(visible, 0.0, -1e9)[None, None]
    loss = model.hf(torch.tensor([text]), attention_mask=mask, labels=torch.tensor([text])).loss.item()
    assert defined_in(11, "perplexity", math=math)(run) == pytest.approx(math.exp(loss), rel=1e-4)


def test_a_sliding_cache_keeps_the_last_window_of_a_shared_prefix():
    prompts = [[1] * 10 + [row + 2] for row in range(2)]
    run = labkit.generate(tiny("llama"), prompts, max_new_tokens=12, eos_token_id=None, window=4, map_memory=True)
    assert run.trace[-1].cache_tokens == 2 * 4 + 3


def test_the_calculator_takes_a_built_in_name_and_draws_the_weights():
    picture, caption = cache_calculator(" Llama-3-8B", 4096, 64)
    assert picture.axes[0].patches[1].get_height() == pytest.approx(64 * 4096 * 131_072 / 1e6)
    words = " ".join(words_in(picture))
    assert "llama-3-8b" in words and "16,061 MB" in words and "16,061 MB" in caption
