"""Getting a finished run's rows out, by whatever way still works."""

import json
import os
import sys
import tempfile
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, TextIO

import labkit
from labkit.data.export import write_csv
from labkit.errors import LabkitError
from labkit.foundation.files import write_atomically


def _write(rows: list[dict[str, Any]], path: Path) -> None:
    # The byte order mark tells a spreadsheet that the CSV is UTF-8.
    write_atomically(
        path,
        write_csv(rows).encode("utf-8-sig", "backslashreplace") if path.suffix.lower() == ".csv" else _as_lines(rows),
    )


def _as_lines(rows: list[dict[str, Any]]) -> bytes:
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows).encode(errors="backslashreplace")


def deliver(rows: list[dict[str, Any]], path: Path | None, run: "labkit.Run", save: Path | None) -> bool:
    """Whether all went where it was asked to. Files come first: printing fails if the terminal has closed."""
    written = path and _keep(partial(_write, rows), path)
    saved = save and _keep(run.save, save)
    if not written and not _print(rows, sys.stdout):
        rescued = not path and _rescue(partial(_write, rows), "rows.jsonl", "Standard output cannot be written.")
        if not rescued:
            _print(rows, sys.stderr)
        return False
    return (written, saved) == (path, save)


def _keep(write: Callable[[Path], None], path: Path) -> Path | None:
    """Write to `path`, making its folder again if it is gone, or else to a temporary folder. Returns where."""
    with suppress(OSError):  # writing then says what is wrong
        path.parent.mkdir(parents=True, exist_ok=True)
    try:
        write(path)
    except LabkitError as error:
        return _rescue(write, path.name, str(error))
    return path


def _rescue(write: Callable[[Path], None], name: str, cause: str) -> Path | None:
    try:
        path = Path(tempfile.mkdtemp(prefix="labkit-")) / name
        write(path)
    except (OSError, LabkitError):
        print(f"labkit: {cause} A temporary file cannot be written either.", file=sys.stderr)
        return None
    print(f"labkit: {cause} The results are kept in {path}.", file=sys.stderr)
    return path


def _print(rows: list[dict[str, Any]], stream: TextIO | None) -> bool:
    if stream is None:  # it was closed
        return False
    try:
        stream.buffer.write(_as_lines(rows))
        stream.flush()
    except BrokenPipeError:  # the reader has all that it wants, as under `| head`
        raise
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())  # or Python tries again as it exits
        return False
    return True


@dataclass
class Forgiving:
    """Standard error may lie on the full disk too. A message that cannot be written must not end the run."""

    stream: Any

    def write(self, text: str) -> None:
        with suppress(OSError, AttributeError):
            self.stream.write(text)

    def flush(self) -> None:
        with suppress(OSError, AttributeError):
            self.stream.flush()

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stream, name)
