"""The playground's model and draft model: loaded when they are needed, and never two of a kind at once."""

import gc
import weakref
from collections.abc import Callable
from pathlib import Path

import ipywidgets as ui
import torch

from labkit.errors import LabkitError
from labkit.foundation.models.loading import load
from labkit.foundation.models.model import Model
from labkit.foundation.models.names import CPU_MODEL
from labkit.foundation.models.placing import DTYPES
from labkit.widgets.controls import control


class ModelPicker:
    def __init__(self, model: Model, say: Callable[[str], None]) -> None:
        self.say, self.error = say, ui.HTML()
        self.name, self.draft_name = control("model", ""), control("draft model", CPU_MODEL)
        self.name.placeholder = "a Hub name or a folder"
        self.dtype = control("dtype", list(dict.fromkeys([*DTYPES, dtype_of(model)])))
        self.drafts: dict[str, Model] = {}
        self.adopt(model)

    def adopt(self, model: Model) -> None:
        """The caller's own model may have been edited, so it is used again for as long as they keep it."""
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
            self.model, self.drafts = None, {}
            _free()
            self.model, self.loaded = own or self._load(wanted[0]), wanted
        return self.model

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
    if not name:
        return "model  # your own: it has no name to load it by"
    place = str(Path(name).resolve()) if Path(name).is_dir() else name
    return f"labkit.load({place!r}, dtype={dtype_of(model)!r})"


def _require_name(name: object, what: str) -> None:
    if not name:
        raise LabkitError(f"Type the Hub name or the folder of a {what} first.")


def _free() -> None:
    gc.collect()
    if torch.cuda.is_available():
        torch.cuda.empty_cache()
    elif torch.backends.mps.is_available():
        torch.mps.empty_cache()
