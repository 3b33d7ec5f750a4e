"""Time labkit against transformers, check that their tokens agree, and print the ratios."""

import argparse
from importlib import import_module
from pathlib import Path

from labkit.cli.flags import add_device_flags, positive
from labkit.errors import LabkitError, unknown

RACES = ("word-problems", "stops", "one-row", "code-edit", "code-edit-batch", "whisper", "images")
WORKLOADS = {  # each with the module of races/ that holds it. All but the races yield the lines of a report
    **dict.fromkeys(RACES, "workloads"),
    **dict.fromkeys(("all-problems", "chunks", "compilation", "first-run", "four-modes", "scale"), "studies"),
    **dict.fromkeys(("cost-model", "simulation"), "estimates"),
    "spec-bench": "drafting",
    "llama-cpp": "llama_cpp",
    "gpu-report": "gpu_report",
}
NEED_TEXT = ("stops", "code-edit", "code-edit-batch", "whisper", "images", "spec-bench", "llama-cpp")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    names = f"{', '.join(WORKLOADS)}; or all, for the first {len(RACES)}"
    parser.add_argument("workloads", nargs="*", metavar="WORKLOAD", help=f"{names} (default: word-problems one-row)")
    parser.add_argument("--data", type=Path, help="a file of the data that a workload needs, or a folder of them")
    parser.add_argument("--model", help="a Hub name or a folder (default: each workload's own)")
    parser.add_argument("--draft", help="the draft model, for the workloads that have one")
    parser.add_argument("--gguf", type=Path, help="for llama-cpp: the same model as a GGUF file in float16")
    parser.add_argument("--random", choices=("llama-2-7b", "llama-1b", "tiny"), help="a random model: no downloads")
    parser.add_argument("--rows", type=positive, help="how many prompts (default: each workload's own)")
    parser.add_argument("--repeats", type=positive, default=3, help="timed rounds after tuning (default: 3)")
    add_device_flags(parser)


def main(options: argparse.Namespace) -> int:
    names = _workloads(options)

    import transformers

    from labkit.cli.races.inputs import Inputs
    from labkit.foundation.models.loading import pick_device
    from labkit.foundation.results import environment

    transformers.logging.set_verbosity_error()
    o, status = options, 0
    inputs = Inputs(o.model, o.draft, o.random, o.data, o.device, o.dtype, o.rows, o.repeats, o.gguf)
    for name in names:
        print(f"\n== {name}", flush=True)
        workload = getattr(import_module(f"labkit.cli.races.{WORKLOADS[name]}"), name.replace("-", "_"))
        if name not in RACES:
            for line in workload(inputs):
                print(line, flush=True)
            continue
        for race in workload(inputs):
            race.run(o.repeats)
            print(race.report(), flush=True)
            if not race.agrees and race.model.dtype.itemsize >= 4:
                print("  THE TOKENS DIFFER, so these ratios do not compare like with like.")
                status = 1
    device = next((model.device for model in inputs.loaded.values()), pick_device(o.device))
    print("\n" + ", ".join(f"{key} {value}" for key, value in environment.describe(device).items()))
    return status


def _workloads(options: argparse.Namespace) -> list[str]:
    names = [each for name in options.workloads or ("word-problems", "one-row") for each in _expand(name, options)]
    if options.data and not options.data.exists():
        raise LabkitError(f"There is no file or folder {options.data}. Check --data.")
    if options.random and (options.model or set(names) & set(NEED_TEXT)):
        possible = ", ".join(name for name in WORKLOADS if name not in NEED_TEXT)
        raise LabkitError(f"--random stands in for --model, and has no tokenizer. It can run: {possible}.")
    return names


def _expand(name: str, options: argparse.Namespace) -> list[str]:
    if name == "all":
        left_out = NEED_TEXT if options.random else ("whisper", "images") if options.model else ()
        return [race for race in RACES if race not in left_out]
    if name not in WORKLOADS:
        raise unknown("workload", name, WORKLOADS)
    return [name]
