"""Lesson 5: the counts behind the roofline, and what a batch gains."""

import ast
from types import SimpleNamespace

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from labkit.simulation.hardware import DEVICES
from labkit.simulation.shapes import find_shape
from tests.support.lessons import after, cells_of, column, defined_in, gpu_estimates, tables
from tests.support.tiny import tiny


def source_with(words):
    return next(source for cell in cells_of(5) if words in (source := "".join(cell["source"])))


@pytest.mark.parametrize(("rows", "tokens"), [(1, 1), (4, 1), (2, 9)])
def test_the_counts_are_those_of_the_matrix_products_that_run(rows, tokens):
    model, solved = tiny(), {}
    exec(ast.unparse(ast.parse(source_with("COUNT_WORK = ")).body[0]), solved)
    body = [matrix for matrix in model.hf.model.layers.parameters() if matrix.ndim == 2]
    machine = SimpleNamespace(bytes_per_weight=4)
    count_pass = defined_in(5, "count_pass", model=model, body=body, machine=machine, count=solved["count_work"])
    with FlopCounterMode(display=False) as counter, torch.no_grad():
        model.hf(torch.ones(rows, tokens, dtype=torch.long), logits_to_keep=1)
    stored = sum(layer.weight.nbytes for layer in model.hf.modules() if isinstance(layer, torch.nn.Linear))
    assert count_pass(rows, tokens) == (counter.get_flop_counts()["Global"][torch.ops.aten.mm], stored)


def test_a_batch_computes_the_same_tokens_in_a_sixteenth_of_the_passes():
    (table,) = tables(5)
    assert column(table, "passes") == [96, 6]
    assert len(set(column(table, "tokens"))) == 1


def test_sixteen_rows_are_nearly_free_on_a_gpu():
    (table,) = gpu_estimates(5)
    batch = table["max_rows=16"]
    assert batch["T4 speed-up"] > 12 and batch["A100 speed-up"] > 12
    assert (batch["T4 regime"], batch["A100 regime"]) == ("memory-bound", "launch-bound")


def test_no_batch_of_long_rows_reaches_a_ridge_point():
    ridges = [DEVICES[name].flops / DEVICES[name].bandwidth for name in ("T4", "A100-40GB", "H100")]
    short, long = (ast.literal_eval(after(5, f"with a context of {context}:")) for context in (16, 2048))
    assert [short[rows] for rows in (1, 4, 16)] == [1, 4, 16]
    assert max(short.values()) > max(ridges)
    assert max(long.values()) < min(ridges) / 10


def test_the_typed_sizes_are_those_of_the_published_model():
    shape, typed = find_shape("smollm2-1.7b"), {}
    exec(source_with("WEIGHTS = ").partition("def ")[0], typed)
    assert typed["WEIGHTS"] == pytest.approx(shape.weights, rel=0.005)
    assert typed["CACHE_BYTES"] == 2 * shape.cache.numbers_per_token
    assert typed["ATTENTION_FLOPS"] == 2 * sum(layer.width for layer in shape.cache.keys)
