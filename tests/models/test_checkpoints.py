"""The smallest real models, against transformers' own generate()."""

import os
import subprocess
import sys
from functools import partial

import pytest
import torch
from huggingface_hub import constants

import labkit
from labkit.cli.races import peers
from labkit.data import builtin
from labkit.data.speech import synthetic_clips, word_error_rate
from labkit.data.word_problems import asdiv
from labkit.foundation.inputs.whisper import read_audio
from labkit.foundation.models.hub import is_downloaded
from labkit.foundation.models.names import GPT2, WHISPER_DRAFT
from labkit.teaching.variants import with_window
from tests.support.tiny import assert_exact, assert_within_rounding

T5 = "google/flan-t5-small"
pytestmark = pytest.mark.checkpoint


def test_word_problems_get_generates_tokens(smol, shared_data):
    run = labkit.generate(smol, asdiv(shared_data / "asdiv.jsonl").spread(4).prompts, max_new_tokens=5)
    assert run.token_ids == peers.generate(smol, run.prompt_ids, 1, **peers.greedy(smol, 5))
    assert run.layout == "packed" and 40 <= run.trace[0].tokens_computed <= 50


@pytest.mark.parametrize("window", [8, 12])
def test_a_model_that_magnifies_rounding_is_not_refused(smol, window):
    """Without its first token in view, this model's own float32 logits are off by 1e-4."""
    model = labkit.Model(with_window(smol, window).hf)
    assert assert_exact(model, [list(range(500, 514)), [600, 601]], 2, layout="padded", eos_token_id=None).notes == []


def test_the_built_in_task_is_neither_too_easy_nor_too_hard(smol):
    task = builtin.stock_questions(48)
    assert 0.3 <= task.score(labkit.generate(smol, task.prompts, **task.options)).rate <= 0.9


def test_the_same_text_at_every_chunk_size(smol):
    prompts = ["def hello_world():" * 20]
    whole = labkit.generate(smol, prompts, max_new_tokens=8)
    assert whole.token_ids == peers.generate(smol, whole.prompt_ids, 1, **peers.greedy(smol, 8))
    for size, remainder in ((8, "short"), (16, "single"), (55, "short"), (128, "short")):
        run = labkit.generate(smol, prompts, max_new_tokens=8, chunk_size=size, chunk_remainder=remainder)
        assert run.texts == whole.texts


@pytest.mark.gpu("T4", "A100")
def test_a_gpu_gives_the_cpus_tokens_and_runs_in_its_16_bits(smol, gpu):
    task = builtin.tiny_prompts(prefix=True)
    answer = partial(labkit.generate, prompts=task.prompts, **task.options)
    expected = answer(smol)
    assert answer(labkit.load(dtype="float32")).token_ids == expected.token_ids
    half = labkit.load()
    assert (half.device.type, half.dtype.itemsize) == (gpu.type, 2)
    assert_within_rounding(answer(half), half)


def test_gpt2():
    model = labkit.load(GPT2)
    run = labkit.generate(model, builtin.tiny_prompts(prefix=True).prompts, max_new_tokens=6)
    assert run.token_ids == peers.generate(model, run.prompt_ids, 1, **peers.greedy(model, 6))
    assert run.texts == [model.tokenizer.decode(row) for row in run.token_ids]


def test_t5():
    if constants.HF_HUB_OFFLINE and not is_downloaded(T5):
        pytest.skip("no lesson downloads it, and HF_HUB_OFFLINE is set")
    model = labkit.load(T5)
    run = labkit.generate(
        model, ["Translate to German: Good morning.", "Is ice cold?"], max_new_tokens=12, draft="lookup"
    )
    theirs = [model.hf.generate(torch.tensor([ids]), max_new_tokens=12)[0] for ids in run.prompt_ids]
    assert run.token_ids == [row[1:].tolist() for row in theirs]
    assert run.texts == model.tokenizer.batch_decode(theirs, skip_special_tokens=True)


@pytest.fixture(scope="module")
def whisper():
    return labkit.load(WHISPER_DRAFT)


def test_whisper_on_our_clips(whisper):
    task = synthetic_clips()
    run = labkit.generate(whisper, task.prompts[1:])
    assert word_error_rate(task.answers[1:], run.texts) < 0.3
    assert whisper.tokenizer.decode(run.prompt_ids[0]) == "<|startoftranscript|><|en|><|transcribe|><|notimestamps|>"


def test_whisper_transcribes_real_speech_as_transformers_does(whisper, shared_data):
    paths = sorted((shared_data / "ljspeech").glob("*.wav"))
    run = labkit.generate(whisper, paths, language="en", task="transcribe", draft="lookup")
    theirs = [peers.transcribe(whisper, read_audio(path, 16000), language="en", task="transcribe")[0] for path in paths]
    assert len(paths) == 8 and run.texts == whisper.tokenizer.batch_decode(theirs, skip_special_tokens=True)


def test_a_downloaded_model_loads_without_a_network(tmp_path):
    def python(code, **variables):
        env = os.environ | {"HF_HUB_CACHE": str(tmp_path), **variables}
        return subprocess.run([sys.executable, "-c", code], env=env, capture_output=True, text=True)

    fetched = python(f"from labkit.foundation.models import hub; print(hub.download({WHISPER_DRAFT!r}))")
    if "cannot be reached" in fetched.stderr:
        pytest.skip("needs the Hub")
    assert int(fetched.stdout) > 100e6, fetched.stderr
    offline = python(f"import labkit; print(labkit.load({WHISPER_DRAFT!r}).hf.generation_config)", HF_HUB_OFFLINE="1")
    assert "lang_to_id" in offline.stdout, offline.stderr
