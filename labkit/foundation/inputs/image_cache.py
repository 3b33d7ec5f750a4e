"""Reading images, upright and in RGB. In a run each is prepared once, and is known by its pixels."""

import base64
import binascii
import io
import warnings
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
import xxhash
from PIL import Image
from transformers.image_utils import load_image

from labkit.errors import LabkitError
from labkit.foundation.image_tokens import ImageToken

MAX_PIXELS = 64_000_000
MAX_ASPECT = 200  # processors scale the short side up, so a thin line would grow enormous
FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "PPM")
TOO_LARGE = f"the limit is {MAX_PIXELS // 10**6} million pixels. Scale it down."


def read_image(source: Any, name: str = "The image") -> Image.Image:
    """A PIL image, a path, a file's bytes or a `data:` address. The caller's image is left as it is."""
    if isinstance(source, str) and source.startswith("data:"):
        source = from_base64(source, name)
    if isinstance(source, str | Path):
        source = _path(source, name)
        name = f"{name} ({source.name})"
    elif isinstance(source, bytes | bytearray | memoryview):
        source = io.BytesIO(source)
    elif not isinstance(source, Image.Image):
        raise LabkitError(
            f"{name} is a {type(source).__name__}, not a PIL image or a path. For an array, use Image.fromarray."
        )
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # of its size, which is checked here, and of a palette's transparency
            if isinstance(source, Image.Image):
                return _decoded(source, name)
            known = set(Image.registered_extensions().values())
            with Image.open(source, formats=[each for each in FORMATS if each in known]) as image:
                return _decoded(image, name)
    except (LabkitError, MemoryError):
        raise
    except Image.DecompressionBombError:
        raise LabkitError(f"{name} is too large: {TOO_LARGE}") from None
    except PermissionError as error:
        raise LabkitError(f"{name} cannot be read: {error.strerror}.") from None
    except Exception:  # each of Pillow's decoders raises its own
        raise LabkitError(
            f"{name} is corrupt, cut short or closed, or is none of {', '.join(FORMATS)}. Save it again as PNG or JPEG."
        ) from None


def from_base64(text: Any, name: str) -> bytes:
    try:
        return base64.b64decode(str(text).rpartition(",")[2])
    except (binascii.Error, ValueError):
        raise LabkitError(f"{name} is not valid base64. Pass a PIL image or a path.") from None


def _path(source: str | Path, name: str) -> Path:
    if str(source).lower().startswith(("http://", "https://")):
        raise LabkitError(f"{name} is a web address, and labkit fetches none. Download it, and pass its path.")
    try:
        if (path := Path(source).expanduser()).is_file():
            return path
    except (OSError, ValueError, RuntimeError):  # too long for a path, or in no user's home
        pass
    raise LabkitError(f"{name} is not a file: {str(source)!r:.200}. Check the path.")


def _decoded(image: Image.Image, name: str) -> Image.Image:
    """A file's header gives its size, so one that is too large is never decoded."""
    width, height = image.size
    if width * height > MAX_PIXELS:
        raise LabkitError(f"{name} is too large, at {width:,} × {height:,}: {TOO_LARGE}")
    if not 0 < max(width, height) <= MAX_ASPECT * min(width, height):
        raise LabkitError(
            f"{name} is {width:,} × {height:,} pixels. One side may be at most {MAX_ASPECT} times the other. Crop it."
        )
    return load_image(image)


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
