"""Set labkit up in .venv, given only Python, and then use it.

python start.py           open the lessons (further arguments go to `labkit lab`)
python start.py test      run the tests and the notebooks (further arguments go to pytest)
python start.py install   only set up
"""

import hashlib
import os
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent
ENVIRONMENT = ROOT / ".venv"
PYTHON = ENVIRONMENT / ("Scripts/python.exe" if os.name == "nt" else "bin/python")


def python(*arguments: str, **variables: str) -> None:
    if status := subprocess.call([str(PYTHON), *arguments], cwd=ROOT, env={**os.environ, **variables}):
        sys.exit(status)


def install(extras: str) -> None:
    """Does nothing, and needs no network, once these requirements are installed."""
    requirements = [(ROOT / name).read_bytes() for name in ("pyproject.toml", "constraints/tested.txt")]
    stamp = ENVIRONMENT / f"installed-{extras}-{hashlib.sha256(b''.join(requirements) + bytes(ROOT)).hexdigest()[:12]}"
    if stamp.exists():
        return
    print(f"Installing into {ENVIRONMENT}. This takes a few minutes, once.", flush=True)
    venv.create(ENVIRONMENT, with_pip=True)
    python("-m", "pip", "install", "--quiet", "-c", "constraints/tested.txt", "-e", f".[{extras}]")
    stamp.touch()


def main(arguments: list[str]) -> None:
    if sys.version_info < (3, 11):  # noqa: UP036
        sys.exit("labkit needs Python 3.11 or newer.")
    if arguments[:1] in (["-h"], ["--help"]):
        print(__doc__)
    elif arguments[:1] == ["install"]:
        install("lab,test")
    elif arguments[:1] == ["test"]:
        install("lab,test")
        python("-m", "labkit", "download", "--device", "cpu")  # or the notebooks would print download bars
        what = arguments[1:] or ["notebooks", "tests"]
        # Two workers of one thread each: most of the time goes to imports and drawing, which use only one.
        # In the given order, so that the long notebooks start first and the short files fill the end.
        workers = ("-n2", "--dist=loadfile", "--no-loadscope-reorder")
        huge_pages = {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"}  # fewer page faults for large tensors, on Linux
        python("-m", "pytest", *workers, "--nbval", *what, LABKIT_DEVICE="cpu", OMP_NUM_THREADS="1", **huge_pages)
    else:
        install("lab")
        python("-m", "labkit", "lab", *arguments)


if __name__ == "__main__":
    try:
        main(sys.argv[1:])
    except KeyboardInterrupt:
        sys.exit(130)
