"""Who is calling the model? transformers' `generate` and labkit's own engine know things that no input shows."""

import sys
from dataclasses import dataclass
from traceback import walk_stack
from typing import Any

GENERATE = ("_prefill", "_sample", "_beam_search", "_assisted_decoding")  # its methods that call the model


@dataclass
class Caller:
    is_generate: bool = False
    prompts: Any = None  # in generate's prefill: its whole input_ids, of which it feeds what is not cached
    is_engine: bool = False
    is_probe: bool = False  # the engine is trying the model out, also in ways that it expects to fail
    is_watch: bool = False  # another watch, inside this one, is running rows alone
    lossy: str = ""  # what the engine has been told to lose


def find_caller(hf: Any) -> Caller:
    caller = Caller()
    for frame, _ in walk_stack(sys._getframe()):
        home, name = frame.f_globals.get("__name__", ""), frame.f_code.co_name
        if home == "transformers.generation.utils" and name in GENERATE and not caller.is_generate:
            caller.is_generate = frame.f_locals.get("self") is hf
            if caller.is_generate and name == "_prefill":
                caller.prompts = frame.f_locals.get("input_ids")
        elif home == "labkit.foundation.request.probe":
            caller.is_probe = True
        elif home == "labkit.debugging.alone":
            caller.is_watch = True
        elif home == "labkit.foundation.models.runner":
            caller.is_engine = True
        elif home == "labkit.foundation.request.generate" and (job := frame.f_locals.get("job")):
            loses = job.plan.backend.cache == "quantized" or job.plan.backend.window
            caller.lossy = "; ".join(job.lossy) if loses else ""
    return caller
