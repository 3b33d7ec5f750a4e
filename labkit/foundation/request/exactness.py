"""Choosing the fastest backend that is exact for a model; or refusing, with the true cause."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import product

import torch

from labkit.errors import LabkitError, describe
from labkit.foundation.gpu.attention import runs_variable_length
from labkit.foundation.kernels.choice import PLAIN, choose_kernels
from labkit.foundation.models import traits
from labkit.foundation.models.model import Model
from labkit.foundation.models.patch import Patch
from labkit.foundation.options import Options
from labkit.foundation.request.backend import Backend, default_cache
from labkit.foundation.request.probe import COMPARED, PAST_A_THRESHOLD, SHORT, Probe, distance
from labkit.textbook.device import put
from labkit.textbook.row import Row, SamplePoint
from labkit.textbook.sampling import Sampler

FASTEST_FIRST = ("packed", "padded", "equal_length")
BARE = Backend("equal_length", "none", bare=True)
SMALL_WINDOW = 16  # up to here, a probe that crosses it costs no more than a short one


@dataclass(frozen=True)
class MaxLengths:
    """How far a run goes, in tokens."""

    row: int  # the longest
    line: int  # all its rows end to end, which no packed pass exceeds


def choose_backend(probe: Probe, options: Options, longest: MaxLengths, notes: list[str]) -> Backend:
    model, wanted = probe.model, options.layout or ("padded" if options.compile else None)
    falls_back = wanted in (None, "packed")
    can_go_bare = not probe.adapter.cross_attends and options.draft is None and wanted not in ("padded", "gap")
    if not probe.is_small(probe.plainest.error):
        check_usable(probe)
        if options.cache == "none" and can_go_bare:
            return BARE
        raise why_not_cached(probe)
    for_gpu = options.for_gpu(model.device.type)
    asked = Backend(
        wanted or "packed",
        default_cache(options, "paged" if options.policy else "static"),
        choose_kernels(model, "torch" if options.compile else options.kernel, for_gpu),
        for_gpu=for_gpu,
        variable_length=for_gpu and not options.sink_tokens and runs_variable_length(model.device, model.dtype),
        block_size=options.block_size,
        cache_bits=options.cache_bits or 8,
        window=options.window,
        sinks=options.sink_tokens,
    )
    for layout in FASTEST_FIRST if falls_back else (asked.layout,):
        found = exact_variant(probe, replace(asked, layout=layout), longest)
        if isinstance(found, Backend):
            if found.kernels != asked.kernels:
                notes.append(f"The kernels change the logits of {model.name}, so torch's own are used.")
            if layout == "packed" and asked.variable_length and not found.variable_length:
                why = probe.problem(replace(found, variable_length=True), probe_length(probe, found, longest))
                notes.append(f"{model.name} cannot take variable-length attention: {why}. Its attention pads the rows.")
            return found
        if falls_back:
            notes.append(f"{model.name} cannot take the {layout} layout: {found}.")
    plain = replace(asked, layout=layout, window=None)
    if options.window and isinstance(exact_variant(probe, plain, longest), Backend):
        raise LabkitError(f"A window cannot be forced on {model.name}, which takes no 4D mask. Leave out window.")
    if layout != "equal_length":
        raise LabkitError(f"The {layout} layout is not exact for {model.name}: {found}. Leave out layout.")
    if options.cache == "none" and can_go_bare:
        return BARE
    raise LabkitError(
        f"{model.name} cannot be run exactly with cache={asked.cache!r} on rows of {longest.row} tokens: {found}. "
        + UNCACHED
    )


def exact_variant(probe: Probe, backend: Backend, longest: MaxLengths) -> Backend | str:
    """The backend, with another mask or plainer kernels if it needs them. Or else why it is not exact."""
    crossed = _crossed(probe, backend, longest)
    if crossed and backend.layout != "equal_length":
        name = min(crossed, key=crossed.__getitem__)
        return f"its config sets {name}={crossed[name]}, and only the model knows what happens past that length"
    length = probe_length(probe, backend, longest)
    problems = []
    for variant in _variants(backend, has_window=bool(probe.model.window)):
        if (problem := probe.problem(variant, length)) is None:
            return variant
        problems.append(problem)
    return problems[0] + "".join(f" past {name}={value}" for name, value in list(crossed.items())[:1])


def _crossed(probe: Probe, backend: Backend, longest: MaxLengths) -> dict[str, int]:
    """The lengths in the config that we do not understand, and that the run may pass."""
    unknown = probe.model.unknown_lengths
    # Some models derive their true threshold from such a key, as half of it.
    span = longest.line if backend.layout == "packed" else longest.row
    return {name: length for name, length in unknown.items() if span > length // 2}


def takes_pads(probe: Probe, backend: Backend, longest: MaxLengths) -> bool:
    return backend.layout != "equal_length" or (
        not backend.bare and isinstance(exact_variant(probe, replace(backend, layout="padded"), longest), Backend)
    )


def probe_length(probe: Probe, backend: Backend, longest: MaxLengths) -> int:
    """Long enough to cross every threshold that the run will, so that what we read in the config is checked too."""
    config = probe.model.config
    lengths = [min(length + PAST_A_THRESHOLD, longest.row + 1) for length in _crossed(probe, backend, longest).values()]
    for window in set(filter(None, traits.layer_windows(config))):
        if backend.layout != "gap" and (longest.row > window or window <= SMALL_WINDOW):
            lengths.append(window + PAST_A_THRESHOLD)
    return max(SHORT, min(max(lengths, default=0), traits.context_limit(config)[0] or 1 << 30))


def _variants(backend: Backend, has_window: bool) -> Iterator[Backend]:
    masks = [False, True]
    if backend.layout == "packed" or has_window:  # one 4D mask cannot serve layers with different windows
        masks = [False]
    elif backend.window:
        masks = [True]
    attentions = dict.fromkeys([backend.variable_length and backend.layout == "packed", False])
    for kernels, variable_length, full_mask in product(dict.fromkeys([backend.kernels, PLAIN]), attentions, masks):
        yield replace(backend, kernels=kernels, variable_length=variable_length, full_mask=full_mask)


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
    if not probe.is_small(distance(shorter[cut - COMPARED :], alone[:-cut])):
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
        with Patch(model).applied():
            first = model.hf(input_ids=ids[:, :-2], use_cache=True)
            cache = first["cache"] if "cache" in first else first["past_key_values"]
            logits = model.hf(input_ids=ids[:, -2:], attention_mask=torch.ones_like(ids), **{name: cache}).logits
    except Exception as failure:  # whatever the model raises is the answer
        return f"it fails with {describe(failure)}"
    if probe.is_small(distance(logits[0], probe.alone(SHORT)[0][-2:])):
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


def why_no_token(model: Model, row: Row, sampler: Sampler | None) -> LabkitError:
    """Either a processor leaves no token, or the logits were not finite before any."""
    history = put([row.tokens], model.device)
    zeros = torch.zeros(1, model.logits_size, device=model.device)
    scores = zeros.clone()
    for ours in sampler.processors if sampler else ():
        scores = ours([SamplePoint(row, 0)], scores)
    names = [getattr(processor, "__name__", type(processor).__name__) for processor in row.processors]
    for name, processor in zip(names, row.processors, strict=True):
        scores = processor(history, scores)
        if not scores.max() > -torch.inf:
            return LabkitError(
                f"The logits processor {name} leaves no token for prompt {row.index} after {len(row.output)} new "
                "tokens. Let it allow at least one, such as the EOS."
            )
    if sampler and sampler.banned and not sampler.process([SamplePoint(row, 0)], zeros).max() > -torch.inf:
        return LabkitError(
            f"After {len(row.output)} new tokens, a logits processor or the checkpoint's generation config bans every "
            f"token that the json_schema or regex of prompt {row.index} allows. Loosen one of them."
        )
    error = overflow(model)
    return LabkitError(f"{error} Or else {' or '.join(names)} banned every token.") if names else error
