"""labkit.quality, against transformers' loss and against sums by hand."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import labkit
from labkit import LabkitError, plots
from labkit.bench.machine import peak_tensor_bytes
from labkit.foundation.results.quality import Quality
from tests.support import tiny_images
from tests.support.driving import words_in
from tests.support.tiny import build, byte_tokenizer, ids, scripted, talking, tiny
from tests.support.tiny_encoders import SOURCES, WAVES, whisper

TEXTS = [ids(250), ids(2, 1), ids(121, 2), ids(250)[:40]]


@torch.no_grad()
def logprobs(model, texts):
    outputs = (model.hf(torch.tensor([text]), use_cache=False).logits[0, :-1] for text in texts)
    return torch.cat(list(outputs)).log_softmax(-1)


@pytest.mark.parametrize(
    ("family", "options"),
    [
        *((family, {}) for family in ("llama", "gpt2", "mistral", "gemma2", "bloom", "mamba", "qwen3_5")),
        ("llama", {"cache": "none"}),
        ("llama", {"cache": "paged", "block_size": 3, "layout": "padded", "memory_limit": 1e5}),
        ("llama", {"kernel": "fused", "tuned_for": "gpu", "chunk_size": 7}),
        ("mistral", {"cache": "sliding"}),
    ],
)
@torch.no_grad()
def test_the_perplexity_is_that_of_transformers_loss(family, options):
    model, texts = tiny(family), [torch.tensor([text]) for text in TEXTS]
    losses = sum(model.hf(text, labels=text).loss * (text.shape[1] - 1) for text in texts)
    report = labkit.quality(model, TEXTS, **options)
    assert report.tokens == 409 and report.perplexity == pytest.approx(math.exp(losses / 409), rel=1e-4)
    assert (report.kl, report.top1, report.drift, report.lossy) == (None, None, None, [])


def test_kl_top1_and_drift_by_hand():
    model, reference = labkit.quantize(tiny(), 3), tiny()
    report = labkit.quality(model, TEXTS, reference=reference)
    own, theirs, said = logprobs(model, TEXTS), logprobs(reference, TEXTS), [t for text in TEXTS for t in text[1:]]
    assert report.kl == pytest.approx(F.kl_div(own, theirs, reduction="batchmean", log_target=True).item(), rel=1e-4)
    assert report.top1 == pytest.approx((own.argmax(-1) == theirs.argmax(-1)).float().mean().item())
    changes = (theirs - own)[range(409), said]
    assert report.drift == pytest.approx(changes.abs().max().item(), rel=1e-4)
    assert report.perplexity_ratio == pytest.approx(changes.mean().exp().item(), rel=1e-4)
    assert all(low < getattr(report, name) < high for name, (low, high) in report.intervals.items())
    assert "3 bits" in report.lossy[0] and report.record()["kl_high"] == report.intervals["kl"][1]


@pytest.mark.parametrize("options", [{"cache": "quantized", "cache_bits": 4}, {"window": 9, "sink_tokens": 2}])
def test_a_lossy_cache_is_scored_as_it_decodes_and_drift_is_that_of_compare(options):
    text = ids(140)
    forced = {"max_new_tokens": 139, "logits_processors": [scripted(1, text[1:])]}
    exact, lossy = (labkit.generate(tiny(), [text[:1]], **forced, **each) for each in ({}, options))
    report = labkit.quality(tiny(), [text], reference=tiny(), **options)
    assert report.logprobs == pytest.approx(lossy.logprobs[0], abs=2e-3)
    assert report.reference_logprobs == pytest.approx(exact.logprobs[0], abs=1e-4)
    assert report.drift == pytest.approx(lossy.compare(exact).drift, abs=2e-3)
    assert report.kl > 1e-3 and report.lossy == lossy.lossy


def test_a_model_against_itself():
    report = labkit.quality(tiny(), TEXTS, tiny())
    assert (report.kl, report.top1, report.perplexity_ratio) == (0, 1, 1)
    assert report.intervals["top1"] == (1 - 3 / 409, 1)


def test_strings_and_chats_are_scored_whole_and_an_eos_ends_nothing():
    model, chat = talking(eos_token_id=1), [{"role": "user", "content": "hi"}, {"role": "assistant", "content": "yo"}]
    rendered = model.tokenizer("<s>user: hi\nassistant: yo\n").input_ids
    assert labkit.quality(model, [chat]).logprobs == labkit.quality(model, [rendered]).logprobs
    assert labkit.quality(model, "a<|end|>bc").tokens == 3


def test_replies_to_prompts_get_the_log_probabilities_of_generate():
    cases = [(tiny(), [ids(9), ids(1)]), (tiny("t5"), SOURCES), (whisper(), WAVES), (tiny("mamba"), [ids(9)])]
    for model, prompts in [*cases, (tiny_images.seeing("llava"), [tiny_images.chat(0, "what?")])]:
        banned = [tiny_images.no_placeholder(model)] if model.processor else []
        run = labkit.generate(model, prompts, max_new_tokens=5, logits_processors=banned)
        report = labkit.quality(model, run.token_ids, model, prompts=prompts, chunk_size=4)
        assert report.logprobs == pytest.approx(sum(run.logprobs, []), abs=1e-4) and report.kl < 1e-6
    model = talking(byte_tokenizer(bos=True))
    assert labkit.quality(model, ["cd"], prompts=["ab"]).logprobs == pytest.approx(
        labkit.quality(model, ["abcd"]).logprobs[2:], abs=1e-4
    )


def test_its_memory_does_not_grow_with_the_text_times_the_vocabulary():
    model = labkit.Model(build("llama", vocab_size=8000))
    short, long = (peak_tensor_bytes(lambda n=n: labkit.quality(model, [ids(n)] * 2, model)) for n in (300, 1800))
    assert long < 1.1 * short and long < 1800 * 8000 * 4 / 2


def test_the_intervals_hold_the_true_mean_even_if_neighbours_are_alike():
    random, hits = np.random.default_rng(0), 0
    for _ in range(100):
        losses = 3 + np.repeat(random.normal(size=120), 8) + random.normal(size=960)
        low, high = Quality(logprobs=list(-losses)).intervals["perplexity"]
        hits += low < math.exp(3) < high
    assert 88 <= hits <= 99


def test_on_a_gpu(gpu):
    there = labkit.Model(build("llama").to(gpu))
    report = labkit.quality(there, TEXTS, reference=tiny())
    assert report.kl < 1e-5 and report.perplexity_ratio == pytest.approx(1, abs=1e-4)


def larger_table():
    return labkit.Model(build("llama", vocab_size=270), byte_tokenizer())


def test_a_token_that_both_models_ban_is_no_difference():
    report = Quality([-1.0, -math.inf], [-1.5, -math.inf], [0.1, 0.0], [True, True])
    assert (report.perplexity, report.drift) == (math.inf, 0.5) and "inf" in repr(report)


def test_options_that_cannot_matter_are_noted():
    report = labkit.quality(tiny(), TEXTS, max_rows=4, draft="lookup")
    assert report.logprobs == labkit.quality(tiny(), TEXTS).logprobs
    assert [note.split()[-3] for note in report.notes] == ["max_rows", "draft"]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: labkit.quality(tiny(), []), "no texts"),
        (lambda: labkit.quality(tiny(), [ids(5), [3]]), "Text 1 has one token"),
        (lambda: labkit.quality(tiny(), [[3, 999]]), "Text 0 holds the id 999"),
        (lambda: labkit.quality(tiny("gpt2"), [ids(1026)]), "1,026 tokens, past .*Split it"),
        (lambda: labkit.quality(tiny(), [ids(1026)], tiny("gpt2")), "1025 more to be scored.*or split the text"),
        (lambda: labkit.quality(tiny(), [ids(150)], memory_limit=12800), "split the text"),
        (lambda: labkit.quality(larger_table(), [[3, 4, 269]], talking()), "Text 0 holds the id 269"),
        (lambda: labkit.quality(tiny(), TEXTS, temperature=1), "temperature chooses tokens"),
        (lambda: labkit.quality(tiny(), TEXTS, cach="none"), "Did you mean 'cache'"),
        (lambda: labkit.quality(tiny(), TEXTS, "gpt2"), "reference must be"),
        (lambda: labkit.quality(tiny(), TEXTS, talking()), "different vocabularies"),
        (lambda: labkit.quality(tiny(), TEXTS, prompts=[[1]]), "1 prompts for 4 texts"),
        (lambda: labkit.quality(tiny("t5"), TEXTS), "Give that as prompts"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(LabkitError, match=message):
        call()


def test_one_chart_shows_megabytes_speed_and_quality():
    models = {"full": tiny(), "small": labkit.quantize(tiny()), "unscored": tiny()}
    runs = {name: labkit.generate(model, [ids(4)], max_new_tokens=3) for name, model in models.items()}
    reports = {name: labkit.quality(models[name], TEXTS, tiny()) for name in ("full", "small")}
    picture = plots.draw_comparison(runs, quality=reports)
    weights, speed, perplexity, kl = ([bar.get_width() for bar in axes.patches] for axes in picture.axes)
    assert weights == [model.weight_bytes / 1e6 for model in models.values()]
    assert speed == [run.tokens_per_second for run in runs.values()]
    assert perplexity[1] == reports["small"].perplexity and kl == [0, reports["small"].kl, 0]
    assert list(picture.axes[3].lines[1].get_xdata()) == list(reports["small"].intervals["kl"])
    assert "not scored" in words_in(picture)
    with pytest.raises(LabkitError, match="Did you mean 'small'"):
        plots.draw_comparison(runs, quality={"smal": reports["small"]})
