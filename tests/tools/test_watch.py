"""`labkit.watch` is silent on correct code, and names the first wrong pass of code that is not."""

from itertools import cycle, product

import pytest
import torch
from transformers import DynamicCache

from labkit.debugging.picture import sheet_of
from tests.support import loops
from tests.support.loops import (
    EVEN,
    KINDS,
    PREFIX,
    PROMPTS,
    bare_loop,
    batch_loop,
    call,
    generate,
    named,
    prefix_loop,
    speculative_loop,
    watched,
)
from tests.support.tiny import FAMILIES, alone, build, ids, tiny


def chat(hf):
    cache = DynamicCache()
    first = generate(hf, PROMPTS[:1], **named(hf, cache))[0].tolist()
    generate(hf, [first + ids(4, 7)], **named(hf, cache))


def chat_by_hand(hf):
    cache = DynamicCache()
    bare_loop(hf, bare_loop(hf, PROMPTS[0], cache=cache)[-1:] + ids(5, 7), cache=cache)


def chunks(hf):
    cache, prompt = DynamicCache(), ids(14)
    for start in (0, 4, 8):
        call(hf, torch.tensor([prompt[start : start + 4]]), cache)
    bare_loop(hf, prompt[12:], cache=cache)


def stopping(hf):
    generate(hf, eos_token_id=alone(hf, PROMPTS[1], 2)[1], max_new_tokens=6)


CORRECT = {
    "greedy": generate,
    "sampling": lambda hf: generate(hf, do_sample=True, num_return_sequences=2),
    "penalty": lambda hf: generate(hf, repetition_penalty=3.0),
    "beams": lambda hf: generate(hf, PROMPTS[:2], num_beams=3),
    "sampled beams": lambda hf: generate(hf, PROMPTS[:2], num_beams=2, do_sample=True),
    "no cache": lambda hf: generate(hf, use_cache=False),
    "beams without a cache": lambda hf: generate(hf, PROMPTS[1:2], use_cache=False, num_beams=2),
    "static cache": lambda hf: generate(hf, cache_implementation="static"),
    "static beams": lambda hf: generate(hf, PROMPTS[1:2], cache_implementation="static", num_beams=2),
    "assistant": lambda hf: generate(hf, PROMPTS[:1], assistant_model=tiny("llama", 1).hf, max_new_tokens=8),
    "lookup": lambda hf: generate(hf, [ids(4) * 3], prompt_lookup_num_tokens=3, max_new_tokens=8),
    "chunked prefill": lambda hf: generate(hf, prefill_chunk_size=3),
    "finished rows": stopping,
    "one-token prompts": lambda hf: [generate(hf, [[token]]) for token in (1, 7, 8)],
    "several batches": lambda hf: [generate(hf), batch_loop(hf, EVEN, 2), batch_loop(hf, PROMPTS, 2)],
    "a chat": chat,
    "a chat by hand": chat_by_hand,
    "chunks by hand": chunks,
    "by hand": lambda hf: batch_loop(hf, PROMPTS),
    "sampled by hand": lambda hf: batch_loop(hf, PROMPTS, sample=True),
    "rows dropped and reordered": lambda hf: batch_loop(hf, PROMPTS, 5, select={0: [2, 0, 1], 2: [2, 0], 3: [1, 1]}),
    "uncached by hand": lambda hf: loops.uncached_loop(hf, PROMPTS),
    "a tiled prefix": lambda hf: prefix_loop(hf, PREFIX, [EVEN, EVEN[:2]]),
    "drafts": lambda hf: speculative_loop(hf, PROMPTS[0], lambda tokens: tokens[2:5]),
}


ON_EVERY_KIND = ["sampling", "beams", "no cache", "static cache", "assistant", "several batches", "a tiled prefix"]


@pytest.mark.parametrize(
    ("name", "family"),
    sorted({*zip(CORRECT, cycle(KINDS)), *product([*ON_EVERY_KIND, "rows dropped and reordered"], KINDS)}),
)
def test_correct_code_raises_no_alarm_and_is_checked_in_full(name, family):
    seen = watched(tiny(family).hf, CORRECT[name])
    assert (seen.ok, seen.problems, seen.first_wrong_pass, seen.unchecked) == (True, [], None, [])
    assert repr(seen).startswith("OK")


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_gaps_are_right_without_a_window(family):
    watched(tiny(family), lambda hf: prefix_loop(hf, PREFIX, [PROMPTS, PROMPTS[:2]])).check()
    watched(tiny(family), lambda hf: batch_loop(hf, PROMPTS, side="right")).check()


@pytest.mark.parametrize("family", sorted(FAMILIES.keys() - {*KINDS, "git"}))
def test_every_family_is_followed(family):
    watched(tiny(family), lambda hf: generate(hf, PROMPTS[:2], max_new_tokens=3)).check()


@pytest.mark.parametrize(("family", "dtype"), list(zip(KINDS, cycle([torch.bfloat16, torch.float16]))))
def test_half_precision_is_no_alarm_and_hides_no_mistake(family, dtype):
    hf = build(family).to(dtype)
    watched(hf, lambda hf: generate(hf, max_new_tokens=8)).check()
    assert watched(hf, lambda hf: batch_loop(hf, PROMPTS, bug="positions_stuck")).first_wrong_pass == 1


