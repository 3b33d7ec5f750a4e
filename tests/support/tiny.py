"""Tiny random models of real architectures, and the reference that every run is held to."""

from copy import deepcopy
from functools import cache

import pytest
import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

import labkit

VOCAB, WINDOW = 64, 6
ROUNDING = 32  # the most that a log-probability moves in 16 bits, in units of the dtype's epsilon
LLAMA = dict(hidden_size=32, intermediate_size=48, num_hidden_layers=2, num_attention_heads=4)
GROUPED = dict(LLAMA, num_key_value_heads=2)
GPT = dict(n_embd=32, n_layer=2, n_head=4)
FALCON = dict(hidden_size=32, num_hidden_layers=2, num_attention_heads=4)
VISION = dict(hidden_size=16, intermediate_size=16, num_hidden_layers=1, num_attention_heads=2, image_size=16)
FAMILIES = {
    "llama": ("llama", GROUPED),
    "gpt2": ("gpt2", GPT),
    "gpt_neo": (
        "gpt_neo",
        dict(hidden_size=32, num_layers=2, num_heads=4, attention_types=[[["global", "local"], 1]], window_size=WINDOW),
    ),
    "gpt_neox": ("gpt_neox", LLAMA),
    "gptj": ("gptj", dict(GPT, rotary_dim=4)),
    "codegen": ("codegen", dict(GPT, rotary_dim=4)),
    "falcon": ("falcon", FALCON),
    "falcon_alibi": ("falcon", dict(FALCON, alibi=True, multi_query=False, parallel_attn=False)),
    "bloom": ("bloom", dict(hidden_size=32, n_layer=2, n_head=4)),
    "opt": ("opt", dict(FALCON, ffn_dim=48, word_embed_proj_dim=32)),
    "biogpt": ("biogpt", LLAMA),
    "phi3": ("phi3", GROUPED),
    "qwen2": ("qwen2", GROUPED),
    "mistral": ("mistral", dict(GROUPED, sliding_window=WINDOW)),
    "gemma2": ("gemma2", dict(GROUPED, head_dim=8, sliding_window=WINDOW, attn_logit_softcapping=2.0)),
    "git": ("git", dict(LLAMA, vision_config=VISION)),
}
UNLISTED = {
    "stablelm": ("stablelm", GROUPED),
    "olmo2": ("olmo2", GROUPED),
    "qwen3": ("qwen3", dict(GROUPED, head_dim=8)),
    "starcoder2": ("starcoder2", dict(GROUPED, sliding_window=WINDOW)),
    "gpt_bigcode": ("gpt_bigcode", GPT),
    "mpt": ("mpt", dict(d_model=32, n_layers=2, n_heads=4)),
    "mixtral": ("mixtral", dict(GROUPED, num_local_experts=2)),
    "bart": (
        "bart",
        dict(d_model=32, decoder_layers=2, encoder_layers=2, decoder_attention_heads=4, forced_eos_token_id=None),
    ),
}
HYBRID = dict(GROUPED, layer_types=["linear_attention", "full_attention"])
DELTA = dict(HYBRID, head_dim=8, linear_key_head_dim=8, linear_value_head_dim=8)
DELTA |= dict(linear_num_key_heads=2, linear_num_value_heads=4)
EXPERTS = dict(num_experts=2, num_experts_per_tok=1, moe_intermediate_size=16, shared_expert_intermediate_size=16)
RECURRENT = {
    "qwen3_5": ("qwen3_5_text", DELTA),
    "qwen3_next": ("qwen3_next", DELTA | EXPERTS),
    "lfm2": ("lfm2", dict(GROUPED, layer_types=["conv", "full_attention"])),
    "granitemoehybrid": (
        "granitemoehybrid",
        dict(HYBRID, mamba_n_heads=8, mamba_d_state=8, mamba_chunk_size=4, num_local_experts=2)
        | dict(shared_intermediate_size=16, position_embedding_type="rope"),
    ),
    "mamba": ("mamba", dict(hidden_size=32, num_hidden_layers=2, state_size=4)),
    "mamba2": (
        "mamba2",
        dict(hidden_size=32, num_hidden_layers=2, num_heads=8, head_dim=8, state_size=8, n_groups=1, chunk_size=4),
    ),
}
SEQ2SEQ = {
    "t5": ("t5", dict(d_model=32, d_kv=8, d_ff=48, num_layers=2, num_heads=4, decoder_start_token_id=0)),
    "whisper": (
        "whisper",
        dict(d_model=32, encoder_layers=1, decoder_layers=2, encoder_attention_heads=4, decoder_attention_heads=4)
        | dict(encoder_ffn_dim=48, decoder_ffn_dim=48, max_source_positions=50, decoder_start_token_id=1)
        | dict(suppress_tokens=None, begin_suppress_tokens=None),
    ),
}


def randomised(hf, seed):
    """Default weights are so small that a wrong mask changes no token. These are large enough to show it."""
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for weight in hf.parameters():
            if weight.ndim > 1:
                weight.normal_(0, 0.25, generator=generator)
    return hf.eval()


