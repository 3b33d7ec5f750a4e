"""The playground's models and prompts, and the Python that would load them again."""

import gc
import re
import weakref
from collections.abc import Callable
from pathlib import Path
from pprint import pformat
from typing import Any, NamedTuple

import ipywidgets as ui
import torch

from labkit.data import builtin
from labkit.data.files import read_options, task_of
from labkit.data.sources import parse_table, read_table
from labkit.data.tables import FLAG_TYPES, Table
from labkit.data.task import Task
from labkit.errors import LabkitError
from labkit.foundation.files import existing_path, whole_path
from labkit.foundation.models.loading import DTYPES, load
from labkit.foundation.models.model import Model
from labkit.foundation.models.names import CPU_MODEL
from labkit.foundation.quantization.convert import quantize
from labkit.widgets.controls import Upload, control, flow


class ModelPicker:
    """The model and the draft model are loaded when they are needed, and never two of a kind at once."""

    def __init__(self, model: Model, say: Callable[[str], None]) -> None:
        self.say, self.error = say, ui.HTML()
        self.name, self.draft_name = control("model", ""), control("draft model", CPU_MODEL)
        self.name.placeholder = "a Hub name or a folder"
        self.dtype = control("dtype", list(dict.fromkeys([*DTYPES, dtype_of(model)])))
        self.bits = control("weights", {"as loaded": None} | {f"{bits} bits": bits for bits in (8, 4, 3, 2)})
        self.small: dict[object, Model] = {}  # the last quantized copy, by what it was made from
        self.drafts: dict[str, Model] = {}
        # The caller's own model may have been edited, so it is used again for as long as they keep it.
        self.model: Model | None = model
        self.loaded = self.given = str(model.hf.name_or_path), dtype_of(model)
        self.name.value, self.dtype.value = self.loaded
        self.given_model = weakref.ref(model)
        self.irreplaceable = None if self.given[0] else model  # without a name it could not be loaded again

    @property
    def wanted(self) -> tuple[str, str]:
        return self.name.value.strip(), self.dtype.value

    def current(self) -> Model:
        """The one that the controls name."""
        wanted = self.wanted
        if self.model is None or wanted != self.loaded:
            own = self.given_model() if wanted == self.given else None
            _require_name(own or wanted[0], "model")
            self.model, self.small, self.drafts = None, {}, {}
            _free()
            self.model, self.loaded = own or self._load(wanted[0]), wanted
        return self.model

    def quantized(self) -> Model:
        """The current one, with its weights as that control asks."""
        model, bits = self.current(), self.bits.value
        if bits is None:
            return model
        model.derived.check(model.hf)
        if (key := (model.derived.fingerprint, bits)) not in self.small:
            self.say(f"Rounding the weights to {bits} bits.")
            self.small = {}
            self.small = {key: quantize(model, bits)}
        return self.small[key]

    def draft(self) -> Model:
        name = self.draft_name.value.strip()
        if name not in self.drafts:
            _require_name(name, "draft model")
            self.drafts = {}
            _free()
            self.drafts = {name: self._load(name)}
        return self.drafts[name]

    def _load(self, name: str) -> Model:
        self.say(f"Loading {name}. The first time, it is downloaded.")
        return load(name, dtype=self.dtype.value)


def dtype_of(model: Model) -> str:
    return str(model.dtype).removeprefix("torch.")


def loading_code(model: Model) -> str:
    """Python that loads it again, from any folder."""
    name = str(model.hf.name_or_path)
    place = str(Path(name).resolve()) if Path(name).is_dir() else name
    code = f"labkit.load({place!r}, dtype={dtype_of(model)!r})" if name else "model"
    if rounding := model.quantization:
        code = f"labkit.quantize({code}, bits={rounding.bits}, group_size={rounding.group_size!r})"
    return code if name else f"{code}  # your own: it has no name to load it by"


def _require_name(name: object, what: str) -> None:
    if not name:
        raise LabkitError(f"Type the Hub name or the folder of a {what} first.")


def _free() -> None:
    gc.collect()
    if torch.cuda.is_available():
        torch.cuda.empty_cache()
    elif torch.backends.mps.is_available():
        torch.mps.empty_cache()


BUILT_IN = {"stock questions": "stock_questions", "uneven requests": "uneven_requests", "code edits": "code_edits"}
TYPED_TOKENS = 16
GUESSED: dict[str, str | None] = {"by the column's name": None}
TYPED, UPLOADED, NAMED = "typed", "an uploaded file", "a path or a Hub data set"


class Picked(NamedTuple):
    task: Task
    code: str  # lines of Python that set `task` to the same
    label: str  # short, for a table
    description: str
    as_chats: bool


