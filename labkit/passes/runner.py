"""The one place that calls a transformers model, and writes the trace."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any

import torch
from transformers import EncoderDecoderCache

from labkit.caches.store import Lane, Store
from labkit.devices import put, synchronize
from labkit.models.model import Model
from labkit.passes import packed, rectangle
from labkit.passes.bridge import Bridge
from labkit.passes.encoder import CrossAttention, encode
from labkit.results.trace import Feed, Pass, Trace


@dataclass
class Recorder:
    """The trace and the clock of a run, which its target and its draft share."""

    trace: Trace = field(default_factory=Trace)
    began: float = field(default_factory=time.perf_counter)

    def now(self) -> float:
        return time.perf_counter() - self.began

    @contextmanager
    def timing(self, step: Pass) -> Iterator[None]:
        step.started = self.now()
        yield
        step.seconds = self.now() - step.started
        self.trace.append(step)


@dataclass
class Runner:
    model: Model
    store: Store
    layout: str
    recorder: Recorder = field(default_factory=Recorder)
    role: str = "target"
    prefix_length: int = 0  # tokens that every row shares
    kernels: list[str] = field(default_factory=lambda: ["torch"])
    mask_4d: bool = False
    forced_window: int | None = None
    sinks: int = 0
    cross: CrossAttention | None = None
    compiled: Callable[..., Any] | None = None  # takes the passes of one token per row,
    compiled_columns: int = 0  # which all get this many key columns, so that their shapes never change
    map_memory: bool = False

    def run(
        self, feeds: list[Feed], lanes: list[Lane], decide: Callable[[torch.Tensor], torch.Tensor]
    ) -> list[list[float]]:
        """Feed the tokens, and return `decide(logits)`: logits [wanted, vocabulary], in the order of `feeds`."""
        logits: list[torch.Tensor] = []
        places: list[int] = []  # of those logits among all the wanted ones
        ends = list(accumulate(feed.logits for feed in feeds))
        decisions = []
        parts = self._parts(feeds, lanes)
        for part in parts:
            step = self.arrange([feeds[i] for i in part])
            with self.recorder.timing(step):
                logits.append(self._forward(step, [lanes[i] for i in part]))
                places += [place for i in part for place in range(ends[i] - feeds[i].logits, ends[i])]
                if part is parts[-1] and places:
                    # Reading the decisions is the pass's one wait for the device.
                    decisions = decide(_in_order(logits, places)).tolist()
                else:
                    synchronize(self.model.device)
            self._measure_cache(step)
        return decisions

    def arrange(self, feeds: list[Feed]) -> Pass:
        window = self.forced_window or self.model._window
        step = Pass(feeds, self.layout, self.role, self.model._pad_id, window=window, sinks=self.sinks)
        if not step.packed:
            rectangle.place_pads(step, self.prefix_length, self.compiled_columns if step.width == 1 else 0)
        return step

    def encode(self, model: Model, rows: list[int], inputs: Sequence[Any], kernels: list[str]) -> list[torch.Tensor]:
        """One pass of `model`'s encoder, on behalf of this runner's decoder."""
        step = Pass([], "padded", "encoder" if self.role == "target" else "draft encoder", encoded=rows)
        tokens = sum(map(len, inputs))
        with self.recorder.timing(step), model._borrowed(model._kernels.for_pass(kernels, tokens)):
            states = encode(model, inputs)
            synchronize(model.device)
        return states

    def _parts(self, feeds: list[Feed], lanes: list[Lane]) -> list[list[int]]:
        """The order of the feeds in the pass. Two passes when only some rows have cross-attention keys yet."""
        order = list(range(len(feeds)))
        if self.layout == "packed":  # rows that can attend together become neighbours
            order.sort(key=lambda i: (-feeds[i].count, lanes[i].home))
        known = self.cross.keys_values if self.cross else {}
        parts = [[i for i in order if (feeds[i].row in known) == has_keys] for has_keys in (False, True)]
        return [part for part in parts if part]

    def _forward(self, step: Pass, lanes: list[Lane]) -> torch.Tensor:
        model, device = self.model, self.store.device
        for feed, lane in zip(step.feeds, lanes, strict=True):
            self.store.extend(lane, feed.count)
        slots = put([slot for f, lane in zip(step.feeds, lanes, strict=True) for slot in lane.slots[f.start :]], device)
        compiled = self.compiled if step.width == 1 else None
        inputs: dict[str, Any] = {
            "input_ids": put(step.input_ids, device),
            "position_ids": put(step.position_ids, device),
        }
        if self.role == "draft":  # the target's table may be the larger one; a wrong id only costs a bad guess
            inputs["input_ids"] = inputs["input_ids"].clamp(max=model._vocabulary_size - 1)
        layout_inputs, kept = (self._packed if step.packed else self._rectangle)(step, lanes, slots)
        inputs |= layout_inputs
        # The vocabulary is large, so logits are computed only in the columns that need them.
        columns = put(kept, device)
        if "logits_to_keep" in model._arguments:
            inputs["logits_to_keep"] = columns
        forwards = {} if compiled else model._kernels.for_pass(self.kernels, step.tokens_computed)
        with model._borrowed(forwards, packed.NAME if step.packed else None):
            logits = (compiled or model.hf)(**self._spelled(inputs, step.rows), use_cache=True, return_dict=True).logits
        if step.packed and inputs["packed"].calls == 0:
            raise NotImplementedError("its attention cannot be replaced")
        if self.cross:
            self.cross.remember()
        self.store.end_pass()
        logits = logits.to(device) if "logits_to_keep" in inputs else logits.to(device)[:, columns]
        if step.packed or all(feed.logits == len(kept) for feed in step.feeds):
            return logits.flatten(0, 1)
        return torch.cat([row[len(kept) - feed.logits :] for row, feed in zip(logits, step.feeds, strict=True)])

    def _packed(self, step: Pass, lanes: list[Lane], slots: torch.Tensor) -> tuple[dict[str, Any], list[int]]:
        """The layout's own inputs, and the columns that need logits."""
        model, windows = self.model, [self.forced_window or window for window in self.model._windows]
        eager = model.attention == "eager"
        attention = packed.PackedAttention(step, lanes, self.store, self.prefix_length, windows, model.dtype, eager)
        ends = accumulate(feed.count for feed in step.feeds)
        kept = [i for feed, end in zip(step.feeds, ends, strict=True) for i in range(end - feed.logits, end)]
        return {"packed": attention, "cache": Bridge(self.store, slots, None, None, past=0)}, kept

    def _rectangle(self, step: Pass, lanes: list[Lane], slots: torch.Tensor) -> tuple[dict[str, Any], list[int]]:
        mask = put(step.attention_mask, self.store.device)
        mask = rectangle.mask_4d(step, mask, self.model.dtype) if self.mask_4d else mask
        cache = rectangle.bridge(step, lanes, self.store, slots, fixed_shape=self.compiled is not None)
        kept = range(step.width - max(feed.logits for feed in step.feeds), step.width)
        return {"attention_mask": mask, "cache": cache}, list(kept)

    def _spelled(self, inputs: dict[str, Any], rows: list[int]) -> dict[str, Any]:
        """The same inputs under the names that this model and this version of transformers use."""
        accepted, spelled = self.model._arguments, dict(inputs)
        if self.cross:
            states, mask, cache = self.cross.for_rows(rows)
            spelled |= {"encoder_outputs": (states,), "cache": EncoderDecoderCache(inputs["cache"], cache)}
            if "decoder_input_ids" in accepted:
                for name in ("input_ids", "position_ids", "attention_mask"):
                    spelled[f"decoder_{name}"] = spelled.pop(name)
                spelled["attention_mask"] = mask
        for name in ("position_ids", "decoder_position_ids"):
            if name not in accepted and not self.model._hears:  # T5 and Bloom work positions out for themselves
                spelled.pop(name, None)
        if "cache" not in accepted:
            spelled["past_key_values"] = spelled.pop("cache")
        return spelled

    def _measure_cache(self, step: Pass) -> None:
        step.cache_bytes = self.store.nbytes + (self.cross.nbytes if self.cross else 0)
        step.cache_tokens = self.store.used
        step.cache_free = self.store.capacity - step.cache_tokens
        if self.map_memory:
            step.memory_map = self.store.map()


def _in_order(logits: list[torch.Tensor], places: list[int]) -> torch.Tensor:
    joined = logits[0] if len(logits) == 1 else torch.cat(logits)
    order = sorted(range(len(places)), key=places.__getitem__)
    return joined if places == sorted(places) else joined[put(order, joined.device)]
