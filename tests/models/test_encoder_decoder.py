"""T5, Whisper and audio."""

import copy
from types import SimpleNamespace

import numpy as np
import pytest
import soundfile
import torch

import labkit
from labkit import LabkitError
from labkit.data.speech import word_error_rate
from labkit.foundation.inputs.whisper import read_audio
from labkit.teaching.variants import decoder_draft
from tests.support.tiny import build, tiny
from tests.support.tiny_encoders import PROMPT, SOURCES, WAVES, features, hear_alone, t5_alone, whisper


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"cache": "none"},
        {"cache": "paged", "continuous": True, "max_rows": 2},
        {"drop_finished": False, "share_prefix": True},
        {"draft": tiny("t5", 1), "draft_tokens": 2},
        {"draft": tiny("t5"), "draft_tokens": 3, "continuous": True, "max_rows": 2},
        {"draft": "lookup", "draft_tokens": 2, "cache": "dynamic"},
    ],
)
def test_t5(options):
    run = labkit.generate(tiny("t5"), SOURCES, max_new_tokens=[9, 2, 7], **options)
    assert run.token_ids == [t5_alone(source, n) for source, n in zip(SOURCES, (9, 2, 7), strict=True)]
    assert sorted(row for step in run.trace.of("encoder") for row in step.rows) == [0, 1, 2]


def test_whisper_on_a_gpu(gpu):
    here = whisper(begin_suppress_tokens=list(range(30, 50)), suppress_tokens=list(range(8, 30)))
    there = copy.deepcopy(here)
    there.hf.to(gpu)
    expected = labkit.generate(here, WAVES, max_new_tokens=6).token_ids
    assert labkit.generate(there, WAVES, max_new_tokens=6, draft=decoder_draft(there, [0])).token_ids == expected
    there.hf.half()
    assert labkit.generate(there, WAVES, max_new_tokens=6).lossy


def test_t5_beams():
    run = labkit.generate(tiny("t5"), SOURCES, max_new_tokens=6, num_beams=3)
    theirs = [tiny("t5").hf.generate(torch.tensor([s]), max_new_tokens=6, num_beams=3)[0, 1:].tolist() for s in SOURCES]
    assert run.token_ids == theirs


def test_rolling_back_leaves_the_cross_attention_keys_alone():
    model, projections = labkit.Model(build("t5")), []
    labkit.generate(model, [[3]])
    model.hf.decoder.block[0].layer[1].EncDecAttention.k.register_forward_hook(lambda *_: projections.append(1))
    run = labkit.generate(model, SOURCES, max_new_tokens=[8, 3, 5], draft=lambda tokens, k: [63, 63], draft_tokens=2)
    assert run.token_ids[0] == t5_alone(SOURCES[0], 8) and run.trace.drafted_tokens > run.trace.accepted_tokens
    assert len(projections) == 1


def test_the_prompt_holds_each_token_once_in_order():
    model = whisper()
    run = labkit.generate(model, WAVES, max_new_tokens=6, language="German", task="translate")
    assert run.trace[1].input_ids == [[1, 51, 53, 54]] * 3
    assert run.token_ids == [hear_alone(model, wave, 6, [1, 51, 53, 54]) for wave in WAVES]
    with pytest.raises(LabkitError, match="Did you mean 'german'"):
        labkit.generate(model, WAVES, language="germna")


@pytest.mark.parametrize("cache", ["static", "none"])
def test_the_language_is_detected_for_each_row(cache):
    model = whisper()
    run = labkit.generate(model, WAVES, max_new_tokens=[6, 2, 4], continuous=True, max_rows=2, cache=cache)
    for wave, prompt, output in zip(WAVES, run.prompt_ids, run.token_ids, strict=True):
        logits = model.hf(features(wave), decoder_input_ids=torch.tensor([[1]])).logits[0, 0]
        assert prompt == [1, 50 + int(logits[50:52].argmax()), 52, 54]
        assert output == hear_alone(model, wave, len(output), prompt)


