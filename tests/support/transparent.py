"""A model that shows what it was fed and which keys it read."""

from types import SimpleNamespace

import torch

import labkit
from tests.support.tiny import VOCAB, build

PLACES = 32


def transparent(family):
    """A model whose first layer shows what it reads.

    All its scores are 0, so a query's output is the mean of the values that it may see. The value of a token is a
    one-hot vector of its id beside one of its position, so that mean tells which tokens those were.
    """
    hf = build(family, num_attention_heads=1, num_key_value_heads=1, head_dim=VOCAB + PLACES, num_hidden_layers=1)
    attention, calls = hf.model.layers[0].self_attn, []
    attention.q_proj.weight.data.zero_()

    def values(module, inputs, output):
        seen = calls[-1].inputs
        positions = seen.get("position_ids", torch.arange(output.shape[1])[None])
        one_hot = torch.nn.functional.one_hot
        return torch.cat([one_hot(seen["input_ids"], VOCAB), one_hot(positions, PLACES)], -1).float()

    hf.register_forward_pre_hook(lambda _, a, given: calls.append(SimpleNamespace(inputs=given)), with_kwargs=True)
    attention.v_proj.register_forward_hook(values)
    attention.o_proj.register_forward_pre_hook(lambda _, given: setattr(calls[-1], "read", given[0]))
    return labkit.Model(hf), calls
