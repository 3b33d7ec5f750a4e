"""GIT: an image's tokens stand in front of the text. They all see each other, and none of them sees the text.

So their keys and values depend on the image alone. They are computed in one go, with the encoder, and put into the
slot table like a stored prefix. The text's positions count from 0 after them.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import takewhile

from PIL import Image
from transformers import DynamicCache

from labkit.errors import LabkitError
from labkit.foundation.image_tokens import ImageToken, image_of
from labkit.foundation.inputs.adapter import Prompt, encode_text
from labkit.foundation.inputs.image_cache import ImageCache, Pixels, PreparedImage
from labkit.foundation.inputs.images import Chat, ImageInput, image_name
from labkit.foundation.models.runner import TransformersRunner
from labkit.foundation.options import Options
from labkit.textbook.caches.store import Store
from labkit.textbook.device import put
from labkit.textbook.loop import Listener
from labkit.textbook.passes import Pass
from labkit.textbook.prefix_cache import Layers, load_keys
from labkit.textbook.row import Row


def in_front(tokens: Sequence[int]) -> int:
    return sum(1 for _ in takewhile(image_of, tokens))


class ImagesInFront(ImageInput):
    name = "text behind an image"

    def front(self, tokens: Sequence[int]) -> int:
        return in_front(tokens)

    def prepare(self, images: list[Image.Image]) -> tuple[list[int], Pixels]:
        config = self.model.hf.config
        pixels = self.model.processor.image_processor(images, return_tensors="pt")["pixel_values"]
        side = config.vision_config.image_size // config.vision_config.patch_size
        as_clip = bool(config.num_image_with_embedding)
        return [0] * (side * side + 1) * len(images), {"pixel_values": pixels[None] if as_clip else pixels}

    def read_chat(self, chat: Chat, image_cache: ImageCache) -> Prompt:
        ids = self.text_ids(chat)
        if not chat.images:
            return Prompt(ids)
        if len(chat.images) > (most := self.model.hf.config.num_image_with_embedding or 1):
            raise LabkitError(
                f"{chat.name} has {len(chat.images)} images, and {self.model.name} takes {most} at most. "
                "Ask about each in a prompt of its own."
            )
        image = image_cache.add(chat.images, image_name(chat, 0))  # a clip's frames see each other, so they are one
        # GIT has no placeholder. The text's first id stands in, so that a repetition penalty finds no new one.
        front = [ImageToken(ids[0], image.key, place, image.number) for place in range(len(image.ids))]
        return Prompt([*front, *ids], images=[image], front=len(front))

    def text_ids(self, chat: Chat) -> list[int]:
        """BERT's tokenizer would close the text with [SEP], which is GIT's EOS. A caption has no text at all."""
        model = self.model
        text = chat.rendered(model.processor) or " ".join(filter(None, chat.pieces()))
        if (start := model.tokenizer.cls_token_id) is None:
            return encode_text(model, text, chat.name) or [model.hf.config.bos_token_id]
        ids = encode_text(model, text, chat.name, rendered=True)
        return ids if ids[:1] == [start] else [start, *ids]

    def listeners(
        self, prompts: list[Prompt], options: Options, runners: list[TransformersRunner], notes: list[str]
    ) -> list[Listener]:
        if not any(prompt.images for prompt in prompts):
            return []
        why = f"{self.model.name} keeps an image's keys in front of the cache"
        if options.cache == "none" or options.window:
            raise LabkitError(f"{why}, so they must all stay there. Leave out cache='none' and window.")
        if len(runners) > 1:
            raise LabkitError(f"{why}, and a draft model's cache is filled only by feeding it. Use draft='lookup'.")
        return [*super().listeners(prompts, options, runners, notes), FrontLoading(runners[0].store, self.encoded)]

    def encode(self, pixels: Pixels, image: PreparedImage) -> Layers:
        """The model wants some text too. That one token's keys are left off."""
        cache, model = DynamicCache(), self.model
        inputs = self.spelled({"input_ids": put([[0]], model.device), "cache": cache})
        model.hf(**inputs, **pixels, use_cache=True)
        pairs = [(layer.keys, layer.values) for layer in cache.layers]  # type: ignore[union-attr]
        return {number: [part[0, :, :-1].transpose(0, 1) for part in pair] for number, pair in enumerate(pairs)}  # type: ignore[index]

    def place(self, pass_: Pass) -> None:
        for feed in pass_.feeds:
            if front := in_front(feed.history):
                feed.positions = [position - front for position in feed.positions]


@dataclass(frozen=True)
class FrontLoading(Listener):
    store: Store
    encoded: dict[int, Layers]  # by image

    def begin(self, rows: list[Row]) -> None:
        for row in rows:
            front, cached, shared = in_front(row.tokens), row.slot_table.cached, row.shared
            if cached < front:
                layers = self.encoded[image_of(row.tokens[0])]
                rest = {number: [part[cached:] for part in pair] for number, pair in layers.items()}
                was_loaded = load_keys(self.store, row, rest, front)
                assert was_loaded, "under a memory limit, such rows are promised their room"
                row.shared = shared  # these keys are its own
