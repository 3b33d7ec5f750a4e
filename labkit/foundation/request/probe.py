"""Is a backend exact for a model? Send two rows along it, and compare their logits with each row's alone.

Users bring models that we never saw, so a list of names would not do. The passes also warm the model up before any
clock starts.
"""

import random
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

from labkit.errors import LabkitError, describe
from labkit.foundation.kernels.fusions import Grouping
from labkit.foundation.models import traits
from labkit.foundation.models.model import Model
from labkit.foundation.models.patch import Patch
from labkit.foundation.request.backend import Backend, adapter_for, make_runner, make_store
from labkit.textbook.caches.store import SHARED_ROW, Pool
from labkit.textbook.device import Clock, is_out_of_memory, put
from labkit.textbook.layouts.packed import Packed
from labkit.textbook.passes import ModelRunner
from labkit.textbook.row import Row

SHORT = 9  # tokens in a row
PAST_A_THRESHOLD = 8  # so many more, and every pass after the prefix has crossed it
COMPARED = 7  # the last places of a row
RAGGED = ((6, 3), (4, 2), (3, 1))  # the tokens that each of the two rows has left after each pass
EVEN = ((4, 4), (2, 2), (1, 1))
PLAINEST = Backend("equal_length", "dynamic")


@dataclass(frozen=True)
class ProbeResult:
    error: float  # the largest change in a logit, as a share of the largest logit
    failure: str | None = None  # what went wrong, if it could not run at all
    # Each layer, and its key and value of a token.
    shapes: tuple[tuple[int, tuple[int, int], tuple[int, int]], ...] = ()
    state_bytes: int = 0  # of one row's recurrent state


