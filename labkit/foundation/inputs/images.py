"""What the three kinds of image model have in common. An image is encoded once, when a row first needs it.

spliced.py   the image's vectors take the places of placeholder tokens    Idefics3, SmolVLM, LLaVA
git.py       its keys and values lie in front of the text's               GIT
idefics.py   the text cross-attends to it                                 Idefics
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from PIL import Image

from labkit.errors import LabkitError
from labkit.foundation.image_tokens import images_in
from labkit.foundation.inputs.adapter import InputAdapter, Prompt, apply_template, check_ids, check_messages, token_ids
from labkit.foundation.inputs.image_cache import ImageCache, Pixels, PreparedImage
from labkit.foundation.inputs.image_files import from_base64
from labkit.foundation.models.model import Model
from labkit.foundation.models.runner import BareRunner, TransformersRunner
from labkit.foundation.options import Options
from labkit.textbook.loop import Listener
from labkit.textbook.row import Row

IMAGE_KEYS = ("image", "path", "url", "base64", "image_url")


@dataclass(frozen=True)
class Chat:
    name: str
    messages: list[dict[str, Any]]  # every content is a list of parts, and an image's part is only its type
    images: list[Any]  # as they were given, in order

    def rendered(self, processor: Any) -> str | None:
        """None if there is no template, as for GIT and Idefics."""
        owners = (owner for owner in (processor, processor.tokenizer) if getattr(owner, "chat_template", None))
        return next((apply_template(owner, self.messages, self.name, reply=True) for owner in owners), None)

    def pieces(self) -> list[str | None]:
        """Its texts in order, with None for each image."""
        return [part.get("text") for message in self.messages for part in message["content"] or ()]


def is_chat(prompt: Any) -> bool:
    return isinstance(prompt, list | tuple) and bool(prompt) and isinstance(prompt[0], Mapping)


def read_chat(prompt: Sequence[Any], name: str) -> Chat:
    check_messages(prompt, name)
    messages, images = [], []
    for message in prompt:
        content, parts = message.get("content"), []
        for part in content if isinstance(content, list | tuple) else [] if content is None else [content]:
            part = {"type": "text", "text": part} if isinstance(part, str) else part
            kind = part.get("type") if isinstance(part, Mapping) else None
            if kind == "text" and isinstance(part.get("text"), str):
                parts.append({"type": "text", "text": part["text"]})
            elif kind in ("image", "image_url"):
                parts.append({"type": "image"})
                images.append(_source(part, name))
            else:
                raise LabkitError(
                    f"{name} has a part that labkit cannot read: {part!r:.80}. "
                    "Write {'type': 'text', 'text': ...} or {'type': 'image', 'image': ...}."
                )
        messages.append({**message, "content": None if content is None else parts})
    return Chat(name, messages, images)


def _source(part: Mapping[str, Any], name: str) -> Any:
    key = next((key for key in IMAGE_KEYS if part.get(key) is not None), None)
    if key is None:
        raise LabkitError(
            f"{name} has an image's placeholder without the image. Write {{'type': 'image', 'image': image_or_path}}."
        )
    if key == "base64":
        return from_base64(part[key], f"An image of {name.lower()}")
    return part[key].get("url") if isinstance(part[key], Mapping) else part[key]


PATCHES = 1024  # about as many as an encoder's layers take at once; it picks their kernel


class ImageInput(InputAdapter):
    def __init__(self, model: Model) -> None:
        super().__init__(model)
        self.encoded: dict[int, Any] = {}  # by image

    def prepare(self, images: list[Image.Image]) -> tuple[list[int], Pixels]:
        """The ids that stand for an image, and its encoder's inputs."""
        raise NotImplementedError

    def read_chat(self, chat: Chat, image_cache: ImageCache) -> Prompt:
        raise NotImplementedError

    def read(self, prompts: list[Any], options: Options) -> list[Prompt]:
        image_cache = ImageCache(self.prepare)
        with torch.device("cpu"):
            return [self.read_one(prompt, f"Prompt {index}", image_cache) for index, prompt in enumerate(prompts)]

    def read_one(self, prompt: Any, name: str, image_cache: ImageCache) -> Prompt:
        if is_chat(prompt):
            chat = read_chat(prompt, name)
            if self.model.processor is not None:
                read = self.read_chat(chat, image_cache)
                check_ids(self.model, read.ids, name)
                return read
            if chat.images:
                raise LabkitError(
                    f"{name} holds an image, and the model has no processor. Use labkit.Model(hf_model, processor)."
                )
        return Prompt(token_ids(self.model, prompt, name))

    def with_image_tokens(self, ids: list[int], placeholder: int, chat: Chat, image_cache: ImageCache) -> Prompt:
        """Each placeholder of the text gives way to the tokens of the next image."""
        if (count := ids.count(placeholder)) != len(chat.images):
            raise LabkitError(
                f"{chat.name} has {count} image placeholders and {len(chat.images)} images. Give each image as a part "
                f"of its own, and leave {self.model.tokenizer.decode([placeholder])!r} out of the text."
            )
        images = [image_cache.add([source], image_name(chat, place)) for place, source in enumerate(chat.images)]
        coming, tokens = iter(images), []
        for token in ids:
            tokens += next(coming).tokens(placeholder) if token == placeholder else [token]
        return Prompt(tokens, images=images)

    def listeners(
        self, prompts: list[Prompt], options: Options, runners: list[TransformersRunner], notes: list[str]
    ) -> list[Listener]:
        images = {image.key: image for prompt in prompts for image in prompt.images}
        if not images:
            return []
        if isinstance(runners[0], BareRunner):
            raise LabkitError(f"{self.model.name} can only be run uncached, where labkit gives it no images.")
        users: dict[int, set[int]] = {key: set() for key in images}
        for index, prompt in enumerate(prompts):
            for image in prompt.images:
                users[image.key].add(index)
        seeing = [runner for runner in runners if isinstance(runner.adapter, ImageInput)]
        return [ImageEncoding(images, users, seeing)]

    def prompt_ids(self, prompt: Prompt, row: Row) -> list[int]:
        return [int(token) for token in prompt.ids[prompt.front :]]

    def encode(self, pixels: Pixels, image: PreparedImage) -> Any:
        raise NotImplementedError

    def encoder_output(self, image: PreparedImage) -> Any:
        model = self.model
        pixels = {
            name: tensor.to(model.device, model.dtype if tensor.is_floating_point() else None)
            for name, tensor in image.pixels().items()
        }
        try:
            return self.encode(pixels, image)
        except (ValueError, TypeError) as error:
            raise LabkitError(f"The encoder of {model.name} refused {image.name.lower()}: {error}") from error

    def needs(self, tokens: list[int], cached: int) -> list[int]:
        """The images that a row has to have encoded, when its first `cached` tokens are in the cache."""
        return images_in(tokens[cached:])


def image_name(chat: Chat, place: int) -> str:
    return f"Image {place} of {chat.name.lower()}"


@dataclass(frozen=True)
class ImageEncoding(Listener):
    """An image whose keys are already cached, from a shared prefix or a prefix cache, is not encoded at all."""

    images: dict[int, PreparedImage]
    users: dict[int, set[int]]  # by image: the prompts that hold it and have not left
    runners: list[Any]  # the target's, and that of a draft model that sees

    def begin(self, rows: list[Row]) -> None:
        for row in rows:
            for runner in self.runners:
                adapter, cached = runner.adapter, row.slot_table.cached if runner.role == "target" else 0
                for key in adapter.needs(row.tokens, cached):
                    if key not in adapter.encoded:
                        encode = partial(adapter.encoder_output, self.images[key])
                        adapter.encoded[key] = runner.run_encoder(encode, sorted(self.users[key]), PATCHES, runner.role)

    def leave(self, row: Row) -> None:
        for key in images_in(row.tokens):
            self.users[key].discard(row.index)
            if not self.users[key]:
                for runner in self.runners:
                    runner.adapter.encoded.pop(key, None)
