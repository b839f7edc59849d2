import pytest

from billing.models import Posting, Wallet
from tests.admin.pages import hidden_fields

WALLETS = "/admin/billing/wallet/"


@pytest.fixture
def form(operator, customer):
    """The credit form as a browser would fill it in."""
    selection = {"action": "credit", "_selected_action": customer.tenant.pk, "index": 0}
    hidden = hidden_fields(operator.post(WALLETS, selection).text)
    return hidden | {"amount": "2.50", "reason": "Invoice 17"}


def test_a_form_sent_twice_credits_once(operator, form):
    for _ in range(2):
        assert "Credited $2.50 to acme" in operator.post(WALLETS, form, follow=True).text
    assert "another amount" in operator.post(WALLETS, form | {"amount": "3"}).text

    assert Wallet.objects.get().available_micro_usd == 7_500_000
    assert Posting.objects.latest("pk").memo == "Invoice 17 (by ops)"


def test_credit_needs_a_positive_amount_and_a_reason(operator, form):
    for fault in ({"amount": "0"}, {"amount": "-1"}, {"amount": "1,50"}, {"reason": " "}):
        assert operator.post(WALLETS, form | fault).context["form"].errors.keys() == fault.keys()

    assert Wallet.objects.get().available_micro_usd == 5_000_000


def test_staff_who_may_only_view_cannot_credit_or_issue(operator, form, staff):
    staff("view_wallet", "view_tenant", "view_apikey")

    assert operator.post(WALLETS, form).status_code == 200
    assert Wallet.objects.get().available_micro_usd == 5_000_000
    assert operator.post("/admin/billing/tenant/add/", {"name": "x"}).status_code == 403
    assert operator.get("/admin/billing/apikey/add/").status_code == 403
