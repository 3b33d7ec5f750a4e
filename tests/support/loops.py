"""Generation loops as people write them, each with switches for the mistakes that people make."""

import copy
import inspect

import torch
from transformers import DynamicCache

import labkit
from tests.support.tiny import ids


def named(hf, cache):
    """Whatever this version of transformers calls it."""
    return {"cache" if "cache" in inspect.signature(type(hf).forward).parameters else "past_key_values": cache}


def call(hf, ids, cache=None, **inputs):
    output = hf(ids, **named(hf, cache) | {"use_cache": True} | inputs)
    return output.logits, output.get(*named(hf, cache))


def padded(prompts, side="left", pad=0):
    width = max(map(len, prompts))

    def fill(row, filler):
        return [filler] * (width - len(row)) + row if side == "left" else row + [filler] * (width - len(row))

    return torch.tensor([fill(p, pad) for p in prompts]), torch.tensor([fill([1] * len(p), 0) for p in prompts])


def counted(mask, fed):
    return (mask.cumsum(-1) - 1).clamp(min=0)[:, -fed:]


def choose(logits, sample):
    return torch.multinomial(logits.softmax(-1), 1) if sample else logits.argmax(-1, keepdim=True)


@torch.no_grad()
def batch_loop(hf, prompts, steps=4, bug=None, cache=None, before=None, side="left", sample=False, select=None):
    """`before` is the mask of what `cache` holds. `select` gives the rows to keep after some of the steps."""
    ids, mask = padded(prompts, "right" if bug == "right_padding" else side)
    last = mask.sum(1) - 1 if side == "right" else torch.full((len(ids),), -1)
    mask = mask if before is None else torch.cat([before, mask], dim=1)
    positions, whole = counted(mask, ids.shape[1]), ids
    if bug == "positions_restart":
        positions = counted(mask[:, -ids.shape[1] :], ids.shape[1])
    for step in range(steps):
        inputs = {"attention_mask": mask, "position_ids": positions + (bug == "positions_off_by_one")}
        if bug == "no_mask" or bug == "mask_only_at_first" and step:
            del inputs["attention_mask"]
        if bug == "no_positions":
            del inputs["position_ids"]
        logits, cache = call(hf, ids, None if bug == "cache_dropped" else cache, **inputs)
        ids = choose(logits[torch.arange(len(ids)), last if step == 0 else -1], sample)
        whole = torch.cat([whole, ids], dim=1)
        if bug != "mask_not_extended":
            mask = torch.cat([mask, torch.full_like(ids, bug != "mask_extended_with_zeros")], dim=1)
        positions = positions.max(1, keepdim=True).values + (bug != "positions_stuck")
        if rows := (select or {}).get(step):
            ids, mask, positions, whole = ids[rows], mask[rows], positions[rows], whole[rows]
            if bug != "cache_not_reordered":
                cache.reorder_cache(torch.tensor(rows))
    return whole


@torch.no_grad()
def bare_loop(hf, prompt, steps=4, bug=None, cache=None, sample=False):
    """One row, with neither a mask nor positions."""
    ids = whole = torch.tensor([prompt])
    for _ in range(steps):
        logits, cache = call(hf, whole if bug == "fed_twice" else ids, None if bug == "cache_dropped" else cache)
        ids = choose(logits[:, -1], sample)
        whole = torch.cat([whole, ids], dim=1)
    return whole[0].tolist()


@torch.no_grad()
def uncached_loop(hf, prompts, steps=4, **inputs):
    ids, mask = padded(prompts)
    for _ in range(steps):
        logits = hf(ids, attention_mask=mask, position_ids=counted(mask, ids.shape[1]), **inputs).logits
        ids = torch.cat([ids, logits[:, -1:].argmax(-1)], dim=1)
        mask = torch.cat([mask, torch.ones_like(mask[:, :1])], dim=1)


@torch.no_grad()
def prefix_loop(hf, prefix, batches, bug=None, **options):
    """The prefix is computed once, and tiled for each batch: the gap layout."""
    _, stored = call(hf, torch.tensor([prefix]), DynamicCache())
    for suffixes in batches:
        cache = stored if bug == "mutated_prefix" else copy.deepcopy(stored)
        cache.batch_repeat_interleave(len(suffixes) // len(cache.layers[0].keys))
        before = torch.ones(len(suffixes), len(prefix), dtype=torch.long)
        batch_loop(hf, suffixes, bug=bug, cache=cache, before=before, **options)


@torch.no_grad()
def speculative_loop(hf, prompt, drafter, rounds=4, bug=None, positions=False):
    tokens, cache, fed = list(prompt), DynamicCache(), 0
    for _ in range(rounds):
        draft = drafter(tokens)
        ids = torch.tensor([tokens[fed:] + draft])
        inputs = {"position_ids": torch.arange(fed, fed + ids.shape[1])[None]} if positions else {}
        best = call(hf, ids, cache, **inputs)[0][0, -len(draft) - 1 :].argmax(-1).tolist()
        accepted = next((i for i, token in enumerate(draft) if token != best[i]), len(draft))
        tokens += best[: accepted + 1]
        fed = len(tokens) - 1
        if rejected := (0 if bug == "stale_drafts" else len(draft) - accepted + (bug == "cropped_too_far")):
            cache.crop(-rejected)
    return tokens


KINDS = ["llama", "gpt2", "mistral"]  # rotary, learned positions, a sliding window
PROMPTS = [ids(9, 1), ids(4, 2), ids(7, 3)]
EVEN = [ids(5, seed) for seed in (4, 5, 6)]
PREFIX = ids(8, 9)


def generate(hf, prompts=PROMPTS, side="left", **options):
    input_ids, mask = padded(prompts, side)
    return hf.generate(input_ids, attention_mask=mask, **{"max_new_tokens": 4} | options)


def watched(model, loop, **options):
    torch.manual_seed(0)
    with labkit.watch(model, **options) as seen:
        loop(getattr(model, "hf", model))
    return seen
