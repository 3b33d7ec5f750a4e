"""Writing and reading small files of prompts."""

import io

import pyarrow
import pyarrow.parquet

from labkit.data.files import read_options, task_of
from labkit.data.sources import parse_table


def parquet(records):
    file = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), file)
    return file.getvalue()


def read(name, content, **options):
    chosen = read_options(options)
    return task_of(parse_table(name, content.encode() if isinstance(content, str) else content, chosen), chosen)
