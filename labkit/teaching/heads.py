"""What the attention heads of a real model are given, and what they return."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from transformers import AttentionInterface

from labkit.errors import LabkitError
from labkit.foundation.models.model import Model
from labkit.foundation.models.patch import Patch

RECORDING = "labkit_recording"
MAX_TOKENS = 24  # a picture has room for no more


@dataclass(frozen=True, repr=False)
class Head:
    """One head of one layer, on one text. Each tensor is [tokens, dim]."""

    layer: int
    number: int
    words: list[str]
    queries: torch.Tensor
    keys: torch.Tensor  # with their positions worked in, as a cache holds them
    values: torch.Tensor
    output: torch.Tensor  # as the model computed it

    @property
    def scores(self) -> torch.Tensor:
        return self.queries @ self.keys.T / self.keys.shape[-1] ** 0.5

    @property
    def visible(self) -> torch.Tensor:
        return torch.ones(len(self.words), len(self.words), dtype=torch.bool).tril()

    @property
    def weights(self) -> torch.Tensor:
        return self.scores.masked_fill(~self.visible, -torch.inf).softmax(-1)

    def __repr__(self) -> str:
        return f"layer {self.layer}, head {self.number}"


def read_heads(model: Model, text: str, causal: bool = True) -> list[list[Head]]:
    """Run one pass, and return its heads by layer. Without `causal`, every token sees every other."""
    ids = model.tokenizer(text).input_ids
    if not 2 <= len(ids) <= MAX_TOKENS:
        raise LabkitError(f"Give a text of 2 to {MAX_TOKENS} tokens. This one has {len(ids)}.")
    words = [model.tokenizer.decode([token]) for token in ids]
    layers: list[list[Head]] = []

    def record(queries: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, scale: float | None) -> torch.Tensor:
        group = queries.shape[1] // keys.shape[1]
        keys, values = keys.repeat_interleave(group, 1), values.repeat_interleave(group, 1)
        output = torch.nn.functional.scaled_dot_product_attention(queries, keys, values, is_causal=causal, scale=scale)
        by_head = zip(*(part[0].float().cpu() for part in (queries, keys, values, output)), strict=True)
        layers.append([Head(len(layers), number, words, *parts) for number, parts in enumerate(by_head)])
        return output

    with torch.no_grad(), Patch(model).applied(attention=RECORDING):
        model.hf.base_model(torch.tensor([ids], device=model.device), use_cache=False, record=record)
    if not layers:
        raise LabkitError(f"The attention of {model.name} cannot be recorded. Use a model of Llama's kind.")
    return layers


def notable_heads(layers: list[list[Head]]) -> dict[str, Head]:
    """For each habit, the head that has most of it."""
    heads = [head for layer in layers for head in layer]
    habits: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
        "the token before": lambda weights: weights.diagonal(-1).sum(),
        "the first token": lambda weights: weights[:, 0].sum(),
        "everything at once": lambda weights: torch.special.entr(weights).sum(),
    }
    return {name: max(heads, key=lambda head: float(amount(head.weights))) for name, amount in habits.items()}


def key_changes(model: Model, text: str, more: str, causal: bool) -> list[float]:
    """For each layer, how far the keys of `text` move when `more` follows it, in percent of their size."""
    before, after = read_heads(model, text, causal), read_heads(model, text + more, causal)
    words = before[0][0].words
    if after[0][0].words[: len(words)] != words:
        raise LabkitError(f"{more!r} changes the last token of the text. Begin it with a space.")
    changes = []
    for old_heads, new_heads in zip(before, after, strict=True):
        old = torch.stack([head.keys for head in old_heads])
        new = torch.stack([head.keys[: len(words)] for head in new_heads])
        changes.append(100 * float((new - old).norm() / old.norm()))
    return changes


def attend_in_tiles(head: Head, add_tile: Callable[..., Any], tile: int) -> torch.Tensor:
    """The head's output [tokens, dim], with never more than `tile` scores at hand."""
    outputs, dim = [], head.keys.shape[-1]
    for position, query in enumerate(head.queries):
        peak, total, mixed = torch.tensor(-torch.inf), torch.tensor(0.0), torch.zeros(dim)
        seen = position + 1  # the mask: later tiles are never even read
        for keys, values in zip(head.keys[:seen].split(tile), head.values[:seen].split(tile), strict=True):
            state = add_tile(peak, total, mixed, keys @ query / dim**0.5, values)
            peak, total, mixed = map(torch.as_tensor, state)
        outputs.append(mixed / total)
    return torch.stack(outputs)


def _recording_attention(
    module: Any, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, *_: Any, record: Any, **extra: Any
) -> tuple[torch.Tensor, None]:
    return record(query, key, value, extra.get("scaling")).transpose(1, 2).contiguous(), None


AttentionInterface.register(RECORDING, _recording_attention)
