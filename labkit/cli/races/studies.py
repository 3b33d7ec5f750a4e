"""Studies of padding and prefixes, memory, scale, chunks, first runs and compilation. Each yields its report."""

import gc
import sys
import tempfile
import tracemalloc
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from statistics import median

import psutil

from labkit.bench.machine import peak_tensor_bytes
from labkit.cli.races import peers
from labkit.cli.races.inputs import Inputs
from labkit.cli.races.race import whole
from labkit.errors import LabkitError
from labkit.foundation.request.generate import generate
from labkit.foundation.results.run import Run
from labkit.foundation.timing import timed

MB = 1e6


def all_problems(inputs: Inputs) -> Iterator[str]:
    model, task = inputs.model(), inputs.word_problems()
    task = task.spread(inputs.rows or len(task))
    run = whole(generate(model, task.prompts, max_new_tokens=task.max_new_tokens, stop=task.stop))
    yield f"{task.describe()}; {model}"
    yield f"  {run.seconds:.1f} s, {len(run.trace)} passes, {run.trace.tokens_computed:,} tokens computed"
    if task.answers:
        yield f"  accuracy {task.score(run)}"
    yield f"  peak memory of this process, loading included: {_peak_process_bytes() / 1e9:.2f} GB"


def chunks(inputs: Inputs) -> Iterator[str]:
    model, prompts = inputs.model(), inputs.random_task(1, 0, (4096, 4096), 2).prompts
    yield f"One prompt of 4,096 random ids; {model}"
    yield "  chunk size   first token (s)   peak tensors (MB)   of which cache (MB)   same tokens"
    reference = whole(generate(model, prompts, max_new_tokens=2))
    for size in (32, 128, 512, 1024, 4096):
        work = partial(generate, model, prompts, max_new_tokens=2, chunk_size=size)
        run, peak = whole(work()), peak_tensor_bytes(work)
        seconds, cache = run.token_times()[0][0], run.trace.peak_cache_bytes
        yield f"  {size:10}{seconds:18.2f}{peak / MB:20.0f}{cache / MB:22.0f}   {run.compare(reference).same}"


def compilation(inputs: Inputs) -> Iterator[str]:
    model = inputs.model()
    work = partial(
        generate, model, inputs.random_task(1, 0, (40, 40), 64).prompts, max_new_tokens=64, eos_token_id=None
    )
    yield f"One row, 64 tokens, static cache; {model}"
    first = whole(work(compile=True))
    yield f"  the first decode pass, which compiles: {first.trace[1].seconds:.1f} s"
    variants: dict[str, dict[str, object]] = {
        "compile=True": {"compile": True},
        "the same layout and kernel, not compiled": {"layout": "padded", "kernel": "torch"},
        "labkit's default": {},
    }
    runs = [[whole(work(**options)) for options in variants.values()] for _ in range(3)]
    for name, repeats in zip(variants, zip(*runs, strict=True), strict=True):
        per_token = median(pass_.seconds for run in repeats for pass_ in run.trace[1:])
        yield f"  {name}: {per_token * 1e3:.1f} ms a token; same tokens: {repeats[0].compare(first).same}"


