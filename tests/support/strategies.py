"""Hypothesis strategies for prompts and for combinations of options."""

from hypothesis import strategies as st

from labkit.foundation.kernels.routines import available
from tests.support.tiny import (
    VOCAB,
)


@st.composite
def switches(draw):
    options = {
        "layout": draw(st.sampled_from([None, "equal_length", "padded", "gap", "packed"])),
        "cache": draw(st.sampled_from([None, "none", "dynamic", "static", "paged", "sliding"])),
        "drop_finished": draw(st.booleans()),
        "continuous": draw(st.booleans()),
        "sort": draw(st.booleans()),
        "max_rows": draw(st.sampled_from([None, 1, 2, 3])),
        "token_budget": draw(st.sampled_from([None, 40])),
        "pass_tokens": draw(st.sampled_from([None, 6])),
        "block_size": draw(st.integers(1, 5)),
        "eos_token_id": draw(st.lists(st.integers(0, VOCAB - 1), max_size=6)),
        "draft": draw(st.sampled_from([None, "lookup", "self", "other"])),
        "order": draw(st.sampled_from([None, "shortest_first", "longest_prefix_first"])),
        "kernel": draw(st.sampled_from(["auto", "stacked", *{"native"}.intersection(available())])),
        "tuned_for": draw(st.sampled_from(["cpu", "gpu"])),
    }
    if options["cache"] != "none":
        options["share_prefix"] = draw(st.booleans())
        options["chunk_size"] = draw(st.sampled_from([None, 1, 3, 8]))
        options["chunk_remainder"] = draw(st.sampled_from(["short", "single"]))
    if options["draft"]:
        options["draft_tokens"] = draw(st.integers(1, 4))
        options["draft_schedule"] = draw(st.sampled_from(["constant", "heuristic", "adaptive"]))
    return options


tokens = st.lists(st.integers(0, 5), max_size=8)  # few different ids, so that prompts share by chance
rows = st.lists(st.tuples(tokens, st.integers(0, VOCAB - 1), st.integers(0, 8)), min_size=1, max_size=5)
