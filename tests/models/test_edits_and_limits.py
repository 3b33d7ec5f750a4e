"""Edited models, lengths past the probe's reach, and odd settings: the row alone, a note, or a refusal."""

import copy
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import peft
import pytest
import torch
import transformers
from transformers import PrefixConstrainedLogitsProcessor

import labkit
from labkit import LabkitError
from labkit.foundation.models import fingerprint
from labkit.textbook.caches.static import StaticStore
from labkit.textbook.detokenizer import Detokenizer
from tests.support.samples import their_beams
from tests.support.tiny import (
    GROUPED,
    VOCAB,
    alone,
    assert_exact,
    build,
    ids,
    randomised,
    scripted,
    talking,
    tiny,
    with_prefix,
)
from tests.support.tiny_encoders import WAVES, hear_alone, whisper

START, PROMPT = ids(9), ids(9) + [4, 5]


def with_lora():
    config = peft.LoraConfig(r=4, target_modules=["k_proj", "v_proj"], init_lora_weights=False, lora_alpha=32)
    return peft.get_peft_model(build("llama"), config).eval()


def test_a_peft_model_runs_and_a_prefix_follows_its_adapter():
    wrapped = with_lora()
    model = labkit.Model(wrapped)
    prefix = labkit.prefill(model, START)
    adapted = assert_exact(model, [PROMPT], prefix=prefix, kernel="stacked")
    assert adapted.token_ids == [alone(wrapped, PROMPT, 5)] and adapted.trace[0].tokens_computed == 2
    with wrapped.disable_adapter():
        plain = assert_exact(model, [PROMPT], prefix=prefix, kernel="stacked")
    assert plain.token_ids != adapted.token_ids and "computed again" in plain.notes[0]
    assert assert_exact(model, [PROMPT], prefix=prefix).trace[0].tokens_computed == 2


def test_prompt_tuning_is_refused_for_its_true_cause():
    tuned = peft.get_peft_model(build("llama"), peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2))
    with pytest.raises(LabkitError, match="changes the inputs.*LoRA"):
        labkit.Model(tuned)


def test_a_prefix_is_refused_after_an_edit_of_one_embedding():
    model = labkit.Model(build("llama"))
    prefix = labkit.prefill(model, START)
    assert_exact(labkit.Model(copy.deepcopy(model.hf)), [PROMPT], prefix=prefix)
    model.hf.model.embed_tokens.weight.data[START[3]] *= -1
    with pytest.raises(LabkitError, match="edit of the weights"):
        labkit.generate(model, [PROMPT], prefix=prefix)


def swap_rows(weight):
    weight.data[[0, 9]] = weight.data[[9, 0]]


def swap_columns(weight):
    weight.data[:, [1, 6]] = weight.data[:, [6, 1]]


def negate(weight):
    weight.data.neg_()


@pytest.mark.parametrize("edit", [swap_rows, swap_columns, negate])
def test_packed_weights_follow_an_edit_that_keeps_every_sum(edit):
    model = labkit.Model(build("llama"))
    before = assert_exact(model, [PROMPT], 12, kernel="stacked")
    edit(model.hf.model.layers[0].self_attn.v_proj.weight)
    assert assert_exact(model, [PROMPT], 12, kernel="stacked").token_ids != before.token_ids


@pytest.mark.parametrize("edit", [swap_rows, swap_columns, negate])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_checksums_of_a_gpu_see_the_same_edits(edit, dtype):
    weight = torch.randn(16, 32, generator=torch.Generator().manual_seed(0)).to(dtype)
    before = torch.cat(fingerprint.checksums(weight))
    assert before.equal(torch.cat(fingerprint.checksums(weight.clone()))) and len(before) < weight.nbytes / 2
    edit(weight)
    assert not before.equal(torch.cat(fingerprint.checksums(weight)))


