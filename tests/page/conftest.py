"""Chromium, for the page's tests."""

import shutil

import pytest

PATIENCE_MS = 60_000


@pytest.fixture(scope="module")
def browser():
    """Not for the whole session: while Playwright runs, no other test can start an event loop."""
    playwright = pytest.importorskip("playwright.sync_api")
    program = shutil.which("chromium") or shutil.which("chromium-browser") or pytest.skip("needs chromium on PATH")
    playwright.expect.set_options(timeout=PATIENCE_MS)
    with playwright.sync_playwright() as driver, driver.chromium.launch(executable_path=program) as browser:
        yield browser


@pytest.fixture
def page(browser):
    """A script's error, a breach of the content security policy, or a request elsewhere fails the test."""
    faults = []
    with browser.new_context() as context:
        page = context.new_page()
        page.set_default_timeout(PATIENCE_MS)
        page.on("pageerror", lambda error: faults.append(str(error)))
        page.on("console", lambda line: "Content Security Policy" in line.text and faults.append(line.text))
        page.on("request", lambda call: call.url.startswith("http://127.0.0.1:") or faults.append(call.url))
        yield page
    assert not faults
