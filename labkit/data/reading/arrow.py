"""Parquet, and the Arrow batches that both it and the Hub's data sets come in."""

import io
from collections.abc import Iterable
from typing import Any

from labkit.data.reading.limits import check_bytes, check_columns, check_rows
from labkit.data.reading.options import ReadOptions
from labkit.data.reading.table import Row, Table
from labkit.errors import LabkitError

BATCH_ROWS = 64


def read_parquet(name: str, content: bytes, options: ReadOptions) -> Table:
    import pyarrow
    import pyarrow.parquet

    try:
        file = pyarrow.parquet.ParquetFile(io.BytesIO(content))
        # The footer gives the sizes, so too much is refused before anything is unpacked.
        check_rows(name, file.metadata.num_rows)
        size = sum(file.metadata.row_group(i).total_byte_size for i in range(file.num_row_groups))
        check_bytes(name, size, options.max_megabytes)
        return arrow_table(name, file.schema_arrow.names, file.iter_batches(BATCH_ROWS, use_threads=False), options)
    except (pyarrow.ArrowException, OSError, ValueError) as error:
        raise LabkitError(f"{name} is damaged or is not Parquet. Save it again, or give another --format.") from error


def arrow_table(name: str, columns: list[str], batches: Iterable[Any], options: ReadOptions) -> Table:
    check_columns(name, len(columns))
    records, size = [], 0
    for batch in batches:
        size += batch.nbytes  # can be far more than the footer says, which counts a repeated value once
        check_bytes(name, size, options.max_megabytes)
        records += _without_filler(batch.to_pylist())
    return Table(name, columns, [Row(f"row {number}", record) for number, record in enumerate(records, 1)])


def _without_filler(value: Any) -> Any:
    """Arrow gives each message the keys of all, and a template takes `tool_calls: None` for a call."""
    if isinstance(value, dict):
        return {key: _without_filler(part) for key, part in value.items() if part is not None or key == "content"}
    return list(map(_without_filler, value)) if isinstance(value, list) else value
