"""Stored keys are used again only if nothing that made them can have changed. In doubt, they are computed again."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

from labkit.errors import LabkitError
from labkit.foundation.models.fingerprint import MODEL_LOCK, Fingerprint, edition, settings_digest, weights_digest
from labkit.foundation.models.model import Model
from labkit.foundation.request.job import Job
from labkit.foundation.request.prefix import Prefix, PrefixCache, compute_keys
from labkit.foundation.request.probe import Probe, distance
from labkit.textbook.caches.store import Store
from labkit.textbook.loop import Engine, Listener
from labkit.textbook.prefix_cache import CachedKeys, PrefixCaching, RadixCache, tokens_first
from labkit.textbook.prefix_tree import common_length
from labkit.textbook.row import Row

ANOTHER_MODEL = (
    "The stored prefix comes from another model, dtype or device, from other ids, or from before an edit of the "
    "weights. Call labkit.prefill again."
)


def prefix_caching(job: Job, store: Store) -> list[Listener]:
    """For the run's `prefix`. A `Prefix` is served as a cache of one node, to which nothing is added."""
    model, stored, now = job.model, job.options.prefix, job.model.derived.fingerprint
    if isinstance(stored, Prefix):
        _check_fits(stored, model)
    elif stored.model.hf is not model.hf:
        raise LabkitError(f"This PrefixCache belongs to another model, {stored.model.name}. Make one for this model.")
    if now.blind_spot:
        job.notes.append(f"The model has {now.blind_spot}, which could change unseen, so stored keys are not used.")
        return []
    if isinstance(stored, Prefix):
        return [PrefixCaching(_as_a_cache(stored, job), store, adds=False)] if _still_holds(stored, job) else []
    with MODEL_LOCK:
        if stored.keys and stored.made_by != now:
            stored.clear()
            job.notes.append("The model or torch's precision has changed, so the prefix cache was emptied.")
        stored.made_by = now
    if store.is_lossy:
        name = job.plan.backend.cache
        job.notes.append(f"A {name} cache does not keep its keys whole, so none are added to the prefix cache.")
    return [CacheGuard(stored, now, PrefixCaching(stored, store, adds=not store.is_lossy))]


def _check_fits(prefix: Prefix, model: Model) -> None:
    first, shapes = prefix.layers[0][0], Probe(model).plainest.shapes
    fits = [(keys.shape[1], keys.shape[3]) for keys, _ in prefix.layers] == [key for _, key, _ in shapes]
    fits = fits and (first.dtype, first.device.type) == (model.dtype, model.device.type)
    if not fits or (prefix.made_by and prefix.made_by.weights != model.derived.fingerprint.weights):
        raise LabkitError(ANOTHER_MODEL)


def _still_holds(prefix: Prefix, job: Job) -> bool:
    model = job.model
    if prefix.made_by:
        holds = prefix.made_by.gives_the_keys_of(model.derived.fingerprint)
    else:
        error, probe = _error_of_an_import(prefix, model), Probe(model)
        if not probe.is_small(error):
            raise LabkitError(ANOTHER_MODEL)
        holds = probe.is_small(error * 10)  # keys are closer to their source than logits are
    if not holds:
        job.notes.append("The stored prefix was made under other settings or with hooks, so it was computed again.")
    return holds


def _error_of_an_import(prefix: Prefix, model: Model) -> float:
    """Nothing says what made its keys, so they are all computed once, and again after any edit of the model."""
    errors: WeakKeyDictionary[Prefix, float] = model.derived.get("imported prefixes", WeakKeyDictionary)
    if prefix not in errors:
        layers = zip(prefix.layers, compute_keys(model, prefix.token_ids), strict=True)
        errors[prefix] = max(distance(old, new) for layer in layers for old, new in zip(*layer, strict=True))
    return errors[prefix]


def _as_a_cache(prefix: Prefix, job: Job) -> RadixCache:
    cache, shapes = RadixCache(math.inf), Probe(job.model).plainest.shapes
    layers = {layer: tokens_first(pair) for (layer, _, _), pair in zip(shapes, prefix.layers, strict=True)}
    length = min((common_length(prefix.token_ids, row.tokens[:-1]) for row in job.rows if row.limit), default=0)
    if length < len(prefix.token_ids):
        job.notes.append(
            f"{length} of the {len(prefix.token_ids)} stored tokens were reused. Pass whole prompts, prefix included."
        )
    cache.add(prefix.token_ids[:length], CachedKeys(layers))
    return cache


@dataclass(frozen=True)
class CacheGuard(Listener):
    """Stands between a run and a `PrefixCache`, which other threads may use too, and which outlives an interrupt."""

    cache: PrefixCache
    fingerprint: Fingerprint  # of the model when the run began
    caching: PrefixCaching

    def begin(self, rows: list[Row]) -> None:
        self._change(self.caching.begin, rows)

    def leave(self, row: Row) -> None:
        self._change(self.caching.leave, row)

    def _change(self, change: Callable[[Any], None], argument: Any) -> None:
        with MODEL_LOCK:
            try:
                if self.cache.made_by == self.fingerprint:
                    change(argument)
            except BaseException:
                self.cache.regrow()
                raise


class EditAlarm(Listener):
    def __init__(self, job: Job) -> None:
        self.job, self.modules = job, list(job.model.hf.modules())
        self.edition, self.has_rung = edition(job.model.hf, self.modules), False

    def stepped(self) -> None:
        if edition(self.job.model.hf, self.modules) != self.edition:
            self.ring()

    def ring(self) -> None:
        if not self.has_rung:
            self.job.lossy.append("the model was edited during the run, which went on with keys from before")
        self.has_rung = True
        if isinstance(cache := self.job.options.prefix, PrefixCache):
            with MODEL_LOCK:
                cache.made_by = None
                cache.clear()


@contextmanager
def noticing_edits(job: Job, engine: Engine) -> Iterator[None]:
    """Around a run that calls its caller's functions, or that stores keys: the model may be edited between passes."""
    has_functions = job.options.has_functions
    if not (has_functions or isinstance(job.options.prefix, PrefixCache)):
        yield
        return
    hf, alarm = job.model.hf, EditAlarm(job)
    with MODEL_LOCK:  # a model may set some attributes in its first pass, which was the probe's
        before = (job.model.derived.fingerprint.weights, settings_digest(hf)) if has_functions else None
    engine.listeners = [*engine.listeners, alarm]
    try:
        yield
    finally:
        with MODEL_LOCK:
            alarm.stepped()
            if has_functions and (weights_digest(hf), settings_digest(hf)) != before:
                alarm.ring()
