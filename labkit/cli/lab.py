"""Copy the lessons into a folder, or refresh those that you have not edited, and open them in JupyterLab."""

import argparse
import os
import signal
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

from labkit.cli.flags import positive
from labkit.errors import LabkitError
from labkit.teaching.notebooks import copy_notebooks, notebook_paths


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", nargs="?", type=Path, default=Path("lessons"), help="default: lessons")
    parser.add_argument("--copy-only", action="store_true", help="do not start JupyterLab")
    parser.add_argument("--port", type=positive)
    parser.epilog = "Other flags, written as --flag or --flag=value, go to JupyterLab."


def main(options: argparse.Namespace) -> int:
    if not options.copy_only and not find_spec("jupyterlab"):
        raise LabkitError("JupyterLab is not installed. Run `python -m pip install jupyterlab`.")
    copy_notebooks(options.folder)
    if options.copy_only:
        return 0
    first = f"--LabApp.default_url=/lab/tree/{notebook_paths()[0].name}"
    command = [sys.executable, "-m", "jupyterlab", first, *options.foreign]
    if options.port:
        command.append(f"--port={options.port}")
    if hasattr(os, "geteuid") and os.geteuid() == 0:  # in a container; the token is still required
        command.append("--allow-root")
    if os.name != "posix":
        signal.signal(signal.SIGINT, lambda *_: None)  # Ctrl-C is JupyterLab's to answer
        return subprocess.call(command, cwd=options.folder)
    sys.stdout.flush()
    os.chdir(options.folder)
    os.execv(sys.executable, command)  # JupyterLab then handles Ctrl-C in its own way
