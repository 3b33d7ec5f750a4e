"""GIT: an image's tokens stand in front of the text. They all see each other, and none of them sees the text.

So their keys and values depend on the image alone. They are computed in one go, with the encoder, and put into the
lane like a stored prefix. The text's positions count from 0 after them.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import takewhile

import torch
from PIL import Image
from transformers import DynamicCache

from labkit.errors import LabkitError
from labkit.foundation.image_tokens import ImageToken, image_of
from labkit.foundation.inputs.album import Album, Photo, Pixels
from labkit.foundation.inputs.image_chats import Chat
from labkit.foundation.inputs.images import ImageInput, ImageReader, image_name, reader_of
from labkit.foundation.inputs.prompts import encode_text
from labkit.foundation.inputs.text import Decoding, Prompt
from labkit.foundation.models.stored_keys import Layers, load_keys
from labkit.foundation.request.options import Options
from labkit.textbook.device import put
from labkit.textbook.loop import Listener
from labkit.textbook.passes import Pass
from labkit.textbook.row import Row


def in_front(tokens: Sequence[int]) -> int:
    return sum(1 for _ in takewhile(image_of, tokens))


class FrontReader(ImageReader):
    def encode(self, pixels: Pixels, photo: Photo) -> Layers:
        """The model wants some text too. That one token's keys are left off."""
        cache, model = DynamicCache(), self.model
        inputs = self.spelled({"input_ids": put([[0]], model.device), "cache": cache})
        try:
            model.hf(**inputs, **pixels, use_cache=True)
        except ValueError as error:
            raise LabkitError(f"The encoder of {model.name} refused {photo.name.lower()}: {error}") from error
        pairs = [(layer.keys, layer.values) for layer in cache.layers]  # type: ignore[union-attr]
        return {number: [part[0, :, :-1].transpose(0, 1) for part in pair] for number, pair in enumerate(pairs)}  # type: ignore[index]

    def place(self, step: Pass) -> None:
        for feed in step.feeds:
            if front := in_front(feed.history):
                feed.positions = [position - front for position in feed.positions]


class ImagesInFront(ImageInput):
    name = "text behind an image"

    def reader(self) -> FrontReader:
        return FrontReader(self.model)

    def front(self, tokens: Sequence[int]) -> int:
        return in_front(tokens)

    def prepare(self, images: list[Image.Image]) -> tuple[list[int], Pixels]:
        config = self.model.hf.config
        pixels = self.model.processor.image_processor(images, return_tensors="pt")["pixel_values"]
        side = config.vision_config.image_size // config.vision_config.patch_size
        as_clip = bool(config.num_image_with_embedding)
        return [0] * (side * side + 1) * len(images), {"pixel_values": pixels[None] if as_clip else pixels}

    def read_chat(self, chat: Chat, album: Album) -> Prompt:
        ids = self.text_ids(chat)
        if not chat.images:
            return Prompt(ids)
        if len(chat.images) > (most := self.model.hf.config.num_image_with_embedding or 1):
            raise LabkitError(
                f"{chat.name} has {len(chat.images)} images, and {self.model.name} takes {most} at most. "
                "Ask about each in a prompt of its own."
            )
        photo = album.add(chat.images, image_name(chat, 0))  # a clip's frames see each other, so they are one
        # GIT has no placeholder. The text's first id stands in, so that a repetition penalty finds no new one.
        front = [ImageToken(ids[0], photo.key, place, photo.number) for place in range(len(photo.ids))]
        return Prompt([*front, *ids], photos=[photo], front=len(front))

    def text_ids(self, chat: Chat) -> list[int]:
        """BERT's tokenizer would close the text with [SEP], which is GIT's EOS. A caption has no text at all."""
        model = self.model
        text = chat.rendered(model.processor) or " ".join(filter(None, chat.pieces()))
        if (start := model.tokenizer.cls_token_id) is None:
            return encode_text(model, text, chat.name) or [model.hf.config.bos_token_id]
        ids = encode_text(model, text, chat.name, rendered=True)
        return ids if ids[:1] == [start] else [start, *ids]

    def listeners(
        self, prompts: list[Prompt], options: Options, target: Decoding, draft: Decoding | None, notes: list[str]
    ) -> list[Listener]:
        if not any(prompt.photos for prompt in prompts):
            return []
        why = f"{self.model.name} keeps an image's keys in front of the cache"
        if options.cache == "none" or options.window:
            raise LabkitError(f"{why}, so they must all stay there. Leave out cache='none' and window.")
        if draft:
            raise LabkitError(f"{why}, and a draft model's cache is filled only by feeding it. Use draft='lookup'.")
        return [*super().listeners(prompts, options, target, draft, notes), Loading(target)]


@dataclass(frozen=True)
class Loading(Listener):
    target: Decoding

    def begin(self, rows: list[Row]) -> None:
        for row in rows:
            front, cached, shared = in_front(row.tokens), row.lane.cached, row.shared
            if cached < front:
                layers: dict[int, list[torch.Tensor]] = reader_of(self.target).encoded[image_of(row.tokens[0])]
                rest = {number: [part[cached:] for part in pair] for number, pair in layers.items()}
                was_loaded = load_keys(self.target.runner.store, row, rest, front)
                assert was_loaded, "under a memory limit, such rows are promised their room"
                row.shared = shared  # these keys are its own
