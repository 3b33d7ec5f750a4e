"""Keys and values that outlive a call: `Prefix` and `PrefixCache`, and whether they still fit their model."""

import math
import warnings
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from transformers import DynamicCache

from labkit.errors import LabkitError
from labkit.foundation.image_tokens import images_in
from labkit.foundation.inputs.adapter import token_ids
from labkit.foundation.models.fingerprint import MODEL_LOCK, Fingerprint
from labkit.foundation.models.model import Model
from labkit.foundation.options import Options
from labkit.foundation.request import refusals
from labkit.foundation.request.backend import adapter_for, make_runner
from labkit.foundation.request.exactness import MaxLengths, choose_backend
from labkit.foundation.request.job import WIDEST_RECTANGLE, Job
from labkit.foundation.request.probe import Probe, distance
from labkit.textbook.caches.dynamic import DynamicStore
from labkit.textbook.caches.store import SHARED_ROW, KeysValues, Store
from labkit.textbook.device import Clock
from labkit.textbook.prefix_cache import Layers, PrefixCaching, RadixCache, tokens_first
from labkit.textbook.prefix_tree import common_length
from labkit.textbook.row import Row

SPOT_CHECK = 4  # tokens


@dataclass(frozen=True, repr=False, eq=False)
class Prefix:
    """Made by `labkit.prefill`. Runs and exports work on copies, so it never changes."""

    token_ids: list[int]
    layers: tuple[KeysValues, ...]  # each [1, heads, tokens, head_dim]
    made_by: Fingerprint | None = None  # None for an imported cache, which is taken on trust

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
    return Prefix(ids, _compute_keys(model, ids), model.derived.fingerprint)


class PrefixCache(RadixCache):
    """Pass it to `generate` as `prefix=`. Each run reuses what it holds, and adds its prompts and outputs.

    `memory_limit` is in bytes, and is apart from that of a run. Editing the model empties it.
    """

    def __init__(self, model: Model, memory_limit: float = 1e9) -> None:
        _check_has_prefixes(model, "PrefixCache")
        if isinstance(memory_limit, bool) or not isinstance(memory_limit, int | float) or not memory_limit >= 1:
            raise LabkitError(f"memory_limit must be a number of bytes, 1 or more, not {memory_limit!r:.80}.")
        super().__init__(memory_limit)
        self.model, self.made_by = model, model.derived.fingerprint

    def __repr__(self) -> str:
        tokens = sum(len(node.tokens) - node.start for node in self.keys)
        sizes = f"{tokens:,} tokens in {self.nbytes / 1e6:,.1f} of {self.memory_limit / 1e6:,.1f} MB"
        return f"PrefixCache({sizes}; {self.hits:,} reused, {self.evictions:,} evicted)"


def prefix_caching(job: Job, store: Store) -> PrefixCaching:
    """The listener for the run's `prefix`. A `Prefix` is served as a cache of one node, to which nothing is added."""
    if isinstance(cache := job.options.prefix, Prefix):
        return PrefixCaching(_as_a_cache(cache, job), store, False, MODEL_LOCK)
    with MODEL_LOCK:
        _empty_if_stale(cache, job.model, job.notes)
    if store.is_lossy:
        name = job.plan.backend.cache
        job.notes.append(f"A {name} cache does not keep its keys whole, so none are added to the prefix cache.")
    return PrefixCaching(cache, store, not store.is_lossy, MODEL_LOCK)


def _as_a_cache(prefix: Prefix, job: Job) -> RadixCache:
    model, cache, shapes = job.model, RadixCache(math.inf), Probe(job.model).plainest.shapes
    first = prefix.layers[0][0]
    fits = [(keys.shape[1], keys.shape[3]) for keys, _ in prefix.layers] == [key for _, key, _ in shapes]
    fits = fits and (first.dtype, first.device.type) == (model.dtype, model.device.type)
    if not fits or (prefix.made_by and prefix.made_by.weights != model.derived.fingerprint.weights):
        raise LabkitError(
            "The stored prefix comes from another model, dtype or device, or from before an edit of the weights. "
            "Call labkit.prefill again."
        )
    layers = {layer: tokens_first(pair) for (layer, _, _), pair in zip(shapes, prefix.layers, strict=True)}
    if prefix.made_by and not _still_holds(model, prefix.made_by, prefix.token_ids, layers):
        job.notes.append("The model's settings or hooks have changed, so the stored prefix was computed again.")
        return cache
    length = min((common_length(prefix.token_ids, row.tokens[:-1]) for row in job.rows if row.limit), default=0)
    if length < len(prefix.token_ids):
        job.notes.append(
            f"{length} of the {len(prefix.token_ids)} stored tokens were reused. Pass whole prompts, prefix included."
        )
    cache.add(prefix.token_ids[:length], layers)
    return cache


def _empty_if_stale(cache: PrefixCache, model: Model, notes: list[str]) -> None:
    if cache.model.hf is not model.hf:
        raise LabkitError(f"This PrefixCache belongs to another model, {cache.model.name}. Make one for this model.")
    now = model.derived.fingerprint
    if (cache.made_by.hooked or now.hooked) and any(images_in(node.tokens) for node in cache.keys):
        cache.clear()
        notes.append("What a hook does to an image cannot be checked, so the prefix cache was emptied.")
    if first := next(iter(cache.tree.root.children.values()), None):
        layers = cache.keys[first].layers
        moved = layers[min(layers)][0].device.type != model.device.type
        if moved or not _still_holds(model, cache.made_by, first.tokens, layers):
            cache.clear()
            notes.append("The model has been edited, so the prefix cache was emptied.")
    cache.made_by = now


def _still_holds(model: Model, made_by: Fingerprint, ids: list[int], layers: Layers) -> bool:
    """Whether the model would still compute these keys and values. What a hook does can only be tried."""
    now = model.derived.fingerprint
    if (made_by.weights, made_by.settings) != (now.weights, now.settings):
        return False
    if not (made_by.hooked or now.hooked):
        return True
    pairs = zip(map(tokens_first, _compute_keys(model, ids[:SPOT_CHECK])), layers.values(), strict=True)
    error = max(distance(old[:SPOT_CHECK], new) for pair in pairs for new, old in zip(*pair, strict=True))
    return Probe(model).is_small(error * 10)  # keys are closer to their source than logits are


def _compute_keys(model: Model, ids: list[int]) -> tuple[KeysValues, ...]:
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
