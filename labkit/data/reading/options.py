"""What a user can say about a file when its contents leave room for doubt."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any, ClassVar

from labkit.errors import LabkitError, unknown

FORMATS = ("txt", "csv", "tsv", "json", "jsonl", "parquet", "xlsx")

# The columns looked for when none is named. The first name of each list wins over the rest.
PROMPT_NAMES = ("prompt", "prompts", "question", "questions", "text", "input", "instruction", "messages")
ANSWER_NAMES = ("answer", "answers", "expected", "expected answer", "target")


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

    @classmethod
    def from_keywords(cls, keywords: Mapping[str, Any]) -> "ReadOptions":
        names = [field.name for field in fields(cls)]
        for name, value in keywords.items():
            if name not in names:
                raise unknown("option", name, names)
            if name not in ("header_row", "skip_empty", "max_megabytes") and not isinstance(value, str | None):
                raise LabkitError(f"--{name.replace('_', '-')} is {value!r}. Give it as a string.")
        return cls(**keywords)

    def __post_init__(self) -> None:
        if self.format not in (None, *FORMATS):
            raise unknown("--format", self.format, FORMATS)
        if self.decimal not in (None, ".", ","):
            raise LabkitError(f"--decimal is {self.decimal!r}. Give '.' or ','.")
        if self.separator is not None and (len(self.separator) != 1 or self.separator in '"\r\n'):
            raise LabkitError(f"--delimiter is {self.delimiter!r}. Give one character, such as ';', or 'tab'.")
        if self.header_row is not None and (not isinstance(self.header_row, int) or self.header_row < 0):
            raise LabkitError(f"--header-row is {self.header_row!r}. Give a row's number, or 0 if there is no header.")
        if self.max_megabytes is not None and not (
            isinstance(self.max_megabytes, int) and 0 < self.max_megabytes <= 4000
        ):
            raise LabkitError(f"--max-megabytes is {self.max_megabytes!r}. Give a whole number from 1 to 4000.")

    @property
    def separator(self) -> str | None:
        return "\t" if self.delimiter in ("tab", r"\t") else self.delimiter

    @property
    def prompt_names(self) -> tuple[str, ...]:
        return (self.prompt_column, *self.prompt_column.split("+")) if self.prompt_column else self.usual_names
