"""The playground and the lessons' kinds of panel in real JupyterLab, on a laptop's screen. All share one kernel."""

import shutil
from types import SimpleNamespace

import nbformat
import pytest

from labkit.foundation.models.names import text_model

expect = pytest.importorskip("playwright.sync_api").expect

from labkit.foundation.files import notebook_paths
from labkit.widgets.controls import DOUBLE_CLICK
from tests.support.browser import CHROMIUM, PATIENCE, jupyterlab, open_notebook, run_all

pytestmark = [pytest.mark.browser, pytest.mark.skipif(not CHROMIUM, reason="no Chromium on PATH")]

EXPLORER = """widgets.PassExplorer(
    lambda cache: labkit.generate(model, ["The capital of France is"], max_new_tokens=5, cache=cache),
    cache={"auto": None, "none": "none"},
)"""
TRIAL = """presses = []
def draw(generate, tokens):
    presses.append(tokens)
    generate(model, ["One,"], max_new_tokens=tokens, eos_token_id=None)
    return labkit.plots.draw_bars(["presses"], {"": [len(presses)]}, ""), f"{len(presses)} presses"
widgets.Trial(draw, tokens=[12, 8000])"""

REPLAY = """labkit.generate(model, ["It costs $1 and $2", "<b>Two</b>"], max_new_tokens=3).replay()"""


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    """The playground's notebook as far as its panel, and then two panels and a replay such as the lessons have."""
    folder = tmp_path_factory.mktemp("lab")
    notebook = nbformat.read(next(path for path in notebook_paths() if path.stem == "20_playground"), 4)
    end = next(n for n, cell in enumerate(notebook.cells) if "widgets.Playground(" in cell.source)
    notebook.cells[end + 1 :] = map(nbformat.v4.new_code_cell, (EXPLORER, TRIAL, REPLAY))
    (folder / "lessons").mkdir()
    nbformat.write(notebook, folder / "lessons" / "panels.ipynb")
    with jupyterlab(folder, subshells="perCommTarget") as opened:  # the harder case for an interrupt
        page = opened[0]
        run_all(*opened, "panels")
        panels = page.locator(".jp-OutputArea-output > .widget-vbox")
        expect(panels).to_have_count(3)
        scrolled = page.locator(".jp-WindowedPanel-outer").evaluate("node => node.scrollTop")
        ground, explorer, trial = panels.all()
        yield SimpleNamespace(**locals())


def picture_changes(panel, action):
    picture = panel.locator("img.widget-image").first
    expect(picture).to_be_visible()
    before = picture.get_attribute("src")
    action()
    expect(picture).not_to_have_attribute("src", before)
    expect(picture).to_have_js_property("complete", True)


def button(panel, name):
    return panel.get_by_role("button", name=name, exact=True)


def test_the_server_asks_for_its_token(lab):
    page, address, _ = lab.opened
    assert page.context.browser.new_context().request.get(f"{address}/api/contents").status == 403


def test_running_all_from_the_toolbar_leaves_the_text_in_view(lab):
    assert lab.scrolled == 0


def test_a_panel_follows_its_controls_and_a_menu_never_goes_blank(lab):
    panel, menu = lab.explorer, lab.explorer.get_by_label("cache")
    # On to pass 1 first: the prefill looks the same with and without a cache.
    picture_changes(panel, lambda: panel.get_by_role("slider").press("ArrowRight"))
    picture_changes(panel, lambda: menu.select_option("none"))
    expect(panel).to_contain_text("35 tokens computed")
    expect(panel.get_by_role("slider")).to_have_attribute("aria-valuenow", "1.0")
    picture_changes(panel, lambda: menu.select_option("auto"))
    expect(panel).to_contain_text("9 tokens computed")
    expect(menu).to_have_value("auto")
    assert panel.locator("img").evaluate("image => image.width == image.naturalWidth")  # not stretched


def test_a_replay_plays_in_a_notebook_and_keeps_the_arrow_keys(lab):
    player = lab.opened[0].locator(".player")
    expect(player.locator(".pass")).to_contain_text("Pass 0")
    button(player, "Next pass").click()
    lab.opened[0].keyboard.press("ArrowRight")
    expect(player.locator(".pass")).to_contain_text("Pass 2")
    lab.opened[0].keyboard.press("ArrowDown")  # which JupyterLab would take for the next cell
    expect(player.get_by_role("status")).to_contain_text("fed at position")
    assert "It·costs·$1·and·$2" in player.locator(".text").first.text_content()
    expect(lab.opened[0].get_by_alt_text("What each row does over time")).to_be_hidden()


