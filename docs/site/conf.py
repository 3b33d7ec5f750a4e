"""Sphinx's settings."""

from typing import Any

from docutils import nodes
from latex2mathml.converter import convert

project = html_title = "labkit"
extensions = ["myst_parser"]
exclude_patterns = ["extra"]
myst_enable_extensions = ["dollarmath"]
myst_heading_anchors = 4
smartquotes = False  # it would turn an option's -- into a dash

html_theme = "furo"
html_static_path = ["static"]
html_extra_path = ["extra"]
html_css_files = ["site.css"]
html_js_files = [(name, {"defer": "defer"}) for name in ("replay.js", "panel.js", "enlarge.js")]
html_favicon = "static/icon.svg"
html_copy_source = html_show_copyright = html_use_index = False
html_math_renderer = "mathml"  # which browsers draw themselves. MathJax would come from another site


def mathml(node: nodes.Element, display: str) -> str:
    return convert(node.astext(), display=display).replace("\\_", "_")  # which the converter leaves in a text


def inline_formula(writer: Any, node: nodes.math) -> None:
    writer.body.append(mathml(node, "inline"))
    raise nodes.SkipNode


def formula(writer: Any, node: nodes.math_block) -> None:
    writer.body.append(f'<div class="formula">{mathml(node, "block")}</div>')
    raise nodes.SkipNode


def setup(app: Any) -> None:
    app.add_html_math_renderer("mathml", (inline_formula, None), (formula, None))
