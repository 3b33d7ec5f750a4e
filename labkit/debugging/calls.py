"""One forward call, copied to the host, with a fingerprint of each key that it wrote and read.

A fingerprint survives copying, tiling and cropping, so it says whose key it is.
"""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from transformers import QuantizedCache

from labkit.debugging.facts import ModelFacts

UNKNOWN = -1  # in place of a token id
TOP = 8  # the likeliest tokens of a prediction are kept
LAST_COLUMNS = 32  # of a row in a pass, whose predictions are kept
CACHES = ("cache", "past_key_values")  # versions of transformers differ in what they call it
UNDERSTOOD = {"input_ids", "inputs_embeds", "attention_mask", "position_ids", "cache_position", "logits_to_keep"}
HARMLESS = {"labels", "shift_labels", "num_items_in_batch", "cu_seq_lens_q", "cu_seq_lens_k"}


@dataclass(slots=True)
class ForwardCall:
    ids: np.ndarray  # [rows, fed]
    mask: np.ndarray | None  # [rows, columns] as it was given, or booleans [rows, fed, keys]
    positions: np.ndarray | None  # as they were given
    past: int  # the length of the cache, by its own account
    cache_id: int  # 0 without one
    cache_rows: int
    by_generate: bool = False  # transformers' own loop, which may also show its whole `prompts`
    prompts: np.ndarray | None = None
    cached_ids: np.ndarray | None = None  # [rows, past]; only check_batch is told
    own_attention: bool = False
    rounding: float = 0.0  # of the coarsest type that the model computed in
    kept: Any = 0  # logits_to_keep
    opaque: str = ""  # why its texts cannot be run alone
    training: bool = False
    # Known after the pass.
    written: np.ndarray | None = None  # the fingerprints of the fed tokens [rows, fed]
    read: np.ndarray | None = None  # and of the keys that attention got [rows, keys]
    logits: torch.Tensor | None = None  # [rows, some of the fed, vocabulary]
    headless: bool = False  # the loop called the decoder inside the model, so `logits` are hidden states
    failed: bool = False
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
    return next((holder[name] for name in CACHES if holder.get(name) is not None), None)


def read_call(facts: ModelFacts, arguments: dict[str, Any]) -> ForwardCall:
    ids, cache = arguments.get("input_ids"), cache_in(arguments)
    table = np.full(arguments["inputs_embeds"].shape[:2], UNKNOWN) if ids is None else host(ids)
    positions = arguments.get("position_ids")
    return ForwardCall(
        ids=np.atleast_2d(table),
        mask=_mask(facts, arguments.get("attention_mask")),
        positions=None if positions is None else np.atleast_2d(host(positions)),
        past=_length(cache, facts.layer),
        cache_id=0 if cache is None else id(cache),
        cache_rows=_rows(cache),
        kept=arguments.get("logits_to_keep", 0),
        opaque=_why_opaque(facts, arguments),
    )


def host(tensor: torch.Tensor) -> np.ndarray:
    return (tensor.detach().float() if tensor.is_floating_point() else tensor).cpu().numpy().copy()


def _length(cache: Any, layer: int) -> int:
    try:
        return int(cache.get_seq_length(layer))
    except (AttributeError, NotImplementedError, IndexError, TypeError):  # no cache, or one of the loop's own making
        return 0


def _rows(cache: Any) -> int:
    """0 if it does not say."""
    keys: Any = getattr(next(iter(getattr(cache, "layers", ())), None), "keys", None)
    return len(keys) if getattr(keys, "ndim", 0) == 4 else 0


def _mask(facts: ModelFacts, mask: Any) -> np.ndarray | None:
    if isinstance(mask, dict):  # one for each kind of layer
        mask = mask.get("sliding_attention" if facts.layer_window else "full_attention")
    if not isinstance(mask, torch.Tensor):
        return None
    if mask.ndim != 4:
        return np.atleast_2d(host(mask))
    return host(mask[:, 0] > -100 if mask.is_floating_point() else mask[:, 0] != 0)


