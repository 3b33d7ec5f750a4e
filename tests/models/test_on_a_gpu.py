"""What must hold on any GPU. They download nothing, and import only what a bare GPU machine has."""

import socket
import warnings
from copy import deepcopy
from functools import partial

import pytest
import torch

import labkit
from labkit.bench.machine import peak_tensor_bytes
from labkit.data.task import Task
from labkit.foundation.gpu import attention
from labkit.foundation.models.fingerprint import has_hooks
from labkit.foundation.models.loading import pick_dtype
from labkit.teaching.mistakes import make_mistake
from labkit.textbook.device import is_ampere
from tests.support.tiny import (
    PATHS,
    RECURRENT,
    ROUNDING,
    assert_exact,
    assert_within_rounding,
    build,
    ids,
    run_path,
    with_prefix,
)

PROMPTS = with_prefix(6, 2, 5, 5)
EXACT = [
    {},
    {"layout": "gap", "cache": "dynamic", "chunk_size": 3},
    {"cache": "paged", "block_size": 4, "max_rows": 2},
    {"draft": "lookup"},
    pytest.param({"compile": True}, marks=pytest.mark.slow),
]


def on(device, family="llama", dtype=torch.float32, seed=0, **changes):
    return labkit.Model(build(family, seed, **changes).to(device, dtype))


@pytest.fixture
def cuda(gpu):
    if gpu.type != "cuda":
        pytest.skip("only CUDA has this")
    return gpu


def counting(monkeypatch, owner, name):
    """Returns a list that grows with each call that returns."""
    calls, function = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *arguments: (function(*arguments), calls.append(1))[0])
    return calls


@pytest.mark.parametrize("family", ["llama", "mixtral", "mamba"])
def test_a_folder_loads_without_a_network_or_kernels_from_the_hub(gpu, family, tmp_path, monkeypatch):
    build(family).save_pretrained(tmp_path)
    for name in ("getaddrinfo", "create_connection"):
        monkeypatch.setattr(socket, name, lambda *_, **__: pytest.fail("it reached for the network"))
    model = labkit.load(tmp_path)
    assert (model.device.type, model.dtype) == (gpu.type, torch.bfloat16 if is_ampere(gpu) else torch.float16)
    assert not any(map(has_hooks, model.hf.modules()))  # or kernel="fused" would leave them alone
    assert_exact(labkit.load(tmp_path, dtype="float32"), PROMPTS)


@pytest.mark.parametrize("options", EXACT)
@pytest.mark.parametrize("family", ["llama", "gpt2", "bloom"])
def test_float32_is_exact(gpu, family, options):
    assert_exact(on(gpu, family), PROMPTS, **options)


@pytest.mark.parametrize("options", PATHS)
def test_every_path_runs_in_16_bits(gpu, options):
    model = on(gpu, dtype=pick_dtype(None, gpu))
    run = run_path(model, options)
    assert run.layout == options.get("layout", "packed") and list(map(len, run.token_ids)) == [3, 6, 5]
    reference = run_path(labkit.Model(deepcopy(model.hf).to("cpu", torch.float32)), options)
    steps = 3 if "cache_bits" in options else 1  # a key near the edge of a 4-bit step may round the other way
    assert run.compare(reference).drift <= steps * ROUNDING * torch.finfo(model.dtype).eps
    assert any(ours[0] == theirs[0] for ours, theirs in zip(run.token_ids, reference.token_ids, strict=True))
    if not {"window", "num_beams", "cache_bits", "temperature"} & options.keys():  # those choose other tokens
        assert_within_rounding(run, model)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_attention_in_16_bits_is_close_to_float32(gpu, dtype):
    model = on(gpu, dtype=dtype)
    run = labkit.generate(model, with_prefix(45, *(20 + 7 * n % 50 for n in range(12))), max_new_tokens=3)
    assert run.layout == "packed"
    assert_within_rounding(run, model)


