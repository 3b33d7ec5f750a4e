"""The best-known families against the row alone, in every layout and under any switches."""

from functools import cache

import pytest
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

import labkit
from labkit import LabkitError
from labkit.foundation.models.loading import pick_dtype
from tests.support.strategies import rows, switches, tokens
from tests.support.tiny import (
    FAMILIES,
    UNLISTED,
    VOCAB,
    alone,
    assert_exact,
    assert_within_rounding,
    build,
    randomised,
    tiny,
    with_prefix,
)

# On some versions of transformers.
PADDED_ONLY = {
    "gptj",
    "codegen",
    "gpt_neo",
    "falcon",
    "falcon_alibi",
    "bloom",
    "git",
    "stablelm",
    "mpt",
}
NO_GAP = {"gpt_neo", "mistral", "gemma2", "starcoder2", "mpt", "bart"}
COLUMNS = {
    "equal_length": {"layout": "equal_length"},
    "padded": {"layout": "padded"},
    "gap": {"layout": "gap"},
    "packed": {"layout": "packed"},
    "paged cache": {"cache": "paged", "block_size": 4},
    "sliding cache": {"cache": "sliding"},
    "draft": {"draft": "lookup", "draft_tokens": 3},
}


def support(family):
    cells = []
    for options in COLUMNS.values():
        try:
            run = assert_exact(tiny(family), with_prefix(8, 1, 7, 3, 3), 6, share_prefix=True, chunk_size=3, **options)
            cells.append("exact" if options.get("layout", run.layout) == run.layout else f"exact, as {run.layout}")
        except LabkitError:
            cells.append("refused")
    return cells


@pytest.mark.parametrize("family", [*FAMILIES, *UNLISTED])
def test_each_family_is_exact_or_refused_where_it_must_be(family):
    cells = dict(zip(COLUMNS, support(family), strict=True))
    packed = {"exact, as equal_length"} if family == "bart" else {"exact"}
    assert cells.pop("packed") in packed | ({"exact, as padded"} if family in PADDED_ONLY else set())
    assert cells.pop("gap") == ("refused" if family in NO_GAP else "exact")
    assert cells.pop("padded") == ("refused" if family == "bart" else "exact")
    assert set(cells.values()) == {"exact"}


@settings(max_examples=250)
@given(st.sampled_from([*FAMILIES, "bart"]), tokens, rows, switches())
def test_any_switches_give_the_tokens_of_the_row_alone(family, prefix, rows, options):
    model, prompts = tiny(family), [[*prefix, *middle, last] for middle, last, _ in rows]
    options = options | {"draft": {"self": model, "other": tiny("gpt2", 1)}.get(options["draft"], options["draft"])}
    if (model.window and options["layout"] == "gap") or (family == "bart" and options["layout"] != "equal_length"):
        options["layout"] = None
    assert_exact(model, prompts, [limit for _, _, limit in rows], **options)


def on_a_card(family, options, place):
    """The switches of a CPU, as far as a GPU has them. `place(family, seed)` gives a model there."""
    model = place(family, 0)
    draft = {"self": model, "other": place("gpt2", 1)}.get(options["draft"], options["draft"])
    kernel = {"stacked": "torch", "native": "fused"}.get(options["kernel"], "auto")
    layout = None if model.window and options["layout"] == "gap" else options["layout"]
    can_replay = options["cache"] in (None, "static") and layout in (None, "packed")
    return model, options | {"draft": draft, "kernel": kernel, "layout": layout, "cuda_graphs": can_replay}


def test_any_switches_give_the_tokens_of_the_row_alone_on_a_gpu(gpu):
    place = cache(lambda family, seed: labkit.Model(build(family, seed).to(gpu)))

    @settings(max_examples=40)
    @given(st.sampled_from(list(FAMILIES)), tokens, rows, switches())
    def check(family, prefix, rows, options):
        model, options = on_a_card(family, options, place)
        prompts = [[*prefix, *middle, last] for middle, last, _ in rows]
        assert_exact(model, prompts, [limit for _, _, limit in rows], **options)

    check()


def test_any_switches_stay_within_rounding_of_the_row_alone_in_16_bits(gpu):
    dtype = pick_dtype(None, gpu)
    place = cache(lambda family, seed: labkit.Model(build(family, seed).to(gpu, dtype)))

    @settings(max_examples=80)
    @given(st.sampled_from(list(FAMILIES)), tokens, rows, switches())
    def check(family, prefix, rows, options):
        model, options = on_a_card(family, options, place)
        prompts = [[*prefix, *middle, last] for middle, last, _ in rows]
        run = labkit.generate(model, prompts, max_new_tokens=[limit for _, _, limit in rows], **options)
        assert run.lossy and not any("ordinary passes" in note for note in run.notes)
        assert_within_rounding(run, model)

    check()


def test_a_fallback_says_so():
    run = labkit.generate(tiny("bloom"), [[3, 4]], layout="packed")
    assert run.layout == "padded" and "cannot take the packed layout" in run.notes[0]


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("rwkv", {"attention_hidden_size": 32, "intermediate_size": 32}),
        ("bert", {"num_attention_heads": 4, "intermediate_size": 32}),
    ],
)
def test_a_model_without_an_ordinary_cache_is_refused(kind, settings):
    config = transformers.AutoConfig.for_model(kind, vocab_size=VOCAB, hidden_size=32, num_hidden_layers=2, **settings)
    hf = randomised(transformers.AutoModelForCausalLM.from_config(config), 0)
    with pytest.raises(LabkitError, match="ordinary KV cache"):
        labkit.generate(labkit.Model(hf), [[3, 4]])


def test_a_stray_sliding_window_in_a_config_is_ignored():
    hf = build("llama")
    hf.config.sliding_window = 9
    assert labkit.generate(labkit.Model(hf), with_prefix(9, 9), max_new_tokens=5).token_ids == [
        alone(hf, with_prefix(9, 9)[0], 5)
    ]


@pytest.mark.parametrize(
    "prompt", [{"image": "cat.png"}, [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "a"}]}]]
)
def test_a_text_model_refuses_images(prompt):
    with pytest.raises(LabkitError, match="image"):
        labkit.generate(tiny(), [prompt])
