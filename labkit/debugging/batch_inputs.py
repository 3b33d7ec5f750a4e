"""What a model accepts beside ids, a 2D mask and positions, in the terms that `check_batch` works with."""

from collections.abc import Mapping
from copy import deepcopy
from dataclasses import dataclass, field
from typing import Any

import torch

from labkit.errors import LabkitError, unknown
from labkit.foundation.models.model import Model

CACHES = ("cache", "past_key_values")
OUTPUTS = ("use_cache", "return_dict", "output_attentions", "output_hidden_states", "logits_to_keep", "labels")
READ = ("inputs_embeds", "cache_position", "token_type_ids", *CACHES)
MEDIA = ("pixel_values", "pixel_attention_mask", "image_grid_thw", "image_sizes", "encoder_hidden_states")
OWN = ("input_ids", "attention_mask", "position_ids", "cached_length", "model", "cached_ids", "pad_token_id", "window")


@dataclass
class Extras:
    cache: Any = None
    cached_length: int = 0
    embedded: torch.Size | None = None  # [rows, fed], if the batch is embeddings
    not_compared: list[str] = field(default_factory=list)  # inputs that a row of ids alone does not have


def read_extras(inputs: Mapping[str, Any], model: Model | None) -> Extras:
    known = {*OWN, *OUTPUTS, *READ, *MEDIA, *(model.arguments if model else ())} - {"self", "kwargs"}
    given = {name: value for name, value in inputs.items() if value is not None}
    if strange := sorted(given.keys() - known):
        raise unknown("input", strange[0], sorted(known))
    extras = Extras(next((given[name] for name in CACHES if name in given), None))
    if extras.cache is not None:
        if not hasattr(extras.cache, "get_seq_length"):
            raise LabkitError(f"The cache must be a transformers Cache, not a {type(extras.cache).__name__}.")
        extras.cached_length = int(extras.cache.get_seq_length())
    if (embeddings := given.get("inputs_embeds")) is not None:
        if not isinstance(embeddings, torch.Tensor) or embeddings.ndim != 3:
            raise LabkitError("inputs_embeds must be a tensor [rows, columns, hidden size].")
        extras.embedded = embeddings.shape[:2]
    extras.not_compared = sorted(given.keys() - {*OUTPUTS, *CACHES, "cache_position", "token_type_ids"})
    return extras


def read_full_mask(mask: torch.Tensor, fed: int, width: int) -> tuple[torch.Tensor, torch.Tensor]:
    """[rows, heads, fed, keys] -> the 2D mask that it stands for, and what each fed token sees [rows, fed, keys]."""
    if mask.shape[2] not in (1, fed):
        raise LabkitError(f"attention_mask has shape {list(mask.shape)}. Expected [rows, 1, {fed}, {width}].")
    sight = (mask[:, 0] > -100 if mask.is_floating_point() else mask[:, 0] != 0).cpu().expand(-1, fed, -1)
    # A pad is shown everything, or itself, lest its softmax be NaN. What it sees says nothing.
    telling = ~sight.all(-1, keepdim=True)
    telling[:, -1] = True
    sight = sight[..., :width]
    earlier = torch.ones_like(sight).tril(width - fed - 1)
    earlier[:, -1] = True
    return (sight & telling & earlier).any(1).long(), sight


def cache_rows(cache: Any) -> int:
    """0 if it does not say."""
    keys = getattr(next(iter(getattr(cache, "layers", ())), None), "keys", None)
    return len(keys) if getattr(keys, "ndim", 0) == 4 and keys is not None else 0


def copy_of(cache: Any) -> Any:
    """deepcopy refuses the tensors of a pass that ran with gradients."""
    held = (value for layer in getattr(cache, "layers", ()) for value in vars(layer).values())
    return deepcopy(cache, {id(value): value.detach().clone() for value in held if isinstance(value, torch.Tensor)})
