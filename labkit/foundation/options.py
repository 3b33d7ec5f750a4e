"""The options of `labkit.generate`. Each is declared once, here.

Its check, `help`, tab completion, the flags of `labkit run`, the playground's switches and the tables of
docs/reference.md are all made from that declaration.
"""

import inspect
import textwrap
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, TypeVar

from labkit.errors import LabkitError, unknown
from labkit.foundation.option_values import (
    DRAFT,
    FUNCTION,
    PREFIX,
    PROCESSORS,
    REGEX,
    SCHEMA,
    STOPS,
    SWITCH,
    Values,
    is_model,
    number,
    one_of,
    stop_strings,
    whole,
)

Function = TypeVar("Function", bound=Callable[..., Any])

MOST_TOKENS = 10**9
MODELS_OWN = "model"  # as eos_token_id
CHOOSING, BATCHING, MEMORY, SPECULATION, HARDWARE, OTHER = (
    "Choosing tokens",
    "Batching",
    "Memory",
    "Speculation",
    "Hardware",
    "Other",
)
ELSEWHERE = {  # names that other libraries use, and what to give instead
    "batch_size": "max_rows",
    "max_num_seqs": "max_rows",
    "stop_strings": "stop",
    "stop_sequences": "stop",
    "stop_token_ids": "eos_token_id",
    "stopping_criteria": "stop_when, a function of a row's token ids and text",
    "assistant_model": "draft, with a model from labkit.load",
    "draft_model": "draft",
    "prompt_lookup_num_tokens": "draft='lookup', with draft_tokens",
    "num_assistant_tokens": "draft_tokens",
    "num_speculative_tokens": "draft_tokens",
    "num_assistant_tokens_schedule": "draft_schedule",
    "max_length": "max_new_tokens, which does not count the prompt",
    **dict.fromkeys(("max_tokens", "max_completion_tokens"), "max_new_tokens"),
    "do_sample": "a temperature above 0 to sample",
    "use_cache": "cache, which may be 'none'",
    "cache_implementation": "cache",
    "max_cache_len": "cache_capacity",
    "past_key_values": "prefix, from labkit.prefill or Prefix.from_transformers",
    "prefill_chunk_size": "chunk_size",
    "logits_processor": "logits_processors",
    **dict.fromkeys(("streamer", "stream"), "on_token, a function that is called with each token and its text"),
    **dict.fromkeys(
        ("num_return_sequences", "n", "best_of"),
        "the prompt several times to sample, as in [prompt] * 4, or read run.beams",
    ),
    "logprobs": "nothing: run.logprobs has that of each chosen token",
    "ignore_eos": "eos_token_id=None",
    **dict.fromkeys(
        ("min_p", "min_tokens", "min_new_tokens", "logit_bias", "bad_words", "bad_words_ids", "suppress_tokens")
        + ("no_repeat_ngram_size", "presence_penalty", "frequency_penalty", "prefix_allowed_tokens_fn"),
        "logits_processors, which takes transformers' own and yours",
    ),
    **dict.fromkeys(("structured_outputs", "response_format", "guided_json", "guided_regex"), "json_schema or regex"),
    "attention_mask": "each prompt without its pads: labkit makes the masks",
    "pad_token_id": "each prompt without its pads: labkit adds and hides them",
}


@dataclass(frozen=True)
class Option:
    group: str
    values: Values
    line: str  # what it does, briefly enough to stand under a control
    details: str = ""
    unset: str = "none"  # what None means
    per_row: bool = False  # a list gives one value for each prompt
    only_with: Callable[["Options"], object] = bool  # whether it is read, beside the other options
    or_else: str = ""  # why not


def option(default: Any, *declaration: Any, **more: Any) -> Any:
    return field(default=default, metadata={"option": Option(*declaration, **more)})


