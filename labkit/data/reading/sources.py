"""Fetch a source's bytes, unpack them, and hand them to the reader for their format."""

import gzip
import io
import os
import re
import zlib
from dataclasses import replace
from pathlib import Path, PureWindowsPath

from labkit.data.reading.arrow import read_parquet
from labkit.data.reading.delimited import read_delimited, read_lines
from labkit.data.reading.encoding import decode
from labkit.data.reading.hub import read_hub
from labkit.data.reading.limits import check_bytes, most_bytes
from labkit.data.reading.options import FORMATS, ReadOptions
from labkit.data.reading.records import read_json
from labkit.data.reading.table import Table
from labkit.data.reading.workbook import read_workbook
from labkit.errors import LabkitError

OTHER_ENDINGS = {"": "txt", "text": "txt", "tab": "tsv", "ndjson": "jsonl"}


def read_table(source: str | os.PathLike[str], options: ReadOptions) -> Table:
    if not isinstance(source, str | os.PathLike):
        raise LabkitError(f"Cannot read prompts from a {type(source).__name__}. Give a file's path or 'hf:owner/name'.")
    source = os.fspath(source)
    if source.startswith("hf:"):
        return read_hub(source.removeprefix("hf:").removeprefix("//datasets/"), options)
    try:
        with open(os.path.expanduser(source), "rb") as file:
            content = file.read(most_bytes(options.max_megabytes) + 1)
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", error)
        raise LabkitError(f"Cannot read {source!r}: {cause}. Give a file's path or 'hf:owner/name'.") from None
    return parse_table(source, content, options)


def parse_table(path: str, content: bytes, options: ReadOptions) -> Table:
    name = " ".join(PureWindowsPath(path).name.splitlines())  # a Windows path splits at both kinds of slash
    check_bytes(name, len(content), options.max_megabytes)
    if content.startswith(b"\x1f\x8b"):
        content = _gunzip(name, content, most_bytes(options.max_megabytes))
        check_bytes(name, len(content), options.max_megabytes)
    kind = options.format or _format(name, content)
    if kind == "parquet":
        return read_parquet(name, content, options)
    if kind == "xlsx":
        return read_workbook(name, content, options)
    text, notes = decode(name, content, options.encoding)
    if kind != "txt" and (fenced := re.fullmatch(r"\s*```\w*(\n.*\n)```\s*", text, re.DOTALL)):  # pasted from a chat
        text = fenced[1]
    if kind == "txt":
        table = read_lines(name, text, options)
    elif kind in ("csv", "tsv"):
        table = read_delimited(name, text, options, usual="," if kind == "csv" else "\t")
    else:
        table = read_json(name, text, options)
    return replace(table, notes=notes)


def _gunzip(name: str, content: bytes, most: int) -> bytes:
    try:
        with gzip.open(io.BytesIO(content)) as file:
            return file.read(most + 1)  # never more: a small file can unpack to gigabytes
    except (OSError, EOFError, zlib.error):
        raise LabkitError(f"{name} is a damaged or incomplete gzip file. Download or compress it again.") from None


def _format(name: str, content: bytes) -> str:
    """Binary formats announce themselves in their first bytes; text goes by the end of its name."""
    if content.startswith(b"PAR1") and content.endswith(b"PAR1"):
        return "parquet"
    if content.startswith(b"PK\x03\x04"):
        return "xlsx"
    if content.startswith(b"\xd0\xcf\x11\xe0"):
        raise LabkitError(f"{name} is an old or password-protected Office file. Save it as plain xlsx or CSV.")
    ending = Path(name.lower().removesuffix(".gz")).suffix.removeprefix(".")
    kind = OTHER_ENDINGS.get(ending, ending)
    if kind not in FORMATS:
        raise LabkitError(f"Cannot tell the format of {name} from its name. Give --format: {', '.join(FORMATS)}.")
    return kind
