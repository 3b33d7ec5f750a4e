"""What the three kinds of image model have in common. An image is encoded once, when a row first needs it.

spliced.py   the image's vectors take the places of placeholder tokens    Idefics3, SmolVLM, LLaVA
git.py       its keys and values lie in front of the text's               GIT
idefics.py   the text cross-attends to it                                 Idefics
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from PIL import Image

from labkit.errors import LabkitError
from labkit.foundation.image_tokens import images_in
from labkit.foundation.inputs.album import Album, Photo, Pixels
from labkit.foundation.inputs.image_chats import Chat, is_chat, read_chat
from labkit.foundation.inputs.prompts import check_ids, token_ids
from labkit.foundation.inputs.text import Decoding, Prompt, TextInput
from labkit.foundation.models.model import Model
from labkit.foundation.models.reader import Reader
from labkit.foundation.request.options import Options
from labkit.textbook.device import synchronize
from labkit.textbook.loop import Listener
from labkit.textbook.passes import Pass
from labkit.textbook.row import Row

PATCHES = 1024  # about as many as an encoder's layers take at once; it picks their kernel


class ImageReader(Reader):
    def __init__(self, model: Model) -> None:
        super().__init__(model)
        self.encoded: dict[int, Any] = {}  # by image

    def encode(self, pixels: Pixels, photo: Photo) -> Any:
        raise NotImplementedError

    def needs(self, tokens: list[int], cached: int) -> list[int]:
        """The images that a row has to have encoded, when its first `cached` tokens are in the cache."""
        return images_in(tokens[cached:])


class ImageInput(TextInput):
    def prepare(self, images: list[Image.Image]) -> tuple[list[int], Pixels]:
        """The ids that stand for an image, and its encoder's inputs."""
        raise NotImplementedError

    def read_chat(self, chat: Chat, album: Album) -> Prompt:
        raise NotImplementedError

    def read(self, prompts: list[Any], options: Options) -> list[Prompt]:
        album = Album(self.prepare)
        with torch.device("cpu"):
            return [self.read_one(prompt, f"Prompt {index}", album) for index, prompt in enumerate(prompts)]

    def read_one(self, prompt: Any, name: str, album: Album) -> Prompt:
        if is_chat(prompt):
            chat = read_chat(prompt, name)
            if self.model.processor is not None:
                read = self.read_chat(chat, album)
                check_ids(self.model, read.ids, name)
                return read
            if chat.images:
                raise LabkitError(
                    f"{name} holds an image, and the model has no processor. Use labkit.Model(hf_model, processor)."
                )
        return Prompt(token_ids(self.model, prompt, name))

    def with_photos(self, ids: list[int], placeholder: int, chat: Chat, album: Album) -> Prompt:
        """Each placeholder of the text gives way to the tokens of the next image."""
        if (count := ids.count(placeholder)) != len(chat.images):
            raise LabkitError(
                f"{chat.name} has {count} image placeholders and {len(chat.images)} images. Give each image as a part "
                f"of its own, and leave {self.model.tokenizer.decode([placeholder])!r} out of the text."
            )
        photos = [album.add([source], image_name(chat, place)) for place, source in enumerate(chat.images)]
        coming, tokens = iter(photos), []
        for token in ids:
            tokens += next(coming).tokens(placeholder) if token == placeholder else [token]
        return Prompt(tokens, photos=photos)

    def listeners(
        self, prompts: list[Prompt], options: Options, target: Decoding, draft: Decoding | None, notes: list[str]
    ) -> list[Listener]:
        photos = {photo.key: photo for prompt in prompts for photo in prompt.photos}
        if not photos:
            return []
        if not isinstance(target.call.reader, ImageReader):
            raise LabkitError(f"{self.model.name} can only be run uncached, where labkit gives it no images.")
        users: dict[int, set[int]] = {key: set() for key in photos}
        for index, prompt in enumerate(prompts):
            for photo in prompt.photos:
                users[photo.key].add(index)
        seeing = [each for each in (target, draft) if each and isinstance(each.call.reader, ImageReader)]
        return [Encoding(photos, users, seeing)]

    def prompt_ids(self, prompt: Prompt, row: Row) -> list[int]:
        return [int(token) for token in prompt.ids[prompt.front :]]


def image_name(chat: Chat, place: int) -> str:
    return f"Image {place} of {chat.name.lower()}"


@dataclass(frozen=True)
class Encoding(Listener):
    """An image whose keys are already in the lane, from a shared prefix or a prefix cache, is not encoded at all."""

    photos: dict[int, Photo]
    users: dict[int, set[int]]  # by image: the prompts that hold it and have not left
    models: Sequence[Decoding]  # the target, and a draft model that sees

    def begin(self, rows: list[Row]) -> None:
        for row in rows:
            for decoding in self.models:
                reader = reader_of(decoding)
                cached = row.lane.cached if decoding.runner.role == "target" else 0
                for key in reader.needs(row.tokens, cached):
                    if key not in reader.encoded:
                        reader.encoded[key] = self.encoder_pass(decoding, self.photos[key])

    def encoder_pass(self, decoding: Decoding, photo: Photo) -> Any:
        call, runner, reader = decoding.call, decoding.runner, reader_of(decoding)
        kind = "encoder" if runner.role == "target" else "draft encoder"
        step = Pass([], "padded", kind, encoded=sorted(self.users[photo.key]), started=runner.clock.now())
        pixels = {
            name: tensor.to(call.device, reader.model.dtype if tensor.is_floating_point() else None)
            for name, tensor in photo.pixels().items()
        }
        with call.loan(call.kernels(PATCHES)):
            encoded = reader.encode(pixels, photo)
        synchronize(call.device)
        step.seconds = runner.clock.now() - step.started
        runner.trace.append(step)
        return encoded

    def leave(self, row: Row) -> None:
        for key in images_in(row.tokens):
            self.users[key].discard(row.index)
            if not self.users[key]:
                for decoding in self.models:
                    reader_of(decoding).encoded.pop(key, None)


def reader_of(decoding: Decoding) -> ImageReader:
    assert isinstance(decoding.call.reader, ImageReader)
    return decoding.call.reader
