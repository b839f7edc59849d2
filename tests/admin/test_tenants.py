import re

from billing.models import ApiKey, Posting, Tenant
from billing.tenants import authenticate

TENANTS, KEYS = "/admin/billing/tenant/", "/admin/billing/apikey/"


def test_a_new_tenant_gets_a_wallet_and_a_key(operator):
    page = operator.post(f"{TENANTS}add/", {"name": "lab", "credit": "12.50"})

    tenant = authenticate(secret_on(page)).tenant
    assert (tenant.name, tenant.wallet.available_micro_usd) == ("lab", 12_500_000)
    assert Posting.objects.get().kind == "credit"
    assert "$12.50" in operator.get(TENANTS).text


def test_a_team_gets_its_allowance_and_weight_at_once(operator):
    operator.post(f"{TENANTS}add/", {"name": "lab", "allowance": "40", "weight": 3})

    tenant = Tenant.objects.get()
    assert (tenant.weight, tenant.wallet.available_micro_usd) == (3, 40_000_000)
    assert 'value="40.00"' in operator.get(f"{TENANTS}{tenant.pk}/change/").text


def test_a_refused_tenant_is_explained_in_the_form(operator, customer):
    assert "exists already" in operator.post(f"{TENANTS}add/", {"name": "acme"}).text
    assert "not an amount" in operator.post(f"{TENANTS}add/", {"name": "b", "credit": "-1"}).text
    assert Tenant.objects.count() == 1


def test_a_secret_is_shown_once_and_kept_nowhere(operator, customer):
    page = operator.post(f"{KEYS}add/", {"tenant": customer.tenant.pk, "name": "ci"})

    secret = secret_on(page)
    key = authenticate(secret)
    assert (key.tenant, key.name) == (customer.tenant, "ci")
    assert "no-store" in page.headers["Cache-Control"]
    for url in ("/admin/", KEYS, f"{KEYS}{key.pk}/change/", f"{KEYS}{key.pk}/history/"):
        assert secret not in operator.get(url).text


def test_only_the_selected_key_is_revoked(operator, customer):
    other = secret_on(operator.post(f"{KEYS}add/", {"tenant": customer.tenant.pk}))

    operator.post(KEYS, {"action": "revoke", "_selected_action": customer.key.pk, "confirmed": 1})

    assert authenticate(customer.secret) is None
    assert authenticate(other) == ApiKey.objects.get(revoked_at=None)


def test_a_tenants_history_has_the_old_and_new_values(operator, customer):
    form = {"name": "acme", "weight": 1, "monthly_allowance_micro_usd": "40"}
    operator.post(f"{TENANTS}{customer.tenant.pk}/change/", form | {"max_concurrent_requests": 0})

    assert (
        "Changed monthly allowance from $0.00 to $40.00. "
        "Changed max concurrent requests from empty to 0."
    ) in operator.get(f"{TENANTS}{customer.tenant.pk}/history/").text


def secret_on(page):
    return re.search(r'id="secret"[^>]*>([^<]+)<', page.text)[1]
