"""The site as `python start.py site` builds it: its links and its words, and its replays and panels in Chromium."""

import json
import re
import subprocess
import sys
from itertools import takewhile
from urllib.parse import unquote, urlsplit

import pytest
from bs4 import BeautifulSoup

from docs.site import build, recording
from docs.site.lessons import Lesson
from docs.site.recorder import Recorder
from labkit import plots, widgets
from labkit.foundation.files import notebook_paths
from labkit.replay.page import Replay
from labkit.widgets.panel import View
from tests.conftest import ROOT
from tests.support.browser import CHROMIUM, chromium, expect

in_a_browser = pytest.mark.skipif(not CHROMIUM, reason="no Chromium on PATH")
pytestmark = pytest.mark.browser
SERVED = "http://localhost/labkit/"
# Sphinx's own tools may use any library. These are labkit's.
WITHOUT_LABKITS_LIBRARIES = """import runpy, sys
sys.modules.update(dict.fromkeys(["torch", "transformers", "matplotlib", "numpy", "ipywidgets", "nbformat"]))
runpy.run_module("docs.site.build", run_name="__main__")"""


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("site")
    subprocess.run([sys.executable, "-c", WITHOUT_LABKITS_LIBRARIES, folder], cwd=ROOT, check=True)
    return folder


@pytest.fixture(scope="module")
def pages(site):
    return {path: BeautifulSoup(path.read_bytes(), "html.parser") for path in site.rglob("*.html")}


@pytest.fixture(scope="module")
def new_page():
    with chromium() as opener:
        yield opener


@pytest.fixture
def visit(new_page, site):
    opened = []

    def open_page(name, *width, **options):
        opened.append(page := new_page(*width, **options))
        page.goto(next(site.glob(f"{name}*.html")).as_uri())
        return page

    yield open_page
    assert not opened[-1].faults
    for page in opened:
        page.context.close()


def size_of(folder):
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def test_it_has_every_lesson_and_page_and_is_small(site):
    names = [path.relative_to(ROOT).with_suffix(".html") for path in [*notebook_paths(), *ROOT.glob("docs/*.md")]]
    assert [name for name in names if not (site / name).exists()] == []
    assert size_of(site) < 50e6 and size_of(ROOT / "docs") < 20e6
    assert {path.stem for path in recording.FOLDER.iterdir()} == {path.stem for path in notebook_paths()}


def test_every_link_and_picture_is_there_and_nothing_comes_from_elsewhere(site, pages):
    anchors = {path: {node["id"] for node in page.select("[id]")} | {""} for path, page in pages.items()}
    checked = set()
    for path, page in pages.items():
        for node in page.select("[href], [src]"):
            address = node.get("href", node.get("src"))
            if address.startswith("data:") or (node.name == "a" and address.startswith("https://")):
                continue
            if (key := (path if address.startswith("#") else path.parent, address)) not in checked:
                checked.add(key)
                _, host, name, _, anchor = urlsplit(unquote(address))
                target = (path.parent / name).resolve() if name else path
                assert not host and target.is_file() and anchor in anchors.get(target, {""}), (path.name, address)
        assert all(len(image.get("alt", "")) > 15 for image in page.select("img")), path.name
        for panel in page.select("labkit-panel"):
            for picture in filter(None, (state["picture"] for state in json.loads(panel["data-panel"])["states"])):
                assert (site / "pictures" / picture["file"]).is_file() and picture["alt"]
    assert len(checked) > 1000
    assert not any(
        re.search(r"url\(['\"]?(https?:)?//", path.read_text(encoding="utf-8")) for path in site.rglob("*.css")
    )


ASKS_FOR = {  # words of the prose, and what must stand near them
    r"\b[Ss]liders?\b": lambda panel: has(panel, "slider"),
    r"\bmenu\b": lambda panel: has(panel, "menu"),
    r"\b(Tick|Switch on) `": lambda panel: has(panel, "checkbox"),
    r"\*\*Run\*\*|[Pp]ress Run": lambda panel: any(state["has_run"] for state in panel.get("states", ())),
    r"\*\*Play\*\*|\b[Tt]he replay\b": lambda panel: "runs" in panel,
    r"\*\*(Check|Another bug)\*\*|\b(Type a|Upload|[Tt]ry your own|[Rr]un (\w+ cell|it) again)\b": lambda panel: False,
}


