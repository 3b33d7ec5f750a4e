"""How good, and how quick, the simulator is. Each study yields the lines of its report."""

import csv
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch

from labkit.cli.races.inputs import Inputs
from labkit.data import builtin
from labkit.errors import LabkitError
from labkit.foundation.request.backend import Backend
from labkit.foundation.request.generate import generate
from labkit.foundation.timing import timed
from labkit.simulation import samples
from labkit.simulation.cost import Cost
from labkit.simulation.deployment import Deployment
from labkit.simulation.hardware import DEVICES
from labkit.simulation.load import chat_load
from labkit.simulation.planning import capacity
from labkit.simulation.shapes import find_shape
from labkit.simulation.simulate import simulate
from labkit.simulation.traces import read_load

MODELS = {
    "meta-llama/Llama-2-7b-hf": "llama-2-7b",
    "meta-llama/Llama-2-70b-hf": "llama-2-70b",
    "meta-llama/Meta-Llama-3-8B": "llama-3-8b",
    "mistralai/Mixtral-8x7B-v0.1": "mixtral-8x7b",
    "Qwen/Qwen2-7B": "qwen2-7b",
}
GPUS = {"Nvidia A100 GPU": "A100-40GB", "Nvidia H100 GPU": "H100", "Nvidia GH200 GPU": "GH200"}
# Where the search starts. The first constants are fitted on runs in 16 bits, and the last on those in FP8.
START = dict(bandwidth_reached=0.85, pass_seconds=3e-3, row_seconds=6e-5, token_seconds=1e-8, all_reduce_seconds=1e-5)
START_FP8 = dict(rounding_seconds=1e-5)


@dataclass(frozen=True)
class Measured:
    """A published run, with the work that the simulated scheduler does for it. No constant changes that work."""

    kind: str
    is_fitted: bool  # Llama-2-7B's are. FP8 was measured with one model only, so its shorter runs are
    cost: Cost
    seconds: float
    work: np.ndarray  # [parts of passes, 2]: the bytes read and the operations
    passes: int
    tokens: float  # fed in the average pass
    rows: float
    held: float  # the tokens that its rows hold

    def error(self, constants: dict[str, float]) -> float:
        own = replace(self.cost.hardware, **constants)  # type: ignore[arg-type]
        cost = replace(self.cost, hardware=own)
        working = (self.work * cost.timed(1, 1)).max(1).sum()
        # These two are linear, so the average pass stands for all.
        others = cost.all_reduces(self.tokens) + cost.overhead(self.rows, self.held)
        return (working + self.passes * others) / self.seconds - 1


def measured_runs(path: object) -> list[Measured]:
    """One of LLM-Inference-Bench's tables of vLLM runs."""
    with open(str(path), newline="", encoding="utf-8-sig") as file:
        try:
            return [_measured({name.lower(): cell for name, cell in row.items()}) for row in csv.DictReader(file)]
        except (KeyError, ValueError, AttributeError) as error:
            raise LabkitError(f"{path} is not a table of LLM-Inference-Bench's runs ({error!r}).") from None


def _measured(row: dict[str, str]) -> Measured:
    name, hardware, length = MODELS[row["model"]], DEVICES[GPUS[row["hardware"]]], int(row["input output length"])
    gpus, bits = int(row["num of hardware"]), 8 if "fp8" in row.get("kv_cache_dtype", "") else None
    trace = simulate(name, [(length, length)] * int(row["batch size"]), hardware=hardware, gpus=gpus, bits=bits).trace
    cost = Deployment(find_shape(name), None, hardware, gpus, bits, None).cost("target", Backend("packed", "paged"))

    class Counting(Cost):
        def timed(self, bytes_read: float, operations: float) -> tuple[float, float]:
            return bytes_read, operations

    counting = Counting(**vars(cost))
    work = np.array([part for pass_ in trace for part in counting.work(pass_)])
    kind = "FP8" if bits else "several GPUs" if gpus > 1 else "one GPU"
    is_fitted = length <= 256 if bits else name == "llama-2-7b"
    feeds = trace.feeds()
    averages = (total / len(trace) for total in (trace.tokens_computed, len(feeds), sum(feed.end for feed in feeds)))
    return Measured(kind, is_fitted, cost, float(row["latency"]), work, len(trace), *averages)


