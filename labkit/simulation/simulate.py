"""`labkit.simulate`: check what was asked for, and then serve a load or price a real run."""

from dataclasses import replace
from typing import Any

from labkit.errors import LabkitError
from labkit.foundation.option_values import number, one_of, whole
from labkit.foundation.options import Options, parse
from labkit.foundation.results.run import Run
from labkit.foundation.timing import collector_paused
from labkit.simulation.deployment import MOST_GPUS, Deployment
from labkit.simulation.hardware import GIB, THIS_MACHINE, Hardware, find_hardware
from labkit.simulation.load import MAX_TOKENS, SEED, Load
from labkit.simulation.pricing import assumed_draft, price
from labkit.simulation.serving import serve
from labkit.simulation.shapes import Shape, find_shape
from labkit.simulation.traces import as_load
from labkit.simulation.virtual import Guesses

NEED_A_MODEL = (
    *("stop", "stop_when", "prefix", "kernel", "compile", "temperature", "top_k", "top_p", "repetition_penalty"),
    *("logits_processors", "num_beams", "language", "task", "on_token", "on_progress", "json_schema", "regex"),
)
CHANCE = number("a chance, from 0 to 1", lambda x: 0 <= x <= 1)


def simulate(
    model: Any,
    requests: Any,
    *,
    hardware: Any = "A100-40GB",
    gpus: int = 1,
    draft: Any = None,
    acceptance: float = 0.7,
    shared_tokens: int = 0,
    rate: float | None = None,
    seed: int = 0,
    weight_bits: int | None = None,
    bits: int | None = None,
    **options: Any,
) -> Run:
    """Estimate a run without running it. docs/simulation.md has the details.

    `model` and `draft` are a built-in name such as "llama-3-8b", a config, a Hub name or folder, or a Model.
    `requests` are (prompt, new) lengths, a `Load` or its file; or a real `Run`, whose passes are then priced.
    The model is split over `gpus` by tensor parallelism. `rate` makes the requests Poisson arrivals. Each guess of a
    draft is right with chance `acceptance`. The first `shared_tokens` of all prompts are the same. `bits` is the size
    of a weight and of a cached number; 8 is FP8. `options` are those of `generate`.
    """
    gpus = whole(1, MOST_GPUS).checked("gpus", gpus)
    guesses = Guesses(CHANCE.checked("acceptance", acceptance), None if seed is None else SEED.checked("seed", seed))
    bits = None if bits is None else one_of(8, 16, 32).checked("bits", bits)
    weight_bits = None if weight_bits is None else one_of(4, 8, 16, 32).checked("weight_bits", weight_bits)
    device, target = find_hardware(hardware), find_shape(model)
    small = None if draft is None or draft == "lookup" else find_shape(draft)
    deployment = Deployment(target, small, device, gpus, bits, weight_bits)
    if isinstance(requests, Run):
        if options or rate or shared_tokens:
            name = next(iter(options), "rate" if rate else "shared_tokens")
            raise LabkitError(f"A real run's passes are priced as they ran. Give {name} to generate instead.")
        notes = list(deployment.notes())
        small = (small or assumed_draft(requests, target, notes)) if requests.trace.of("draft") else None
        deployment = replace(deployment, draft=small)
        deployment.check_split()
        return price(requests, deployment, notes)
    deployment.check_split()
    load = sharing(as_load(requests) if rate is None else as_load(requests).at(rate, seed), shared_tokens)
    if sum(map(sum, load.lengths)) > MAX_TOKENS:
        raise LabkitError(f"The requests hold more than {MAX_TOKENS:,} tokens, the limit of a simulation. Take fewer.")
    if "cuda_graphs" in options or device.name == THIS_MACHINE:
        deployment = replace(deployment, cuda_graphs=bool(options.get("cuda_graphs")))
    else:
        options = _server_defaults(device, options) | options
    asked = parse({"arrivals": load.arrivals} | options | {"draft": None if draft is None else "lookup"})
    _check_needs_no_model(asked, deployment)
    check_context(target, load, asked.max_new_tokens)
    deployment.check_fits(asked.memory_limit)
    with collector_paused():
        run = serve(deployment, load, asked, guesses)
    if draft is not None:
        run.settings |= {"draft": small.name if small else "lookup", "acceptance": acceptance}
    return run


def _server_defaults(hardware: Hardware, given: dict[str, Any]) -> dict[str, Any]:
    """vLLM's batch size and chunked prefill, which are larger on its larger cards."""
    is_large = hardware.memory >= 70 * GIB and "A100" not in hardware.name
    rows, tokens = (1024, 8192) if is_large else (256, 2048)
    is_continuous = given.get("continuous") is not False and given.get("drop_finished") is not False
    if given.get("layout") not in (None, "packed") or given.get("cache") == "none" or not is_continuous:
        return {"max_rows": rows}
    if "chunk_size" not in given:
        return {"max_rows": rows, "pass_tokens": tokens, "chunk_size": given.get("pass_tokens") or tokens}
    return {"max_rows": rows, "pass_tokens": tokens if given["chunk_size"] else None}


def _check_needs_no_model(asked: Options, deployment: Deployment) -> None:
    for name in NEED_A_MODEL:
        if getattr(asked, name) != getattr(Options, name):
            raise LabkitError(f"{name} needs a real model. Run it with generate, and give simulate that run to price.")
    for shape in deployment.shapes:
        if asked.draft and shape.cache.state_numbers:
            raise LabkitError(f"{shape.name} keeps a recurrent state, which cannot be cut back. Leave out draft.")


def sharing(load: Load, shared_tokens: int) -> Load:
    if not (tokens := whole(0).checked("shared_tokens", shared_tokens)) or not len(load):
        return load
    if any(load.shared):
        raise LabkitError("This load says itself which tokens are shared. Leave out shared_tokens.")
    if (shortest := min(prompt for prompt, _ in load.lengths)) < tokens:
        raise LabkitError(
            f"shared_tokens={tokens} are a part of every prompt, but one has only {shortest} tokens. To put a system "
            f"prompt in front of each, give load.behind({tokens}), with a labkit.simulation.Load."
        )
    return replace(load, shared=[(("shared", tokens),)] * len(load))


def check_context(shape: Shape, load: Load, limit: Any = None) -> None:
    limits = limit if isinstance(limit, list) else [limit] * len(load)
    replies = (
        reply if most is None else min(reply, most) for (_, reply), most in zip(load.lengths, limits, strict=False)
    )
    totals = [prompt + reply for (prompt, _), reply in zip(load.lengths, replies, strict=False)]
    # The last token is never fed.
    if shape.context and (past := [index for index, total in enumerate(totals) if total - 1 > shape.context]):
        raise LabkitError(
            f"Request {past[0]} has {totals[past[0]]:,} tokens with its reply, past the context of {shape.name}, which "
            f"is {shape.context:,}. That holds for {len(past):,} of {len(load):,}. Take a model with a longer "
            f"context, or leave them out with load.within({shape.context})."
        )
