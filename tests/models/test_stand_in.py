"""The stand-in's own refusals, without which the GPU tests would show nothing; and what only a stand-in can stage."""

import json
import subprocess
import sys
from dataclasses import replace

import pytest
import torch
from transformers.integrations import hub_kernels
from transformers.utils import is_kernels_available

import labkit
from labkit import LabkitError
from labkit.bench.machine import peak_tensor_bytes
from labkit.foundation.gpu import attention
from tests.conftest import ROOT
from tests.support.stand_in import CARDS, Card
from tests.support.tiny import assert_exact, assert_within_rounding, build, talking, with_prefix

TOO_OLD = Card("GTX 1060", "cuda", (6, 1), 6 << 30, has_kernels=False)
TOO_SMALL = Card("MX550", "cuda", (7, 5), 2 << 30)
VIRTUAL_MAC = replace(CARDS["Mac"], has_kernels=False)


@pytest.fixture
def folder(tmp_path):
    build("llama").save_pretrained(tmp_path)
    return tmp_path


@pytest.mark.parametrize(
    "mistake",
    [
        lambda there, here: there + here,
        lambda there, here: torch.cat([there, here]),
        lambda there, here: here[there],
        lambda there, here: there[:2].view(2, 1).numpy(),
        lambda there, here: torch.rand(2, device=there.device, generator=torch.Generator()),
    ],
)
@pytest.mark.parametrize("card", CARDS)
def test_a_mix_up_of_devices_raises(stand_in, card, mistake):
    device = stand_in(card).device
    with pytest.raises((RuntimeError, TypeError), match="device"):
        mistake(torch.arange(3).to(device), torch.arange(3))


def test_a_mac_has_no_float64(stand_in):
    with pytest.raises(TypeError, match="float64"):
        torch.ones(2, device=stand_in("Mac").device).double()


def test_a_graph_freezes_what_python_decided(stand_in):
    gpu = stand_in("T4")
    x, graph, factor = torch.ones(1, device=gpu.device), torch.cuda.CUDAGraph(), 2
    with torch.cuda.graph(graph):
        y = x * factor
    factor = 3
    x += 4
    graph.replay()
    assert y.item() == 10
    with pytest.raises(RuntimeError, match="capturing"), torch.cuda.graph(graph):
        x.item()


@pytest.mark.parametrize(("card", "key_heads", "holds_scores"), [("T4", 2, True), ("T4", 4, False), ("A100", 2, False)])
def test_the_math_kernel_holds_the_table_of_scores(stand_in, card, key_heads, holds_scores):
    like = {"device": stand_in(card).device, "dtype": torch.float16}
    queries, keys = torch.ones(1, 4, 500, 8, **like), torch.ones(1, key_heads, 500, 8, **like)
    fused = torch.nn.functional.scaled_dot_product_attention
    assert (peak_tensor_bytes(lambda: fused(queries, keys, keys, enable_gqa=True)) > 4 * 500 * 500) == holds_scores


def test_the_package_knows_nothing_of_the_stand_in():
    sources = [path.read_text(encoding="utf-8") for path in (ROOT / "labkit").rglob("*.py")]
    assert sources and not any("tests.support.stand_in" in source or "on_stand_in" in source for source in sources)


@pytest.mark.parametrize(
    ("card", "reason"),
    [(TOO_OLD, "no kernel image"), (VIRTUAL_MAC, "on the mps device"), (TOO_SMALL, "only 2.1 GB")],
    ids=lambda each: getattr(each, "name", ""),
)
def test_a_gpu_that_cannot_do_the_work_is_passed_over_with_one_word(stand_in, folder, capsys, card, reason):
    stand_in(card)
    capsys.readouterr()
    models = [labkit.load(folder) for _ in range(2)]
    (word,) = capsys.readouterr().err.splitlines()
    assert "using the CPU" in word and reason in word and "LABKIT_DEVICE" in word
    assert [(model.device.type, model.dtype) for model in models] == [("cpu", torch.float32)] * 2
    assert_exact(models[0], with_prefix(5, 1, 4))


