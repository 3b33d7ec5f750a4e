"""Small helpers for the lessons."""

import inspect
import sys
import textwrap
from typing import Any

import psutil

from labkit.foundation.models import hub, names
from labkit.foundation.models.loading import load, pick_device
from labkit.foundation.models.model import Model
from labkit.foundation.results import environment
from labkit.textbook.device import free_gpu_bytes


def check_machine() -> None:
    facts = environment.describe(pick_device())
    memory = psutil.virtual_memory().available / 1e9
    print(f"Models will run on: {facts['hardware']} ({facts['device']}), with {facts['threads']} CPU threads")
    print(f"Python {facts['python']}, torch {facts['torch']}, transformers {facts['transformers']}")
    advice = "enough" if memory >= 6 else "lesson 8 needs 6 GB, so shut down each notebook's kernel when you leave it"
    print(f"Free memory: {memory:.0f} GB ({advice})")


def fetch_models(device: str | None = None, images: bool = False) -> None:
    if "google.colab" in sys.modules:
        print("On Colab every notebook runs on a new machine, so each fetches only the models that it loads.")
        return
    total = 0
    room = {"cuda": names.GPU_MODEL_NEEDS, "cpu": 0}.get(str(device))
    for name in names.for_lessons(free_gpu_bytes(pick_device()) if room is None else room, images):
        size = hub.download(name)
        total += size
        print(f"{size / 1e6:6,.0f} MB  {name}", flush=True)
    print(f"{total / 1e6:6,.0f} MB  in all. The lessons now run without a network.")


def speculation_pair() -> tuple[Model, Model]:
    """A target and its draft, sized for this machine. In float32, so that their tokens can be compared exactly."""
    target = names.speculation_target(free_gpu_bytes(pick_device()))
    return load(target, dtype="float32"), load(names.CPU_MODEL, dtype="float32")


class Source:
    """The engine's own code, read from the installed package, so a lesson cannot show a stale copy."""

    def __init__(self, *definitions: Any) -> None:
        self.parts = [
            (definition.__module__.replace(".", "/") + ".py", textwrap.dedent(inspect.getsource(definition)))
            for definition in definitions
        ]

    def _repr_markdown_(self) -> str:
        return "\n".join(f"From `{path}`:\n\n```python\n{code}```\n" for path, code in self.parts)

    def __repr__(self) -> str:
        # Without the last newline, which some versions of IPython show and others drop.
        return "\n".join(f"# {path}\n{code}" for path, code in self.parts).rstrip("\n")
