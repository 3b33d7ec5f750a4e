"""Set labkit up in .venv, given only Python, and then use it.

python start.py           open the lessons (further arguments go to `labkit lab`)
python start.py test      run the tests and the notebooks (further arguments go to pytest)
python start.py site      build the course as a web site, in build/site or a given folder, without torch
python start.py install   only set up
"""

# An old Python must get far enough to say that it is too old, so this file keeps to old syntax.

import hashlib
import os
import platform
import re
import shutil
import signal
import subprocess
import sys
import sysconfig
from pathlib import Path

ROOT = Path(__file__).resolve().parent
ENVIRONMENT = ROOT / ".venv"
PYTHON = ENVIRONMENT / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
PROJECT, TESTED = ROOT / "pyproject.toml", ROOT / "constraints" / "tested.txt"


def python(*arguments: str, **variables: str) -> None:
    # Ctrl-C reaches the child too, and is its to answer: JupyterLab asks whether to shut down.
    before = signal.signal(signal.SIGINT, lambda *_: None)
    try:
        status = subprocess.call([str(PYTHON), *arguments], cwd=ROOT, env={**os.environ, **variables})
    finally:
        signal.signal(signal.SIGINT, before)
    if status:
        sys.exit(status if status > 0 else 128 - status)


def pip(*arguments: str, **how: object) -> subprocess.CompletedProcess:
    return subprocess.run([str(PYTHON), "-m", "pip", "--disable-pip-version-check", *arguments], cwd=ROOT, **how)


def requirements_digest() -> str:
    return hashlib.sha256(PROJECT.read_bytes() + TESTED.read_bytes() + bytes(ROOT)).hexdigest()[:12]


def install_site_tools() -> None:
    """Only the extra's own packages: the site is made from saved files, so it needs none of labkit's."""
    digest = requirements_digest()
    if PYTHON.exists() and any(ENVIRONMENT.glob(f"installed-*site-{digest}")):
        return
    print(f"Installing Sphinx into {ENVIRONMENT}, once.", flush=True)
    make_environment()
    tools = re.findall(r'"(.+?)"', re.findall(r"(?m)^site = (.*)", PROJECT.read_text(encoding="utf-8"))[0])
    if pip("install", "--quiet", "-c", "constraints/tested.txt", *tools).returncode:
        sys.exit("pip failed, for the reason above. Check the network and the disk.")
    (ENVIRONMENT / f"installed-site-{digest}").touch()


def install(extras: str) -> None:
    """Does nothing, and needs no network, once these requirements are installed."""
    digest = requirements_digest()
    if PYTHON.exists() and any(ENVIRONMENT.glob(f"installed-{extras}*-{digest}")):
        return
    print(f"Installing into {ENVIRONMENT}. This takes a few minutes, once.", flush=True)
    fresh = not ENVIRONMENT.exists()
    try:
        print("1 of 3: making a virtual environment", flush=True)
        make_environment()
        torch = installed_cuda_torch() or choose_torch(offered("torch"))
    except SystemExit:
        if fresh:  # or the next try, with another Python, would find this one
            shutil.rmtree(ENVIRONMENT, ignore_errors=True)
        raise
    install_with(torch, extras)
    (ENVIRONMENT / f"installed-{extras}-{digest}").touch()
    if os.name == "nt" and shutil.which("nvidia-smi") and not installed_cuda_torch():
        print("This torch uses only the CPU. For your NVIDIA card, see 'CUDA on Windows' in docs/install.md.")


def make_environment() -> None:
    if PYTHON.exists() and pip("--version", capture_output=True).returncode == 0:
        return
    made = subprocess.run([sys.executable, "-m", "venv", str(ENVIRONMENT)], capture_output=True, text=True)
    if "ensurepip" in made.stdout + made.stderr:
        sys.exit("This Python cannot put pip in a virtual environment. On Debian or Ubuntu, install python3-venv.")
    if made.returncode:
        sys.exit(f"Cannot make {ENVIRONMENT} ({' '.join(made.stderr.split())}). Delete it, or use another folder.")
    # The pip that comes with an older Python is slow to choose versions. If this fails, that one will do.
    pip("install", "--upgrade", "--no-compile", "--retries=0", "pip", capture_output=True)


def offered(package: str) -> "list[str]":
    """The versions that have a wheel for this Python on this system."""
    listing = pip("index", "versions", package, "--only-binary=:all:", "--retries=1", capture_output=True, text=True)
    found = re.search(r"^Available versions: (.*)", listing.stdout, re.MULTILINE)
    return [version.partition("+")[0] for version in found[1].split(", ")] if found else []


