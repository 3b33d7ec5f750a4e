"""Images as users hold them."""

import base64
import io
import struct
import zlib

import numpy as np
import pytest
from PIL import Image, ImageCms, ImageOps, PngImagePlugin

from labkit import LabkitError
from labkit.foundation.inputs.image_files import read_image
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
def test_every_way_of_giving_a_file_reads_alike(name, tmp_path):
    path, data = tmp_path / "Foto (1) é.JPG", FILES[name]
    path.write_bytes(data)
    upright = ImageOps.exif_transpose(Image.open(path)).convert("RGBA")
    on_white = Image.alpha_composite(Image.new("RGBA", upright.size, "white"), upright).convert("RGB")
    expected, coded = np.asarray(on_white), base64.b64encode(data).decode()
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


INK = np.arange(64).reshape(8, 8) % 3 == 0
GREYS = np.arange(0, 256, 4).reshape(8, 8)


def writing(mode):
    """Black, on a ground that is black too, and transparent."""
    black = Image.new("LA", (8, 8))
    black.putalpha(Image.fromarray(INK).convert("L"))
    return black.convert("RGBA").convert(mode) if mode == "RGBa" else black.convert(mode)


def keyed(values, key):
    return saved(Image.fromarray(values), transparency=key)


@pytest.mark.parametrize(
    "source",
    [
        *(writing(mode) for mode in ("RGBA", "LA", "La", "RGBa")),
        *(saved(writing("RGBA"), kind, lossless=True) for kind in ("PNG", "WEBP", "TIFF")),
        saved(writing("RGBA").quantize()),
        keyed((~INK).astype(np.uint8), 1),
        keyed((~INK).astype(np.uint16) * 300, 300),
        keyed(np.stack([~INK] * 3, -1).astype(np.uint8), (1, 1, 1)),
    ],
    ids=lambda source: getattr(source, "mode", "file"),
)
def test_a_transparent_ground_is_white(source):
    assert np.array_equal(read_image(source), np.stack([~INK * 255] * 3, -1))


@pytest.mark.parametrize(
    "source",
    [
        *(saved(Image.fromarray(GREYS.astype(np.uint16) * 257), kind) for kind in ("PNG", "TIFF", "PPM")),
        Image.fromarray((GREYS * 257).astype(">u2")),
        *(Image.fromarray(GREYS.astype(np.int32) * scale) for scale in (1, 257)),
        *(Image.fromarray(GREYS.astype(np.float32) / scale) for scale in (1, 255)),
        saved(Image.fromarray(GREYS.astype(np.uint8)), exif=b"Exif\0\0damaged", icc_profile=b"damaged"),
    ],
    ids=lambda source: getattr(source, "mode", "file"),
)
def test_any_depth_gives_the_same_greys(source):
    assert np.array_equal(read_image(source), np.stack([GREYS] * 3, -1))


def test_a_profile_and_a_gamma_are_applied_once():
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = srgb.replace(b"rXYZ", b"TEMP").replace(b"bXYZ", b"rXYZ").replace(b"TEMP", b"bXYZ")
    swapped = swapped.replace("sRGB".encode("utf-16-be"), "sBGR".encode("utf-16-be"))
    red = Image.new("RGB", (2, 2), "red")
    assert read_image(saved(red, icc_profile=srgb)).getpixel((0, 0)) == (255, 0, 0)
    assert read_image(read_image(saved(red, icc_profile=swapped))).getpixel((0, 0)) == (0, 0, 255)
    (linear := PngImagePlugin.PngInfo()).add(b"gAMA", struct.pack(">I", 100_000))
    assert read_image(saved(Image.new("L", (2, 2), 55), pnginfo=linear)).getpixel((0, 0)) == (127,) * 3


@pytest.mark.parametrize("mode", Image.MODES)
def test_every_mode_is_read_and_left_as_it_was(mode):
    image = Image.new(mode, (4, 4))
    image.info["comment"] = "mine"
    assert (read_image(image).mode, image.mode, image.info["comment"]) == ("RGB", mode, "mine")


def test_a_pasted_name_may_have_spaces_or_quotes_around_it(tmp_path):
    photo(0).save(path := tmp_path / "a.png")
    assert {read_image(name).size for name in (f"{path} ", f' "{path}"\n')} == {(24, 24)}


@pytest.mark.parametrize("mode", ["I", "F"])
def test_a_pixel_just_past_white_darkens_nothing(mode):
    larger = Image.fromarray(INK).convert("L").convert(mode).resize((50, 50))
    assert np.asarray(larger).max() > 255
    assert np.array_equal(np.asarray(read_image(larger))[..., 0], np.asarray(larger).clip(0, 255).round())


def png(depth, colour, line, key):
    chunks = [b"IHDR" + struct.pack(">IIBBBBB", 2, 1, depth, colour, 0, 0, 0), b"tRNS" + key]
    chunks += [b"IDAT" + zlib.compress(b"\0" + line), b"IEND"]
    whole = (struct.pack(">I", len(each) - 4) + each + struct.pack(">I", zlib.crc32(each)) for each in chunks)
    return b"\x89PNG\r\n\x1a\n" + b"".join(whole)


@pytest.mark.parametrize(
    "source",
    [
        png(2, 0, b"\x40", b"\0\1"),
        png(4, 0, b"\x50", b"\0\5"),
        png(16, 2, b"\x12\0" * 3 + b"\0\0" * 3, b"\x12\0" * 3),
        saved(Image.fromarray(np.array([[0, 65535]], np.uint16)), "TIFF", tiffinfo={262: 0}),
    ],
    ids=["2 bits", "4 bits", "16 bits", "zero is white"],
)
def test_white_and_black_in_rare_files(source):
    assert np.asarray(read_image(source))[0, :, 0].tolist() == [255, 0]
