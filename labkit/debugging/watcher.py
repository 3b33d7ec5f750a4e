"""`labkit.watch`: the hooks that overhear a model's forward calls."""

import inspect
import threading
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from labkit.debugging.call import Call, cache_in, read_call
from labkit.debugging.callers import find_caller
from labkit.debugging.follower import Follower
from labkit.debugging.keys import Tap
from labkit.debugging.lines import FAILED
from labkit.debugging.report import Seen
from labkit.debugging.subject import Subject
from labkit.errors import describe


def watch(model: Any, tokenizer: Any = None, *, pad_token_id: int | None = None) -> AbstractContextManager[Seen]:
    """Record every forward pass of a decoder inside the block, and find the first wrong one.

        with labkit.watch(model) as seen:
            model.generate(**inputs)  # or any loop of your own
        print(seen)                   # or: assert seen.ok, seen

    `model` is a transformers model or a `labkit.Model`. A tokenizer puts words in place of ids. `pad_token_id` is for
    a loop that pads with an id which neither of them names. When the block ends, each row is run once more, alone.
    """
    return _watching(Follower(Subject(model, tokenizer, pad_token_id)))


@contextmanager
def _watching(follower: Follower) -> Iterator[Seen]:
    seen = Seen(follower)
    try:
        with _listening(follower):
            yield seen
    except Exception as error:
        seen._is_open = False
        lines = follower.passes[-1].lines if follower.passes else []
        if any(line.opaque == FAILED and line.findings for line in lines) and seen.problems:
            error.add_note("labkit.watch found:\n" + "\n".join(map(repr, seen.problems)))
        raise
    finally:
        seen._is_open = False
    _ = seen.problems  # now, while the model is as the loop left it


@contextmanager
def _listening(follower: Follower) -> Iterator[None]:
    subject, ears = follower.subject, Ears(follower)

    # Plain functions, so that a deep copy of the model does not copy the record.
    def before(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        ears.before(module, args, kwargs)

    def after(module: nn.Module, args: tuple[Any, ...], output: Any) -> None:
        ears.after(module, output)

    with ExitStack() as stack:
        stack.enter_context(torch.compiler.set_stance("force_eager"))  # compiled code calls no hooks
        stack.callback(ears.close)
        # A loop that calls model.forward(...), as PEFT does, passes the model's hooks by, but not its decoder's.
        for module in dict.fromkeys([subject.hf, subject.decoder]):
            handles = [module.register_forward_pre_hook(before, with_kwargs=True)]
            handles.append(module.register_forward_hook(after, always_call=True))
            for handle in handles:
                stack.callback(handle.remove)
        try:
            yield
        finally:
            follower.edition = subject.edition()


@dataclass
class Open:
    """A call that has begun."""

    module: nn.Module
    call: Call | None = None  # None if it is not followed
    tap: Tap | None = None
    started: float = 0.0


class Ears:
    """Nothing that goes wrong in here may reach the loop. It is reported as not checked."""

    def __init__(self, follower: Follower) -> None:
        self.follower, self.subject = follower, follower.subject
        self.open: dict[int, Open] = {}  # by thread
        self.turn, self.began = threading.Lock(), time.perf_counter()

    def before(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        subject, thread = self.subject, threading.get_ident()
        if module is not subject.hf and module is not subject.decoder:  # a copy
            return
        if (earlier := self.open.get(thread)) and earlier.module is not module and module is subject.decoder:
            return  # the model is calling its decoder
        if earlier and earlier.tap:  # an interrupt ended that one
            earlier.tap.remove()
        now = self.open[thread] = Open(module)
        caller = find_caller(subject.hf)
        if caller.is_probe or caller.is_watch:
            return
        with self._guarded():
            names = list(inspect.signature(type(module).forward).parameters)[1:]
            arguments = dict(zip(names, args, strict=False)) | kwargs
            if caller.is_engine and getattr(arguments.get("packed"), "step", True) is None:
                self.follower.skip("the engine's fixed decode step, made for CUDA graphs, cannot be read")
                return
            call = read_call(subject, arguments, caller)
            if not call.ids.size:
                self.follower.skip("the model was fed no token")
                return
            now.call = call
            now.tap, now.started = Tap(cache_in(arguments), subject.layer), time.perf_counter()

    def after(self, module: nn.Module, output: Any) -> None:
        now = self.open.get(threading.get_ident())
        if now is None or now.module is not module:
            return
        del self.open[threading.get_ident()]
        if now.call is None or now.tap is None:
            return
        now.tap.remove()
        with self._guarded(), torch.no_grad():
            call = now.call
            call.failed, call.headless = output is None, module is not self.subject.hf
            parts = [] if output is None else list(output.values() if isinstance(output, dict) else output)
            returned = next((part for part in parts if hasattr(part, "layers")), None)
            if not call.failed:
                call.cache_id = call.cache_id or id(returned)
                call.written, call.read = now.tap.heard(returned, call.ids.shape[1])
                scores = next(part for part in parts if getattr(part, "ndim", 0) == 3)
                call.note_logits(scores)
            seconds = time.perf_counter() - now.started
            pass_ = self.follower.follow(call)
            pass_.started, pass_.seconds = now.started - self.began, seconds

    @contextmanager
    def _guarded(self) -> Iterator[None]:
        with self.turn:
            try:
                yield
            except Exception as error:
                self.follower.skip(f"labkit could not read the call: {describe(error)}")

    def close(self) -> None:
        for now in self.open.values():
            if now.tap:
                now.tap.remove()
        self.open.clear()
