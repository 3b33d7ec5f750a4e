"""Programs and notebooks that were written for an earlier release keep working."""

import json
import subprocess
import sys
from functools import reduce
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace

import pytest

import labkit
from tests.tiny import tiny, with_prefix

FIXTURES = Path(__file__).parent / "fixtures"
NAMES = [
    line.split()
    for line in (FIXTURES / "released-names.txt").read_text(encoding="utf-8").splitlines()
    if line[0] != "#"
]
SEEDED = {
    "sampled": dict(temperature=1.0),
    "filtered": dict(temperature=[0.7, 0, 1.5, 1], top_k=20, top_p=0.9, repetition_penalty=1.2, layout="padded"),
    "lookup": dict(temperature=0.3, draft="lookup"),
    "draft model": dict(temperature=1.0, draft="model", draft_tokens=3, chunk_size=4),
    "heuristic": dict(temperature=1.0, draft="model", max_rows=2, cache="paged"),
}


def seeded_tokens(options):
    options = options | ({"draft": tiny("llama", 1)} if options.get("draft") == "model" else {})
    prompts = with_prefix(6, 2, 7, 3)
    return labkit.generate(tiny(), [*prompts, prompts[0]], max_new_tokens=20, seed=3, **options).token_ids


@pytest.mark.parametrize("name", SEEDED)
@pytest.mark.parametrize("tuned_for", ["cpu", "gpu"])
def test_seeded_runs_keep_their_tokens(name, tuned_for):
    """The fixture was written by the first release. Never regenerate it."""
    released = json.loads((FIXTURES / "seeded-tokens.json").read_bytes())[name]
    assert seeded_tokens(SEEDED[name] | {"tuned_for": tuned_for}) == released


@pytest.mark.parametrize("line", NAMES, ids=lambda line: line[0])
def test_every_released_name_can_be_imported(line):
    for name in line[1:]:
        found = reduce(getattr, name.split("."), import_module(line[0]))
        assert callable(found) or isinstance(found, property) or name == "CATALOGUE"


def test_a_moved_module_is_the_same_module_in_a_fresh_process():
    code = (
        "import labkit.data.task as old; from labkit.plots.style import Picture; from labkit import plots, Run;"
        "import labkit.lab.data.task as new, labkit.lab.plots.style as style, labkit.results.run;"
        "assert old is new and Picture is style.Picture and plots.draw_bars and labkit.results.run.Run is Run;"
        "assert new.__name__ == new.__spec__.name == 'labkit.lab.data.task'"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
    with pytest.raises(ModuleNotFoundError):
        import_module("labkit.data.nothing")


def test_the_released_functions_take_their_old_arguments():
    from labkit.engine.options import Options
    from labkit.engine.scheduler import chunk
    from labkit.engine.sharing import shared_length
    from labkit.passes.rectangle import place_pads
    from labkit.results.trace import Feed, Pass

    assert chunk(unfed=3, options=Options(chunk_size=4, chunk_remainder="single")) == 1
    assert shared_length(rows=[SimpleNamespace(tokens=[1, 2, 3]), SimpleNamespace(tokens=[1, 2])]) == 1
    step = Pass([Feed(0, [5, 6, 7], 3, 1, 2), Feed(1, [5, 8], 2, 1, 1)], "gap")
    place_pads(step, prefix_length=1, min_columns=0)
    assert step.attention_mask == [[1, 1, 1], [1, 0, 1]]
