"""The shape that docs/architecture.md promises."""

import ast
import re
import sys
from collections import Counter
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

import labkit
from labkit.textbook.loop import Engine
from tests.conftest import ROOT
from tests.support import modules
from tests.support.modules import MODULES
from tests.support.tiny import tiny, with_prefix

LAYERS = [
    ["errors"],
    ["textbook"],
    ["foundation"],
    ["data", "exercises", "bench"],
    ["plots"],
    ["simulation", "replay"],
    ["teaching"],
    ["widgets"],
    ["debugging"],
    ["own_engine"],
    ["cli"],
]
LEVELS = {package: level for level, packages in enumerate(LAYERS) for package in packages}

UPWARDS = {"labkit.foundation.results.run": {"labkit.replay.page"}}  # only when `Run.replay` is called


def imports(module):
    return modules.imports(module) - UPWARDS.get(module, set())


def test_no_import_goes_round_in_a_circle():
    graph = {module: imports(module) for module in MODULES}
    assert set(TopologicalSorter(graph).static_order()) == set(MODULES)


def test_a_package_imports_only_those_beneath_it_and_the_textbook_imports_none():
    for module in MODULES.keys() - {"labkit", "labkit.__main__"}:
        package = module.split(".")[1]
        used = {name.split(".")[1] for name in imports(module) - {"labkit"}} - {package}
        assert all(LEVELS[other] < LEVELS[package] for other in used), module
        assert not (package == "textbook" and used), module
        assert "labkit" not in imports(module) or package == "cli", module  # through it, anything could be reached


def test_the_readme_gives_the_sizes_of_the_three_parts():
    def lines(folder):
        files = [path for path in (ROOT / folder).rglob("*") if path.suffix in (".py", ".c", ".js")]
        return sum(len(path.read_bytes().splitlines()) for path in files)

    engine, adapter = lines("labkit/textbook"), lines("labkit/foundation")
    stated = re.findall(r"`labkit/\w*/?` \| ([\d,]+) \|", (ROOT / "README.md").read_text(encoding="utf-8"))
    expected = pytest.approx([engine, adapter, lines("labkit") - engine - adapter], rel=0.05)
    assert [int(each.replace(",", "")) for each in stated] == expected


def test_every_file_and_class_that_the_architecture_page_names_exists():
    page = (ROOT / "docs" / "architecture.md").read_text(encoding="utf-8")
    paths = [path.as_posix() for top in ("labkit", "tests", ".ci", "docs") for path in (ROOT / top).rglob("*.py")]
    for name in set(re.findall(r"\w[\w/]*\.py\b", page)) - {"start.py"}:
        assert any(path.endswith(name) for path in paths), name
    source = "".join(path.read_text(encoding="utf-8") for path in MODULES.values())
    classes = re.findall(r"`(\w+)`", " ".join(re.findall(r"(?m)^\| `[^|]+ \| ([^|]*)\| [^|]+\| [^|]+\|$", page)))
    assert len(classes) > 15 and all(re.search(rf"class {name}\b", source) for name in classes)


def test_a_class_name_has_one_meaning():
    # The engine on one page is the textbook's design again, so it has the same words.
    paths = [path for module, path in MODULES.items() if module != "labkit.own_engine.engine"]
    nodes = [node for path in paths for node in ast.walk(ast.parse(path.read_bytes()))]
    names = Counter(node.name for node in nodes if isinstance(node, ast.ClassDef))
    assert [name for name, count in names.items() if count > 1] == []


def test_no_test_file_imports_another():
    for path in ROOT.glob("tests/**/*.py"):
        sources = [node.module for node in ast.walk(ast.parse(path.read_bytes())) if isinstance(node, ast.ImportFrom)]
        assert not any(".test_" in source for source in sources), path


def test_no_text_file_is_read_or_written_in_the_systems_encoding():
    """ruff sees this only where it can tell that the object is a Path."""
    unnamed = []
    for path in [
        *MODULES.values(),
        *ROOT.glob("tests/**/*.py"),
        *ROOT.glob(".ci/*.py"),
        *ROOT.glob("docs/site/*.py"),
        ROOT / "start.py",
    ]:
        for node in ast.walk(ast.parse(path.read_bytes())):
            is_text = isinstance(node, ast.Call) and getattr(node.func, "attr", "") in ("read_text", "write_text")
            if is_text and not any(keyword.arg == "encoding" for keyword in node.keywords):
                unnamed.append(f"{path.name}:{node.lineno}")
    assert not unnamed


def test_a_decode_step_runs_through_the_files_that_the_textbook_names(monkeypatch):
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
    assert names == set(re.findall(r"^ +(\S+\.py) ", labkit.textbook.__doc__, re.MULTILINE))
