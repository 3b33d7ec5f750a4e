"""Programs that follow the released manual keep working."""

import json
from pathlib import Path
from pkgutil import resolve_name

import pytest

import labkit
from tests.support.tiny import tiny, with_prefix

FIXTURES = Path(__file__).parents[1] / "fixtures"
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


def test_every_name_that_the_manual_and_the_lessons_showed_is_at_its_path():
    lines = (FIXTURES / "released-names.txt").read_text(encoding="utf-8").splitlines()
    names = [name for line in lines if not line.startswith("#") for name in line.split()]
    assert len(names) > 100
    for name in names:
        owner, _, last = name.rpartition(".")
        if last not in getattr(resolve_name(owner), "__annotations__", ()):
            resolve_name(name)
