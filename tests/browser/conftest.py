"""Chromium, from PATH: Playwright needs no browser of its own."""

import os
import shutil
from unittest import mock

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.browser.pages import DESKTOP, watch

PROGRAMS = ("chromium", "chromium-browser", "google-chrome", "google-chrome-stable")
FLAGS = ["--disable-gpu", "--disable-quic"]
PATIENCE_MS = 60_000


@pytest.fixture(scope="session")
def chromium():
    path = next(filter(None, map(shutil.which, PROGRAMS)), None)
    if path is None:
        stop = pytest.fail if os.environ.get("CI") else pytest.skip
        stop("No Chromium is on PATH: install it (`apt-get install chromium`) for these tests.")
    return path


@pytest.fixture(scope="module")
def browser(chromium):
    """Not for the session: as Playwright's event loop lives, Django's async check is off."""
    expect.set_options(timeout=PATIENCE_MS)
    allow_queries = mock.patch.dict(os.environ, DJANGO_ALLOW_ASYNC_UNSAFE="1")
    with allow_queries, sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=FLAGS)
        yield browser
        browser.close()


@pytest.fixture
def page(browser):
    """Fails its test if a request failed or left loopback, or a script threw an error."""
    with browser.new_context(viewport=DESKTOP) as context:
        context.set_default_timeout(PATIENCE_MS)
        page = context.new_page()
        page.faults = watch(page)
        yield page
    assert page.faults == []
