"""Loading, refusals, devices, and leaving the user's model as it was."""

import subprocess
import sys

import huggingface_hub
import pytest
import torch
from torch.overrides import TorchFunctionMode

import labkit
from labkit import LabkitError
from labkit.foundation.kernels import routines
from labkit.simulation.shapes import find_shape
from tests.support.tiny import FAMILIES, PATHS, alone, assert_exact, build, ids, run_path, talking, tiny, with_prefix

PROMPTS = with_prefix(6, 2, 5, 5)


@pytest.mark.parametrize("options", PATHS)
def test_no_tensor_is_made_off_the_models_device(options):
    model, expected = labkit.Model(build("llama")), run_path(tiny(), options)
    with torch.device("meta"):  # a tensor made without a device has no data, and fails where it is used
        assert run_path(model, options).token_ids == expected.token_ids


@pytest.mark.parametrize("options", [p for p in PATHS if "layout" not in p])
def test_the_packed_loop_reads_from_the_device_once_a_pass(options):
    class Reads(TorchFunctionMode):
        count = 0

        def __torch_function__(self, function, types, args=(), kwargs=None):
            waits = ("tolist", "item", "cpu", "numpy", "__bool__", "__int__", "__float__", "__index__", "nonzero")
            self.count += function.__name__ in waits
            return function(*args, **(kwargs or {}))

    run_path(tiny(), options)
    with Reads() as reads:
        run = run_path(tiny(), options | {"kernel": "torch"})
    assert 0 < reads.count <= len(run.trace)


@pytest.mark.parametrize("kernel", routines.available())
@pytest.mark.parametrize("family", ["llama", "mistral", "opt", "qwen2", "gptj", "gemma2", "olmo2"])
def test_every_kernel_is_exact_and_follows_edited_weights(kernel, family):
    model = labkit.Model(build(family))
    before = assert_exact(model, with_prefix(5, 2, 7), kernel=kernel)
    model.hf.lm_head.weight.data[before.token_ids[0][0]] *= -1
    assert assert_exact(model, with_prefix(5, 2, 7), kernel=kernel).token_ids != before.token_ids


@pytest.mark.skipif("fbgemm" not in routines.available(), reason="this build of torch has no fbgemm")
@pytest.mark.parametrize("family", ["llama", "opt", "qwen2", "gptj"])
def test_weights_are_halved_only_where_that_loses_nothing(family):
    def products(hf):
        model = labkit.Model(hf)
        run = assert_exact(model, with_prefix(5, 2, 7), kernel="fbgemm")
        assert run.compare(assert_exact(model, with_prefix(5, 2, 7), kernel="torch")).drift < 2e-5
        with torch.profiler.profile() as profile:
            labkit.generate(model, [ids(3)], max_new_tokens=1, kernel="fbgemm")
        return {event.name for event in profile.events()} & {"aten::linear", "quantized::linear_dynamic_fp16"}

    assert products(build(family)) == {"aten::linear"}
    assert products(build(family).bfloat16().float()) == {"quantized::linear_dynamic_fp16"}


@pytest.mark.parametrize("family", ["llama", "mistral", "qwen2"])
def test_a_fused_block_skips_the_modules_but_never_a_hook(family, monkeypatch):
    model, calls = labkit.Model(build(family)), []
    mlp = model.hf.model.layers[0].mlp
    before = assert_exact(model, PROMPTS, kernel="stacked", chunk_size=4)
    assert before.compare(assert_exact(model, PROMPTS, kernel="stacked", layout="padded")).drift < 2e-5
    with monkeypatch.context() as patch:
        patch.setattr(type(mlp), "__call__", lambda self, x: (calls.append(self), self.forward(x))[1])
        for _ in range(2):  # the first time, the probe runs the patched model
            calls.clear()
            labkit.generate(model, PROMPTS, max_new_tokens=2, kernel="stacked")
        assert not calls
        labkit.generate(model, PROMPTS, max_new_tokens=2, kernel="torch")
        assert calls
    mlp.register_forward_hook(lambda module, inputs, output: -3 * output)
    assert assert_exact(model, PROMPTS, kernel="stacked").token_ids != before.token_ids


