"""The true cause, when a model fails even the plainest probe or a row gets no token."""

import torch

from labkit.errors import LabkitError, describe
from labkit.foundation.models.borrowing import Loan
from labkit.foundation.models.model import Model
from labkit.foundation.request.probe import COMPARED, SHORT, Probe, Trial, distance
from labkit.textbook.device import put
from labkit.textbook.row import Row

UNCACHED = "With cache='none' it runs one row at a time, uncached."
STATEFUL_LAYERS = ("linear", "mamba", "conv", "hybrid", "recurrent")


def check_usable(probe: Probe) -> None:
    """Refuse a model that cannot even be run uncached."""
    model, alone = probe.model, probe.alone(SHORT)[0]
    if alone.ndim != 2:
        raise LabkitError(f"{model.name} predicts several tokens at each place. labkit needs a text decoder.")
    if alone.isnan().any() or alone.isposinf().any():
        raise overflow(model)
    cut = 3
    shorter = probe.uncached(0, SHORT, SHORT - cut)
    if not probe.works(Trial(distance(shorter[cut - COMPARED :], alone[:-cut]))):
        way_out = (
            "Load it with is_decoder=True" if getattr(model.config, "is_decoder", 1) is False else "Pick a causal model"
        )
        raise LabkitError(
            f"{model.name} is not causal: a token's logits change with the tokens after it, so it has no ordinary KV "
            f"cache. {way_out}."
        )


def why_not_cached(probe: Probe) -> LabkitError:
    model, failure = probe.model, probe.plainest.failure
    if keeps_a_state(model):
        cause = "it keeps a recurrent state of its own kind, not an ordinary KV cache"
        if model.is_recurrent:
            cause = f"it keeps a recurrent state, and when it goes on from one {failure or 'its logits change'}"
    elif not {"cache", "past_key_values"} & model.arguments.keys() or failure == "it keeps no keys and values":
        cause = "it takes no ordinary KV cache"
    elif any(hasattr(module, "create_position_ids_from_input_ids") for module in model.hf.modules()):
        cause = "it numbers its positions from its pad id on, and skips that id"
    elif problem := _with_its_own_cache(probe):
        cause = f"even with transformers' own cache, {problem}"
    else:
        cause = "its layers keep more in their cache than keys and values, such as an index of them"
    return LabkitError(f"{model.name} cannot be cached exactly: {cause}. {UNCACHED}")


def _with_its_own_cache(probe: Probe) -> str | None:
    model, ids = probe.model, put([probe.tokens(0, SHORT)], probe.model.device)
    name = "cache" if "cache" in model.arguments else "past_key_values"
    try:
        with Loan(model)():
            first = model.hf(input_ids=ids[:, :-2], use_cache=True)
            cache = first["cache"] if "cache" in first else first["past_key_values"]
            logits = model.hf(input_ids=ids[:, -2:], attention_mask=torch.ones_like(ids), **{name: cache}).logits
    except Exception as failure:  # whatever the model raises is the answer
        return f"it fails with {describe(failure)}"
    if probe.works(Trial(distance(logits[0], probe.alone(SHORT)[0][-2:]))):
        return None
    return "its logits are not those without a cache"


def keeps_a_state(model: Model) -> bool:
    kinds = getattr(model.config, "layer_types", None) or ()
    takes_one = getattr(model.hf, "_is_stateful", False) or bool({"state", "cache_params"} & model.arguments.keys())
    names = {type(module).__name__ for module in model.hf.modules()}
    return (
        takes_one
        or any("LSTM" in name for name in names)
        or any(word in kind for kind in kinds for word in STATEFUL_LAYERS)
    )


def overflow(model: Model) -> LabkitError:
    if model.dtype == torch.float16:
        return LabkitError(
            f"{model.name} overflows in float16: its logits are not finite. Load it with dtype='bfloat16' or 'float32'."
        )
    return LabkitError(f"The logits of {model.name} are not finite. Look for NaN or an overflow in its weights.")


def why_no_token(model: Model, row: Row) -> LabkitError:
    """Either a processor leaves no token, or the logits were not finite before any."""
    history = put([row.tokens], model.device)
    scores = torch.zeros(1, model.logits_size, device=model.device)
    names = [getattr(processor, "__name__", type(processor).__name__) for processor in row.processors]
    for name, processor in zip(names, row.processors, strict=True):
        scores = processor(history, scores)
        if not scores.max() > -torch.inf:
            return LabkitError(
                f"The logits processor {name} leaves no token for prompt {row.index} after {len(row.output)} new "
                "tokens. Let it allow at least one, such as the EOS."
            )
    error = overflow(model)
    return LabkitError(f"{error} Or else {' or '.join(names)} banned every token.") if names else error