def _why_opaque(facts: ModelFacts, arguments: dict[str, Any]) -> str:
    if arguments.get("input_ids") is None:
        return "the model got inputs_embeds, so the tokens are unknown"
    if isinstance(cache_in(arguments), QuantizedCache):
        return "a quantized cache is lossy on purpose"
    if facts.keeps_a_state:
        return "the model keeps a state that is not keys and values"
    for name in (arguments.keys() & facts.model.arguments.keys()) - UNDERSTOOD - HARMLESS if facts.model else ():
        if isinstance(arguments[name], torch.Tensor) or ("encoder_outputs" in name and arguments[name]):
            return f"the model also got {name}"
    if hasattr(arguments.get("attention_mask"), "mask_mod"):
        return "the mask is a BlockMask"
    return ""


EMPTY = 0  # the fingerprint of a slot that holds zeros
GONE = 1  # stands for a column that the cache did not show, as when a window has passed it
NUMBERS = 16  # of a key, and as many of its value
WEIGHTS = np.random.default_rng(0).integers(1 << 62, size=2 * NUMBERS) * 2 + 1

KeysValues = tuple[torch.Tensor, torch.Tensor]


def prints(keys: torch.Tensor, values: torch.Tensor) -> np.ndarray:
    """[rows, heads, columns, head_dim] -> [rows, columns]. Integer sums are the same in any order, on any device."""
    numbers = torch.cat([states.detach()[:, -1, :, :NUMBERS].float() for states in (keys, values)], dim=-1)
    bits = (numbers + 0.0).cpu().contiguous().numpy().view(np.int32)  # adding makes -0.0 into 0.0
    return bits.astype(np.int64) @ WEIGHTS[: bits.shape[-1]]


class CacheHook:
    """For one pass, it overhears what one layer hands to the cache, and what it gets back to attend to."""

    def __init__(self, cache: Any, layer: int) -> None:
        self.cache, self.layer = cache, layer
        self.written: KeysValues | None = None
        self.read: KeysValues | None = None
        self.is_on = hasattr(cache, "update") and hasattr(cache, "__dict__")
        if self.is_on:
            self.update, self.own = cache.update, vars(cache).get("update")
            vars(cache)["update"] = self

    def __call__(self, keys: Any, values: Any, *args: Any, **kwargs: Any) -> Any:
        read = self.update(keys, values, *args, **kwargs)
        if (args[0] if args else kwargs.get("layer_idx")) == self.layer:
            self.written, self.read = (keys, values), read
        return read

    def remove(self) -> None:
        """Two watches may hook one cache, and finish in either order."""
        self.is_on = False
        while isinstance(top := getattr(self.cache, "update", None), CacheHook) and not top.is_on:
            del vars(self.cache)["update"]
            if top.own is not None:
                vars(self.cache)["update"] = top.own

    def heard(self, returned_cache: Any, fed: int) -> tuple[np.ndarray | None, np.ndarray | None]:
        """The fingerprints that were written [rows, fed], and read [rows, keys]."""
        if self.written is not None:
            return _if_possible(self.written), _if_possible(self.read)
        layers = getattr(returned_cache, "layers", ())
        if self.cache is not None or len(layers) <= self.layer:
            return None, None
        kept = _if_possible([getattr(layers[self.layer], name, None) for name in ("keys", "values")])
        if kept is None or kept.shape[1] > fed:
            return None, None
        kept = np.pad(kept, ((0, 0), (fed - kept.shape[1], 0)), constant_values=GONE)  # the model made this cache
        return kept, kept


def _if_possible(pair: Any) -> np.ndarray | None:
    is_pair = isinstance(pair, tuple | list) and len(pair) == 2
    return prints(*pair) if is_pair and all(getattr(each, "ndim", 0) == 4 for each in pair) else None