def test_weights_that_float16_cannot_hold():
    weight = torch.linspace(-1, 1, 12).bfloat16().float().view(3, 4)
    assert routines.fits_16_bits(weight)
    for scale in (2**-30, 2**20, 1.0001):
        assert not routines.fits_16_bits(weight * torch.tensor([[1], [scale], [1]]))


def test_the_model_is_left_as_it_was_after_a_run_and_after_an_error():
    hf = build("gpt2").train()

    def state():
        modules = [(module.training, sorted(vars(module))) for module in hf.modules()]
        return modules, hf.config.to_dict(), hf.config._attn_implementation, hf.generation_config.to_dict()

    before, model = state(), labkit.Model(hf)
    run = labkit.generate(model, [ids(4)], max_new_tokens=5, kernel="transposed")
    hook = hf.lm_head.register_forward_hook(lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        labkit.generate(model, [ids(4)], kernel="transposed")
    hook.remove()
    assert state() == before
    hf(torch.tensor([ids(4)])).logits.sum().backward()
    assert run.token_ids == [alone(hf.eval(), ids(4), 5)]


def test_running_out_of_memory_names_the_options():
    model = labkit.Model(build("llama"))
    hook = model.hf.lm_head.register_forward_hook(lambda *_: torch.empty(1 << 60, dtype=torch.uint8))
    with pytest.raises(LabkitError, match="max_rows or token_budget"):
        labkit.generate(model, [ids(4)])
    hook.remove()
    assert_exact(model, [ids(4)])


@pytest.mark.parametrize(
    ("prompts", "options", "message"),
    [
        (["a"], {"max_new_token": 3}, "Did you mean 'max_new_tokens'"),
        (["a"], {"layout": "pakced"}, "Did you mean 'packed'"),
        (["a"], {"chunk_size": 0}, "chunk_size must be a whole number, 1 or more"),
        (["a"], {"max_new_tokens": -1}, "0 or more"),
        (["a"], {"max_rows": 2.5}, "whole number"),
        (["a"], {"max_new_tokens": [1, 2]}, "2 values for 1 prompts"),
        (["a"], {"temperature": float("nan")}, "temperature"),
        (["a"], {"top_p": 0}, "top_p"),
        (["a"], {"share_prefix": "no"}, "True or False"),
        (["a"], {"stop": ["x", ""]}, "not empty"),
        (["a"], {"cache": "none", "share_prefix": True}, "lives in the cache"),
        (["a"], {"cache": "paged", "window": 8}, "belongs to cache='sliding'"),
        (["a"], {"num_beams": 2, "draft": "lookup"}, "use one of them"),
        (["a"], {"draft": "lokup"}, "'lookup' or a function"),
        (["a"], {"language": "en"}, "for Whisper"),
        (["a" * 30], {"token_budget": 10}, "past token_budget"),
        (["a" * 3000], {}, "context"),
        (["a", ""], {}, "Prompt 1 is empty"),
        ([[]], {}, "empty"),
        ([[1, 9999]], {}, "9999, outside the vocabulary"),
        ([[-1]], {}, "outside the vocabulary"),
        ([1, 2, 3], {}, "own brackets"),
        ([[{"content": "a"}]], {}, "'role'"),
        (["\ud800"], {}, "surrogate"),
        (None, {}, "must be a list"),
    ],
)
def test_mistakes_are_refused_before_the_model_runs(prompts, options, message):
    model = talking()
    model.hf.register_forward_pre_hook(lambda *_: pytest.fail("the model ran"))
    with pytest.raises(LabkitError, match=message):
        labkit.generate(model, prompts, **options)


def test_a_bare_string_is_one_prompt_and_a_tensor_is_rows():
    assert len(labkit.generate(talking(), "abc", max_new_tokens=1).texts) == 1
    assert labkit.generate(tiny(), torch.tensor([[3, 4], [5, 6]]), max_new_tokens=1).prompt_ids == [[3, 4], [5, 6]]


@pytest.fixture
def folder(tmp_path):
    model = talking()
    model.hf.to(torch.bfloat16).save_pretrained(tmp_path)
    model.tokenizer.save_pretrained(tmp_path)
    return tmp_path


@pytest.mark.parametrize("options", [{}, {"attention": "eager"}, {"device": "auto", "dtype": "float32"}])
def test_load_a_folder_in_float32_on_a_cpu(folder, options):
    model = labkit.load(folder, **options)
    assert (model.dtype, model.attention) == (torch.float32, options.get("attention", "sdpa"))
    assert_exact(model, with_prefix(5, 1, 4))


def test_a_model_that_accelerate_has_spread(folder):
    places = {"model.embed_tokens": "cpu", "model.layers.0": "cpu", "model.layers.1": "disk"}
    places |= dict.fromkeys(["model.norm", "model.rotary_emb", "lm_head"], "cpu")
    hf = type(tiny().hf).from_pretrained(folder, device_map=places, offload_folder=folder / "disk", dtype="float32")
    assert assert_exact(labkit.Model(hf), with_prefix(5, 1, 4)).layout == "packed"


def test_attention_is_offered_only_where_it_runs(folder):
    assert (tiny().available_attention, tiny("bloom").available_attention[0]) == (["eager", "sdpa"], "eager")
    with pytest.raises(LabkitError, match="flash-attn"):
        labkit.load(folder, attention="flash_attention_2")


def test_a_missing_folder_is_named_without_a_network_too(monkeypatch, tmp_path):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(LabkitError, match="Found no model or folder"):
        labkit.load(tmp_path / "missing")


def hub_error(kind, status):
    error = kind.__new__(kind)
    error.response = type("Response", (), {"status_code": status})
    return error


@pytest.mark.parametrize(
    ("error", "message"),
    [
        (hub_error(huggingface_hub.errors.GatedRepoError, 401), "is gated.*hf auth login"),
        (hub_error(huggingface_hub.errors.RepositoryNotFoundError, 404), "Found no model"),
        (ConnectionError(), "cannot be reached"),
    ],
)
def test_hub_failures_are_explained(monkeypatch, error, message):
    def fail(*args, **kwargs):
        raise error

    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(huggingface_hub, "get_hf_file_metadata", fail)
    with pytest.raises(LabkitError, match=message):
        labkit.load("someone/some-model")


def test_remote_code_is_not_run(tmp_path):
    (tmp_path / "config.json").write_text(
        '{"model_type": "novel", "auto_map": {"AutoConfig": "own.Config"}}', encoding="utf-8"
    )
    (tmp_path / "own.py").write_text("raise SystemExit('it ran')", encoding="utf-8")
    with pytest.raises(LabkitError, match="trust_remote_code"):
        labkit.load(tmp_path)


@pytest.mark.parametrize("family", FAMILIES)
def test_the_cache_calculator_matches_real_tensors(family):
    real = labkit.generate(tiny(family), [ids(5)], max_new_tokens=1, cache="dynamic").trace.peak_cache_bytes
    assert real == 5 * 4 * find_shape(tiny(family)).cache.numbers_per_token


def test_the_engine_loads_no_plotting_or_notebook_library():
    code = "import labkit, sys; assert 'torch' not in sys.modules; labkit.generate, labkit.load; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert "torch" in loaded and not {"matplotlib", "ipywidgets", "IPython", "datasets"} & set(loaded)


@pytest.mark.parametrize("kernel", routines.available())
def test_every_kernel_follows_edited_biases_and_norms(kernel):
    model = labkit.Model(build("qwen2"))
    before = assert_exact(model, [ids(6)], kernel=kernel)
    for name, weight in model.hf.named_parameters():
        if weight.ndim == 1:
            weight.data += torch.linspace(0, len(name) / 30, len(weight))
    assert assert_exact(model, [ids(6)], kernel=kernel).token_ids != before.token_ids
