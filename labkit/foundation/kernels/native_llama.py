"""A packed pass of a Llama as one call of native.c. Otherwise Python takes almost as long as the weights do."""

import ctypes
from array import array
from ctypes import c_float, c_int64, c_void_p
from typing import Any

import torch
from torch import nn
from transformers.modeling_outputs import CausalLMOutputWithPast

from labkit.foundation.kernels.fusions import Replacements, llama_blocks
from labkit.foundation.kernels.native import Matrix, library
from labkit.foundation.models.fingerprint import has_hooks
from labkit.foundation.models.patch import Forwards, standing_in
from labkit.foundation.quantization.layers import weight_like
from labkit.textbook.caches.store import Pool
from labkit.textbook.row import Feed

LLAMAS = ("LlamaForCausalLM", "MistralForCausalLM", "Qwen2ForCausalLM")
MOST_TOKENS = 64  # that attend one by one. For more, torch's attention is the faster
SHORT_ROW = 128  # unless no row has more keys than this
SHORTEST_SPAN, LONGEST_SPAN = 16, 120  # tokens of a row that attend together
WIDEST_PANEL, WIDEST_TILE = 32, 10  # in native.c


class LayerFields(ctypes.Structure):
    _fields_ = [(name, c_void_p) for name in ("qkv", "out", "gate_up", "down", "norm_1", "norm_2")] + [
        (name, c_float) for name in ("eps_1", "eps_2", "scale")
    ]


class PassFields(ctypes.Structure):
    """`Pass` in native.c, which explains each field."""

    _fields_ = [
        *((name, c_int64) for name in ("layers", "heads", "key_heads", "head_dim")),
        *((name, c_int64) for name in ("tokens", "spans", "sinks", "room", "first_wanted")),
        *((name, c_void_p) for name in ("layer", "windows", "pools", "tables", "starts", "places", "cuts")),
        *((name, c_void_p) for name in ("cos", "sin", "x", "normed", "wide", "attended", "gated")),
    ]


def native_pass(hf: Any, packed: Replacements, by_parts: Forwards) -> dict[nn.Module, Any]:
    """A forward for the whole model, if it is a Llama as transformers made it. Hooks on the model itself still run."""
    stock = (
        type(hf).__name__ in LLAMAS
        and "forward" not in vars(hf)
        and type(hf).forward.__module__.startswith("transformers.")
    )
    if not stock or any(has_hooks(module) for module in hf.modules() if module is not hf):
        return {}
    blocks = llama_blocks(hf)
    products: dict[Any, Any] = packed.forwards | {owner: stack.product for owner, stack in packed.stacks.items()}
    parts = [[products.get(part) for part in (b.self_attn, b.self_attn.o_proj, b.mlp, b.mlp.down_proj)] for b in blocks]
    if len(blocks) != hf.config.num_hidden_layers or weight_like(hf.model.embed_tokens).dtype != torch.float32:
        return {}
    if not all(_is_plain(block, own, packed) for block, own in zip(blocks, parts, strict=True)):
        return {}
    # C trusts these sizes, and works on eight numbers at a time, or on half a panel in the MLP.
    sizes = {_sizes(block, own) for block, own in zip(blocks, parts, strict=True)}
    head_dim, *widths = min(sizes)
    fits = len(sizes) == 1 and head_dim <= 256 and all(size % 8 == 0 for size in (head_dim, *widths))
    fits = fits and parts[0][-1].inputs >= WIDEST_PANEL / 2  # type: ignore[union-attr]
    return {hf: NativeLlama(hf, blocks, parts, packed, by_parts)} if fits else {}


def _is_plain(block: Any, products: list[Any], packed: Replacements) -> bool:
    norms = (block.input_layernorm, block.post_attention_layernorm)
    usual_norms = all(norm in packed.forwards and norm.weight.is_contiguous() for norm in norms)
    is_silu = type(block.mlp.act_fn).__name__.startswith("SiLU")
    return usual_norms and is_silu and all(isinstance(product, Matrix) for product in products)


def _sizes(block: Any, products: list[Any]) -> tuple[int, ...]:
    return block.self_attn.head_dim, *(size for matrix in products for size in (matrix.inputs, matrix.outputs))


def _span(feed: Feed, packed: Any) -> int:
    """Under a window, each token has keys of its own."""
    return 1 if feed.count < SHORTEST_SPAN or any(packed.layout.windows) else LONGEST_SPAN


