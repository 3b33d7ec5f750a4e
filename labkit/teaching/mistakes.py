"""Switch a mistake on, and see what it does: the wrong cells, the tokens, the drift and the accuracy."""

from dataclasses import dataclass
from types import MappingProxyType
from typing import Any

from labkit.data.task import Task
from labkit.errors import LabkitError, unknown
from labkit.foundation.models import traits
from labkit.foundation.models.model import Model
from labkit.foundation.options import parse
from labkit.foundation.request.generate import generate, run_job
from labkit.foundation.request.job import Job
from labkit.foundation.results.run import Run
from labkit.plots.audit import Foreign, audit
from labkit.teaching import faults

MISTAKES = MappingProxyType(
    {
        "no_mask": faults.NoMask,
        "right_padding": faults.RightPadding,
        "positions_count_pads": faults.PositionsCountPads,
        "positions_restart": faults.PositionsRestart,
        "mutated_prefix": faults.MutatedPrefix,
        "gap_under_window": faults.GapUnderWindow,
        "stale_drafts": faults.StaleDrafts,
        "unprocessed_bonus": faults.UnprocessedBonus,
        "stop_together": faults.StopTogether,
    }
)


@dataclass(repr=False)
class Outcome:
    """A run with a mistake, beside the same run without it."""

    mistake: type[faults.Faulty]
    task: Task
    run: Run
    reference: Run
    foreign: Foreign

    @property
    def first_wrong_pass(self) -> int | None:
        passes = ((number, pass_) for number, pass_ in enumerate(self.run.trace) if pass_.model == "target")
        wrong = (n for n, pass_ in passes if any(audit(pass_, i, self.foreign) for i in range(len(pass_.feeds))))
        return next(wrong, None)

    def __repr__(self) -> str:
        comparison = self.run.compare(self.reference)
        lines = [f"{self.mistake.title}, on {self.run.environment['model']}: {comparison}"]
        for row in [row for row, text in enumerate(self.run.texts) if text != self.reference.texts[row]][:2]:
            lines.append(f"  row {row}: {self.run.texts[row]!r} instead of {self.reference.texts[row]!r}")
        if self.task.answers:
            lines.append(f"  accuracy with the mistake: {self.task.score(self.run)}")
            lines.append(f"  accuracy without it:       {self.task.score(self.reference)}")
        return "\n".join(lines)


def make_mistake(name: str, model: Model, task: Task, **options: Any) -> Outcome:
    """Run `task` with and without the mistake. Both use the options that the mistake needs, and then `options`."""
    if name not in MISTAKES:
        raise unknown("mistake", name, MISTAKES)
    mistake = MISTAKES[name]
    if "draft_schedule" in mistake.needs and "draft" not in options:
        raise LabkitError(f"{name} is a mistake of speculation. Give a draft.")
    if name == "gap_under_window" and not model.window:
        raise LabkitError(f"{model.name} has no sliding window. Use labkit.teaching.variants.with_window.")
    if fixed := [key for key in ("layout", "cache", "num_beams") if key in options]:
        raise LabkitError(f"The mistake chooses its own {fixed[0]}. Leave it out.")
    settings = task.options | mistake.needs | options
    reference = generate(model, task.prompts, **settings)
    limit = traits.context_limit(model.config)[0]
    if name == "mutated_prefix" and limit and reference.trace.tokens_computed > limit:
        raise LabkitError(f"With this mistake the rows pile up past the context of {limit} tokens. Use fewer rows.")
    engines: list[faults.Faulty] = []

    def make_engine(job: Job) -> faults.Faulty:
        engines.append(mistake(job))
        return engines[0]

    run = run_job(model, task.prompts, parse(settings), make_engine)
    run.settings["layout"] = engines[0].job.plan.backend.layout
    return Outcome(mistake, task, run, reference, dict(engines[0].foreign))
