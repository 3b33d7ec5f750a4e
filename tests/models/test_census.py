"""A sample of the census: the awkward types, and every twelfth of the rest."""

import pytest

from tests.support import census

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


def test_the_census_notices_a_wrong_run(monkeypatch):
    monkeypatch.setattr("labkit.foundation.request.probe.Probe.problem", lambda *_: None)
    monkeypatch.setattr("labkit.foundation.models.traits.unknown_lengths", lambda _: {})
    assert census.verdicts("modernbert-decoder")["defaults"] == "WRONG"
