"""Build the site from the saved notebooks and the docs: `python start.py site [FOLDER]`. It needs no model."""

import posixpath
import re
import shutil
import sys
import tempfile
from pathlib import Path

from sphinx.cmd.build import build_main

from docs.site.lessons import FENCE, Lesson, image, raw
from labkit.foundation.files import notebook_paths
from labkit.replay.element import element, script

HERE = Path(__file__).parent
ROOT = HERE.parents[1]
MARK = "_static/replay.js"  # by which an earlier site is known
LINK = re.compile(r"(?<!!)(\[[^\]]*\]\()(?!https?:)([\w./-]*)(#[\w-]+)?\)")
ON_THE_FIRST_PAGE = ("14_speculative_decoding", 1)  # a lesson, and which of its replays


def read(name: str) -> str:
    return (ROOT / name).read_text(encoding="utf-8")


def page_of(name: str) -> str:
    """The page that stands for a file of the repository."""
    return re.sub(r"\.(md|ipynb)$", "", name) + ".md"


def with_page_links(markdown: str) -> str:
    """Jupyter keeps the capitals of a heading's anchor, and Sphinx does not."""
    return LINK.sub(lambda link: f"{link[1]}{link[2] and page_of(link[2])}{(link[3] or '').lower()})", markdown)


def linked_files(name: str, markdown: str) -> list[str]:
    return [posixpath.normpath(posixpath.join(posixpath.dirname(name), link[2])) for link in LINK.finditer(markdown)]


def contents(caption: str, names: list[str]) -> str:
    entries = "".join(f"/{page_of(name)}\n" for name in names)
    return f"\n\n```{{toctree}}\n:caption: {caption}\n:hidden:\n\n{entries}```\n"


def source_pages(pages: dict[str, str]) -> dict[str, str]:
    """The whole engine, and any other file that a page links to."""
    linked = {file for name, markdown in pages.items() for file in linked_files(name, markdown)}
    engine = {path.relative_to(ROOT).as_posix() for path in (ROOT / "labkit" / "textbook").rglob("*.py")}
    names = sorted(name for name in linked | engine if name.endswith(".py"))
    listing = "".join(f"- [`{name}`]({name})\n" for name in names)
    orphan = "---\norphan: true\nnosearch: true\n---\n"
    return {
        "source.md": f"# The source\n\nStart at [the textbook's map](labkit/textbook/__init__.py).\n\n{listing}"
    } | {name: f"{orphan}# `{name}`\n\n{FENCE}python\n{read(name)}{FENCE}\n" for name in names}


def first_page(lessons: dict[str, Lesson], manual: list[str]) -> str:
    """The README's table says which lessons form a part."""
    table = re.search(r"(?m)^\| part \| lessons \|\n(\|.*\n)+", read("README.md"))
    assert table
    lesson, number = ON_THE_FIRST_PAGE
    data, still = lessons[lesson].replays[number]
    page = read("docs/site/index.md").format(replay=raw(element(data, image(still, up=""))), course=table[0])
    page += contents("Begin", ["notebooks/00_start_here.ipynb"])
    for line in table[0].splitlines()[2:]:
        page += contents(line.split("|")[1].strip(), linked_files("README.md", line))
    return page + contents("The manual", [*manual, "source.md"])


def stage(folder: Path) -> None:
    """Write what Sphinx reads. What lies in `extra` is copied to the site as it is."""
    lessons = {path.stem: Lesson(path) for path in notebook_paths()}
    docs_table = read("README.md").partition("## Docs")[2]
    manual = ["README.md", *linked_files("README.md", docs_table)]
    pages = {name: read(name) for name in manual}
    pages |= {f"notebooks/{lesson.path.name}": lesson.markdown for lesson in lessons.values()}
    pages["index.md"] = first_page(lessons, manual)
    pages |= source_pages(pages)
    files = {
        page_of(name): (text if name.endswith(".py") else with_page_links(text)).encode()
        for name, text in pages.items()
    }
    files |= {
        f"docs/{path.name}": path.read_bytes() for path in HERE.parent.iterdir() if path.suffix in (".png", ".gif")
    }
    files |= {f"static/{path.name}": path.read_bytes() for path in (HERE / "static").iterdir()}
    files |= {"static/replay.js": script().encode(), "conf.py": (HERE / "conf.py").read_bytes()}
    for lesson in lessons.values():
        files[f"extra/notebooks/{lesson.path.name}"] = lesson.path.read_bytes()
        files |= {f"extra/pictures/{name}": content for name, content in lesson.pictures.items()}
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)


def build(site: Path) -> None:
    """An earlier site is replaced once the new one is whole. A broken link is an error."""
    if site.exists() and not (site / MARK).exists() and (site.is_file() or any(site.iterdir())):
        raise SystemExit(f"{site} holds something other than a site. Give an empty or a new folder.")
    with tempfile.TemporaryDirectory() as temporary:
        source, built = Path(temporary, "source"), Path(temporary, "built")
        stage(source)
        if build_main([str(source), str(built), "--quiet", "--fail-on-warning", "-d", f"{temporary}/trees"]):
            raise SystemExit("The site was not built, for the reasons above.")
        for own in (site / "pictures", site / "notebooks"):  # their files' names change. Any other file stays
            shutil.rmtree(own, ignore_errors=True)
        shutil.copytree(built, site, dirs_exist_ok=True)


if __name__ == "__main__":
    build(folder := Path(sys.argv[1]))
    print(f"Open {folder / 'index.html'} in a browser.")
