"""Programs with beams, drafts, images and cached prefixes. Each has switches for bugs, and returns its replies."""

import copy
from dataclasses import dataclass
from typing import Any

import torch
from transformers import DynamicCache

from tests.support.loops import call, counted, named, padded


@dataclass
class Setting:
    hf: Any
    prefix: list[int]
    prompts: list[list[int]]  # three, of different lengths
    repeating: list[int]  # a prompt from which drafts can be looked up


def decode(hf, ids, mask, cache=None, steps=6, choose=lambda scores, step: scores.argmax(-1), column=-1, **images):
    replies = []
    for step in range(steps):
        inputs = {"attention_mask": mask, "position_ids": counted(mask, ids.shape[1])} | (images if step == 0 else {})
        logits, cache = call(hf, ids, cache, **inputs)
        ids = choose(logits[torch.arange(len(ids)), column if step == 0 else -1], step)[:, None]
        mask = torch.cat([mask, torch.ones_like(ids)], 1)
        replies.append(ids)
    return torch.cat(replies, 1).tolist()


def beams(s, bug=None, cached=True, prefix=False, width=3):
    prompts = s.prompts[:2]
    (ids, mask), cache = (each.repeat_interleave(width, 0) for each in padded(prompts)), None
    if prefix:
        cache = call(s.hf, torch.tensor([s.prefix] * len(ids)))[1]
        mask = torch.cat([torch.ones(len(ids), len(s.prefix), dtype=torch.long), mask], 1)
    scores, whole = torch.tensor([[0] + [-1e9] * (width - 1)] * len(prompts)), ids
    for _ in range(6):
        fed = ids if cached else whole
        logits, cache = call(
            s.hf, fed, cache if cached else None, attention_mask=mask, position_ids=counted(mask, fed.shape[1])
        )
        logprobs = logits[:, -1].log_softmax(-1)
        scores, best = (scores.view(-1, 1) + logprobs).view(len(prompts), -1).topk(width)
        offsets = torch.arange(len(prompts))[:, None] * width * (bug != "no offset")
        parents, ids = (best // logprobs.shape[1] + offsets).flatten(), (best % logprobs.shape[1]).view(-1, 1)
        whole = torch.cat([whole if bug == "ids not reordered" else whole[parents], ids], 1)
        mask = torch.cat([mask, torch.ones_like(ids)], 1)
        if bug == "one layer reordered":
            cache.layers[-1].reorder_cache(parents)
        elif bug != "cache not reordered":
            cache.reorder_cache(parents)
    return whole[:, -6:].tolist()


def look_up(tokens):
    earlier = [place for place in range(len(tokens) - 3) if tokens[place] == tokens[-1]]
    return tokens[earlier[-1] + 1 :][:3] if earlier else tokens[1:4]


def drafts(s, bug=None, sample=False, prefix=False, positions=False):
    tokens, cache = s.prefix * prefix + s.repeating, DynamicCache()
    fed = len(s.prefix) * prefix
    if prefix:
        call(s.hf, torch.tensor([s.prefix]), cache)
    for _ in range(6):
        draft = look_up(tokens)
        ids = torch.tensor([tokens[fed:] + draft])
        inputs = {"position_ids": torch.arange(fed, fed + ids.shape[1])[None]} if positions else {}
        logits = call(s.hf, ids, cache, **inputs)[0][0, -len(draft) - 1 :]
        chosen = (torch.multinomial(logits.softmax(-1), 1)[:, 0] if sample else logits.argmax(-1)).tolist()
        accepted = next((place for place, token in enumerate(draft) if token != chosen[place]), len(draft))
        tokens = tokens + chosen[: accepted + 1]
        fed = len(tokens) - 1
        rejected = {"no crop": 0, "one too few": len(draft) - accepted - 1, "one too many": len(draft) - accepted + 1}
        if (count := rejected.get(bug, len(draft) - accepted)) > 0:
            cache.crop(-count)
    return tokens


def drafting(s, bug=None):
    """The watched model is the one that drafts. Every second round, all of its guesses are accepted."""
    tokens, cache, guesses = list(s.prompts[0]), DynamicCache(), []
    for round_ in range(4):
        held = len(tokens) - 1 if bug == "last draft never fed" and round_ else cache.get_seq_length()
        fed, draft = tokens[held:], []
        for _ in range(3):
            positions = torch.arange(held, held := held + len(fed))[None]
            fed = [int(call(s.hf, torch.tensor([fed]), cache, position_ids=positions)[0][0, -1].argmax())]
            draft += fed
        guesses.append(draft)
        tokens += [*draft[: 1 if round_ % 2 else 3], s.prefix[round_]]
        if (surplus := cache.get_seq_length() - len(tokens) + 1) > 0:
            cache.crop(-surplus)
    return guesses


def shared_prefix(s, bug=None, by="copy"):
    stored, replies = call(s.hf, torch.tensor([s.prefix]), DynamicCache())[1], []
    for suffixes in (s.prompts[:2], s.prompts[1:]):
        cache = copy.deepcopy(stored) if by == "copy" and bug != "no copy" else stored
        if by == "crop" and (surplus := cache.get_seq_length() - len(s.prefix) - (bug == "crop leaves one")) > 0:
            cache.crop(-surplus)
        cache.batch_repeat_interleave(2 // len(cache.layers[0].keys))
        ids, mask = padded(suffixes)
        ones = torch.ones(2, cache.get_seq_length() if bug == "crop leaves one" else len(s.prefix), dtype=torch.long)
        if bug == "mask left padded":
            mask = padded([s.prefix + suffix for suffix in suffixes])[1]
        else:
            mask = torch.cat([ones, mask], 1)
        if bug == "prefix fed again":
            ids, mask = torch.cat([torch.tensor([s.prefix] * 2), ids], 1), torch.cat([ones, mask], 1)
        replies += decode(s.hf, ids, mask, cache, column=0 if bug == "first column" else -1)
    return replies


def prefix_in_generate(s, bug=None):
    cache = call(s.hf, torch.tensor([s.prefix[:-1] + s.prompts[1][:1] if bug == "other prefix" else s.prefix]))[1]
    ids = torch.tensor([s.prefix + s.prompts[0]])
    return s.hf.generate(
        ids, attention_mask=ids * 0 + 1, max_new_tokens=6, do_sample=False, **named(s.hf, cache)
    ).tolist()


def batch(s, bug=None, side="left", **options):
    ids, mask = padded(s.prompts, side)
    return decode(s.hf, ids, mask, column=mask.sum(1) - 1 if side == "right" or bug == "by length" else -1, **options)


def rows_leave(s, bug=None):
    """The first row leaves after two tokens. The prompts have one length, so that only the tokens tell them apart."""
    shortest = min(map(len, s.prompts))
    ids, cache, replies = torch.tensor([prompt[-shortest:] for prompt in s.prompts]), None, []
    for step in range(6):
        logits, cache = call(s.hf, ids, cache)
        ids = logits[:, -1:].argmax(-1)
        replies.append(ids[-2:])
        if step == 1:
            ids = ids[1:]
            cache.batch_select_indices(torch.tensor([0, 1] if bug == "wrong rows kept" else [1, 2]))
    return torch.cat(replies, 1).tolist()


def chat(s, bug=None, sample=False):
    tokens, cache = [], DynamicCache()
    for turn in s.prompts:
        tokens += turn
        fed = torch.tensor([tokens[cache.get_seq_length() * (bug != "history fed again") :]])
        mask = torch.ones(1, cache.get_seq_length() + fed.shape[1], dtype=torch.long)
        tokens += decode(s.hf, fed, mask, cache, steps=4, **{"choose": sampled(1.0)} if sample else {})[0]
    return tokens


def sampled(temperature, top_k=50):
    def choose(scores, step):
        best = scores.topk(top_k)
        return best.indices.gather(1, torch.multinomial((best.values / temperature).softmax(-1), 1))[:, 0]

    return choose


def forced(text):
    def choose(scores, step):
        return torch.full((len(scores),), text[step]) if step < len(text) else scores.argmax(-1)

    return choose


def images(s, bug=None, how="by hand"):
    """`s.prompts` is what the processor made of two chats, padded on the left."""
    inputs = dict(s.prompts)
    ids, mask = inputs.pop("input_ids"), inputs.pop("attention_mask")
    if how == "generate":
        mask = torch.ones_like(mask) if bug == "no mask" else mask
        return s.hf.generate(input_ids=ids, attention_mask=mask, **inputs, max_new_tokens=5, do_sample=False).tolist()
    if how == "uncached":
        for step in range(4):
            pixels = {} if bug == "image only at first" and step else inputs
            logits = s.hf(ids, attention_mask=mask, position_ids=counted(mask, ids.shape[1]), **pixels).logits
            ids, mask = torch.cat([ids, logits[:, -1:].argmax(-1)], 1), torch.cat([mask, mask[:, -1:]], 1)
        return ids.tolist()
    if bug == "positions skip the image":
        logits, cache = call(s.hf, ids, attention_mask=mask, position_ids=counted(mask, ids.shape[1]), **inputs)
        lengths, replies = (mask * (ids != s.hf.config.image_token_id)).sum(1, keepdim=True), []
        for step in range(4):
            replies.append(new := logits[:, -1:].argmax(-1))
            mask = torch.cat([mask, mask[:, -1:]], 1)
            logits, cache = call(s.hf, new, cache, attention_mask=mask, position_ids=lengths + step)
        return torch.cat([*replies, logits[:, -1:].argmax(-1)], 1).tolist()
    return decode(s.hf, ids, mask, steps=5, **inputs)


def by_generate(s, rows=2, **options):
    ids, mask = padded(s.prompts[:rows])
    return s.hf.generate(ids, attention_mask=mask, max_new_tokens=6, **{"do_sample": False} | options).tolist()


# The program, and its switches.
WRONG = {
    "beams, cache not reordered": (beams, {"bug": "cache not reordered"}),
    "beams after a prefix, cache not reordered": (beams, {"bug": "cache not reordered", "prefix": True}),
    "beams, one layer reordered": (beams, {"bug": "one layer reordered"}),
    "beams, parents of the first prompt": (beams, {"bug": "no offset"}),
    "uncached beams, ids not reordered": (beams, {"bug": "ids not reordered", "cached": False}),
    "drafts after a prefix, never cropped": (drafts, {"bug": "no crop", "prefix": True}),
    "drafts, one too few cropped": (drafts, {"bug": "one too few"}),
    "sampled drafts, one too many cropped": (drafts, {"bug": "one too many", "sample": True, "positions": True}),
    "sampled drafts, never cropped": (drafts, {"bug": "no crop", "sample": True}),
    "a draft model that is never fed its last guess": (drafting, {"bug": "last draft never fed"}),
    "a prefix whose crop leaves a token": (shared_prefix, {"bug": "crop leaves one", "by": "crop"}),
    "a prefix whose mask is padded on the left": (shared_prefix, {"bug": "mask left padded"}),
    "a prefix that is fed again": (shared_prefix, {"bug": "prefix fed again"}),
    "a prefix, then the first column": (shared_prefix, {"bug": "first column"}),
    "another prefix in generate": (prefix_in_generate, {"bug": "other prefix"}),
    "left pads, read by length": (batch, {"bug": "by length"}),
    "the wrong rows are kept": (rows_leave, {"bug": "wrong rows kept"}),
    "an image, only in the first pass": (images, {"bug": "image only at first", "how": "uncached"}),
    "an image, which the positions skip": (images, {"bug": "positions skip the image"}),
    "an image, and no mask": (images, {"bug": "no mask", "how": "generate"}),
}
RIGHT = {
    "beams": (beams, {}),
    "beams after a prefix": (beams, {"prefix": True, "width": 2}),
    "uncached beams": (beams, {"cached": False}),
    "generate's beams, with a ban": (by_generate, {"num_beams": 4, "no_repeat_ngram_size": 2}),
    "drafts": (drafts, {}),
    "drafts after a prefix": (drafts, {"prefix": True, "positions": True}),
    "sampled drafts": (drafts, {"sample": True}),
    "a draft model": (drafting, {}),
    "a prefix, copied": (shared_prefix, {}),
    "a prefix, cropped": (shared_prefix, {"by": "crop"}),
    "a prefix in generate": (prefix_in_generate, {}),
    "right pads, read by length": (batch, {"side": "right"}),
    "cold sampling": (batch, {"choose": sampled(0.3)}),
    "a forced start": (batch, {"choose": forced([30, 41])}),
    "a forced text": (batch, {"choose": forced([30, 41, 41, 12, 57, 33])}),
    "rows that leave": (rows_leave, {}),
    "a sampled chat": (chat, {"sample": True}),
    "an image": (images, {}),
    "an image, uncached": (images, {"how": "uncached"}),
    "an image in generate": (images, {"how": "generate"}),
}
