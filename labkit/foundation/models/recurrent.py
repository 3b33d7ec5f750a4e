"""Recurrent state: layers that fold every token into a few tensors of a fixed size, instead of keeping its keys.

A row's state lies on its slot table, beside the slots of whatever attention layers the model also has. A pass stacks
copies of its rows' states, and gives each row a new one. So a state never changes, and slot tables fork by sharing it.

    a pad      would be folded in too, so only rows that feed equally many tokens share a pass
    a token    cannot be taken out again, so nothing that cuts a slot table back can run
"""

import copy
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from transformers.cache_utils import DynamicCache, DynamicLayer, LinearAttentionCacheLayerMixin

from labkit.foundation.inputs.adapter import InputAdapter
from labkit.foundation.models import traits
from labkit.foundation.models.model import Model
from labkit.foundation.models.patch import Patch
from labkit.foundation.models.runner import CacheAdapter, TransformersRunner
from labkit.textbook.caches.none import NoStore
from labkit.textbook.caches.store import SlotTable
from labkit.textbook.device import is_out_of_memory, put
from labkit.textbook.passes import Pass
from labkit.textbook.row import Row

CANNOT_BE_CUT = "keeps a recurrent state, which cannot be cut back"


@dataclass(frozen=True, eq=False)
class State:
    layers: list[Any]  # transformers' own cache layers; their tensors are [rows, ...]

    @staticmethod
    def stacked(states: Sequence["State"]) -> "State":
        return State([_combined(layers, torch.cat) for layers in zip(*(each.layers for each in states), strict=True)])

    def row(self, place: int) -> "State":
        """A copy, since a view would keep the other rows' numbers alive."""
        return State([_combined([layer], lambda whole: whole[0][place, None].clone()) for layer in self.layers])

    def tensors(self) -> Iterator[torch.Tensor]:
        for value in (value for layer in self.layers for value in vars(layer).values()):
            parts = value.values() if isinstance(value, dict) else [value]
            yield from (part for part in parts if isinstance(part, torch.Tensor) and part.ndim)

    @cached_property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors())


def _combined(values: Sequence[Any], combine: Callable[[list[torch.Tensor]], torch.Tensor]) -> Any:
    """A copy of the first of these layers, or parts of layers, in which each tensor is made from those of all."""
    first = values[0]
    if isinstance(first, torch.Tensor):
        return combine(list(values)) if first.ndim else first.clone()
    if isinstance(first, dict):
        return {key: _combined([value[key] for value in values], combine) for key in first}
    if isinstance(first, LinearAttentionCacheLayerMixin):
        layer = copy.copy(first)
        vars(layer).update(_combined([vars(value) for value in values], combine))
        return layer
    return first


class RecurrentRunner(TransformersRunner):
    def __post_init__(self) -> None:
        super().__post_init__()
        self.singly, self.attends = goes_on_singly(self.model), bool(traits.key_windows(self.model.config))
        # Keys and values go to the pool, so a plain layer holds the place of any other kind.
        layers = traits.cache_layers(self.model.config)
        self.empty = State([layer if traits.is_recurrent(layer) else DynamicLayer() for layer in layers])
        self.left_out: list[Row] = []  # of the last pass; the one that has waited longest first

    def pass_key(self, row: Row, count: int) -> Hashable:
        """transformers goes on from the states of all the rows of a pass, or of none."""
        return count, row.slot_table.state is None, super().pass_key(row, count)

    def one_pass_of(self, counts: dict[Row, int]) -> dict[Row, int]:
        """Rows that cannot share a pass take turns. Otherwise a newcomer would wait until all decoding is over."""
        if self.singly:
            counts = {row: 1 if row.slot_table.state else count for row, count in counts.items()}
        queue = {row: counts[row] for row in self.left_out if row in counts} | counts
        chosen = super().one_pass_of(queue)
        self.left_out = [row for row in queue if row not in chosen]
        return {row: count for row, count in counts.items() if row in chosen}

    def call_model(self, arguments: dict[str, Any], pass_: Pass | None, tables: list[SlotTable]) -> torch.Tensor:
        assert pass_ and not pass_.pad_tokens, "pass_key keeps uneven feeds apart"
        if not self.attends:  # a mask is only for pads among the keys, and some such models misread it
            del arguments["attention_mask"]
        cache: CacheAdapter = arguments["cache"]
        cache.layers = State.stacked([table.state or self.empty for table in tables]).layers
        logits = super().call_model(arguments, pass_, tables)
        if not isinstance(self.store, NoStore):
            after = State(cache.layers)
            for place, table in enumerate(tables):
                table.state = after.row(place)
        return logits

    def cache_bytes(self) -> int:
        states = {table.state for table in self.store.tables}
        return super().cache_bytes() + sum(state.nbytes for state in states if state)


def goes_on_singly(model: Model) -> bool:
    """Whether it reads its state only when it is fed one token. Given more, transformers' first Mamba starts afresh."""
    return model.is_recurrent and model.derived.get("goes on singly", lambda: _forgets_its_state(model))


def _forgets_its_state(model: Model) -> bool:
    """The logits may hardly show it, so spoil the state with NaN, and see whether that lasts."""
    cache = DynamicCache(config=model.config)
    inputs = InputAdapter(model).spelled({"input_ids": put([[1, 2]], model.device), "cache": cache})

    def states() -> list[torch.Tensor]:
        found = (getattr(layer, "recurrent_states", None) for layer in cache.layers)
        parts = (part for each in found for part in (each.values() if isinstance(each, dict) else [each]))
        return [part for part in parts if part is not None]

    try:
        with Patch(model).applied(), torch.inference_mode():
            model.hf(**inputs, use_cache=True)
            for state in states():
                state.fill_(torch.nan)
            model.hf(**inputs, use_cache=True)
    except Exception as failure:  # then one token at a time is the better hope, and the probe decides
        if is_out_of_memory(failure):
            raise
        return True
    return not all(state.isnan().any() for state in states())
