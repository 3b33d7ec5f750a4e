"""Loads for the simulator: made up, read from a trace, and changed."""

import json

import pytest

import labkit
from labkit import LabkitError
from labkit.simulation import Load, chat_load, read_load


@pytest.fixture
def read(tmp_path):
    def read(text, name="load.csv", **options):
        (tmp_path / name).write_text(text, encoding="utf-8")
        return read_load(tmp_path / name, **options)

    return read


def test_azures_trace_keeps_its_arrival_times(shared_data):
    published, prepared = (
        read_load(shared_data / "traces/azure.csv"),
        read_load(shared_data / "azure-conversations.csv"),
    )
    assert published.lengths == prepared.lengths[:300]
    assert published.arrivals == pytest.approx(prepared.arrivals[:300], abs=1e-5)
    assert labkit.simulate("llama-3-8b", shared_data / "traces/azure.csv").latency().ttft_median < 0.2


def test_mooncakes_trace_is_in_milliseconds_and_shares_its_blocks(shared_data):
    path = shared_data / "traces/mooncake.jsonl"
    records, load = [json.loads(line) for line in path.read_bytes().splitlines()], read_load(path)
    assert load.arrivals == pytest.approx([record["timestamp"] / 1000 for record in records])
    assert read_load(path, blocks_column="").arrivals == load.arrivals
    run = labkit.simulate("llama-3.2-1b", load, hardware="H200", max_new_tokens=1)
    blocks = {n: min(512, r["input_length"] - 512 * at) for r in records for at, n in enumerate(r["hash_ids"])}
    assert sum(blocks.values()) <= run.trace.tokens_computed <= sum(blocks.values()) + len(records)
    assert run.trace.tokens_computed < 0.96 * sum(prompt for prompt, _ in load.lengths)


def test_an_untidy_file(tmp_path):
    path = tmp_path / "load.csv"
    path.write_text("A trace\n\nArrived At;ContextTokens;GeneratedTokens\n10,5;1.200;7\n12;30;2\n", encoding="utf-16")
    assert (read_load(path).lengths, read_load(path).arrivals) == ([(1200, 7), (30, 2)], [0, 1.5])


@pytest.mark.parametrize(
    ("first", "second", "gap"),
    [
        ("2023-11-16 18:15:46.6805900", "2023-11-16 18:15:48.1805900", 1.5),
        ("2024-05-10T23:59:59Z", "2024-05-11T02:00:01.5+02:00", 2.5),
        ("11/1/2023 11:59:00 PM", "11/2/2023 12:01:00 AM", 120),
        ("01.11.2023 23:59:00", "02.11.2023 00:01:00", 120),
        ("12/11/2023 23:59", "13/11/2023 00:01", 120),
        ("18:15:46", "18:15:50", 4),
        ("1700000000", "1700000002", 2),
        ("1700000000000", "1700000002500", 2.5),
    ],
)
def test_arrival_times(read, first, second, gap):
    load = read(f"timestamp,prompt_tokens,new_tokens\n{second},5,6\n{first},7,8\n")
    assert load.arrivals == pytest.approx([gap, 0])


def test_columns_and_units_can_be_named_and_failed_requests_are_left_out(read):
    text = "t_ms,in,out\n0,9,0\n100,5,6\n200,0,0\n350,7,8\n"
    load = read(text, prompt_column="in", reply_column="out", arrival_column="t_ms", arrival_unit="ms")
    assert (load.lengths, load.arrivals) == ([(5, 6), (7, 8)], [0, 0.25]) and "left out 2 that failed" in repr(load)
    at_once = read(text, prompt_column="in", reply_column="out", arrival_column="")
    assert at_once.arrivals == [0, 0] and any(
        "all arrive at once" in n for n in labkit.simulate("llama-3-8b", at_once).notes
    )


def test_the_size_of_a_block_is_found_or_given(read):
    text = 'input_length,output_length,hash_ids\n40,1,"[1, 2, 3]"\n70,1,"[1, 2, 4, 5, 6]"\n'
    assert labkit.simulate("llama-3-8b", read(text)).trace.tokens_computed == 40 + 70 - 32
    assert labkit.simulate("llama-3-8b", read(text, blocks_column="")).trace.tokens_computed == 40 + 70
    with pytest.raises(LabkitError, match="line 2.*not one for each 64"):
        read(text, block_size=64)


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("prompt_tokens,new_tokens\n5,many\n", {}, "line 2: new_tokens is 'many'"),
        ("prompt_tokens,new_tokens\n5,-1\n", {}, "line 2: new_tokens is '-1'"),
        ("prompt_tokens,new_tokens\n5,0\n", {}, "no requests"),
        ("in,out\n5,6\n", {}, "prompt_column"),
        ("prompt_tokens,out\n5,6\n", {}, "only 'prompt_tokens', 'out'. Name it with reply_column"),
        ("sent_at,prompt_tokens,new_tokens\n1,5,6\n", {}, "may have arrival times, in 'sent_at'.*arrival_column"),
        ("arrival,prompt_tokens,new_tokens\n1,5,6\nsoon,5,6\n", {}, "line 3: arrival is 'soon'"),
        ("arrival,prompt_tokens,new_tokens\n10:00,5,6\n,5,6\n", {}, "line 3: arrival is ''"),
        ("arrival;prompt_tokens;new_tokens\n1.500;5;6\n", {}, "decimals or thousands.* decimal"),
        ("arrival,prompt_tokens,new_tokens\n1,5,6\n", {"arrival_unit": "days"}, "Unknown arrival_unit"),
        ("prompt_tokens,new_tokens\n5,6\n", {"colour": 1}, "Unknown option"),
    ],
)
def test_refusals_give_advice_that_read_load_can_follow(read, text, options, message):
    with pytest.raises(LabkitError, match=message) as refusal:
        read(text, **options)
    assert "--" not in str(refusal.value)


def test_a_system_prompt_is_added_to_each_prompt_and_computed_once():
    load = Load([(374, 2), (90, 2), (7000, 2)], [0, 1, 2]).behind(1500).within(8192)
    assert (load.lengths, load.arrivals) == ([(1874, 2), (1590, 2)], [0, 1]) and "left out 1" in repr(load)
    shared, unshared = (labkit.simulate("llama-3-8b", load, share_prefix=share) for share in (None, False))
    assert (shared.trace.tokens_computed, unshared.trace.tokens_computed) == (1500 + 466, 3000 + 466)


def test_poisson_arrivals():
    arrivals = chat_load(2000).at(4).arrivals
    assert arrivals[-1] == pytest.approx(500, rel=0.1) and arrivals == sorted(arrivals)


@pytest.mark.parametrize(
    "attempt",
    [lambda: chat_load(10**9), lambda: chat_load("9"), lambda: chat_load(3).take(1.5), lambda: chat_load(3).behind(-1)],
)
def test_impossible_sizes_are_refused_at_once(attempt):
    with pytest.raises(LabkitError, match="must be a whole number"):
        attempt()
