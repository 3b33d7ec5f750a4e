"""Reading an image as a person sees it: upright, on white, in sRGB and 8 bits."""

import base64
import binascii
import io
import warnings
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from PIL import ExifTags, Image, ImageCms, ImageOps

from labkit.errors import LabkitError
from labkit.foundation.files import existing_path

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
        if (path := existing_path(source)).is_file():
            return path
    except OSError:  # too long for a path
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
    original, stored_as = image, str(getattr(image, "tile", ""))
    image = image.copy()
    if (key := image.info.get("transparency")) and original.format == "PNG":  # Pillow scales the pixels, and not this
        factor = 85 if "L;2" in stored_as else 17 if "L;4" in stored_as else None
        if factor or "RGB;16" in stored_as:
            image.info["transparency"] = key * factor if factor else tuple(part >> 8 for part in key)
    with suppress(Exception):  # a viewer ignores metadata that it cannot read
        image = ImageOps.exif_transpose(image)
    if image.mode in ("I", "F") or image.mode.startswith("I;16"):
        image = _in_8_bits(image, original)
    image = image.convert("LA") if image.mode == "La" else image
    seen = _in_srgb(image)
    if image.has_transparency_data:
        seen.putalpha(image.convert("RGBA").getchannel("A"))
        seen = Image.alpha_composite(Image.new("RGBA", seen.size, "white"), seen).convert("RGB")
    seen.info = {}  # or reading it again would apply its profile twice
    return seen


def _in_8_bits(image: Image.Image, original: Image.Image) -> Image.Image:
    """Pillow would clip all values past 255. Where the mode does not say which value is white, the brightest tells."""
    values = np.nan_to_num(np.asarray(image, dtype=np.float32), posinf=0, neginf=0)
    whites = [65535] if image.mode.startswith("I;16") or original.format in ("PNG", "PPM") else [255, 65535]
    whites = [1, *whites] if image.mode == "F" else whites
    white = next((white for white in whites if values.max() <= 2 * white), values.max())  # resizing overshoots
    grey = Image.fromarray((values.clip(0, white) * (255 / white)).round().astype(np.uint8))
    zero_is_white = getattr(original, "tag_v2", {}).get(ExifTags.Base.PhotometricInterpretation) == 0  # in a TIFF
    grey = ImageOps.invert(grey) if zero_is_white else grey
    grey.info = {name: value for name, value in image.info.items() if name != "transparency"}
    if "transparency" in image.info:
        grey.putalpha(Image.fromarray(values != image.info["transparency"]).convert("L"))
    return grey


def _in_srgb(image: Image.Image) -> Image.Image:
    """A phone's photo, or a file made for print, says in a profile which colours its numbers stand for."""
    image = image.convert("RGBA") if image.mode == "RGBa" else image
    if embedded := image.info.get("icc_profile"):
        with suppress(OSError, ImageCms.PyCMSError):  # it is damaged, or is for another mode
            profile = ImageCms.ImageCmsProfile(io.BytesIO(embedded))
            if "sRGB" not in ImageCms.getProfileDescription(profile):
                colours = image.convert({"L": "L", "LA": "L", "CMYK": "CMYK", "LAB": "LAB"}.get(image.mode, "RGB"))
                return ImageCms.profileToProfile(colours, profile, ImageCms.createProfile("sRGB"), outputMode="RGB")  # type: ignore[return-value]
    elif (gamma := image.info.get("gamma")) and "srgb" not in image.info and abs(gamma * 2.2 - 1) > 0.05:  # PNG's
        return image.convert("RGB").point(lambda level: round(255 * (level / 255) ** (1 / (2.2 * gamma))))
    return image.convert("RGB")