def test_a_small_card_is_used_when_it_is_asked_for(stand_in, folder, monkeypatch):
    stand_in(TOO_SMALL)
    assert labkit.load(folder, device="cuda").device.type == "cuda"
    monkeypatch.setenv("LABKIT_DEVICE", "cuda")
    assert labkit.load(folder).device.type == "cuda"


def test_a_card_without_kernels_is_refused_when_it_is_asked_for(stand_in, folder, monkeypatch):
    stand_in(TOO_OLD)
    assert labkit.load(folder, device="auto").device.type == "cpu"
    monkeypatch.setenv("LABKIT_DEVICE", "cuda")
    with pytest.raises(LabkitError, match="no kernel image.*Unset LABKIT_DEVICE"):
        labkit.load(folder)


def change_config(folder, **changes):
    config = folder / "config.json"
    config.write_text(json.dumps(json.loads(config.read_bytes()) | changes), encoding="utf-8")


def test_a_config_cannot_name_a_kernel_from_the_hub(stand_in, tmp_path):
    build("mixtral").save_pretrained(tmp_path)
    change_config(tmp_path, attn_implementation="kernels-community/flash-attn2", experts_implementation="sonicmoe")
    stand_in("A100")
    model = labkit.load(tmp_path, dtype="float32")
    assert model.attention == "sdpa" and model.config._experts_implementation != "sonicmoe"
    assert_exact(model, with_prefix(5, 1, 4))


@pytest.mark.skipif(not is_kernels_available(), reason="without the kernels package, transformers fetches none")
def test_a_format_that_needs_code_from_the_hub_gets_it_only_with_trust(stand_in, folder, monkeypatch):
    def fetch(kernel, **_):
        raise OSError(f"fetched {kernel}")

    monkeypatch.setattr(hub_kernels, "get_kernel_hub", fetch)
    change_config(folder, quantization_config={"quant_method": "eetq"})
    stand_in("A100")
    with pytest.raises(LabkitError, match="needs the code of kernels-community/.*trust_remote_code=True"):
        labkit.load(folder)
    with pytest.raises(LabkitError, match="fetched kernels-community/"):
        labkit.load(folder, trust_remote_code=True)


def test_variable_length_attention_that_fails_leaves_a_note_with_the_cause(stand_in, monkeypatch):
    def broken(*_, scale, window_size):
        raise RuntimeError("no kernel for this card")

    monkeypatch.setattr(attention, "variable_length_routine", lambda: broken)
    model = labkit.Model(build("llama").to(stand_in("A100").device, torch.bfloat16))
    run = labkit.generate(model, with_prefix(6, 2, 5), max_new_tokens=4)
    (note,) = run.notes
    assert "variable-length attention" in note and "RuntimeError (no kernel for this card)" in note
    assert_within_rounding(run, model)


def test_a_wait_never_breaks_a_capture(stand_in):
    gpu = stand_in("T4")
    model = labkit.Model(build("llama").to(gpu.device))
    model.hf.model.norm.register_forward_hook(lambda _, __, states: states if states.isfinite().all() else None)
    assert_exact(model, with_prefix(6, 2, 5), cuda_graphs=True)
    assert (gpu.counts["captures"], gpu.counts["broken captures"], gpu.sync_debug_mode) == (1, 0, 0)


@pytest.mark.usefixtures("stand_in")
def test_the_command_runs_on_a_stand_in_and_no_time_passes_for_a_gpus(tmp_path):
    model = talking()
    model.hf.save_pretrained(tmp_path / "model")
    model.tokenizer.save_pretrained(tmp_path / "model")
    (tmp_path / "in.txt").write_text("One, two,\nThe sky is\n", encoding="utf-8")
    command = "tests.support.stand_in T4 labkit run model in.txt --dtype float32 --max-new-tokens 4 --save run.json"
    done = subprocess.run([sys.executable, "-m", *command.split()], cwd=tmp_path, capture_output=True)
    assert done.returncode == 0 and b"Every time below is a CPU's" in done.stderr
    run = labkit.Run.load(tmp_path / "run.json")
    assert (run.environment["device"], run.environment["hardware"]) == ("cuda", "a CPU standing in for the T4")
    assert run.token_ids == labkit.generate(model, ["One, two,", "The sky is"], max_new_tokens=4).token_ids
