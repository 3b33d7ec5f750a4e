"""A call of `generate`, checked and planned. Bad input is refused before the model does any work."""

import inspect
import secrets
from collections import Counter
from dataclasses import dataclass, replace
from typing import Any

import torch
from transformers import PrefixConstrainedLogitsProcessor

from labkit.errors import LabkitError
from labkit.foundation.inputs.adapter import InputAdapter, Prompt, as_list
from labkit.foundation.kernels.choice import NATIVE
from labkit.foundation.kernels.native_llama import LLAMAS
from labkit.foundation.models import traits
from labkit.foundation.models.model import Model
from labkit.foundation.models.recurrent import goes_on_singly
from labkit.foundation.options import MODELS_OWN, Options
from labkit.foundation.quantization.convert import quantize
from labkit.foundation.request import generation_config, refusals, remarks
from labkit.foundation.request.backend import Backend, adapter_for
from labkit.foundation.request.exactness import MaxLengths, choose_backend, takes_pads
from labkit.foundation.request.grammars import make_constraints
from labkit.foundation.request.memory import Sizes
from labkit.foundation.request.plan import Circumstances, Plan, make_plan
from labkit.foundation.request.probe import Probe
from labkit.textbook.constraints import Constraints
from labkit.textbook.detokenizer import Detokenizer
from labkit.textbook.device import free_gpu_bytes
from labkit.textbook.row import Processor, Row
from labkit.textbook.sampling import DRAWN_SEEDS

CPU_CACHE_BYTES = 1 << 30
WIDEST_RECTANGLE = 1024  # the prompt tokens of a row that the model's own attention gets at once, by default


@dataclass(frozen=True)
class Job:
    adapter: InputAdapter
    options: Options  # as asked, but for the defaults of single rows
    prompts: list[Prompt]
    rows: list[Row]  # one for each prompt
    plan: Plan
    draft_backend: Backend | None  # of a draft model
    notes: list[str]
    lossy: list[str]
    constraints: Constraints | None

    @property
    def model(self) -> Model:
        return self.adapter.model


def make_job(model: Model, prompts: Any, asked: Options) -> Job:
    refusals.check_is_a_model(model)
    asked = generation_config.with_its_defaults(model, asked)
    refusals.check_model(model, asked)
    adapter = adapter_for(model)
    read = adapter.read(as_list(prompts), asked)
    options = replace(asked, **row_defaults(adapter, read, asked))  # type: ignore[arg-type]
    rows = make_rows(adapter, read, options)
    live = [row for row in rows if row.limit]
    models = [model, options.draft] if isinstance(options.draft, Model) else [model]
    if live:
        for each in models:
            refusals.check_context(each, live, options)
        refusals.check_sizes(live, options, model.window)

    for each in dict.fromkeys(models):
        each.derived.check(each.hf)
    constraints = make_constraints(model, options, len(rows))
    notes: list[str] = []
    lengths = [row.slots_needed for row in live]
    longest = MaxLengths(max(lengths, default=0), sum(lengths))
    probes = [Probe(each) for each in models]
    backends = [choose_backend(probes[0], options, longest, notes)]
    backends += [
        choose_backend(probe, Options(kernel=options.kernel, tuned_for=options.tuned_for), longest, [])
        for probe in probes[1:]
    ]
    if options.compile and not takes_pads(probes[0], backends[0], longest):
        raise LabkitError(f"compile pads to a fixed shape, which {model.name} cannot take. Leave it out.")

    given = Circumstances(
        on_gpu=options.for_gpu(model.device.type),
        sizes=replace(_sizes(probes, backends[0]), arrive_whole=any(prompt.front for prompt in read)),
        room=free_gpu_bytes(model.device) // 3 or CPU_CACHE_BYTES,  # the rest is for activations
        shares_keys=not adapter.cross_attends,
        takes_pads=all(takes_pads(probe, backend, longest) for probe, backend in zip(probes, backends, strict=True)),
    )
    if goes_on_singly(model):
        options = replace(options, share_prefix=bool(options.share_prefix))
        notes.append(
            f"{model.name} goes on from its state only one token at a time, so what follows a prefix or a chunk is "
            "fed singly. A prefix is shared only with share_prefix=True."
        )
    elif _needs_chunks(live, options, backends):
        options = replace(options, chunk_size=WIDEST_RECTANGLE, chunk_remainder="short")
        notes.append(
            f"Long prompts are fed in chunks of {WIDEST_RECTANGLE:,} tokens, since outside the packed layout the "
            "memory of a pass grows with the square of its width. chunk_size sets another size."
        )
    plan = make_plan(live, options, backends[0], given, notes)
    notes += remarks.notes(adapter, asked, plan.backend)
    draft_backend = backends[1] if len(backends) > 1 else None
    if draft_backend and _may_round(models[1], draft_backend, options, live):
        small = models[1].derived.get("8-bit draft", lambda: quantize(models[1], 8, "channel"))
        options, draft_backend = replace(options, draft=small), replace(draft_backend, kernels=NATIVE)
        notes.append("The draft's weights are rounded to 8 bits. That can change its guesses, but not the answer.")
    lossy = list(remarks.lossy(adapter, options))
    return Job(adapter, options, read, rows, plan, draft_backend, notes, lossy, constraints)


def _may_round(draft: Model, backend: Backend, options: Options, rows: list[Row]) -> bool:
    """Where that is faster. Not under sampling, where other guesses would give a row other samples."""
    is_stock = type(draft.hf).__name__ in LLAMAS and not (draft.quantization or draft.derived.fingerprint.blind_spot)
    is_greedy = not any(row.temperature for row in rows)
    return is_stock and is_greedy and options.kernel == "auto" and "native" in backend.kernels