def installed_cuda_torch() -> "str | None":
    """One that the user put here from PyTorch's own index is not replaced."""
    packages = "Lib/site-packages" if os.name == "nt" else "lib/*/site-packages"
    folders = ENVIRONMENT.glob(f"{packages}/torch-*+cu*.dist-info")
    return next(filter(is_supported, (re.split("[-+]", folder.name)[1] for folder in folders)), None)


def numbers(version: str) -> "list[int]":
    return [int(number) for number in re.findall(r"\d+", version)]


def is_supported(torch: str) -> bool:
    lowest, too_high = re.findall(r'"torch>=([\d.]+),<([\d.]+)"', PROJECT.read_text(encoding="utf-8"))[0]
    return numbers(lowest) <= numbers(torch) < numbers(too_high)


def choose_torch(versions: "list[str]") -> str:
    """The tested version if there is one for this machine, else the nearest below it, else the nearest above."""
    tested = re.findall(r"^torch==(.*)", TESTED.read_text(encoding="utf-8"), re.MULTILINE)[0]
    supported = sorted(filter(is_supported, versions), key=numbers)
    if not supported:
        if not versions and not offered("pip"):
            sys.exit("pip cannot reach its package index. Check the network or your proxy, and run this again.")
        sys.exit(why_no_torch(sysconfig.get_platform(), platform.machine().lower()))
    chosen = next((version for version in reversed(supported) if numbers(version) <= numbers(tested)), supported[0])
    print(f"2 of 3: chose torch {chosen}" + ("" if chosen == tested else f", as {tested} is not made for this machine"))
    return chosen


def why_no_torch(system: str, processor: str) -> str:
    if system.startswith("macosx") and processor == "x86_64":
        return "No supported torch exists for Intel Macs. Use Colab, or on Apple silicon an arm64 Python."
    if system in ("win-arm64", "win32"):
        return f"No supported torch exists for a {system} Python. Install the 64-bit (x64) one, or use WSL or Colab."
    version = platform.python_version()
    way_out = "Run this with Python 3.13" if numbers(version) >= [3, 14] else "Use Colab (docs/install.md)"
    return f"No supported torch exists for Python {version} on {system}. {way_out}."


def attempts(torch: str) -> "list[str]":
    """Constraints: first the tested versions, and then any, since a new Python has no wheels of older releases."""
    return [re.sub(r"(?m)^torch==.*", f"torch=={torch}", TESTED.read_text(encoding="utf-8")), f"torch=={torch}\n"]


def install_with(torch: str, extras: str) -> None:
    print("3 of 3: downloading and installing the packages", flush=True)
    constraints = ENVIRONMENT / "constraints.txt"
    # Compiling every module takes longer than the rest together. Python compiles those that are used.
    flags = ["--only-binary=:all:", "--compile" if sys.dont_write_bytecode else "--no-compile"]
    for number, attempt in enumerate(attempts(torch)):
        if number:
            print("The tested versions did not install. Trying any that labkit supports.", flush=True)
        constraints.write_text(attempt, encoding="utf-8")
        if pip("install", *flags, "-c", ".venv/constraints.txt", "-e", f".[{extras}]").returncode == 0:
            return
    sys.exit(
        "pip failed, for the reason above. Check the network and the disk; "
        "if a package is missing for this Python, delete .venv and run this with Python 3.13."
    )


def main(arguments: "list[str]") -> None:
    if sys.version_info < (3, 11):  # noqa: UP036
        sys.exit(
            f"labkit needs Python 3.11 or newer, and this is {platform.python_version()}. Get one from python.org."
        )
    if arguments[:1] in (["-h"], ["--help"]):
        print(__doc__)
    elif arguments[:1] == ["install"]:
        install("lab,test,site")
    elif arguments[:1] == ["site"]:
        if len(arguments) > 2 or arguments[-1].startswith("-"):
            sys.exit("Give at most a folder: python start.py site [FOLDER]")
        install_site_tools()
        python("-m", "docs.site.build", os.path.abspath(arguments[1] if arguments[1:] else ROOT / "build" / "site"))
    elif arguments[:1] == ["test"]:
        install("lab,test,site")
        what = arguments[1:] or ["notebooks", "tests"]
        if what != ["tests/engine"]:  # those need only tiny random models
            python("-m", "labkit", "download", "--device", "cpu")  # or the notebooks would print download bars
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