class Probe:
    """Results are kept with the model, until it is edited."""

    def __init__(self, model: Model) -> None:
        self.model, self.adapter = model, adapter_for(model)
        self.half = torch.finfo(model.dtype).bits < 32

    @property
    def plainest(self) -> ProbeResult:
        """One prefill and two cached passes, without pads. Some models misread a 2D mask even then."""
        first = self.trial(PLAINEST, SHORT)
        if self.is_small(first.error) or self.model.window:
            return first
        second = self.trial(replace(PLAINEST, full_mask=True), SHORT)
        return second if self.is_small(second.error) else first

    def is_small(self, error: float) -> bool:
        """Whether it could be rounding."""
        return error <= (0.2 if self.half else 2e-3)

    def problem(self, backend: Backend, length: int = SHORT) -> str | None:
        """Why the backend is not exact for rows of that length, or None if it is."""
        # What is lossy on purpose is probed without its loss.
        backend = replace(
            backend, cache="dynamic" if backend.cache == "quantized" else backend.cache, window=None, sinks=0
        )
        trial = self.trial(replace(backend, block_size=PLAINEST.block_size, cache_bits=PLAINEST.cache_bits), length)
        if trial.error <= self.rounding(length):
            return None
        # Some texts magnify rounding a hundredfold, as when a window hides the first token from a model that needs it.
        if not self.half and self.is_small(trial.error) and trial.error <= 8 * self.jitter(length):
            return None
        return trial.failure or "its logits change"

    def jitter(self, length: int) -> float:
        """How far the plain model's own logits move when the last bit of its embeddings does."""

        def measure() -> float:
            alone = self.alone(length)
            with self.model.hf.get_input_embeddings().register_forward_hook(_nudge):
                return max(distance(self.uncached(n, length, length), alone[n]) for n in (0, 1))

        return self.model.derived.get(("jitter", length), measure)

    def rounding(self, length: int) -> float:
        """The largest error that sums in another order explain."""
        return max(8 * self.plainest.error, 2e-5 if length == SHORT else 1e-4, 8 * torch.finfo(self.model.dtype).eps)

    def trial(self, backend: Backend, length: int) -> ProbeResult:
        return self.model.derived.get(("trial", backend, length), lambda: self._try(backend, length))

    def alone(self, length: int) -> list[torch.Tensor]:
        """Each row's last logits [COMPARED, vocabulary], uncached, from the plain model."""
        return self.model.derived.get(("alone", length), lambda: [self.uncached(n, length, length) for n in (0, 1)])

    def uncached(self, number: int, length: int, fed: int) -> torch.Tensor:
        model, adapter = self.model, self.adapter
        inputs = adapter.alone(number, put([self.tokens(number, length)[:fed]], model.device))
        if "logits_to_keep" in adapter.accepted:
            inputs["logits_to_keep"] = COMPARED
        try:
            with Patch(model).applied():
                logits = model.hf(**inputs, use_cache=False, return_dict=True).logits
        except Exception as failure:  # whatever the model raises, it is not about anything of ours
            if is_out_of_memory(failure):
                raise
            raise LabkitError(
                f"{model.name} fails on {fed} token ids by itself, outside labkit: {describe(failure)}. "
                "Check that it is a text model, and that its config and hooks are right."
            ) from failure
        return logits[0, -COMPARED:].float().to(model.device)

    def tokens(self, number: int, length: int) -> list[int]:
        """The two rows begin alike."""
        size, shared = self.model.vocabulary_size, self._shared(length)
        steps: Sequence[int] = range(length)
        if length > SHORT:  # as in a text, tokens come again. A model that picks among its keys then has ties to break
            steps = random.Random(0).choices(range(length // 4 + 1), k=length)
        return [(size // 3 + 7 * step + 11 * number * (place >= shared)) % size for place, step in enumerate(steps)]

    def _shared(self, length: int) -> int:
        return max(2, (length - PAST_A_THRESHOLD) // 2)

    def _try(self, backend: Backend, length: int) -> ProbeResult:
        alone = self.alone(length)
        try:
            error, pool, state_bytes = self._run(backend, length, alone)
        except Exception as failure:  # whatever the model raises, it cannot run this way
            if is_out_of_memory(failure):
                raise
            known = isinstance(failure, NotImplementedError) and str(failure).startswith("it")
            return ProbeResult(float("inf"), str(failure) if known else f"it fails with {describe(failure)}")
        shapes = (
            (layer, (k.size(1), k.size(2)), (v.size(1), v.size(2))) for layer, (k, v) in sorted(pool.layers.items())
        )
        return ProbeResult(error, shapes=tuple(shapes), state_bytes=state_bytes)

    def _run(self, backend: Backend, length: int, alone: list[torch.Tensor]) -> tuple[float, Pool, int]:
        model = self.model
        if backend.layout == "packed" and self.adapter.cannot_pack:
            raise NotImplementedError(self.adapter.cannot_pack)
        if backend.layout == "packed" and model.is_recurrent:
            raise NotImplementedError("its recurrent state would run on from one row into the next")
        if backend.layout == "packed" and "position_ids" not in model.arguments:
            raise NotImplementedError("it takes no position_ids")
        shared = 0 if self.adapter.cross_attends or backend.cache == "none" else self._shared(length)
        store = make_store(backend, traits.layer_windows(model.config), model.device, 2 * length)
        runner = make_runner(model, backend, store, [], Clock(), prefix_length=shared)
        rows = [Row(number, self.tokens(number, length), length) for number in (0, 1)]
        prefix = Row(SHARED_ROW, rows[0].tokens, length, slot_table=store.open(SHARED_ROW, range(shared)))
        if shared:
            runner.run([prefix.feed(0, shared, logits=0)], [prefix.slot_table])
            prefix.slot_table.cached = shared
        for row in rows:
            runner.adapter.alone(row.index, put([row.tokens], model.device))  # an encoder's states
            row.slot_table = store.open(row.index, range(shared, length))
            store.share(row.slot_table, prefix.slot_table)
        errors = []
        for number, tokens_left in enumerate(EVEN if backend.layout == "equal_length" else RAGGED):
            if number == 1 and isinstance(runner.layout, Packed):  # as in a large batch, from here on
                runner.layout = replace(runner.layout, group=Grouping(shared, bool(model.window), 0))
            ends = {row: length - left for row, left in zip(rows, tokens_left, strict=True)}
            while unfed := {
                row: end - row.slot_table.cached for row, end in ends.items() if end > row.slot_table.cached
            }:
                errors.append(self._error_of_a_pass(runner, runner.one_pass_of(unfed), alone))
            store.compact()
        state = rows[0].slot_table.state
        if not runner.pool.layers and not model.is_recurrent:
            raise NotImplementedError("it keeps no keys and values")
        return max(errors), runner.pool, state.nbytes if state else 0

    def _error_of_a_pass(self, runner: ModelRunner, counts: dict[Row, int], alone: list[torch.Tensor]) -> float:
        feeds, expected = [], []
        for row, count in counts.items():
            left = len(row.tokens) - row.slot_table.cached - count
            feeds.append(row.feed(row.slot_table.cached, count, logits=max(min(count, COMPARED - left), 0)))
            expected.append(alone[row.index][-left - feeds[-1].logits : -left])
            row.slot_table.cached += count
        logits = runner.run(feeds, [row.slot_table for row in counts])
        return distance(logits, torch.cat(expected)) if len(logits) else 0.0


def _nudge(_module: object, _inputs: object, embeddings: torch.Tensor) -> torch.Tensor:
    signs = torch.randn(embeddings.shape, generator=torch.Generator().manual_seed(0)).sign().to(embeddings)
    return embeddings * (1 + signs * torch.finfo(embeddings.dtype).eps)


def distance(logits: torch.Tensor, expected: torch.Tensor) -> float:
    """Some models ban tokens with a logit of minus infinity, or of the lowest number that there is."""
    logits, expected = (each.float().where(~(expected < -1e9), 0) for each in (logits, expected))
    return ((logits - expected).abs().max() / expected.abs().max().clamp(min=1e-30)).nan_to_num(1.0).item()
