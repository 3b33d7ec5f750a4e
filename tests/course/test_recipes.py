"""The code in the README and the short pages of the manual, on the real model."""

import json
import re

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
