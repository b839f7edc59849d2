"""A customer's round of the console on a running stack, in Chromium."""

import csv
import json
import re
import subprocess
import sys
from urllib.parse import parse_qsl

import httpx2
import pytest
from playwright.sync_api import expect

from tests.api.loopback import serving
from tests.api.test_top_ups import SECRET, signed
from tests.browser.pages import DESKTOP, assert_fits_a_phone
from tests.images import picture
from tests.stacks import simulated_stack

MARKUP = "<img src=x onerror=alert(1)>"
FORMULA = "=1+1"
SESSION = "cs_test_1"


def stripe_stand_in(call, wire):
    if call.path == "/v1/checkout/sessions":
        page = f"http://{call.headers['Host']}/pay"
        session = {"id": SESSION, "object": "checkout.session", "url": page, "livemode": False}
        return 200, {}, json.dumps(session).encode()
    return 200, {"Content-Type": "text/html"}, b"<h1>Pay by card</h1>"


@pytest.fixture(scope="module")
def stripe():
    with serving(stripe_stand_in) as server:
        yield server


@pytest.fixture(scope="module")
def stack(chromium, stripe, tmp_path_factory):
    env = {
        "STRIPE_ENABLED": "true",
        "STRIPE_API_URL": stripe.url,
        "STRIPE_SECRET_KEY": "sk_test_marker",
        "STRIPE_WEBHOOK_SECRET": SECRET,
    }
    with simulated_stack(tmp_path_factory.mktemp("home"), env=env) as stack:
        stack.wait_for_all_workers()
        yield stack


@pytest.fixture(scope="module")
def newcomer(stack):
    """The key of a second tenant, whose wallet is empty."""
    command = [sys.executable, "-m", "inferenceflow", "create_tenant", "newcomer"]
    return re.search(r"sk-if-[\w-]{43}", subprocess.check_output(command, env=stack.env).decode())[
        0
    ]


def button(page, label):
    return page.get_by_role("button", name=label, exact=True)


def sign_in(page, stack, key):
    page.goto(stack.url)
    page.get_by_label("API key").fill(key)
    button(page, "Sign in").click()
    expect(page.get_by_role("heading", name="Batches", exact=True)).to_be_visible()


def assert_sound(page):
    """The page fits a phone, and has made no element of anyone's text."""
    assert page.locator("main img").count() == 0
    assert_fits_a_phone(page)
    page.set_viewport_size(DESKTOP)


def test_a_customer_goes_from_a_csv_to_a_table_of_answers(stack, newcomer, page, tmp_path):
    table = tmp_path / f"{MARKUP}.csv"
    table.write_text("id,review\n" + "".join(f"{n},{MARKUP} {n}\n" for n in range(30)))
    sign_in(page, stack, stack.api_key)

    page.get_by_role("link", name="Upload a table").click()
    page.locator("input[type=file]").set_input_files(table)
    expect(page.locator("#preview")).to_contain_text(f"{MARKUP} 4")
    page.get_by_label("Prompt", exact=True).fill("Good or bad? ")
    button(page, "{review}").click()
    page.get_by_label("One of a list").check()
    page.get_by_label("Choices").fill(f"{FORMULA}, {MARKUP}")
    button(page, "Try five rows").dblclick()
    expect(page.locator("#sample")).to_contain_text("It cost $0.0")
    expect(page.locator("#sample tbody tr")).to_have_count(5)
    assert_sound(page)

    button(page, "Continue").click()
    page.get_by_label("Within 1h").check()
    assert_sound(page)
    button(page, "Submit the batch").dblclick()
    with page.expect_download() as download:
        page.get_by_role("link", name="Download the table").click()
    expect(page.locator("#answers")).to_contain_text(f"Good or bad? {MARKUP} 24")
    expect(page.locator("h1")).to_contain_text(table.name)
    assert_sound(page)

    with download.value.path().open(encoding="utf-8-sig") as file:
        rows = list(csv.DictReader(file))
    assert [row["review"] for row in rows] == [f"{MARKUP} {n}" for n in range(30)]
    assert {row["answer"] for row in rows} == {f"'{FORMULA}", MARKUP}
    batch = page.url
    page.goto(stack.url)
    expect(page.locator("#batches tbody tr")).to_have_count(2)
    assert_sound(page)

    button(page, "Sign out").click()
    sign_in(page, stack, newcomer)
    expect(page.get_by_text("No batches yet")).to_be_visible()
    assert page.request.get(batch).status == 404


def test_a_folder_is_uploaded_with_the_table_that_names_its_images(stack, page, tmp_path):
    (folder := tmp_path / "scans" / "mai").mkdir(parents=True)
    (folder / "reçu.png").write_bytes(picture())
    (folder.parent / "list.csv").write_text("id,scan\n7,mai/reçu.png\n")
    sign_in(page, stack, stack.api_key)
    page.get_by_role("link", name="New batch").first.click()

    with page.expect_file_chooser() as chooser:
        button(page, "Choose a folder").click()
    chooser.value.set_files(folder.parent)

    expect(page.locator("#preview h2")).to_have_text("scans.zip")
    expect(page.locator("#preview td")).to_have_text(["7", "mai/reçu.png"])
    expect(page.get_by_label("Prompt", exact=True)).to_have_value("{scan}\n")


def test_a_top_up_goes_from_its_button_to_its_credit(stack, stripe, newcomer, page):
    sign_in(page, stack, newcomer)
    page.get_by_role("link", name="Wallet").click()
    page.get_by_label("Amount in USD").fill("12.50")
    button(page, "Top up by card").click()
    expect(page.get_by_role("heading", name="Pay by card")).to_be_visible()
    asked = dict(parse_qsl(stripe.calls[0].body.decode()))

    page.goto(asked["success_url"])
    expect(page.get_by_role("status")).to_contain_text("once Stripe confirms")
    expect(page.locator("#available")).to_contain_text("$0.00")
    paid = {"id": SESSION, "payment_status": "paid", "currency": "usd", "payment_intent": "pi_1"}
    paid["amount_total"] = int(asked["line_items[0][price_data][unit_amount]"])
    kind = {"object": "event", "type": "checkout.session.completed", "livemode": False}
    event = json.dumps({"id": "evt_1", **kind, "data": {"object": paid}})
    headers = {"Stripe-Signature": signed(event), "Content-Type": "application/json"}
    httpx2.post(f"{stack.url}/stripe/events", content=event, headers=headers).raise_for_status()

    # The page is not loaded again: it refreshes itself.
    expect(page.get_by_role("status")).to_have_text("Your top-up of $12.50 was credited.")
    expect(page.locator("#available")).to_contain_text("$12.50")
    expect(page.locator("#ledger")).to_contain_text("+$12.50")
    assert_sound(page)


def test_a_double_click_makes_one_key_whose_revocation_ends_its_session(stack, newcomer, page):
    sign_in(page, stack, newcomer)
    page.get_by_role("link", name="API keys").click()
    page.get_by_label("Name").fill(MARKUP)
    button(page, "Make a new key").dblclick()
    secret = page.locator("#secret").inner_text().rpartition("=")[2]
    expect(page.locator("tbody tr")).to_have_count(2)
    assert_sound(page)

    button(page, "Sign out").click()
    sign_in(page, stack, secret)
    page.get_by_role("link", name="API keys").click()
    page.get_by_role("link", name=f"Revoke {MARKUP}").click()
    button(page, "Yes, revoke it").click()

    expect(page.get_by_role("heading", name="Sign in")).to_be_visible()
    expect(page.get_by_role("alert")).to_contain_text("is revoked")
