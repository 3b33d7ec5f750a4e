"""`labkit lab`, open in Chromium."""

import os
import secrets
import shutil
import socket
import subprocess
import sys
import time
from contextlib import contextmanager

from playwright.sync_api import expect, sync_playwright

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
PATIENCE = 150_000  # ms
NO_NEWS = ["--LabApp.news_url=None", "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate"]


@contextmanager
def jupyterlab(folder, theme="Light", height=768, subshells="disabled"):
    """Yields a page, the server's address and its token."""
    settings = folder / "config" / "lab" / "user-settings" / "@jupyterlab"
    for name, content in {
        "apputils-extension/themes": f'{{"theme": "JupyterLab {theme}"}}',
        "apputils-extension/notification": '{"fetchNews": "false"}',
        "apputils-extension/kernels-settings": f'{{"commsOverSubshells": "{subshells}"}}',
        "notebook-extension/tracker": '{"windowingMode": "none"}',  # so that every output is in the page
    }.items():
        (settings / name).parent.mkdir(parents=True, exist_ok=True)
        (settings / f"{name}.jupyterlab-settings").write_text(content, encoding="utf-8")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    token = secrets.token_hex()
    command = [sys.executable, "-m", "labkit", "lab", str(folder / "lessons"), "--port", str(port), "--no-browser"]
    command += ["--ip=127.0.0.1", "--LabApp.extension_manager=readonly", *NO_NEWS]
    variables = os.environ | {"JUPYTER_TOKEN": token, "JUPYTER_CONFIG_DIR": str(folder / "config")}
    with (folder / "server.log").open("w", encoding="utf-8") as log:
        server = subprocess.Popen(command, env=variables, stdout=log, stderr=log)
    try:
        for _ in range(600):
            with socket.socket() as client:
                if client.connect_ex(("127.0.0.1", port)) == 0:
                    break
            assert server.poll() is None, (folder / "server.log").read_text(encoding="utf-8")
            time.sleep(0.2)
        with sync_playwright() as playwright:
            page = playwright.chromium.launch(executable_path=CHROMIUM).new_page(
                viewport={"width": 1366, "height": height}
            )
            page.set_default_timeout(PATIENCE)
            expect.set_options(timeout=PATIENCE)
            yield page, f"http://127.0.0.1:{port}", token
    finally:
        server.terminate()
        server.wait()


@contextmanager
def chromium():
    """Yields a function that opens a page. Its errors, and its requests for anything but files, fail the test."""
    with sync_playwright() as playwright:
        browser, faults = playwright.chromium.launch(executable_path=CHROMIUM), []

        def new_page(width=1200, **options):
            page = browser.new_context(viewport={"width": width, "height": 900}, offline=True, **options).new_page()
            page.on("pageerror", lambda error: faults.append(error))
            page.on("requestfailed", lambda request: "ABORTED" in request.failure or faults.append(request.url))
            page.faults = faults
            return page

        yield new_page


def open_notebook(page, address, token, notebook):
    page.goto(f"{address}/lab/workspaces/{notebook}/tree/{notebook}.ipynb?token={token}")
    page.get_by_text("(ipykernel) | Idle").wait_for()


def run_all(page, address, token, notebook):
    """By the toolbar's button. The menu's Run All Cells also selects the last cell, and scrolls to it."""
    open_notebook(page, address, token, notebook)
    page.locator(".jp-NotebookPanel-toolbar [data-command='notebook:restart-run-all']").click()
    page.locator(".jp-Dialog .jp-mod-accept").click()
    last = page.locator(".jp-CodeCell .jp-InputPrompt").last
    expect(last).to_have_text("[*]:")
    expect(last).not_to_have_text("[*]:")
    assert page.locator("[data-mime-type='application/vnd.jupyter.stderr']").all_inner_texts() == []
