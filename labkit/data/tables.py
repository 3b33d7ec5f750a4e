"""What every format is read into: rows of cells under named columns. Also the options and the limits of reading."""

import datetime
import json
import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, ClassVar, TypeVar

from labkit.errors import LabkitError, unknown

FORMATS = ("txt", "csv", "tsv", "json", "jsonl", "parquet", "xlsx")

# The columns looked for when none is named. The first name of each list wins over the rest.
PROMPT_NAMES = ("prompt", "prompts", "question", "questions", "text", "input", "instruction", "messages")
ANSWER_NAMES = ("answer", "answers", "expected", "expected answer", "correct answer", "target")
FLAG_TYPES = {"header_row": int, "max_megabytes": int, "skip_empty": bool}  # the other options are strings


@dataclass(frozen=True)
class ReadOptions:
    """None means "work it out from the file". Each field is also a flag of `labkit run`, spelt with dashes."""

    prompt_column: str | None = None  # "body+question" joins two
    answer_column: str | None = None  # "" reads no answers
    format: str | None = None
    encoding: str | None = None
    delimiter: str | None = None  # one character, or "tab"
    decimal: str | None = None  # the decimal mark in answers: "." or ","
    header_row: int | None = None  # counted from 1; 0 if there is none, and the columns are then "1", "2", ...
    sheet: str | None = None
    split: str | None = None
    config: str | None = None
    skip_empty: bool = False  # leave out rows that have other cells but no prompt
    max_megabytes: int | None = None
    usual_names: ClassVar[tuple[str, ...]] = PROMPT_NAMES  # of the column by which the header is found

    def __post_init__(self) -> None:
        def require(name: str, holds: object, what: str) -> None:
            if (value := getattr(self, name)) is not None and not holds:
                raise LabkitError(f"--{name.replace('_', '-')} is {value!r}. Give {what}.")

        for name in vars(self).keys() - FLAG_TYPES:
            require(name, isinstance(getattr(self, name), str), "it as a string")
        if self.format not in (None, *FORMATS):
            raise unknown("--format", self.format, FORMATS)
        require("decimal", self.decimal in (".", ","), "'.' or ','")
        require("delimiter", re.fullmatch('[^"\r\n]', self.separator or ""), "one character, such as ';', or 'tab'")
        require("header_row", self.header_row in range(1 << 20), "a row's number, or 0 if there is no header")
        require("max_megabytes", self.max_megabytes in range(1, 4001), "a whole number from 1 to 4000")

    @property
    def most_bytes(self) -> int:
        return self.max_megabytes * 1_000_000 if self.max_megabytes else MAX_BYTES

    def check_bytes(self, name: str, size: int) -> None:
        if size > self.most_bytes:
            limit = f"{self.most_bytes / 1e6:g} MB"
            raise LabkitError(f"{name} is over the limit of {limit}. Save a part, or raise --max-megabytes.")

    @property
    def separator(self) -> str | None:
        return "\t" if self.delimiter in ("tab", r"\t") else self.delimiter

    @property
    def prompt_names(self) -> tuple[str, ...]:
        return (self.prompt_column, *self.prompt_column.split("+")) if self.prompt_column else self.usual_names


# Everything is held in memory, so more than this is refused rather than tried.
MAX_BYTES = 50_000_000  # as stored, and again once decompressed
MAX_ROWS = 100_000
MAX_COLUMNS = 1_000

T = TypeVar("T")


def check_columns(name: str, count: int) -> None:
    if count > MAX_COLUMNS:
        raise LabkitError(f"{name} has more than the limit of {MAX_COLUMNS:,} columns. Keep only those you need.")


def limited(name: str, rows: Iterable[T], header: int = 0) -> list[T]:
    """The rows as a list. Reading stops as soon as there are too many."""
    kept = list(islice(rows, MAX_ROWS + header + 1))
    if len(kept) > MAX_ROWS + header:
        raise LabkitError(f"{name} has more than the limit of {MAX_ROWS:,} rows. Save a part of it as a file.")
    return kept


def is_blank(cell: object) -> bool:
    if isinstance(cell, str):
        return not cell.strip()
    return cell is None or cell == [] or (isinstance(cell, float) and math.isnan(cell))


def as_text(cell: object) -> str:
    if isinstance(cell, str):
        return cell
    if is_blank(cell):
        return ""
    if isinstance(cell, float):
        return f"{cell:.15g}"  # as a spreadsheet shows it: 51.0 is "51", and 0.1 + 0.2 is "0.3"
    if isinstance(cell, datetime.datetime) and cell.time() == datetime.time():
        return cell.date().isoformat()
    if isinstance(cell, list | dict):
        return json.dumps(cell, ensure_ascii=False, default=str)
    return str(cell)


