"""Idefics: the text has one marker for each image, and every token cross-attends to the last image before it.

So a token's keys depend only on the images whose markers precede it, and prefixes are shared as for text.
"""

from collections.abc import Callable
from typing import Any

import torch
from PIL import Image

from labkit.errors import LabkitError
from labkit.foundation.image_tokens import NO_IMAGE, ImageToken, images_in
from labkit.foundation.inputs.adapter import Prompt, encode_text
from labkit.foundation.inputs.image_cache import ImageCache, Pixels, PreparedImage
from labkit.foundation.inputs.images import Chat, ImageInput
from labkit.foundation.models.model import Model
from labkit.foundation.options import Options
from labkit.textbook.device import put
from labkit.textbook.passes import Pass
from labkit.textbook.row import Feed

MARKER, AROUND, END_OF_TURN = "<image>", "<fake_token_around_image>", "<end_of_utterance>"


def in_view(tokens: list[int], end: int) -> int:
    """The image that the last of the first `end` tokens looks at."""
    return next((token.image for token in reversed(tokens[:end]) if isinstance(token, ImageToken)), NO_IMAGE)


def views(feed: Feed) -> list[int]:
    """That image for each fed token. A guess looks where the newest token does."""
    image, seen = in_view(feed.history, min(feed.start, feed.known)), []
    for at, token in enumerate(feed.tokens(feed.start), feed.start):
        if isinstance(token, ImageToken) and at < feed.known:
            image = token.image
        seen.append(image)
    return seen


class CrossedImages(ImageInput):
    name = "text that cross-attends to images"
    cannot_pack = "it has cross-attention"

    def check(self, options: Options) -> None:
        super().check(options)
        if options.compile:
            raise LabkitError(f"compile needs fixed shapes, and the images that {self.model.name} sees change them.")

    def check_draft(self, draft: Model) -> None:
        own = self.model.hf.config.vision_config
        if getattr(draft.hf.config, "vision_config", own).image_size != own.image_size:
            raise LabkitError(f"{draft.name} takes images of another size than {self.model.name}. Pick another draft.")

    def prepare(self, images: list[Image.Image]) -> tuple[list[int], Pixels]:
        pixels = self.model.processor.image_processor(images, return_tensors="pt")
        return [self.marker], {"pixel_values": getattr(pixels, "pixel_values", pixels)}

    @property
    def marker(self) -> int:
        if (token := self.model.image_token_id) is None:
            raise LabkitError(f"The tokenizer of {self.model.name} has no {MARKER} token. Use the model's own.")
        return token

    def read_chat(self, chat: Chat, image_cache: ImageCache) -> Prompt:
        text = chat.rendered(self.model.processor)
        if text is None or (chat.images and MARKER not in text):
            text = self.interleaved(chat.pieces() if text is None else [text, *[None] * len(chat.images)])
        if not text.startswith(start := self.model.tokenizer.bos_token or ""):
            text = start + text
        prompt = self.with_image_tokens(
            encode_text(self.model, text, chat.name, rendered=True), self.marker, chat, image_cache
        )
        ids = prompt.ids
        for at in range(1, len(ids)):  # within a prompt, an EOS takes the image out of view
            if ids[at - 1] == self.model.tokenizer.eos_token_id and type(ids[at]) is int and in_view(ids, at):
                ids[at] = ImageToken(ids[at], NO_IMAGE, 0, 0)
        return prompt

    def interleaved(self, pieces: list[str | None]) -> str:
        """As its processor joins a list of texts and images. That would fetch a text which looks like a URL."""
        closes_turns = getattr(self.model.processor, "tokenizer_was_trained_with_end_of_utterance_token", False)
        text = ""
        for place, piece in enumerate(pieces):
            after_image = place > 0 and pieces[place - 1] is None
            if piece is None:
                text += MARKER + AROUND if after_image else AROUND + MARKER + AROUND
            else:
                text += END_OF_TURN if closes_turns and place > 0 and not after_image else ""
                text += piece.strip(" ")
        return text

    def encode(self, pixels: Pixels, image: PreparedImage) -> torch.Tensor:
        """[the image's states, their width]"""
        body = self.model.hf.model
        states = body.vision_model(**pixels).last_hidden_state
        return (body.perceiver_resampler(states) if body.config.use_resampler else states)[0]

    def needs(self, tokens: list[int], cached: int) -> list[int]:
        return list(filter(None, [in_view(tokens, cached + 1), *images_in(tokens[cached:])]))

    def alone(self, row: int, ids: torch.Tensor) -> dict[str, Any]:
        return super().alone(row, ids) | self.looking_at([[NO_IMAGE] * ids.shape[1]])

    def looking_at(self, lines: list[list[int]]) -> dict[str, torch.Tensor]:
        """From the image in view of each fed cell: every row's images, and a mask [rows, fed, images]."""
        model = self.model
        own = [list(dict.fromkeys(filter(None, line))) for line in lines]
        most = max(1, *map(len, own))
        known = [self.encoded[key] for keys in own for key in keys]
        shape = known[0].shape if known else (1, model.hf.config.vision_config.embed_dim)
        blank = torch.zeros(shape, dtype=model.dtype, device=model.device)  # the model wants one even for plain text
        padded = [keys + [-1] * (most - len(keys)) for keys in own]
        states = torch.stack([self.encoded.get(key, blank).to(blank) for keys in padded for key in keys])
        mask = [[[seen == key for key in keys] for seen in line] for line, keys in zip(lines, padded, strict=True)]
        return {
            "image_encoder_embeddings": states.unflatten(0, (len(lines), most)),
            "image_attention_mask": put(mask, model.device, torch.bool),
        }

    def logits(self, forward: Callable[..., Any], inputs: dict[str, Any], pass_: Pass | None) -> torch.Tensor:
        """`encode` has resampled already. The argument that says so has another shape in each transformers."""
        assert pass_, "only the packed layout has CUDA graphs"
        inputs |= self.looking_at(pass_.lay_out([views(feed) for feed in pass_.feeds], NO_IMAGE))
        config = self.model.hf.config
        resamples = config.use_resampler
        try:
            config.use_resampler = False
            return super().logits(forward, inputs, pass_)
        finally:
            config.use_resampler = resamples