def test_a_fused_block_follows_patched_code_and_attributes(monkeypatch):
    model = labkit.Model(build("llama"))
    seen = [assert_exact(model, [PROMPT], 12, kernel="stacked").token_ids]
    model.hf.model.layers[0].self_attn.scaling = 3.0
    seen.append(assert_exact(model, [PROMPT], 12, kernel="stacked").token_ids)
    monkeypatch.setattr(sys.modules[type(model.hf).__module__], "rotate_half", lambda x: x)
    run = assert_exact(model, [PROMPT], 12, kernel="stacked")
    assert len({str(tokens) for tokens in [*seen, run.token_ids]}) == 3 and "torch's own" in run.notes[0]


def test_a_probe_is_kept_until_the_model_is_edited():
    model, calls = labkit.Model(build("llama")), []
    assert_exact(model, [PROMPT])
    model.hf.register_forward_pre_hook(lambda *_: calls.append(1))
    assert len(labkit.generate(model, [PROMPT], max_new_tokens=3).trace) == len(calls)
    model.hf.lm_head.weight.data *= 1.5
    assert_exact(model, with_prefix(5, 1, 4), layout="gap")


def test_special_ids_and_the_pad_follow_the_tokenizer():
    model = talking()
    script = model.tokenizer("a~b").input_ids
    options = {"max_new_tokens": 3, "logits_processors": [scripted(1, script)], "layout": "padded"}
    assert labkit.generate(model, ["x"], **options).texts == ["a~b"]
    model.tokenizer.add_special_tokens({"pad_token": "~"})
    run = labkit.generate(model, ["x"], **options)
    assert (run.texts, run.trace[0].pad_id) == (["ab"], script[1])


def of_type(kind, **settings):
    config = transformers.AutoConfig.for_model(kind, vocab_size=VOCAB, pad_token_id=0, eos_token_id=None, **settings)
    torch.manual_seed(0)
    return labkit.Model(randomised(transformers.AutoModelForCausalLM.from_config(config), 0))


def test_a_window_that_is_derived_from_another_key():
    sizes = dict(hidden_size=32, intermediate_size=48, num_hidden_layers=3, num_attention_heads=4)
    model = of_type("modernbert-decoder", **sizes, bos_token_id=1, cls_token_id=1, sep_token_id=2)
    assert assert_exact(model, [ids(120), ids(70, 1)]).layout == "equal_length"
    assert assert_exact(model, [ids(9), ids(4, 1)]).layout == "packed"


def test_queries_that_are_scaled_by_their_place_in_the_line():
    sizes = dict(GROUPED, head_dim=8, intermediate_size_mlp=48, num_local_experts=2, no_rope_layers=[1, 0])
    model = of_type("llama4_text", **sizes, floor_scale=32, attn_scale=1.0)
    run = assert_exact(model, [ids(30, seed) for seed in range(40)], 2)
    assert run.layout != "packed" and "floor_scale=32" in run.notes[0]
    assert assert_exact(model, [ids(9, seed) for seed in range(20)], 2).layout == "padded"


def test_a_window_that_the_config_misstates_is_caught_by_the_probe(monkeypatch):
    model = labkit.Model(build("mistral", sliding_window=40))
    monkeypatch.setattr("labkit.foundation.models.traits.layer_windows", lambda _: [40, None])
    assert assert_exact(model, [ids(60), ids(50, 1)]).layout == "padded"


@pytest.mark.parametrize("family", ["llama", "gpt2", "mistral", "qwen2", "gemma2", "phi3", "t5", "whisper", "codegen"])
def test_ordinary_configs_hold_nothing_that_we_do_not_understand(family):
    assert tiny(family).unknown_lengths == {}


def test_the_probe_runs_the_cache_that_the_run_will_use(monkeypatch):
    monkeypatch.setattr(StaticStore, "extend", lambda self, table, count: table.slots.extend([0] * count))
    model = labkit.Model(build("llama"))
    assert_exact(model, [PROMPT], cache="paged")
    with pytest.raises(LabkitError, match="cache='static'"):
        labkit.generate(model, [PROMPT])


