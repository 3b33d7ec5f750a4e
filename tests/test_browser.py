"""A lesson and the playground in real JupyterLab: flip switches, and see the picture change."""

import pytest
from playwright.sync_api import expect

from tests.browser import CHROMIUM, jupyterlab, run_all

pytestmark = [pytest.mark.browser, pytest.mark.skipif(not CHROMIUM, reason="no Chromium on PATH")]


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    with jupyterlab(tmp_path_factory.mktemp("lab")) as opened:
        yield opened


def picture_changes(panel, action):
    picture = panel.locator("img.widget-image").first
    expect(picture).to_be_visible()
    before = picture.get_attribute("src")
    action()
    expect(picture).not_to_have_attribute("src", before)
    expect(picture).to_have_js_property("naturalWidth", 960)


def test_the_server_asks_for_its_token(lab):
    page, address, _ = lab
    assert page.context.browser.new_context().request.get(f"{address}/api/contents").status == 403


def test_a_lesson(lab):
    run_all(*lab, "01_decoding_loop")
    panel = lab[0].locator(".widget-vbox").first
    expect(panel).to_contain_text("9 tokens computed")
    picture_changes(panel, lambda: panel.get_by_label("cache").select_option("none"))
    expect(panel).to_contain_text("35 tokens computed")
    picture_changes(panel, lambda: panel.get_by_role("slider").press("ArrowRight"))


def test_the_playground(lab):
    run_all(*lab, "10_playground")
    panel = lab[0].locator(".widget-vbox").first
    panel.get_by_label("layout").select_option("padded")
    panel.get_by_label("cache", exact=True).select_option("none")
    expect(panel.get_by_label("chunk_size")).to_be_disabled()
    panel.get_by_label("cache", exact=True).select_option("paged")
    picture_changes(panel, panel.get_by_role("button", name="Run").click)
    expect(panel.locator("tr").last).to_contain_text("8 of 8")
    with lab[0].expect_download() as download:
        panel.get_by_text("Download runs.csv").click()
    assert "cache=paged" in download.value.path().read_text(encoding="utf-8-sig")
