"""Revenue against GPU cost, worked by hand."""

from datetime import UTC, datetime, timedelta

import pytest
from django.utils import timezone

from billing.models import Hold, Tenant
from inferenceflow.admin.overview.money import earnings
from inferenceflow.admin.overview.periods import MONEY_PERIODS
from inferenceflow.operations import calibration
from scheduling.fleet.registration import HeartbeatRecorder
from scheduling.models import ServedModel, Worker
from tests.admin.pages import panel, rent
from tests.factories import make_customer, make_model
from tests.scheduling.harness import FakeWorker

NOW = datetime(2025, 3, 1, 12, 30, tzinfo=UTC)
USD = 1_000_000


def record_heartbeat(model, name, heartbeat, now):
    worker = model.workers.filter(name=name).first() or Worker(served_model=model, name=name)
    recorder = HeartbeatRecorder(model, now)
    recorder.record_heartbeat(worker, heartbeat)
    recorder.save()
    return worker


@pytest.fixture(autouse=True)
def model(db):
    make_model()


def ago(hours):
    return NOW - timedelta(hours=hours)


def last_day():
    return earnings(MONEY_PERIODS["24h"], NOW)


def bill(customer, usd, closed_at, refunded=0):
    Hold.objects.create(
        wallet=customer.wallet,
        reference=str(Hold.objects.count()),
        captured_micro_usd=round(usd * USD),
        refunded_micro_usd=refunded * USD,
        closed_at=closed_at,
    )


def run_worker(name, start, end):
    """Record one start of a worker, by its first and last heartbeat."""
    fake = FakeWorker(None, None)
    for moment in (start, end):
        record_heartbeat(ServedModel.objects.get(), name, fake.heartbeat(), moment)


def test_revenue_is_what_customers_were_charged_less_refunds(customer):
    bill(customer, 100, ago(23.6))
    bill(customer, 5, ago(23.5))
    bill(customer, 7, ago(1), refunded=3)
    bill(customer, 2, None)
    for use in Tenant.InternalUse:
        bill(make_customer(use), 1000, ago(1))
        Tenant.objects.filter(name=use).update(internal_use=use)

    assert last_day().revenues == [5 * USD, *[0] * 21, 4 * USD, 2 * USD]
    assert (last_day().cost, last_day().margin) == (0, 11 * USD)


def test_own_workers_cost_their_hours_up_at_their_own_price_or_their_models():
    run_worker("a", ago(30), ago(23))  # Half an hour of it is in the period.
    run_worker("a", ago(2), ago(0))
    run_worker("b", ago(1), ago(0.5))
    ServedModel.objects.update(hourly_cost_micro_usd=2 * USD)
    Worker.objects.filter(name="b").update(hourly_cost_micro_usd=10 * USD)

    assert last_day().costs == [1 * USD, *[0] * 20, 1 * USD, 7 * USD, 1 * USD]
    assert last_day().margin == -10 * USD


def test_a_rented_machine_costs_its_estimate_and_its_worker_nothing_more():
    gone = rent("r1", ago(3), state="gone", gone_at=ago(1.5), ancillary_micro_usd=USD // 4)
    running = rent("r2", ago(0.25), state="active")
    rent("r3", ago(5), state="never_created")
    rent("r4", ago(50), state="gone", gone_at=ago(40))
    run_worker("r1", ago(2.9), ago(1.5))

    assert last_day().cost == gone.spend_micro_usd(NOW) + running.spend_micro_usd(NOW) == 3_750_000


def test_an_unknown_cost_is_never_taken_for_nothing(operator, customer):
    now = timezone.now()
    bill(customer, 9, now)
    rent("r1", now - timedelta(hours=3), state="gone", gone_at=now - timedelta(hours=2))
    run_worker("a", now - timedelta(hours=1), now)

    page = operator.get("/admin/")

    assert "Margin unknown" in panel(page, "margin")
    assert "Revenue $9.00 GPU cost unknown (at least $2.00)" in panel(page, "money")
    assert "costs an hour for tiny" in panel(page, "money")
    assert None in page.context["money"]["earnings"].costs

    ServedModel.objects.update(hourly_cost_micro_usd=0)
    assert "$7.00 in the last 30 days" in panel(operator.get("/admin/?period=30d"), "margin")
    assert "$7.00 in the last 24 hours" in panel(operator.get("/admin/?period=x"), "margin")


@pytest.mark.parametrize("name", ["experiment: x", calibration.TENANT])
def test_no_name_makes_a_customer_internal(customer, name):
    bill(customer, 5, ago(1))
    Tenant.objects.update(name=name)

    assert last_day().revenue == 5 * USD


def test_calibration_keeps_to_its_own_tenant_whoever_has_its_name():
    namesake = make_customer(calibration.TENANT, 1)
    own = calibration._funded_key().tenant
    Tenant.objects.filter(pk=own.pk).update(name="renamed")

    assert calibration._funded_key().tenant == own != namesake.tenant
    assert namesake.wallet.available_micro_usd == 1


@pytest.mark.parametrize(
    ("revenue", "cost", "shown"),
    [
        (1.004, 0.995001, ("$1.00", "$1.00", "$0.00")),
        (5.126, 2.004, ("$5.13", "$2.00", "$3.13")),
        (0.043219, 2.004567, ("$0.0432", "$2.0046", "-$1.9614")),
        (0.000314, 0.25, ("$0.000314", "$0.25", "-$0.249686")),
        (0, 0.123456, ("$0.00", "$0.12", "-$0.12")),
    ],
)
def test_revenue_less_cost_is_the_margin_as_shown(operator, customer, revenue, cost, shown):
    now = timezone.now()
    bill(customer, revenue, now)
    rent("r1", now, state="gone", gone_at=now, ancillary_micro_usd=round(cost * USD))

    page = operator.get("/admin/")

    assert f"Revenue {shown[0]} GPU cost {shown[1]} " in panel(page, "money")
    assert f"Margin {shown[2]} in" in panel(page, "margin")