@dataclass
class Options:
    """What the caller asked for. None leaves the choice to the engine, which takes the fastest exact one."""

    max_new_tokens: Any = option(
        None,
        CHOOSING,
        whole(0, MOST_TOKENS),
        "The most tokens that a reply may have.",
        unset="64, or what the context leaves; for Whisper, all of that",
        per_row=True,
    )
    stop: Any = option(
        None,
        CHOOSING,
        STOPS,
        "Strings that end a reply.",
        "They are matched in the generated text only, and the earliest match wins.",
        unset="the checkpoint's",
        per_row=True,
    )
    stop_when: Any = option(None, CHOOSING, FUNCTION, "`function(token_ids, text)`, true to end a reply.", per_row=True)
    eos_token_id: Any = option(
        MODELS_OWN, CHOOSING, whole(0, MOST_TOKENS), "The id or ids that end a reply.", "`None` or `[]` for none."
    )
    temperature: Any = option(
        None,
        CHOOSING,
        number("a number, 0 (greedy) or more", lambda x: x >= 0),
        "Sample instead of taking the likeliest token; higher is bolder.",
        unset="greedy; 1 with top_k or top_p",
        per_row=True,
    )
    top_k: int | None = option(None, CHOOSING, whole(1), "Sample among this many of the likeliest tokens.")
    top_p: float | None = option(
        None,
        CHOOSING,
        number("a number, above 0 and at most 1", lambda x: 0 < x <= 1),
        "Sample among the likeliest tokens that add up to this share.",
    )
    repetition_penalty: float | None = option(
        None,
        CHOOSING,
        number("a number, above 0", lambda x: x > 0),
        "Above 1, tokens that have appeared become less likely.",
        unset="the checkpoint's",
    )
    seed: Any = option(
        None,
        CHOOSING,
        whole(0),
        "Makes sampling repeatable, in any batch.",
        "A row's tokens depend on the seed and its prompt. Copies of a prompt get different samples.",
        unset="a new one, kept in run.settings",
        per_row=True,
    )
    json_schema: Any = option(
        None,
        CHOOSING,
        SCHEMA,
        "Allow only replies that are JSON of this schema.",
        "A dict, its JSON text or a pydantic class. See [Constrained output](#constrained-output).",
        per_row=True,
    )
    regex: Any = option(None, CHOOSING, REGEX, "Allow only replies that match this as a whole.", per_row=True)
    logits_processors: Sequence[Callable[..., Any]] = option(
        (),
        CHOOSING,
        PROCESSORS,
        "Functions that change the scores, as in transformers.",
        "Each is called for one row and position at a time, with a history that has no pads. One that requires "
        "an argument named `row` or `prompt_length` is also given its prompt's number, or where the reply begins.",
    )
    num_beams: int = option(
        1,
        CHOOSING,
        whole(1, 1024),
        "Keep this many continuations, and return the best.",
        "Not with sampling, a draft or `on_token`.",
    )
    length_penalty: float = option(
        1.0,
        CHOOSING,
        number("a number, from -50 to 50", lambda x: abs(x) <= 50),
        "Higher favours longer beams.",
        only_with=lambda o: o.num_beams > 1,
        or_else="There are no beams to rank",
    )

    layout: str | None = option(
        None,
        BATCHING,
        one_of("equal_length", "padded", "gap", "packed"),
        "How prompts of different lengths are fitted into one pass.",
        "A padded row is pad, prefix, suffix; with the gap it is prefix, pad, suffix.",
        unset="packed, or else the next exact one",
    )
    share_prefix: bool | None = option(
        None,
        BATCHING,
        SWITCH,
        "Compute the prompts' common beginning only once.",
        "The paged cache also shares what only some rows have in common.",
        unset="on from 4 common tokens",
    )
    prefix: Any = option(None, BATCHING, PREFIX, "Keys kept from earlier: labkit.prefill's result, or a PrefixCache.")
    continuous: bool | None = option(
        None, BATCHING, SWITCH, "A waiting row takes a free place at once.", unset="on when packed and dropping"
    )
    drop_finished: bool = option(True, BATCHING, SWITCH, "Stop computing a row as soon as it has finished.")
    sort: bool = option(
        True,
        BATCHING,
        SWITCH,
        "Run the longest prompts first, so that like lengths meet.",
        "Only among those that arrive together.",
        only_with=lambda o: o.order is None,
        or_else="order takes its place",
    )
    order: Any = option(
        None,
        BATCHING,
        one_of("first_come", "longest_first", "shortest_first", "longest_prefix_first", or_function=True),
        "Which waiting row runs next.",
        "Or `function(request)`, lowest value first. A request has `index`, `arrival`, `prompt_length`, "
        "`max_new_tokens` and `cached_length`.",
        unset="by sort",
    )
    policy: Any = option(
        None,
        BATCHING,
        FUNCTION,
        "`function(server)` that makes each step's `Decision`.",
        "It chooses whom to admit, whom to preempt and how many prompt tokens to feed. See [Policies](policies.md).",
    )
    max_rows: int | None = option(
        None,
        BATCHING,
        whole(1),
        "The batch size: how many prompts run at once.",
        "A prompt's beams count as one.",
        unset="32; 256 on a GPU",
    )
    token_budget: int | None = option(
        None,
        BATCHING,
        whole(1),
        "The most tokens that a batch may grow to.",
        "It bounds rows × (longest prompt + new tokens); packed leaves out the prefix. A row that only fits alone "
        "runs alone.",
        unset="1 GiB of cache; a third of the free memory on CUDA",
    )
    pass_tokens: int | None = option(
        None,
        BATCHING,
        whole(1),
        "The most prompt tokens in one pass.",
        "It never splits a prompt.",
        unset="when packed: 1,024; 16,384 on a GPU",
    )
    chunk_size: int | None = option(
        None,
        BATCHING,
        whole(1),
        "Feed a prompt this many tokens at a time.",
        unset="none; 1,024 outside the packed layout",
    )
    chunk_remainder: str = option(
        "short",
        BATCHING,
        one_of("short", "single"),
        "Feed a prompt's last tokens as a short chunk, or singly.",
        only_with=lambda o: o.chunk_size,
        or_else="Without chunk_size there is no remainder",
    )
    arrivals: Any = option(
        None,
        BATCHING,
        number("a number, 0 seconds or more and at most 10,000,000", lambda x: 0 <= x <= 1e7, type=None),
        "Seconds after the start before which a row may not run.",
        unset="0",
        per_row=True,
    )

    cache: str | None = option(
        None,
        MEMORY,
        one_of("none", "dynamic", "static", "paged", "sliding", "quantized"),
        "How the keys and values of earlier tokens are kept.",
        unset="static; paged with a policy",
    )
    memory_limit: float | None = option(
        None,
        MEMORY,
        number("a number of bytes, 1 or more", lambda x: x >= 1),
        "Bytes of cache, never exceeded. Rows wait, or are preempted.",
        "A draft's cache and any recurrent state count too. A static row reserves its limit. In the other formats a "
        "row is admitted by what it uses, and the youngest is preempted and recomputed when memory runs out. A row "
        "that cannot fit alone is refused with the size that it needs.",
    )
    cache_capacity: int | None = option(
        None,
        MEMORY,
        whole(1, MOST_TOKENS),
        "Slots that the static cache reserves for each row.",
        unset="prompt + new tokens − 1",
    )
    block_size: int = option(
        16,
        MEMORY,
        whole(1, 1 << 20),
        "Slots in a block of the paged cache.",
        only_with=lambda o: o.cache == "paged",
        or_else="Only cache='paged' has blocks",
    )
    cache_bits: int | None = option(
        None,
        MEMORY,
        one_of(8, 4),
        "Bits for a number in the quantized cache. Lossy.",
        "Each head and token takes 4 bytes more; heads narrower than 32 share them.",
        unset="8",
        only_with=lambda o: o.cache == "quantized",
        or_else="Only cache='quantized' rounds",
    )
    window: int | None = option(
        None,
        MEMORY,
        whole(1, MOST_TOKENS),
        "Let a token see only this many of the latest. Lossy.",
        "For a model without a window of its own. It brings the sliding cache.",
    )
    sink_tokens: int = option(0, MEMORY, whole(0, MOST_TOKENS), "First tokens that stay in view of a forced window.")

    draft: Any = option(
        None,
        SPECULATION,
        DRAFT,
        "Draft tokens to verify in one pass: by lookup, or a small model.",
        "A `Model` with the same tokenizer, `'lookup'`, or `function(tokens, k)` returning up to k ids.",
    )
    draft_tokens: int | None = option(
        None,
        SPECULATION,
        whole(1, 4096),
        "How many tokens to draft in a round.",
        "That is k. It is the heuristic schedule's first k, and the adaptive one's largest.",
        unset="5; 16 when adaptive",
        only_with=lambda o: o.draft,
        or_else="There is no draft",
    )
    draft_schedule: Any = option(
        None,
        SPECULATION,
        one_of("constant", "heuristic", "adaptive", or_function=True),
        "How that number changes from round to round.",
        "Or `function(drafted, accepted)` returning the next k. The adaptive schedule reads the clock, so "
        "sampling uses the heuristic one in its place.",
        unset="constant if draft_tokens is given, else adaptive",
        only_with=lambda o: o.draft,
        or_else="There is no draft",
    )
    share_encoder: bool = option(
        True,
        SPECULATION,
        SWITCH,
        "Let a draft model reuse the target's encoder output.",
        "It does so if it has the same encoder, or none.",
        only_with=lambda o: o.draft not in (None, "lookup"),
        or_else="There is no draft model",
    )

    kernel: str = option(
        "auto",
        HARDWARE,
        one_of("auto", "torch", "transposed", "stacked", "onednn", "fbgemm", "native", "fused"),
        "The routine that multiplies matrices on a CPU.",
        "`'auto'` is the fastest, measured on first use. `'torch'` and `'fused'` run anywhere; the others need "
        "float32 on a CPU.",
    )
    compile: bool = option(
        False,
        HARDWARE,
        SWITCH,
        "Compile the decode step. The first run takes much longer.",
        "It is `torch.compile`, on the static cache and the padded layout. On a CPU it needs a C++ compiler, and "
        "torch in a path without spaces. It compiles again when the number of rows or the capacity first changes.",
    )
    tuned_for: str | None = option(
        None,
        HARDWARE,
        one_of("cpu", "gpu"),
        "Take that device's defaults and code path, on any device.",
        unset="the model's device",
    )
    cuda_graphs: bool = option(
        False,
        HARDWARE,
        SWITCH,
        "Record the decode step once and replay it, on CUDA.",
        "It needs the static cache and the packed layout. Each size checks itself against the plain pass on first "
        "use, and falls back with a note that gives the cause.",
    )

    language: str | None = option(
        None,
        OTHER,
        Values("a name or a code such as 'en'", lambda x: isinstance(x, str), str),
        "Whisper: the spoken language, such as 'en'.",
        unset="detected",
    )
    task: str | None = option(
        None,
        OTHER,
        one_of("transcribe", "translate"),
        "Whisper: write the speech down, or put it into English.",
        "There are no timestamps.",
        unset="transcribe",
    )
    on_token: Any = option(
        None,
        OTHER,
        FUNCTION,
        "`function(row, token_id, new_text)`, called for each token.",
        "Text that may begin a stop is held back.",
    )
    on_progress: Any = option(None, OTHER, FUNCTION, "`function(rows_done, rows)`, called after each step.")
    map_memory: bool = option(False, OTHER, SWITCH, "Record who holds each cache slot, for replays and draw_memory.")

    def per_row(self, name: str, rows: int) -> list[Any]:
        """An option that takes one value for all rows, or a list with one for each."""
        value = getattr(self, name)
        if name == "stop":
            value = value if value and isinstance(value[0], list) else [value or []] * rows
        if not isinstance(value, list):
            return [value] * rows
        if len(value) != rows:
            raise LabkitError(f"{name} has {len(value)} values for {rows} prompts. Give one value, or one for each.")
        return value

    @property
    def has_functions(self) -> bool:
        """Whether the caller's own code runs between passes."""
        values = (getattr(self, name) for name in OPTIONS)
        return any(any(map(callable, each)) if isinstance(each, list | tuple) else callable(each) for each in values)

    def for_gpu(self, device_type: str) -> bool:
        return self.tuned_for == "gpu" or (self.tuned_for is None and device_type != "cpu")

    def idle(self) -> dict[str, str]:
        """The options that would do nothing beside the others, whatever their value, and why."""
        return {name: each.or_else for name, each in OPTIONS.items() if not each.only_with(self)}

    def described(self) -> dict[str, Any]:
        """As plain data: an object such as a draft model is replaced by its name."""
        return {name: _plain(getattr(self, name)) for name in OPTIONS}


