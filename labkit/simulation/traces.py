"""A load from a file, such as Azure's, Mooncake's or BurstGPT's public traces."""

import re
import warnings
from contextlib import suppress
from dataclasses import replace
from os import PathLike
from typing import Any

import pandas as pd

from labkit.data.files import read_options
from labkit.data.sources import read_table
from labkit.data.tables import ReadOptions, Table, TableRow, as_text, listed, read_answers
from labkit.errors import LabkitError
from labkit.foundation.option_values import one_of, whole
from labkit.simulation.load import Load, Pieces, checked_load

COLUMNS = {
    "prompt": ("num_prefill_tokens", "ContextTokens", "prompt_tokens", "prompt_length")
    + ("input_length", "input_tokens", "Request tokens"),
    "reply": ("num_decode_tokens", "GeneratedTokens", "new_tokens", "output_length")
    + ("output_tokens", "completion_tokens", "Response tokens"),
    "arrival": ("arrived_at", "arrival", "arrival_time", "timestamp"),
    "blocks": ("hash_ids",),
}
SOUNDS_LIKE_AN_ARRIVAL = re.compile(r"(?i)arriv|stamp|date|start|creat|sent|receiv|^(request.?)?(t|ts|time)([\W_]|$)")
UNITS = {"s": 1, "ms": 1e-3, "us": 1e-6, "ns": 1e-9}
MOONCAKE_BLOCK = 512


class LoadOptions(ReadOptions):
    usual_names = COLUMNS["prompt"]


def as_load(given: Any) -> Load:
    return checked_load(read_load(given) if isinstance(given, str | PathLike) else given)


def read_load(
    path: str | PathLike[str],
    *,
    reply_column: str | None = None,
    arrival_column: str | None = None,
    blocks_column: str | None = None,
    arrival_unit: str | None = None,
    block_size: int | None = None,
    **options: Any,
) -> Load:
    """A table of prompt lengths, reply lengths and, if it has them, arrival times and the ids of shared blocks.

    A column that is left out is found by its name; "" reads none. `options` are those of `labkit.read_prompts`, among
    them `prompt_column`. docs/simulation.md has the details.
    """
    try:
        reading = LoadOptions(**vars(read_options(options)))
        table = read_table(path, reading)
        named = zip(COLUMNS, (reading.prompt_column, reply_column, arrival_column, blocks_column), strict=True)
        columns = {what: _column(table, what, name) for what, name in named}
        return _load(table, columns, reading.decimal, arrival_unit, block_size)
    except LabkitError as error:  # the reader words its advice for the command line
        advice = re.sub(r"(?<!\S)--([a-z-]+)", lambda flag: flag[1].replace("-", "_"), str(error))
        raise LabkitError(advice) from None


def _column(table: Table, what: str, name: str | None) -> str:
    way_out = f"Name it with {what}_column."
    if name is not None and not isinstance(name, str):
        raise LabkitError(f"{what}_column must be a column's name, not {name!r:.80}.")
    found = table.guess(COLUMNS[what], way_out) if name is None else name and table.column(name, way_out)
    if not found and what in ("prompt", "reply"):
        raise LabkitError(f"{table.name} has no column of {what} lengths, only {listed(table.columns)}. {way_out}")
    if found is None and what == "arrival" and (likely := list(filter(SOUNDS_LIKE_AN_ARRIVAL.search, table.columns))):
        raise LabkitError(
            f"{table.name} may have arrival times, in {listed(likely)}. {way_out} With arrival_column='', all the "
            "requests arrive at once."
        )
    return found or ""


