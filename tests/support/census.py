"""Every causal model type in transformers, tiny, against the row alone.

`python -m tests.support.census` runs them all and writes the figures into docs/models.md; names as arguments run only
those.
The lengths to shrink are listed here by hand, so that the census does not share the engine's guess at them.
"""

import inspect
import re
import sys
import warnings
from collections import defaultdict
from functools import cache, partial

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import labkit
from tests.conftest import ROOT
from tests.support.tiny import randomised

TYPES = list(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
PAGE, MARK = ROOT / "docs" / "models.md", "<!-- what follows is written by `python -m tests.support.census` -->\n"
VOCAB, NEW_TOKENS, MOST_WEIGHTS = 128, 6, 30e6
TIE = 1e-4  # of the largest logit: closer than this, rounding decides between two tokens
LENGTHS = {
    6: "sliding_window window_size sliding_window_size attention_window_size keep_window_size floor_scale rel_extent "
    "log_scaling_n_floor index_topk index_num_local_tokens chunk_size mamba_chunk_size local_attention_window_len",
    12: "local_attention indexer_budget original_max_position_embeddings",
    4: "block_size index_block_size heavily_compressed_attention",
    2: "index_topk_blocks index_num_sink_tokens index_compression",
    40: "attention_chunk_size",
}
SIZES = {
    VOCAB: r"(.*_)?vocab_size(_per_layer_input|_base)?|encoder_hash_byte_group_vocab",
    32: r"hidden_size(_global)?|d_model|n_embd|emb_dim|embedding_(dim|size)|word_embed_proj_dim|lru_width"
    r"|(input|output)_embedding_size|attention_hidden_size|ple_embed_dim|(pronunciation|shape)_embed_dim",
    48: r".*intermediate_size.*|.*ffn_(dim|hidden_size)|dff|dim_ff|d_inner|feed_forward_size|prompt_mid_dim",
    4: r"(num_|n_|decoder_|encoder_|num_decoder_|num_encoder_|swa_num_)(attention_)?heads?|attention_heads"
    r"|(moe_)?num_(local_)?experts|n_routed_experts|zero_expert_num|index(er)?_n(um)?_heads|linear_num_(value_)?heads"
    r"|rotary_dim|split_ngram_parts",
    2: r"(swa_)?num_key_value_heads|num_query_groups|linear_num_key_heads|num_experts_per_tok(en)?|moe_(top_?)?k"
    r"|top_k_experts|heads_per_ngram|o_groups",
    8: r"(.*_)?head_dim|d_head|dim_head|kv_channels|.*_(lora_)?rank|hc_lowrank|(mamba_d|ssm)_state(_size)?|state_size"
    r"|hidden_size_per_layer_input|router_hidden_size|mamba_(n|num)_heads|mamba_d_head|attention_head_size",
    1: r"n_groups?|topk_group|num_expert_group|mamba_n_?groups",
}
LAYERS = ("num_hidden_layers", "n_layer", "n_layers", "num_layers", "decoder_layers", "encoder_layers")
LAYERS += ("num_decoder_layers", "num_encoder_layers", "num_blocks", "num_layers_per_stack")
# What a type needs besides, so that its sizes fit together.
SPECIAL = {
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    **{kind: {"head_dim": 8} for kind in ("hunyuan_v1_dense", "hunyuan_v1_moe", "ministral")},
    "nemotron": {"num_key_value_heads": 4},
    "qwen4_exp_text": {
        "indexer_n_heads": 2,
        "indexer_kv_heads": 1,
        "indexer_head_dim": 8,
        "indexer_budget": 12,
        "indexer_compress_ratio": 2,
    },
    "deepseek_v2": {"num_experts_per_tok": 2},
    "dots1": {"n_routed_experts": 4, "n_shared_experts": 1, "num_experts_per_tok": 2},
    "kolibri1_1": {"head_dim": 16, "index_head_dim": 16, "index_layers": None},
    "reformer": {"axial_pos_embds_dim": [16, 16]},
    "zamba": {
        "layers_block_type": ["linear_attention", "hybrid"] * 2,
        "attention_hidden_size": 64,
        "attention_head_dim": 16,
        "mamba_dt_rank": 4,
    },
    "zamba2": {
        "layers_block_type": ["linear_attention", "hybrid"] * 2,
        "hybrid_layer_ids": [1, 3],
        "attention_hidden_size": 64,
        "attention_head_dim": 16,
        "n_mamba_heads": 8,
        "mamba_headdim": 8,
    },
    "cohere_compass_text": {"rope_parameters": {"full_attention": {"rope_type": "default", "rope_theta": 1e4}}},
    "dbrx": {"attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8}},
    "falcon": {"num_kv_heads": 4},
    "mamba2": {"num_heads": 8},
    "falcon_h1": {"mamba_d_ssm": 64},
    "xmod": {"default_language": "en_XX"},
    "qwen2": {"use_sliding_window": True, "sliding_window": 6, "max_window_layers": 2, "layer_types": None},
    "lfm2": {"layer_types": ["conv", "full_attention"] * 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "bamba": {"attn_layer_indices": [1, 3]},
    "granitemoehybrid": {"layer_types": ["linear_attention", "full_attention"] * 2, "position_embedding_type": "rope"},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1, "use_mamba_kernels": False},
}


def shrunk(settings, depth):
    small = {}
    layers = next((settings[name] for name in LAYERS if isinstance(settings.get(name), int)), None)
    for name, value in settings.items():
        name = str(name)
        if name == "per_layer_config":
            value = {key: shrunk(own, depth) for key, own in value.items() if int(key) < (depth or 999)}
            for own in value.values():
                own |= {"num_key_value_heads": 4, "head_dim": 16} if "kv_lora_rank" in own else {}
        elif isinstance(value, dict) and name not in ("id2label", "label2id"):
            value = shrunk(value, depth)
        elif name.endswith("_token_id") and value is not None:
            value = None if name.endswith("eos_token_id") else min(value if isinstance(value, int) else 0, VOCAB - 1)
        elif isinstance(value, list) and depth and len(value) == layers:
            kinds = list(dict.fromkeys(map(str, value)))  # one layer of each kind, in their order
            firsts = [value[list(map(str, value)).index(kind)] for kind in kinds]
            value = ([firsts[0]] * depth + firsts)[-depth:]
        elif type(value) is int and value > 0:
            lengths = (length for length, names in LENGTHS.items() if name in names.split())
            sizes = (size for size, names in SIZES.items() if re.fullmatch(names, name))
            value = min(value, next(lengths, None) or next(sizes, value))
            if depth and name in LAYERS:
                value = min(value, depth)
        small[name] = value
    if "qk_rope_head_dim" in small and "qk_nope_head_dim" in small:  # latent attention
        small["num_key_value_heads"] = small["num_attention_heads"]
        small |= (
            {"qk_head_dim": small["qk_rope_head_dim"] + small["qk_nope_head_dim"]} if "qk_head_dim" in small else {}
        )
    if depth and small.get("num_kv_shared_layers"):
        small["num_kv_shared_layers"] = 2
        small["layer_types"] = ["sliding_attention", "full_attention"] * 2
    if small.get("mrope_section"):
        small["mrope_section"] = [1, 1, 2]
    return small


def build(kind):
    """Four layers; or all of them, where a config ties other settings to its depth. None if neither runs."""
    failure = None
    for depth in (4, None):
        try:
            default = transformers.AutoConfig.for_model(kind)
            settings = shrunk(default.to_dict(), depth) | (SPECIAL.get(kind, {}) if depth else {})
            if "is_decoder" in inspect.signature(type(default)).parameters:
                settings["is_decoder"] = True
            config = type(default).from_dict(settings)
            with torch.device("meta"):
                size = transformers.AutoModelForCausalLM.from_config(config).num_parameters()
            assert size < MOST_WEIGHTS, f"{size} weights"
            torch.manual_seed(0)
            hf = randomised(transformers.AutoModelForCausalLM.from_config(config), 0)
            logits_alone(hf, [5, 6, 7])
            return hf
        except Exception as error:
            failure = failure or error
    print(f"{kind}: {failure!r:.200}", file=sys.stderr)
    return None


@torch.no_grad()
def logits_alone(hf, tokens):
    ids = torch.tensor([tokens])
    return hf(input_ids=ids, attention_mask=torch.ones_like(ids), use_cache=False).logits[0, -1]


def is_exact(alone, prompts, run):
    """Each token, given those before it, must be the best one alone, and have the same log-probability."""
    for prompt, output, logprobs in zip(prompts, run.token_ids, run.logprobs, strict=True):
        for place, (token, logprob) in enumerate(zip(output, logprobs, strict=True)):
            logits = alone((*prompt, *output[:place]))
            room = TIE * logits[logits > -1e9].abs().max()
            if logits.max() - logits[token] > room or abs(logits.log_softmax(-1)[token] - logprob) > 10 * room:
                return False
    return not run.lossy


def verdicts(kind):
    """The outcome under each combination of options: "exact, LAYOUT", "refused: WHY", "WRONG" or "CRASH: WHY"."""
    if (hf := build(kind)) is None:
        return {}
    generator = torch.Generator().manual_seed(0)
    shared, *own = (torch.randint(3, 100, (n,), generator=generator).tolist() for n in (8, 1, 17, 6, 6))
    prompts = [shared + suffix for suffix in own]
    model, alone, outcomes = labkit.Model(hf), cache(partial(logits_alone, hf)), {}
    for name, options in COMBINATIONS.items():
        if model.is_recurrent:  # a draft is refused, and would hide the rest
            options = {key: value for key, value in options.items() if not key.startswith("draft")}
        try:
            run = labkit.generate(model, prompts, max_new_tokens=NEW_TOKENS, eos_token_id=None, **options)
            outcomes[name] = f"exact, {run.layout}" if is_exact(alone, prompts, run) else "WRONG"
        except labkit.LabkitError as refusal:
            outcomes[name] = f"refused: {refusal}"
        except Exception as error:
            outcomes[name] = f"CRASH: {error!r}"
    return outcomes


COMBINATIONS = {
    "defaults": {},
    "busy": dict(
        cache="paged",
        block_size=4,
        chunk_size=5,
        max_rows=3,
        continuous=True,
        draft="lookup",
        draft_tokens=2,
        on_progress=max,
    ),
    "gpu": dict(tuned_for="gpu", max_rows=3, cuda_graphs=True),
    "sliding": dict(cache="sliding", layout="padded", chunk_size=7),
}
CAUSES = {  # words of a refusal -> the docs' name for it
    "recurrent state of its own kind": "a recurrent state in a cache of its own kind",
    "recurrent state": "a recurrent state that needs more than the linear-attention layers",
    "takes no ordinary KV cache": "no KV cache",
    "keep more in their cache": "a cache that holds more than keys and values",
    "numbers its positions": "positions that count from the pad id",
    "is not causal": "not causal",
    "transformers' own cache": "fails or differs with transformers' own cache too",
    "cannot be run exactly with cache": "other logits with a cache, past a length in its config",
    "decoder without an encoder": "a Whisper decoder alone",
    "predicts": "not a text decoder",
}


def group_of(outcome):
    """Its line in the docs' table."""
    cause = next((name for words, name in CAUSES.items() if words in outcome), outcome)
    name = f"refused: {cause}" if outcome.startswith("refused") else outcome.replace(",", ", as")
    return name or "not built at a tiny size"


def summary(results):
    groups = defaultdict(list)
    for kind, outcomes in results.items():
        groups[group_of(outcomes.get("defaults", ""))].append(kind)
    table = "| under the defaults | types | which |\n| --- | --- | --- |\n"
    for name, kinds in sorted(groups.items()):
        table += f"| {name} | {len(kinds)} | {', '.join(kinds)} |\n"
    counts = "| options | exact | refused | wrong or crashed |\n| --- | --- | --- | --- |\n"
    for name in COMBINATIONS:
        found = [outcomes[name].split(",")[0].split(":")[0] for outcomes in results.values() if outcomes]
        exact, refused = found.count("exact"), found.count("refused")
        counts += f"| {name} | {exact} | {refused} | {len(found) - exact - refused} |\n"
    return f"With transformers {transformers.__version__}, which has {len(results)} types:\n\n{counts}\n{table}"


if __name__ == "__main__":
    transformers.logging.set_verbosity_error()
    warnings.simplefilter("ignore")
    results = {}
    for kind in sys.argv[1:] or TYPES:
        results[kind] = verdicts(kind)
        print(kind, results[kind], flush=True)
    if len(results) == len(TYPES):
        PAGE.write_text(
            f"{PAGE.read_text(encoding='utf-8').split(MARK)[0]}{MARK}\n{summary(results)}", encoding="utf-8"
        )
    sys.exit(any(outcome.startswith(("WRONG", "CRASH")) for each in results.values() for outcome in each.values()))