def test_a_slight_fault_does_not_pass_for_rounding():
    def slip(_module, _args, inputs, output):
        output.logits *= 1.0005 if len(inputs["input_ids"]) > 1 and inputs["attention_mask"].ne(1).any() else 1

    hf = build("llama")
    hf.register_forward_hook(slip, with_kwargs=True)
    with pytest.raises(LabkitError, match="padded layout is not exact"):
        labkit.generate(labkit.Model(hf), [ids(3), ids(5)], layout="padded")
    assert not hf.get_input_embeddings()._forward_hooks


def test_a_roberta_decoder_gets_its_true_cause_and_a_way_out():
    model = of_type("roberta", **GROUPED, is_decoder=True)
    with pytest.raises(LabkitError, match="numbers its positions.*cache='none'"):
        labkit.generate(model, [PROMPT])
    assert_exact(model, [PROMPT, [5, 0, 7], [5, 6, 7]], cache="none")


def test_threads_take_turns():
    hf, prompts = build("llama"), with_prefix(5, 2, 7, 3)
    expected, together = [alone(hf, prompt, 20) for prompt in prompts], threading.Barrier(4)

    def work(layout):
        together.wait()
        return labkit.generate(labkit.Model(hf), prompts, max_new_tokens=20, layout=layout, kernel="stacked").token_ids

    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(work, ["packed", "padded"] * 2)) == [expected] * 4
    assert hf.config._attn_implementation == "sdpa" and not any("forward" in vars(part) for part in hf.modules())


@pytest.mark.parametrize("kernel", ["torch", "stacked"])
def test_autocast_does_not_reach_into_a_run(kernel):
    model, prompts = labkit.Model(build("llama")), with_prefix(5, 2, 7)
    with torch.autocast("cpu"):
        prefix = labkit.prefill(model, prompts[0][:4])
        run = labkit.generate(model, prompts, max_new_tokens=20, kernel=kernel, prefix=prefix)
        assert torch.is_autocast_enabled("cpu")
    comparison = run.compare(assert_exact(model, prompts, 20))
    assert comparison.same and comparison.drift < 1e-4


def test_products_in_fewer_bits_are_called_lossy():
    torch.set_float32_matmul_precision("medium")
    try:
        assert "fewer bits" in labkit.generate(labkit.Model(build("llama")), [PROMPT], max_new_tokens=1).lossy[0]
    finally:
        torch.set_float32_matmul_precision("highest")


@pytest.mark.parametrize("draft", [None, "lookup"])
def test_extreme_temperatures(draft):
    assert_exact(tiny(), [PROMPT], 9, temperature=1e-50, draft=draft)
    hot = labkit.generate(tiny(), [PROMPT], temperature=1e50, logits_processors=[scripted(11, [7])], draft=draft)
    assert set(hot.token_ids[0]) == {7}


@pytest.mark.parametrize("options", [{}, {"temperature": 1.0}, {"num_beams": 2}, {"draft": tiny(), "draft_tokens": 2}])
def test_a_processor_that_bans_every_token_is_named(options):
    def harmless(history, scores):
        return scores

    def ban_all(history, scores):
        return scores - (torch.inf if history.shape[1] > 12 else 0)

    with pytest.raises(LabkitError, match="processor ban_all leaves no token for prompt 1"):
        labkit.generate(tiny(), [[3], PROMPT], max_new_tokens=5, logits_processors=[harmless, ban_all], **options)


def test_a_ban_after_a_rejected_guess_does_not_count():
    def only_after_odd(history, scores):
        return scores - (torch.inf if history[0, -1] == 63 else 0)

    assert_exact(tiny(), [ids(4)], 4, logits_processors=[only_after_odd], draft=lambda *_: [63], draft_tokens=1)


@pytest.mark.parametrize("beams", [1, 3])
def test_prefix_constraints_know_their_prompt(beams):
    prompts = [ids(4), ids(6, 1)]

    def allowed(prompt, history):
        return list(range(10 * prompt + 2, 10 * prompt + 9))

    processor = PrefixConstrainedLogitsProcessor(allowed, beams)
    run = labkit.generate(tiny(), prompts, max_new_tokens=5, num_beams=beams, logits_processors=[processor])
    for number, prompt in enumerate(prompts):
        own = {"prefix_allowed_tokens_fn": lambda _, history, number=number: allowed(number, history)}
        assert run.token_ids[number] == their_beams(tiny(), prompt, max_new_tokens=5, num_beams=beams, **own)


