"""The API's own page, under its Content-Security-Policy. It needs no database."""

import threading
from wsgiref.simple_server import make_server

import pytest
from django.core.servers.basehttp import ThreadedWSGIServer
from django.core.wsgi import get_wsgi_application
from playwright.sync_api import expect

from tests.browser.pages import assert_fits_a_phone


@pytest.fixture
def address():
    with make_server("127.0.0.1", 0, get_wsgi_application(), ThreadedWSGIServer) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def test_the_reference_shows_a_route_with_nothing_from_elsewhere(address, page):
    page.on("console", lambda line: line.type == "error" and page.faults.append(line.text))

    response = page.goto(f"{address}/docs/")
    page.get_by_text("Create a batch", exact=True).click()

    assert "default-src 'self'" in response.headers["content-security-policy"]
    expect(page.get_by_text("Idempotency-Key")).to_be_visible()
    assert_fits_a_phone(page)
