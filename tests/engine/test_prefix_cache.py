"""A prefix tree that outlives calls."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import labkit
from labkit import LabkitError, PrefixCache, plots
from tests.support.strategies import switches
from tests.support.tiny import SLOT, assert_exact, build, ids, talking, tiny


def prefilled(run):
    return sum(feed.count for feed in run.trace.feeds() if feed.prefills)


@pytest.mark.parametrize(
    "options", [{}, {"cache": "paged"}, {"layout": "padded"}, {"draft": tiny(), "draft_tokens": 3}]
)
def test_the_next_turn_computes_only_its_new_tokens(options):
    kept, chats = PrefixCache(tiny()), [ids(9), ids(5, 1)]
    for turn in range(3):
        run = assert_exact(tiny(), chats, 6, prefix=kept, **options)
        assert prefilled(run) == (2 * (1 + 3) if turn else 9 + 5)  # the last token of a reply was never fed
        chats = [chat + reply + ids(3, turn) for chat, reply in zip(chats, run.token_ids, strict=True)]
    assert (kept.hits, kept.evictions, kept.nbytes) == (14 + 10 + 23 + 19, 0, (32 + 28) * SLOT)


def test_the_branch_that_was_used_longest_ago_goes_first():
    kept, (a, b, c) = PrefixCache(tiny(), memory_limit=25 * SLOT), ([n] + ids(9, n) for n in (2, 3, 4))
    for prompt in (a, b, a, c):
        assert_exact(tiny(), [prompt], 1, prefix=kept)
    assert [kept.cached_length(prompt) for prompt in (a, b, c)] == [10, 0, 10] and kept.evictions == 10
    assert_exact(tiny(), [ids(40)], 1, prefix=kept)
    assert kept.cached_length(ids(40)) == 25 and kept.nbytes == 25 * SLOT


calls = st.lists(
    st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=9), min_size=1, max_size=3), min_size=2, max_size=4
)


@settings(max_examples=60)
@given(st.sampled_from(["llama", "gemma2", "bart"]), calls, switches(), st.integers(1, 40), st.booleans())
def test_any_calls_keep_their_tokens_and_the_limit(family, calls, options, slots, tight):
    model = tiny(family)
    options |= {"draft": "lookup" if options["draft"] else None, "share_prefix": None, "block_size": 2}
    options |= {"cache": None} if options["cache"] == "none" else {}
    options |= {"layout": None} if family != "llama" else {"memory_limit": 16 * SLOT} if tight else {}
    kept = PrefixCache(model, memory_limit=slots * SLOT)
    for prompts in calls:
        assert_exact(model, prompts, 5, prefix=kept, **options)
        held = sum(part.untyped_storage().nbytes() for s in kept.keys.values() for p in s.layers.values() for part in p)
        assert held == kept.nbytes <= slots * SLOT


def test_rounded_keys_are_never_kept_and_an_edit_empties_it():
    model = labkit.Model(build("llama"))
    kept = PrefixCache(model)
    run = labkit.generate(model, [ids(9)], max_new_tokens=2, cache="quantized", prefix=kept)
    assert kept.nbytes == 0 and "none are added" in run.notes[0]
    assert_exact(model, [ids(9)], prefix=kept)
    model.hf.model.embed_tokens.weight.data[ids(9)[7]] *= -1
    run = assert_exact(model, [ids(9)], prefix=kept)
    assert prefilled(run) == 9 and "emptied" in run.notes[0]
    with pytest.raises(LabkitError, match="another model"):
        labkit.generate(tiny(), [ids(9)], prefix=kept)
    with pytest.raises(LabkitError, match="number of bytes"):
        PrefixCache(model, memory_limit="a lot")


def test_the_picture_shows_hits_and_evictions():
    model = talking()
    kept = PrefixCache(model, memory_limit=50 * SLOT)
    for ending in ("the first question", "another one, $x^$", "a third to push"):
        labkit.generate(model, [f"Be kind now. {ending}"], max_new_tokens=1, prefix=kept)
    labels = [text.get_text() for text in plots.draw_prefix_tree(kept).axes[0].texts]
    assert "Be kind now.\n↺ 2" in labels and "the first question\n✗" in labels and "nother one, $x^$" in labels
