"""What is read off a watched model, and off each forward call: its inputs, and a fingerprint of each key.

A fingerprint survives copying, tiling and cropping, so it says whose key it is.
"""

import inspect
from collections.abc import Set
from dataclasses import dataclass, field
from numbers import Integral
from typing import Any

import numpy as np
import torch
from transformers import QuantizedCache

from labkit.debugging.vectors import UNKNOWN, Vectors
from labkit.errors import LabkitError
from labkit.foundation.models import traits
from labkit.foundation.models.fingerprint import edition
from labkit.foundation.models.model import Model

STOCK_ATTENTION = ("eager", "sdpa", "flex_attention", "flash_attention_2", "flash_attention_3", "flash_attention_4")


@dataclass
class ModelFacts:
    """The defaults are for a batch that is checked without its model."""

    model: Any = None
    pad_ids: Set[int] = frozenset()
    eos_ids: Set[int] = frozenset()
    bos_ids: Set[int] = frozenset()
    window: int | None = None  # the smallest of any layer
    layer: int = 0  # whose keys are read
    layer_window: int | None = None
    limit: int = 1 << 30  # of a row's tokens
    takes_positions: bool = True
    counts_by_mask: bool = False  # when it gets no position_ids, as OPT does
    vectors: Any = None
    depth: int = 0  # its layers
    placeholder: int | None = None  # of an image whose vectors take its place
    keeps_a_state: bool = False

    @property
    def decoder(self) -> Any:
        hf = self.model.hf
        is_the_head = hf.get_decoder() is hf.get_output_embeddings()  # some models call their head "decoder"
        return hf.base_model if is_the_head else hf.get_decoder()

    def own_attention(self) -> bool:
        """Attention that is not transformers' may hide keys, and find others, in ways that no input shows."""
        kinds = {type(module) for module in self.model.hf.modules() if type(module).__name__.endswith("Attention")}
        is_stock = all(kind.forward.__module__.startswith("transformers.") for kind in kinds)
        return self.model.attention not in STOCK_ATTENTION or not is_stock

    def rounding(self) -> float:
        """Of the coarsest type that the model now computes in."""
        device, dtypes = self.model.device.type, [self.model.dtype]
        if torch.is_autocast_enabled(device):
            dtypes.append(torch.get_autocast_dtype(device))
        if device == "cuda" and torch.backends.cuda.matmul.allow_tf32:
            dtypes.append(torch.float16)
        return max(torch.finfo(dtype).eps for dtype in dtypes)

    def label(self, token: int) -> str | None:
        return (
            "vector"
            if token < UNKNOWN
            else self.model and self.model.tokenizer and self.model.tokenizer.decode([token])
        )

    def quoted(self, token: int) -> str:
        return repr(label) if (label := self.label(token)) else f"token {token}"

    def edition(self) -> int:
        return edition(self.model.hf, list(self.model.hf.modules())) if self.model else 0


def facts_of(model: Any, tokenizer: Any = None, pad_token_id: int | None = None) -> ModelFacts:
    if pad_token_id is not None and (not isinstance(pad_token_id, Integral) or pad_token_id < 0):
        raise LabkitError(f"pad_token_id must be a token id, not {pad_token_id!r}.")
    own_pads: set[int] = {pad_token_id} if pad_token_id is not None else set()
    if model is None:
        return ModelFacts(pad_ids=own_pads)
    model = model if isinstance(model, Model) else Model(model)
    model = model if tokenizer is None else Model(model.hf, tokenizer)
    if model.hf.config.is_encoder_decoder:
        raise LabkitError(f"Only decoder-only models are followed, and {model.name} has an encoder.")
    if tokenizer is not None and not hasattr(model.tokenizer, "decode"):
        raise LabkitError(f"tokenizer must be a transformers tokenizer, not a {type(tokenizer).__name__}.")
    config, layer = model.config, _telling_layer(model.config)
    eos_ids = _ids(model, "eos_token_id")
    return ModelFacts(
        model,
        pad_ids=own_pads or _ids(model, "pad_token_id") | eos_ids,  # a model without a pad is padded with its EOS
        eos_ids=eos_ids,
        bos_ids=_ids(model, "bos_token_id"),
        window=model.window,
        layer=layer,
        layer_window=(traits.layer_windows(config) or [None])[layer],
        limit=traits.context_limit(config)[0] or ModelFacts.limit,
        takes_positions="position_ids" in model.arguments and not getattr(config, "alibi", False),
        counts_by_mask=any(map(_reads_the_mask, model.hf.modules())),
        vectors=Vectors(model),
        depth=traits.layer_count(config),
        placeholder=model.image_token_id if model.hf.config.model_type in traits.SPLICE_IMAGES else None,
        keeps_a_state=model.is_recurrent and not traits.key_windows(config) or not traits.keeps_keys(config),
    )


