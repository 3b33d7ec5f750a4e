"""Functions that a lesson defines in its own cells."""

import ast
import json

from tests.conftest import ROOT


def defined_in(lesson, name, **variables):
    """`variables` stand in for those of the cells above it."""
    cells = json.loads((ROOT / "notebooks" / lesson).read_bytes())["cells"]
    (cell,) = [source for cell in cells if f"def {name}(" in (source := "".join(cell["source"]))]
    function = next(node for node in ast.parse(cell).body if getattr(node, "name", None) == name)
    exec(ast.unparse(function), variables)
    return variables[name]
