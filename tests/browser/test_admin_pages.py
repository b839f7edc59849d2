"""The admin's pages in Chromium, on rows that the test stores itself."""

from datetime import timedelta

import pytest
from django.utils import timezone
from playwright.sync_api import expect

from billing.models import ApiKey, Rate, Tenant, TopUp
from billing.tenants import authenticate
from inferenceflow.models import Delivery, WebhookEndpoint
from providers.models import Finding, Instance
from scheduling.models import Job
from tests.admin.conftest import customer, job, operator, worker
from tests.admin.pages import rent, url
from tests.browser.pages import DESKTOP, assert_fits_a_phone
from tests.jobs import admitted_job

__all__ = ["customer", "job", "operator", "worker"]

MARKUP = "<img src=x onerror=alert(1)>"


@pytest.fixture
def visit(live_server, operator, page):
    """Opens a page of the admin at desktop width, signed in."""
    session = {"name": "sessionid", "value": operator.cookies["sessionid"].value}
    page.context.add_cookies([session | {"url": live_server.url}])

    def visit(path):
        page.set_viewport_size(DESKTOP)
        page.goto(f"{live_server.url}{path}")

    return visit


@pytest.fixture
def rows(customer):
    """For each list, words of its one row there, and more on the row's own page."""
    now, tenant = timezone.now(), customer.tenant
    gone = {"state": "gone", "gone_at": now - timedelta(hours=1), "end_reason": MARKUP}
    rent("rented-1", now - timedelta(hours=3), gpu_name="L4", offer_id="runpod:secure:l4", **gone)
    times = {"first_seen_at": now, "last_seen_at": now}
    Finding.objects.create(kind="stranger", subject="pod-7", message=MARKUP, **times)
    payment = {"session_id": f"cs_test_{'a' * 58}", "livemode": False, "status": "paid"}
    TopUp.objects.create(tenant=tenant, amount_micro_usd=25_000_000, **payment)
    hook = {"url": f"https://hooks.invalid/{'a' * 200}", "event_types": ["batch.completed"]}
    endpoint = WebhookEndpoint.objects.create(tenant=tenant, name=MARKUP, **hook)
    Delivery.objects.create(endpoint=endpoint, event_type="batch.failed", last_error=MARKUP)
    return {
        Instance: (["rented-1", "gone", "1 x L4", "$4.00", MARKUP], "runpod:secure:l4"),
        Finding: (["pod-7", "Stranger", MARKUP], MARKUP),
        TopUp: (["acme", "$25.00", "Paid"], payment["session_id"]),
        WebhookEndpoint: ([endpoint.public_id, "acme", MARKUP], hook["url"]),
        Delivery: ([endpoint.public_id, "batch.failed", MARKUP], MARKUP),
    }


def test_lists_with_rows_show_them_as_text_and_fit_a_phone(visit, page, rows):
    for model, (listed, detail) in rows.items():
        visit(url("changelist", model))
        row = page.locator("#result_list tbody tr").first
        for words in listed:
            expect(row).to_contain_text(words)
        assert_fits_a_phone(page)

        row.get_by_role("link").first.click()
        expect(page.locator(f"#{model._meta.model_name}_form")).to_contain_text(detail)
        assert_fits_a_phone(page)

    visit("/admin/")
    expect(page.locator("#health")).to_contain_text(MARKUP)
    expect(page.locator("#watchdog")).to_contain_text(MARKUP)


def test_the_overview_refreshes_and_keeps_the_selection_and_focus(
    visit, page, customer, job, worker
):
    visit("/admin/")
    expect(page.locator("#health")).to_contain_text("All is well")
    drain = page.get_by_role("button", name="Drain")
    drain.focus()
    link = page.locator("#jobs").get_by_role("link", name=job.public_id)
    link.evaluate("link => getSelection().selectAllChildren(link.closest('tr').cells[1])")

    sooner = admitted_job(customer)
    Job.objects.filter(pk=sooner.pk).update(deadline_at=job.deadline_at - timedelta(minutes=1))
    Rate.objects.all().delete()

    expect(page.locator("#health.bad")).to_contain_text("tiny has no rates")
    expect(page.locator("#jobs td a")).to_have_text([sooner.public_id, job.public_id])
    expect(drain).to_be_focused()
    assert page.evaluate("String(getSelection())").strip() == "acme"


def test_a_double_click_and_a_reload_add_one_tenant_and_show_its_key(visit, page):
    visit(url("add", Tenant))
    page.get_by_label("Name").fill("lab")
    # As in a double click, the first reply is never shown.
    form = page.locator("form.dialog")
    form.evaluate("form => fetch('', { method: 'POST', body: new FormData(form) }).then(() => {})")
    page.get_by_role("button", name="Create").click()
    secret = page.locator("#secret").inner_text()

    page.reload()

    expect(page.locator("#secret")).to_have_text(secret)
    assert authenticate(secret) == ApiKey.objects.get(tenant__name="lab")
