"""Stops, the batching policies, streaming and interrupts."""

import pytest
import transformers
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

import labkit
from labkit.textbook.detokenizer import Detokenizer
from tests.support.tiny import alone, assert_exact, build, byte_tokenizer, ids, scripted, talking, tiny

MODEL = talking(byte_tokenizer([("x", "E"), ("D", "y")]))


def say(text, prompt="go", model=MODEL, **options):
    script = model.tokenizer(text, add_special_tokens=False).input_ids if isinstance(text, str) else text
    force = scripted(len(model.tokenizer(prompt).input_ids), script)
    return labkit.generate(model, [prompt], max_new_tokens=len(script), logits_processors=[force], **options)


@pytest.mark.parametrize("stops", [["END", "NDy"], ["NDy", "END"], "END"])
def test_a_stop_spans_tokens_and_the_earliest_wins(stops):
    run = say("xENDy and more", stop=stops)
    assert (run.texts, run.finish_reasons, len(run.token_ids[0])) == (["x"], ["stop"], 3)


@pytest.mark.parametrize("prompt", ["the END", "the EN"])
def test_only_generated_text_stops_a_row(prompt):
    run = say("D is fine", prompt, stop=["END"])
    assert (run.texts, run.finish_reasons) == (["D is fine"], ["length"])


def test_a_stop_of_several_bytes():
    run = say("é日本語 more", stop=["本"])
    assert (run.texts, len(run.token_ids[0])) == (["é日"], 2 + 3 + 3)


def test_a_special_token_can_be_a_stop_and_is_never_text():
    assert say("a<|end|>b", stop=["<|end|>"]).finish_reasons == ["stop"]
    assert say("a<|end|>b").texts == ["ab"]


def sentencepiece():
    pieces = ["<unk>", "▁", "▁a", "▁b", "a", "b", *(f"<0x{byte:02X}>" for byte in range(256))]
    core = Tokenizer(models.Unigram([(piece, -1.0) for piece in pieces], 0, byte_fallback=True))
    core.pre_tokenizer = pre_tokenizers.Metaspace()
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    core.decoder = decoders.Sequence(steps)
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, unk_token="<unk>")


@pytest.mark.parametrize("prompt", ["a b", "a 日本"])
def test_a_completion_keeps_its_leading_spaces(prompt):
    model = talking(sentencepiece())
    run = say([1, 1, 2, *(6 + byte for byte in "語語".encode()), 3], prompt, model)
    assert run.texts == ["   a語語 b"]
    assert prompt + run.texts[0] == model.tokenizer.decode(run.prompt_ids[0] + run.token_ids[0])


@given(st.text("ab é日😀\n", max_size=20), st.lists(st.text("ab é日", min_size=1, max_size=3), max_size=3))
def test_text_equals_a_search_of_the_whole(whole, stops):
    text = Detokenizer(MODEL.tokenizer, MODEL.special_ids, stops)
    for token in MODEL.tokenizer(whole).input_ids:
        text.add(token)
        if text.stopped:
            break
    text.finish()
    seen = next((whole[:n] for n in range(len(whole)) if any(stop in whole[:n] for stop in stops)), whole)
    assert text.text == seen[: min((seen.index(stop) for stop in stops if stop in seen), default=None)]


@pytest.mark.parametrize("tokens", [MODEL.tokenizer("ab é" * 300).input_ids, MODEL.tokenizer("é").input_ids[:1] * 900])
def test_a_token_costs_the_same_however_long_the_text(tokens):
    class Counting:
        longest = 0

        def decode(self, ids, **options):
            self.longest = max(self.longest, len(ids))
            return MODEL.tokenizer.decode(ids, **options)

    text = Detokenizer(Counting(), frozenset(), ["ab éx"])
    for token in tokens:
        text.add(token)
        assert len(text.held) <= 5
    assert text.tokenizer.longest <= 24


