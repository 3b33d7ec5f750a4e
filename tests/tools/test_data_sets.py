"""ASDiv, SVAMP and HumanEval, from files and from a stand-in for the Hub."""

import json
import os
from pathlib import Path
from types import SimpleNamespace

import datasets
import huggingface_hub
import pytest

from labkit.data.files import read_prompts
from labkit.data.humaneval import humaneval
from labkit.data.word_problems import SYSTEM_PROMPT, asdiv, svamp, word_problems
from labkit.errors import LabkitError

DATA = Path(__file__).parents[3] / "shared" / "data"
needs_data = pytest.mark.skipif(not DATA.is_dir(), reason="needs copies of the public data sets in ../shared/data")

ASDIV_ROWS = [
    {"body": "Ann has 4 figs.", "question": "How many? ", "answer": answer, "formula": "4"}
    for answer in ("4 (figs)", "Yes", "4; 5")
]
SVAMP_ROWS = [{"Body": "Bo has 2 hats.", "Question": "How many?", "Answer": 2.0, "Equation": "2"}]
HUB = {
    "EleutherAI/asdiv": {"validation": ASDIV_ROWS},
    "ChilleD/SVAMP": {"train": SVAMP_ROWS * 2, "test": SVAMP_ROWS},
    "openai/openai_humaneval": {"test": [{"prompt": "def f():\n", "test": "raise SystemExit"}]},
}


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """The real `datasets` library, reading folders where it would read the Hub."""
    real_builder = datasets.load_dataset_builder
    state = SimpleNamespace(size=100, error=None, seconds=0, timeouts=[])

    def dataset_info(name, timeout, **_):
        state.timeouts.append(timeout)
        if timeout < state.seconds:
            raise type("ReadTimeout", (Exception,), {})
        if state.error:
            raise state.error
        return SimpleNamespace(siblings=[SimpleNamespace(size=state.size)])

    def builder(name, config):
        if state.error:
            assert datasets.config.HF_HUB_OFFLINE  # or it would wait for the network
        if name not in HUB:
            raise ConnectionError("not in the cache")
        for split, rows in HUB[name].items():
            (tmp_path / name).mkdir(parents=True, exist_ok=True)
            (tmp_path / name / f"{split}.jsonl").write_text("\n".join(map(json.dumps, rows)), encoding="utf-8")
        return real_builder(str(tmp_path / name), config, cache_dir=str(tmp_path / "cache"))

    monkeypatch.setattr(huggingface_hub, "dataset_info", dataset_info)
    monkeypatch.setattr(datasets, "load_dataset_builder", builder)
    return state


def test_sets_come_from_the_hub(hub):
    both = asdiv() + svamp()
    assert both.answers == ["4", "2", "2", "2"]
    assert both.prompts[0] == [
        {"role": "system", "content": SYSTEM_PROMPT},
        {"role": "user", "content": "Ann has 4 figs. How many?"},
        {"role": "assistant", "content": "The answer is: "},
    ]
    assert both.skipped == {"no number in the answer": 1, "several numbers in the answer": 1}
    assert humaneval().prompts == ["def f():\n"]


def test_a_slow_hub_is_waited_for(hub):
    hub.seconds = 30
    assert len(asdiv()) == 1 and hub.timeouts[0] < 30 < hub.timeouts[1]


def test_a_hub_set_with_several_splits_asks_which(hub):
    with pytest.raises(LabkitError, match="'train', 'test'.*--split"):
        read_prompts("hf:ChilleD/SVAMP")
    with pytest.raises(LabkitError, match="tset.*--split"):
        read_prompts("hf:ChilleD/SVAMP", split="tset")
    assert read_prompts("hf:ChilleD/SVAMP", split="test").answers == ["2"]


def test_a_large_hub_set_is_refused_before_it_is_downloaded(hub):
    hub.size = 10**9
    with pytest.raises(LabkitError, match="limit of 50 MB"):
        asdiv()


def test_without_a_network_only_the_cache_is_tried(hub):
    was_offline, hub.error = datasets.config.HF_HUB_OFFLINE, OSError("no route")
    assert len(asdiv()) == 1
    with pytest.raises(LabkitError, match="Cannot reach.*local file"):
        read_prompts("hf:some/thing")
    hub.error.response = SimpleNamespace(status_code=401)
    with pytest.raises(LabkitError, match="no data set some/thing.*hf auth login"):
        read_prompts("hf:some/thing")
    assert was_offline == datasets.config.HF_HUB_OFFLINE


def test_a_file_is_known_by_its_columns(tmp_path):
    path = tmp_path / "problems.json"
    for name, rows in (("ASDiv", ASDIV_ROWS), ("SVAMP", SVAMP_ROWS)):
        path.write_text(json.dumps(rows), encoding="utf-8")
        assert word_problems(path).name == name
    path.write_text('[{"prompt": "x"}]', encoding="utf-8")
    with pytest.raises(LabkitError, match="neither ASDiv"):
        word_problems(path)


@needs_data
def test_the_whole_sets():
    first, second = word_problems(DATA / "asdiv.jsonl"), word_problems(DATA / "SVAMP.json")
    assert (len(first), len(second), len(first + second)) == (2089, 1000, 3089)
    assert (first.answers[0], second.answers[0]) == ("9", "51")
    assert first.describe() == (
        "ASDiv: 2,089 rows (Miao, Liang and Su 2020, CC BY-NC 4.0; asdiv.jsonl); "
        "skipped 56 (no number in the answer), 160 (several numbers in the answer)"
    )
    stubs = humaneval(DATA / "HumanEval.jsonl.gz")
    assert (len(stubs), stubs.answers, stubs.max_new_tokens) == (164, None, 192)
    assert stubs.prompts[0].endswith('"""\n')


@pytest.mark.checkpoint
def test_the_shared_prefix_is_about_45_tokens():
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    chats = [[{"role": "system", "content": SYSTEM_PROMPT}, {"role": "user", "content": text}] for text in "AB"]
    assert 43 <= len(os.path.commonprefix(tokenizer.apply_chat_template(chats, return_dict=False))) <= 47
