"""What sampling and beams are held to."""

from collections import Counter

import torch
from scipy.stats import chisquare

import labkit
from tests.support.tiny import (
    build,
)


def fit(draft, weights, seed=1, **options):
    draft = fixed_distribution(draft) if isinstance(draft, list) else draft
    target = fixed_distribution([0.6, 0.3, 0.1])
    run = labkit.generate(target, [[0]] * 60, max_new_tokens=25, seed=seed, draft=draft, draft_tokens=3, **options)
    counts = Counter(token for row in run.token_ids for token in row)
    assert set(counts) <= set(range(len(weights))) and run.trace.drafted_tokens > 500
    return chisquare([counts[t] for t in range(len(weights))], [1500 * w / sum(weights) for w in weights]).pvalue


def their_beams(model, prompt, **settings):
    inputs = {"input_ids": torch.tensor([prompt]), "attention_mask": torch.ones(1, len(prompt), dtype=torch.long)}
    return model.hf.generate(**inputs, do_sample=False, pad_token_id=0, **settings)[0, len(prompt) :].tolist()


def fixed_distribution(probabilities):
    hf = build("llama", vocab_size=3)
    hf.lm_head = torch.nn.Linear(32, 3)
    hf.lm_head.weight.data.zero_()
    hf.lm_head.bias.data = torch.tensor(probabilities).log()
    return labkit.Model(hf)
