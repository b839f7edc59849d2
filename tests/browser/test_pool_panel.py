"""A pool's panel on the dashboard, in Chromium."""

from playwright.sync_api import expect

from tests.browser.pages import assert_fits_a_phone
from tests.browser.test_admin_pages import visit
from tests.pools.conftest import (
    FakePooledWorker,
    customer,
    harness,
    lines,
    measured,
    model,
    operator,
    pooled,
)

__all__ = ["customer", "harness", "measured", "model", "operator", "pooled", "visit"]


def test_a_pools_panel_fits_a_phone(page, visit, harness, customer, measured):
    harness.submit(customer, lines(300, "tiny"))
    harness.submit(customer, lines(8, "other"), window="2h", strict=True)
    FakePooledWorker(harness, "p2").begin_load()

    visit("/admin/")

    expect(page.locator("#pool-1")).to_contain_text("A promise is due")
    page.screenshot(path="/tmp/pools/desk.png", full_page=True)
    assert_fits_a_phone(page)
    page.locator("#pool-1").screenshot(path="/tmp/pools/phone.png")
