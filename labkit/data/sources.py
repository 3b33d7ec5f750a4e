"""From a file or a Hub data set to a `Table`, by way of the library that reads its format."""

import gzip
import io
import json
import os
import re
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import replace
from decimal import Decimal
from pathlib import Path, PureWindowsPath
from typing import Any

import huggingface_hub
from bs4.dammit import UnicodeDammit

from labkit.data.spreadsheets import read_delimited, read_lines, read_workbook
from labkit.data.tables import FORMATS, ReadOptions, Table, TableRow, fold, is_chat, limited, listed
from labkit.errors import LabkitError
from labkit.foundation.files import existing_path
from labkit.foundation.models.hub import BLOCKED, LIMITED, is_from_a_proxy, patiently, raised_to, waited_for

OTHER_ENDINGS = {"": "txt", "text": "txt", "tab": "tsv", "ndjson": "jsonl"}


def read_table(source: str | os.PathLike[str], options: ReadOptions) -> Table:
    if not isinstance(source, str | os.PathLike):
        raise LabkitError(f"Cannot read prompts from a {type(source).__name__}. Give a file's path or 'hf:owner/name'.")
    source = os.fspath(source)
    if source.startswith("hf:"):
        return read_hub(source.removeprefix("hf:").removeprefix("//datasets/"), options)
    try:
        with open(path := existing_path(source), "rb") as file:
            content = file.read(options.most_bytes + 1)
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", error)
        raise LabkitError(f"Cannot read {source!r:.200}: {cause}. Give a file's path or 'hf:owner/name'.") from None
    return parse_table(str(path), content, options)


def parse_table(path: str, content: bytes, options: ReadOptions) -> Table:
    name = " ".join(PureWindowsPath(path).name.strip().splitlines())  # a Windows path splits at both kinds of slash
    options.check_bytes(name, len(content))
    if content.startswith(b"\x1f\x8b"):
        content = _gunzip(name, content, options.most_bytes)
        options.check_bytes(name, len(content))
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


def decode(name: str, content: bytes, given: str | None) -> tuple[str, list[str]]:
    """The text, with every line ending as "\\n", and a note that names its encoding if that is not UTF-8."""
    # Not charset_normalizer, which scores the texts, and so takes a short UTF-8 file's "£5" for "Â£5".
    encoding = (
        given
        or UnicodeDammit(content, user_encodings=[json.detect_encoding(content), "windows-1252"]).original_encoding
        or "utf-8"
    )
    try:
        text = content.decode(encoding)
    except LookupError:
        raise LabkitError(f"Unknown --encoding {given!r}. Try utf-8, utf-16 or cp1252.") from None
    except ValueError:
        text = None
    if text is None or "\0" in text:
        raise LabkitError(f"{name} is not {given or 'plain'} text. Save it as UTF-8, or give its --encoding.")
    # Files that were joined end to end have byte order marks in the middle too; DOS ends a file with Ctrl-Z.
    text = re.sub(r"\r\r?\n|\r", "\n", text).lstrip("\ufeff").replace("\n\ufeff", "\n").removesuffix("\x1a")
    return text, [] if encoding.lower() == "utf-8" else [f"read as {encoding}"]


NOT_SPACE = re.compile(r"\S")


def read_json(name: str, text: str, options: ReadOptions) -> Table:
    """JSON and JSON Lines alike, since each is often saved under the other's name."""
    values = limited(name, _values(name, text))
    records = _records(name, values[0], options) if len(values) == 1 else values
    spellings: dict[str, str] = {}  # "Prompt" in one record and "prompt" in the next are one column
    rows = []
    for number, record in enumerate(limited(name, records), 1):
        fields = record if isinstance(record, dict) else {options.prompt_names[0]: record}
        cells = {spellings.setdefault(fold(key), key): value for key, value in fields.items()}
        if len(cells) < len(fields):
            raise LabkitError(f"{name}, record {number}: two of {listed(fields)} are the same name. Rename one.")
        rows.append(TableRow(f"record {number}", cells))
    return Table(name, list(spellings.values()) or [options.prompt_names[0]], rows)


def _values(name: str, text: str) -> Iterator[Any]:
    """Each JSON value in the text, in turn."""

    def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if len(dict(pairs)) < len(pairs):  # json would keep the last and lose the rest
            raise LabkitError(f"{name} repeats a key among {listed(key for key, _ in pairs)}. Keep one of each.")
        return dict(pairs)

    # Decimal keeps 1.50 as it was typed; strict=False allows a real tab or line break in a string.
    decoder = json.JSONDecoder(parse_float=Decimal, strict=False, object_pairs_hook=unique)
    position = 0
    while start := NOT_SPACE.search(text, position):
        try:
            value, position = decoder.raw_decode(text, start.start())
        except json.JSONDecodeError as error:
            raise LabkitError(
                f"{name}, line {error.lineno}, column {error.colno}: not valid JSON ({error.msg}). "
                "Correct it, or give another --format."
            ) from None
        except (RecursionError, ValueError, ArithmeticError):
            raise LabkitError(f"{name} nests too deeply or holds too large a number. Simplify it.") from None
        yield value


