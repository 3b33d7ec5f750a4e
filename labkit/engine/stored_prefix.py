"""A prefix that is computed once and used by many calls."""

from typing import Any

import torch

from labkit.caches.dynamic import DynamicStore
from labkit.caches.prefix import Prefix
from labkit.engine import decisions
from labkit.engine.options import Options
from labkit.engine.prompts import token_ids
from labkit.engine.row import Row
from labkit.errors import LabkitError
from labkit.models.model import Model
from labkit.passes.probe import probe
from labkit.passes.runner import Runner
from labkit.results.compare import common_length
from labkit.results.trace import SHARED_ROW


@torch.inference_mode()
def prefill(model: Model, prompt: Any) -> Prefix:
    """The keys and values of a string, the first messages of a chat, or a list of ids.

    Pass the result as `generate(model, prompts, prefix=...)`, with whole prompts that begin with it.
    """
    if not isinstance(model, Model) or model._cross_attends:
        raise LabkitError("prefill takes a decoder-only labkit.Model: other decoders have no keys in common.")
    ids = token_ids(model, prompt, "The prefix", reply=False)
    row = Row(SHARED_ROW, ids, len(ids))
    decisions.check_sizes(model, [row], Options())
    model._refresh()
    store = DynamicStore(model.device)
    row.lane = store.open(SHARED_ROW)
    runner = Runner(model, store, "padded", kernels=model._kernels.choose("auto"), mask_4d=probe(model).needs_4d)
    runner.run([row.feed(len(ids))], [row.lane], lambda logits: logits)
    place = store.locate([row.lane])
    return Prefix(ids, tuple(store.read(layer, place) for layer in sorted(store.pools)), _fingerprint(model))


def usable_length(model: Model, prefix: Prefix, rows: list[Row], remarks: decisions.Remarks) -> int:
    """How many of the stored tokens every row begins with. The last may have merged with the text after it."""
    shapes = [(keys.shape[1], keys.shape[3]) for keys, _ in prefix.layers]
    keys = prefix.layers[0][0]
    fits = shapes == probe(model).layer_shapes and (keys.dtype, keys.device.type) == (model.dtype, model.device.type)
    if not fits or prefix.made_by not in (None, _fingerprint(model)):
        raise LabkitError("The stored prefix comes from another model, dtype or device. Call labkit.prefill again.")
    matches = [min(common_length(prefix.token_ids, row.tokens), row.prompt_length - 1) for row in rows]
    length = min(matches, default=0)
    if length < len(prefix.token_ids):
        remarks.notes.append(
            f"{length} of the {len(prefix.token_ids)} stored tokens were reused. Pass whole prompts, prefix included."
        )
    return length


def _fingerprint(model: Model) -> tuple[float, ...]:
    weights = (weight for weight in model.hf.parameters() if not weight.is_meta)
    return tuple(weight.flatten()[:: weight.numel() // 61 + 1].float().sum().item() for weight in weights)
