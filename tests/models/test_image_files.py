"""Images as users hold them."""

import base64
import io
import struct
import zlib

import numpy as np
import pytest
from PIL import Image
from transformers.image_utils import load_image

from labkit import LabkitError
from labkit.foundation.inputs.image_cache import read_image
from labkit.foundation.inputs.images import read_chat
from tests.support.tiny_images import photo


def saved(image, kind="PNG", **options):
    image.save(buffer := io.BytesIO(), kind, **options)
    return buffer.getvalue()


def on_its_side():
    exif = Image.Exif()
    exif[0x0112] = 6
    return saved(photo(1), "JPEG", exif=exif)


def transparent():
    image = photo(0).copy()
    image.putalpha(photo(2).convert("L"))
    return saved(image)


def claiming(width, height):
    """A PNG whose header says that it is so large."""
    data = saved(photo(0))
    header = b"IHDR" + struct.pack(">II", width, height) + data[24:29]
    return data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:]


FILES = {
    "rotated": on_its_side(),
    "transparent": transparent(),
    "grey": saved(photo(0).convert("L")),
    "palette": saved(photo(0).convert("P"), "GIF", transparency=3),
    "cmyk": saved(photo(0).convert("CMYK"), "JPEG"),
}


@pytest.mark.parametrize("name", FILES)
def test_every_way_of_giving_a_file_reads_as_in_transformers(name, tmp_path):
    path, data = tmp_path / "Foto (1) é.JPG", FILES[name]
    path.write_bytes(data)
    expected, coded = np.asarray(load_image(str(path))), base64.b64encode(data).decode()
    parts = [{"image": path}, {"path": str(path)}, {"image": data}, {"image": Image.open(io.BytesIO(data))}]
    parts += [{"base64": coded}, {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{coded}"}}]
    chat = read_chat([{"role": "user", "content": [{"type": "image"} | part for part in parts]}], "Prompt 0")
    assert [np.array_equal(read_image(source), expected) for source in chat.images] == [True] * 6
    assert expected.shape == ((24, 12, 3) if name == "rotated" else (24, 24, 3))


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        (b"", "corrupt"),
        (b"<html>not found</html>", "corrupt"),
        (saved(photo(0))[:900], "cut short"),
        (claiming(9000, 9000), "9,000 × 9,000: the limit is 64 million"),
        (claiming(10**5, 10**5), "the limit is 64 million"),
        (Image.new("RGB", (1, 5000)), "200 times"),
        (Image.new("RGB", (0, 0)), "0 × 0"),
        ("no such.png", "not a file"),
        (".", "not a file"),
        ("a\0" * 3000, "not a file"),
        ("https://example.invalid/cat.png", "Download it"),
        (np.zeros((4, 4, 3), np.uint8), "Image.fromarray"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) and value.isprintable() else "",
)
def test_a_bad_image_is_refused_with_its_cause(source, cause):
    with pytest.raises(LabkitError, match=cause):
        read_image(source)
