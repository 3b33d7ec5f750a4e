"""The playground's switches, by group, and its presets. The line under each switch comes from `Options`."""

from typing import Any, NamedTuple

from labkit.foundation.request.option_values import CHOICES


def _menu(*values: Any, unset: str = "auto") -> dict[str, Any]:
    names = {True: "on", False: "off"}
    return {unset: None} | {names[v] if isinstance(v, bool) else str(v): v for v in values}


GROUPS: dict[str, dict[str, Any]] = {
    "Main switches": {
        "layout": _menu(*CHOICES["layout"]),
        "share_prefix": _menu(True, False),
        "max_rows": _menu(1, 2, 4, 8, 32, 128),
        "cache": _menu(*CHOICES["cache"]),
        "draft": _menu("lookup", "model", unset="off"),
        "max_new_tokens": _menu(5, 16, 64, 256, unset="the prompts' own"),
    },
    "Batching": {
        "continuous": _menu(True, False),
        "drop_finished": True,
        "sort": True,
        "order": _menu(*CHOICES["order"]),
        "token_budget": _menu(512, 2048, 8192, 32768),
        "pass_tokens": _menu(128, 512, 4096),
        "chunk_size": _menu(8, 32, 128, 512, unset="off"),
        "chunk_remainder": list(CHOICES["chunk_remainder"]),
    },
    "Memory": {
        "memory_limit": {"none": None, "10 MB": 10**7, "30 MB": 3 * 10**7, "100 MB": 10**8, "1 GB": 10**9},
        "cache_capacity": _menu(256, 1024, 4096),
        "block_size": [16, 4, 64],
        "cache_bits": [8, 4],
        "window": _menu(16, 64, 256, unset="off"),
        "sink_tokens": [0, 1, 4],
    },
    "Choosing tokens": {
        "stop": "",
        "temperature": _menu(0.5, 1.0, 1.5, unset="off"),
        "top_k": _menu(5, 50, unset="off"),
        "top_p": _menu(0.5, 0.9, unset="off"),
        "repetition_penalty": _menu(1.2, 1.5, unset="off"),
        "seed": _menu(0, 1, 2, unset="a new one"),
        "num_beams": [1, 2, 4],
        "length_penalty": [1.0, 0.0, 2.0],
    },
    "Speculation": {
        "draft_tokens": _menu(1, 2, 4, 8),
        "draft_schedule": _menu(*CHOICES["draft_schedule"]),
        "share_encoder": True,
    },
    "Hardware": {
        "kernel": list(CHOICES["kernel"]),
        "compile": False,
        "tuned_for": _menu(*CHOICES["tuned_for"], unset="this device"),
        "cuda_graphs": False,
    },
}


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