def _suits_c(packed: Any) -> bool:
    singles = [feed for feed in packed.pass_.feeds if _span(feed, packed) == 1]
    return sum(feed.count for feed in singles) <= MOST_TOKENS or all(feed.end <= SHORT_ROW for feed in singles)


class NativeLlama:
    def __init__(
        self, hf: Any, blocks: list[Any], parts: list[list[Any]], packed: Replacements, by_parts: Forwards
    ) -> None:
        self.original, self.body = hf.forward, hf.model
        self.by_parts = by_parts  # for the passes that C does not take
        self.norm, self.head = (packed.forwards.get(part, part.forward) for part in (hf.model.norm, hf.lm_head))
        attention = blocks[0].self_attn
        self.head_dim = attention.head_dim
        self.heads, self.key_heads = (p.out_features // self.head_dim for p in (attention.q_proj, attention.k_proj))
        qkv, out, gate_up, down = parts[0]
        self.widths = (qkv.inputs, max(qkv.outputs, gate_up.outputs), out.inputs, down.inputs)
        self.numbers = [block.self_attn.layer_idx for block in blocks]
        self.kept = packed  # C holds only addresses
        self.layers = (LayerFields * len(blocks))()
        for number, (block, own) in enumerate(zip(blocks, parts, strict=True)):
            norms = (block.input_layernorm, block.post_attention_layernorm)
            addresses = [*(matrix.address for matrix in own), *(norm.weight.data_ptr() for norm in norms)]
            self.layers[number] = LayerFields(*addresses, *(n.variance_epsilon for n in norms), block.self_attn.scaling)

    def __call__(self, **inputs: Any) -> Any:
        packed = inputs.get("packed")
        if packed is None or packed.pass_ is None or type(packed.pool) is not Pool or not _suits_c(packed):
            with standing_in(self.by_parts):
                return self.original(**inputs)
        x = self.body.embed_tokens.forward(inputs["input_ids"])  # [1, tokens, width]
        cos, sin = (part.contiguous() for part in self.body.rotary_emb.forward(x, inputs["position_ids"]))
        self.run_layers(x, cos, sin, packed)
        packed.was_called = True
        return CausalLMOutputWithPast(logits=self.head(self.norm(x[:, inputs["logits_to_keep"]])))

    def run_layers(self, x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor, packed: Any) -> None:
        pool, pass_, tokens, threads = packed.pool, packed.pass_, x.shape[1], torch.get_num_threads()
        for number in set(self.numbers) - pool.layers.keys():
            nothing = x.new_empty(0, self.key_heads, self.head_dim)
            pool.write(number, x.new_empty(0, dtype=torch.long), nothing, nothing)
        slots, starts, places, cuts = array("q"), array("q"), array("q"), array("q")
        for feed, table in zip(pass_.feeds, packed.tables, strict=True):
            cuts.extend(range(len(places), len(places) + feed.count, _span(feed, packed)))
            starts.fromlist([len(slots)] * feed.count)
            places.extend(range(feed.start, feed.end))
            slots.fromlist(table.slots[: feed.end])
        cuts.append(tokens)
        # For each key: a score for each head; or, in a span, its key, its value and a score for each token of a tile.
        per_key = self.heads + (2 * self.head_dim + WIDEST_PANEL + WIDEST_TILE if len(cuts) <= tokens else 0)
        numbers = (max(places) + WIDEST_PANEL) * per_key
        windows = array("q", [packed.layout.windows[number] or 0 for number in self.numbers])
        pools = array("q", [tensor.data_ptr() for number in self.numbers for tensor in pool.layers[number]])
        room = [x.new_empty(tokens * width) for width in self.widths]
        scores = x.new_empty(threads * numbers)
        fields = PassFields(
            *(len(self.numbers), self.heads, self.key_heads, self.head_dim),
            *(tokens, len(cuts) - 1, pass_.sinks, numbers, min(packed.inputs.logit_columns, default=tokens - 1)),
            ctypes.addressof(self.layers),
            *(each.buffer_info()[0] for each in (windows, pools, slots, starts, places, cuts)),
            *(tensor.data_ptr() for tensor in (cos, sin, x, *room)),
        )
        library().llama(ctypes.addressof(fields), scores.data_ptr(), threads)  # type: ignore[union-attr]
