"""The input adapter: how one kind of model reads its prompts, and how it takes the tensors of a pass."""

import math
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from numbers import Integral
from pathlib import Path
from typing import Any

import torch

from labkit.errors import LabkitError
from labkit.foundation.inputs.image_cache import PreparedImage
from labkit.foundation.models.model import Model
from labkit.foundation.models.traits import READ_IMAGES
from labkit.foundation.options import Options
from labkit.textbook.loop import Listener
from labkit.textbook.passes import Pass
from labkit.textbook.row import Row
from labkit.textbook.sampling import BatchProcessor

MAX_PROMPTS = 1_000_000
MAX_CHARACTERS = 2_000_000
MAX_IDS = 2_000_000
NO_IMAGES = (
    "holds an image or other media. Only labkit.generate takes images: as parts of a chat, {'type': 'image', 'image': "
    "...}, for a model of the types " + ", ".join(READ_IMAGES)
)


def as_list(prompts: Any) -> list[Any]:
    if isinstance(prompts, str | Path):
        prompts = [prompts]
    if hasattr(prompts, "columns") or hasattr(prompts, "column_names"):
        prompts = _only_column(prompts)
    if isinstance(prompts, Mapping) or not isinstance(prompts, Iterable):
        raise LabkitError(f"prompts must be a list of strings, chats, ids or clips, not a {type(prompts).__name__}.")
    prompts = list(islice(prompts, MAX_PROMPTS + 1))
    if len(prompts) > MAX_PROMPTS:
        raise LabkitError(f"There are more than {MAX_PROMPTS:,} prompts, the limit of one run. Split them.")
    return prompts


def _only_column(table: Any) -> Any:
    """A table iterates over its column names or its records, and neither are prompts."""
    names = list(table.column_names if hasattr(table, "column_names") else table.columns)
    if len(names) != 1:
        raise LabkitError(
            f"prompts is a {type(table).__name__} with the columns {names!r:.200}. "
            "Pass the one that holds the prompts, as table[name]."
        )
    column = table[names[0]]
    return column.to_pylist() if hasattr(column, "to_pylist") else column


def token_ids(model: Model, prompt: Any, name: str = "The prompt", reply: bool = True) -> list[int]:
    """The whole text is encoded at once: pieces encoded apart can give other tokens at the seam."""
    length = len(prompt) if isinstance(prompt, list | tuple) else math.prod(getattr(prompt, "shape", ()))
    if length > MAX_IDS:
        raise LabkitError(f"{name} has {length:,} ids, and the limit is {MAX_IDS:,}. Shorten it.")
    prompt = prompt.tolist() if hasattr(prompt, "tolist") else prompt
    if hasattr(prompt, "getpixel") or (isinstance(prompt, Mapping) and {"image", "images", "pixel_values"} & {*prompt}):
        raise LabkitError(f"{name} {NO_IMAGES}.")
    if not isinstance(prompt, str | list | tuple):
        raise LabkitError(
            f"{name} is a {type(prompt).__name__}, not a string, a chat or a list of ids. "
            "A single chat or list of ids needs its own brackets: [prompt]."
        )
    if len(prompt) == 0:
        raise LabkitError(f"{name} is empty. A model needs at least one token to continue from.")
    if isinstance(prompt, str):
        ids = encode_text(model, prompt, name)
    elif isinstance(prompt[0], Mapping):
        ids = encode_text(model, _render(model, prompt, name, reply), name, rendered=True)
    elif all(isinstance(token, Integral) and not isinstance(token, bool) for token in prompt):
        ids = [int(token) for token in prompt]
    else:
        raise LabkitError(f"{name} is neither a list of whole numbers nor of messages. An image goes into a message.")
    check_ids(model, ids, name)
    if (placeholder := model.image_token_id) in ids:
        raise LabkitError(
            f"{name} holds an image's placeholder (id {placeholder}) without the image, so the model would make one "
            "up. Pass a chat with the part {'type': 'image', 'image': image_or_path}."
        )
    return ids