def test_a_mistake_is_not_taken_for_rounding(gpu):
    model = on(gpu, dtype=torch.bfloat16)
    run = make_mistake("no_mask", model, Task("", PROMPTS), max_new_tokens=4).run
    with pytest.raises(AssertionError):
        assert_within_rounding(run, model)


@pytest.mark.filterwarnings("error:Mismatch dtype")
@pytest.mark.parametrize("family", [*RECURRENT, "mixtral"])
def test_states_and_experts(gpu, family):
    assert_exact(on(gpu, family), PROMPTS, chunk_size=4)
    half = on(gpu, family, pick_dtype(None, gpu))
    assert list(map(len, labkit.generate(half, PROMPTS, max_new_tokens=3).token_ids)) == [3] * 3


@pytest.mark.parametrize("options", [{}, {"num_beams": 2}, {"draft": "lookup", "temperature": 1.0, "seed": 0}])
def test_an_encoder_gives_the_cpus_tokens(gpu, options):
    there, here = (labkit.generate(on(each, "t5"), PROMPTS, max_new_tokens=5, **options) for each in (gpu, "cpu"))
    assert there.token_ids == here.token_ids


def test_stored_prefixes_and_saved_runs(gpu, tmp_path):
    model = on(gpu)
    prefix, kept = labkit.prefill(model, PROMPTS[0][:6]), labkit.PrefixCache(model)
    for stored in (prefix, labkit.Prefix.from_transformers(prefix.token_ids, prefix.to_transformers()), kept, kept):
        run = assert_exact(model, PROMPTS, prefix=stored)
    run.save(tmp_path / "run.json")
    assert kept.hits and labkit.Run.load(tmp_path / "run.json").environment["device"] == gpu.type


@pytest.mark.parametrize("tuned_for", ["gpu", "cpu"])
@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 1.0},
        {"temperature": [0.7, 0, 1.5], "top_k": 20, "top_p": 0.9, "repetition_penalty": 1.2},
        {"temperature": 0.3, "draft": "lookup"},
        {"temperature": 1.0, "draft": "model"},
    ],
)
def test_one_seed_gives_the_cpus_tokens(gpu, tuned_for, options):
    def sample(device, seed=0, **more):
        draft = {"draft": on(device, seed=1)} if options.get("draft") == "model" else {}
        return labkit.generate(on(device), PROMPTS, max_new_tokens=12, seed=seed, **options | draft | more).token_ids

    assert sample(gpu, tuned_for=tuned_for) == sample("cpu") != sample("cpu", seed=1)


def test_without_a_seed_every_row_and_every_run_differs(gpu):
    runs = [labkit.generate(on(gpu), [[3]] * 3, max_new_tokens=16, temperature=2.0) for _ in range(2)]
    assert len({tuple(tokens) for run in runs for tokens in run.token_ids}) == 6


LONG = {
    "default": ("llama", {}),
    "paged, with a draft": ("llama", {"cache": "paged", "draft": "lookup"}),
    "no cache": ("llama", {"cache": "none"}),
    "the CPU's path": ("llama", {"tuned_for": "cpu"}),
    "a window": ("mistral", {}),
    "a window on the CPU's path": ("mistral", {"tuned_for": "cpu"}),
    "capped scores": ("gemma2", {}),
    "padded": ("llama", {"layout": "padded"}),
    "gap": ("llama", {"layout": "gap"}),
    "equal lengths": ("llama", {"layout": "equal_length"}),
    "a model that cannot pack": ("bloom", {}),
}