def has(panel, kind):
    """A control of that kind, with more than one recorded place."""
    places = zip(*(state["places"] for state in panel.get("states", ())), strict=True)
    pairs = zip(panel.get("controls", ()), places, strict=True)
    return any(control["kind"] == kind and len(set(own)) > 1 for control, own in pairs)


def test_no_result_shows_between_a_prediction_and_its_answer(pages):
    predictions = [
        node.parent for page in pages.values() for node in page.select("p > strong") if node.text == "Predict:"
    ]
    for prediction in predictions:
        for node in takewhile(lambda node: node.name not in ("p", "section"), prediction.find_next_siblings()):
            assert node.name != "labkit-panel" and not {"printed", "picture"} & set(node.get("class", ())), prediction
    assert len(predictions) > 100


def test_no_lesson_asks_for_a_control_that_its_section_lacks(pages):
    """Unless the paragraph says that it needs the notebook."""
    asked, missing = 0, []
    for path, page in pages.items():
        for paragraph in page.select("article p:not([class])") if path.parent.name == "notebooks" else ():
            text = re.sub(r"</?strong>", "**", re.sub(r"<code[^>]*>", "`", paragraph.decode_contents()))
            section = paragraph.find_parent("section")
            nodes = section.select("[data-panel], [data-replay]")
            near = [json.loads(node.get("data-panel") or node["data-replay"]) for node in nodes]
            for words, is_there in ASKS_FOR.items():
                if re.search(words, text) and "notebook" not in text:
                    asked += 1
                    missing += [] if any(map(is_there, near)) else [(path.name, text[:120])]
    assert asked > 20 and missing == []


@in_a_browser
def test_a_prediction_is_folded_and_a_recorded_panel_follows_its_controls(visit):
    page = visit("notebooks/07")
    panel = page.locator("labkit-panel").first
    expect(panel).to_be_hidden()
    page.get_by_text("Predict first").first.click()
    panel.get_by_role("slider").press("ArrowRight")
    expect(panel.locator("img")).to_have_attribute("alt", re.compile("^Pass 1: decode"))
    panel.get_by_label("full mask of row").select_option(label="2")
    expect(panel.locator("img")).to_have_attribute("alt", re.compile("^Pass 1: .*The full mask of row 2"))
    expect(panel.locator("img")).not_to_have_js_property("naturalWidth", 0)

    mistakes = page.locator("labkit-panel").nth(1)
    mistakes.get_by_label("mistake").select_option(label="no_mask")
    expect(mistakes.locator(".message")).to_contain_text("rows agree")
    expect(mistakes.locator(".message")).not_to_contain_text("Right padding")

    experiment = page.locator("labkit-panel").last
    before = experiment.locator("img").get_attribute("src")
    experiment.get_by_label("layout").select_option(label="packed")
    expect(experiment.locator("img")).to_have_attribute("src", before)
    experiment.get_by_role("button", name="Run").click()
    expect(experiment.locator("img")).not_to_have_attribute("src", before)
    expect(experiment.get_by_role("status")).to_contain_text("Run shows a recorded run")
    experiment.get_by_label("token_budget").select_option(label="500")
    experiment.get_by_role("button", name="Run").click()
    expect(experiment.get_by_role("status")).to_contain_text("That setting was not recorded")
    experiment.get_by_label("layout").select_option(
        label="padded"
    )  # for the next run, whatever the chart is priced for
    experiment.get_by_label("times for").select_option(index=1)
    expect(experiment.locator("img")).to_have_attribute("alt", re.compile("^Estimated, not measured"))
    expect(experiment.get_by_label("layout").locator(":checked")).to_have_text("padded")


def test_every_pass_and_mask_of_an_explorer_is_recorded(pages):
    """Or moving to one would change the run, and in Find the bug give another answer away."""
    panels = [json.loads(node["data-panel"]) for page in pages.values() for node in page.select("labkit-panel")]
    explorers = [panel for panel in panels if [each["name"] for each in panel["controls"]][-2:-1] == ["pass"]]
    for panel in explorers:
        recorded = {tuple(state["places"]) for state in panel["states"]}
        for state in panel["states"]:
            (*run, number, _), (*_, passes, rows) = state["places"], state["sizes"]
            assert {(*run, n, 0) for n in range(passes)} | {(*run, number, row) for row in range(rows)} <= recorded
    assert len(explorers) > 15


