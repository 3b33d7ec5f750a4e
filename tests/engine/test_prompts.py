"""The shapes in which prompts arrive."""

import datasets
import numpy as np
import pandas
import pytest

import labkit
from labkit import LabkitError
from labkit.foundation.inputs.adapter import token_ids
from labkit.foundation.inputs.whisper import read_audio
from tests.support.tiny import talking, tiny

QUESTION = {"role": "user", "content": "2+2?"}
CALL = {"role": "assistant", "content": None, "tool_calls": [{"function": {"name": "add", "arguments": {}}}]}
RESULT = {"role": "tool", "content": "4"}


def rendered(model, chat, **options):
    return model.tokenizer.decode(token_ids(model, chat, **options))


def test_the_assistants_last_words_are_continued_but_closed_in_a_prefix():
    model, chat = talking(), [QUESTION, {"role": "assistant", "content": "The answer is: "}]
    assert rendered(model, chat) == "<s>user: 2+2?\nassistant: The answer is: "
    assert rendered(model, chat, reply=False) == "<s>user: 2+2?\nassistant: The answer is: \n"


@pytest.mark.parametrize("content", ["{{ m.content or '' }}", "{{ '' + m.content }}"])
def test_a_tool_call_is_rendered_by_the_template(content):
    model = talking()
    calls = "{% for call in m.tool_calls %}{{ call.function.name }}(){% endfor %}"
    model.tokenizer.chat_template = "{% for m in messages %}" + content + calls + "|{% endfor %}"
    assert rendered(model, [QUESTION, CALL, RESULT]) == "2+2?|add()|4|"
    assert rendered(model, [QUESTION, CALL]) == "2+2?|add()|"


@pytest.mark.parametrize("content", [None, 7, [{"type": "text"}]])
def test_content_that_is_no_text_is_not_called_an_image(content):
    with pytest.raises(LabkitError, match="content"):
        token_ids(talking(), [{"role": "user", "content": content}])


@pytest.mark.parametrize("table", [pandas.DataFrame, datasets.Dataset.from_dict])
def test_a_table_gives_its_only_column_or_is_refused(table):
    model = talking()
    run = labkit.generate(model, table({"question": ["a", "bc"]}), max_new_tokens=1)
    assert [model.tokenizer.decode(ids) for ids in run.prompt_ids] == ["a", "bc"]
    with pytest.raises(LabkitError, match="'question', 'answer'"):
        labkit.generate(model, table({"question": ["a"], "answer": ["b"]}))


def test_float_audio_at_the_scale_of_int16_is_scaled():
    samples = (np.sin(np.arange(800)) * 9000).astype(np.int16)
    assert np.array_equal(read_audio(samples.astype(np.float32), 16000), read_audio(samples, 16000))
    assert read_audio(samples / 6000, 16000).max() > 1  # only too loud
    with pytest.raises(LabkitError, match="unknown scale"):
        read_audio(samples * 65536.0, 16000)


@pytest.mark.parametrize("as_array", [False, True])
def test_ten_million_ids_are_refused_at_a_stated_limit(as_array):
    with pytest.raises(LabkitError, match="limit is 2,000,000"):
        labkit.generate(tiny("bloom"), [np.zeros(10**7, np.int8) if as_array else [0] * 10**7])