def long_prompts(length):
    """One by itself; and two that share a half, beside a short one."""
    return [ids(length)], with_prefix(length // 2, length // 2, length // 2 - 9, 3)


def assert_linear_memory(model, options):
    def peak(prompts):
        return peak_tensor_bytes(lambda: labkit.generate(model, prompts, max_new_tokens=2, **options))

    labkit.generate(model, long_prompts(20)[1], max_new_tokens=2, **options)
    for prompts, twice_as_long in zip(long_prompts(2200), long_prompts(4400), strict=True):
        assert peak(twice_as_long) < 2.3 * peak(prompts)


def long_model(device, family, dtype=torch.float32):
    capped = {"attention": "eager", "layer_types": ["full_attention"]} if family == "gemma2" else {}
    return on(device, family, dtype, max_position_embeddings=5000, num_hidden_layers=1, **capped)


@pytest.mark.gpu("T4", "Mac")
@pytest.mark.parametrize("path", LONG)
def test_a_long_prompts_memory_is_linear(gpu, path):
    family, options = LONG[path]
    assert_linear_memory(long_model(gpu, family), options)


@pytest.mark.parametrize("path", LONG)
def test_a_long_prompts_memory_is_linear_on_the_cpu_too(path):
    family, options = LONG[path]
    assert_linear_memory(long_model("cpu", family), options)


@pytest.mark.gpu("T4")
def test_a_long_stored_prefix_is_exact_and_its_memory_is_linear(gpu):
    model = on(gpu, max_position_embeddings=5000)
    run = assert_exact(model, with_prefix(1100, 3), 2, prefix=labkit.prefill(model, ids(1100, 99)))
    assert run.trace.tokens_computed == 4
    assert_within_rounding(run, model, allowed=1e-3)
    peak, doubled = (peak_tensor_bytes(partial(labkit.prefill, model, ids(length))) for length in (2200, 4400))
    assert doubled < 2.3 * peak


@pytest.mark.gpu("T4", "A100")
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_long_prompts_memory_is_linear_in_16_bits(gpu, dtype):
    assert_linear_memory(long_model(gpu, "llama", dtype), {})


@pytest.mark.gpu("T4", "Mac")
@pytest.mark.parametrize("path", LONG)
def test_a_long_prompt_is_exact_beside_shorter_ones(gpu, path):
    family, options = LONG[path]
    model = on(gpu, family, max_position_embeddings=5000, attention="eager" if family == "gemma2" else None)
    run = assert_exact(model, with_prefix(257, 1030, 300, 290, 3), 2, **options)
    assert any("chunks of 1,024" in note for note in run.notes) == (run.layout != "packed")
    assert_within_rounding(run, model, allowed=1e-3)


@pytest.mark.gpu("A100")
@pytest.mark.parametrize("family", ["llama", "mistral"])
def test_variable_length_attention_runs(gpu, family, monkeypatch):
    if not is_ampere(gpu):
        pytest.skip("FlashAttention needs an Ampere GPU or a newer one")
    model = on(gpu, family, torch.bfloat16)
    labkit.generate(model, PROMPTS, max_new_tokens=4)
    calls = counting(monkeypatch, attention.VariableLengthAttention, "__call__")
    run = labkit.generate(model, PROMPTS, max_new_tokens=4)
    assert not run.notes and len(calls) == 2 * len(run.trace)
    assert_within_rounding(run, model)


@pytest.mark.gpu("T4", "A100")
@pytest.mark.parametrize("family", ["llama", "mistral", "gpt2"])
def test_a_graph_is_replayed_without_a_warning(gpu, cuda, family, monkeypatch):
    model, replays = on(cuda, family), counting(monkeypatch, torch.cuda.CUDAGraph, "replay")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        run = assert_exact(model, with_prefix(6, 2, 9, 4), [9, 3, 12], cuda_graphs=True)
    assert not run.notes and len(replays) == 11
    assert not [each.message for each in caught if each.category is UserWarning]


@pytest.mark.gpu("T4")
def test_a_model_that_waits_in_a_capture_falls_back_with_the_cause(gpu, cuda):
    model = on(cuda)
    model.hf.model.norm.register_forward_hook(lambda _, __, states: states if states.isfinite().all() else None)
    assert "called a synchronizing CUDA operation" in assert_exact(model, PROMPTS, cuda_graphs=True).notes[-1]
    assert not assert_exact(on(cuda), PROMPTS, cuda_graphs=True).notes  # the device is as good as before
