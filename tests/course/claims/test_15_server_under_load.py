"""What lesson 15 claims, held to its saved estimates, which are the same on every machine."""

import math
import re

import pytest

import labkit
from labkit import Decision
from labkit.simulation import chat_load
from labkit.textbook.policy import first_come_first_served
from tests.support.lessons import after, column, defined_in, falls, printed, tables

SLO = {"ttft": 2.0, "tpot": 0.06}


def figures(name):
    """The numbers of the table's line with that name."""
    return [float(cell.replace(",", "")) for cell in after(15, f"\n{name}   ").split() if cell[0].isdigit()]


def test_the_ttft_hardly_moves_at_first_and_climbs_steeply_at_the_end():
    runs = {rate: labkit.simulate("llama-3-8b", chat_load(240), rate=rate) for rate in (1, 2, 8, 16)}
    (table,) = tables(15)
    assert all(table[f"rate {rate} (estimated)"]["passes"] == len(run.trace) for rate, run in runs.items())
    assert falls(column(table, "passes"))
    ttft = {rate: run.latency().ttft_median for rate, run in runs.items()}
    assert ttft[2] < 1.2 * ttft[1] and ttft[16] > 8 * ttft[8]


def test_the_cheapest_tokens_come_with_a_collapse_of_goodput():
    throughput, goodput, cost = zip(*(figures(f"rate {rate}") for rate in (1, 2, 4, 8, 16)), strict=True)
    assert falls(cost) and falls(throughput[::-1])
    assert goodput[:3] == throughput[:3] and goodput[4] < goodput[3] / 2


def test_a_short_test_passes_at_a_rate_that_a_long_one_cannot_hold():
    short, long = map(int, re.findall(r"requests: (\d+)% meet the SLO", printed(15)))
    assert short == 100 and long < 50


def test_a_system_prompt_halves_the_rate_only_without_prefix_caching():
    names = "no system prompt", "a system prompt, with prefix caching", "a system prompt, without prefix caching"
    (plain, gpus, _), (cached, *_), (uncached, *_) = map(figures, names)
    assert plain > cached > 0.75 * plain and uncached == pytest.approx(plain / 2, rel=0.2)
    assert gpus in {math.ceil(100 / (plain + rounding)) for rounding in (-0.05, 0.05)}


def test_only_a_smaller_cache_solves_the_report():
    names = "before: Llama-3-8B", "after: Llama-2-7B", "1. more places", "2. short prompts first", "3. an 8-bit cache"
    before, reported, places, order, quantized = map(figures, names)
    late, p99, preemptions, recomputed = reported
    assert places == reported and p99 > 10 * before[1] and preemptions and recomputed
    assert 0 < order[0] < late and order[1] > 1.5 * p99
    assert max(before[0], quantized[0]) <= 0.01 * 600 and before[2] == quantized[2] == 0


def test_the_project_starts_level_and_its_example_wins_at_the_cost_of_the_tail():
    baseline, example, start = map(figures, ("first come, first served", "the example", "yours"))
    assert start == baseline and example[0] > 1.3 * baseline[0] and example[1] > 5 * baseline[1]


@pytest.mark.parametrize("seed", [1, 2, 3])
def test_the_project_can_be_won_with_a_teachers_own_seed(seed):
    policies = first_come_first_served, defined_in(15, "example_policy", SLO=SLO, Decision=Decision)
    load = chat_load(300, seed).at(9, seed)
    baseline, example = (sum(labkit.simulate("llama-3-8b", load, policy=each).meets(**SLO)) for each in policies)
    assert example > 1.3 * baseline


def test_a_higher_limit_hurts_only_the_static_cache():
    def wait(cache, limit):
        options = {"cache": cache, "max_new_tokens": limit, "memory_limit": 4e9}
        return labkit.simulate("llama-3-8b", chat_load(100), rate=4, **options).latency().ttft_p99

    assert wait("static", 4096) > 4 * wait("static", 1024) > 16 * wait("paged", 1024) == 16 * wait("paged", 4096)
