"""In a run each image is prepared once, and is known by its pixels."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
import xxhash
from PIL import Image

from labkit.errors import LabkitError
from labkit.foundation.image_tokens import ImageToken
from labkit.foundation.inputs.image_files import read_image

KEPT_BYTES = 256e6  # of prepared pixels. Further images are prepared again when their turn comes

Pixels = dict[str, torch.Tensor]  # an encoder's inputs
Prepare = Callable[[list[Image.Image]], tuple[list[int], Pixels]]  # also gives the ids that stand for the image


@dataclass(eq=False)
class PreparedImage:
    """What an encoder takes in one go: an image, or the frames of a clip."""

    key: int
    number: int
    ids: list[int]
    name: str
    sources: Sequence[Any]
    prepare: Prepare
    kept: Pixels | None

    def tokens(self, placeholder: int) -> list[int]:
        """Its ids, with each placeholder marked as its own."""
        places = iter(range(len(self.ids)))
        return [
            ImageToken(token, self.key, next(places), self.number) if token == placeholder else token
            for token in self.ids
        ]

    def pixels(self) -> Pixels:
        if self.kept is not None:
            return self.kept
        _, pixels = self.prepare([read_image(source, self.name) for source in self.sources])
        if _key(pixels) != self.key:
            raise LabkitError(f"{self.name} changed during the run. Run it again.")
        return pixels


@dataclass
class ImageCache:
    prepare: Prepare
    known: dict[Hashable, PreparedImage] = field(default_factory=dict)  # by source, and by what was read from it
    images: dict[int, PreparedImage] = field(default_factory=dict)  # by key
    kept_bytes: int = 0
    held: list[Any] = field(default_factory=list)  # a source's id is its own only while it lives

    def add(self, sources: Sequence[Any], name: str) -> PreparedImage:
        given = tuple(source if isinstance(source, str | Path) else id(source) for source in sources)
        if given not in self.known:
            self.held += sources
            images = [read_image(source, name) for source in sources]
            read = tuple((image.size, xxhash.xxh3_128_intdigest(image.tobytes())) for image in images)
            if read not in self.known:
                self.known[read] = self._prepared(images, sources, name)
            self.known[given] = self.known[read]
        return self.known[given]

    def _prepared(self, images: list[Image.Image], sources: Sequence[Any], name: str) -> PreparedImage:
        try:
            ids, pixels = self.prepare(images)
        except (ValueError, TypeError, IndexError, ArithmeticError) as error:
            raise LabkitError(f"{name} was refused by the model's processor: {error}") from error
        if (key := _key(pixels)) not in self.images:
            self.kept_bytes += sum(tensor.nbytes for tensor in pixels.values())
            kept = pixels if self.kept_bytes <= KEPT_BYTES else None
            self.images[key] = PreparedImage(key, len(self.images) + 1, ids, name, sources, self.prepare, kept)
        return self.images[key]


def _key(pixels: Pixels) -> int:
    """Of the encoder's inputs, not of the file: the processor's settings change an image's keys too."""
    digest = xxhash.xxh3_128()
    for name, tensor in sorted(pixels.items()):
        digest.update(f"{name} {tensor.shape}".encode())
        digest.update(tensor.cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
    return digest.intdigest()
