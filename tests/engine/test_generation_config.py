"""Greedy tokens are those of transformers' `generate(do_sample=False)` under the checkpoint's generation config."""

import pytest
import torch
from transformers import NoRepeatNGramLogitsProcessor

import labkit
from tests.support.tiny import alone, assert_exact, build, ids, talking
from tests.support.tiny_encoders import WAVES, features, whisper

PROMPTS = [ids(9), ids(1, 1), ids(5, 2) * 2]
NEW = 12


def theirs(hf, prompt, **options):
    whole = hf.generate(torch.tensor([prompt]), attention_mask=torch.ones(1, len(prompt)), do_sample=False, **options)
    return whole[0, 1 if hf.config.is_encoder_decoder else len(prompt) :].tolist()


# Each is made from the reply without it, so that it has something to change.
SETTINGS = {
    "penalty": lambda reply: {"repetition_penalty": 3.0},
    "suppressed": lambda reply: {"suppress_tokens": reply[:3]},
    "not first": lambda reply: {"begin_suppress_tokens": reply[:1]},
    "not first after a BOS": lambda reply: {"begin_suppress_tokens": reply[:9], "forced_bos_token_id": 0},
    "no repeats": lambda reply: {"no_repeat_ngram_size": 1},
    "no copies": lambda reply: {"encoder_no_repeat_ngram_size": 1, "encoder_repetition_penalty": 0.2},
    "bad words": lambda reply: {"bad_words_ids": [reply[1:3]]},
    "bias": lambda reply: {"sequence_bias": [[[reply[0]], 9.0]], "repetition_penalty": 2.5},
    "new tokens": lambda reply: {"eos_token_id": reply[1], "min_new_tokens": 5, "min_length": 30},
    "length": lambda reply: {"eos_token_id": reply[1], "min_length": 13},
    "last": lambda reply: {"forced_eos_token_id": 0},
    "decay": lambda reply: {"eos_token_id": 0, "exponential_decay_length_penalty": (2, 3.0)},
}


@pytest.mark.parametrize("name", SETTINGS)
@pytest.mark.parametrize("family", ["llama", "t5"])
def test_each_setting_is_followed(name, family):
    model = labkit.Model(build(family))
    plain = [theirs(model.hf, prompt, max_new_tokens=NEW) for prompt in PROMPTS]
    vars(model.hf.generation_config).update(SETTINGS[name](plain[0]))
    expected = [theirs(model.hf, prompt, max_new_tokens=NEW) for prompt in PROMPTS]
    assert expected != plain or family == "t5"
    for options in ({}, {"layout": "padded"}, {"draft": model, "draft_tokens": 3}):
        run = labkit.generate(model, PROMPTS, max_new_tokens=NEW, **options)
        assert (run.token_ids, run.lossy) == (expected, []) and "generation config" not in str(run.notes)


def configured(model=None, **settings):
    model = model or labkit.Model(build("llama"))
    vars(model.hf.generation_config).update(settings)
    return model


def test_the_callers_options_win():
    model = configured(repetition_penalty=3.0, max_new_tokens=2)
    assert labkit.generate(model, PROMPTS).settings["repetition_penalty"] == 3.0
    assert_exact(model, PROMPTS, NEW, repetition_penalty=1)
    model, own = configured(no_repeat_ngram_size=1), NoRepeatNGramLogitsProcessor(3)
    run = labkit.generate(model, PROMPTS[:1], max_new_tokens=30, logits_processors=[own])
    assert run.token_ids == [alone(model.hf, PROMPTS[0], 30, process=own)]


@pytest.mark.parametrize(
    ("settings", "lengths"),
    [({"max_new_tokens": 3}, [3, 3, 3]), ({"max_length": 12}, [3, 11, 2]), ({"max_length": 4096}, [64] * 3)],
)
def test_a_limit_only_ever_shortens_the_default(settings, lengths):
    assert list(map(len, labkit.generate(configured(**settings), PROMPTS).token_ids)) == lengths


def test_stop_strings():
    model = talking()
    whole = labkit.generate(model, ["a"], max_new_tokens=40).texts[0]
    stop = next(letter for letter in whole[3:] if letter.isascii() and letter not in whole[:3])
    configured(model, stop_strings=[stop])
    assert labkit.generate(model, ["a"], max_new_tokens=40).texts == [whole.partition(stop)[0]]
    assert labkit.generate(model, ["a"], max_new_tokens=40, stop=[]).texts == [whole]


def test_sampling_and_beams_stay_the_callers_choice():
    run = assert_exact(configured(do_sample=True, temperature=2.0, num_beams=3), PROMPTS, NEW)
    assert "do_sample, num_beams, temperature" in run.notes[0]


@pytest.mark.parametrize("settings", [{"guidance_scale": 2.0}, {"token_healing": True}])
def test_what_cannot_be_followed_is_not_called_exact(settings):
    assert next(iter(settings)) in repr(labkit.generate(configured(**settings), PROMPTS, max_new_tokens=1))


def test_a_faulty_config_is_named():
    with pytest.raises(labkit.LabkitError, match="generation config.*bad_words_ids"):
        labkit.generate(configured(bad_words_ids=[3]), PROMPTS)


@pytest.mark.parametrize(
    ("settings", "options"),
    [
        ({}, {}),
        ({"forced_decoder_ids": None}, {}),
        ({"forced_decoder_ids": [[1, 51], [2, 53], [3, 54]]}, {}),
        ({"forced_decoder_ids": [[1, 51], [2, 53]]}, {"language": "en"}),
        ({"forced_decoder_ids": [[1, 51], [2, 53]]}, {"task": "transcribe"}),
        ({"forced_decoder_ids": [[1, 51], [2, 53], [3, 54]], "is_old": True}, {}),
        ({"no_repeat_ngram_size": 1, "suppress_tokens": list(range(5, 20))}, {}),
    ],
)
def test_whisper_s_prompt_and_processors(settings, options):
    model = whisper(**settings)
    for name in ("lang_to_id", "task_to_id", "is_multilingual", "no_timestamps_token_id") * ("is_old" in settings):
        delattr(model.hf.generation_config, name)
    run = labkit.generate(model, WAVES[:1], max_new_tokens=8, **options)
    own = {"max_new_tokens": 8, "force_unique_generate_call": True}
    assert [run.prompt_ids[0] + run.token_ids[0]] == model.hf.generate(features(WAVES[0]), **own, **options).tolist()
