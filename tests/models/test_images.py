"""Image models against the row alone."""

import pickle
from copy import deepcopy

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import labkit
from labkit import LabkitError, plots
from labkit.foundation.image_tokens import images_in
from labkit.foundation.inputs import image_cache
from labkit.plots.passes import sheet_of
from labkit.plots.style import token_text
from tests.support.driving import words_in
from tests.support.strategies import switches
from tests.support.tiny import talking
from tests.support.tiny_images import KINDS, alone, assert_exact, build, chat, no_placeholder, own_inputs, photo, seeing

every_kind = pytest.mark.parametrize("kind", KINDS)
every_mechanism = pytest.mark.parametrize("kind", ["llava", "git", "idefics"])


def encodings(run):
    return len(run.trace.of("encoder"))


def times_fed(run, image):
    """How often the first token of each image went through the decoder."""
    fed = [token for feed in run.trace.feeds() for token in feed.tokens(feed.start)]
    return sum(getattr(token, "number", 0) == image and token.place == 0 for token in fed)


@pytest.mark.gpu("T4")
@every_kind
def test_images_on_a_gpu(gpu, kind):
    there = labkit.Model(deepcopy(seeing(kind).hf).to(gpu), seeing(kind).processor)
    chats = [chat(0, "what?"), chat("only text"), chat(2, "what?"), chat(0, "where is it?")]
    options = {"max_new_tokens": 4, "logits_processors": [no_placeholder(there)]}
    expected = labkit.generate(seeing(kind), chats, **options).token_ids
    assert labkit.generate(there, chats, **options).token_ids == expected
    there.hf.half()
    assert labkit.generate(there, chats, **options).lossy


@every_kind
def test_rows_with_one_image_several_or_none(kind):
    several = (
        chat(1, "x") if kind == "git" else chat(1, "or", 2, "?") if kind == "git_clip" else chat("a", 1, 0, "b", 1)
    )
    chats = [chat(0, "what?"), chat("only text"), several, chat(2, "what?"), chat(0, "where is it?"), chat(0)]
    run = assert_exact(seeing(kind), chats)
    assert run.logprobs[0] != run.logprobs[3] and run.prompt_ids[0] == run.prompt_ids[3]
    assert encodings(run) == 3


pieces = st.lists(st.sampled_from([0, 1, 2, "ab", "abab?"]), min_size=1, max_size=3)


@settings(max_examples=40)
@given(st.sampled_from(KINDS), st.lists(pieces, min_size=1, max_size=4), switches())
def test_any_switches_give_the_tokens_of_the_row_alone(kind, rows, options):
    model = seeing(kind)
    options |= {"eos_token_id": None, "token_budget": None}
    options["draft"] = {"self": model, "other": seeing(kind, 1)}.get(options["draft"], options["draft"])
    if kind.startswith("git"):
        rows = [[p for i, p in enumerate(row) if i == 0 or isinstance(p, str)] for row in rows]
        options["cache"] = None if options["cache"] == "none" else options["cache"]
        options["draft"] = options["draft"] and "lookup"
    run = assert_exact(model, [chat(*row) for row in rows], **options)
    assert encodings(run) == len({piece for row in rows for piece in row if isinstance(piece, int)})


@pytest.mark.parametrize(("kind", "cache"), [("idefics3", None), ("llava", "dynamic"), ("llava", "paged")])
def test_rows_with_the_same_image_share_its_keys(kind, cache):
    chats = [chat(photo(image).copy(), question) for question in ("a?", "bb?") for image in (0, 2)] + [chat("text")]
    run = assert_exact(seeing(kind), chats, cache=cache, max_rows=2)
    assert (encodings(run), times_fed(run, 1), times_fed(run, 2)) == (2, 1, 1)


@every_mechanism
def test_a_prefix_cache_tells_images_apart(kind):
    model = seeing(kind)
    kept = labkit.PrefixCache(model)
    assert_exact(model, [chat(0, "what is it?")], prefix=kept)
    assert_exact(model, [chat(2, "what is it?")], prefix=kept)
    hits = kept.hits
    again = assert_exact(model, [chat(photo(0).copy(), "what is that?")], prefix=kept)
    assert hits < 4 and kept.hits > hits + 10
    assert encodings(again) == (kind == "idefics")  # its text goes on looking at the image


def test_a_prefix_cache_notices_other_settings_of_the_processor_and_hooks():
    model = build("llava")
    kept = labkit.PrefixCache(model)
    assert_exact(model, [chat(0, "?")], prefix=kept)
    model.processor.image_processor.do_normalize = False
    assert_exact(model, [chat(0, "?")], prefix=kept)
    model.hf.model.multi_modal_projector.register_forward_hook(lambda module, inputs, output: -output)
    assert_exact(model, [chat(0, "?")], prefix=kept)


@pytest.mark.parametrize(("kind", "cache"), [("llava", "static"), ("git", "paged"), ("idefics", "paged")])
def test_a_memory_limit(kind, cache):
    model, chats = seeing(kind), [chat(image, question) for image in (0, 2) for question in ("a?", "bb?")]
    free = assert_exact(model, chats, 12, cache=cache, block_size=2)
    limit = free.trace.peak_cache_bytes * 0.5
    run = labkit.generate(
        model,
        chats,
        max_new_tokens=12,
        cache=cache,
        block_size=2,
        memory_limit=limit,
        logits_processors=[no_placeholder(model)],
    )
    assert run.token_ids == free.token_ids and run.trace.peak_cache_bytes <= limit and encodings(run) == 2


