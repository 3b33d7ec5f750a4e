"""One forward call, copied to the host. The loop may change its tensors afterwards."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from transformers import QuantizedCache

from labkit.debugging.batch_inputs import CACHES, cache_rows
from labkit.debugging.callers import Caller
from labkit.debugging.subject import Subject

UNKNOWN = -1  # in place of a token id
TOP = 8  # the likeliest tokens of a prediction are kept
LAST_COLUMNS = 32  # of a row in a pass, whose predictions are kept
UNDERSTOOD = {"input_ids", "inputs_embeds", "attention_mask", "position_ids", "cache_position", "logits_to_keep"}
HARMLESS = {"labels", "shift_labels", "num_items_in_batch", "cu_seq_lens_q", "cu_seq_lens_k"}


@dataclass(slots=True)
class Call:
    ids: np.ndarray  # [rows, fed]
    mask: np.ndarray | None  # [rows, columns] as it was given, or booleans [rows, fed, keys]
    positions: np.ndarray | None  # as they were given
    past: int  # the length of the cache, by its own account
    cache_id: int  # 0 without one
    cache_rows: int
    caller: Caller
    own_attention: bool
    rounding: float  # of the coarsest type that the model computed in
    kept: Any = 0  # logits_to_keep
    plan: Any = None  # a packed pass of labkit's engine brings its `Pass`
    opaque: str = ""  # why its texts cannot be run alone
    training: bool = False
    # Known after the pass.
    written: np.ndarray | None = None  # the prints of the fed tokens [rows, fed]
    read: np.ndarray | None = None  # and of the keys that attention got [rows, keys]
    logits: torch.Tensor | None = None  # [rows, some of the fed, vocabulary]
    headless: bool = False  # the loop called the decoder inside the model, so `logits` are hidden states
    failed: bool = False
    prompts: np.ndarray | None = None
    cells: dict[int, int] = field(default_factory=dict)  # a fed column -> its place in the logits

    @property
    def mask_width(self) -> int | None:
        """Of a 2D mask."""
        return self.mask.shape[1] if self.mask is not None and self.mask.ndim == 2 else None

    def note_logits(self, logits: torch.Tensor) -> None:
        fed, count = self.ids.shape[1], logits.shape[1]
        picked = self.kept.tolist() if isinstance(self.kept, torch.Tensor) else range(fed - count, fed)
        self.logits, self.cells = logits.detach(), {cell % fed: place for place, cell in enumerate(picked)}


def cache_in(holder: Any) -> Any:
    """Versions of transformers differ in what they call it."""
    return next((holder[name] for name in CACHES if holder.get(name) is not None), None)


def read_call(subject: Subject, arguments: dict[str, Any], caller: Caller) -> Call:
    ids, cache = arguments.get("input_ids"), cache_in(arguments)
    table = np.full(arguments["inputs_embeds"].shape[:2], UNKNOWN) if ids is None else host(ids)
    positions, packed = arguments.get("position_ids"), arguments.get("packed")
    device = subject.model.device.type
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else subject.model.dtype
    rounding = max(torch.finfo(dtype).eps, torch.finfo(subject.model.dtype).eps)
    if device == "cuda" and torch.backends.cuda.matmul.allow_tf32:
        rounding = max(rounding, torch.finfo(torch.float16).eps)
    return Call(
        ids=np.atleast_2d(table),
        mask=_mask(subject, arguments.get("attention_mask")),
        positions=None if positions is None else np.atleast_2d(host(positions)),
        past=_length(cache, subject.layer),
        cache_id=0 if cache is None else id(getattr(cache, "pool", cache)),
        cache_rows=cache_rows(cache),
        caller=caller,
        own_attention=subject.own_attention,
        rounding=rounding,
        kept=arguments.get("logits_to_keep", 0),
        plan=getattr(packed, "step", None) if caller.is_engine else None,
        opaque=_why_opaque(subject, arguments, caller),
        training=subject.hf.training,
        prompts=host(caller.prompts) if isinstance(caller.prompts, torch.Tensor) else None,
    )


def host(tensor: torch.Tensor) -> np.ndarray:
    return (tensor.detach().float() if tensor.is_floating_point() else tensor).cpu().numpy().copy()


def _length(cache: Any, layer: int) -> int:
    try:
        return int(cache.get_seq_length(layer))
    except (AttributeError, NotImplementedError, IndexError, TypeError):  # no cache, or one of the loop's own making
        return 0


def _mask(subject: Subject, mask: Any) -> np.ndarray | None:
    if isinstance(mask, dict):  # one for each kind of layer
        mask = mask.get("sliding_attention" if subject.layer_window else "full_attention")
    if not isinstance(mask, torch.Tensor):
        return None
    if mask.ndim != 4:
        return np.atleast_2d(host(mask))
    return host(mask[:, 0] > -100 if mask.is_floating_point() else mask[:, 0] != 0)


def _why_opaque(subject: Subject, arguments: dict[str, Any], caller: Caller) -> str:
    if arguments.get("input_ids") is None:
        return "the model got inputs_embeds, so the tokens are unknown"
    if caller.lossy:
        return f"the run is lossy on purpose ({caller.lossy})"
    if isinstance(cache_in(arguments), QuantizedCache):
        return "a quantized cache is lossy on purpose"
    if subject.keeps_a_state:
        return "the model keeps a state that is not keys and values"
    for name in (arguments.keys() & subject.arguments) - UNDERSTOOD - HARMLESS:
        if isinstance(arguments[name], torch.Tensor) or ("encoder_outputs" in name and arguments[name]):
            return f"the model also got {name}"
    if hasattr(arguments.get("attention_mask"), "mask_mod"):
        return "the mask is a BlockMask"
    return ""