def _load(table: Table, columns: dict[str, str], decimal: str | None, unit: str | None, block_size: int | None) -> Load:
    pairs = [[_length(table, row, columns[what]) for what in ("prompt", "reply")] for row in table.rows]
    lengths, notes = [(prompt, reply) for prompt, reply in pairs if prompt and reply], list(table.notes)
    if not lengths:
        raise LabkitError(f"{table.name} holds no requests with a prompt and a reply. Add at least one.")
    if failed := len(pairs) - len(lengths):
        notes.append(f"left out {failed:,} that failed, with 0 tokens")
    table = replace(table, rows=[row for row, pair in zip(table.rows, pairs, strict=True) if all(pair)])
    shared: list[Pieces] = []
    if columns["blocks"]:
        block_size, shared = _blocks(table, columns["blocks"], [prompt for prompt, _ in lengths], block_size)
        notes.append(f"shared blocks of {block_size} tokens")
    if columns["arrival"]:
        is_mooncakes = {"timestamp", "hash_ids"} <= {*table.columns} and block_size in (None, MOONCAKE_BLOCK)
        unit = unit or ("ms" if is_mooncakes and columns["arrival"] == "timestamp" else None)
        arrivals, how = _arrivals(table, columns["arrival"], decimal, unit)
        notes.append(f"arrivals from {columns['arrival']!r}{how}")
    else:
        arrivals = [0.0] * len(lengths)
        notes.append("no arrival times, so all arrive at once")
    return Load(lengths, arrivals, table.name, shared, notes=tuple(notes))


def _length(table: Table, row: TableRow, column: str) -> int:
    """Lengths are whole, so a mark in one can only group thousands."""
    text = as_text(row.cells.get(column)).strip()
    with suppress(ValueError):
        number = float(re.sub(r"(?<=\d)[.,'’\s](?=\d{3}(?![\deE]))", "", text).replace(",", "."))
        if 0 <= number < 1e12 and number.is_integer():
            return int(number)
    raise LabkitError(f"{table.name}, {row.place}: {column} is {text!r:.40}. Give a whole number, 0 or more.")


def _arrivals(table: Table, column: str, decimal: str | None, unit: str | None) -> tuple[list[float], str]:
    """Seconds after the earliest, and how they were read."""
    texts = pd.Series([as_text(row.cells.get(column)).strip() for row in table.rows])
    if texts.str.contains(":").any():
        with warnings.catch_warnings(action="ignore"):  # that it has to guess the format
            readings = [pd.to_datetime(texts, utc=True, errors="coerce", **how) for how in DATES]
        # Of the ways to read a date, the right one reads every row, and spreads them least.
        moments = min(readings, key=lambda each: (each.isna().sum(), each.max() - each.min()))
        times, how = (moments - moments.min()).dt.total_seconds(), ""
    else:
        times = pd.to_numeric(pd.Series(read_answers(table, table.rows, column, decimal)), errors="coerce")
        # Since 1970, there have been about 2e9 seconds.
        unit = unit or next((name for name, size in UNITS.items() if times.max() * size < 1e11), "s")
        times = (times - times.min()) * UNITS[one_of(*UNITS).checked("arrival_unit", unit)]
        how = f", in {unit}"
    for row, text, is_good in zip(table.rows, texts, times.between(0, 1e11), strict=True):
        if not is_good:
            raise LabkitError(
                f"{table.name}, {row.place}: {column} is {text!r:.40}. Give a number, or a date and time."
            )
    return times.astype(float).tolist(), how


DATES: tuple[dict[str, Any], ...] = ({"format": "ISO8601"}, {"format": "mixed"}, {"format": "mixed", "dayfirst": True})


def _blocks(table: Table, column: str, prompts: list[int], size: int | None) -> tuple[int, list[Pieces]]:
    """The tokens in a block, and each prompt's blocks. The last one may be partly filled, or have no id."""
    names = [re.findall(r"[-.\w]+", as_text(row.cells.get(column))) for row in table.rows]

    def misfits(size: int) -> list[TableRow]:
        rows = zip(table.rows, prompts, names, strict=True)
        return [row for row, prompt, own in rows if own and not prompt // size <= len(own) <= -(-prompt // size)]

    sizes = (
        [whole(1).checked("block_size", size)] if size is not None else [MOONCAKE_BLOCK, *(1 << n for n in range(13))]
    )
    size = min(sizes, key=lambda size: len(misfits(size)))
    if wrong := misfits(size):
        raise LabkitError(
            f"{table.name}, {wrong[0].place}: the ids in {column} are not one for each {size} prompt tokens. "
            "Give block_size, or blocks_column='' to share nothing."
        )
    return size, [tuple((name, size) for name in own) for own in names]
