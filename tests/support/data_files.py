"""Writing and reading small files of prompts."""

import io

import pyarrow
import pyarrow.parquet

from labkit.data.files import read_upload


def parquet(records):
    file = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), file)
    return file.getvalue()


def read(name, content, **options):
    return read_upload(name, content.encode() if isinstance(content, str) else content, **options)
