"""The code in the README and the short pages of the manual, on the real model."""

import json
import re
import shutil

import pytest
from PIL import Image

import labkit
from labkit import plots
from labkit.cli.races import peers
from tests.conftest import ROOT


def run_page(name, smol, monkeypatch, tmp_path):
    monkeypatch.setattr(labkit, "load", lambda: smol, raising=False)
    monkeypatch.chdir(tmp_path)
    variables = {}
    for code in re.findall(r"```python\n(.*?)```", (ROOT / name).read_text(encoding="utf-8"), re.DOTALL):
        exec(code, variables)
    return variables


@pytest.mark.checkpoint
def test_each_recipe_gives_what_it_promises(smol, monkeypatch, tmp_path, capsys):
    made = run_page("docs/recipes.md", smol, monkeypatch, tmp_path)
    samples = made["samples"]
    assert len(set(samples.texts)) == 4
    assert samples.trace.tokens_computed < len(samples.prompt_ids[0]) + 4 * 17
    assert made["streamed"].texts[0] in capsys.readouterr().out
    assert json.loads(made["reply"].texts[0]).keys() == {"city", "is_capital"}
    with Image.open(tmp_path / "kv-cache.png") as chart:
        assert chart.size == (1920, 720)


@pytest.mark.checkpoint
def test_the_page_on_quantization_runs_and_its_perplexity_is_transformers(smol, monkeypatch, tmp_path):
    made = run_page("docs/quantization.md", smol, monkeypatch, tmp_path)
    full, weights, cache = made["reports"].values()
    tokens = smol.tokenizer(made["texts"], return_tensors="pt").input_ids
    assert full.perplexity == pytest.approx(smol.hf(tokens, labels=tokens).loss.exp().item(), rel=1e-4)
    assert full.kl == 0 < cache.kl < weights.kl and made["small"].weight_bytes < smol.weight_bytes / 5
    reply = made["runs"]["4-bit weights"]
    plain = peers.generate(made["small"], reply.prompt_ids, 1, **peers.greedy(smol, 4))
    assert reply.token_ids[0][:4] == plain[0] and made["picture"].png()


@pytest.mark.checkpoint
def test_the_page_on_plots_runs_and_lists_them_all(smol, monkeypatch, tmp_path):
    run_page("docs/plots.md", smol, monkeypatch, tmp_path)
    assert {path.name for path in tmp_path.iterdir()} == {"pass.png", "idea.svg"}
    page = (ROOT / "docs" / "plots.md").read_text(encoding="utf-8")
    assert set(re.findall(r"`(draw_\w+|Picture|Diagram)\(", page)) == set(plots.__all__)


@pytest.mark.checkpoint
def test_the_page_on_replays_makes_a_small_file(smol, monkeypatch, tmp_path):
    made = run_page("docs/replays.md", smol, monkeypatch, tmp_path)
    assert made["drafted"].trace.accepted_tokens and (tmp_path / "race.html").stat().st_size < 100_000


@pytest.mark.checkpoint
def test_the_page_on_policies_runs(smol, monkeypatch, tmp_path):
    made = run_page("docs/policies.md", smol, monkeypatch, tmp_path)
    assert made["real"].trace[0].rows == [1] and made["estimate"].record()["largest_pass"] < 512 + 50


@pytest.mark.slow
def test_the_recipe_sizes_a_deployment_in_ten_lines(shared_data, monkeypatch, tmp_path, capsys):
    monkeypatch.setattr("labkit.simulation.search.WORK", 0)  # the smallest samples
    shutil.copy(shared_data / "traces" / "azure.csv", tmp_path / "AzureLLMInferenceTrace_conv.csv")
    run_page("docs/simulation.md", None, monkeypatch, tmp_path)
    gpus = {name: int(count) for name, count in re.findall(r"(?m)^(.+): (\d+) H100s", capsys.readouterr().out)}
    assert gpus["FP8 and caching"] < min(gpus["FP8"], gpus["prefix caching"])
    assert max(gpus["FP8"], gpus["prefix caching"]) < 0.7 * min(gpus["plain"], gpus["a draft"])
    recipe = (ROOT / "docs" / "simulation.md").read_text(encoding="utf-8").split("```python\n")[2].split("```")[0]
    assert len(recipe.splitlines()) <= 10