def reused(hf, loop, length=6):
    cache = DynamicCache()
    for prompts in (EVEN[:2], [ids(length, 7), ids(length, 8)]):
        loop(hf, list(prompts), cache)


def by_generate(hf, prompts, cache):
    generate(hf, prompts, max_new_tokens=3, **named(hf, cache))


def bug(name, prompts=PROMPTS, **options):
    return lambda hf: batch_loop(hf, prompts, bug=name, **options)


def bare_prefix(hf):
    _, cache = call(hf, torch.tensor([PREFIX]), DynamicCache())
    for suffix in EVEN[:2]:
        bare_loop(hf, suffix, cache=cache)


def drafts(name, rounds=3, **options):
    return lambda hf: speculative_loop(hf, PROMPTS[0], lambda tokens: tokens[2:5], rounds, bug=name, **options)


# The loop; the problem; its pass; its rows.
WRONG = {
    "no mask": (bug("no_mask"), "pads_attended", 0, (1, 2)),
    "a mask only at first": (bug("mask_only_at_first", [ids(4), ids(2, 1)]), "pads_attended", 1, (1,)),
    "right padding": (bug("right_padding"), "right_padding", 0, (1, 2)),
    "right padding in generate": (lambda hf: generate(hf, side="right"), "right_padding", 0, (1, 2)),
    "no positions": (bug("no_positions"), "positions_count_pads", 0, (1, 2)),
    "positions from 1": (bug("positions_off_by_one", EVEN), "positions_off_by_one", 0, (0, 1, 2)),
    "positions stuck": (bug("positions_stuck"), "positions_stuck", 1, (0, 1, 2)),
    "mask not extended": (bug("mask_not_extended"), "mask_not_extended", 1, (0, 1, 2)),
    "mask extended with zeros": (bug("mask_extended_with_zeros"), "mask_hides_fed", 1, (0, 1, 2)),
    "cache dropped": (bug("cache_dropped"), "cache_dropped", 1, (0, 1, 2)),
    "cache dropped, bare": (lambda hf: bare_loop(hf, ids(5), bug="cache_dropped"), "cache_dropped", 1, (0,)),
    "cache dropped, sampled": (
        lambda hf: bare_loop(hf, ids(5), 4, "cache_dropped", sample=True),
        "cache_dropped",
        1,
        (0,),
    ),
    "fed twice": (lambda hf: bare_loop(hf, ids(5), bug="fed_twice"), "fed_twice", 1, (0,)),
    "cache reused": (lambda hf: reused(hf, lambda hf, p, c: batch_loop(hf, p, 3, cache=c)), "cache_reused", 3, (0, 1)),
    "reused after a BOS": (
        lambda hf: reused(hf, lambda hf, p, c: bare_loop(hf, [1, *p[0]], 3, cache=c)),
        *("cache_reused", 3, (0,)),
    ),
    "reused by generate, longer": (
        lambda hf: reused(hf, by_generate, length=12),
        "cache_reused",
        3,
        (0, 1),
    ),
    "reused by generate, shorter": (lambda hf: reused(hf, by_generate), "cache_reused", 3, (0, 1)),
    "positions restart": (
        lambda hf: prefix_loop(hf, PREFIX, [EVEN], "positions_restart"),
        "positions_restart",
        1,
        (0, 1, 2),
    ),
    "prefix not copied": (
        lambda hf: prefix_loop(hf, PREFIX, [EVEN, EVEN[::-1]], "mutated_prefix"),
        "mutated_prefix",
        5,
        (0, 1, 2),
    ),
    "prefix not copied, bare": (bare_prefix, "mutated_prefix", 5, (0,)),
    "cache not reordered": (bug("cache_not_reordered", EVEN, select={1: [1, 2, 0]}), "wrong_cache", 2, (0, 1, 2)),
    "stale drafts": (drafts("stale_drafts", positions=True), "stale_drafts", 1, (0,)),
    "stale drafts, bare": (drafts("stale_drafts", 6), "stale_drafts", 1, (0,)),
    "cropped too far": (drafts("cropped_too_far", positions=True), "cache_short", 1, (0,)),
}


@pytest.mark.parametrize(("name", "family"), list(zip(WRONG, cycle(KINDS[::-1]))))
def test_a_mistake_is_named_with_its_pass_and_rows(name, family):
    loop, problem, number, rows = WRONG[name]
    seen = watched(tiny(family).hf, loop)
    assert [(each.name, each.pass_number, each.rows) for each in seen.problems] == [(problem, number, rows)]
    assert not seen.ok and seen.first_wrong_pass == number and "Fix: " in repr(seen)
    for shown in {0, number}:  # the picture marks a cell in the first wrong pass, and none before it
        lines = sheet_of(seen._tracker.facts, seen.trace[shown], shown).lines
        assert any(cell.wrong for cells in lines.values() for cell in cells) == (shown == number)
