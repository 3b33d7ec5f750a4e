"""Filling in the options that the caller left open, and refusing what cannot be exact."""

from dataclasses import dataclass, field

import torch

from labkit.engine.options import Options
from labkit.engine.row import Row
from labkit.errors import LabkitError
from labkit.models import traits
from labkit.models.model import Model
from labkit.passes.probe import probe

CPU_CACHE_BYTES = 1 << 30


@dataclass
class Remarks:
    notes: list[str] = field(default_factory=list)
    lossy: list[str] = field(default_factory=list)


def check_model(model: Model, options: Options) -> None:
    """Refusals that the configs alone decide."""
    draft = options.draft
    if model._hears and not model.hf.config.is_encoder_decoder:
        raise LabkitError(f"{model.name} is a Whisper decoder without an encoder. Use it as the draft of a whole one.")
    if not model._hears and (options.language or options.task):
        raise LabkitError(f"language and task are for Whisper, and {model.name} reads text. Leave them out.")
    if options.stop and model.tokenizer is None:
        raise LabkitError("Stop strings need a tokenizer. Use labkit.Model(hf_model, tokenizer), or eos_token_id.")
    if options.window and model._window:
        raise LabkitError(f"{model.name} has a window of its own ({model._window}). Leave out window.")
    if model._cross_attends and (options.prefix or options.compile):
        raise LabkitError("prefix and compile are for decoder-only models. Leave them out.")
    if isinstance(draft, Model):
        if (draft._hears, draft._cross_attends) != (model._hears, model._cross_attends):
            raise LabkitError(f"{draft.name} does not take the same kind of input as {model.name}. Pick another draft.")
        if draft.tokenizer and model.tokenizer and draft._vocabulary_hash != model._vocabulary_hash:
            raise LabkitError(
                f"{draft.name} and {model.name} have different tokenizers, so their ids mean different things. "
                "Use a draft of the same family, or draft='lookup'."
            )
        if draft._hears and not draft.hf.config.is_encoder_decoder and draft._config.d_model != model._config.d_model:
            raise LabkitError(f"The decoder {draft.name} was made for another encoder's width. Pick another draft.")


def check_sizes(model: Model, rows: list[Row], options: Options) -> None:
    longest = max(rows, key=lambda row: row.slots_needed)
    needs = f"Prompt {longest.index} has {longest.prompt_length} tokens and asks for {longest.limit} new ones"
    for each in (model, options.draft) if isinstance(options.draft, Model) else (model,):
        limit, why = traits.context_limit(each._config)
        if limit and longest.slots_needed > limit:
            raise LabkitError(f"{needs}, past {why} ({limit} for {each.name}). Shorten it or lower max_new_tokens.")
        if limit and (options.cache_capacity or 0) > limit and options.compile:
            raise LabkitError(f"cache_capacity is past {why} ({limit}). Lower it.")
        if limit and not model._hears and max(row.source_length for row in rows) > limit:
            raise LabkitError(f"A prompt is longer than {why} ({limit} tokens for {each.name}). Shorten it.")
    if options.cache_capacity and longest.slots_needed > options.cache_capacity:
        raise LabkitError(f"{needs}, which takes {longest.slots_needed} slots. Raise cache_capacity to that.")
    if (
        options.token_budget
        and (size := max(max(r.prompt_length, r.source_length) for r in rows)) > options.token_budget
    ):
        raise LabkitError(f"A prompt of {size} tokens is past token_budget={options.token_budget}. Raise the budget.")


def choose_layout(model: Model, wanted: str | None, forced_window: bool, remarks: Remarks) -> str:
    """The layout asked for. "packed", the default, falls back to the fastest one that is exact."""
    found = probe(model)
    for layout in ("packed", "padded", "equal_length") if wanted in (None, "packed") else (wanted,):
        assert layout
        problem = found.problem(layout, mask_4d=forced_window and layout != "packed")
        if problem is None:
            return layout
        if wanted in (None, "packed"):
            remarks.notes.append(f"{model.name} cannot take the {layout} layout: {problem}.")
    if forced_window and found.problem(layout) is None:
        raise LabkitError(f"A window cannot be forced on {model.name}, which takes no 4D mask. Leave out window.")
    raise LabkitError(f"The {layout} layout is not exact for {model.name}: {problem}. Leave out layout.")


