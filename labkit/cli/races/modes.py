"""The word-problem experiment: padding and a shared prefix, each off and on. It yields the lines of its report."""

from collections.abc import Iterator

from labkit.cli.races.inputs import Inputs
from labkit.cli.races.studies import whole
from labkit.errors import LabkitError
from labkit.foundation.request.generate import generate
from labkit.foundation.results.run import Run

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