def is_chat(cell: Any) -> bool:
    """A list of messages, spelt as transformers or as ShareGPT spells them."""
    if not isinstance(cell, list) or not cell or not all(isinstance(message, dict) for message in cell):
        return False
    return all(map(_is_message, cell)) or all(isinstance(turn.get("from"), str) and "value" in turn for turn in cell)


def _is_message(message: dict[str, Any]) -> bool:
    says_something = isinstance(message.get("content"), str | list) or bool(message.get("tool_calls"))
    return isinstance(message.get("role"), str) and says_something


def fold(name: str) -> str:
    """One spelling for " Expected Answer", "expected_answer" and "expectedAnswer"."""
    return re.sub(r"[\s_\-\ufeff]", "", name).casefold()


def listed(names: Iterable[str]) -> str:
    """Names for a message, kept to one short line."""
    shown = [repr(name[:40]) for name in names]
    return ", ".join(shown[:12] + ["..."] * (len(shown) > 12))


@dataclass(frozen=True)
class TableRow:
    place: str  # such as "line 7", for messages
    cells: dict[str, Any]


@dataclass
class Table:
    name: str
    columns: list[str]
    rows: list[TableRow]
    skipped: dict[str, int] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)  # guesses made while reading, for the user to see
    delimiter: str | None = None  # a semicolon hints at decimal commas

    def __post_init__(self) -> None:
        check_columns(self.name, len(self.columns))
        self.rows = [row for row in self.rows if not all(map(is_blank, row.cells.values()))]

    def has(self, name: str) -> bool:
        return fold(name) in map(fold, self.columns)

    def column(self, name: str, way_out: str) -> str:
        """This table's spelling of a column that must be there, once."""
        found = [c for c in self.columns if c == name] or [c for c in self.columns if fold(c) == fold(name)]
        if not found:
            raise LabkitError(f"{self.name} has no column {name!r}, only {listed(self.columns)}. {way_out}")
        if len(found) > 1:
            raise LabkitError(f"{self.name} has {len(found)} columns called {name!r}. Rename all but one.")
        return found[0]

    def guess(self, names: Sequence[str], way_out: str) -> str | None:
        """The column with the first of these names, or else the only column with one of the others."""
        found = [self.column(name, way_out) for name in names if self.has(name)]
        if len(found) > 1 and not self.has(names[0]):
            raise LabkitError(
                f"{self.name} has several columns that could be the {names[0]}: {listed(found)}. {way_out}"
            )
        return found[0] if found else None


# A number with its sign and its unit, if any: "-$1,234.50", "12,5 %".
AMOUNT = re.compile(
    r"(?P<before>[-−+$€£\s]*)(?P<digits>[.,]?\d(?:[\d.,'’\s]*\d)?)(?P<after>(?:[eE][-+]?\d+)?[%$€£\s]*)"
)


def read_answers(table: Table, rows: list[TableRow], column: str, decimal: str | None) -> list[str]:
    # Only text can be in doubt: JSON, Parquet and Excel store real numbers without any mark.
    texts = {row.place: cell.strip() for row in rows if isinstance(cell := row.cells.get(column), str)}
    mark = decimal or _find_mark(table, texts)
    return [
        _plain(texts[row.place], mark) or texts[row.place] if row.place in texts else as_text(row.cells.get(column))
        for row in rows
    ]


def _plain(text: str, mark: str) -> str | None:
    """The number with a decimal point and no grouping; None if it is not a number when written with this mark."""
    amount = AMOUNT.fullmatch(text)
    if amount is None:
        return None
    whole, has_mark, fraction = amount["digits"].partition(mark)
    if not re.fullmatch(r"\d*|[1-9]\d{0,2}(\D\d\d)*(\D\d{3})+", whole) or not re.fullmatch(r"\d*", fraction):
        return None
    digits = re.sub(r"\D", "", whole) + ("." + fraction if has_mark else "")
    return re.sub(r"\s", "", amount["before"] + digits + amount["after"])


def _find_mark(table: Table, texts: dict[str, str]) -> str:
    """One answer that reads only one way, such as "2,5", settles the whole column."""
    settled: dict[str, str] = {}  # for each mark, a place that needs it
    in_doubt = []
    for place, text in texts.items():
        with_point, with_comma = _plain(text, "."), _plain(text, ",")
        if bool(with_point) != bool(with_comma):
            settled.setdefault("." if with_point else ",", place)
        elif with_point != with_comma and ("," in text or table.delimiter == ";"):
            in_doubt.append(place)  # "1,234", or "1.234" in a file from where the point groups thousands
    way_out = "Give the decimal mark with --decimal . or --decimal ,"
    if len(settled) == 2:
        examples = " and ".join(f"{texts[place]!r} ({place})" for place in settled.values())
        raise LabkitError(f"{table.name} has answers with both decimal marks: {examples}. {way_out}")
    if in_doubt and not settled:
        place = in_doubt[0]
        raise LabkitError(f"{table.name}, {place}: {texts[place]!r} may have decimals or thousands. {way_out}")
    return next(iter(settled), ".")
