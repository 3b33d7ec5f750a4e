"""A sample of the census: the awkward types, and every twelfth of the rest."""

import re

import pytest
import transformers

from tests.support import census

PAGE = census.PAGE.read_text(encoding="utf-8").partition(census.MARK)[2]
IS_THE_DOCS_VERSION = f"transformers {transformers.__version__}," in PAGE
DOCUMENTED = {group: kinds.split(", ") for group, kinds in re.findall(r"(?m)^\| ([^|]+) \| \d+ \| ([^|]+) \|$", PAGE)}
# A word of the outcome under the defaults.
AWKWARD = {
    "modernbert-decoder": "exact, equal_length",
    "llama4_text": "exact, equal_length",
    "ministral3": "exact",
    "gemma3_text": "exact, packed",
    "deepseek_v3": "exact",
    "gpt_oss": "exact, padded",
    "gpt_neox_japanese": "exact",
    "falcon_h1": "exact, padded",
    "jamba": "exact, padded",
    "roberta": "numbers its positions",
    "xlnet": "is not causal",
    "openai-gpt": "no ordinary KV cache",
    "rwkv": "recurrent state",
}


@pytest.mark.parametrize("kind", sorted({*AWKWARD, *census.TYPES[::12]}))
def test_no_type_is_wrong_or_crashes(kind):
    outcomes = census.verdicts(kind)
    if not outcomes and kind not in AWKWARD:
        pytest.skip("it cannot be built at a tiny size")
    assert all(outcome.startswith(("exact", "refused")) for outcome in outcomes.values()), outcomes
    default = outcomes["defaults"]
    assert AWKWARD.get(kind, "") in default
    assert default.startswith("exact") or any(cause in default for cause in census.CAUSES)
    if IS_THE_DOCS_VERSION:
        assert kind in DOCUMENTED[census.group_of(default)]


def test_the_docs_count_every_type_and_no_fewer_are_exact():
    exact = sum(len(kinds) for group, kinds in DOCUMENTED.items() if group.startswith("exact"))
    assert exact >= 165 and f"| defaults | {exact} |" in PAGE
    if IS_THE_DOCS_VERSION:
        assert sorted(kind for kinds in DOCUMENTED.values() for kind in kinds) == sorted(census.TYPES)


def test_the_census_notices_a_wrong_run(monkeypatch):
    monkeypatch.setattr("labkit.foundation.request.probe.Probe.problem", lambda *_: None)
    monkeypatch.setattr("labkit.foundation.models.traits.unknown_lengths", lambda *_: {})
    assert census.verdicts("modernbert-decoder")["defaults"] == "WRONG"
