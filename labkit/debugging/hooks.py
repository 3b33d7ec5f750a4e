"""`labkit.watch`: the hooks that overhear a model's forward calls."""

import inspect
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from traceback import walk_stack
from typing import Any

import numpy as np
import torch
from torch import nn

from labkit.debugging.calls import CacheHook, ForwardCall, cache_in, facts_of, host, read_call
from labkit.debugging.report import Seen
from labkit.debugging.tracker import FAILED, Tracker
from labkit.debugging.waste import spelled
from labkit.errors import describe
from labkit.foundation.models.model import Model
from labkit.foundation.models.patch import IS_PATCHED
from labkit.foundation.models.runner import CacheAdapter
from labkit.foundation.models.traits import layer_count

GENERATE_MODULE = "transformers.generation.utils"
GENERATE_LOOPS = ("_prefill", "_sample", "_beam_search", "_assisted_decoding")


def watch(model: Any, tokenizer: Any = None, *, pad_token_id: int | None = None) -> AbstractContextManager[Seen]:
    """Record every forward pass of a decoder inside the block, and find the first wrong one.

        with labkit.watch(model) as seen:
            model.generate(**inputs)  # or any loop of your own
        print(seen)                   # or: assert seen.ok, seen

    `model` is a transformers model or a `labkit.Model`. A tokenizer puts words in place of ids. `pad_token_id` is for
    a loop that pads with an id which neither of them names. When the block ends, each row is run once more, alone.
    """
    facts = facts_of(Model(model) if model is None else model, tokenizer, pad_token_id)
    caller = sys._getframe(1)
    return _watching(Tracker(facts), spelled(facts, caller.f_globals | dict(caller.f_locals)))


@contextmanager
def _watching(tracker: Tracker, spelling: str) -> Iterator[Seen]:
    seen = Seen(tracker, spelling)
    try:
        with _listening(tracker):
            yield seen
    except Exception as error:
        seen._is_open = False
        records = tracker.passes[-1].records if tracker.passes else []
        if any(record.opaque == FAILED and record.suspicions for record in records) and seen.problems:
            error.add_note("labkit.watch found:\n" + "\n".join(map(repr, seen.problems)))
        raise
    finally:
        seen._is_open = False
    _ = seen.problems  # now, while the model is as the loop left it


@contextmanager
def _listening(tracker: Tracker) -> Iterator[None]:
    facts, hooks = tracker.facts, Hooks(tracker)

    # Plain functions, so that a deep copy of the model does not copy the record.
    def before(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        hooks.before(module, args, kwargs)

    def after(module: nn.Module, args: tuple[Any, ...], output: Any) -> None:
        hooks.after(module, output)

    with ExitStack() as stack:
        stack.enter_context(torch.compiler.set_stance("force_eager"))  # compiled code calls no hooks
        stack.callback(hooks.close)
        # A loop that calls model.forward(...), as PEFT does, passes the model's hooks by, but not its decoder's.
        for module in dict.fromkeys([facts.model.hf, facts.decoder]):
            handles = [module.register_forward_pre_hook(before, with_kwargs=True)]
            handles.append(module.register_forward_hook(after, always_call=True))
            for handle in handles:
                stack.callback(handle.remove)
        try:
            yield
        finally:
            tracker.edition = facts.edition()


@dataclass
class OpenCall:
    """A call that has begun."""

    module: nn.Module
    call: ForwardCall | None = None  # None if it is not followed
    cache_hook: CacheHook | None = None
    started: float = 0.0


class Hooks:
    """Nothing that goes wrong in here may reach the loop. It is reported as not checked."""

    def __init__(self, tracker: Tracker) -> None:
        self.tracker, self.facts = tracker, tracker.facts
        self.open: dict[int, OpenCall] = {}  # by thread
        self.turn, self.began = threading.Lock(), time.perf_counter()

    def before(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        facts, thread = self.facts, threading.get_ident()
        if module is not facts.model.hf and module is not facts.decoder:  # a copy
            return
        if (earlier := self.open.get(thread)) and earlier.module is not module and module is facts.decoder:
            if earlier.call and facts.placeholder is not None and (earlier.call.ids == facts.placeholder).any():
                with self._guarded():  # the model is calling its decoder, and has put the images in
                    earlier.call.ids = facts.vectors.ids_of(kwargs["inputs_embeds"])
            return
        if earlier and earlier.cache_hook:  # an interrupt ended that one
            earlier.cache_hook.remove()
        now = self.open[thread] = OpenCall(module)
        with self._guarded():
            names = list(inspect.signature(type(module).forward).parameters)[1:]
            arguments = dict(zip(names, args, strict=False)) | kwargs
            if IS_PATCHED.get():  # by labkit's engine, or by another watch that is running rows alone
                if isinstance(cache_in(arguments), CacheAdapter):
                    self.tracker.skip("labkit.generate called the model. Its passes are in the trace of its run")
                return
            if layer_count(facts.model.config) != facts.depth:
                self.tracker.skip("only some of the layers ran, as for an early exit")
                return
            call = read_call(facts, arguments)
            call.by_generate, call.prompts = _generate_in_stack(facts.model.hf)
            call.own_attention, call.rounding, call.training = facts.own_attention(), facts.rounding(), module.training
            if not call.ids.size:
                self.tracker.skip("the model was fed no token")
                return
            now.call = call
            now.cache_hook, now.started = CacheHook(cache_in(arguments), facts.layer), time.perf_counter()

    def after(self, module: nn.Module, output: Any) -> None:
        now = self.open.get(threading.get_ident())
        if now is None or now.module is not module:
            return
        del self.open[threading.get_ident()]
        if now.call is None or now.cache_hook is None:
            return
        now.cache_hook.remove()
        with self._guarded(), torch.no_grad():
            call = now.call
            call.failed, call.headless = output is None, module is not self.facts.model.hf
            parts = [] if output is None else list(output.values() if isinstance(output, dict) else output)
            returned = next((part for part in parts if hasattr(part, "layers")), None)
            if not call.failed:
                call.cache_id = call.cache_id or id(returned)
                call.written, call.read = now.cache_hook.heard(returned, call.ids.shape[1])
                scores = next(part for part in parts if getattr(part, "ndim", 0) == 3)
                call.note_logits(scores)
            seconds = time.perf_counter() - now.started
            pass_ = self.tracker.follow(call)
            pass_.started, pass_.seconds = now.started - self.began, seconds

    @contextmanager
    def _guarded(self) -> Iterator[None]:
        with self.turn:
            try:
                yield
            except Exception as error:
                self.tracker.skip(f"labkit could not read the call: {describe(error)}")

    def close(self) -> None:
        for now in self.open.values():
            if now.cache_hook:
                now.cache_hook.remove()
        self.open.clear()


def _generate_in_stack(hf: Any) -> tuple[bool, np.ndarray | None]:
    """Whether transformers' `generate` is calling. Its prefill knows the whole prompts, which no input shows."""
    for frame, _ in walk_stack(sys._getframe()):
        is_its_loop = frame.f_globals.get("__name__") == GENERATE_MODULE and frame.f_code.co_name in GENERATE_LOOPS
        if is_its_loop and frame.f_locals.get("self") is hf:
            prompts = frame.f_locals.get("input_ids") if frame.f_code.co_name == "_prefill" else None
            return True, host(prompts) if isinstance(prompts, torch.Tensor) else None
    return False, None
