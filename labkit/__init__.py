"""Learn, by touching it, how LLM inference is made fast without changing the answer."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from labkit.errors import LabkitError

if TYPE_CHECKING:
    from labkit.data.files import read_prompts
    from labkit.debugging.batch import check_batch
    from labkit.debugging.hooks import watch
    from labkit.foundation.models.loading import load
    from labkit.foundation.models.model import Model
    from labkit.foundation.quantization.convert import quantize
    from labkit.foundation.request.generate import generate
    from labkit.foundation.request.prefix import Prefix, PrefixCache, prefill
    from labkit.foundation.request.quality import quality
    from labkit.foundation.results.run import Run
    from labkit.simulation.simulate import simulate
    from labkit.textbook.policy import Decision

__all__ = [
    "Decision",
    "LabkitError",
    "Model",
    "Prefix",
    "PrefixCache",
    "Run",
    "check_batch",
    "generate",
    "load",
    "prefill",
    "quality",
    "quantize",
    "read_prompts",
    "simulate",
    "watch",
]

# Imported on first use: torch takes seconds to load, and the command line should refuse a typo at once.
_HOMES = {
    "Decision": "textbook.policy",
    "Model": "foundation.models.model",
    "Prefix": "foundation.request.prefix",
    "PrefixCache": "foundation.request.prefix",
    "simulate": "simulation.simulate",
    "Run": "foundation.results.run",
    "check_batch": "debugging.batch",
    "generate": "foundation.request.generate",
    "load": "foundation.models.loading",
    "prefill": "foundation.request.prefix",
    "quality": "foundation.request.quality",
    "quantize": "foundation.quantization.convert",
    "read_prompts": "data.files",
    "watch": "debugging.hooks",
}
_PACKAGES = ("data", "exercises", "plots", "simulation", "teaching", "widgets")


def __getattr__(name: str) -> Any:
    if name in _PACKAGES:
        return import_module(f"labkit.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module 'labkit' has no attribute {name!r}")
    return getattr(import_module(f"labkit.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, *_PACKAGES]