@pytest.mark.parametrize(
    ("settings", "task"),
    [({"language": "de", "task": "translate"}, 53), ({"forced_decoder_ids": [[1, 51], [2, 53]]}, 52)],
)
def test_whisper_follows_the_language_and_task_of_its_generation_config(settings, task):
    model = whisper(**settings)
    run = labkit.generate(model, WAVES[:1], max_new_tokens=4)
    assert (run.prompt_ids, run.token_ids) == ([[1, 51, 53, 54]], [hear_alone(model, WAVES[0], 4, [1, 51, 53, 54])])
    assert labkit.generate(model, WAVES[:1], max_new_tokens=1, language="en").prompt_ids == [[1, 50, task, 54]]


def test_a_switch_that_does_nothing_gets_a_note():
    assert "cache_bits does nothing" in assert_exact(tiny(), [PROMPT], cache="static", cache_bits=4).notes[0]


@pytest.mark.parametrize("where", ["before the text", "before the token"])
def test_an_interrupt_leaves_whole_rows(monkeypatch, where):
    model, add, calls = talking(), Detokenizer.add, []
    whole = labkit.generate(model, ["abc"], max_new_tokens=6, logits_processors=[scripted(3, range(70, 76))])

    def interrupt(self, token):
        calls.append(token)
        if len(calls) == 3:
            if where == "before the token":
                sys._getframe(1).f_locals["self"].output.pop()
            raise KeyboardInterrupt
        add(self, token)

    monkeypatch.setattr(Detokenizer, "add", interrupt)
    with pytest.warns(UserWarning, match="0 of 1 rows"):
        run = labkit.generate(model, ["abc"], max_new_tokens=6, logits_processors=[scripted(3, range(70, 76))])
    kept = 3 if where == "before the text" else 2
    assert (run.token_ids[0], run.logprobs[0]) == (whole.token_ids[0][:kept], whole.logprobs[0][:kept])
    assert run.texts[0] == whole.texts[0][:kept]


def test_an_overflow_in_float16_is_named():
    hf = build("llama")
    hf.model.layers[0].mlp.down_proj.weight.data *= 1e5
    with pytest.raises(LabkitError, match="overflows in float16.*bfloat16"):
        labkit.generate(labkit.Model(hf.half()), [PROMPT])
    late = build("llama").half()
    late.model.embed_tokens.weight.data[2] = torch.inf  # an id that the probe does not use
    with pytest.raises(LabkitError, match="overflows in float16"):
        labkit.generate(labkit.Model(late), [[3, 2]])


def test_only_a_key_that_the_model_reads_is_taken_for_a_length():
    heard = build("whisper", suppress_tokens=[2, 7], begin_suppress_tokens=[3])
    assert labkit.Model(heard).unknown_lengths == {}
    model = labkit.Model(build("llama", attention_chunk_size=4, context_tokens=2))
    assert assert_exact(model, [ids(12), ids(9, 1)]).layout == "packed"


@pytest.mark.parametrize("window", [8, 12, 16, 20, 32])
def test_a_model_that_breaks_ties_among_its_keys_is_refused_past_its_window(window):
    config = transformers.AutoConfig.for_model("doge", vocab_size=64, keep_window_size=window, **GROUPED)
    model = labkit.Model(randomised(transformers.AutoModelForCausalLM.from_config(config), 1))
    for layer in model.hf.model.layers:
        layer.self_attn.A.data.normal_(0, 0.25, generator=torch.Generator().manual_seed(0))
    with pytest.raises(LabkitError, match="Doge"):
        labkit.generate(model, [ids(37, 3)], max_new_tokens=6)


def test_a_checkpoint_that_asks_for_its_router_s_logits():
    model = labkit.Model(build("mixtral", output_router_logits=True))
    assert_exact(model, [ids(5), ids(3, 1)])
    assert model.hf.config.output_router_logits
