"""The models and the data of a benchmark, from the command's flags."""

import random
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch
from transformers import AutoModelForCausalLM, LlamaConfig

from labkit.data import builtin
from labkit.data.humaneval import humaneval
from labkit.data.speech import synthetic_clips
from labkit.data.task import Task
from labkit.data.word_problems import asdiv, word_problems
from labkit.errors import LabkitError
from labkit.foundation.inputs.whisper import SAMPLE_RATE, read_audio
from labkit.foundation.models.loading import load, pick_device, pick_dtype
from labkit.foundation.models.model import Model
from labkit.foundation.models.names import CPU_TARGET, GPU_MODEL

SHAPES = {  # width, feed-forward width, layers, heads, vocabulary
    "llama-2-7b": (4096, 11008, 32, 32, 32000),
    "llama-1b": (2048, 5504, 20, 16, 32000),  # for a card that the first does not fit
    "tiny": (64, 128, 2, 4, 512),
}
AUDIO_ENDINGS = (".wav", ".flac", ".ogg", ".mp3")


@dataclass
class Inputs:
    model_name: str | None = None
    draft_name: str | None = None
    shape: str | None = None  # a random model of this shape, with random prompts: nothing is downloaded
    data: Path | None = None
    device: str | None = None
    dtype: str | None = None
    rows: int | None = None
    repeats: int = 3
    gguf: Path | None = None
    loaded: dict[str | None, Model] = field(default_factory=dict)

    @property
    def on_gpu(self) -> bool:
        return pick_device(self.device).type == "cuda"

    def model(self, default: str | None = None) -> Model:
        """A GPU is timed on a model that is large enough to keep it busy."""
        return self._load(self.model_name or default or (GPU_MODEL if self.on_gpu else None))

    def target(self) -> Model:
        return self.model(GPU_MODEL if self.on_gpu else CPU_TARGET)

    def draft(self, default: str) -> Model:
        return self._load(self.draft_name or default)

    def word_problems(self) -> Task:
        if self.shape:
            return self.random_task(2089, prefix=45, suffixes=(25, 90), new_tokens=5)
        path = self.find("asdiv*", "svamp*")
        return word_problems(path) if path else _from_hub(asdiv, lambda: builtin.stock_questions(2089))

    def code_prompts(self) -> Task:
        path = self.find("humaneval*")
        return humaneval(path) if path else _from_hub(humaneval, lambda: builtin.uneven_requests(96))

    def speech(self) -> np.ndarray:
        """Clips joined end to end, for as long as they fit Whisper's 30 s."""
        files = [self.data] if self.data and self.data.is_file() else sorted(self.data.rglob("*")) if self.data else []
        paths = [path for path in files if path.suffix.lower() in AUDIO_ENDINGS] or synthetic_clips().prompts
        wave = np.zeros(0, dtype=np.float32)
        for path in paths:
            clip = read_audio(path, SAMPLE_RATE)
            if len(wave) + len(clip) > 30 * SAMPLE_RATE:
                break
            wave = np.concatenate([wave, clip])
        return wave

    def random_task(self, rows: int, prefix: int, suffixes: tuple[int, int], new_tokens: int) -> Task:
        generator, ids = random.Random(0), range(10, min(self.model().vocabulary_size, 30000))
        shared = generator.choices(ids, k=prefix)
        prompts = [shared + generator.choices(ids, k=generator.randint(*suffixes)) for _ in range(rows)]
        return Task("Random token ids", prompts, max_new_tokens=new_tokens)

    def find(self, *patterns: str) -> Path | None:
        if self.data is None or self.data.is_file():
            return self.data
        files = sorted(self.data.iterdir())
        found = next((path for pattern in patterns for path in files if Path(path.name.lower()).match(pattern)), None)
        if found is None:
            raise LabkitError(f"{self.data} holds no file named like {' or '.join(patterns)}. Give the file as --data.")
        return found

    def _load(self, name: str | None) -> Model:
        name = self.shape or name
        if name not in self.loaded:
            self.loaded[name] = self._random() if self.shape else load(name, device=self.device, dtype=self.dtype)
        return self.loaded[name]

    def _random(self) -> Model:
        names = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "vocab_size")
        sizes = dict(zip(names, SHAPES[str(self.shape)], strict=True))
        config = LlamaConfig.from_dict(sizes | {"max_position_embeddings": 8192})
        device = pick_device(self.device)
        torch.manual_seed(0)
        with device:
            hf = AutoModelForCausalLM.from_config(config, dtype=pick_dtype(self.dtype, device))
        hf.name_or_path = f"random {self.shape}"
        return Model(hf.eval())


def _from_hub(fetch: Callable[[], Task], fallback: Callable[[], Task]) -> Task:
    try:
        return fetch()
    except LabkitError as error:
        print(f"{error} Using built-in prompts instead.", file=sys.stderr)
        return fallback()
