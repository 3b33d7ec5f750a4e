"""The input adapter: how one kind of model reads its prompts, and how it takes the tensors of a pass."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from labkit.errors import LabkitError
from labkit.foundation.inputs.image_cache import PreparedImage
from labkit.foundation.inputs.prompts import token_ids
from labkit.foundation.models.model import Model
from labkit.foundation.options import Options
from labkit.textbook.loop import Listener
from labkit.textbook.passes import Pass
from labkit.textbook.row import Row
from labkit.textbook.sampling import BatchProcessor

DEFAULT_NEW_TOKENS = 64


@dataclass(frozen=True)
class Prompt:
    ids: list[int]  # what the decoder starts from
    source: Any = None  # what an encoder reads: ids or a waveform
    source_length: int = 0  # the states that it makes of that
    images: Sequence[PreparedImage] = ()
    front: int = 0  # how many of the ids stand in front of the text, where the model's own prompt has none


class InputAdapter:
    """For a model that reads token ids and nothing else. The other kinds say how they differ from this one."""

    name = "text"
    cross_attends = False  # if so, equal tokens in two rows do not have equal keys
    cannot_pack: str | None = None  # why not
    applied: Sequence[str] = ()  # further settings of the generation config that are followed

    def __init__(self, model: Model) -> None:
        self.model = model
        self.accepted = model.arguments

    def check(self, options: Options) -> None:
        """Refuse the options that make no sense for this kind."""
        if options.language or options.task:
            raise LabkitError(f"language and task are for Whisper, and {self.model.name} reads text. Leave them out.")

    def takes_drafts_of(self, other: "InputAdapter") -> bool:
        """A draft that cannot see an image only guesses worse."""
        decoders_only = not (self.cross_attends or other.cross_attends)
        return other.name == self.name or (decoders_only and InputAdapter.name in (self.name, other.name))

    def check_draft(self, draft: Model) -> None:
        """The draft takes this kind of input too."""

    def read(self, prompts: list[Any], options: Options) -> list[Prompt]:
        return [Prompt(token_ids(self.model, prompt, f"Prompt {index}")) for index, prompt in enumerate(prompts)]

    def front(self, tokens: Sequence[int]) -> int:
        """`Prompt.front`, from a row's tokens. These take no positions."""
        return 0

    def default_new_tokens(self, room: int) -> int:
        return min(room, DEFAULT_NEW_TOKENS)

    def processors(self, options: Options) -> list[BatchProcessor]:
        """Those that the model cannot do without."""
        return []

    def prompt_ids(self, prompt: Prompt, row: Row) -> list[int]:
        """What a `Run` reports as the prompt."""
        return prompt.ids

    def listeners(
        self, prompts: list[Prompt], options: Options, runners: list[Any], notes: list[str]
    ) -> list[Listener]:
        """Whatever has to happen when a row begins or leaves. `runners` are the target's, and a draft model's."""
        return []

    def pass_key(self, row: Row) -> Hashable:
        return None

    def place(self, pass_: Pass) -> None:
        """Change the positions of a pass, before they are read from it."""

    def logits(self, forward: Callable[..., Any], inputs: dict[str, Any], pass_: Pass | None) -> torch.Tensor:
        """`inputs` holds input_ids, position_ids, cache, and attention_mask or packed."""
        return forward(**self.spelled(inputs), use_cache=True, return_dict=True).logits

    def spelled(self, inputs: dict[str, Any]) -> dict[str, Any]:
        """The same inputs under the names that this model and this version of transformers use."""
        inputs = dict(inputs)
        if "position_ids" not in self.accepted:  # T5 and Bloom work positions out for themselves
            inputs.pop("position_ids", None)
        if "cache" not in self.accepted:
            inputs["cache_params" if "cache_params" in self.accepted else "past_key_values"] = inputs.pop("cache")
        return inputs

    def alone(self, row: int, ids: torch.Tensor) -> dict[str, Any]:
        """The inputs with which the plain model runs one of the probe's rows, [1, tokens]."""
        return {"input_ids": ids, "attention_mask": torch.ones_like(ids)}

    @property
    def nbytes(self) -> int:
        """Of what it caches beside the pool."""
        return 0
