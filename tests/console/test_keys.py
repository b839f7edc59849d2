import re
from datetime import timedelta

import pytest
from django.db.models import F

from billing import tenants
from billing.models import ApiKey
from inferenceflow.console.views.keys import MAX_LIVE_KEYS
from tests.console.pages import text_of, token_of
from tests.races import overtaken_by

KEYS = "/account/keys"


def secret_on(page):
    found = re.search(r"OPENAI_API_KEY=([\w-]+)", page.text)
    return found and found[1]


def test_a_form_sent_again_shows_the_same_key_but_only_for_a_while(browser, customer):
    form = token_of(browser.get(KEYS)) | {"name": "<b>Nightly"}

    first, again = (secret_on(browser.post(KEYS, form)) for _ in range(2))
    ApiKey.objects.update(created_at=F("created_at") - timedelta(hours=1))
    late = browser.post(KEYS, form)

    assert first == again
    assert tenants.authenticate(first).name == "<b>Nightly"
    assert (secret_on(late), secret_on(browser.get(KEYS))) == (None, None)
    assert "It is not shown again" in late.text
    assert "<b>" not in late.text
    assert customer.tenant.keys.count() == 2


@pytest.mark.django_db(transaction=True)
def test_two_clicks_at_once_make_one_key(browser, customer):
    form, shown = token_of(browser.get(KEYS)), []

    with overtaken_by(lambda: shown.append(secret_on(browser.post(KEYS, form)))):
        shown.append(secret_on(browser.post(KEYS, form)))

    assert tenants.authenticate(shown[0]) == tenants.authenticate(shown[1]) is not None
    assert customer.tenant.keys.count() == 2


def test_keys_are_limited(browser):
    pages = [
        browser.post(KEYS, token_of(browser.get("/batches/new"))) for _ in range(MAX_LIVE_KEYS)
    ]

    assert ApiKey.objects.count() == MAX_LIVE_KEYS
    assert "No key was made" in pages[-1].text


def test_a_key_is_revoked_only_after_its_confirmation(browser, customer):
    address = f"{KEYS}/{customer.key.pk}/revoke"

    question = browser.get(address)
    assert "you will be signed out" in question.text
    assert tenants.authenticate(customer.secret)
    page = browser.post(address, follow=True)

    assert tenants.authenticate(customer.secret) is None
    assert "is revoked. API key Sign in" in text_of(page)
