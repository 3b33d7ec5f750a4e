"""Read a column of answers, so that "1.234,5" and "1,234.5" both become "1234.5"."""

import re

from labkit.data.reading.cells import as_text
from labkit.data.reading.table import Row, Table
from labkit.errors import LabkitError

# A number with its sign and its unit, if any: "-$1,234.50", "12,5 %".
AMOUNT = re.compile(
    r"(?P<before>[-−+$€£\s]*)(?P<digits>[.,]?\d(?:[\d.,'’\s]*\d)?)(?P<after>(?:[eE][-+]?\d+)?[%$€£\s]*)"
)


def read_answers(table: Table, rows: list[Row], column: str, decimal: str | None) -> list[str]:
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
