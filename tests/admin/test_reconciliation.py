from django.core.management import call_command

from billing.models import Wallet
from inferenceflow import tasks
from inferenceflow.models import BookCheck


def test_a_mismatch_is_shown_on_every_page_until_it_is_fixed(operator, customer, settings, caplog):
    tasks.check_books()
    Wallet.objects.update(available_micro_usd=5_000_001)
    tasks.check_books()  # Not due yet.
    assert "do not balance" not in operator.get("/admin/").text

    settings.RECONCILE_SECONDS = 0
    tasks.check_books()

    assert [record.levelname for record in caplog.records] == ["CRITICAL"]
    assert "do not balance" in operator.get("/admin/billing/tenant/").text
    assert (
        "5000001" in operator.get(f"/admin/inferenceflow/bookcheck/{BookCheck.ONLY}/change/").text
    )
    assert "do not balance" not in type(operator)().get("/admin/login/").text

    Wallet.objects.update(available_micro_usd=5_000_000)
    call_command("reconcile")
    assert "do not balance" not in operator.get("/admin/").text
