"""Idefics3, SmolVLM and LLaVA: an image becomes vectors, which are fed in the places of placeholder tokens.

From there on they are tokens like any other, so every layout, cache and chunk size serves them.
"""

from collections.abc import Callable
from typing import Any

import torch
from PIL import Image

from labkit.errors import LabkitError
from labkit.foundation.image_tokens import ImageToken, image_of
from labkit.foundation.inputs.adapter import Prompt, encode_text
from labkit.foundation.inputs.image_cache import ImageCache, Pixels, PreparedImage
from labkit.foundation.inputs.images import Chat, ImageInput
from labkit.foundation.models.runner import TransformersRunner
from labkit.foundation.options import Options
from labkit.textbook.device import put
from labkit.textbook.loop import Listener
from labkit.textbook.passes import Pass
from labkit.textbook.row import Feed

OF_THE_TEXT = ("input_ids", "attention_mask", "token_type_ids", "mm_token_type_ids")


def _unguessed(feed: Feed) -> list[int]:
    """A lookup draft may copy a placeholder from the prompt. There it is only an id."""
    return [token if at < feed.known else int(token) for at, token in enumerate(feed.tokens(feed.start), feed.start)]


class SplicedImages(ImageInput):
    name = "text with image tokens"

    @property
    def placeholder(self) -> str:
        return self.model.tokenizer.convert_ids_to_tokens(self.model.image_token_id)

    def prepare(self, images: list[Image.Image]) -> tuple[list[int], Pixels]:
        """The ids begin and end with special tokens, so they are the same within any text."""
        made = self.model.processor(
            text=[self.placeholder], images=[images], add_special_tokens=False, return_tensors="pt"
        )
        return made["input_ids"][0].tolist(), {name: made[name] for name in made if name not in OF_THE_TEXT}

    def read_chat(self, chat: Chat, image_cache: ImageCache) -> Prompt:
        text = chat.rendered(self.model.processor)
        if text is None:
            text = "".join(self.placeholder if piece is None else piece for piece in chat.pieces())
        ids = encode_text(self.model, text, chat.name)
        return self.with_image_tokens(ids, self.model.hf.config.image_token_id, chat, image_cache)

    def listeners(
        self, prompts: list[Prompt], options: Options, runners: list[TransformersRunner], notes: list[str]
    ) -> list[Listener]:
        if options.cuda_graphs and any(image_of(prompt.ids[-1]) for prompt in prompts):
            raise LabkitError(
                "A CUDA graph is fed ids, and a prompt ends in an image. Put text after it, or leave out cuda_graphs."
            )
        return super().listeners(prompts, options, runners, notes)

    def encode(self, pixels: Pixels, image: PreparedImage) -> torch.Tensor:
        """[the image's tokens, hidden]"""
        model = self.model
        parts = model.hf.base_model.get_image_features(**pixels, return_dict=True).pooler_output
        vectors = torch.cat([part.reshape(-1, part.shape[-1]) for part in parts])
        if len(vectors) != (places := image.ids.count(model.hf.config.image_token_id)):
            raise LabkitError(
                f"{model.name} makes {len(vectors)} vectors of {image.name.lower()}, and the processor leaves {places} "
                "places for them. Use the model's own processor, and a draft that reads images as its target does."
            )
        return vectors

    def logits(self, forward: Callable[..., Any], inputs: dict[str, Any], pass_: Pass | None) -> torch.Tensor:
        return super().logits(forward, self.with_images(inputs, pass_) if pass_ else inputs, pass_)

    def with_images(self, inputs: dict[str, Any], pass_: Pass) -> dict[str, Any]:
        if all(feed.start >= feed.prompt_length for feed in pass_.feeds):
            return inputs
        fed = (token for line in pass_.lay_out([_unguessed(feed) for feed in pass_.feeds], 0) for token in line)
        cells = {cell: token for cell, token in enumerate(fed) if isinstance(token, ImageToken)}
        if not cells:
            return inputs
        embedded = self.model.hf.get_input_embeddings()(inputs.pop("input_ids"))  # [rows, fed, hidden]
        vectors = torch.stack([self.encoded[token.image][token.place] for token in cells.values()]).to(embedded)
        spliced = embedded.flatten(0, 1).index_copy(0, put(list(cells), embedded.device), vectors)
        return inputs | {"inputs_embeds": spliced.view_as(embedded)}
