"""`labkit.generate`: plan the job, build the loop's parts, run the loop and gather the result."""

import warnings
from collections.abc import Callable
from typing import Any

import torch

from labkit.errors import LabkitError
from labkit.foundation.kernels.choice import stored_bytes
from labkit.foundation.models import traits
from labkit.foundation.models.model import Model, spell
from labkit.foundation.options import Options, parse, takes_options
from labkit.foundation.request.exactness import why_no_token
from labkit.foundation.request.grammars import unmatched, unusable
from labkit.foundation.request.job import Job, make_job
from labkit.foundation.request.parts import make_parts
from labkit.foundation.request.reuse import noticing_edits
from labkit.foundation.results import environment
from labkit.foundation.results.run import Run
from labkit.foundation.results.trace import Trace
from labkit.foundation.timing import Outcome
from labkit.textbook.beams import BeamEngine
from labkit.textbook.constraints import MatcherFailed
from labkit.textbook.detokenizer import Detokenizer
from labkit.textbook.device import is_out_of_memory, synchronize
from labkit.textbook.loop import Engine, NoToken
from labkit.textbook.row import Row


@takes_options
def generate(model: Model, prompts: Any, **options: Any) -> Run:
    """Continue each prompt: a string, a chat, a list of token ids or, for Whisper, audio.

    With no options this takes the fastest path that is exact for the model. docs/reference.md has the details.
    An interrupt ends the run early and returns it, with the finish reason "interrupted" on the rows that were not done.
    """
    return run_job(model, prompts, parse(options), make_engine)


def make_engine(job: Job) -> Engine:
    if job.options.num_beams > 1:
        return BeamEngine(make_parts(job), job.options.num_beams, job.options.length_penalty)
    return Engine(make_parts(job))


def run_job(model: Model, prompts: Any, options: Options, make_engine: Callable[[Job], Engine]) -> Run:
    def work() -> Run:
        job = make_job(model, prompts, options)
        return _run(job, make_engine(job))

    return guarded(work)


def guarded(work: Callable[[], Outcome]) -> Outcome:
    """Do the engine's work, and name the failures that a caller can avoid."""
    try:
        with torch.inference_mode(), torch.autocast("cpu", enabled=False):
            return work()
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
        "Out of memory. Lower max_rows or token_budget, or set memory_limit; for long prompts, set chunk_size; "
        "or lower max_new_tokens."
    )


def _run(job: Job, engine: Engine) -> Run:
    model, clock = job.model, engine.target.clock
    with noticing_edits(job, engine):
        synchronize(model.device)
        clock.start()
        try:
            engine.run()
        except NoToken as error:
            raise why_no_token(model, error.args[0], engine.sampler) from None
        except MatcherFailed as error:
            raise unusable("json_schema or regex", error.args[0].index, error.args[1]) from None
        except KeyboardInterrupt:
            for row in set(engine.scheduler.running).intersection(job.rows):
                _make_whole(row)
        seconds, trace = clock.now(), Trace(engine.target.trace)
    best, beams = (engine.best, engine.finished) if isinstance(engine, BeamEngine) else ({}, {})
    rows = [best.get(row.index, row) for row in job.rows]
    if unfinished := [row for row in rows if row.finish_reason is None]:
        for row in unfinished:
            row.finish("interrupted")
        warnings.warn(f"Interrupted: {len(rows) - len(unfinished)} of {len(rows)} rows had finished.", stacklevel=4)
    if job.constraints:
        job.notes.extend(unmatched(model, job.options, job.constraints, rows))
    return Run(
        texts=[row.detokenizer.text for row in rows],
        token_ids=[row.output for row in rows],
        finish_reasons=[str(row.finish_reason) for row in rows],
        logprobs=[row.logprobs for row in rows],
        prompt_ids=[job.adapter.prompt_ids(prompt, row) for prompt, row in zip(job.prompts, rows, strict=True)],
        arrivals=[row.arrival for row in rows],
        beams=[[_describe(beam) for beam in beams.get(row.index, [])] for row in rows],
        trace=trace,
        seconds=seconds,
        settings=job.plan.settings(job.options),
        lossy=job.lossy,
        notes=job.notes,
        environment=environment.describe(model.device) | _describe_model(job),
        labels=_labels(model, rows, trace),
    )


def _make_whole(row: Row) -> None:
    """An interrupt can come between any two lines of `Row.append`. The output says how far it got."""
    del row.logprobs[len(row.output) :]
    row.detokenizer = Detokenizer(row.detokenizer.tokenizer, row.detokenizer.special_ids, row.detokenizer.stops)
    row.detokenizer.follow(row.tokens[: row.prompt_length])
    for token in row.output:
        row.detokenizer.add(token)
    if row.finish_reason:
        row.detokenizer.finish()


def _describe_model(job: Job) -> dict[str, Any]:
    model = job.model
    facts: dict[str, Any] = {"model": model.name, "dtype": str(model.dtype).removeprefix("torch.")}
    takes_positions = {"position_ids", "decoder_position_ids"} & model.arguments.keys() and not job.plan.backend.bare
    facts["keeps_keys"] = not model.is_recurrent or bool(traits.key_windows(model.config))
    facts |= {"weight_bytes": stored_bytes(model, job.plan.backend.kernels)}
    facts |= {"quantization": str(model.quantization)} if model.quantization else {}
    return facts | {"attention": model.attention, "takes_positions": bool(takes_positions)}


def _describe(beam: Row) -> dict[str, Any]:
    return {"text": beam.detokenizer.text, "token_ids": beam.output, "score": beam.score, "reason": beam.finish_reason}


def _labels(model: Model, rows: list[Row], trace: Trace) -> dict[int, str]:
    if (tokenizer := model.tokenizer) is None:
        return {}
    ids = {token for row in rows for token in row.tokens} | {model.pad_id}
    for pass_ in trace:
        for feed in pass_.feeds:
            ids.update(feed.tokens(feed.start))
    return {token: spell(tokenizer, token) for token in sorted(ids)}
