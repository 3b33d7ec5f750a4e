"""Excel workbooks."""

import io
import re
import warnings
import zipfile
from dataclasses import replace
from typing import Any

from labkit.data.reading.cells import as_text
from labkit.data.reading.header import Grid, filled, find_header, grid_table
from labkit.data.reading.limits import check_bytes, check_columns, check_rows
from labkit.data.reading.options import ReadOptions
from labkit.data.reading.table import Table, fold, listed
from labkit.errors import LabkitError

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
        check_bytes(name, sum(part.file_size for part in archive.infolist()), options.max_megabytes)
    # openpyxl gives either what was typed or what Excel computed from it, and both are needed.
    computed = openpyxl.load_workbook(io.BytesIO(content), read_only=True, data_only=True)
    typed = openpyxl.load_workbook(io.BytesIO(content), read_only=True)
    if (wanted := options.sheet) is None:
        titles = [sheet.title for sheet in typed.worksheets if sheet.sheet_state == "visible"]
    elif not (titles := [title for title in typed.sheetnames if fold(title) == fold(wanted)]):
        raise LabkitError(f"{name} has no sheet {wanted!r}. Give --sheet one of {listed(typed.sheetnames)}.")
    return {title: _grid(name, computed[title], typed[title]) for title in titles}


def _grid(name: str, computed: Any, typed: Any) -> Grid:
    computed.reset_dimensions()  # some programs state a sheet's size wrongly, which would lose rows
    typed.reset_dimensions()
    grid: Grid = {}
    for number, results, entries in zip(range(1, EXCEL_ROWS + 1), computed.rows, typed.values, strict=False):
        width = max((i for i, entry in enumerate(entries, 1) if entry is not None), default=0)
        check_columns(name, width)
        cells = list(map(_shown, results[:width], entries))
        if filled(cells):
            grid[number] = cells
            check_rows(name, len(grid) - 1)  # one row is the header
    return grid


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