OPTIONS: dict[str, Option] = {each.name: each.metadata["option"] for each in fields(Options)}


def parse(given: dict[str, Any]) -> Options:
    for name in given:
        if name in ELSEWHERE:
            raise LabkitError(f"There is no {name}. Give {ELSEWHERE[name]}.")
        if name not in OPTIONS:
            raise unknown("option", name, OPTIONS)
    given = {name: value for name, value in given.items() if value is not None or name == "eos_token_id"}
    options = Options(**{name: _checked(name, value) for name, value in given.items()})
    if reason := _conflict(options):
        raise LabkitError(reason)
    return options


def takes_options(function: Function) -> Function:
    """Spell out its `**options`, in its signature and in its docstring."""
    signature = inspect.signature(function)
    parameters = list(signature.parameters.values())[:-1]
    lines = [inspect.getdoc(function) or "", "", "Options (None leaves the choice to the engine, or turns it off):"]
    for name, each in OPTIONS.items():
        parameters.append(inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=getattr(Options, name)))
        text = f"{each.line} Give {each.values.words}{', or a list with one for each prompt' * each.per_row}."
        lines.append(textwrap.fill(text, 100, initial_indent=f"  {name:20}", subsequent_indent=" " * 22))
    function.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
    function.__doc__ = "\n".join(lines)
    return function


