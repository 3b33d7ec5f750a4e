"""Each lesson's claim, held to the counts that it prints. nbval holds those counts to what the real model does."""

import json
import re
from ast import literal_eval
from itertools import pairwise

import pytest

from labkit.foundation.files import notebook_paths


def printed(lesson):
    (path,) = [path for path in notebook_paths() if int(path.name[:2]) == lesson]
    cells = json.loads(path.read_text(encoding="utf-8"))["cells"]
    return "\n".join("".join(output.get("text", "")) for cell in cells for output in cell.get("outputs", []))


def tables(lesson):
    """What `print_counts` printed: {run: {column: count}} for each table. Every exact run must keep its tokens."""
    found, columns = [], None
    for line in printed(lesson).splitlines():
        name, *cells = re.split(r"\s{3,}", line)
        if not name and {"passes", "target passes"} & {*cells}:
            columns = cells
            found.append({})
        elif columns and len(cells) == len(columns):
            row = dict(zip(columns, cells, strict=True))
            if not name.endswith("(estimated)"):  # a simulation has no tokens
                agreeing, rows = row.pop("same tokens").split("/")
                assert agreeing == rows != "0"
            found[-1][name] = {column: int(cell.replace(",", "")) for column, cell in row.items()}
        else:
            columns = None
    return found


def column(table, name):
    return [row[name] for row in table.values()]


def after(lesson, words):
    return re.search(rf"{re.escape(words)}(.*)", printed(lesson))[1].strip()


def falls(values):
    return all(earlier > later for earlier, later in pairwise(values))


def test_0_the_techniques_stack():
    first, *_, last = tables(0)[0].values()
    assert last["tokens"] * 5 < first["tokens"] and last["passes"] * 3 < first["passes"]


def test_1_the_cache_feeds_far_fewer_tokens():
    off, on = column(tables(1)[0], "tokens")
    assert off > 10 * on


def test_2_a_batch_trades_passes_for_pads_and_sorting_saves_pads():
    runs = tables(2)[0]
    assert runs["one padded batch"]["passes"] * 5 < runs["equal lengths"]["passes"] < runs["one at a time"]["passes"]
    assert falls([runs[name]["pads"] for name in ("one padded batch", "budget 300, unsorted", "budget 300, sorted")])


def test_3_sharing_removes_tokens_padding_passes_and_packing_both():
    neither, padding, prefix, both, packed = tables(3)[0].values()
    assert 2 * prefix["tokens"] < neither["tokens"] < padding["tokens"] and 4 * padding["passes"] < neither["passes"]
    assert (packed["tokens"], packed["passes"], packed["pads"]) == (prefix["tokens"], both["passes"], 0)


def test_4_smaller_chunks_make_smaller_passes_and_more_of_them():
    runs = tables(4)[0]
    assert falls(column(runs, "largest pass")) and falls(column(runs, "passes")[::-1])
    assert len(set(column(runs, "cache MB"))) == 1


def test_5_under_one_limit_paging_runs_more_rows_in_half_the_passes():
    static, paged, dynamic = tables(5)[0].values()
    assert min(paged["rows at once"], dynamic["rows at once"]) >= 3 * static["rows at once"]
    assert 2 * paged["passes"] <= static["passes"] and max(column(tables(5)[0], "cache MB")) <= 15


def test_6_context_moves_the_knee_left_and_sixteen_short_rows_are_nearly_free():
    knees = [int(rows) for rows in re.findall(r"knee is at an estimated +(\d+)", printed(6))]
    assert len(knees) == 3 and falls(knees) and knees[0] > 10 * knees[-1]
    assert float(after(6, "published 1.10, estimated")) == pytest.approx(1.10, abs=0.05)


def test_7_dropping_saves_tokens_and_continuous_batching_passes_if_the_rows_are_uneven():
    together, dropping, continuous = tables(7)[0].values()
    assert 1.5 * dropping["tokens"] < together["tokens"] and dropping["passes"] == together["passes"]
    assert 1.5 * continuous["passes"] < dropping["passes"] and continuous["wasted"] == dropping["wasted"] == 0
    gains = literal_eval(after(7, "long replies:"))
    assert gains[0] == gains[100] == 1 and gains[25] > 2 and falls([gains[share] for share in (25, 50, 75, 100)])


def test_8_code_drafts_well_long_drafts_waste_more_and_a_poem_drafts_badly():
    by_k, edit, poem = tables(8)
    assert 3 * by_k["k = 4"]["target passes"] <= by_k["k = 0"]["target passes"]
    assert falls([run["accepted"] / run["drafted"] for run in list(by_k.values())[1:]])
    assert 2 * edit["lookup"]["target passes"] <= edit["no draft"]["target passes"]
    assert poem["lookup"]["target passes"] > 0.9 * poem["no draft"]["target passes"]
    assert 2 * poem["draft model"]["accepted"] < poem["draft model"]["drafted"]


def test_9_a_trained_draft_saves_passes_and_an_untrained_one_does_not():
    trained, untrained = tables(9)
    assert 3 * trained["constant"]["target passes"] < trained["no draft"]["target passes"]
    assert untrained["encoded once"]["target passes"] > 0.7 * untrained["no draft"]["target passes"]


def test_11_load_preemption_order_reuse_and_the_answer():
    by_rate, (roomy, tight) = tables(11)[0], tables(11)[1].values()
    assert falls(column(by_rate, "passes")) and falls(column(by_rate, "rows at once")[::-1])
    assert tight["preemptions"] > roomy["preemptions"] == 0 and tight["tokens"] > roomy["tokens"]
    fair, short = (list(map(float, pair)) for pair in re.findall(r"median +(\S+), 99th \w+ +(\S+)", printed(11)))
    assert short[0] < fair[0] and short[1] > fair[1]
    _, _, tea, _, tea_again, owls = map(int, re.findall(r"(\d+) computed", printed(11)))
    assert tea == tea_again < owls / 2
    assert falls(literal_eval(after(11, "Estimated requests a second:"))[::-1])


def test_12_the_gpu_path_has_one_attention_call_a_layer_and_one_wait_a_pass():
    calls = literal_eval("{'CPU path'" + after(12, "{'CPU path'"))
    assert calls["GPU path"] == [30] * 3 and falls(calls["CPU path"][::-1])
    assert after(12, "for 3 passes:") == "3" and 350 < int(after(12, "One decode pass:").split()[0]) < 1400
    assert len(tables(12)[0]) == 3
