"""Our own CPU kernel, against torch's arithmetic."""

import json
import os
import platform
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import labkit
from labkit.foundation.kernels import choice, native
from labkit.foundation.kernels.native import Matrix, library
from labkit.foundation.kernels.native_llama import NativeLlama
from labkit.foundation.quantization.layers import QuantizedLinear
from labkit.foundation.quantization.storage import Words
from labkit.textbook.quantization import in_groups, round_to_nearest
from tests.conftest import ROOT
from tests.support.tiny import alone, assert_exact, build, ids, with_prefix

pytestmark = pytest.mark.skipif(sys.platform != "linux" or not shutil.which("gcc"), reason="needs Linux and gcc")


def linear_layers(inputs, outputs, bias, bits):
    torch.manual_seed(0)
    layers = [torch.nn.Linear(inputs, size, bias).requires_grad_(False) for size in outputs]
    return [layer.bfloat16().float() if bits == 16 else layer for layer in layers]


def quantized(layer, bits, group_size, panel):
    groups = in_groups(layer.weight, group_size)
    rounded = round_to_nearest(groups, groups.amin(-1, True), groups.amax(-1, True), bits)
    return QuantizedLinear(Words(rounded, layer.weight, bits, panel), None, layer.bias)


@settings(max_examples=200)
@given(st.integers(1, 40), st.lists(st.integers(1, 150), min_size=1, max_size=3), st.integers(0, 30), st.booleans(),
       st.sampled_from([2, 3, 4, 4, 5, 6, 7, 8, 8, 16, 32]), st.sampled_from([3, 8, 16, 20, 32]),
       st.booleans())  # fmt: skip
def test_the_product_of_any_sizes(half_inputs, outputs, tokens, bias, bits, group_size, in_panels):
    layers = linear_layers(2 * half_inputs, outputs, bias, bits)
    if bits <= 8:
        layers = [quantized(layer, bits, group_size, library().panel_size() if in_panels else 1) for layer in layers]
    x, matrix = torch.randn(tokens, 2 * half_inputs), Matrix(*layers)
    assert matrix.bits == bits
    torch.testing.assert_close(matrix(x), torch.cat([layer(x) for layer in layers], -1), rtol=0, atol=1e-5)


@pytest.mark.parametrize("bits", [3, 4, 8, 16, 32])
def test_every_shape_of_tile_and_inputs_that_take_several_rounds(bits):
    (layer,) = linear_layers(2104, [470], True, bits)  # enough panels for every thread's streams, and a rest
    layer = quantized(layer, bits, 48, library().panel_size()) if bits <= 8 else layer
    matrix = Matrix(layer)
    for x in (torch.randn(tokens, 2104) for tokens in [*range(1, 14), 170]):
        torch.testing.assert_close(matrix(x), layer(x), rtol=0, atol=2e-5)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="these flags are x86's")
@pytest.mark.parametrize("flags", [("-mno-sse4a",), ("-mno-sse4a", "-mno-avx512f"), ("-msse4a", "-mno-avx512f")])
def test_the_code_for_other_processors_gives_the_same_tokens(monkeypatch, tmp_path, flags):
    monkeypatch.setenv("LABKIT_CACHE", str(tmp_path))
    monkeypatch.setattr(native, "FLAGS", (*native.FLAGS, "-O1", *flags))
    library.cache_clear()
    try:
        for bits in (4, 16, 32):
            test_every_shape_of_tile_and_inputs_that_take_several_rounds(bits)
        model = labkit.Model(build("llama", intermediate_size=264).bfloat16().float())
        for each in (model, labkit.quantize(model, 4), labkit.quantize(model, 8)):
            run = labkit.generate(each, [ids(30), ids(3)], max_new_tokens=[2, 6], kernel="native")
            assert run.token_ids == [alone(each.hf, ids(30), 2), alone(each.hf, ids(3), 6)]
            assert run.settings["kernels"][0] == "native"
    finally:
        library.cache_clear()


@pytest.mark.parametrize("head_dim", [8, 40, 64])
def test_long_rows_attend_in_spans(head_dim, calls):
    model = labkit.Model(build("llama", head_dim=head_dim))
    options = {"cache": "paged", "block_size": 4, "chunk_size": 135}
    runs = [assert_exact(model, with_prefix(21, 121, 250, 3), 2, kernel=k, **options) for k in ("native", "torch")]
    assert runs[0].compare(runs[1]).drift < 1e-4 and max(calls) > 200