def build(family, seed=0, attention=None, **changes):
    kind, settings = (FAMILIES | UNLISTED | RECURRENT | SEQ2SEQ)[family]
    common = dict(vocab_size=VOCAB, pad_token_id=0, bos_token_id=1, eos_token_id=None, tie_word_embeddings=False)
    config = transformers.AutoConfig.for_model(kind, **common | settings | changes)
    auto = {"t5": transformers.AutoModelForSeq2SeqLM, "whisper": transformers.AutoModelForSpeechSeq2Seq}
    torch.manual_seed(seed)
    hf = auto.get(kind, transformers.AutoModelForCausalLM).from_config(config, attn_implementation=attention)
    return randomised(hf, seed)


@cache
def tiny(family="llama", seed=0):
    return labkit.Model(build(family, seed))


@torch.no_grad()
def alone(hf, prompt, new_tokens, eos=(), process=None, **encoded):
    """The row by itself, uncached, in the plain transformers model."""
    ids = list(prompt)
    for _ in range(new_tokens):
        tensor = torch.tensor([ids], device=hf.device)
        scores = hf(**{"decoder_input_ids" if encoded else "input_ids": tensor}, **encoded, use_cache=False).logits
        scores = scores[:, -1].float()
        ids.append(int((process(tensor, scores) if process else scores).argmax()))
        if ids[-1] in eos:
            break
    return ids[len(prompt) :]


def ids(length, seed=0):
    return torch.randint(2, VOCAB, (length,), generator=torch.Generator().manual_seed(seed)).tolist()


def with_prefix(prefix_length, *suffix_lengths):
    return [ids(prefix_length, 99) + ids(length, seed) for seed, length in enumerate(suffix_lengths)]


def assert_exact(model, prompts, max_new_tokens=5, **options):
    run = labkit.generate(model, prompts, max_new_tokens=max_new_tokens, **options)
    limits = max_new_tokens if isinstance(max_new_tokens, list) else [max_new_tokens] * len(prompts)
    eos = run.settings["eos_token_id"]
    assert run.token_ids == [alone(model.hf, p, n, eos) for p, n in zip(prompts, limits, strict=True)]
    assert not run.lossy
    return run


@torch.no_grad()
def assert_within_rounding(run, model, allowed=None):
    """For a greedy run in 16 bits, where a near tie may flip. The reference is the same weights in float32."""
    exact, allowed = deepcopy(model.hf).float(), allowed or ROUNDING * torch.finfo(model.dtype).eps
    for prompt, tokens, logprobs in zip(run.prompt_ids, run.token_ids, run.logprobs, strict=True):
        logits = exact(torch.tensor([prompt + tokens], device=model.device), use_cache=False).logits
        expected = logits[0, len(prompt) - 1 : -1].log_softmax(-1).cpu()
        chosen = expected[range(len(tokens)), tokens]
        assert logprobs == pytest.approx(chosen.tolist(), abs=allowed)
        assert (expected.amax(-1) - chosen <= allowed).all()


def byte_tokenizer(merges=(), bos=False):
    """One token per byte, plus the given merges. It has no pad token."""
    vocab = {symbol: i for i, symbol in enumerate(["<s>", "<|end|>", *sorted(pre_tokenizers.ByteLevel.alphabet())])}
    vocab |= {a + b: len(vocab) + i for i, (a, b) in enumerate(merges)}
    core = Tokenizer(models.BPE(vocab, list(merges)))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    core.decoder = decoders.ByteLevel()
    if bos:
        core.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<s>", eos_token="<|end|>")
    turns = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}"
    tokenizer.chat_template = "<s>" + turns + "{% if add_generation_prompt %}assistant:{% endif %}"
    return tokenizer


def talking(tokenizer=None, family="llama", **changes):
    tokenizer = tokenizer or byte_tokenizer()
    return labkit.Model(build(family, vocab_size=len(tokenizer), **changes), tokenizer)


def scripted(prompt_length, script):
    """A logits processor that makes the model say `script`."""

    def force(history, scores):
        forced = torch.full_like(scores, -torch.inf)
        forced[:, script[min(history.shape[1] - prompt_length, len(script) - 1)]] = 0
        return forced

    return force


PATH_PROMPTS = with_prefix(6, 2, 5, 5)  # made here, since tests watch what torch does inside run_path
PATHS = [
    {},
    {"layout": "gap", "cache": "dynamic", "chunk_size": 3},
    {"layout": "padded", "window": 4, "sink_tokens": 1},
    {"cache": "paged", "block_size": 4, "num_beams": 2},
    {"cache": "quantized", "cache_bits": 4, "repetition_penalty": 1.2},
    {"draft": "lookup", "draft_tokens": 2, "temperature": 1.0, "top_k": 9, "top_p": 0.9, "seed": 0},
    {"draft": "self", "draft_tokens": 2, "temperature": 1.0, "seed": 0},
]


def run_path(model, options):
    options = options | ({"draft": model} if options.get("draft") == "self" else {})
    return labkit.generate(model, PATH_PROMPTS, max_new_tokens=[3, 6, 5], **options)


SLOT = 2 * 2 * 2 * 8 * 4  # bytes of one token in the tiny llama


def restored(small, original):
    """The plain transformers model with the quantized model's weights, which runs none of labkit's code."""
    hf, weights = deepcopy(original.hf), small.hf.state_dict()
    assert hf.load_state_dict(weights).missing_keys == []
    return hf