@pytest.mark.parametrize(("eos", "length"), [(2, 3), ([2, 9], 2), (0, 4), (None, 5), ([], 5)])
def test_eos_ids(eos, length):
    model = labkit.Model(build("llama", eos_token_id=5))
    force = scripted(1, [5, 9, 2, 0, 7])
    run = labkit.generate(model, [[3]], max_new_tokens=5, eos_token_id=eos, logits_processors=[force])
    assert (len(run.token_ids[0]), run.finish_reasons) == (length, ["length" if length == 5 else "eos"])
    assert labkit.generate(model, [[3]], logits_processors=[force]).token_ids == [[5]]


def test_each_row_has_its_own_stops_callable_and_limit():
    force = scripted(1, MODEL.tokenizer("abcdefgh").input_ids)
    run = labkit.generate(
        MODEL,
        ["1", "2", "3", "4"],
        logits_processors=[force],
        max_new_tokens=[8, 8, 8, 2],
        stop=[["b"], ["e"], [], []],
        stop_when=[None, None, lambda ids, text: text.endswith("c"), None],
    )
    assert run.texts == ["a", "abcd", "abc", "ab"]
    assert run.finish_reasons == ["stop", "stop", "stop", "length"]


@pytest.mark.parametrize("layout", ["padded", "packed"])
def test_the_work_of_each_policy(layout):
    def work(**policy):
        trace = assert_exact(
            tiny(), [ids(3, n) for n in range(4)], [8, 2, 2, 4], layout=layout, max_rows=2, **policy
        ).trace
        return len(trace), trace.wasted_tokens

    assert work(continuous=False, drop_finished=False) == (12, 6 + 2)
    assert work(continuous=False, drop_finished=True) == (12, 0)
    assert work(continuous=True) == (8, 0)


def test_a_newcomers_chunks_share_passes_with_decoding():
    prompts = [ids(2), ids(2, 1), ids(12, 2)]
    trace = assert_exact(tiny(), prompts, [9, 1, 2], continuous=True, max_rows=2, sort=False, chunk_size=4).trace
    assert [sorted(feed.count for feed in step.feeds) for step in trace if step.kind == "mixed"] == [[1, 4]] * 3


def test_no_row_runs_before_it_arrives():
    run = assert_exact(tiny(), [ids(3), ids(4, 1)], 3, arrivals=[0.05, 0])
    assert run.trace[0].rows == [1]
    assert min(step.started for step in run.trace if 0 in step.rows) >= 0.05
    for times, first, gaps in zip(run.token_times(), run.first_token_seconds(), run.token_gaps(), strict=True):
        assert (len(times), first, len(gaps)) == (3, times[0], 2) and min(first, *gaps) > 0


def test_streaming_never_shows_part_of_a_stop():
    events = []
    run = say("aENb é END", stop=["END"], on_token=lambda *event: events.append(event))
    assert [token for _, token, _ in events] == run.token_ids[0]
    assert [piece for _, _, piece in events if piece] == ["a", "ENb", " ", "é", " "]


def test_an_interrupt_keeps_the_finished_rows_and_the_model():
    model, calls = labkit.Model(build("llama")), []
    labkit.generate(model, [[3]], kernel="transposed")

    def interrupt(*_):
        calls.append(1)
        if len(calls) == 4:
            raise KeyboardInterrupt

    hook = model.hf.model.layers[1].register_forward_pre_hook(interrupt)
    with pytest.warns(UserWarning, match="1 of 2 rows"):
        run = labkit.generate(model, [ids(3), ids(4, 1)], max_new_tokens=[2, 9], kernel="transposed")
    hook.remove()
    assert run.finish_reasons == ["length", "interrupted"]
    assert run.token_ids == [alone(model.hf, ids(3), 2), alone(model.hf, ids(4, 1), 3)]
    assert not any("forward" in vars(module) for module in model.hf.modules())
    assert_exact(model, [ids(3)])
