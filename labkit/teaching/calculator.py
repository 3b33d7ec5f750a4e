"""How large is a model's cache? Only its config is read."""

from functools import lru_cache
from typing import Any

from transformers import AutoConfig

from labkit.errors import LabkitError
from labkit.models import hub, traits
from labkit.plots.charts import draw_bars
from labkit.plots.style import Picture


def cache_calculator(model: str, tokens: int, rows: int) -> tuple[Picture, str]:
    """The size of a cache, worked out from the config of any model."""
    config = traits.text_config(_config(model.strip()))
    try:
        numbers = traits.cache_bytes_per_token(config, bytes_per_number=1)
    except AttributeError:
        raise LabkitError(f"The config of {model} names no attention heads, so it has no KV cache.") from None
    windows = traits.layer_windows(config)
    kept = {"every token kept": tokens}
    if any(windows):
        kept["sliding layers freed"] = sum(min(tokens, window or tokens) for window in windows) // len(windows)
    sizes = {name: [rows * count * numbers * bits / 8e6 for bits in (32, 16, 8, 4)] for name, count in kept.items()}
    picture = draw_bars(["32 bits", "16 bits", "8 bits", "4 bits"], sizes, "MB", f"{rows} × {tokens:,} tokens")
    return (
        picture,
        f"{numbers:,.0f} numbers a token, in {len(windows)} layers. Quantizing adds a few percent for scales.",
    )


@lru_cache(8)
def _config(name: str) -> Any:
    try:
        return AutoConfig.from_pretrained(name, local_files_only=not hub.check_reachable(name), trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise hub.explain(name, error) from error
