"""Find the header in a grid of cells, which may begin with a title. CSV and xlsx share this."""

from collections.abc import Sequence
from itertools import islice
from typing import Any

from labkit.data.reading.cells import as_text, is_blank
from labkit.data.reading.limits import check_columns
from labkit.data.reading.options import ReadOptions
from labkit.data.reading.table import Row, Table, fold, listed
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
    width = max(map(len, grid.values()))
    check_columns(name, width)
    header = find_header(grid, options)
    if header is None and options.header_row:
        raise LabkitError(f"{name}: {unit} {options.header_row} is empty. Give the header's number with --header-row.")
    if header is None:
        widest = max(islice(grid.values(), HEADER_SEARCH_ROWS), key=filled)
        raise LabkitError(
            f"{name} has no header with a column {options.prompt_names[0]!r}; its columns seem to be "
            f"{listed(map(as_text, widest))}. Name one with --prompt-column, or give --header-row (0 for no header)."
        )
    titles = [as_text(cell).strip() for cell in grid[header]] if header else [""] * width
    columns = [title or str(position) for position, title in enumerate(titles, 1)]
    body = {n: cells for n, cells in grid.items() if n > header}
    # Files that were joined end to end repeat their header.
    repeats = {n for n, cells in body.items() if filled(cells) > 1 and cells == grid.get(header)}
    rows = [Row(f"{unit} {n}", dict(zip(columns, body[n], strict=False))) for n in body if n not in repeats]
    skipped = {"above the header": sum(n < header for n in grid), "the header again": len(repeats)}
    return Table(name, columns, rows, {reason: count for reason, count in skipped.items() if count})
