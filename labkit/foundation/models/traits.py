"""What a config says about a model. A short probe cannot see a long window or context, so those are read here."""

import inspect
import re
from collections.abc import Callable, Iterator
from typing import Any

from transformers import DynamicCache
from transformers.cache_utils import CacheLayerMixin, LinearAttentionCacheLayerMixin
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, MODEL_FOR_MASKED_LM_MAPPING_NAMES

CONTEXT = "the model's context"
# By name, because others that look alike give an image's tokens positions or masks of their own.
SPLICE_IMAGES = ("idefics3", "smolvlm", "llava")
READ_IMAGES = (*SPLICE_IMAGES, "git", "idefics")
CONTEXT_KEYS = ("max_target_positions", "max_position_embeddings", "max_seq_len")


def text_config(config: Any) -> Any:
    return config if config.is_encoder_decoder else config.get_text_config(decoder=True)


def layer_count(config: Any) -> int:
    names = ("decoder_layers", "num_decoder_layers", "num_hidden_layers")
    return next((count for name in names if (count := getattr(config, name, None))), 0)


def layer_windows(config: Any) -> list[int | None]:
    """Each layer's sliding window, or None where it sees everything."""
    if hasattr(config, "attention_layers") and hasattr(config, "window_size"):  # GPT-Neo's spelling
        return [config.window_size if kind == "local" else None for kind in config.attention_layers]
    # A checkpoint can carry a stray sliding_window that its architecture never reads.
    declared = inspect.signature(type(config)).parameters
    window = (getattr(config, "sliding_window", None) or None) if "sliding_window" in declared else None
    if "layer_types" in declared and getattr(config, "layer_types", None):
        return [window if kind in ("sliding_attention", "hybrid_sliding") else None for kind in config.layer_types]
    return [window] * layer_count(config)


def cache_layers(config: Any) -> list[Any]:
    """The empty layers of the cache that transformers would make, if the config names their kinds."""
    if not getattr(config, "layer_types", None):  # then they all attend
        return []
    try:
        return DynamicCache(config=config).layers
    except (KeyError, AttributeError, TypeError, ValueError):
        return []


def is_recurrent(layer: Any) -> bool:
    """Linear attention, a state-space layer or a short convolution."""
    return isinstance(layer, LinearAttentionCacheLayerMixin)


def has_state(config: Any) -> bool:
    return any(map(is_recurrent, cache_layers(config)))


def key_windows(config: Any) -> list[int | None]:
    """As `layer_windows`, but only of the layers that keep keys and values."""
    windows = layer_windows(config)
    if not has_state(config):
        return windows
    pairs = zip(windows, cache_layers(config), strict=False)
    return [window for window, layer in pairs if isinstance(layer, CacheLayerMixin)]


def rope_settings(config: Any) -> list[dict[str, Any]]:
    """Those of the whole model, and of each kind of layer."""
    rope = getattr(config, "rope_parameters", None) or {}
    return [rope, *(value for value in rope.values() if isinstance(value, dict))]


def context_limit(config: Any) -> tuple[int | None, str]:
    """The most tokens that a row can hold and stay exact, and why."""
    stated = next((limit for name in CONTEXT_KEYS if (limit := getattr(config, name, None))), None)
    limits = [(stated, CONTEXT)] if stated and stated > 0 else []
    for parameters in rope_settings(config):
        if parameters.get("rope_type") == "longrope":
            why = "the length where this model's rotary scaling changes, which makes cached keys stale"
            limits.append((parameters["original_max_position_embeddings"], why))
    if "chunked_attention" in (getattr(config, "layer_types", None) or ()):
        limits.append((config.attention_chunk_size, "one attention chunk of this model"))
    return min(limits) if limits else (None, "")


def keeps_keys(config: Any) -> bool:
    """False for an encoder such as BERT, which reads a whole text at once and generates nothing."""
    generates = config.is_encoder_decoder or config.model_type in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    is_encoder = config.model_type in MODEL_FOR_MASKED_LM_MAPPING_NAMES and not config.is_encoder_decoder
    if is_encoder:
        return generates and bool(getattr(config, "is_decoder", False))
    return hasattr(config, "num_attention_heads") and hasattr(config, "vocab_size")


SOUNDS_LIKE_A_LENGTH = re.compile(
    r"window|chunk|floor|local_att|span|stride|extent|horizon|threshold|budget|compress|context"
    r"|(block|pool|segment)_size|index\w*_top_?k|_tokens$|_len$|length$|positions?(_embeddings)?$"
)
NOT_LENGTHS = re.compile(
    r"chunk_size_(feed_forward|lm_head)|layers?$|pattern$|^mask_|^(min|max)_(new_tokens|length)$|^max_source_positions$"
    r"|^model_max_length$|^num_(assistant|query|image|additional)_tokens$"
)
# Rotary scaling with only these treats every position alike, or is covered by `context_limit`.
PLAIN_ROPE = re.compile(
    r"(rope_)?type|rope_theta|original_max_position_embeddings|beta_(fast|slow)|mscale\w*|truncate|mrope_\w+"
    r"|((partial_rotary|attention|low_freq|high_freq|short|long)_)?factor"
)


def unknown_lengths(config: Any, is_read: Callable[[str], bool]) -> dict[str, int]:
    """Lengths at which the model may begin to behave differently, by their key, other than those read above.

    A checkpoint carries many settings that are not for the model. Only a key that its code reads can be one.
    """
    understood = {*CONTEXT_KEYS, "n_positions", "attention_chunk_size", "original_max_position_embeddings"}
    if any(layer_windows(config)):
        understood |= {"sliding_window", "window_size"}
    if has_state(config):  # a scan gives the same in pieces of any size
        understood |= {"chunk_size", "mamba_chunk_size"}
    aliases = {key: alias for alias, key in config.attribute_map.items()}
    settings = {key: value for key, value in config.to_dict().items() if is_read(key) or is_read(aliases.get(key, key))}
    found = {name: length for name, length in _lengths(settings) if name not in understood}
    for rope in rope_settings(config):
        strange = [name for name in rope if not PLAIN_ROPE.fullmatch(name) and name not in understood]
        if strange and (length := rope.get("original_max_position_embeddings")):
            found[strange[0]] = length
    return found


def _lengths(settings: dict[str, Any], inside_a_length: bool = False) -> Iterator[tuple[str, int]]:
    for key, value in settings.items():
        name = str(key)
        is_length = inside_a_length or bool(SOUNDS_LIKE_A_LENGTH.search(name) and not NOT_LENGTHS.search(name))
        if isinstance(value, dict) and not name.startswith(("vision", "audio")):
            yield from _lengths(value, is_length)
        elif is_length:
            values = value if isinstance(value, list | tuple) else [value]
            if lengths := [each for each in values if type(each) is int and each > 1]:
                yield name, min(lengths)