def _needs_chunks(rows: list[Row], options: Options, backends: list[Backend]) -> bool:
    is_long = any(row.prompt_length > WIDEST_RECTANGLE for row in rows)
    is_rectangle = any(backend.layout != "packed" for backend in backends)
    return is_long and is_rectangle and options.chunk_size is None and options.cache != "none"


def _sizes(probes: list[Probe], backend: Backend) -> Sizes:
    """The target's layers, and then a draft model's, which are never rounded or dropped."""
    layers = []
    for probe in probes:
        own = backend if probe is probes[0] else Backend(backend.layout, "dynamic")
        windows = own.windows(probe.model.config) if own.cache == "sliding" else []
        for layer, key, value in probe.plainest.shapes:
            size = sum(own.pool.bytes_per_token(*shape, probe.model.dtype.itemsize) for shape in (key, value))
            layers.append((windows[layer] if layer < len(windows) else None, size))  # a looped model has more
    return Sizes(tuple(layers), state=0 if backend.cache == "none" else probes[0].plainest.state_bytes)


COLDEST, HOTTEST = 1e-30, 1e30  # past these, float32 cannot divide by a temperature


def row_defaults(adapter: InputAdapter, prompts: list[Prompt], options: Options) -> dict[str, object]:
    """Values for the options about single rows that the caller left open."""
    model, limit, temperature = adapter.model, options.max_new_tokens, options.temperature
    if limit is None:
        context = traits.context_limit(model.config)[0] or 1 << 30
        limit = max(
            1, adapter.default_new_tokens(context - max((len(each.ids) - each.front for each in prompts), default=0))
        )
        limit = generation_config.shortened(model, prompts, limit)
    if temperature is None:
        temperature = 1.0 if options.top_k or options.top_p else 0.0
    eos = model.eos_ids if options.eos_token_id == MODELS_OWN else options.eos_token_id
    eos_ids = [token for token in (eos if isinstance(eos, list) else [eos]) if token is not None]
    samples = any(temperature) if isinstance(temperature, list) else temperature
    seed = _with_drawn_seeds(options.seed) if samples else options.seed
    return {"max_new_tokens": limit, "temperature": temperature, "eos_token_id": eos_ids, "seed": seed}


def _with_drawn_seeds(seed: int | list[int | None] | None) -> int | list[int]:
    """So that any sampled run can be made again."""
    if isinstance(seed, list):
        return [secrets.randbits(32) if each is None else each for each in seed]
    return secrets.choice(DRAWN_SEEDS) if seed is None else seed


def make_rows(adapter: InputAdapter, prompts: list[Prompt], options: Options) -> list[Row]:
    """`options` has been filled in with `row_defaults`."""
    names = ("max_new_tokens", "stop", "stop_when", "temperature", "seed", "arrivals")
    settings = zip(prompts, *(options.per_row(name, len(prompts)) for name in names), strict=True)
    special_ids, processors = adapter.model.special_ids, generation_config.row_processors(adapter, prompts, options)
    rows: list[Row] = []
    repeats: Counter[tuple[object, int]] = Counter()
    for index, (prompt, limit, stops, stop_when, temperature, seed, arrival) in enumerate(settings):
        row = Row(
            index,
            prompt.ids.copy(),
            len(prompt.ids),
            limit=limit,
            eos_ids=options.eos_token_id,
            stop_when=stop_when,
            processors=[_for_row(processor, index, prompt) for processor in processors[index]],
            temperature=min(temperature, HOTTEST) if (temperature or 0) > COLDEST else 0.0,
            arrival=arrival or 0.0,
            source_length=prompt.source_length,
            detokenizer=Detokenizer(adapter.model.tokenizer, special_ids, stops),
            finish_reason=None if limit else "length",
        )
        row.detokenizer.follow(adapter.prompt_ids(prompt, row) if prompt.images else prompt.ids)
        if row.temperature:
            # Keyed by the prompt, not by its place in the list. Copies of a prompt get streams of their own.
            given = prompt.ids if prompt.source is None else prompt.source
            key = (seed, hash(tuple(given[:: len(given) // 9999 + 1])))
            row.seed = f"{key} {repeats[key]}"
            repeats[key] += 1
        rows.append(row)
    return rows


def _for_row(processor: Processor, index: int, prompt: Prompt) -> Processor:
    if isinstance(processor, PrefixConstrainedLogitsProcessor):
        # It counts prompts and beams by their place in a batch, and ours hand it one row at a time.
        allowed = processor._prefix_allowed_tokens_fn
        processor = PrefixConstrainedLogitsProcessor(lambda _, history: allowed(index, history), num_beams=1)
    facts = {"row": index, "prompt_length": len(prompt.ids) - prompt.front}
    wanted = {name: facts[name] for name in _required(processor)[2:] if name in facts}
    if not (prompt.front or wanted):
        return processor

    def on_the_text(history: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        return processor(history[:, prompt.front :], scores, **wanted)

    on_the_text.__name__ = getattr(processor, "__name__", type(processor).__name__)  # for error messages
    return on_the_text


def _required(function: Processor) -> list[str]:
    """The names of its arguments that have no default."""
    try:
        return [name for name, each in inspect.signature(function).parameters.items() if each.default is each.empty]
    except ValueError:  # one that is written in C need not say
        return []
