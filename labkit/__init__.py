"""Learn, by touching it, how LLM inference is made fast without changing the answer."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from labkit.errors import LabkitError

if TYPE_CHECKING:
    from labkit.caches.prefix import Prefix
    from labkit.data.files import read_prompts
    from labkit.engine.generate import generate
    from labkit.engine.stored_prefix import prefill
    from labkit.models.loading import load
    from labkit.models.model import Model
    from labkit.results.run import Run
    from labkit.teaching.batch_check import check_batch

__all__ = ["LabkitError", "Model", "Prefix", "Run", "check_batch", "generate", "load", "prefill", "read_prompts"]

# Imported on first use: torch takes seconds to load, and the command line should refuse a typo at once.
_HOMES = {
    "Model": "models.model",
    "Prefix": "caches.prefix",
    "Run": "results.run",
    "check_batch": "teaching.batch_check",
    "generate": "engine.generate",
    "load": "models.loading",
    "prefill": "engine.stored_prefix",
    "read_prompts": "data.files",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'labkit' has no attribute {name!r}")
    return getattr(import_module(f"labkit.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