def test_begin_suppression_acts_at_the_first_free_position_only():
    def wants_eos(at):
        def process(history, scores):
            return scores + 100 * (torch.arange(64) == 7) * (history.shape[1] - len(PROMPT) in at)

        return process

    model = whisper(eos_token_id=7, begin_suppress_tokens=[7], suppress_tokens=list(range(8, 30)))
    for due in range(1, 8):  # some of these fall in the first slot of a later round
        options = {"language": "de", "logits_processors": [wants_eos({0, due})], "max_new_tokens": 12}
        run = labkit.generate(model, WAVES[:1], draft=model, draft_tokens=2, **options)
        assert run.token_ids == labkit.generate(model, WAVES[:1], **options).token_ids
        assert run.token_ids[0].index(7) == due == len(run.token_ids[0]) - 1
        assert not set(run.token_ids[0]) & set(range(8, 30))


def test_the_encoder_is_reused_only_when_it_is_the_same():
    model = whisper()
    twin, nearly = labkit.Model(copy.deepcopy(model.hf)), labkit.Model(copy.deepcopy(model.hf))
    nearly.hf.model.encoder.layer_norm.bias.data[0] += 0.1
    expected = [hear_alone(model, wave, 8) for wave in WAVES]
    decoder = decoder_draft(model, [1])
    for draft, share, extra in [
        (twin, True, 0),
        (twin, False, 3),
        (nearly, True, 3),
        (decoder, True, 0),
        (decoder, False, 3),
    ]:
        run = labkit.generate(
            model, WAVES, max_new_tokens=8, language="de", draft=draft, draft_tokens=3, share_encoder=share
        )
        assert run.token_ids == expected
        assert [sum(len(step.rows) for step in run.trace.of(name)) for name in ("encoder", "draft encoder")] == [
            3,
            extra,
        ]
    whole = labkit.generate(model, WAVES, max_new_tokens=8, draft=decoder_draft(model, [0, 1]), draft_tokens=3).trace
    assert whole.accepted_tokens == whole.drafted_tokens > 0


def tone(rate):
    return 0.5 * np.sin(2 * np.pi * 440 * np.arange(rate // 2) / rate)


@pytest.mark.parametrize("rate", [8000, 16000, 44100])
def test_any_rate_and_stereo_read_as_the_same_sound(rate, tmp_path):
    stereo = np.stack([tone(rate) * 1.5, tone(rate) * 0.5], axis=1)
    soundfile.write(tmp_path / "a b.flac", stereo, rate)
    pcm = (tone(rate) * 32768).astype("int16")
    for audio in (tmp_path / "a b.flac", (stereo.T, rate), {"array": pcm, "sampling_rate": rate}):
        assert np.abs(read_audio(audio, 16000) - tone(16000))[200:-200].max() < 0.01


def test_bad_audio_is_refused(tmp_path):
    (tmp_path / "bad.wav").write_bytes(b"RIFF" + bytes(40))
    soundfile.write(tmp_path / "long.wav", np.zeros(31 * 8000), 8000)
    cases = {"corrupt": tmp_path / "bad.wav", "31.00 s": tmp_path / "long.wav", "Cannot read": "none.wav"}
    for message, audio in (cases | {"finite": np.array([0.0, np.nan]), "no waveform": np.zeros((80, 100))}).items():
        with pytest.raises(LabkitError, match=message):
            labkit.generate(whisper(), [audio])


def test_word_error_rate():
    assert word_error_rate(["One, two three four."], [" one two tree Four"]) == 0.25


def test_rows_of_a_data_set_s_audio_column(tmp_path):
    soundfile.write(path := tmp_path / "a.wav", WAVES[0], 16000, subtype="FLOAT")
    samples = SimpleNamespace(data=torch.tensor(WAVES[0])[None], sample_rate=16000)
    decoder = SimpleNamespace(get_all_samples=lambda: samples)  # as torchcodec's, which needs FFmpeg
    rows = [decoder, {"audio": decoder, "text": "a"}, {"bytes": path.read_bytes(), "path": "a.wav"}]
    rows += [{"bytes": None, "path": str(path)}, f"{path} "]
    assert [np.array_equal(read_audio(row, 16000), WAVES[0]) for row in rows] == [True] * 5
