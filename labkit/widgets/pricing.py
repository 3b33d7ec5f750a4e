"""The menu above a comparison: this machine's times, or the same passes priced for a GPU and a large model."""

from collections.abc import Mapping
from typing import Any

from labkit.foundation.results.run import Run
from labkit.simulation.simulate import simulate
from labkit.widgets.controls import control

MEASURED = "this machine, measured"
ESTIMATES = {  # the model, its draft and the device
    "Llama-3-8B on an A100, estimated": ("llama-3-8b", "llama-3.2-1b", "A100-40GB"),
    "Llama-2-7B on an A6000, estimated": ("llama-2-7b", "smollm2-135m", "A6000"),
    "Llama-3-8B on an H100, estimated": ("llama-3-8b", "llama-3.2-1b", "H100"),
    "SmolLM2-1.7B on a T4, estimated": ("smollm2-1.7b", "smollm2-135m", "T4"),
}


def pricing_menu() -> Any:
    return control("times for", [MEASURED, *ESTIMATES])


def priced(runs: Mapping[str, Run], choice: str) -> dict[str, Run]:
    if choice == MEASURED:
        return dict(runs)
    model, draft, hardware = ESTIMATES[choice]
    return {name: simulate(model, run, hardware=hardware, draft=draft) for name, run in runs.items()}
