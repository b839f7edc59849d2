import re

import pytest
from django.contrib.auth.models import User
from django.contrib.sessions.models import Session

from billing import ledger, tenants
from billing.models import ApiKey, Posting, Tenant
from inferenceflow.sign_in import identities, sessions
from inferenceflow.sign_in.models import Identity
from inferenceflow.sign_in.provider import Person
from tests.console.pages import draft, submit, upload
from tests.factories import make_customer
from tests.races import overtaken_by
from tests.sign_in.conftest import answer

START = "/sign-in/customer"
SAM = {"email": "sam@example.com", "email_verified": True}


def secret_on(page):
    found = re.search(r"OPENAI_API_KEY=([\w-]+)", page.text)
    return found and found[1]


def test_a_first_sign_in_gives_an_empty_wallet_and_shows_a_key_once(sign_in):
    page = sign_in(START, "sam", **SAM)

    tenant = tenants.authenticate(secret_on(page)).tenant
    assert (tenant.name, Posting.objects.count()) == ("sam@example.com", 0)
    assert "no-store" in page.headers["Cache-Control"]
    assert secret_on(page) not in str([each.get_decoded() for each in Session.objects.all()])
    assert secret_on(page.client.get("/account/keys")) is None


def test_signing_in_again_opens_the_same_tenant_where_keys_are_made_and_revoked(sign_in):
    first = tenants.authenticate(secret_on(sign_in(START, "sam", **SAM)))

    page = sign_in(START, "sam", **SAM | {"email": "renamed@example.com"})
    second = secret_on(page.client.post("/account/keys", follow=True))
    page.client.post(f"/account/keys/{first.pk}/revoke")

    assert secret_on(page) is None
    assert ApiKey.objects.get(revoked_at=None) == tenants.authenticate(second)
    assert Tenant.objects.get() == first.tenant


@pytest.mark.parametrize("claims", [SAM, SAM | {"email_verified": False}, {}])
def test_an_email_opens_no_other_tenant_or_key(sign_in, claims):
    other = make_customer("sam@example.com")

    page = sign_in(START, "sam", **claims)

    assert tenants.authenticate(secret_on(page)).tenant != other.tenant
    assert page.client.post(f"/account/keys/{other.key.pk}/revoke").status_code == 404
    assert tenants.authenticate(other.secret)


def test_a_customer_is_no_operator_even_if_named_as_one(sign_in):
    page = sign_in(START, "sam", groups=["ops"])

    assert page.client.get("/admin/").status_code == 302
    assert not User.objects.exists()


def test_a_person_submits_a_batch_without_a_key_and_is_led_back_to_it(sign_in, harness):
    browser = sign_in(START, "sam", **SAM).client
    sam = sessions.Customer(Tenant.objects.get(), None)
    ledger.credit(sam.tenant.pk, 1_000_000, source="test", memo="Test")

    job = submit(browser, harness, draft(browser, sam, upload(browser, sam)))

    assert (job.status, job.api_key) == ("in_progress", None)
    assert sign_in(f"{START}?next=/batches/{job}", "sam").request["PATH_INFO"] == f"/batches/{job}"


def test_no_key_is_made_after_signing_out_or_being_blocked(sign_in, admin_client):
    left, stayed = (sign_in(START, "sam", **SAM).client for _ in range(2))

    left.post("/account/sign-out")
    left.post("/account/keys", follow=True)
    identity_page = f"/admin/inferenceflow/identity/{Identity.objects.get().pk}/change/"
    assert "sam@example.com" in admin_client.get(identity_page).text
    admin_client.post(identity_page, {"is_blocked": "on"})
    stayed.post("/account/keys", follow=True)

    assert ApiKey.objects.count() == 1
    assert sign_in(START, "sam", **SAM).status_code == 403


def test_the_switch_also_stops_a_sign_in_that_has_begun(provider, client, settings):
    callback = answer(client.get(START), "sam")

    settings.PUBLIC_BETA_ENABLED = False

    assert [client.get(path).status_code for path in (callback, START)] == [404] * 2
    assert not Tenant.objects.exists()


def test_the_switch_ends_a_persons_session(sign_in, settings):
    browser = sign_in(START, "sam").client

    settings.PUBLIC_BETA_ENABLED = False

    assert browser.get("/account/").status_code == 302


def test_the_switch_without_a_provider_says_what_is_missing(provider, client, settings):
    settings.OIDC_ISSUER = ""

    assert "OIDC_ISSUER" in client.get(START).text


@pytest.mark.django_db(transaction=True)
def test_two_first_sign_ins_at_once_make_one_tenant():
    person = Person(issuer="https://id.invalid", subject="sam", email="", groups=frozenset())
    admitted = []

    with overtaken_by(lambda: admitted.append(identities.admit_customer(person))):
        admitted.append(identities.admit_customer(person))

    assert [identity.tenant for identity in admitted] == [Tenant.objects.get()] * 2
