import itertools
from datetime import timedelta

import pytest
from django.core.management import call_command
from django.db import transaction
from django.utils import timezone

from billing import allowances, ledger, reconciliation, tenants
from billing.models import Posting, Tenant, Wallet
from inferenceflow import tasks
from tests.races import overtaken_by

pytestmark = pytest.mark.django_db

_references = map(str, itertools.count())


def team(allowance=100, credit=0):
    return tenants.create_tenant(
        "team", monthly_allowance_micro_usd=allowance, credit_micro_usd=credit
    )


@transaction.atomic
def spend(tenant, amount, *, refund=0):
    hold = ledger.open_hold(tenant.pk, amount, reference=next(_references))
    with ledger.batch() as postings:
        postings.capture_up_to(hold, amount)
    ledger.close(hold, refund_micro_usd=refund)


def refill(months_on):
    allowances.refill_all(timezone.now().replace(day=1) + timedelta(days=31 * months_on))


def available():
    assert list(reconciliation.mismatches()) == []
    return Wallet.objects.get().available_micro_usd


def test_create_tenant_sets_the_terms_and_grants_the_first_month(capsys):
    call_command("create_tenant", "team", "--allowance", "250", "--weight", "3", "--credit", "1")

    tenant = tenants.authenticate(capsys.readouterr().out.splitlines()[-1]).tenant
    assert (tenant.weight, tenant.monthly_allowance_micro_usd) == (3, 250_000_000)
    assert available() == 251_000_000


def test_an_allowance_that_is_set_later_is_granted_once_in_that_month(settings):
    tenant = team(allowance=0)
    tasks.refill_allowances()
    Tenant.objects.update(monthly_allowance_micro_usd=100)

    tasks.refill_allowances()
    spend(tenant, 60)
    tasks.refill_allowances()

    assert available() == 40
    assert tasks.refill_allowances.name in settings.CELERY_BEAT_SCHEDULE


@pytest.mark.parametrize(
    ("spent", "refunded", "after"), [(0, 0, 150), (30, 0, 150), (120, 0, 130), (120, 30, 150)]
)
def test_the_allowance_is_spent_first_and_refilled_beside_other_credit(spent, refunded, after):
    spend(team(credit=50), spent, refund=refunded)

    refill(1)
    refill(1)

    assert available() == after


def test_what_is_unused_does_not_pile_up_and_downtime_grants_one_month():
    tenant = team()
    refill(1)
    spend(tenant, 70)

    refill(5)
    refill(3)  # From a host whose clock is behind.

    assert available() == 100
    granted = Posting.objects.filter(kind="credit").order_by("pk")
    assert [posting.amount_micro_usd for posting in granted] == [100, 70]


def test_allowance_that_a_running_job_holds_is_not_granted_again():
    hold = ledger.open_hold(team().pk, 80, reference="job")
    with ledger.batch() as postings:
        postings.capture_up_to(hold, 10)

    refill(1)
    ledger.close(ledger.lock_holds([hold.pk])[hold.pk])

    assert available() == 100


def test_a_lower_allowance_takes_nothing_away():
    tenant = team()
    Tenant.objects.update(monthly_allowance_micro_usd=20)

    refill(1)
    assert available() == 100
    spend(tenant, 95)
    refill(2)
    assert available() == 20


@pytest.mark.django_db(transaction=True)
def test_two_refills_at_once_grant_one():
    spend(team(), 100)
    finished = []

    with overtaken_by(lambda: finished.append(refill(1))):
        refill(1)

    assert (available(), len(finished)) == (100, 1)
