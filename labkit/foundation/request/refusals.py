"""What the configs alone show to be impossible. It is refused before the model does any work."""

from labkit.errors import LabkitError
from labkit.foundation.models import traits
from labkit.foundation.models.model import Model
from labkit.foundation.models.recurrent import CANNOT_BE_CUT
from labkit.foundation.options import Options
from labkit.foundation.request.backend import adapter_for
from labkit.textbook.row import Row


def check_is_a_model(model: object) -> None:
    if not isinstance(model, Model):
        raise LabkitError("The first argument must be a labkit.Model: use labkit.load or labkit.Model(hf_model).")


def check_model(model: Model, options: Options) -> None:
    adapter, draft = adapter_for(model), options.draft
    adapter.check(options)
    if options.stop and model.tokenizer is None:
        raise LabkitError("Stop strings need a tokenizer. Use labkit.Model(hf_model, tokenizer), or eos_token_id.")
    if options.window and model.window:
        raise LabkitError(f"{model.name} has a window of its own ({model.window}). Leave out window.")
    check_state(model, options)
    if isinstance(draft, Model):
        if not adapter.takes_drafts_of(adapter_for(draft)):
            raise LabkitError(f"{draft.name} does not take the same kind of input as {model.name}. Pick another draft.")
        if draft.tokenizer and model.tokenizer and draft.vocabulary_hash != model.vocabulary_hash:
            raise LabkitError(
                f"{draft.name} and {model.name} have different tokenizers, so their ids mean different things. "
                "Use a draft of the same family, or draft='lookup'."
            )
        adapter.check_draft(draft)


def check_state(model: Model, options: Options) -> None:
    for each in (model, options.draft):
        if options.draft is not None and isinstance(each, Model) and each.is_recurrent:
            raise LabkitError(f"{each.name} {CANNOT_BE_CUT} after a rejected guess. Leave out draft.")
    if options.prefix:
        check_keeps_prefixes(model)
    if options.compile and model.is_recurrent:
        raise LabkitError(f"{model.name} keeps a recurrent state, which moves with every pass. Leave out compile.")


def check_keeps_prefixes(model: Model) -> None:
    if model.is_recurrent:
        raise LabkitError(
            f"{model.name} {CANNOT_BE_CUT} to where a later prompt parts from a stored one. Pass the prompts in one "
            "call, which computes their common prefix once."
        )


def check_context(model: Model, rows: list[Row], options: Options) -> None:
    (limit, why), adapter = traits.context_limit(model.config), adapter_for(model)
    positions = {row: row.slots_needed - adapter.front(row.tokens) for row in rows}
    longest = max(rows, key=positions.__getitem__)
    if limit and positions[longest] > limit:
        raise LabkitError(
            f"{asks(longest)}, past {why} ({limit} for {model.name}). Shorten it or lower max_new_tokens."
        )
    if limit and (options.cache_capacity or 0) > limit and options.compile:
        raise LabkitError(f"cache_capacity is past {why} ({limit}). Lower it.")
    source_limit = getattr(model.config, "max_source_positions", limit)
    if source_limit and max(row.source_length for row in rows) > source_limit:
        raise LabkitError(f"A prompt is longer than {why} ({source_limit} tokens for {model.name}). Shorten it.")


def check_sizes(rows: list[Row], options: Options, own_window: int | None) -> None:
    longest = max(rows, key=lambda row: row.slots_needed)
    if options.cache_capacity and longest.slots_needed > options.cache_capacity:
        raise LabkitError(f"{asks(longest)}, which takes {longest.slots_needed} slots. Raise cache_capacity to that.")
    size = max(max(row.prompt_length, row.source_length) for row in rows)
    if options.token_budget and size > options.token_budget:
        raise LabkitError(f"A prompt of {size} tokens is past token_budget={options.token_budget}. Raise the budget.")
    window = options.window or own_window
    if options.layout == "gap" and window and longest.slots_needed > window:
        raise LabkitError(
            f"The gap layout is wrong under a sliding window: its pads use up the window of {window} tokens and push "
            "the prefix out of view. Use layout='padded' or 'packed'."
        )


def asks(row: Row) -> str:
    return f"Prompt {row.index} has {row.prompt_length} tokens and asks for {row.limit} new ones"