@pytest.mark.parametrize("kind", ["llava", "git"])
def test_beams_and_a_repetition_penalty(kind):
    model, chats = seeing(kind), [chat(0, "a?"), chat(2, "bb?")]
    options = dict(num_beams=2, max_new_tokens=4, repetition_penalty=1.5)
    for messages, output in zip(chats, labkit.generate(model, chats, **options).token_ids, strict=True):
        assert output == model.hf.generate(**own_inputs(model, messages), **options, use_cache=False)[0, -4:].tolist()


def test_gits_image_takes_no_positions_and_is_hidden_from_processors():
    model, histories = build("git"), []
    model.hf.config.max_position_embeddings = 4
    watch = [lambda history, scores: histories.append(history[0].tolist()) or scores]
    run = labkit.generate(model, [chat(0, "ab")], max_new_tokens=2, logits_processors=watch)
    assert histories[0] == run.prompt_ids[0] and run.trace[1].position_ids == [[0, 1, 2]]


def test_git_starts_its_text_with_cls_and_does_not_close_it():
    model = build("git")
    model.tokenizer.cls_token = "<global-img>"
    run = labkit.generate(model, [chat(0), chat(0, "ab")], max_new_tokens=1)
    assert [model.tokenizer.decode(ids) for ids in run.prompt_ids] == ["<global-img>", "<global-img>ab"]


def test_an_eos_in_an_idefics_prompt_hides_the_image():
    assert_exact(seeing("idefics"), [chat(0, "a<|end|>bc"), chat(0, "a<|end|>"), chat(0, "<|end|>a", 1, "b")])


def test_a_draft_model_sees_the_image_or_is_blind():
    model = seeing("llava")
    run = assert_exact(model, [chat(0, "a?")], 8, draft=build("llava"), draft_tokens=3)
    assert run.trace.accepted_tokens == run.trace.drafted_tokens > 0
    assert_exact(model, [chat(0, "a?")], 8, draft=talking(model.tokenizer), draft_tokens=3)


def test_images_past_the_budget_are_read_again(monkeypatch, tmp_path):
    monkeypatch.setattr(image_cache, "KEPT_BYTES", 0)
    model, path = seeing("llava"), tmp_path / "a.png"
    photo(0).save(path)
    assert labkit.generate(model, [chat(path, "?")], max_new_tokens=2).token_ids == [alone(model, chat(0, "?"), 2)[1]]
    with pytest.raises(LabkitError, match="changed during the run"):
        labkit.generate(model, [chat("a long text"), chat(path)], max_rows=1, on_token=lambda *_: photo(2).save(path))


@pytest.mark.parametrize(
    ("kind", "prompt", "options", "cause"),
    [
        ("llava", "<image> What is it?", {}, "placeholder .* without the image"),
        ("idefics", "<image> What is it?", {}, "placeholder .* without the image"),
        ("idefics3", [5, 258, 258, 6], {}, "placeholder .* without the image"),
        ("llava", [{"role": "user", "content": [{"type": "image"}]}], {}, "placeholder without the image"),
        ("llava", chat(0, "and <image>?"), {}, "2 image placeholders and 1 images"),
        ("llava", [{"role": "user", "content": [{"type": "video", "path": "a.mp4"}]}], {}, "cannot read"),
        ("llava", photo(0), {}, "parts of a chat"),
        ("git", chat(0, 1), {}, "takes 1 at most"),
        ("git", chat(0), {"cache": "none"}, "in front of the cache"),
        ("git", chat(0), {"draft": "self"}, "in front of the cache"),
        ("idefics", chat(0), {"compile": True}, "fixed shapes"),
    ],
)
def test_refusals(kind, prompt, options, cause):
    options = options | ({"draft": seeing(kind)} if "draft" in options else {})
    with pytest.raises(LabkitError, match=cause):
        labkit.generate(seeing(kind), [prompt], **options)


def test_a_missing_or_foreign_processor_is_named():
    model = build("llava")
    with pytest.raises(LabkitError, match="no processor"):
        labkit.generate(labkit.Model(model.hf, model.tokenizer), [chat(0)])
    model.processor.patch_size = 4
    with pytest.raises(LabkitError, match="4 vectors .* 16 places"):
        labkit.generate(model, [chat(0)])


@pytest.mark.parametrize("kind", ["llava", "git", "idefics"])
def test_a_saved_model_loads_with_its_processor(kind, tmp_path):
    seeing(kind).hf.save_pretrained(tmp_path)
    seeing(kind).processor.save_pretrained(tmp_path)
    assert_exact(labkit.load(tmp_path), [chat(0, "?")])


def test_image_tokens_are_named_in_the_picture_and_survive_saving(tmp_path):
    run = labkit.generate(seeing("llava"), [chat(0, "a"), chat(2, "a")], max_new_tokens=1, share_prefix=False)
    run.save(tmp_path / "run.json")
    for each in (run, labkit.Run.load(tmp_path / "run.json"), pickle.loads(pickle.dumps(run))):
        cells = sheet_of(each.trace[2], None, {}, None).lines["packed"]
        names = [token_text(each.labels, cell.token) for cell in cells if cell.role == "image"]
        assert names == ["img 1"] * 4 + ["img 2"] * 4
        assert len(images_in(cell.token for cell in cells)) == 2
    assert {"img 1", "img 2"} <= {text.split("\n")[-1] for text in words_in(plots.draw_pass(run, 2))}


def test_half_precision_runs_and_says_that_it_is_lossy():
    for kind in ("idefics3", "git", "idefics_resampled"):
        model = build(kind)
        model.hf.to(torch.bfloat16)
        assert labkit.generate(model, [chat(0, "a"), chat("b")], max_new_tokens=2).lossy
