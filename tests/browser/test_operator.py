"""An operator's round of a running stack, in Chromium."""

import re

import pytest
from playwright.sync_api import expect

from inferenceflow.stack.preparation import ADMIN_PASSWORD
from tests.browser.pages import assert_fits_a_phone
from tests.stacks import chat_line, simulated_stack
from tests.system.running import Running

REQUESTS = 5000  # At this speed, an hour's work.


@pytest.fixture(scope="module")
def running(chromium, tmp_path_factory):
    with simulated_stack(
        tmp_path_factory.mktemp("home"), simulated_speed=180, flower=True
    ) as stack:
        stack.wait_for_all_workers()
        yield Running(stack)


def sign_in(page, stack):
    page.goto(f"{stack.url}/admin/login/")
    page.get_by_label("Username").fill("admin")
    page.get_by_label("Password").fill(stack.home.secret(ADMIN_PASSWORD))
    page.get_by_role("button", name="Log in").click()


def press(page, label):
    page.get_by_role("button", name=label, exact=True).click()


def test_an_operator_sees_a_job_run_cancels_it_and_credits_its_wallet(running, page):
    sign_in(page, running.stack)
    expect(page.locator("#workers")).to_contain_text("local-1")

    # The page is not loaded again: it refreshes itself.
    batch = running.submit(chat_line(f"r{n}", max_tokens=256) for n in range(REQUESTS))
    row = page.locator("#jobs tr", has_text=batch.id)
    expect(row).to_contain_text(re.compile(rf"in progress\s+[1-9]\d* of {REQUESTS:,}"))
    page.wait_for_function("Chart.getChart(document.querySelector('[data-plot=money]'))")
    assert_fits_a_phone(page)

    row.get_by_role("link").click()
    press(page, "Cancel job")
    press(page, "Yes, cancel")
    expect(page.locator("#summary")).to_contain_text("cancelled")
    expect(page.locator("#errors")).to_contain_text("batch_cancelled")
    assert_fits_a_phone(page)
    assert running.wait(batch).status == "cancelled"

    before = running.client.get("/wallet", cast_to=object)["available_micro_usd"]
    page.locator("#submission").get_by_role("link", name="trial").click()
    press(page, "Credit wallet")
    page.get_by_label("Amount").fill("12.50")
    page.get_by_label("Reason").fill("For the cancelled job")
    press(page, "Credit")
    expect(page.get_by_text("Credited $12.50 to trial.")).to_be_visible()
    assert_fits_a_phone(page)
    after = running.client.get("/wallet", cast_to=object)["available_micro_usd"]
    assert after - before == 12_500_000

    flower = page.locator("#nav-sidebar a", has_text="Flower")
    expect(flower).to_have_attribute("href", running.stack.flower_url)


def test_flower_lists_the_worker(running, browser):
    credentials = {"username": "admin", "password": running.stack.flower_password}
    with browser.new_context(http_credentials=credentials) as context:
        page = context.new_page()
        page.goto(running.stack.flower_url)

        expect(page.get_by_role("row").filter(has_text="gpu@local-1")).to_be_visible()