def test_a_long_run_says_what_it_does_and_can_be_stopped_and_a_double_click_is_one_run(lab):
    panel = lab.trial
    panel.get_by_label("tokens").select_option("8000")
    button(panel, "Run").click()
    expect(panel).to_contain_text("0 of 1 rows finished. To stop, interrupt the kernel")
    expect(panel.locator("progress")).to_be_visible()
    lab.page.locator(".jp-NotebookPanel-toolbar [data-command='notebook:interrupt-kernel']").click()
    expect(panel).to_contain_text("Stopped.")
    panel.get_by_label("tokens").select_option("12")
    expect(button(panel, "Run")).to_be_enabled()
    button(panel, "Run").evaluate("node => { node.click(); node.click(); }")
    expect(panel).to_contain_text("2 presses")
    lab.page.wait_for_timeout(DOUBLE_CLICK * 1000)  # or the next click might count as part of it
    button(panel, "Run").click()
    expect(panel).not_to_contain_text("2 presses")
    picture_changes(lab.explorer, lambda: lab.explorer.get_by_role("slider").press("ArrowRight"))  # nothing is queued
    expect(button(panel, "Run")).to_be_enabled()
    assert "3 presses" in panel.inner_text()


def test_the_playground(lab):
    panel = lab.ground
    panel.get_by_label("preset").select_option("a padded batch")
    expect(panel.get_by_label("layout")).to_have_value("padded")
    panel.get_by_label("cache", exact=True).select_option("none")
    expect(panel.get_by_label("preset")).to_have_value("your own")
    button(panel, "Batching").click()
    expect(panel.get_by_label("chunk_size")).to_be_disabled()
    button(panel, "Main switches").click()
    panel.get_by_label("preset").select_option("short of memory")
    expect(panel.get_by_label("layout")).to_have_value("auto")
    picture_changes(panel, button(panel, "Run").click)
    expect(panel.locator("tbody tr").first).to_contain_text("8 of 8 (against run 1)")
    assert panel.bounding_box()["height"] <= lab.page.locator(".jp-WindowedPanel-outer").bounding_box()["height"]
    with lab.page.expect_download() as download:
        panel.get_by_text("Download runs.csv").click()
    assert "cache=paged" in download.value.path().read_text(encoding="utf-8-sig")
    button(panel, "Replies").click()
    expect(panel.locator("th")).to_have_text(["row", "prompt", "reply", "expected", "verdict", "against run 1"])
    expect(panel.locator("tbody tr")).to_have_count(8)

    panel.get_by_label("model", exact=True).fill("/no/such/folder")  # with no Enter, and no press of Load
    button(panel, "Run").click()
    alert = panel.get_by_role("alert")
    expect(alert).to_contain_text("Found no model")
    assert 0 < alert.bounding_box()["y"] - panel.get_by_label("model", exact=True).bounding_box()["y"] < 80


def test_an_upload_of_13_mb_is_read_and_named(lab):
    panel, path = lab.ground, lab.folder / "quiz.csv"
    quiz = "Question,Answer,Notes\nWhat is the capital of France?,Paris,\nWhat is the capital of Japan?,Tokyo,\n"
    path.write_text(quiz + f"Why?,,{'x' * 1000}\n" * 13_000, encoding="utf-8")
    panel.get_by_label("model", exact=True).fill(text_model())
    panel.get_by_label("prompts", exact=True).select_option("an uploaded file")
    panel.get_by_label("at most").select_option("2")
    for is_again in (False, True):
        if is_again:
            button(panel, "Clear").click()
        expect(panel).to_contain_text("No file.")
        with lab.page.expect_file_chooser() as chooser:
            panel.get_by_role("button", name="Upload").click()
        chooser.value.set_files(path)
        expect(panel).to_contain_text(f"Received quiz.csv, {path.stat().st_size:,} bytes")
    button(panel, "Run").click()
    expect(panel).to_contain_text("Right answers: 100%")


def test_a_saved_notebook_shows_the_last_pictures_without_its_kernel(lab):
    page, address, token = lab.opened
    saved = lab.explorer.locator("xpath=ancestor::*[contains(@class, 'jp-OutputArea ')]").locator(".labkit-saved img")
    expect(saved).to_be_hidden()
    before = saved.get_attribute("src")
    picture_changes(lab.explorer, lambda: lab.explorer.get_by_role("slider").press("ArrowRight"))
    expect(saved).not_to_have_attribute("src", before)
    with page.expect_response(lambda reply: reply.request.method == "PUT" and "/api/contents/" in reply.url):
        page.locator(".jp-NotebookPanel-toolbar [data-command='docmanager:save']").click()
    shutil.copy(lab.folder / "lessons" / "panels.ipynb", lab.folder / "lessons" / "reopened.ipynb")

    later = page.context.browser.new_page()
    later.set_default_timeout(PATIENCE)
    open_notebook(later, address, token, "reopened")
    expect(later.get_by_text("Run this cell, and those above it").nth(1)).to_be_visible()
    assert later.locator(".labkit-saved img").nth(1).get_attribute("src") == saved.get_attribute("src")
    expect(later.get_by_text("Error displaying widget").first).to_have_css("font-size", "0px")
    later.close()
