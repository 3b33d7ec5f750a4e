"""The score that docs/watch.md gives: twenty wrong programs and twenty right ones."""

from functools import cache

import pytest
import torch
from PIL import Image

import labkit
from labkit.foundation.models.names import CPU_MODEL, IMAGE_MODEL
from tests.support import tiny_images
from tests.support.programs import RIGHT, WRONG, Setting, images
from tests.support.tiny import ids, tiny

MISSED = "sampled drafts, never cropped"  # with no positions or mask, nothing tells its passes from chunks of a prompt
TEXTS = [
    "Here are some facts about the world.",
    " The first day of the week in most countries is",
    " My favourite animal is",
    " The capital of France is a",
    " The cat sat on the mat. The dog sat on the rug. The cat",
]

every_model = pytest.mark.parametrize("kind", ["tiny", pytest.param("real", marks=pytest.mark.checkpoint)])


@cache
def with_text(kind):
    if kind == "tiny":
        return Setting(tiny().hf, ids(8, 19), [ids(9, 11), ids(4, 12), ids(7, 13)], ids(6, 10) * 2)
    model = labkit.load(CPU_MODEL, device="cpu")
    prefix, *prompts, repeating = model.tokenizer(TEXTS).input_ids
    return Setting(model.hf, prefix, prompts, repeating)


@cache
def with_images(kind):
    model = tiny_images.build("llava") if kind == "tiny" else labkit.load(IMAGE_MODEL, device="cpu")
    if kind == "real":  # a sixteenth of one tile's work
        settings = model.processor.image_processor
        settings.do_image_splitting, settings.max_image_size["longest_edge"] = False, 128
        model.processor.image_seq_len = 4
    model.tokenizer.padding_side = "left"
    questions = {"red": "What colour is this?", "blue": "Describe this picture in one short sentence."}
    chats = [tiny_images.chat(Image.new("RGB", (64, 64), colour), text) for colour, text in questions.items()]
    texts = model.processor.apply_chat_template(chats, add_generation_prompt=True)
    pictures = [[chat[0]["content"][0]["image"]] for chat in chats]
    return Setting(model.hf, [], model.processor(text=texts, images=pictures, padding=True, return_tensors="pt"), [])


@torch.no_grad()
def verdict(kind, program, switches):
    setting = with_images(kind) if program is images else with_text(kind)
    torch.manual_seed(0)
    with labkit.watch(setting.hf) as seen:
        program(setting, **switches)
    return seen


@every_model
@pytest.mark.parametrize("name", RIGHT)
def test_a_right_program_is_ok(name, kind):
    verdict(kind, *RIGHT[name]).check()


@every_model
@pytest.mark.parametrize("name", WRONG)
def test_a_wrong_program_is_found_or_its_choices_are_said_not_to_be_judged(name, kind):
    seen = verdict(kind, *WRONG[name])
    assert bool(seen.problems) == (name != MISSED) and (seen.problems or "judged" in repr(seen))


def test_there_are_twenty_of_each():
    assert len(RIGHT) == len(WRONG) == 20