def check_gap(model: Model, rows: list[Row], options: Options) -> None:
    window = options.window or model._window
    if options.layout == "gap" and window and max(row.slots_needed for row in rows) > window:
        raise LabkitError(
            f"The gap layout is wrong under a sliding window: its pads use up the window of {window} tokens and push "
            "the prefix out of view. Use layout='padded' or 'packed'."
        )


def decide(model: Model, options: Options, sampling: bool, remarks: Remarks) -> None:
    """Replace every None in `options` that the loop reads."""
    o, on_gpu, found = options, model.device.type == "cuda", probe(model)
    o.cache = o.cache or ("sliding" if o.window else "static")
    wanted = o.layout or ("padded" if o.compile else None)
    o.layout = choose_layout(model, wanted, bool(o.window), remarks)
    if o.continuous is None:  # in a rectangle, a newcomer's prompt would pad every decoding row
        o.continuous = o.layout == "packed" and o.drop_finished
    if o.layout == "packed":
        o.pass_tokens = o.pass_tokens or (16384 if on_gpu else 1024)  # on a CPU, larger passes fall out of its caches
        if model.attention == "flash_attention_2":
            remarks.notes.append("The packed layout runs its own attention on sdpa, not flash_attention_2.")
    o.max_rows = o.max_rows or (256 if on_gpu else 32)
    o.token_budget = o.token_budget or max(_cache_room(model) // found.bytes_per_token, 1)
    o.kernel = "torch" if o.compile else o.kernel
    uneven = o.draft is not None or o.continuous or not o.drop_finished
    draft_is_rigid = isinstance(o.draft, Model) and probe(o.draft).problem("padded")
    if draft_is_rigid or (uneven and o.layout == "equal_length" and found.problem("padded")):
        o.max_rows = 1
        remarks.notes.append("Rows of uneven length need pads, which the model cannot take, so they run one at a time.")
    if o.draft is not None:
        o.draft_schedule = o.draft_schedule or ("constant" if o.draft_tokens else "adaptive")
        if o.draft_schedule == "adaptive" and sampling and o.seed is not None:
            o.draft_schedule = "heuristic"
            remarks.notes.append("The adaptive schedule reads the clock, so seeded sampling uses the heuristic one.")
        o.draft_tokens = o.draft_tokens or (16 if o.draft_schedule == "adaptive" else 5)
    _remark(model, o, remarks)


def _cache_room(model: Model) -> int:
    if model.device.type != "cuda":
        return CPU_CACHE_BYTES
    idle = torch.cuda.memory_reserved(model.device) - torch.cuda.memory_allocated(model.device)
    return (torch.cuda.mem_get_info(model.device)[0] + idle) // 3  # the rest is for activations and a draft


def _remark(model: Model, options: Options, remarks: Remarks) -> None:
    if options.cache == "quantized":
        remarks.lossy.append(f"the cache is rounded to {options.cache_bits} bits")
    if options.window:
        remarks.lossy.append(f"a window of {options.window} is forced on a model without one")
    if torch.finfo(model.dtype).bits < 32:
        remarks.lossy.append("half precision rounds differently in different batches")
    if options.cache == "sliding" and not (options.window or model._window):
        remarks.notes.append(f"{model.name} has no sliding window, so nothing is freed. window=N forces one.")
    if options.draft is None and (options.draft_tokens or options.draft_schedule):
        remarks.notes.append("There is no draft, so draft_tokens and draft_schedule do nothing.")
    config = getattr(model.hf, "generation_config", None)
    neutral = {"do_sample": False, "repetition_penalty": 1, "num_beams": 1, "no_repeat_ngram_size": 0, "min_length": 0}
    neutral |= dict.fromkeys(("forced_bos_token_id", "bad_words_ids"), False)
    if ignored := [name for name, value in neutral.items() if getattr(config, name, None) not in (None, value)]:
        remarks.notes.append(f"The checkpoint's generation config sets {', '.join(ignored)}; labkit does not apply it.")