def _telling_layer(config: Any) -> int:
    """A late layer's keys depend on the whole text, and one without a window keeps them all."""
    windows = traits.layer_windows(config) or [None]
    kinds = getattr(config, "layer_types", None) or ["full_attention"] * len(windows)
    caching = range(len(windows) - (getattr(config, "num_kv_shared_layers", 0) or 0))
    return max(caching, key=lambda i: (kinds[i].endswith("_attention") and "linear" not in kinds[i], not windows[i], i))


def _ids(model: Model, name: str) -> set[int]:
    sources = (model.tokenizer, model.config, getattr(model.hf, "generation_config", None))
    values = [getattr(source, name, None) for source in sources]
    return {token for value in values if value is not None for token in (value if isinstance(value, list) else [value])}


def _reads_the_mask(module: Any) -> bool:
    is_table = type(module).__name__.endswith("PositionalEmbedding")
    return is_table and "attention_mask" in inspect.signature(module.forward).parameters


TOP = 128  # the likeliest tokens of a prediction are kept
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
    ids_shape: tuple[int, ...] = ()  # as they were given
    static_slots: int = 0  # of a static cache
    has_odd_mask: bool = False  # a 4D one that weighs the keys, or differs between heads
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
    if ids is not None:
        table = host(ids)
    else:
        vectors = arguments["inputs_embeds"]
        table = facts.vectors.ids_of(vectors) if facts.model else np.full(vectors.shape[:2], UNKNOWN)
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
        ids_shape=table.shape,
        static_slots=_static_slots(cache),
        has_odd_mask=_is_odd(arguments.get("attention_mask")),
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


def _static_slots(cache: Any) -> int:
    is_static = getattr(cache, "is_compileable", False)
    return max((getattr(layer, "max_cache_len", 0) for layer in cache.layers), default=0) if is_static else 0


def _is_odd(mask: Any) -> bool:
    if getattr(mask, "ndim", 0) != 4:
        return False
    return bool((mask != mask[:, :1]).any() or (mask.is_floating_point() and ((mask != 0) & ~(mask <= -100)).any()))


def _mask(facts: ModelFacts, mask: Any) -> np.ndarray | None:
    if isinstance(mask, dict):  # one for each kind of layer
        mask = mask.get("sliding_attention" if facts.layer_window else "full_attention")
    if not isinstance(mask, torch.Tensor):
        return None
    if mask.ndim != 4:
        return np.atleast_2d(host(mask))
    return host(mask[:, 0] > -100 if mask.is_floating_point() else mask[:, 0] != 0)


def _why_opaque(facts: ModelFacts, arguments: dict[str, Any]) -> str:
    if isinstance(cache_in(arguments), QuantizedCache):
        return "a quantized cache is lossy on purpose"
    if facts.keeps_a_state:
        return "the model keeps a state that is not keys and values"
    is_followed = not facts.model or facts.placeholder is not None  # there, all else reaches the decoder as vectors
    for name in () if is_followed else (arguments.keys() & facts.model.arguments.keys()) - UNDERSTOOD - HARMLESS:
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
