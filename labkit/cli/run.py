"""Run a model on a file of prompts. Results go to standard output or a file, and progress to standard error."""

import argparse
import os
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import fields
from pathlib import Path
from typing import Any

from tqdm import tqdm

import labkit
from labkit.cli.flags import add_device_flags
from labkit.cli.output import deliver
from labkit.data.files import SENTENCE_TOKENS
from labkit.data.tables import ReadOptions
from labkit.data.task import Task
from labkit.errors import LabkitError
from labkit.foundation.files import existing_path, whole_path
from labkit.foundation.models.hub import check_reachable
from labkit.foundation.option_values import SWITCH
from labkit.foundation.options import OPTIONS, parse

ENGINE_FLAGS = {name: option for name, option in OPTIONS.items() if option.values.type}
LONGEST_NAME = 255
READER_FLAGS = [field.name for field in fields(ReadOptions)]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a Hub name or a folder")
    parser.add_argument("file", metavar="FILE", help="TXT, CSV, TSV, JSON, JSON Lines, Parquet, xlsx, or hf:owner/name")
    parser.add_argument("-o", "--output", type=Path, help="a .csv or .jsonl file (default: JSON Lines, printed)")
    parser.add_argument("--save", type=Path, help="also save the whole run, with its trace, as JSON")
    parser.add_argument("--chat", action="store_true", help="send each text prompt as a user's message")
    parser.add_argument("--draft", help="'lookup', or a draft model's name or folder")
    parser.add_argument("--attention", choices=("eager", "sdpa", "flash_attention_2"))
    parser.add_argument("--trust-remote-code", action="store_true", help="run the code in the model's repository")
    add_device_flags(parser)
    reader = parser.add_argument_group("reading the file (docs/data.md)")
    for name in READER_FLAGS:
        if name == "skip_empty":
            reader.add_argument(_flag(name), action="store_true")
        else:
            reader.add_argument(_flag(name), type=int if name in ("header_row", "max_megabytes") else str)
    engine = parser.add_argument_group("the options of labkit.generate (docs/reference.md)")
    for name, option in ENGINE_FLAGS.items():
        how: dict[str, Any] = {
            "type": option.values.type,
            "choices": option.values.choices or None,
            "help": option.line,
        }
        if option.values is SWITCH:
            how = {"action": argparse.BooleanOptionalAction, "help": option.line}
        elif name == "stop":
            how = {"action": "append", "type": _unescape, "help": r"May be repeated; \n and \t are understood."}
        elif name == "eos_token_id":
            how |= {"action": "append", "help": "May be repeated."}
        engine.add_argument(_flag(name), **how)


def main(arguments: argparse.Namespace) -> int:
    given = vars(arguments)
    options = {name: given[name] for name in ENGINE_FLAGS if given[name] is not None}
    parse(options | {"draft": "lookup" if arguments.draft else None})
    output, save = _outputs(arguments)
    task = labkit.read_prompts(arguments.file, **{name: given[name] for name in READER_FLAGS})
    for name in {arguments.model, arguments.draft} - {None, "lookup"}:
        check_reachable(os.path.expanduser(name))  # before torch is imported, which takes seconds
    print(task.describe(), file=sys.stderr)

    loading = {name: given[name] for name in ("device", "dtype", "attention", "trust_remote_code")}
    model = labkit.load(arguments.model, **loading)
    if arguments.draft:
        options["draft"] = "lookup" if arguments.draft == "lookup" else labkit.load(arguments.draft, **loading)
    prompts = task.as_chats().prompts if arguments.chat else task.prompts
    if task.max_new_tokens > SENTENCE_TOKENS:  # the file's answers show that replies will be long
        options.setdefault("max_new_tokens", task.max_new_tokens)
    stops = Stops()
    with stops.heard():
        with tqdm(total=len(task), unit="row", delay=1) as bar:
            run = labkit.generate(model, prompts, on_progress=lambda done, _: bar.update(done - bar.n), **options)
            stops.writing = True
        rows = results(task, run)
        placed = deliver(rows, output, run, save)
    print(f"{run} in {run.seconds:.1f} s", *run.notes, sep="\n", file=sys.stderr)
    if task.answers:
        print(f"Accuracy: {task.score(run)}", file=sys.stderr)
    if run.interrupted:
        return 128 + (stops.received or signal.SIGINT)
    return 0 if placed else 2


def results(task: Task, run: "labkit.Run") -> list[dict[str, Any]]:
    columns: dict[str, Any] = {"prompt": task.prompts, "text": run.texts, "finish_reason": run.finish_reasons}
    if task.answers:
        marks = task.marks(run)
        columns["answer"] = task.answers
        columns |= {name: [getattr(mark, name) for mark in marks] for name in ("expected", "got", "correct")}
    columns |= {"token_ids": run.token_ids}
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def _outputs(arguments: argparse.Namespace) -> list[Path | None]:
    """The whole paths of --output and --save. Checked before the run, so that no results are lost to a typo."""
    paths = [path and whole_path(path) for path in (arguments.output, arguments.save)]
    taken = {whole_path(existing_path(arguments.file))}
    for path in filter(None, paths):
        if path in taken:
            raise LabkitError(f"{path.name} is named twice, and would be overwritten. Choose another name.")
        if os.path.isdir(path) or not os.path.isdir(path.parent) or not os.access(path.parent, os.W_OK):
            raise LabkitError(
                f"Cannot write {path!s:.200}. Give a file name in a folder that exists and can be written."
            )
        if len(os.fsencode(path.name)) > LONGEST_NAME:
            raise LabkitError(
                f"A file's name may have {LONGEST_NAME} bytes, and {path.name[:40]}… has more. Shorten it."
            )
        taken.add(path)
    if arguments.output and arguments.output.suffix.lower() not in (".csv", ".jsonl"):
        raise LabkitError("--output must end in .csv or .jsonl. For the whole run as JSON, use --save.")
    return paths


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _unescape(text: str) -> str:
    return text.replace(r"\n", "\n").replace(r"\t", "\t")


STOPS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, name)]


class Stops:
    """A request to stop, from Ctrl-C, `kill` or a closed terminal, interrupts the run once and the writing never."""

    def __init__(self) -> None:
        self.received: int | None = None
        self.writing = False

    @contextmanager
    def heard(self) -> Iterator[None]:
        listening = [number for number in STOPS if signal.getsignal(number) != signal.SIG_IGN]  # as under nohup
        before = {number: signal.signal(number, self._stop) for number in listening}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)

    def _stop(self, number: int, frame: Any) -> None:
        first = self.received is None
        self.received = self.received or number
        if not self.writing and (first or number == signal.SIGINT):  # a person may have to insist
            raise KeyboardInterrupt
