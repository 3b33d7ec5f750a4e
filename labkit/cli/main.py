"""The `labkit` command. Nothing here imports torch, so help and typos are answered at once."""

import argparse
import io
import os
import sys
from contextlib import redirect_stderr
from typing import Any, NoReturn

from labkit.cli import bench, colab, download, lab, run
from labkit.cli.output import Forgiving
from labkit.errors import LabkitError, describe, unknown


class Parser(argparse.ArgumentParser):
    """Reports a mistake on one line, with the nearest spelling."""

    def error(self, message: str) -> NoReturn:
        raise LabkitError(f"{message[0].upper()}{message[1:]}. See `{self.prog} --help`.")

    def _check_value(self, action: argparse.Action, value: Any) -> None:
        if action.choices is not None and value not in action.choices:
            raise unknown(action.dest, value, map(str, action.choices))


def main(arguments: list[str] | None = None) -> int:
    with redirect_stderr(Forgiving(sys.stderr)):  # type: ignore[type-var]
        return _main(arguments)


def _main(arguments: list[str] | None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):  # on Windows, output to a file or a pipe is in cp1252
        sys.stdout.reconfigure(errors="backslashreplace")
    parser = Parser(prog="labkit", description="Learn how LLM inference is made fast without changing the answer.")
    verbs = parser.add_subparsers(dest="command", required=True)
    for module in (lab, run, bench, download, colab):
        name, summary = module.__name__.rpartition(".")[2], module.__doc__
        verb = verbs.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        module.add_arguments(verb)
        verb.set_defaults(verb=verb, carry_out=module.main)
    try:
        options, foreign = parser.parse_known_args(arguments)
        if foreign and options.command != "lab":  # `lab` hands them to JupyterLab
            raise unknown("argument", foreign[0].partition("=")[0], options.verb._option_string_actions)
        options.foreign = foreign
        return options.carry_out(options)
    except LabkitError as error:
        print("labkit:", " ".join(str(error).splitlines()), file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # as under `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except OSError as error:  # a full disk, or a name that the system refuses
        print(f"labkit: {describe(error)}", file=sys.stderr)
        return 2
