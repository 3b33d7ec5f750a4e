"""Writing a file so that a failure never leaves half of it, and where labkit keeps its own."""

import os
import stat
import tempfile
import uuid
from contextlib import suppress
from functools import cache, partial
from itertools import count
from pathlib import Path

from labkit.errors import LabkitError


@cache
def _stand_in_folder() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="labkit-")


def cache_folder() -> Path:
    """For what can be made again. LABKIT_CACHE names another. If it cannot be written, one for this process serves."""
    import platformdirs  # only CPU kernels need it, and a bare GPU machine may lack it

    folder = whole_path(os.environ.get("LABKIT_CACHE") or platformdirs.user_cache_dir("labkit"))
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError:
        with suppress(OSError):  # whoever then writes to it does without
            return Path(_stand_in_folder().name)
    return folder


def whole_path(name: str | os.PathLike[str]) -> Path:
    """Unlike pathlib, this leaves an unknown ~user as it is, and takes a name of any length."""
    if "\0" in str(name):
        raise LabkitError(f"{str(name)!r:.200} is not a file's name: it holds a null character.")
    return Path(os.path.realpath(os.path.expanduser(name)))


def existing_path(name: str | os.PathLike[str]) -> Path:
    """Of a file to read. A pasted name often brings spaces or quotes with it, which count only if that file exists."""
    as_given = os.path.expanduser(name)
    bare = os.path.expanduser(str(name).strip().strip("\"'"))
    return Path(bare if os.path.exists(bare) and not os.path.exists(as_given) else as_given)


def write_atomically(path: Path, content: bytes) -> None:
    """A file that is there already keeps its mode."""
    path = whole_path(path)
    unfinished = path.parent / f".{uuid.uuid4().hex}.part"
    try:
        if path.exists() and not path.is_file():
            raise LabkitError(f"Cannot write {path}: it is not an ordinary file. Give a file name.")
        mode = stat.S_IMODE(path.stat().st_mode) if path.exists() else None
        with open(unfinished, "xb", opener=partial(os.open, mode=0o666 if mode is None else 0o600)) as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        if mode is not None:
            unfinished.chmod(mode)
        unfinished.replace(path)
    except OSError as error:
        raise LabkitError(f"Cannot write {str(path):.200}: {error.strerror}. Choose another place.") from None
    finally:
        with suppress(OSError):
            unfinished.unlink()


def notebook_paths() -> list[Path]:
    package = Path(__file__).parents[1]
    for folder in (package / "notebooks", package.parent / "notebooks"):  # in a wheel; in a checkout
        if paths := sorted(folder.glob("[0-9]*.ipynb")):
            return paths
    raise LabkitError("This installation of labkit has no notebooks. Install it again from a clone or a wheel.")


def free_place(path: Path, content: bytes) -> Path:
    """`path`, with a number added if something else is there."""
    places = (path if number == 1 else path.with_stem(f"{path.stem}_{number}") for number in count(1))
    return next(place for place in places if not os.path.lexists(place) or _holds(place, content))


def _holds(path: Path, content: bytes) -> bool:
    return path.is_file() and path.read_bytes() == content