def check_ids(model: Model, ids: list[int], name: str) -> None:
    if not ids:
        raise LabkitError(f"{name} has no tokens under this tokenizer. Give it some text.")
    if min(ids) < 0 or max(ids) >= model.vocabulary_size:
        stray = min(ids) if min(ids) < 0 else max(ids)
        raise LabkitError(
            f"{name} holds the id {stray}, outside the vocabulary (0 to {model.vocabulary_size - 1}). "
            "Use this model's own tokenizer."
        )


def _tokenizer(model: Model, name: str) -> Any:
    if model.tokenizer is None:
        raise LabkitError(f"{name} is text, and the model has no tokenizer. Use labkit.Model(hf_model, tokenizer).")
    return model.tokenizer


def encode_text(model: Model, text: str, name: str, rendered: bool = False) -> list[int]:
    tokenizer = _tokenizer(model, name)
    if len(text) > MAX_CHARACTERS:
        raise LabkitError(f"{name} is longer than {MAX_CHARACTERS:,} characters, the limit. Shorten it.")
    try:
        text.encode()
    except UnicodeEncodeError:
        raise LabkitError(f"{name} holds half of a Unicode surrogate pair. Remove or repair it.") from None
    has_bos = bool(tokenizer.bos_token) and text.startswith(tokenizer.bos_token)  # a second one changes the answer
    return tokenizer(text, add_special_tokens=not (rendered or has_bos), verbose=False)["input_ids"]


def check_messages(chat: Sequence[Any], name: str) -> None:
    for message in chat:
        has_role = isinstance(message, Mapping) and "role" in message
        if not has_role or (message.get("content") is None and not message.get("tool_calls")):
            raise LabkitError(f"{name} has a message without a 'role' and a 'content'. Give each message both.")


def ending(chat: Sequence[Any], reply: bool) -> dict[str, bool]:
    """For a chat template. The assistant's own last words are continued; after anything else, its turn is opened."""
    last = chat[-1]
    goes_on = reply and last["role"] == "assistant" and not last.get("tool_calls")
    return {"add_generation_prompt": reply and not goes_on, "continue_final_message": goes_on}


def _with_plain_content(message: Mapping[str, Any], name: str) -> dict[str, Any]:
    content = message.get("content")
    if isinstance(content, list) and all(isinstance(p, Mapping) and p.get("type") == "text" for p in content):
        content = [part.get("text") for part in content]
        if all(isinstance(text, str) for text in content):
            return {**message, "content": "".join(content)}
    elif isinstance(content, list) and any(isinstance(part, Mapping) for part in content):
        raise LabkitError(f"{name} {NO_IMAGES}.")
    if content is not None and not isinstance(content, str):
        raise LabkitError(f"{name} has a message whose content is {content!r:.80}. Give it a string.")
    return dict(message)


def _render(model: Model, chat: Any, name: str, reply: bool) -> str:
    check_messages(chat, name)
    messages = [_with_plain_content(message, name) for message in chat]
    tokenizer = _tokenizer(model, name)
    if not tokenizer.chat_template:
        raise LabkitError(f"{name} is a chat, and {model.name} has no chat template. Pass a string instead.")
    return apply_template(tokenizer, messages, name, reply)


def apply_template(owner: Any, messages: list[dict[str, Any]], name: str, reply: bool) -> str:
    """`owner` is a tokenizer or a processor."""
    try:
        return owner.apply_chat_template(messages, tokenize=False, **ending(messages, reply))
    except Exception as error:  # a template raises what it likes
        if any(message.get("content") is None for message in messages):  # a tool call; some templates want a string
            worded = [{**message, "content": message.get("content") or ""} for message in messages]
            return apply_template(owner, worded, name, reply)
        raise LabkitError(f"{name} was refused by the model's chat template: {error}") from error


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
