"""A form that is sent twice acts once, and both requests get the same reply."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from datetime import timedelta

import pytest
from django.contrib.admin.models import LogEntry
from django.contrib.auth.models import Group, User
from django.db import connection
from django.test import Client
from django.utils import timezone

from billing import tenants
from billing.models import ApiKey, Rate, Tenant
from inferenceflow.admin import repeats
from inferenceflow.models import SentForm
from scheduling.models import Job, Worker
from tests.admin.pages import hidden_fields, url
from tests.admin.test_catalog import RATE
from tests.admin.test_tenants import secret_on


def filled_in(browser, address, **fields):
    token = hidden_fields(browser.get(address).text)["csrfmiddlewaretoken"]
    return {"csrfmiddlewaretoken": token, **fields}


@pytest.mark.parametrize("model", [Tenant, ApiKey])
def test_a_repeat_shows_the_same_key_and_issues_no_other(operator, customer, model):
    address, fields = url("add", model), {"name": "lab", "tenant": customer.tenant.pk}
    form = filled_in(operator, address, **fields)

    first, second = (secret_on(operator.post(address, form)) for _ in range(2))

    assert first == second
    assert tenants.authenticate(first) == ApiKey.objects.exclude(pk=customer.key.pk).get()
    assert (LogEntry.objects.count(), SentForm.objects.count()) == (1, 0)


def test_an_equal_form_from_a_new_page_issues_another_key(operator, customer):
    address = url("add", ApiKey)
    for _ in range(2):
        operator.post(address, filled_in(operator, address, tenant=customer.tenant.pk))

    assert ApiKey.objects.count() == 3


@pytest.mark.parametrize("field", ["created_at", "revoked_at"])
def test_a_late_repeat_neither_shows_nor_issues_a_key(operator, field):
    address = url("add", Tenant)
    form = filled_in(operator, address, name="lab")
    secret = secret_on(operator.post(address, form))
    ApiKey.objects.update(**{field: timezone.now() - timedelta(minutes=6)})

    page = operator.post(address, form, follow=True)

    assert ("already issued" in page.text, secret in page.text) == (True, False)
    assert ApiKey.objects.count() == 1


def test_a_repeat_of_any_other_form_gets_the_first_ones_reply(operator, customer, job, worker):
    def action(name, row):
        fields = {"action": name, "_selected_action": row.pk, "confirmed": "yes"}
        return url("changelist", type(row)), fields

    password = {"password1": "a long phrase", "password2": "a long phrase"}
    forms = [
        (url("add", Rate), RATE),
        (url("delete", Rate, Rate.objects.first().pk), {"post": "yes"}),
        (url("add", Group), {"name": "support"}),
        (url("add", User), {"username": "kim", "usable_password": "true", **password}),
        (url("change", Worker, worker.pk), {"hourly_cost_micro_usd": "2"}),
        action("revoke", customer.key),
        action("drain", worker),
        action("resume", worker),
        action("cancel", job),
    ]
    for address, fields in forms:
        form = filled_in(operator, "/admin/", **fields)

        pages = [operator.post(address, form, follow=True) for _ in range(2)]

        said = [[(each.level_tag, each.message) for each in p.context["messages"]] for p in pages]
        assert [level for level, _ in said[0]] == ["success"], address
        assert (said[0], pages[0].redirect_chain) == (said[1], pages[1].redirect_chain)
    assert LogEntry.objects.count() == len(forms)
    assert Job.objects.get().status == "cancelling"


def test_a_repeat_waits_for_the_first_request(transactional_db, operator, monkeypatch):
    address = url("add", Tenant)
    form = filled_in(operator, address, name="lab", credit="5")
    create, is_waiting = tenants.create_tenant, threading.Event()

    def create_slowly(*args, **kwargs):
        assert is_waiting.wait(30)
        return create(*args, **kwargs)

    def send(_):
        browser = Client()
        browser.cookies = operator.cookies
        with closing(connection):
            return secret_on(browser.post(address, form))

    monkeypatch.setattr(tenants, "create_tenant", create_slowly)
    monkeypatch.setattr(repeats, "sleep", lambda _: is_waiting.set())
    with ThreadPoolExecutor(2) as pool:
        (secret,) = set(pool.map(send, range(2)))

    assert tenants.authenticate(secret).tenant.wallet.available_micro_usd == 5_000_000
