"""Keys and values that outlive a call: `Prefix` and `PrefixCache`."""

import warnings
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from transformers import DynamicCache

from labkit.errors import LabkitError
from labkit.foundation.inputs.adapter import token_ids
from labkit.foundation.models.fingerprint import Fingerprint
from labkit.foundation.models.model import Model
from labkit.foundation.options import Options
from labkit.foundation.request import refusals
from labkit.foundation.request.backend import adapter_for, make_runner
from labkit.foundation.request.exactness import MaxLengths, choose_backend
from labkit.foundation.request.job import WIDEST_RECTANGLE
from labkit.foundation.request.probe import Probe
from labkit.textbook.caches.dynamic import DynamicStore
from labkit.textbook.caches.store import SHARED_ROW, KeysValues
from labkit.textbook.device import Clock
from labkit.textbook.prefix_cache import RadixCache
from labkit.textbook.row import Row


@dataclass(frozen=True, repr=False, eq=False)
class Prefix:
    """Made by `labkit.prefill`. Runs and exports work on copies, so it never changes."""

    token_ids: list[int]
    layers: tuple[KeysValues, ...]  # each [1, heads, tokens, head_dim]
    made_by: Fingerprint | None = None  # None for an imported cache, which is checked on its first use

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for layer in self.layers for tensor in layer)

    def to_tuples(self) -> tuple[KeysValues, ...]:
        """The legacy format: one (keys, values) pair per layer."""
        return tuple((keys.clone(), values.clone()) for keys, values in self.layers)

    def to_transformers(self) -> DynamicCache:
        """A cache that `model.generate` can continue from."""
        cache = DynamicCache()
        for layer, (keys, values) in enumerate(self.to_tuples()):
            cache.update(keys, values, layer)
        return cache

    @staticmethod
    def from_transformers(token_ids: Sequence[int], cache: DynamicCache) -> "Prefix":
        if not isinstance(cache, DynamicCache):
            raise LabkitError(f"Expected a DynamicCache, not a {type(cache).__name__}. For tuples, use from_tuples.")
        return _imported(token_ids, [(layer.keys, layer.values) for layer in cache.layers])  # type: ignore[union-attr]

    @staticmethod
    def from_tuples(token_ids: Sequence[int], tuples: Iterable[KeysValues]) -> "Prefix":
        message = "Tuple caches are deprecated, and transformers refuses them. Use Prefix.from_transformers."
        warnings.warn(message, DeprecationWarning, stacklevel=2)
        return _imported(token_ids, tuples)

    def __repr__(self) -> str:
        return f"Prefix({len(self.token_ids)} tokens, {len(self.layers)} layers, {self.nbytes:,} bytes)"


def _imported(token_ids: Sequence[int], layers: Iterable[Sequence[torch.Tensor | None]]) -> Prefix:
    try:
        ids, kept = [int(token) for token in token_ids], []
        pairs = [(layer[0], layer[1]) for layer in layers]
    except (TypeError, ValueError, LookupError):
        raise LabkitError(
            "A prefix takes a flat list of token ids, and a (keys, values) pair for each layer."
        ) from None
    for number, (keys, values) in enumerate(pairs):
        if not isinstance(keys, torch.Tensor) or not isinstance(values, torch.Tensor):
            raise LabkitError(f"Layer {number} of the cache holds no tensors. Run the model on the prefix first.")
        if keys.ndim != 4 or (keys.shape[0], keys.shape[2]) != (1, len(ids)):
            raise LabkitError(
                f"Layer {number} of the cache does not hold one row of {len(ids)} tokens. Pass the ids that made it, "
                "and fill a plain DynamicCache(), which keeps the tokens that have left a window."
            )
        kept.append((keys.detach().clone(), values.detach().clone()))
    if not kept:
        raise LabkitError("The cache is empty. Run the model on the prefix first, or use labkit.prefill.")
    return Prefix(ids, tuple(kept))


@torch.inference_mode()
def prefill(model: Model, prompt: Any) -> Prefix:
    """The keys and values of a string, the first messages of a chat, or a list of ids.

    Pass the result as `generate(model, prompts, prefix=...)`, with whole prompts that begin with it.
    """
    _check_has_prefixes(model, "prefill")
    ids = token_ids(model, prompt, "The prefix", reply=False)
    refusals.check_context(model, [Row(SHARED_ROW, ids, len(ids))], Options())
    model.derived.check(model.hf)
    return Prefix(ids, compute_keys(model, ids), model.derived.fingerprint)


class PrefixCache(RadixCache):
    """Pass it to `generate` as `prefix=`. Each run reuses what it holds, and adds its prompts and outputs.

    `memory_limit` is in bytes, and is apart from that of a run. Editing the model empties it.
    """

    def __init__(self, model: Model, memory_limit: float = 1e9) -> None:
        _check_has_prefixes(model, "PrefixCache")
        if isinstance(memory_limit, bool) or not isinstance(memory_limit, int | float) or not memory_limit >= 1:
            raise LabkitError(f"memory_limit must be a number of bytes, 1 or more, not {memory_limit!r:.80}.")
        super().__init__(memory_limit)
        self.model = model
        self.made_by: Fingerprint | None = None

    def regrow(self) -> None:
        """An interrupt can leave the tree half changed. Each node's keys are whole, so it is grown again from them."""
        made_by, self.made_by = self.made_by, None  # after a second interrupt, the next run empties it
        pieces, evicted = self.keys, self.evicted
        self.clear()
        for node in sorted(pieces, key=lambda node: len(node.tokens)):
            held = self.cached_length(node.tokens)
            self.add(node.tokens, pieces[node].cut(held - len(node.tokens)))
        for node in pieces:  # in the order of their use
            self.touch(node.tokens)
        self.made_by, self.evicted = made_by, evicted

    def __repr__(self) -> str:
        tokens = sum(len(node.tokens) - node.start for node in self.keys)
        sizes = f"{tokens:,} tokens in {self.nbytes / 1e6:,.1f} of {self.memory_limit / 1e6:,.1f} MB"
        return f"PrefixCache({sizes}; {self.hits:,} reused, {self.evictions:,} evicted)"


def compute_keys(model: Model, ids: list[int]) -> tuple[KeysValues, ...]:
    plainest = Options(layout="equal_length", cache="dynamic")
    backend = choose_backend(Probe(model), plainest, MaxLengths(len(ids), len(ids)), [])
    store = DynamicStore(model.device)
    row = Row(SHARED_ROW, ids, len(ids), slot_table=store.open(SHARED_ROW))
    runner = make_runner(model, backend, store, [], Clock())
    while row.unfed:
        feed = row.next_feed(min(row.unfed, WIDEST_RECTANGLE))
        runner.run([feed], [row.slot_table])
        row.slot_table.cached = feed.end
    slots = store.target.locate([row.slot_table], 0, len(ids))
    return tuple(store.target.read(layer, slots) for layer in sorted(store.target.layers))


def _check_has_prefixes(model: Model, who: str) -> None:
    if not isinstance(model, Model) or adapter_for(model).cross_attends:
        raise LabkitError(f"{who} takes a decoder-only labkit.Model: other decoders have no keys in common.")
    refusals.check_keeps_prefixes(model)
