"""Who gets in, what they can see, and what a page may load."""

import pytest
from django.contrib.sessions.models import Session
from django.core.files.uploadedfile import SimpleUploadedFile
from django.test import Client

from billing import tenants
from billing.models import ApiKey
from inferenceflow.sign_in.models import Identity
from scheduling.models import Job
from tests.console.pages import answer, draft, link, run_steps, signed_in, submit, text_of, upload
from tests.factories import make_customer

PAGES = ["/", "/batches/new", "/account/", "/account/keys"]


@pytest.mark.parametrize("page", PAGES)
def test_a_page_opens_after_signing_in_with_a_key(client, customer, page):
    sign_in = client.get(page).url
    wrong = client.post(sign_in, {"key": "sk-if-wrong"})
    right = client.post(sign_in, {"key": f' OPENAI_API_KEY="{customer.secret}"\n'}, follow=True)

    assert "wrong or was revoked" in wrong.text
    assert right.redirect_chain == [(page, 302)]
    assert "acme $10.00 available" in text_of(right)
    assert "no-store" in right.headers["Cache-Control"]
    assert customer.secret not in str([each.get_decoded() for each in Session.objects.all()])


@pytest.mark.parametrize("elsewhere", ["https://elsewhere.invalid/", "//elsewhere.invalid", "x"])
def test_signing_in_leads_to_no_other_site(client, customer, elsewhere):
    reply = client.post("/sign-in", {"key": customer.secret}, query_params={"next": elsewhere})

    assert reply.url == "/"


@pytest.mark.parametrize(
    "end",
    [
        lambda browser, customer: tenants.revoke_key(customer.key),
        lambda browser, customer: Identity.objects.create(tenant=customer.tenant, is_blocked=True),
        lambda browser, customer: browser.post("/account/sign-out"),
    ],
)
def test_a_form_sent_after_the_session_has_ended_says_so(browser, customer, end):
    other = tenants.authenticate(tenants.issue_key(customer.tenant))
    end(browser, customer)

    page = browser.post(f"/account/keys/{other.pk}/revoke", follow=True)

    assert "Your session has ended, so nothing was changed" in page.text
    assert ApiKey.objects.get(pk=other.pk).revoked_at is None
    assert [browser.get(page).status_code for page in PAGES] == [302] * len(PAGES)


def test_one_browser_can_be_in_the_admin_and_the_console(admin_client, customer):
    admin_client.post("/sign-in", {"key": customer.secret})
    assert admin_client.get("/").status_code == 200

    admin_client.post("/account/sign-out")

    assert admin_client.get("/admin/billing/tenant/").status_code == 200
    assert signed_in(customer).get("/admin/").status_code == 302


def test_a_second_tenant_sees_and_changes_nothing(browser, customer, harness):
    prompt_page = upload(browser, customer)
    deadline_page = draft(browser, customer, prompt_page)
    job = submit(browser, harness, deadline_page)
    answer(harness, harness.start_worker())
    browser.get(batch := f"/batches/{job}")
    run_steps(customer)
    download = link(browser.get(batch), "Download the table")
    outsider = signed_in(make_customer("outsider"))
    both = [
        prompt_page,
        deadline_page,
        f"{batch}/cancel",
        f"/account/keys/{customer.key.pk}/revoke",
    ]

    gets = [outsider.get(page) for page in [*both, batch, download]]
    posts = [outsider.post(page, {"tier": "1h"}) for page in [*both, f"{batch}/retry"]]

    assert {reply.status_code for reply in gets + posts} == {404}
    assert not any("reviews" in outsider.get(page).text for page in PAGES)
    assert str(job) not in outsider.get("/account/").text
    assert Job.objects.count() == 1


@pytest.mark.parametrize("page", ["/batches/new", "/account/keys", "/account/top-up", "/sign-in"])
def test_a_form_from_another_site_is_refused(browser, page):
    forged = Client(enforce_csrf_checks=True)
    forged.cookies = browser.cookies

    reply = forged.post(page)

    assert (reply.status_code, "Nothing was changed" in reply.text) == (403, True)


def test_no_page_may_run_inline_scripts_or_load_from_elsewhere(browser, admin_client, client):
    pages = [*map(browser.get, [*PAGES, "/absent"]), client.get("/sign-in")]
    pages += [client.get("/admin/login/"), admin_client.get("/admin/billing/tenant/")]

    for page in pages:
        parts = (part.split() for part in page["Content-Security-Policy"].split(";"))
        policy = {name: set(sources) for name, *sources in parts}
        assert policy["default-src"] == {"'self'"}
        assert policy.get("script-src", set()) <= {"'self'", "'unsafe-eval'"}
    assert "unsafe" not in pages[0]["Content-Security-Policy"]


def test_an_sdk_without_v1_in_its_address_is_still_told_so(customer):
    sdk = Client(enforce_csrf_checks=True, headers={"Authorization": f"Bearer {customer.secret}"})

    for reply in (sdk.get("/batches/batch_1"), sdk.post("/batches/batch_1/cancel")):
        assert "Routes start with /v1" in reply.json()["error"]["message"]


def test_only_a_customer_may_send_a_large_file(browser, client):
    def send(sender):
        return sender.post("/batches/new", {"file": SimpleUploadedFile("a.csv", b"a\n" * 2**20)})

    assert (send(browser).status_code, send(client).status_code) == (302, 413)
    assert "Your session has ended" in send(client).text
