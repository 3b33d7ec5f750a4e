"""Files in the shapes of the public sets that people try first. The rows are our own."""

import json
from types import SimpleNamespace

import pandas
import pytest

from labkit.data.export import write_csv
from labkit.data.files import read_prompts
from labkit.data.scoring import Accuracy, Mark
from labkit.errors import LabkitError
from labkit.foundation.inputs.adapter import token_ids
from tests.support.data_files import parquet, read
from tests.support.tiny import talking


def jsonl(records):
    return "\n".join(map(json.dumps, records))


def turns(*speakers):
    return [{"from": speaker, "value": f"{speaker} {i}"} for i, speaker in enumerate(speakers)]


def user(text):
    return {"role": "user", "content": text}


SAVERS = {"a.jsonl": jsonl, "a.json": json.dumps, "a.parquet": parquet}
ALPACA = [
    {"instruction": "Sort.", "input": "b, a", "output": "a, b"},
    {"instruction": "Hi", "input": "", "output": "!"},
]
SHAPES = {
    "MT-Bench": ([{"question_id": 1, "turns": ["One?", "Two?"], "reference": ["1", "2"]}], ["One?"]),
    "MT-Bench on the Hub": ([{"prompt_id": n, "prompt": [n, "Two?"], "reference": []} for n in "ab"], ["a", "b"]),
    "Alpaca": (ALPACA, ["Sort.\n\nb, a", "Hi"]),
    "Alpaca on the Hub": ([row | {"text": "with the reply"} for row in ALPACA], ["Sort.\n\nb, a", "Hi"]),
    "SVAMP": ([{"Body": "Bo has 2 hats. ", "Question": "How many?"}], ["Bo has 2 hats. How many?"]),
    "a count of turns": ([{"question": "Why?", "turns": 2}], ["Why?"]),
    "ShareGPT": (
        [
            {"id": "a", "conversations": turns("human", "gpt")},
            {"id": "b", "conversations": []},
            {"id": "c", "conversations": turns("gpt")},
            {"id": "d", "conversations": turns("human", "gpt", "human", "gpt")},
        ],
        [[user("human 0")], [user("human 0"), {"role": "assistant", "content": "gpt 1"}, user("human 2")]],
    ),
}


@pytest.mark.parametrize("name", SAVERS)
@pytest.mark.parametrize("shape", SHAPES)
def test_each_shape_is_read_without_a_flag(shape, name):
    records, prompts = SHAPES[shape]
    task = read(name, SAVERS[name](records))
    assert (task.prompts, task.answers) == (prompts, None)


def test_what_was_chosen_or_left_out_is_said():
    said = {shape: read("a.json", json.dumps(records)).describe() for shape, (records, _) in SHAPES.items()}
    assert "the first turn" in said["MT-Bench"] and "'instruction' and 'input'" in said["Alpaca"]
    assert "up to its last question); skipped 2" in said["ShareGPT"]


def test_the_refusal_names_a_flag_that_joins_two_columns():
    content = "text,question\nA tale.,Who?"
    with pytest.raises(LabkitError, match=r"--prompt-column body\+question"):
        read("a.csv", content)
    assert read("a.csv", content, prompt_column="text+question").prompts == ["A tale.\n\nWho?"]
    assert read("a.csv", "id,a+b\n1,x", prompt_column="a+b").prompts == ["x"]


@pytest.mark.parametrize("name", SAVERS)
def test_gsm8k_is_scored_on_its_result(name):
    answers = ["3 + 4 = <<3+4=7>>7 figs.\n#### 7", "Twice 600.\n#### 1,200", "#### -2"]
    task = read(name, SAVERS[name]([{"question": "How many?", "answer": answer} for answer in answers]))
    run = SimpleNamespace(texts=["7", "2 * 600 = 1200.\nSo it is $1,200.", "2"], finish_reasons=["eos"] * 3)
    assert task.marks(run) == [Mark("7", "7", True), Mark("1,200", "1,200", True), Mark("-2", "2", False)]
    assert task.score(run) == Accuracy(2, 3) and task.max_new_tokens == 256


CALL = {"type": "function", "function": {"name": "add", "arguments": {"x": 1.5}}}
CHAT = [
    {"role": "user", "name": "Bo", "content": "Add."},
    {"role": "assistant", "content": None, "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": "1", "content": "3"},
    {"role": "assistant", "content": "The answer is: "},
]
CHAT_SAVERS = SAVERS | {"a.csv": write_csv, "pandas.csv": lambda rows: pandas.DataFrame(rows).to_csv()}


@pytest.mark.parametrize("name", CHAT_SAVERS)
@pytest.mark.parametrize("chat", [CHAT, [user([{"type": "text", "text": "Hi"}])]], ids=["tools", "parts"])
def test_a_chat_from_a_file_is_the_prompt_that_python_gives(name, chat):
    model = talking()
    model.tokenizer.chat_template = "{% for m in messages %}{{ m | tojson(sort_keys=True) }}{{ m.content }}{% endfor %}"
    (prompt,) = read(name, CHAT_SAVERS[name]([{"id": 1, "messages": chat}])).prompts
    assert prompt == chat and token_ids(model, prompt) == token_ids(model, chat)


def test_the_real_sets(shared_data):
    bench = read_prompts(shared_data / "spec-bench.jsonl")
    lines = (shared_data / "spec-bench.jsonl").read_text(encoding="utf-8").split("\n")
    assert bench.prompts == [json.loads(line)["turns"][0] for line in lines if line]
    first = json.loads((shared_data / "SVAMP.json").read_text(encoding="utf-8"))[0]
    assert read_prompts(shared_data / "SVAMP.json").prompts[0] == f"{first['Body']} {first['Question']}"