def fit(runs: list[Measured], best: dict[str, float]) -> dict[str, float]:
    """The constants with the least mean relative error, by trying smaller and smaller changes to each."""

    def loss(constants: dict[str, float]) -> float:
        return sum(abs(run.error(constants)) for run in runs)

    for change in (0.2, 0.1, 0.05, 0.02, 0.01):
        while True:
            tries = [best | {name: min(best[name] * (1 + sign * change), 1)} for name in best for sign in (1, -1)]
            better = min([best, *tries], key=loss)
            if better is best:
                break
            best = better
    return best


def errors(runs: list[Measured]) -> Iterator[str]:
    for start, is_fp8 in ((START, False), (START_FP8, True)):
        if fitted := [run for run in runs if run.is_fitted and run.cost.bits.is_fp8 == is_fp8]:
            yield "Fitted again: " + ", ".join(f"{name} {value:.3g}" for name, value in fit(fitted, start).items())
    groups = defaultdict(list)
    for run in runs:
        for part in ["fitted on"] if run.is_fitted else ["held out", f"held out, {run.cost.shape.name}"]:
            groups[f"{run.kind}, {part}"].append(abs(run.error({})))
    yield "The error of labkit's constants against the measured runs:"
    for name, found in sorted(groups.items()):
        middle, high = np.percentile(found, (50, 90))
        yield f"  {name}, {len(found)} runs: median {middle:.1%}, 90th percentile {high:.1%}, worst {max(found):.0%}"


def cost_model(inputs: Inputs) -> Iterator[str]:
    if inputs.data:
        paths: list[object] = [*sorted(inputs.data.glob("gpu-latencies*.csv"))] or [inputs.find("gpu-latencies*")]
        yield from errors([run for path in paths for run in measured_runs(path)])
    model = inputs.model()
    tasks = {"one row": inputs.random_task(1, 0, (40, 40), 48), "16 rows": inputs.random_task(16, 0, (20, 120), 24)}
    tasks["a long prompt"] = inputs.random_task(1, 0, (1500, 1500), 8)
    if model.tokenizer:
        tasks["a shared prefix"] = builtin.stock_questions(32)
    yield f"Real runs of {model}, priced for this machine:"
    for name, task in tasks.items():
        work = partial(generate, model, task.prompts, max_new_tokens=task.max_new_tokens, eos_token_id=None)
        real = sorted((work() for _ in range(3)), key=lambda run: run.seconds)[1]
        estimate = simulate(model, real, hardware="this machine").seconds
        error = estimate / real.seconds - 1
        yield f"  {name}: measured {real.seconds:.2f} s, estimated {estimate:.2f} s ({error:+.0%})"


def simulation(inputs: Inputs) -> Iterator[str]:
    load = read_load(str(inputs.find("azure*"))) if inputs.data else chat_load(1000).at(4.6)
    count, base = min(inputs.rows or 1000, len(load)), 0.0
    load = load.take(count)
    simulate("llama-3-8b", load.take(1))
    yield f"{load}; llama-3-8b on an A100-40GB"
    for times in (1, 10):
        arrivals = [n * load.arrivals[-1] + arrival for n in range(times) for arrival in load.arrivals]
        work = partial(simulate, "llama-3-8b", load.lengths * times, arrivals=arrivals)
        seconds, run = timed(work, torch.device("cpu"))
        base = base or seconds
        yield (
            f"  {count * times:,} requests: an estimated {run.seconds:,.0f} s of serving took {seconds:.1f} s, "
            f"{run.seconds / seconds:.0f} times faster; {seconds / base:.1f} times the first"
        )
    yield "capacity, for a p99 TTFT of 1 s and a p99 TPOT of 50 ms; and ten times the requests at its rate"
    servers: dict[str, dict[str, Any]] = {"llama-3-8b": {}, "llama-3-70b": {"hardware": "H100", "gpus": 4}}
    for model, server in servers.items():
        plan_for = partial(capacity, model, load, ttft=1, tpot=0.05, **server)
        seconds, plan = timed(plan_for, torch.device("cpu"))
        yield f"  {plan} That took {seconds:.0f} s."
        yield f"    with other seeds: {', '.join(f'{plan_for(seed=seed).rate:.3g}' for seed in (1, 2, 3))}"
        if plan.rate:
            lengths = samples.sample(load, 10 * count, seed=1).lengths
            yield f"    the long run: {simulate(model, lengths, rate=plan.rate, **server).latency()}"
