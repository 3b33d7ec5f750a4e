"""The tables of options in docs/reference.md. `python -m tests.support.reference` writes them."""

import re
from itertools import groupby
from pathlib import Path

from labkit.foundation.options import MODELS_OWN, OPTIONS, Options

PAGE = Path(__file__).parents[2] / "docs" / "reference.md"
TABLES = re.compile(r"(?<=<!-- options -->\n).*(?=<!-- /options -->)", re.DOTALL)


def line(name):
    option, default = OPTIONS[name], getattr(Options, name)
    words = {"None": option.unset, "()": "none", "True": "on", "False": "off", repr(MODELS_OWN): "the model's"}
    choices = "" if option.values.type is bool else ", ".join(f"`{each!r}`" for each in option.values.choices)
    meaning = " ".join(filter(None, [option.line, choices and f"One of {choices}.", option.details]))
    return f"| `{name}`{' †' * option.per_row} | {words.get(repr(default), f'`{default!r}`')} | {meaning} |\n"


def page():
    groups = groupby(OPTIONS, lambda name: OPTIONS[name].group)
    header = "| {} | default | meaning |\n| --- | --- | --- |\n"
    tables = "".join(f"\n{header.format(group.lower())}{''.join(map(line, names))}" for group, names in groups)
    return TABLES.sub(lambda _: tables + "\n", PAGE.read_text(encoding="utf-8"))


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8", newline="\n")
