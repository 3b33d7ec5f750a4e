"""`capacity`: the rate that a deployment can keep up. Short replies keep these simulations quick."""

import math
from dataclasses import replace

import pytest

import labkit
from labkit import Decision, LabkitError
from labkit.simulation import Hardware, Load, capacity, chat_load, highest_rate, samples
from labkit.textbook.policy import first_come_first_served

SHORT = samples.shortened(chat_load(300), 30)
TEN = SHORT.take(10).lengths
UNEVEN = [(5, 10), (5, 20), (5, 30), (5, 90)]
# Every pass takes 10 ms, whatever it holds.
STEADY = Hardware(1e29, 1e29, 1e12, pass_seconds=0.01, row_seconds=0, token_seconds=0)


def test_a_queue_whose_answer_is_known():
    """One row at a time, for 0.1 s each, is an M/D/1 queue. By Erlang's formula, 1% wait over 0.34 s at half load."""
    server = {"hardware": STEADY, "max_rows": 1}
    plan = capacity("llama-3-8b", [(5, 10)], ttft=0.35, **server)
    assert plan.rate == pytest.approx(5, rel=0.12) and plan.limited_by == "ttft"
    patient = capacity("llama-3-8b", [(5, 10)], ttft=3600, dollars_per_hour=3.42, sample_size=200, **server)
    assert patient.rate == pytest.approx(9.5, rel=0.01) and patient.limited_by == "throughput"
    assert patient.dollars_per_million_tokens == pytest.approx(10, rel=0.01) and plan.dollars_per_million_tokens is None


def test_the_rate_does_not_depend_on_the_length_of_the_load():
    rates = [highest_rate("llama-3-8b", TEN * times, 1.0, 0.2, sample_size=200) for times in (1, 30)]
    assert rates[0] == rates[1] > 0


@pytest.mark.slow
@pytest.mark.parametrize(
    ("targets", "binds"), [({"ttft": 0.6, "tpot": 1}, "ttft"), ({"ttft": 9, "tpot": 0.06}, "tpot")]
)
def test_a_far_longer_run_holds_the_rate_and_fails_at_a_higher_one(targets, binds):
    plan = capacity("llama-3-8b", SHORT, **targets)
    assert plan.limited_by == binds and getattr(plan.run.latency(), f"{binds}_p99") <= targets[binds]
    held, broken = (labkit.simulate("llama-3-8b", SHORT.lengths * 15, rate=x * plan.rate, seed=5) for x in (0.85, 1.15))
    assert getattr(held.latency(), f"{binds}_p99") < targets[binds] < getattr(broken.latency(), f"{binds}_p99")


def test_the_ceiling_is_that_of_a_long_saturated_run():
    def one_at_a_time(server):
        return Decision(first_come_first_served(server).admit[:1])

    for options in ({}, {"policy": one_at_a_time}, {"continuous": False}):
        server = {"hardware": STEADY, "max_rows": 40, "sort": False} | options
        found = capacity("llama-3.2-1b", UNEVEN, sample_size=20, **server)
        saturated = labkit.simulate("llama-3.2-1b", UNEVEN * 250, **server).latency().requests_per_second
        assert found.limited_by == "throughput" and found.rate == pytest.approx(0.95 * saturated, rel=0.07)


def test_very_long_prompts_get_a_smaller_sample(monkeypatch):
    for module in ("search", "simulate"):
        monkeypatch.setattr(f"labkit.simulation.{module}.MAX_TOKENS", 1_000_000)
    assert capacity("llama-3-8b", [(8000, 5)], ttft=10).rate > 0


def test_the_price_is_for_one_gpu_and_replicas_are_whole():
    plan = capacity("llama-3-70b", TEN, hardware="H100", gpus=4, tpot=0.1, dollars_per_hour=3, sample_size=100)
    tokens_per_hour = plan.rate * 3600 * sum(reply for _, reply in TEN) / 10
    assert plan.dollars_per_million_tokens == pytest.approx(12e6 / tokens_per_hour)
    assert plan.gpus_for(2.1 * plan.rate) == 12 and "4 × H100" in repr(plan) and "estimated" in repr(plan)


def test_when_no_rate_will_do_it_says_why():
    plan = capacity("llama-3-8b", [(8000, 5)], ttft=0.1, tpot=1, dollars_per_hour=1, sample_size=20)
    assert (plan.rate, plan.limited_by, plan.dollars_per_million_tokens) == (0, "ttft", math.inf)
    with pytest.raises(LabkitError, match=r"No rate meets the p99 TTFT of 100 ms.*idle server it is \d{3} ms"):
        plan.gpus_for(1)
    with pytest.warns(UserWarning, match="No rate meets the p99 inter-token latency"):
        assert highest_rate("llama-3-8b", TEN, first_token=9, between_tokens=1e-3, sample_size=20) == 0


def test_the_copies_of_a_trace_share_only_what_all_its_requests_share():
    pairs = replace(Load([(200, 1)] * 4, [0.0] * 4), shared=[((name, 100),) for name in "aabb"]).behind(50)
    run = labkit.simulate("llama-3-8b", samples.sample(pairs, 12, seed=0))
    assert run.trace.tokens_computed == 50 + 6 * 100 + 12 * 100


@pytest.mark.parametrize(
    ("load", "options"),
    [
        ([(50, 1)], {}),
        (TEN, {"draft": "llama-3.2-1b", "draft_tokens": 2, "shared_tokens": 100}),
        (TEN, {"cache": "static", "max_new_tokens": 20}),
        (TEN, {"policy": lambda server: Decision([] if server.running else server.waiting[:4])}),
    ],
)
def test_it_takes_the_options_of_simulate(load, options):
    plan = capacity("llama-3-8b", load, ttft=2, tpot=0.1, sample_size=60, **options)
    assert plan.rate > 0 and plan.run.latency().ttft_p99 <= 2 and plan.run.latency().tpot_p99 <= 0.1


@pytest.mark.parametrize(
    ("load", "options", "message"),
    [
        ([(20_000, 5)] * 6, {}, "past the context of llama-2-7b"),
        ([(5, 5)] * 999 + [(4000, 5)], {"hardware": "T4"}, "4000 tokens.*does not fit on T4.*more gpus"),
        ([], {}, "no request"),
        (Load([(5, 5)] * 2, [0.0]), {}, "an arrival for each"),
        (TEN, {"ttft": -1}, "ttft must be"),
        (TEN, {"dollars_per_hour": "3"}, "dollars_per_hour must be"),
        (TEN, {"rate": 3}, "Leave out rate"),
        (TEN, {"max_new_tokens": [5] * 10}, "one max_new_tokens"),
    ],
)
def test_refusals(load, options, message):
    with pytest.raises(LabkitError, match=message):
        capacity("llama-2-7b", load, **options)
