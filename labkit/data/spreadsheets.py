"""Plain text, CSV and Excel. The csv module and openpyxl give a grid of cells, in which the header has to be found."""

import csv
import io
import re
import warnings
import zipfile
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice
from typing import Any

from labkit.data.tables import ReadOptions, Table, TableRow, as_text, check_columns, fold, is_blank, limited, listed
from labkit.errors import LabkitError

Grid = dict[int, Sequence[Any]]  # the rows that are not blank, by their number in the file
HEADER_SEARCH_ROWS = 30


def filled(cells: Sequence[Any]) -> int:
    return sum(not is_blank(cell) for cell in cells)


def find_header(grid: Grid, options: ReadOptions) -> int | None:
    """The number of the row that names a prompt column and has nothing but a title above it."""
    if options.header_row is not None:
        return options.header_row if options.header_row in (0, *grid) else None
    names = set(map(fold, options.prompt_names))
    top = dict(islice(grid.items(), HEADER_SEARCH_ROWS))
    words = {number: {fold(as_text(cell)) for cell in cells} for number, cells in top.items()}
    surest = fold(options.prompt_names[0])
    # A lone cell that says "Prompts" may be only the title, so wider rows are tried first, and then "prompt" itself.
    for number in sorted(top, key=lambda n: (filled(top[n]) == 1, filled(top[n]) == 1 and surest not in words[n])):
        # Right under a row as wide as itself, a row is data that happens to say "question".
        above = filled(top.get(number - 1, ()))
        if names & words[number] and (above < filled(top[number]) or (above == 1 and surest in words[number])):
            return number
    return None


def grid_table(name: str, grid: Grid, options: ReadOptions, unit: str) -> Table:
    """The table under the header. `unit` is what the user's editor counts: "line" or "row"."""
    if not grid:
        raise LabkitError(f"{name} holds no prompts. Add at least one.")
    header = find_header(grid, options)
    if header is None and options.header_row:
        raise LabkitError(f"{name}: {unit} {options.header_row} is empty. Give the header's number with --header-row.")
    if header is None:
        widest = max(islice(grid.values(), HEADER_SEARCH_ROWS), key=filled)
        raise LabkitError(
            f"{name} has no header with a column {options.prompt_names[0]!r}; its columns seem to be "
            f"{listed(map(as_text, widest))}. Name one with --prompt-column, or give --header-row (0 for no header)."
        )
    titles = [as_text(cell).strip() for cell in grid[header]] if header else [""] * max(map(len, grid.values()))
    columns = [title or str(position) for position, title in enumerate(titles, 1)]
    body = {n: cells for n, cells in grid.items() if n > header}
    # Files that were joined end to end repeat their header.
    repeats = {n for n, cells in body.items() if filled(cells) > 1 and cells == grid.get(header)}
    rows = [TableRow(f"{unit} {n}", dict(zip(columns, body[n], strict=False))) for n in body if n not in repeats]
    skipped = {"above the header": sum(n < header for n in grid), "the header again": len(repeats)}
    return Table(name, columns, rows, {reason: count for reason, count in skipped.items() if count})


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
    return Table(name, ["prompt"], [TableRow(f"line {n}", {"prompt": line}) for n, line in limited(name, lines)])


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
    line = 1  # on which the row starts

    def rows(**dialect: Any) -> Iterator[tuple[int, list[str]]]:
        nonlocal line
        # Strict, because an unclosed quote would otherwise swallow the rest of the file without a word.
        reader, line = csv.reader(io.StringIO(text), delimiter=delimiter, strict=True, **dialect), 1
        for cells in reader:
            if filled(cells):
                yield line, cells
            line = reader.line_num + 1

    old_limit = csv.field_size_limit(min(len(text), 2**31 - 1))  # the default is shorter than a long prompt
    try:
        return dict(limited(name, rows(skipinitialspace=spaced), header=1))
    except csv.Error:
        if delimiter == "\t":  # many programs write TSV with no quoting, so a quote is just a character
            return dict(limited(name, rows(quoting=csv.QUOTE_NONE), header=1))
        raise LabkitError(
            f"{name}, line {line}: a quoted cell does not end at its closing quote. "
            'Close it, write a quote inside it as "", or give another --delimiter.'
        ) from None
    finally:
        csv.field_size_limit(old_limit)


EXCEL_ROWS = 1_048_576


def read_workbook(name: str, content: bytes, options: ReadOptions) -> Table:
    try:
        with warnings.catch_warnings(action="ignore"):  # about styles and other parts that are not read
            sheets = _sheets(name, content, options)
    except LabkitError:
        raise
    except Exception as error:  # damage shows up as nearly any error of zip, XML or openpyxl
        raise LabkitError(f"{name} is damaged or is not an Excel workbook. Save it again as xlsx or CSV.") from error
    used = [title for title, grid in sheets.items() if grid]
    likely = [title for title in used if find_header(sheets[title], options) is not None] or used
    if len(likely) > 1:
        raise LabkitError(f"{name} has several sheets: {listed(likely)}. Choose one with --sheet.")
    table = grid_table(name, sheets[likely[0]] if likely else {}, options, "row")
    return replace(table, notes=[f"sheet {likely[0]!r}"] if len(used) > 1 else [])


def _sheets(name: str, content: bytes, options: ReadOptions) -> dict[str, Grid]:
    """The sheet that was asked for, or else all the visible ones."""
    import openpyxl

    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        options.check_bytes(name, sum(part.file_size for part in archive.infolist()))
    # openpyxl gives either what was typed or what Excel computed from it, and both are needed.
    computed = openpyxl.load_workbook(io.BytesIO(content), read_only=True, data_only=True)
    typed = openpyxl.load_workbook(io.BytesIO(content), read_only=True)
    if (wanted := options.sheet) is None:
        titles = [sheet.title for sheet in typed.worksheets if sheet.sheet_state == "visible"]
    elif not (titles := [title for title in typed.sheetnames if fold(title) == fold(wanted)]):
        raise LabkitError(f"{name} has no sheet {wanted!r}. Give --sheet one of {listed(typed.sheetnames)}.")
    return {title: dict(limited(name, _filled_rows(name, computed[title], typed[title]), header=1)) for title in titles}


def _filled_rows(name: str, computed: Any, typed: Any) -> Iterator[tuple[int, list[Any]]]:
    computed.reset_dimensions()  # some programs state a sheet's size wrongly, which would lose rows
    typed.reset_dimensions()
    for number, results, entries in zip(range(1, EXCEL_ROWS + 1), computed.rows, typed.values, strict=False):
        width = max((i for i, entry in enumerate(entries, 1) if entry is not None), default=0)
        check_columns(name, width)
        if filled(cells := list(map(_shown, results[:width], entries))):
            yield number, cells


def _shown(cell: Any, typed: Any) -> Any:
    """The cell as its author meant it."""
    value = cell.value
    if cell.data_type == "e" or (value is None and cell.data_type != "str"):
        value = typed  # a prompt that begins with "=" is stored as a formula that has no result
    if isinstance(value, str):
        return re.sub(r"(_x000D_|\r)\n?", "\n", value)
    if type(value) is int and re.fullmatch("00+", cell.number_format):
        return str(value).zfill(len(cell.number_format))  # 7, shown as 007
    if type(value) in (int, float) and cell.number_format.endswith("%"):
        return as_text(value * 100.0) + "%"
    return value
