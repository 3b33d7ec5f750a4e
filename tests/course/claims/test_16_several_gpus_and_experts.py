"""What lesson 16 claims, held to its saved outputs."""

import ast

import pytest

import labkit
from labkit.simulation import Load
from tests.support.lessons import after, defined_in, falls, printed


def figures(name):
    return [float(cell.replace(",", "")) for cell in after(16, f"\n{name}   ").split()]


def test_the_split_model_gives_the_same_tokens_with_two_all_reduces_per_layer():
    assert after(16, "Split ").startswith("3 ways") and "60 all-reduces per pass, in 30 layers" in printed(16)
    assert after(16, "as the whole model:") == "True" and after(16, "alone, the same tokens:") == "False"


def test_a_slow_link_hurts_the_prefill_first_and_four_gpus_are_never_four_times_as_fast():
    prefill, decode = zip(*(figures(f"link of {link}") for link in (450, 32, 4)), strict=True)
    assert falls(prefill) and falls(decode)
    assert decode[2] < 1 and prefill[1] < 1 < decode[1] < decode[0] < prefill[0] < 4


def test_a_batch_reads_most_experts_but_fewer_than_random_choices_would():
    read = ast.literal_eval(after(16, "Experts read, by rows:"))
    assert read[1] == 8 and read[16] > 20 and read[64] > 28 and falls(list(read.values())[::-1])
    assert all(count < 32 * (1 - 0.75**rows) for rows, count in read.items() if rows > 1)


def test_disaggregation_has_the_lowest_tpot_and_loses_on_long_prompts():
    *mixed, apart = map(figures, ("mixed", "mixed, chunks of 512", "disaggregated"))
    assert all(apart[0] < each[0] and apart[1] < each[1] and apart[3] > 3 * each[3] for each in mixed)


def test_the_decode_server_computes_no_prompt_and_the_cache_takes_time_to_send():
    def gaps(link):
        serve = defined_in(16, "disaggregated", labkit=labkit, Load=Load, CACHE_BYTES=131_072, LINK=link)
        ((first, second, third),) = serve(Load([(2000, 3)], [5.0]))
        return second - first, third - second

    (fast, decode), (slow, _) = gaps(1e15), gaps(2000 * 131_072)
    assert fast == pytest.approx(decode, rel=0.01) and slow == pytest.approx(1 + fast)
