"""`labkit.generate`: set up, run the loop, and gather the result."""

import time
import warnings
from collections.abc import Callable
from typing import Any

import torch

from labkit.devices import is_out_of_memory, synchronize
from labkit.engine.beams import BeamEngine
from labkit.engine.loop import Engine
from labkit.engine.options import parse
from labkit.engine.setup import Setup
from labkit.errors import LabkitError
from labkit.models.model import Model
from labkit.results import environment
from labkit.results.run import Run


def generate(model: Model, prompts: Any, **options: Any) -> Run:
    """Continue each prompt: a string, a chat, a list of token ids or, for Whisper, audio.

    With no options this takes the fastest path that is exact for the model. `labkit.engine.options.Options`
    lists the options, and docs/reference.md explains them. An interrupt ends the run early and returns it, with
    the finish reason "interrupted" on the rows that were not done.
    """
    parsed = parse(options)
    kind = BeamEngine if parsed.num_beams > 1 else Engine
    return run_engine(lambda: kind(Setup(model, prompts, parsed)))


def run_engine(make_engine: Callable[[], Engine]) -> Run:
    try:
        with torch.inference_mode():
            return _run(make_engine())
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            if type(error).__module__.startswith(("torch._dynamo", "torch._inductor")):
                raise LabkitError(
                    f"torch.compile failed ({' '.join(str(error).splitlines()[:2])}). On a CPU it needs a C++ compiler,"
                    " and torch installed in a path without spaces. Or leave out compile."
                ) from error
            raise
    # Raised out here, so that no traceback keeps the failed run's tensors alive.
    torch.cuda.empty_cache()
    raise LabkitError(
        "Out of memory. Lower max_rows or token_budget; for long prompts, set chunk_size; or lower max_new_tokens."
    )


def _run(engine: Engine) -> Run:
    setup, recorder = engine.setup, engine.recorder
    synchronize(setup.model.device)
    recorder.began = time.perf_counter()
    try:
        engine.run()
    except KeyboardInterrupt:
        for row in setup.rows:
            if row.finish_reason is None:
                row.finish("interrupted")
        warnings.warn(f"Interrupted: {engine.done} of {len(setup.rows)} rows had finished.", stacklevel=4)
    seconds, rows, model = recorder.now(), setup.rows, setup.model
    return Run(
        texts=[row.text.text for row in rows],
        token_ids=[row.output for row in rows],
        finish_reasons=[str(row.finish_reason) for row in rows],
        logprobs=[row.logprobs for row in rows],
        prompt_ids=[row.tokens[: row.prompt_length] if model._hears else setup.inputs[row.index] for row in rows],
        arrivals=[row.arrival for row in rows],
        beams=[
            [{"text": b.text.text, "token_ids": b.output, "score": b.score, "reason": b.finish_reason} for b in beams]
            for beams in setup.beams
        ],
        trace=recorder.trace,
        seconds=seconds,
        settings=setup.options.described() | {"kernels": setup.runner.kernels},
        lossy=setup.remarks.lossy,
        notes=setup.remarks.notes,
        environment=environment.describe(model.device)
        | {"model": model.name, "dtype": str(model.dtype).removeprefix("torch."), "attention": model.attention},
        labels=_labels(setup),
    )


def _labels(setup: Setup) -> dict[int, str]:
    if (tokenizer := setup.model.tokenizer) is None:
        return {}
    ids = {token for row in setup.rows for token in row.tokens} | {setup.model._pad_id}
    for step in setup.recorder.trace:
        for feed in step.feeds:
            ids.update(feed.tokens(feed.start))
    return {token: tokenizer.decode([token], clean_up_tokenization_spaces=False) for token in sorted(ids)}