def _records(name: str, document: Any, options: ReadOptions) -> list[Any]:
    """The records in a file that holds a single value."""
    if isinstance(document, list):
        return [document] if is_chat(document) else document
    if not isinstance(document, dict) or ("turns" in document and isinstance(document["turns"], list)):
        return [document]
    names = set(map(fold, options.prompt_names))
    lists = {key: value for key, value in document.items() if isinstance(value, list) and value and not is_chat(value)}
    prompts = next((value for key, value in document.items() if fold(key) in names), None)
    if isinstance(prompts, dict):  # pandas: {"prompt": {"0": ...}, "answer": {"0": ...}}
        columns = {key: value for key, value in document.items() if isinstance(value, dict)}
        return [{key: column.get(index) for key, column in columns.items()} for index in prompts]
    if prompts is not None and not any(value is prompts for value in lists.values()):
        return [document]  # a single record
    if prompts is not None and not isinstance(prompts[0], dict):  # {"prompt": [...], "answer": [...]}
        if any(len(column) != len(prompts) for column in lists.values()):
            raise LabkitError(f"{name} has lists of different lengths under {listed(lists)}. Make them equal.")
        return [dict(zip(lists, cells, strict=True)) for cells in zip(*lists.values(), strict=True)]
    if len(lists) > 1 and prompts is None:
        raise LabkitError(f"{name} has several lists: {listed(lists)}. Name the prompts' with --prompt-column.")
    return prompts or next(iter(lists.values()), [document])  # {"data": [...]}


BATCH_ROWS = 64


def read_parquet(name: str, content: bytes, options: ReadOptions) -> Table:
    import pyarrow
    import pyarrow.parquet

    try:
        file = pyarrow.parquet.ParquetFile(io.BytesIO(content))
        # The footer gives the size, so too much is refused before anything is unpacked.
        size = sum(file.metadata.row_group(i).total_byte_size for i in range(file.num_row_groups))
        options.check_bytes(name, size)
        return _arrow_table(name, file.schema_arrow.names, file.iter_batches(BATCH_ROWS, use_threads=False), options)
    except (pyarrow.ArrowException, OSError, ValueError) as error:
        raise LabkitError(f"{name} is damaged or is not Parquet. Save it again, or give another --format.") from error


def _arrow_table(name: str, columns: list[str], batches: Iterable[Any], options: ReadOptions) -> Table:
    def records() -> Iterator[Any]:
        size = 0
        for batch in batches:
            size += batch.nbytes  # can be far more than a Parquet footer says, which counts a repeated value once
            options.check_bytes(name, size)
            yield from _without_filler(batch.to_pylist())

    return Table(name, columns, [TableRow(f"row {n}", each) for n, each in enumerate(limited(name, records()), 1)])


def _without_filler(value: Any) -> Any:
    """Arrow gives each message the keys of all, and a template takes `tool_calls: None` for a call."""
    if isinstance(value, dict):
        return {key: _without_filler(part) for key, part in value.items() if part is not None or key == "content"}
    return list(map(_without_filler, value)) if isinstance(value, list) else value


def read_hub(name: str, options: ReadOptions) -> Table:
    import datasets

    if not re.fullmatch(r"\w[\w.-]*/[\w.-]+", name):
        raise LabkitError(f"{name!r} is not the name of a Hub data set. Write it as hf:owner/name.")
    repository_bytes, problem = _look_up(name)
    try:
        with patiently(), raised_to(datasets.config, "HF_HUB_OFFLINE", problem is not None):
            dataset = _load(datasets.load_dataset_builder(name, options.config), name, options, repository_bytes)
    except LabkitError:
        raise
    except Exception as error:  # datasets passes on the errors of HTTP, Arrow and the file system
        cause = " ".join(str(error).split())[:300].rstrip(".")
        failure = f"Cannot load {name}: {cause}. Check --config and --split"
        raise LabkitError(f"{problem or failure}, or give a local file.") from error
    # As Arrow, so that no column of audio or images is decoded.
    return _arrow_table(name, dataset.column_names, dataset.with_format("arrow").iter(BATCH_ROWS), options)


def _look_up(name: str) -> tuple[int, str | None]:
    """The size of the data set's files, or what is wrong. `datasets` would go on retrying a dead network."""
    try:
        info = waited_for(lambda seconds: huggingface_hub.dataset_info(name, files_metadata=True, timeout=seconds))
    except Exception as error:  # the HTTP library, and so the errors, differ between versions
        status = getattr(getattr(error, "response", None), "status_code", None)
        if is_from_a_proxy(error):
            return 0, BLOCKED.format(name)
        if status == 429:
            return 0, LIMITED.format(name)
        if status in (401, 403, 404):
            return 0, f"The Hub has no data set {name} that you may read. Check the name, run `hf auth login`"
        return 0, f"Cannot reach the Hugging Face Hub for {name}. Check the network"
    return sum(file.size or 0 for file in info.siblings or []), None


def _load(builder: Any, name: str, options: ReadOptions, repository_bytes: int) -> Any:
    options.check_bytes(name, builder.info.download_size or repository_bytes)
    builder.download_and_prepare()
    splits = list(builder.info.splits)
    if options.split is None and len(splits) > 1:
        raise LabkitError(f"{name} has several splits: {listed(splits)}. Choose one with --split.")
    return builder.as_dataset(split=options.split or splits[0])
