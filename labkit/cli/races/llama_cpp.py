"""labkit beside llama.cpp, in 16, 8 and 4 bits. It is no dependency: docs/speed.md says how to build it."""

import ctypes
import os
import tempfile
from collections.abc import Iterator
from contextlib import closing
from functools import partial
from importlib import import_module
from pathlib import Path
from statistics import fmean, median
from typing import Any

import numpy as np
import torch

from labkit.cli.races.drafting import read_kinds
from labkit.cli.races.inputs import Inputs
from labkit.cli.races.race import whole
from labkit.data import builtin
from labkit.errors import LabkitError
from labkit.foundation.inputs.adapter import token_ids
from labkit.foundation.models.model import Model
from labkit.foundation.quantization.convert import quantize
from labkit.foundation.request.generate import generate
from labkit.foundation.request.quality import quality
from labkit.foundation.timing import race

FORMATS = {16: "F16", 8: "Q8_0", 4: "Q4_0"}
NEW_TOKENS, LONG, TEXTS = 128, 512, 8


def llama_cpp(inputs: Inputs) -> Iterator[str]:
    try:
        library = import_module("llama_cpp")
    except ImportError:
        raise LabkitError("This race needs llama-cpp-python. docs/speed.md says how to build it.") from None
    if inputs.gguf is None or not inputs.gguf.is_file():
        raise LabkitError("Give the same model in float16 as --gguf FILE. docs/speed.md says how to convert it.")
    news = [chat[-1]["content"] for chat in read_kinds(inputs)["summaries"].prompts]
    model = inputs.target()
    if model.device.type != "cpu":
        raise LabkitError("This race is for a CPU. Give --device cpu.")
    texts = [ids[:LONG] for text in news if len(ids := token_ids(model, text)) >= LONG][:TEXTS]
    story = token_ids(model, builtin.stories(1).prompts[0])
    yield f"{model}; KL on {len(texts)} news texts of {LONG} tokens; a ratio is llama.cpp's time over labkit's"
    yield f"  llama-cpp-python {library.__version__}, {library.llama_print_system_info().decode()}"
    for bits, name in FORMATS.items():
        ours = model if bits == 16 else quantize(model, bits)
        with tempfile.TemporaryDirectory() as folder:
            path = inputs.gguf if bits == 16 else _quantized(library, inputs.gguf, Path(folder) / "model.gguf", name)
            threads = dict.fromkeys(("n_threads", "n_threads_batch"), torch.get_num_threads())
            peer = partial(library.Llama, str(path), n_ctx=2 * LONG, verbose=False, **threads)
            yield f"{bits} bits against {name}"
            for title, prompt, new in (("one row", story, NEW_TOKENS), (f"a prefill of {LONG}", texts[0], 1)):
                yield f"  {title:18}{_timed(library, peer, ours, prompt, new, inputs.repeats)}"
            size = generate(ours, [story], max_new_tokens=1).environment["weight_bytes"]
            yield f"  {'MB':18}{size / 1e6:.0f} against {path.stat().st_size / 1e6:.0f}"
            with closing(peer(logits_all=True)) as scoring:
                theirs = fmean(_divergence(scoring, model, text) for text in texts)
            yield f"  {'KL':18}{quality(ours, texts, model).kl:.3g} against {theirs:.3g}"


def _quantized(library: Any, source: Path, path: Path, name: str) -> Path:
    settings = library.llama_model_quantize_default_params()
    settings.ftype = getattr(library, f"LLAMA_FTYPE_MOSTLY_{name}")
    if library.llama_model_quantize(os.fsencode(source), os.fsencode(path), ctypes.byref(settings)):
        raise LabkitError(f"llama.cpp could not quantize {source}. Give a GGUF file in float16.")
    return path


def _timed(library: Any, peer: Any, model: Model, prompt: list[int], new: int, repeats: int) -> str:
    """Whole calls, from ids to ids. llama.cpp runs with and without its flash attention, and the faster counts."""
    tokens: dict[object, list[int]] = {}

    def ours() -> None:
        tokens["ours"] = whole(generate(model, [prompt], max_new_tokens=new, eos_token_id=None)).token_ids[0]

    def theirs(llama: Any) -> None:
        llama.reset()
        said = tokens[llama] = []
        while len(said) < new:
            llama.eval(said[-1:] or prompt)
            logits = np.ctypeslib.as_array(library.llama_get_logits_ith(llama.ctx, -1), (llama.n_vocab(),))
            said.append(int(logits.argmax()))

    with closing(peer(flash_attn=True)) as flash, closing(peer(flash_attn=False)) as plain:
        contenders: Any = {flash: partial(theirs, flash), "ours": ours, plain: partial(theirs, plain)}
        race(contenders, 1, model.device)  # warms up
        seconds = race(contenders, repeats, model.device)
    best = min(flash, plain, key=lambda llama: median(seconds[llama]))
    ratios = [other / own for other, own in zip(seconds[best], seconds["ours"], strict=True)]
    line = f"{median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f}); "
    line += f"{median(seconds['ours']):.2f} s against {median(seconds[best]):.2f} s"
    return line if model.quantization else f"{line}; same tokens: {tokens['ours'] == tokens[best]}"


@torch.inference_mode()
def _divergence(llama: Any, model: Model, text: list[int]) -> float:
    llama.reset()
    llama.eval(text)
    theirs = torch.from_numpy(llama.scores[: len(text) - 1]).log_softmax(-1)
    exact = model.hf(torch.tensor([text[:-1]])).logits[0].log_softmax(-1)
    return float((exact.exp() * (exact - theirs)).sum(-1).mean())
