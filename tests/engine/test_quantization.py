"""Quantized weights: the rounding, the memory, and every technique on top of them."""

import gc
import pickle
import weakref
from copy import deepcopy
from functools import cache

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import labkit
from labkit import LabkitError
from labkit.bench.machine import peak_tensor_bytes
from labkit.foundation.kernels import routines
from labkit.foundation.kernels.native import Matrix
from labkit.foundation.quantization import convert, storage
from labkit.foundation.quantization.layers import full_size, quantized_layers
from labkit.textbook.quantization import in_groups, pack, restore, round_to_nearest, unpack
from tests.support import tiny_images
from tests.support.strategies import rows, switches, tokens
from tests.support.tiny import (
    FAMILIES,
    RECURRENT,
    UNLISTED,
    alone,
    assert_exact,
    assert_within_rounding,
    build,
    ids,
    restored,
    tiny,
    with_prefix,
)
from tests.support.tiny_encoders import SOURCES, WAVES, whisper

PROMPTS = with_prefix(5, 2, 6, 3)
WIDE = dict(hidden_size=128, intermediate_size=256, head_dim=32)
has_c = pytest.mark.skipif("native" not in routines.available(), reason="needs Linux and gcc")


@cache
def small(family="llama", bits=4, group_size=16):
    model = labkit.quantize(tiny(family), bits, group_size)
    return model, restored(model, tiny(family))


def kinds(model):
    return {type(layer.stored).__name__ for layer in quantized_layers(model.hf)}