@pytest.fixture
def calls(monkeypatch):
    """The tokens of each pass that ran in C."""
    calls, run_layers = [], NativeLlama.run_layers
    monkeypatch.setattr(NativeLlama, "run_layers", lambda *given: (calls.append(given[1].shape[1]), run_layers(*given)))
    return calls


def test_under_a_window_many_short_rows_are_one_call_and_a_long_row_is_not(calls):
    model = labkit.Model(build("mistral"))
    assert_exact(model, [ids(50, seed) for seed in range(3)], 1, kernel="native")
    assert_exact(model, [ids(140)], 1, kernel="native")
    assert 150 in calls and 140 not in calls


@pytest.mark.parametrize("family", ["llama", "mistral", "qwen2"])
@pytest.mark.parametrize(
    "options", [{}, {"cache": "paged", "block_size": 4, "chunk_size": 3, "max_rows": 2}, {"draft": "lookup"}]
)
def test_a_whole_pass_in_one_call_is_exact(family, options, calls):
    model = labkit.Model(build(family).bfloat16().float())
    plain = assert_exact(model, with_prefix(9, 2, 7, 4), 12, kernel="torch", **options)
    assert not calls
    run = assert_exact(model, with_prefix(9, 2, 7, 4), 12, kernel="native", **options)
    assert len(calls) >= len(run.trace) and run.compare(plain).drift < 5e-5


def test_the_usual_size_of_head_has_code_of_its_own():
    model = labkit.Model(build("mistral", hidden_size=128, head_dim=64, sliding_window=19))
    runs = [assert_exact(model, [ids(30)], 12, kernel=kernel, chunk_size=7) for kernel in ("native", "torch")]
    assert runs[0].compare(runs[1]).drift < 1e-4


def test_only_a_draft_is_rounded(monkeypatch):
    bits, original = {}, Matrix.__init__

    def noting(self, *layers, **settings):
        original(self, *layers, **settings)
        bits.setdefault(self.bits, set()).add(layers[0])

    monkeypatch.setattr(Matrix, "__init__", noting)
    monkeypatch.setattr(choice, "_fastest", lambda model: ("native",) * len(choice.TOKEN_COUNTS))
    target, draft = labkit.Model(build("llama")), labkit.Model(build("llama"))
    run = assert_exact(target, [ids(5)], 20, draft=draft, draft_tokens=3)
    assert target.hf.lm_head in bits[32] and bits[8].isdisjoint(target.hf.modules())
    assert not run.lossy and not draft.quantization and "The draft's weights are rounded" in run.notes[-1]
    assert run.trace.accepted_tokens > run.trace.drafted_tokens / 2


def test_the_kernels_are_timed_once_for_a_machine(monkeypatch, tmp_path):
    library()  # built in the usual place
    timings, measure = [], choice._measure
    monkeypatch.setenv("LABKIT_CACHE", str(tmp_path))
    monkeypatch.setattr(choice, "WORTH_TUNING", 0)
    monkeypatch.setattr(choice, "_measure", lambda *given: (timings.append(1), measure(*given))[1])
    first, second = (choice.choose_kernels(labkit.Model(build("llama", seed)), "auto") for seed in (0, 1))
    (path,) = tmp_path.glob("kernels-*.json")
    assert first == second == tuple(json.loads(path.read_text(encoding="utf-8"))) and len(timings) == 1
    path.write_text('["half a fi', encoding="utf-8")
    choice.choose_kernels(labkit.Model(build("llama")), "auto")
    assert len(timings) == 2


def loads_in_a_new_process(cache, folder):
    code = "from labkit.foundation.kernels.native import library; print(library())"
    variables = os.environ | {"LABKIT_CACHE": cache, "PYTHONPATH": str(ROOT)}
    return "CDLL" in subprocess.check_output([sys.executable, "-c", code], env=variables, cwd=folder, text=True)


def test_a_library_that_was_cut_short_is_built_again_also_in_the_present_folder(tmp_path):
    whole = Path(library()._name).read_bytes()
    (path := tmp_path / Path(library()._name).name).write_bytes(whole[: len(whole) // 3])
    assert loads_in_a_new_process(".", tmp_path) and path.stat().st_size == len(whole)


def test_a_cache_folder_that_cannot_be_written_is_done_without(tmp_path):
    (tmp_path / "file").touch()
    assert loads_in_a_new_process("file/cache", tmp_path)


def test_a_failed_build_gives_its_cause(monkeypatch, tmp_path):
    monkeypatch.setenv("LABKIT_CACHE", str(tmp_path))
    monkeypatch.setattr("labkit.foundation.kernels.native.FLAGS", ("-fno-such-flag",))
    assert "-fno-such-flag" in library.__wrapped__()