def first_run(inputs: Inputs) -> Iterator[str]:
    """A learner's run is seldom a repeat, and a GPU may plan or compile for each shape that it has not seen."""
    model, shapes = inputs.model(), ((3, 37), (7, 61), (5, 113), (11, 29))
    yield f"First runs; {model}"
    settings = peers.greedy(model, 8, eos=False)
    contenders: dict[str, Callable[[peers.Tokens], peers.Tokens]] = {
        "labkit": lambda prompts: whole(generate(model, prompts, max_new_tokens=8, eos_token_id=None)).token_ids,
        "generate()": lambda prompts: peers.generate(model, prompts, len(prompts), **settings),
    }

    def once(name: str, rows: int, longest: int) -> tuple[float, peers.Tokens]:
        prompts = inputs.random_task(rows, 0, (longest // 2, longest), 8).prompts
        return timed(partial(contenders[name], prompts), model.device)

    seconds, tokens = {}, {}
    for name in contenders:
        opening = once(name, 2, 8)[0]
        first, again = ([once(name, *shape) for shape in shapes] for _ in range(2))
        seconds[name], tokens[name] = sum(each for each, _ in first), [own for _, own in first]
        repeat = sum(each for each, _ in again)
        yield f"  {name:11} its first call {opening:.2f} s; four new shapes {seconds[name]:.2f} s, again {repeat:.2f} s"
    ratio, same = seconds["generate()"] / seconds["labkit"], tokens["generate()"] == tokens["labkit"]
    yield f"  On new shapes, generate() takes {ratio:.2f} times labkit's time; same tokens: {same}"


def scale(inputs: Inputs) -> Iterator[str]:
    model, rows = inputs.model(), inputs.rows or 8
    yield f"Ten times the size, against {rows} prompts of 48 random ids and 16 new tokens; {model}"
    yield "  ten times the     passes   tokens   keys read   seconds   peak tensors   Python objects   saved file"
    sizes = {"": (rows, 48, 16), "prompts": (10 * rows, 48, 16), "prompt length": (rows, 480, 16)}
    # A model's first run also builds what later ones reuse, such as the kernels, and that would count as its peak.
    whole(generate(model, inputs.random_task(rows, 0, (48, 48), 2).prompts, max_new_tokens=2))
    base: list[float] = []
    for name, (count, length, new_tokens) in (sizes | {"output length": (rows, 48, 160)}).items():
        prompts = inputs.random_task(count, 0, (length, length), new_tokens).prompts
        figures = _cost(partial(generate, model, prompts, max_new_tokens=new_tokens, eos_token_id=None))
        base = base or figures
        if name:
            cells = zip(figures, base, (9, 8, 11, 9, 14, 16, 12), strict=True)
            yield f"  {name:14}" + "".join(f"{now / then:{width}.1f}x" for now, then, width in cells)
    process, held = psutil.Process(), []
    prompts = inputs.random_task(4, 16, (4, 24), 4).prompts
    for number in range(200):
        whole(generate(model, prompts[: 1 + number % 4], max_new_tokens=2))
        held.append(process.memory_info().rss)
    yield f"  200 runs: the process holds {held[19] / MB:.0f} MB after 20 and {held[-1] / MB:.0f} MB after 200"


def _cost(work: partial[Run]) -> list[float]:
    peak = peak_tensor_bytes(work)  # also the warm-up
    run = whole(work())
    keys = sum(feed.count * (feed.start + feed.end + 1) / 2 for feed in run.trace.feeds())
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "run.json"
        run.labels = {}
        run.save(path)
        gc.collect()
        tracemalloc.start()
        loaded = Run.load(path)
        objects = tracemalloc.get_traced_memory()[0]
        tracemalloc.stop()
        trace = loaded.trace
        return [len(trace), trace.tokens_computed, keys, run.seconds, peak, objects, path.stat().st_size]


def _peak_process_bytes() -> int:
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


MODES = {
    "neither": dict(layout="equal_length", share_prefix=False),
    "padding": dict(layout="padded", share_prefix=False),
    "prefix": dict(layout="equal_length", share_prefix=True),
    "both": dict(layout="gap", share_prefix=True),
}


def four_modes(inputs: Inputs) -> Iterator[str]:
    model, task = inputs.model(), inputs.word_problems().spread(inputs.rows or 300)
    yield f"{task.describe()}; {model}"
    yield "  mode      seconds   passes    tokens   same tokens   accuracy"
    runs: list[Run] = []
    for name, mode in MODES.items():
        run = whole(generate(model, task.prompts, **task.options, **mode))
        runs.append(run)
        same = f"{run.compare(runs[0]).agreeing}/{len(task)}"
        work = f"{run.seconds:9.1f}{len(run.trace):9,}{run.trace.tokens_computed:10,}"
        yield f"  {name:8}{work}{same:>14}   {task.score(run) if task.answers else 'no answers'}"
    # In 16 bits, rounding alone can change a token.
    if model.dtype.itemsize >= 4 and any(run.token_ids != runs[0].token_ids for run in runs):
        raise LabkitError("The modes gave different tokens, which in float32 they must not.")
