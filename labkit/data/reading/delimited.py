"""Plain text, CSV and TSV."""

import csv
import io
import re
from dataclasses import replace
from itertools import islice
from typing import Any

from labkit.data.reading.header import Grid, filled, find_header, grid_table
from labkit.data.reading.limits import check_columns, check_rows, limited
from labkit.data.reading.options import ReadOptions
from labkit.data.reading.table import Row, Table
from labkit.errors import LabkitError

DELIMITERS = ",;\t|"
SAMPLE_ROWS = 1_000
SAMPLE_CHARACTERS = 100_000  # under the csv module's limit for one cell


def read_lines(name: str, text: str, options: ReadOptions) -> Table:
    """One prompt a line. Spaces at its end are dropped: an editor does not show them."""
    first = text[: text.find("\n")].split("\t")
    has_header = len(first) > 1 and find_header({1: first}, options)
    if options.format is None and (has_header or options.delimiter):  # Excel saves TSV as .txt
        return read_delimited(name, text, options, "\t")
    lines = ((n, line.rstrip()) for n, line in enumerate(io.StringIO(text), 1) if line.strip())
    return Table(name, ["prompt"], [Row(f"line {n}", {"prompt": line}) for n, line in limited(name, lines)])


def read_delimited(name: str, text: str, options: ReadOptions, usual: str) -> Table:
    """`usual` is the delimiter that the file's name suggests."""
    if declared := re.match(r'"?sep=(.)"?(?=\n)', text):  # a first line that tells Excel the delimiter
        text, options = text[declared.end() :], replace(options, delimiter=options.delimiter or declared[1])
    delimiter = options.separator or _find_delimiter(text, options, usual)
    grid = _parse(name, text, delimiter, _is_spaced(text, delimiter, options))
    table = grid_table(name, grid, options, "line")
    header = find_header(grid, options) or 0
    for number, cells in grid.items():
        if number > header and filled(cells[len(table.columns) :]):
            raise LabkitError(
                f"{name}, line {number}: there are more cells than the header has. "
                f"Put quotes around cells that hold {delimiter!r}, or give another --delimiter."
            )
    return replace(table, delimiter=delimiter)


def _find_delimiter(text: str, options: ReadOptions, usual: str) -> str:
    """Ask the header, not csv.Sniffer, which the commas of ordinary sentences mislead."""

    def fit(delimiter: str) -> tuple[Any, ...]:
        grid = _sample(text, delimiter)
        header = find_header(grid, options)
        widths = [len(cells) for number, cells in grid.items() if number >= (header or 0)] or [0]
        even = min(widths) == max(widths)
        if not header:
            return False, even and widths[0] > 1
        # Under a header of one column, the delimiter that splits no row keeps every prompt whole.
        return True, widths[0], even

    return max(usual + DELIMITERS, key=fit)


def _sample(text: str, delimiter: str) -> Grid:
    reader = csv.reader(io.StringIO(text[:SAMPLE_CHARACTERS]), delimiter=delimiter, skipinitialspace=True)
    rows = ((reader.line_num, cells) for cells in reader if filled(cells))
    return dict(islice(rows, SAMPLE_ROWS))


def _is_spaced(text: str, delimiter: str, options: ReadOptions) -> bool:
    """Whether the header is typed as "a, b". If it is not, a space after a delimiter belongs to the prompt."""
    header = find_header(_sample(text, delimiter), options)
    line = text.split("\n", header)[header - 1] if header else ""
    return delimiter + " " in line and not line.startswith(" ")


def _parse(name: str, text: str, delimiter: str, spaced: bool) -> Grid:
    old_limit = csv.field_size_limit(min(len(text), 2**31 - 1))  # the default is shorter than a long prompt
    try:
        return _grid(name, text, delimiter=delimiter, skipinitialspace=spaced)
    except csv.Error as error:
        if delimiter == "\t":  # many programs write TSV with no quoting, so a quote is just a character
            return _grid(name, text, delimiter=delimiter, quoting=csv.QUOTE_NONE)
        raise LabkitError(
            f"{name}, {error}: a quoted cell does not end at its closing quote. "
            'Close it, write a quote inside it as "", or give another --delimiter.'
        ) from None
    finally:
        csv.field_size_limit(old_limit)


def _grid(name: str, text: str, **dialect: Any) -> Grid:
    # Strict, because an unclosed quote would otherwise swallow the rest of the file without a word.
    reader = csv.reader(io.StringIO(text), strict=True, **dialect)
    grid: Grid = {}
    number = 1  # the line that the row starts on
    try:
        for cells in reader:
            check_columns(name, len(cells))
            if filled(cells):
                grid[number] = cells
                check_rows(name, len(grid) - 1)  # one row is the header
            number = reader.line_num + 1
    except csv.Error:
        raise csv.Error(f"line {number}") from None
    return grid
