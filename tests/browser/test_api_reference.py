"""The API's own page, under its Content-Security-Policy."""

from playwright.sync_api import expect

from scheduling.models import StoredFile
from tests.browser.pages import assert_fits_a_phone
from tests.factories import chat_line, jsonl, make_customer


def test_the_reference_shows_a_route_with_nothing_from_elsewhere(live_server, page):
    page.on("console", lambda line: line.type == "error" and page.faults.append(line.text))

    response = page.goto(f"{live_server.url}/docs/")
    page.get_by_text("Create a batch", exact=True).click()

    assert "default-src 'self'" in response.headers["content-security-policy"]
    expect(page.get_by_text("Idempotency-Key")).to_be_visible()
    expect(page.get_by_text("Promises.", exact=True)).to_be_visible()
    assert_fits_a_phone(page)


def test_an_upload_works_with_the_values_that_the_page_fills_in(live_server, page):
    page.goto(f"{live_server.url}/docs/")
    page.get_by_role("button", name="Authorize").first.click()
    page.locator("#auth-bearer-value").fill(make_customer().secret)
    page.get_by_role("button", name="Apply credentials").click()
    page.get_by_role("button", name="Close").last.click()

    page.get_by_text("Upload a file with one JSON request on each line").click()
    page.get_by_role("button", name="Try it out").click()
    file = {"name": "a.jsonl", "mimeType": "text/plain", "buffer": jsonl([chat_line("a")])}
    page.locator("input[type=file]").set_input_files(file)
    with page.expect_response("**/v1/files") as upload:
        page.get_by_role("button", name="Execute").click()

    assert upload.value.json()["id"] == StoredFile.objects.get(filename="a.jsonl").public_id
