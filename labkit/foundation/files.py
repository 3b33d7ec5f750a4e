"""Writing a file so that a failure never leaves half of it, and where labkit keeps its own."""

import os
import uuid
from contextlib import suppress
from pathlib import Path

from labkit.errors import LabkitError


def cache_folder() -> Path:
    """For what can be made again. LABKIT_CACHE names another."""
    import platformdirs  # only CPU kernels need it, and a bare GPU machine may lack it

    folder = Path(os.environ.get("LABKIT_CACHE") or platformdirs.user_cache_dir("labkit"))
    with suppress(OSError):  # whoever then writes to it does without
        folder.mkdir(parents=True, exist_ok=True)
    return folder


def write_atomically(path: Path, content: bytes) -> None:
    path = path.expanduser().resolve()
    unfinished = path.with_name(f".{uuid.uuid4().hex}.part")
    try:
        if path.exists() and not path.is_file():
            raise LabkitError(f"Cannot write {path}: it is not an ordinary file. Give a file name.")
        with unfinished.open("wb") as file:
            file.write(content)
            os.fsync(file.fileno())
        unfinished.replace(path)
    except OSError as error:
        raise LabkitError(f"Cannot write {path}: {error.strerror}. Choose another place.") from None
    finally:
        if unfinished.exists():
            unfinished.unlink()


def notebook_paths() -> list[Path]:
    package = Path(__file__).parents[1]
    for folder in (package / "notebooks", package.parent / "notebooks"):  # in a wheel; in a checkout
        if paths := sorted(folder.glob("[0-9]*.ipynb")):
            return paths
    raise LabkitError("This installation of labkit has no notebooks. Install it again from a clone or a wheel.")
