"""Timed and counted runs of a workload: by the learner's engine, by transformers' `generate`, and by labkit."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from labkit.foundation.models.model import Model
from labkit.foundation.request.generate import generate
from labkit.own_engine.engine import left_pad
from labkit.own_engine.workloads import Workload


@dataclass(frozen=True)
class Score:
    outputs: list[list[int]]
    seconds: float
    passes: int
    tokens: int  # fed, pads included

    def __str__(self) -> str:
        return f"{self.passes} passes, {self.tokens:,} tokens fed, {self.seconds:.2f} s"


def run_engine(engine: Any, model: Model, workload: Workload, switches: dict[str, Any]) -> list[list[int]]:
    blocks = workload.blocks(model, switches["max_rows"])
    return engine.generate(model.hf, workload.ids(model), workload.limits, workload.stop_ids(model), blocks, **switches)


def race_engine(engine: Any, model: Model, workload: Workload, switches: dict[str, Any]) -> Score:
    return _score(model, lambda: run_engine(engine, model, workload, switches))


def race_transformers(model: Model, workload: Workload, max_rows: int) -> Score:
    """With `max_rows` of 1 this is each row alone, which every engine is held to."""
    prompts, stops = workload.ids(model), workload.stop_ids(model)

    def batch(first: int) -> list[list[int]]:
        rows, limits = prompts[first : first + max_rows], workload.limits[first : first + max_rows]
        ids, mask = left_pad(rows).to(model.device), left_pad([[1] * len(row) for row in rows]).to(model.device)
        greedy = {"do_sample": False, "repetition_penalty": 1.0, "eos_token_id": stops or None}
        whole = model.hf.generate(
            ids, attention_mask=mask, max_new_tokens=max(limits), pad_token_id=model.pad_id, **greedy
        )
        replies = zip(whole[:, ids.shape[1] :].tolist(), limits, strict=True)
        return [_to_first_stop(reply[:limit], stops) for reply, limit in replies]

    return _score(model, lambda: [reply for first in range(0, len(prompts), max_rows) for reply in batch(first)])


def race_labkit(model: Model, workload: Workload, switches: dict[str, Any]) -> Score:
    options = {"max_rows": switches["max_rows"], "draft": "lookup", "draft_tokens": switches["draft_length"]}
    options |= {"max_new_tokens": list(workload.limits), "eos_token_id": workload.stop_ids(model)}
    run = generate(model, workload.ids(model), **options)
    return Score(run.token_ids, run.seconds, len(run.trace), run.trace.tokens_computed)


def _to_first_stop(tokens: list[int], stops: list[int]) -> list[int]:
    return next((tokens[: place + 1] for place, token in enumerate(tokens) if token in stops), tokens)


def _score(model: Model, work: Callable[[], list[list[int]]]) -> Score:
    fed: list[int] = []

    def count(_: torch.nn.Module, inputs: tuple[torch.Tensor, ...]) -> None:
        fed.append(inputs[0].numel())

    with model.hf.get_input_embeddings().register_forward_pre_hook(count):
        started = time.perf_counter()
        outputs = work()
        return Score(outputs, time.perf_counter() - started, len(fed), sum(fed))