def _checked(name: str, value: Any) -> Any:
    check = OPTIONS[name].values.checked
    value = value.tolist() if hasattr(value, "tolist") else value
    is_list = isinstance(value, list | tuple | range)
    if name == "stop":  # a flat list is for every row
        if is_list and any(isinstance(item, list | tuple) for item in value):
            return [stop_strings(check(name, item)) for item in value]
        return stop_strings(check(name, value))
    if name == "eos_token_id" and value in (None, MODELS_OWN):
        return value
    if is_list and (OPTIONS[name].per_row or name == "eos_token_id"):
        may_be_none = name not in ("max_new_tokens", "arrivals")
        whose = "Prompt {}'s " * OPTIONS[name].per_row + name
        return [None if v is None and may_be_none else check(whose.format(row), v) for row, v in enumerate(value)]
    return check(name, value)


def _conflict(options: Options) -> str | None:
    """Why these options do not go together on any model, or None if they do."""
    o, beams = options, options.num_beams > 1
    temperatures = o.temperature if isinstance(o.temperature, list) else [o.temperature]
    samples = any(temperatures) or (o.temperature is None and bool(o.top_k or o.top_p))
    rules = [
        (o.cache == "none" and (o.share_prefix or o.prefix), "A shared prefix lives in the cache: choose a cache."),
        (o.cache == "none" and o.chunk_size, "A chunk leaves its keys in the cache for the next: choose a cache."),
        (o.prefix and o.share_prefix is False, "A stored prefix is a shared one: leave out share_prefix=False."),
        (o.window and o.cache not in (None, "sliding"), "window belongs to cache='sliding': choose that cache."),
        (o.sink_tokens and not o.window, "sink_tokens stay in view of a forced window: give window too."),
        (o.window and o.prefix, "A stored prefix was computed without the forced window: leave out one of them."),
        (o.cache_capacity and o.cache not in (None, "static"), "Only cache='static' has a fixed cache_capacity."),
        (
            o.compile and (o.cache not in (None, "static") or o.window),
            "compile needs fixed shapes: use cache='static'.",
        ),
        (o.compile and o.layout in ("packed", "gap"), "compile needs a fixed rectangle: use layout='padded'."),
        (o.compile and o.kernel not in ("auto", "torch"), "compile picks its own kernels: leave out kernel."),
        (
            o.cuda_graphs and (o.cache not in (None, "static") or o.window or o.layout not in (None, "packed")),
            "cuda_graphs needs addresses that never change: use the static cache and the packed layout.",
        ),
        (o.cuda_graphs and o.compile, "compile and cuda_graphs each replace the decode step: use one of them."),
        (
            o.policy and (o.cache in ("none", "static") or o.cache_capacity or o.compile or o.cuda_graphs),
            "A policy needs a cache that grows with its rows, such as 'paged'. That rules out cache='static' and "
            "'none', cache_capacity, compile and cuda_graphs.",
        ),
        (
            o.policy and (o.continuous is False or not o.drop_finished or o.layout == "equal_length" or o.token_budget),
            "A policy makes the batches itself: leave out continuous, drop_finished, token_budget and 'equal_length'.",
        ),
        (beams and o.policy, "A prompt's beams cannot be preempted: leave out num_beams or policy."),
        (beams and o.draft is not None, "A draft guesses one continuation and beams keep several: use one of them."),
        (beams and samples, "Beam search does not sample: leave out temperature, top_k and top_p, or num_beams."),
        (beams and o.on_token, "The best beam is only known at the end, so it cannot stream: leave out on_token."),
    ]
    return next((reason for broken, reason in rules if broken), None)


def _plain(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if value is None or isinstance(value, str | int | float):
        return value
    return value.name if is_model(value) else getattr(value, "__name__", type(value).__name__)
