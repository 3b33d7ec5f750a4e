"""The lessons that ship with the package, and a learner's copies of them. Nothing that a learner made is lost."""

import hashlib
import json
from collections import defaultdict
from collections.abc import Callable
from itertools import count
from pathlib import Path
from typing import NamedTuple

from labkit.errors import LabkitError
from labkit.foundation.files import write_atomically

RECORD = ".labkit-lessons.json"  # in the learner's folder: the version of each lesson that was last put there
UNRECORDED = Path(__file__).with_name("first-release.json")  # the same for the first release, which left no record
REPORTS = {
    "copied": "Copied {count} to {folder}.",
    "refreshed": "Refreshed {count} that you had not edited.",
    "backed up": "Refreshed {count} that you had only run. Your outputs are kept in {folder}: {names}",
    "offered": "Kept {count} that you have edited. Newer versions are beside them in {folder}: {names}",
}


class Version(NamedTuple):
    file: str  # a digest of everything
    cells: str  # of the code and the prose, which running a notebook leaves as they were


def notebook_paths() -> list[Path]:
    package = Path(__file__).parents[1]
    for folder in (package / "notebooks", package.parent / "notebooks"):  # in a wheel; in a checkout
        if paths := sorted(folder.glob("[0-9]*.ipynb")):
            return paths
    raise LabkitError("This installation of labkit has no notebooks. Install it again from a clone or a wheel.")


def copy_notebooks(folder: Path, change: Callable[[bytes], bytes] = bytes) -> None:
    """Bring the folder up to date, and say what was done."""
    done = defaultdict(list)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        recorded = _read_record(folder / RECORD)
        earlier, shipped = _read_record(UNRECORDED) | recorded, {}
        for path in notebook_paths():
            content = change(path.read_bytes())
            outcome, file = _update(folder / path.name, content, earlier.get(path.name))
            done[outcome].append(file.relative_to(folder).as_posix())
            shipped[path.name] = version_of(content)
    except OSError as error:
        raise LabkitError(f"Cannot use {error.filename or folder}: {error.strerror}. Name another folder.") from None
    if recorded | shipped != recorded:
        write_atomically(folder / RECORD, json.dumps(recorded | shipped, indent=1).encode())
    reports = []
    for outcome, report in REPORTS.items():
        if names := done[outcome]:
            lessons = f"{len(names)} {'lesson' if len(names) == 1 else 'lessons'}"
            reports.append(report.format(count=lessons, folder=folder, names=", ".join(names)))
    print("\n".join(reports) or f"The lessons in {folder} are up to date.")


def version_of(content: bytes) -> Version:
    content = content.replace(b"\r\n", b"\n")  # as git writes it on Windows
    try:
        cells = [(cell["cell_type"], "".join(cell["source"])) for cell in json.loads(content)["cells"]]
    except (ValueError, LookupError, TypeError):  # no notebook any more, so somebody changed it
        return Version(_digest(content), _digest(content))
    filled = [cell for cell in cells if cell[1].strip()]  # Shift-Enter in the last cell adds an empty one
    return Version(_digest(content), _digest(json.dumps(filled).encode()))


def _update(target: Path, content: bytes, earlier: Version | None) -> tuple[str, Path]:
    """What became of one lesson, as a key of REPORTS or "kept", and the file to tell the learner of."""
    if target.is_symlink():
        return "kept", target
    if not target.exists():
        write_atomically(target, content)
        return "copied", target
    theirs = target.read_bytes()
    found, new = version_of(theirs), version_of(content)
    if earlier and found == earlier != new:
        write_atomically(target, content)
        return "refreshed", target
    if found.cells == new.cells:
        return "kept", target
    if earlier and found.cells == earlier.cells:
        backup = _free_place(target.parent / "earlier" / target.name, theirs)
        backup.parent.mkdir(exist_ok=True)
        write_atomically(backup, theirs)
        write_atomically(target, content)
        return "backed up", backup
    newer = _free_place(target.with_stem(f"{target.stem}_newer"), content)
    if not earlier or earlier.cells != new.cells:  # only once, so that deleting it is a way to say no
        write_atomically(newer, content)
    return ("offered", newer) if newer.exists() else ("kept", target)


def _free_place(path: Path, content: bytes) -> Path:
    """`path`, with a number added if something else is there."""
    places = (path if number == 1 else path.with_stem(f"{path.stem}_{number}") for number in count(1))
    return next(place for place in places if not place.exists() or place.read_bytes() == content)


def _read_record(path: Path) -> dict[str, Version]:
    try:
        return {name: Version(*digests) for name, digests in json.loads(path.read_bytes()).items()}
    except (OSError, ValueError, TypeError, AttributeError):  # without it, a lesson that differs counts as edited
        return {}


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]
