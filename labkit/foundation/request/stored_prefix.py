"""A prefix that is computed once and used by many calls."""

from dataclasses import dataclass
from typing import Any

import torch

from labkit.errors import LabkitError
from labkit.foundation.inputs.kinds import kind_of
from labkit.foundation.inputs.prompts import token_ids
from labkit.foundation.models.model import Model
from labkit.foundation.models.stamp import has_hooks
from labkit.foundation.models.stored_keys import load_keys
from labkit.foundation.request import refusals
from labkit.foundation.request.exactness import Reach, choose_route
from labkit.foundation.request.job import WIDEST_RECTANGLE, Job
from labkit.foundation.request.options import Options
from labkit.foundation.request.prefix import Maker, Prefix
from labkit.foundation.request.probe import Probe, Trial, distance
from labkit.foundation.request.route import make_decoding
from labkit.textbook.caches.dynamic import DynamicStore
from labkit.textbook.caches.store import SHARED_ROW, KeysValues, Store
from labkit.textbook.device import Clock
from labkit.textbook.loop import Listener
from labkit.textbook.prefix_tree import common_length
from labkit.textbook.row import Row

SPOT_CHECK = 4  # tokens


@torch.inference_mode()
def prefill(model: Model, prompt: Any) -> Prefix:
    """The keys and values of a string, the first messages of a chat, or a list of ids.

    Pass the result as `generate(model, prompts, prefix=...)`, with whole prompts that begin with it.
    """
    if not isinstance(model, Model) or kind_of(model).cross_attends:
        raise LabkitError("prefill takes a decoder-only labkit.Model: other decoders have no keys in common.")
    refusals.check_keeps_prefixes(model)
    ids = token_ids(model, prompt, "The prefix", reply=False)
    refusals.check_context(model, [Row(SHARED_ROW, ids, len(ids))], Options())
    model.derived.check(model.hf)
    return Prefix(ids, compute_keys(model, ids), maker(model))


def compute_keys(model: Model, ids: list[int]) -> tuple[KeysValues, ...]:
    route = choose_route(Probe(model), Options(layout="equal_length", cache="dynamic"), Reach(len(ids), len(ids)), [])
    store = DynamicStore(model.device)
    row = Row(SHARED_ROW, ids, len(ids), lane=store.open(SHARED_ROW))
    runner = make_decoding(model, route, store, [], Clock()).runner
    while row.unfed:
        feed = row.next_feed(min(row.unfed, WIDEST_RECTANGLE))
        runner.run([feed], [row.lane])
        row.lane.cached = feed.end
    place = store.target.locate([row.lane], 0, len(ids))
    return tuple(store.target.read(layer, place) for layer in sorted(store.target.layers))


def maker(model: Model) -> Maker:
    stamp = model.derived.stamp
    return Maker(stamp.weights, stamp.settings, hooked=any(map(has_hooks, model.hf.modules())))


def still_holds(model: Model, made_by: Maker, ids: list[int], layers: tuple[KeysValues, ...]) -> bool:
    """Whether the model would still compute these keys and values. What a hook does can only be tried."""
    now = maker(model)
    if (made_by.weights, made_by.settings) != (now.weights, now.settings):
        return False
    if not (made_by.hooked or now.hooked):
        return True
    pairs = zip(compute_keys(model, ids[:SPOT_CHECK]), layers, strict=True)
    error = max(distance(old[:, :, :SPOT_CHECK], new) for pair in pairs for new, old in zip(*pair, strict=True))
    return Probe(model).works(Trial(error * 10))  # keys are closer to their source than logits are


def stored_prefix_listeners(job: Job, store: Store) -> list[Listener]:
    model, prefix = job.model, job.options.prefix
    if prefix is None:
        return []
    shapes = Probe(model).plainest.shapes
    first = prefix.layers[0][0]
    fits = [(keys.shape[1], keys.shape[3]) for keys, _ in prefix.layers] == [key for _, key, _ in shapes]
    fits = fits and (first.dtype, first.device.type) == (model.dtype, model.device.type)
    if not fits or (prefix.made_by and prefix.made_by.weights != model.derived.stamp.weights):
        raise LabkitError(
            "The stored prefix comes from another model, dtype or device, or from before an edit of the weights. "
            "Call labkit.prefill again."
        )
    if prefix.made_by and not still_holds(model, prefix.made_by, prefix.token_ids, prefix.layers):
        job.notes.append("The model's settings or hooks have changed, so the stored prefix was computed again.")
        return []
    matches = [common_length(prefix.token_ids, row.tokens[:-1]) for row in job.rows if row.limit]
    length = min(matches, default=0)
    if length < len(prefix.token_ids):
        job.notes.append(
            f"{length} of the {len(prefix.token_ids)} stored tokens were reused. Pass whole prompts, prefix included."
        )
    return [StoredPrefix(dict(zip((layer for layer, _, _ in shapes), prefix.layers, strict=True)), length, store)]


@dataclass(frozen=True)
class StoredPrefix(Listener):
    """Fills each new lane that the run's own shared prefix has not."""

    layers: dict[int, KeysValues]
    length: int  # the stored tokens that every row begins with
    store: Store

    def begin(self, rows: list[Row]) -> None:
        for row in rows:
            if row.lane.cached < self.length:
                start = row.lane.cached
                stored = {
                    n: [part[0, :, start : self.length].transpose(0, 1) for part in pair]
                    for n, pair in self.layers.items()
                }
                load_keys(self.store, row, stored, self.length)
