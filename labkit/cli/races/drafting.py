"""What the default draft schedule gains over labkit's own plain decoding, on each kind of task in Spec-Bench."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch

from labkit.cli.races.inputs import Inputs
from labkit.data.task import Task
from labkit.errors import LabkitError
from labkit.foundation.models.model import Model
from labkit.foundation.models.names import CPU_MODEL
from labkit.foundation.options import parse
from labkit.foundation.request.generate import make_engine
from labkit.foundation.request.job import Job, make_job
from labkit.foundation.results.trace import Trace
from labkit.foundation.timing import timed

NEW_TOKENS = 256
KINDS = {  # Spec-Bench's six kinds by their categories, and then the code within the first
    "conversation": ("writing", "roleplay", "reasoning", "math", "coding", "extraction", "stem", "humanities"),
    "translation": ("translation",),
    "summaries": ("summarization",),
    "questions": ("qa",),
    "maths": ("math_reasoning",),
    "retrieval": ("rag",),
    "code": ("coding",),
}
# So many prompts that each kind is timed for about as long.
ROWS = {"conversation": 4, "translation": 20, "summaries": 2, "questions": 8, "maths": 6, "retrieval": 3, "code": 5}


@dataclass
class Tally:
    """What one contender has done."""

    seconds: float = 0.0
    token_ids: list[list[int]] = field(default_factory=list)
    trace: Trace = field(default_factory=Trace)

    def __add__(self, other: "Tally") -> "Tally":
        return Tally(self.seconds + other.seconds, self.token_ids + other.token_ids, Trace(self.trace + other.trace))


def spec_bench(inputs: Inputs) -> Iterator[str]:
    tasks = {kind: task.spread(inputs.rows or ROWS[kind]) for kind, task in read_kinds(inputs).items()}
    target, draft = inputs.target(), inputs.draft(CPU_MODEL)
    drafts = {"plain": None, "lookup": "lookup", "draft model": draft}
    _timed(target, [tasks["translation"].prompts[:1]], drafts)  # warms up
    yield f"Spec-Bench (Xia et al. 2024), first turns, up to {NEW_TOKENS} new tokens; {target}; draft {draft.name}"
    yield f"  {'':28}{'plain (s)':>10}{'lookup':>9}{'accepted':>14}{'draft model':>14}{'accepted':>14}   same tokens"
    tallies = {}
    for kind, task in tasks.items():
        tallies[kind] = _timed(target, [[prompt] for prompt in task.prompts], drafts)
        yield _line(f"{kind}, {len(task)} rows alone", tallies[kind])
    yield _line("code and maths together", {name: tallies["code"][name] + tallies["maths"][name] for name in drafts})
    mixed = [p for kind in ("conversation", "translation", "maths", "code") for p in tasks[kind].spread(2).prompts]
    for size in sorted({min(size, len(mixed)) for size in (2, 8)}):
        yield _line(f"a mixed batch of {size}", _timed(target, [Task("", mixed).spread(size).prompts], drafts))


def read_kinds(inputs: Inputs) -> dict[str, Task]:
    path = inputs.find("spec-bench*", "question.jsonl")
    if path is None:
        raise LabkitError("spec-bench needs Spec-Bench's question.jsonl. Give the file as --data.")
    try:
        rows = [json.loads(line) for line in path.read_bytes().splitlines() if line.strip()]
        prompts = {kind: [row["turns"][0] for row in rows if row["category"] in KINDS[kind]] for kind in KINDS}
    except (ValueError, LookupError, TypeError) as error:
        raise LabkitError(f"{path} is not Spec-Bench's question.jsonl ({error!r}).") from None
    if missing := [kind for kind in KINDS if not prompts[kind]]:
        raise LabkitError(f"{path} has no prompts for {', '.join(missing)}. Give Spec-Bench's question.jsonl.")
    return {kind: Task(kind, prompts[kind]).as_chats() for kind in KINDS}


def _timed(target: Model, batches: list[list[Any]], drafts: dict[str, Any]) -> dict[str, Tally]:
    tallies = {name: Tally() for name in drafts}
    for prompts in batches:
        with torch.inference_mode():
            asked = {name: parse({"max_new_tokens": NEW_TOKENS, "draft": draft}) for name, draft in drafts.items()}
            _in_step({name: make_job(target, prompts, options) for name, options in asked.items()}, tallies)
    return tallies


def _in_step(jobs: dict[str, Job], tallies: dict[str, Tally]) -> None:
    """Whoever has the fewest tokens takes the next step. So drift in the machine's speed hits all alike."""
    engines = {name: make_engine(job) for name, job in jobs.items()}
    while busy := [name for name, engine in engines.items() if engine.scheduler.has_work]:
        name = min(busy, key=lambda name: sum(len(row.output) for row in jobs[name].rows))
        tallies[name].seconds += timed(engines[name].step, jobs[name].model.device)[0]
    for name, job in jobs.items():
        tallies[name].token_ids += [row.output for row in job.rows]
        tallies[name].trace += engines[name].target.trace


def _line(title: str, tallies: dict[str, Tally]) -> str:
    plain = tallies["plain"]
    line = f"  {title:28}{plain.seconds:10.1f}"
    for name, width in (("lookup", 9), ("draft model", 14)):
        trace = tallies[name].trace
        line += f"{plain.seconds / tallies[name].seconds:{width}.2f}"
        line += f"{f'{trace.accepted_tokens} of {trace.drafted_tokens}':>14}"
    return f"{line}   {all(tally.token_ids == plain.token_ids for tally in tallies.values())}"
