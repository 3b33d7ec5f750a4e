"""The claims of the lesson on attention."""

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from labkit import LabkitError, plots
from labkit.exercises import CATALOGUE
from labkit.simulation.shapes import find_shape
from labkit.teaching import attention_costs, heads
from tests.support.driving import words_in
from tests.support.lessons import defined_in
from tests.support.tiny import talking

TEXT = "a cat sat"
LESSON = "14_attention.ipynb"


@pytest.fixture(scope="module")
def model():
    return talking(max_position_embeddings=2048)


def test_the_weights_that_are_drawn_are_the_models_own():
    model = talking(attention="eager")
    layers = heads.read_heads(model, TEXT)
    theirs = model.hf(torch.tensor([model.tokenizer(TEXT).input_ids]), output_attentions=True).attentions
    for head in (head for layer in layers for head in layer):
        torch.testing.assert_close(head.weights, theirs[head.layer][0, head.number])
        torch.testing.assert_close(head.weights @ head.values, head.output)
    assert model.attention == "eager"
    for text in ("$x^$", "x" * heads.MAX_TOKENS):
        head = heads.read_heads(model, text)[1][3]
        picture = plots.draw_head(head)
        tables = [image.get_array().filled(0) for axes in picture.axes for image in axes.images]
        assert set(text) <= set(words_in(picture))
        assert tables[-1] == pytest.approx(100 * head.weights.numpy())


@pytest.mark.parametrize("text", ["", "x", "x" * 25])
def test_a_text_that_cannot_be_drawn_is_refused(model, text):
    with pytest.raises(LabkitError, match="2 to 24 tokens"):
        heads.read_heads(model, text)


def test_keys_stay_only_under_the_causal_mask(model):
    key_changes = defined_in(LESSON, "key_changes", model=model, heads=heads, torch=torch)
    assert max(key_changes(TEXT, " down", causal=True)) < 0.001
    first, second = key_changes(TEXT, " down", causal=False)
    assert first < 0.001 and second > 1


@pytest.mark.parametrize("tile", [1, 2, 4, 16])
def test_tiles_are_exact(model, tile):
    attend_in_tiles = defined_in(LESSON, "attend_in_tiles", torch=torch)
    for head in heads.read_heads(model, TEXT)[1]:
        torch.testing.assert_close(attend_in_tiles(head, CATALOGUE["add_tile"].solution, tile), head.output)
    assert not torch.allclose(
        attend_in_tiles(head, CATALOGUE["add_tile"].mistakes[0].function, 1), head.output, atol=0.001
    )


def test_the_sizes_in_the_lesson_are_those_of_the_published_models():
    sizes = [find_shape(name).cached_numbers for name in ("llama-2-7b", "llama-3-8b", "deepseek-v3")]
    assert sizes == [2 * 32 * 128, 2 * 8 * 128, 512 + 64]


def test_memory_grows_fourfold_with_the_table_and_twofold_in_tiles(model):
    eager, tiled = (attention_costs.measure_layer(model, kind, [512, 1024])[1] for kind in ("eager", "sdpa"))
    assert 3.7 < eager[1] / eager[0] <= 4 and 1.9 < tiled[1] / tiled[0] <= 2
    assert tiled[1] < eager[1] / 10


def test_the_share_of_attention_is_that_of_the_operations_which_run(model):
    with FlopCounterMode(display=False) as counter, torch.no_grad():
        attention_costs.first_layer(model, "eager")(inputs_embeds=torch.ones(1, 100, 32), use_cache=False)
    counted = counter.get_flop_counts()["Global"][torch.ops.aten.bmm] / counter.get_total_flops()
    assert defined_in(LESSON, "attention_share", model=model)(100) == pytest.approx(counted, rel=0.001)


def test_what_cannot_run_is_refused_and_not_offered(model):
    assert attention_costs.runnable_attention(model) == ["eager", "sdpa"]
    assert "flash_attention_2 cannot run here" in attention_costs.draw_attention_costs(model, ["sdpa"], 128)[1]
    with pytest.raises(LabkitError, match="cannot run here"):
        attention_costs.measure_layer(model, "flash_attention_2", [64])
    with pytest.raises(LabkitError, match="8,192"):
        attention_costs.measure_layer(model, "eager", [10**6])
