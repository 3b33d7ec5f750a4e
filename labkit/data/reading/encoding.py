"""Bytes as text, whichever program saved them."""

import json
import re

from bs4.dammit import UnicodeDammit

from labkit.errors import LabkitError


def decode(name: str, content: bytes, given: str | None) -> tuple[str, list[str]]:
    """The text, with every line ending as "\\n", and a note that names its encoding if that is not UTF-8."""
    try:
        text, encoding = (content.decode(given), given) if given else _read(content)
    except LookupError:
        raise LabkitError(f"Unknown --encoding {given!r}. Try utf-8, utf-16 or cp1252.") from None
    except ValueError:
        text = None
    if text is None or "\0" in text:
        raise LabkitError(f"{name} is not {given or 'plain'} text. Save it as UTF-8, or give its --encoding.")
    # Files that were joined end to end have byte order marks in the middle too; DOS ends a file with Ctrl-Z.
    text = re.sub(r"\r\r?\n|\r", "\n", text).lstrip("\ufeff").replace("\n\ufeff", "\n").removesuffix("\x1a")
    return text, [] if encoding.upper() == "UTF-8" else [f"read as {encoding}"]


def _read(content: bytes) -> tuple[str | None, str]:
    # Not charset_normalizer, which scores the texts, and so takes a short UTF-8 file's "£5" for "Â£5".
    read = UnicodeDammit(content or b"\n", user_encodings=[json.detect_encoding(content), "windows-1252"])
    encoding = re.sub("-?[BL]E$", "", str(read.original_encoding).upper()).replace("WINDOWS", "Windows")
    return None if read.contains_replacement_characters else read.unicode_markup, encoding
