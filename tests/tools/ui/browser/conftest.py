"""The page in a real Chromium, against `ithaca ui` itself. The tests share both, and each gets a new tab."""

import json
import os
import shutil
import signal
from urllib.parse import urlsplit

import pytest

from ithaca.engine.checkpoint import holder
from tests.tools.ui.browser.site import PATIENCE_MS, Site
from tests.tools.ui.helpers import BROWSER_FLAGS, find_browser, server


@pytest.fixture(scope="package")
def browser():
    playwright = pytest.importorskip("playwright.sync_api", reason="the browser's tests need playwright")
    if not (path := find_browser()):
        pytest.skip("there is no Chromium on PATH: apt-get install chromium")
    playwright.expect.set_options(timeout=PATIENCE_MS)
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=path, args=BROWSER_FLAGS).new_context()


@pytest.fixture(scope="package")
def served(tmp_path_factory):
    with server("runs", project := tmp_path_factory.mktemp("project")) as (_, address):
        yield project, address


@pytest.fixture
def page(browser):
    page, faults = browser.new_page(), []
    page.set_default_timeout(PATIENCE_MS)
    page.on("pageerror", lambda error: faults.append(error))
    page.on("console", lambda note: "Content Security Policy" in note.text and faults.append(note.text))
    page.on("request", lambda request: urlsplit(request.url).hostname != "127.0.0.1" and faults.append(request))
    yield page
    page.unroute_all(behavior="ignoreErrors")
    page.close()
    assert not faults


@pytest.fixture
def site(page, served):
    (site := Site(page, *served)).runs.mkdir()
    (site.project / "text.txt").write_text(" ".join(str(number**3) for number in range(2000)))
    yield site
    for launch in site.runs.rglob("ui/launch.json"):
        if holder.is_alive(record := json.loads(launch.read_text()), launch.parents[1]):
            os.kill(record["pid"], signal.SIGKILL)
    for path in site.project.iterdir():
        shutil.rmtree(path, ignore_errors=True) if path.is_dir() else path.unlink()
