"""The playground's switches, by group, and its presets. The line under each switch comes from `Options`."""

from typing import Any, NamedTuple

from labkit.foundation.options import OPTIONS, OTHER, Options

MAIN = ("layout", "share_prefix", "max_rows", "cache", "draft", "max_new_tokens")
# What to offer of the options that have no list of choices. A menu begins with the default.
EXAMPLES: dict[str, Any] = {
    "max_new_tokens": (5, 16, 64, 256),
    "temperature": (0.5, 1.0, 1.5),
    "top_k": (5, 50),
    "top_p": (0.5, 0.9),
    "repetition_penalty": (1.2, 1.5),
    "seed": (0, 1, 2),
    "num_beams": (2, 4),
    "length_penalty": (0.0, 2.0),
    "max_rows": (1, 2, 4, 8, 32, 128),
    "token_budget": (512, 2048, 8192, 32768),
    "pass_tokens": (128, 512, 4096),
    "chunk_size": (8, 32, 128, 512),
    "memory_limit": (10**7, 3 * 10**7, 10**8, 10**9),
    "cache_capacity": (256, 1024, 4096),
    "block_size": (4, 64),
    "window": (16, 64, 256),
    "sink_tokens": (1, 4),
    "draft": ("lookup", "model"),
    "draft_tokens": (1, 2, 4, 8),
}
UNSET = {"max_new_tokens": "the prompts' own", "seed": "a new one", "temperature": "off", "chunk_size": "off"}


def _control(name: str) -> Any:
    """As `controls.control` takes it: a text, a tick or a menu."""
    default, option = getattr(Options, name), OPTIONS[name]
    if name == "stop" or isinstance(default, bool):
        return "" if name == "stop" else default
    labels = {"None": UNSET.get(name, "off" if option.unset == "none" else "auto"), "True": "on", "False": "off"}
    return {
        f"{value // 10**6:,} MB" if value and name == "memory_limit" else labels.get(str(value), str(value)): value
        for value in (default, *EXAMPLES.get(name, option.values.choices))
    }


GROUPS: dict[str, dict[str, Any]] = {"Main switches": {name: _control(name) for name in MAIN}}
for name, option in OPTIONS.items():
    if name not in MAIN and option.group != OTHER and (name in (*EXAMPLES, "stop") or option.values.choices):
        GROUPS.setdefault(option.group, {})[name] = _control(name)


class Preset(NamedTuple):
    line: str
    options: dict[str, Any]


PRESETS = {
    "labkit's defaults": Preset("The engine chooses the fastest exact path.", {}),
    "one row at a time": Preset(
        "No batch and no sharing: the slow way, to measure the others against.",
        {"max_rows": 1, "share_prefix": False},
    ),
    "a padded batch": Preset(
        "As transformers batches: pads, no sharing, and every row runs until the last ends.",
        {"layout": "padded", "share_prefix": False, "cache": "dynamic", "drop_finished": False},
    ),
    "short of memory": Preset(
        "A paged cache in 10 MB. Rows wait their turn, and the tokens stay the same.",
        {"cache": "paged", "memory_limit": 10**7},
    ),
    "guess from the prompt": Preset(
        "Speculation by lookup. It wins when a reply copies its prompt: try it on code edits.",
        {"draft": "lookup"},
    ),
    "a 4-bit cache": Preset(
        "Lossy: far less memory, and perhaps other tokens.",
        {"cache": "quantized", "cache_bits": 4},
    ),
}