class PromptPicker:
    def __init__(self) -> None:
        self.source = control("prompts", [*BUILT_IN, TYPED, UPLOADED, NAMED])
        self.rows, self.chat = control("at most", [8, 2, 32, 128, 1024]), control("as chats", False)
        self.typed = ui.Textarea("The capital of France is\nOne, two,", placeholder="one prompt a line", rows=2)
        self.typed.continuous_update, self.typed.layout.width = False, "560px"
        self.upload, self.answers = Upload(), control("answers", GUESSED)
        self.chat_was_chosen = False
        self.chat.observe(lambda _: setattr(self, "chat_was_chosen", True), "value")
        self.path = control("from", "")
        self.path.placeholder = "prompts.csv, or hf:owner/name"
        self.flags = control("reading", "")
        self.flags.placeholder = "if asked: --prompt-column question"
        self.controls = {"prompts": self.source, "rows": self.rows, "chat": self.chat}
        self.extras, self.error = flow([]), ui.HTML()
        self.source.observe(lambda _: self._show_extras(), "value")
        self.box = ui.VBox([self.extras, self.error])

    def read(self, model: Model) -> Picked:
        source, rows = self.source.value, self.rows.value
        if source in BUILT_IN:
            whole = task = getattr(builtin, BUILT_IN[source])(rows)
            code = f"from labkit.data import builtin\n\ntask = builtin.{BUILT_IN[source]}({rows})"
        else:
            whole, reading = self._own()
            self._settle_chat(whole, model)
            task = whole.take(rows).as_chats() if self.chat.value else whole.take(rows)
            code = f"\ntask = {reading}.take({rows}){'.as_chats()' * self.chat.value}" if reading else _written(task)
        is_chat = source not in BUILT_IN and self.chat.value
        if len(task) == len(whole):
            return Picked(task, code, f"{task.name} ({len(task):,})", task.describe(), is_chat)
        part = f"the first {len(task):,} of {len(whole):,}"
        return Picked(task, code, f"{task.name} ({part})", f'{whole.describe()}. Ran {part}: see "at most".', is_chat)

    def _settle_chat(self, task: Task, model: Model) -> None:
        """Given a bare question, a model that was tuned on chats often says nothing."""
        has_template = bool(getattr(model.tokenizer, "chat_template", None))
        if not self.chat_was_chosen:
            questions = sum(isinstance(prompt, str) and prompt.rstrip().endswith("?") for prompt in task.prompts)
            self.chat.value = has_template and questions > len(task) / 2
            self.chat_was_chosen = False  # not by the learner
        if self.chat.value and not has_template:
            raise LabkitError(f'{model.name} has no chat template. Untick "as chats".')

    def _own(self) -> tuple[Task, str | None]:
        """All the learner's prompts, and the call that reads them again if they are in a file that stays."""
        if self.source.value == TYPED:
            prompts = [line for line in self.typed.value.splitlines() if line.strip()]
            if not prompts:
                raise LabkitError("There are no prompts. Type one on each line.")
            return Task("Typed prompts", prompts, max_new_tokens=TYPED_TOKENS), None
        options = self._reading_options()
        if self.source.value == UPLOADED:
            if not (file := self.upload.file):
                raise LabkitError(f'No file has arrived. Press Upload, or choose "{NAMED}".')
            return self._task(parse_table(file[0], bytes(file[1]), read_options(options)), options), None
        name = self.path.value.strip()
        if not name:
            raise LabkitError("Type a file's path, or hf:owner/name, first.")
        task = self._task(read_table(name, read_options(options)), options)
        place = name if name.startswith("hf:") else str(whole_path(existing_path(name)))
        return task, f"labkit.read_prompts({place!r}{''.join(f', {k}={v!r}' for k, v in options.items())})"

    def _task(self, table: Table, options: dict[str, Any]) -> Task:
        """The menu of answers gets the table's columns, and `options` the one that is chosen."""
        chosen, menu = self.answers.value, GUESSED | {"(none)": ""} | {f"in {name}": name for name in table.columns}
        self.answers.options = list(menu.items())
        self.answers.value = chosen if chosen in menu.values() else None
        if self.answers.value is not None:
            options["answer_column"] = chosen
        return task_of(table, read_options(options))

    def _show_extras(self) -> None:
        reading = [self.flags, self.answers]
        extras = {TYPED: [self.typed], UPLOADED: [self.upload.box, *reading], NAMED: [self.path, *reading]}
        self.extras.children = [*extras[self.source.value], self.chat] if self.source.value in extras else []
        self.error.value = ""

    def _reading_options(self) -> dict[str, Any]:
        """The reader's messages name flags, so this box takes flags."""
        options: dict[str, Any] = {}
        for flag in f" {self.flags.value}".split(" --")[1:]:
            name, value = re.split(r"[ =]|$", flag.strip(), maxsplit=1)
            name, value = name.replace("-", "_"), value.strip().strip("\"'")
            kind = FLAG_TYPES.get(name)
            options[name] = kind is bool or (int(value) if kind is int and value.isdecimal() else value)
        if self.flags.value.strip() and not options:
            raise LabkitError("The reading box takes flags, such as --prompt-column question.")
        return options


def _written(task: Task) -> str:
    """An upload is never on disk, so the code holds the prompts themselves."""
    lines = ["from labkit.data.task import Task", "", f"prompts = {pformat(task.prompts, width=110, sort_dicts=False)}"]
    if task.answers:
        lines.append(f"answers = {pformat(task.answers, width=110, compact=True)}")
    return "\n".join([*lines, f"task = Task({task.name!r}, prompts{', answers' if task.answers else ''})"])
