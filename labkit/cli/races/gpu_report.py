"""Everything that a first run on a GPU should tell us, within a fixed time and with nothing downloaded."""

import os
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from labkit.cli.races.inputs import Inputs
from labkit.errors import LabkitError
from labkit.foundation.files import write_atomically
from labkit.foundation.models.loading import pick_device
from labkit.foundation.results import environment
from labkit.textbook.device import free_gpu_bytes

REPORT = Path("labkit-gpu-report.txt")
CHECKOUT = Path(__file__).parents[3]
TESTS = CHECKOUT / "tests" / "models" / "test_on_a_gpu.py"
SECONDS = 450  # for all steps together, which leaves the command under 8 minutes
LLAMA_NEEDS = 14.2e9  # bytes: the weights in 16 bits, and a few rows


def gpu_report(inputs: Inputs) -> Iterator[str]:
    """Each step is a process of its own, so that a crash or a long compilation costs only that step."""
    device = pick_device(inputs.device)
    if device.type != "cuda" and inputs.shape != "tiny":
        raise LabkitError("gpu-report needs a CUDA device. To try the command without one, add --random tiny.")
    lines = [", ".join(f"{key} {value}" for key, value in environment.describe(device).items())]
    shape = inputs.shape or ("llama-2-7b" if free_gpu_bytes(device) >= LLAMA_NEEDS else "llama-1b")
    if shape == "llama-1b":
        lines.append("A model of Llama-2-7B's shape does not fit on this card, so a smaller one runs.")
    write_atomically(REPORT, "\n".join(lines).encode())  # a folder that cannot be written fails now, not at the end
    yield from lines
    steps, deadline = _steps(inputs, shape, device.type == "cuda"), time.monotonic() + SECONDS
    for number, (title, (share, arguments)) in enumerate(steps.items()):
        shares_left = sum(each for each, _ in list(steps.values())[number:])
        seconds = max(deadline - time.monotonic(), 0) * share / shares_left
        lines += [f"\n== {title}", _output(arguments, seconds)]
        write_atomically(REPORT, "\n".join(lines).encode())
        yield from lines[-2:]
    yield f"\nThe report is in {REPORT}. It names your hardware and versions, and holds no prompt of yours."


def _steps(inputs: Inputs, shape: str, has_card: bool) -> dict[str, tuple[int, list[str]]]:
    """Each with its share of the time. What a step does not use goes to the later ones."""
    flags = {
        "--random": shape,
        "--repeats": 2,
        "--device": inputs.device,
        "--dtype": inputs.dtype,
        "--rows": inputs.rows,
    }
    bench = ["labkit", "bench", *(f"{flag}={value}" for flag, value in flags.items() if value)]
    tests = ["pytest", "-q", "--tb=short", "-o", "addopts=", "-p", "no:cacheprovider", "-m", "not slow", str(TESTS)]
    return {
        **({"The GPU tests": (2, tests if TESTS.exists() else [])} if has_card else {}),
        "Word problems": (5, [*bench, "word-problems"]),
        "One row, and shapes that are new": (4, [*bench, "first-run", "one-row"]),
    }


def _output(arguments: list[str], seconds: float) -> str:
    if not arguments:
        return "Not run: they come with a clone of labkit, and this is an installed copy."
    path = os.pathsep.join(filter(None, [str(CHECKOUT), os.environ.get("PYTHONPATH")]))
    variables = os.environ | {"PYTHONPATH": path, "HF_HUB_OFFLINE": "1", "PYTHONUNBUFFERED": "1"}
    command = [sys.executable, "-m", *arguments]
    try:
        done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, env=variables, timeout=seconds)
        output, ending = done.stdout, f"FAILED with exit status {done.returncode}." if done.returncode else ""
    except subprocess.TimeoutExpired as late:
        output, ending = late.stdout or b"", f"STOPPED after {seconds:.0f} s, to keep to the time."
    return (output.decode(errors="replace") + ending).replace(str(Path.home()), "~").strip()
