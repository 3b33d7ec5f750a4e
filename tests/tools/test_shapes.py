"""A model's sizes, as the simulator and the calculator count them."""

import json
from dataclasses import replace

import pytest
import torch
import transformers

import labkit
from labkit import LabkitError
from labkit.simulation.shapes import find_shape
from labkit.teaching.calculator import cache_calculator
from tests.support import census
from tests.support.tiny import tiny

DOCS = (census.PAGE.parent / "cost-model.md").read_text(encoding="utf-8")
IS_THE_DOCS_VERSION = f"transformers {transformers.__version__}," in DOCS


def numbers_in(value, seen):
    """In every tensor that can be reached from a cache."""
    if id(value) in seen:
        return 0
    seen.add(id(value))
    if isinstance(value, torch.Tensor):
        return value.numel() if value.ndim else 0
    if isinstance(value, transformers.Cache) or "Layer" in type(value).__name__:
        value = vars(value)
    parts = value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else ()
    return sum(numbers_in(part, seen) for part in parts)


@pytest.mark.slow
@pytest.mark.parametrize("kind", census.TYPES)
def test_every_type_of_the_census_is_sized_as_its_real_cache_or_refused(kind):
    if (hf := census.build(kind)) is None:
        pytest.skip("it cannot be built at a tiny size")
    try:
        cache = find_shape(hf.config).cache
    except LabkitError as refusal:
        assert "Cannot size" in str(refusal) or "no KV cache" in str(refusal)
        assert f"`{kind}`" in DOCS or not IS_THE_DOCS_VERSION, refusal
        return
    assert (
        f"`{kind}`" not in DOCS.partition("These types are refused")[2].partition("\n\n")[0] or not IS_THE_DOCS_VERSION
    )
    is_sparse_latent = any(layer.top_k and layer.key_heads == 1 for layer in cache.keys)
    if is_sparse_latent and transformers.__version__.startswith("5.17"):
        pytest.skip("this version expands the latents that a server keeps")
    for tokens in (3, 11):  # within the census's windows, and past them
        with torch.no_grad():
            output = hf(input_ids=torch.arange(5, 5 + tokens)[None], use_cache=True)
        real = numbers_in([value for value in output.values() if isinstance(value, transformers.Cache)], set())
        # Between passes, transformers keeps one token fewer than the window. It never frees GPT-Neo's.
        kept = [min(tokens, layer.window - 1) if layer.window and kind != "gpt_neo" else tokens for layer in cache.kept]
        assert real == cache.state_numbers + sum(layer.numbers * n for layer, n in zip(cache.kept, kept, strict=True))


@pytest.mark.parametrize(
    ("name", "numbers", "gigabytes"),
    [  # the weights: the size of the checkpoint's text model, without a head for drafting
        ("gemma-4-26B-A4B", 112_640, 50.5),
        ("MiMo-V2-Flash", 111_360, 310),
        ("DeepSeek-V3.2", 61 * (512 + 64 + 128), 674),
        ("Kimi-K2-Instruct", 61 * 576, 1029),
        ("gpt-oss-120b", 36 * 2 * 8 * 64, 65.3),
        ("Qwen3-32B-FP8", 64 * 2 * 8 * 128, 34.3),
        ("Qwen3-30B-A3B", 48 * 2 * 4 * 128, 61.1),
        ("Qwen3.5-35B-A3B", 10 * 2 * 2 * 256, 69.3),
        ("Meta-Llama-3.1-70B/config.json", 80 * 2 * 8 * 128, 141.1),
    ],
)
def test_current_models(shared_data, name, numbers, gigabytes):
    path = shared_data / "configs" / name
    assert cache_calculator(str(path), 4096, 1)[1].startswith(f"{numbers:,} numbers per token")
    run = labkit.simulate(path, [(600, 3)], hardware="B200", gpus=8)
    assert run.environment["weight_bytes"] == pytest.approx(gigabytes * 1e9, rel=0.01)
    assert run.environment["model"] == name.partition("/")[0]


def test_gpt_oss_fits_one_card_and_a_hybrid_row_holds_its_state(shared_data):
    assert labkit.simulate(shared_data / "configs" / "gpt-oss-120b", [(9, 2)], hardware="H100").token_ids
    hybrid = labkit.simulate(shared_data / "configs" / "Qwen3.5-35B-A3B", [(15, 2)], hardware="H100")
    assert hybrid.trace.peak_cache_bytes == 30 * (8192 * 4 * 2 + 32 * 128 * 128 * 4) + 16 * 10_240 * 2


def saved(folder, **changes):
    settings = tiny("mixtral").hf.config.to_dict() | changes
    (folder / "config.json").write_text(json.dumps(settings), encoding="utf-8")
    return folder


def test_a_config_its_file_its_folder_and_a_model_are_one_shape(tmp_path):
    givens = tiny("mixtral"), tiny("mixtral").hf.config, saved(tmp_path), tmp_path / "config.json"
    first, *others = (replace(find_shape(given), name="") for given in givens)
    assert others == [first] * 3 and first.experts


def test_a_known_architecture_under_a_type_of_its_own(tmp_path):
    own = {"model_type": "brand_new", "auto_map": {"AutoConfig": "own.OwnConfig"}}
    assert find_shape(saved(tmp_path, **own, architectures=["MixtralForCausalLM"])).experts
    with pytest.raises(LabkitError, match="does not know the model type.*'brand_new'.*upgrade transformers"):
        find_shape(saved(tmp_path, **own, architectures=["OwnForCausalLM"]))


@pytest.mark.parametrize("content", ["", "{", "[]", '{"model_type": "llama", "hidden_size": "wide"}', "{}"])
def test_a_broken_config_is_refused(tmp_path, content):
    (tmp_path / "config.json").write_text(content, encoding="utf-8")
    with pytest.raises(LabkitError, match="Cannot load|does not know"):
        find_shape(tmp_path / "config.json")


GROUP = {"weights": {"num_bits": 8, "type": "float"}, "input_activations": {"num_bits": 8}}


@pytest.mark.parametrize(
    ("settings", "body", "experts", "is_fp8"),
    [
        ({"quant_method": "fp8"}, 8, 8, True),
        ({"quant_method": "fp8", "modules_to_not_convert": ["model.layers.0.mlp.experts"]}, 8, 12, True),
        ({"quant_method": "awq", "bits": 4, "group_size": 128}, 4.156, 4.156, False),
        ({"quant_method": "bitsandbytes", "load_in_4bit": True}, 4.5, 4.5, False),
        (
            {"quant_method": "compressed-tensors", "config_groups": {"a": GROUP}, "ignore": ["re:.*experts$"]},
            8,
            16,
            True,
        ),
    ],
)
def test_weights_are_sized_as_stored(tmp_path, settings, body, experts, is_fp8):
    stored = find_shape(saved(tmp_path, quantization_config=settings)).stored
    assert (stored.body, stored.experts, stored.tables) == pytest.approx((body, experts, 16), abs=0.001)
    assert stored.is_fp8 == is_fp8


def test_a_format_that_is_not_understood_is_refused_unless_its_bits_are_given(tmp_path):
    folder = saved(tmp_path, quantization_config={"quant_method": "aqlm"})
    with pytest.raises(LabkitError, match="aqlm.*Give weight_bits"):
        labkit.simulate(folder, [(3, 2)])
    assert labkit.simulate(folder, [(3, 2)], weight_bits=4).environment["dtype"] == "4 bits"