@in_a_browser
def test_a_control_that_needs_a_model_says_so_and_points_to_the_notebook(visit):
    panel = visit("notebooks/18").locator("labkit-panel").last
    expect(panel.get_by_role("button", name="Run")).to_be_disabled()
    expect(panel.get_by_role("status")).to_contain_text("needs a model")
    expect(panel.get_by_role("link")).to_have_attribute("href", "18_whisper.ipynb")


@in_a_browser
def test_a_replay_plays_and_the_search_finds_a_lesson(visit, site):
    page = visit("index")
    page.get_by_label("Speed").select_option(label="10× faster")
    page.get_by_role("button", name="Play").click()
    expect(page.get_by_text("done in")).to_have_count(2)
    # The search fetches its excerpts, which needs a server. This stands in for one, with the site in a subfolder.
    page.route(
        f"{SERVED}**", lambda route: route.fulfill(path=site / urlsplit(route.request.url).path.split("/", 2)[2])
    )
    page.goto(f"{SERVED}search.html?q=preemption")
    expect(page.locator("#search-results li", has_text="12. PagedAttention")).to_contain_text("preemption")


@in_a_browser
def test_no_lesson_is_wider_than_a_phone_and_every_replay_and_panel_starts(visit, site):
    page = visit("index", 360, is_mobile=True, has_touch=True)
    for path in sorted(site.glob("notebooks/*.html")):
        page.goto(path.as_uri())
        page.evaluate("document.querySelectorAll('article details').forEach((each) => { each.open = true; })")
        assert page.evaluate("document.documentElement.scrollWidth") == 360, path.name
        assert page.locator("[data-replay]").count() == page.locator(".player").count()
        assert page.locator("labkit-panel").count() == page.locator("labkit-panel .remark a").count() > 0


def test_a_lesson_whose_code_has_changed_is_refused_and_its_prose_may_change(tmp_path):
    notebook, copy = json.loads((path := notebook_paths()[1]).read_bytes()), tmp_path / path.name
    notebook["cells"][0]["source"].append("\n\n[![Open in Colab](https://example.org/badge.svg)](https://example.org)")
    copy.write_text(json.dumps(notebook), encoding="utf-8")
    assert "[Open in Colab](https://example.org)" in Lesson(copy).markdown
    notebook["cells"][2]["source"].append("\nprint(1)")
    copy.write_text(json.dumps(notebook), encoding="utf-8")
    with pytest.raises(SystemExit, match="Save it again"):
        Lesson(copy)


def test_a_folder_of_other_files_is_left_alone(tmp_path):
    (tmp_path / "notebooks").mkdir()
    with pytest.raises(SystemExit, match="something other than a site"):
        build.build(tmp_path)
    assert (tmp_path / "notebooks").exists()


def test_a_recorded_state_is_what_the_panel_shows_at_that_setting(monkeypatch):
    for kind, name in ((plots.Picture, "png"), (View, "_ipython_display_"), (Replay, "_repr_mimebundle_")):
        monkeypatch.setattr(kind, name, getattr(kind, name))  # so that the recorder's hooks go again
    recorder, bars = Recorder(), {}

    def draw(size, loud):
        return plots.draw_bars(["a"], {"": [size]}, "cm", f"size {size}"), f"{size} {loud}"

    def add(_, size):
        bars[size] = size
        return plots.draw_bars(["a"], {"": [size]}, "cm"), str(list(bars))

    states = recorder.record(widgets.Panel(draw, size=(1, 2), loud=False), states=3)["states"]
    assert [(state["places"], state["message"]) for state in states] == [
        ([0, 0], "1 False"),
        ([0, 1], "1 True"),
        ([1, 0], "2 False"),
    ]
    assert states[2]["picture"]["alt"] == "size 2. A chart of cm" and len(recorder.recording.pictures) == 2
    states = recorder.record(widgets.Trial(add, size=[1, 2, 3]), runs=2)["states"]
    assert [(state["has_run"], state["message"]) for state in states] == [(False, ""), (True, "[1]"), (True, "[2]")]