@given(st.integers(2, 8), st.integers(1, 70), st.integers(2, 40), st.sampled_from([1e-12, 1.0, 1e9]))
def test_a_weight_is_off_by_half_a_scale_and_packing_loses_nothing(bits, inputs, group_size, size):
    weights = size * torch.randn(3, inputs, generator=torch.Generator().manual_seed(0))
    groups = in_groups(weights, group_size)
    lows, highs = groups.amin(-1, True), groups.amax(-1, True)
    rounded = round_to_nearest(groups, lows, highs, bits)
    errors = (restore(rounded, torch.float32).view_as(groups) - groups).abs()
    in_16_bits = 2**-7 * groups.abs().amax(-1, True)  # the scale and the offset are rounded too
    assert (errors <= (highs - lows) / (2**bits - 1) / 2 + in_16_bits).all()
    levels = rounded.levels.flatten(1)
    words = pack(levels, bits)
    assert words.shape[1] == -(-levels.shape[1] // (32 // bits))
    assert unpack(words, bits)[:, : levels.shape[1]].equal(levels)


def test_the_levels_by_hand():
    groups = torch.tensor([[[-1.0, -0.3, 0.2, 0.5]]])
    rounded = round_to_nearest(groups, groups.amin(-1, True), groups.amax(-1, True), bits=2)
    assert rounded.levels.tolist() == [[[-2, -1, 0, 1]]] and (rounded.scales.item(), rounded.offsets.item()) == (0.5, 0)


def test_more_bits_and_smaller_groups_are_closer():
    def layer(*asked):
        return labkit.quantize(tiny(), *asked).hf.model.layers[0].mlp.down_proj.weight

    def errors(asked):
        return [
            float((layer(*each) - tiny().hf.model.layers[0].mlp.down_proj.weight.detach()).norm()) for each in asked
        ]

    for found in (errors((b, 16) for b in range(8, 1, -1)), errors((4, g) for g in (4, 20, "channel", "tensor"))):
        assert found == sorted(set(found))
    assert len(layer(3, "tensor").unique()) == 8 and max(len(row.unique()) for row in layer(3, "channel")) == 8
    assert layer(4, 10**9).equal(layer(4, "channel"))


@settings(max_examples=120)
@given(st.sampled_from(["llama", "qwen2", "gpt2", "gemma2"]), st.sampled_from([3, 4, 8]), tokens, rows, switches())
def test_any_switches_give_each_row_its_tokens_alone(family, bits, prefix, rows, options):
    model, plain = small(family, bits)
    prompts, limits = [[*prefix, *middle, last] for middle, last, _ in rows], [limit for *_, limit in rows]
    options["draft"] = {"self": model, "other": tiny(family)}.get(options["draft"], options["draft"])
    options["kernel"] = options["kernel"].replace("stacked", "torch")
    if model.window and options["layout"] == "gap":
        options["layout"] = None
    run = labkit.generate(model, prompts, max_new_tokens=limits, **options)
    assert run.token_ids == [alone(plain, p, n, options["eos_token_id"]) for p, n in zip(prompts, limits, strict=True)]
    assert run.lossy == [f"the weights are rounded to {bits} bits, with a scale for each 16 weights"]
    assert not any("kernels change" in note for note in run.notes)


@pytest.mark.parametrize("family", sorted({*FAMILIES, *UNLISTED, *RECURRENT} - {"mixtral", "granitemoehybrid"}))
def test_every_family(family):
    model, plain = small(family)
    run = labkit.generate(model, PROMPTS, max_new_tokens=4)
    assert run.token_ids == [alone(plain, prompt, 4) for prompt in PROMPTS]
    assert run.layout == labkit.generate(tiny(family), PROMPTS, max_new_tokens=1).layout
    assert model.weight_bytes - full_size(model.hf).total() < 0.4 * tiny(family).weight_bytes


def test_encoders_images_and_speech():
    t5, plain = small("t5")
    expected = [alone(plain, [0], 4, input_ids=torch.tensor([source])) for source in SOURCES]
    assert labkit.generate(t5, SOURCES, max_new_tokens=4).token_ids == expected
    for full, inputs in ((whisper(), WAVES), (tiny_images.seeing("idefics3"), [tiny_images.chat(0, "what?")])):
        model = labkit.quantize(full, 8)
        plain = labkit.Model(restored(model, full), full.processor or full.tokenizer)
        runs = [labkit.generate(each, inputs, max_new_tokens=4) for each in (model, plain)]
        assert runs[0].compare(runs[1]).same and runs[0].compare(runs[1]).drift < 1e-4 and runs[0].lossy


@pytest.mark.parametrize(
    "options",
    [{"cache": "quantized"}, {"window": 4}, {"num_beams": 3}, {"temperature": 1.0, "seed": 0}, {"cuda_graphs": True}],
)
def test_other_options_work_as_on_the_same_weights_in_full_size(options):
    model, plain = small()
    ours, theirs = (labkit.generate(m, PROMPTS, max_new_tokens=6, **options) for m in (model, labkit.Model(plain)))
    assert ours.token_ids == theirs.token_ids and ours.lossy[1:] == theirs.lossy


def test_a_quantized_draft_is_not_lossy_and_a_quantized_model_is_however_it_is_wrapped():
    model, _ = small(bits=8)
    assert assert_exact(tiny(), PROMPTS, 9, draft=model, draft_tokens=3).trace.accepted_tokens > 9
    for again in (labkit.Model(model.hf), deepcopy(model), pickle.loads(pickle.dumps(model))):
        run = labkit.generate(again, PROMPTS, max_new_tokens=4)
        assert "8 bits" in repr(run) and run.compare(labkit.generate(model, PROMPTS, max_new_tokens=4)).same


def test_keys_of_the_full_model_are_not_reused():
    with pytest.raises(LabkitError, match="prefix"):
        labkit.generate(small()[0], PROMPTS, prefix=labkit.prefill(tiny(), PROMPTS[0][:5]))


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize(("bits", "per_weight"), [(8, 9), (4, 5), (2, 3)])
def test_it_holds_no_full_size_weights_and_leaves_the_model_alone(bits, per_weight, tied):
    full = labkit.Model(build("llama", tie_word_embeddings=tied, **WIDE))
    before, model = deepcopy(full.hf.state_dict()), labkit.quantize(full, bits)
    assert all(weight.equal(before[name]) for name, weight in full.hf.state_dict().items()) and not full.quantization
    body = sum(weight.numel() for weight in full.hf.model.layers.parameters() if weight.ndim == 2)
    tables, norms = (2 - tied) * 64 * (128 + 4), 5 * 128 * 4
    assert model.weight_bytes == body * per_weight // 8 + tables + norms
    assert sum(weight.untyped_storage().nbytes() for weight in model.hf.parameters()) == model.weight_bytes
    held = [weakref.ref(weight) for weight in full.hf.parameters()]
    del full
    gc.collect()
    assert not any(weight() is not None for weight in held)


@has_c
def test_the_c_kernel_reads_the_weights_where_they_lie(monkeypatch):
    made, original = [], Matrix.__init__
    monkeypatch.setattr(Matrix, "__init__", lambda self, *a, **k: (original(self, *a, **k), made.append(self))[0])
    model = labkit.quantize(labkit.Model(build("llama", **WIDE)))
    run = labkit.generate(model, PROMPTS, max_new_tokens=2)
    own = {weight.data_ptr() for weight in model.hf.parameters()}
    assert len(made) == 9 and all(words.data_ptr() in own for matrix in made for words in matrix.kept)
    assert run.notes == [] and run.environment["weight_bytes"] == model.weight_bytes


def test_without_c_a_pass_restores_a_block_at_a_time_and_says_so(monkeypatch):
    for module in (convert, routines):
        monkeypatch.setattr(module, "library", lambda: "it needs Linux and gcc")
    monkeypatch.setattr(storage, "RESTORED_ON_A_CPU", 4096)
    full = labkit.Model(build("llama", vocab_size=2000, **WIDE))
    model = labkit.quantize(full)
    run = labkit.generate(model, PROMPTS, max_new_tokens=3)
    assert run.token_ids == [alone(restored(model, full), prompt, 3) for prompt in PROMPTS]
    assert "restores the weights" in run.notes[0] and "bfloat16" in run.notes[1]
    assert peak_tensor_bytes(lambda: model.hf.lm_head(torch.ones(1, 128))) < full.hf.lm_head.weight.nbytes / 10


@pytest.mark.parametrize(("bits", "group_size"), [(4, 32), (8, 64), (4, 96), (4, "tensor"), (8, "channel")])
def test_bfloat16_takes_torchs_products(bits, group_size):
    full = labkit.Model(build("qwen2", **WIDE).bfloat16())
    model = labkit.quantize(full, bits, group_size)
    assert kinds(model) == {"Int8Rows"} | ({"Int4Tiles"} if group_size != "channel" else set())
    exact = labkit.quantize(labkit.Model(deepcopy(full.hf).float()), bits, group_size)
    for ours, theirs in zip(quantized_layers(model.hf), quantized_layers(exact.hf), strict=True):
        torch.testing.assert_close(ours.weight.float(), theirs.weight, atol=0.01, rtol=0.01)
    assert model.weight_bytes < 0.65 * full.weight_bytes and labkit.generate(model, PROMPTS).notes == []


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("bits", [3, 4, 8])
def test_on_a_gpu(gpu, dtype, bits):
    full = labkit.Model(build("llama", hidden_size=64, intermediate_size=64).to(gpu, dtype))
    model = labkit.quantize(full, bits)
    assert {weight.device.type for weight in model.hf.parameters()} == {gpu.type}
    assert model.weight_bytes < 0.7 * full.weight_bytes
    is_ampere = gpu.type == "cuda" and torch.cuda.get_device_capability()[0] >= 8
    has_product = bits > 3 and (gpu.type == "mps" or (is_ampere and dtype == torch.bfloat16))
    assert ("Int4Tiles" in kinds(model)) == has_product
    for options in ({}, {"cuda_graphs": True}, {"layout": "padded", "draft": "lookup"}):
        run = labkit.generate(model, PROMPTS, max_new_tokens=4, **options)
        assert any("restores" in note for note in run.notes) != has_product
        assert_within_rounding(run, labkit.Model(restored(model, full)), 1e-4 if dtype == torch.float32 else None)


def test_a_product_that_disagrees_is_not_taken(monkeypatch):
    monkeypatch.setattr(storage.Int4Tiles, "multiply", lambda self, x: x.new_ones(len(x), self.outputs))
    assert "Int4Tiles" not in kinds(labkit.quantize(labkit.Model(build("llama", **WIDE).bfloat16())))


@pytest.mark.parametrize("tied", [False, True])
def test_it_is_saved_as_a_plain_checkpoint_of_the_rounded_weights(tmp_path, tied):
    model = labkit.quantize(labkit.Model(build("gpt2", tie_word_embeddings=tied)))
    model.hf.save_pretrained(tmp_path)
    runs = [labkit.generate(each, PROMPTS, max_new_tokens=5) for each in (model, labkit.load(tmp_path))]
    assert runs[0].compare(runs[1]).same and runs[0].compare(runs[1]).drift < 1e-4
    runs[0].save(tmp_path / "run.json")
    assert labkit.Run.load(tmp_path / "run.json").record()["quantization"] == str(model.quantization)


def test_what_it_cannot_take_is_named():
    assert "transformer.wpe (0.131 MB)" in labkit.generate(small("gpt2")[0], PROMPTS, max_new_tokens=1).notes[0]
    with pytest.raises(LabkitError, match=r"most of its weights are in model.layers.\*.mlp.experts.gate_up_proj"):
        labkit.quantize(tiny("mixtral"))
    model = labkit.Model(build("llama"))
    model.hf.model.layers[1].mlp.up_proj.register_forward_hook(lambda _, __, y: 2 * y)
    hooked = labkit.quantize(model)
    run = labkit.generate(hooked, PROMPTS, max_new_tokens=4)
    assert "model.layers.*.mlp.up_proj" in run.notes[0]
    assert run.token_ids == [alone(restored(hooked, model), prompt, 4) for prompt in PROMPTS]
    model.hf.model.layers[0].mlp.down_proj.weight.data[3, 3] = torch.nan
    with pytest.raises(LabkitError, match="model.layers.0.mlp.down_proj are not finite"):
        labkit.quantize(model)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        *((lambda b=b: labkit.quantize(tiny(), b), "bits must be") for b in (1, 16, 4.0, "4", True, None)),
        *((lambda g=g: labkit.quantize(tiny(), 4, g), "'channel', 'tensor' or") for g in (0, -1, "row", None, [8])),
        (lambda: labkit.quantize(tiny().hf), "labkit.Model"),
        (lambda: labkit.quantize(small()[0]), "quantized already"),
        (lambda: labkit.generate(small()[0], PROMPTS, kernel="stacked"), "cannot multiply quantized"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(LabkitError, match=message):
        call()


def test_transformers_generate_and_watch_take_it():
    model, plain = small()
    with labkit.watch(model) as report:
        output = model.hf.generate(torch.tensor([ids(6)]), max_new_tokens=4, do_sample=False)
    assert report.ok and output[0, 6:].tolist() == alone(plain, ids(6), 4)


def test_the_simulator_counts_its_weights_and_prices_their_bits():
    full = labkit.Model(build("llama", **WIDE))
    run = labkit.simulate(labkit.quantize(full), [(20, 5)])
    assert 4 < float(run.environment["dtype"].split()[0]) < 6 and run.seconds < labkit.simulate(full, [(20, 5)]).seconds
