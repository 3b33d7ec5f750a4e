"""The shape that docs/architecture.md promises."""

import ast
import sys
from graphlib import TopologicalSorter
from pathlib import Path

import labkit
from labkit.textbook.loop import Engine
from tests.conftest import ROOT
from tests.tiny import tiny, with_prefix

MODULES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for path in (ROOT / "labkit").rglob("*.py")
}


def imports(module):
    """Also those inside functions, and those for type checking."""
    found = set()
    for node in ast.walk(ast.parse(MODULES[module].read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            found |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            found |= {
                name if (name := f"{node.module}.{alias.name}") in MODULES else node.module for alias in node.names
            }
    return {name for name in found if name.split(".")[0] == "labkit"}


def test_no_import_goes_round_in_a_circle_or_through_a_moved_name():
    graph = {module: imports(module) for module in MODULES}
    assert set(TopologicalSorter(graph).static_order()) == set(MODULES)


def test_the_textbook_stands_on_four_small_modules_and_nothing_stands_on_the_lab():
    def imported_by(group):
        return set().union(*(imports(module) for module in MODULES if module.startswith(f"labkit.{group}")))

    beneath = {name.removeprefix("labkit.foundation.") for name in imported_by("textbook") if ".textbook" not in name}
    assert beneath == {"clock", "devices", "text", "kernels.attention"}
    assert not any(name.startswith("labkit.lab") for name in imported_by("foundation"))


def test_no_text_file_is_read_or_written_in_the_systems_encoding():
    """ruff sees this only where it can tell that the object is a Path."""
    unnamed = []
    for path in [*MODULES.values(), *ROOT.glob("tests/**/*.py"), *ROOT.glob(".ci/*.py"), ROOT / "start.py"]:
        for node in ast.walk(ast.parse(path.read_bytes())):
            is_text = isinstance(node, ast.Call) and getattr(node.func, "attr", "") in ("read_text", "write_text")
            if is_text and not any(keyword.arg == "encoding" for keyword in node.keywords):
                unnamed.append(f"{path.name}:{node.lineno}")
    assert not unnamed


def test_a_decode_step_runs_through_the_six_files_that_the_textbook_names(monkeypatch):
    step, files = Engine.step, set()

    def traced(self):
        decoding = self.scheduler.running and all(row.decoding for row in self.scheduler.running)
        if decoding and len(self.target.trace) < 4:
            sys.setprofile(lambda frame, *_: files.add(Path(frame.f_code.co_filename)))
        step(self)
        sys.setprofile(None)

    monkeypatch.setattr(Engine, "step", traced)
    labkit.generate(tiny(), with_prefix(8, 2, 5), max_new_tokens=6)
    textbook = ROOT / "labkit" / "textbook"
    names = {path.relative_to(textbook).as_posix() for path in files if textbook in path.parents}
    assert len(names) == 6 and all(f"    {name} " in labkit.textbook.__doc__ for name in names)
