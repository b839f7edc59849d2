import csv
import io
from datetime import UTC, datetime
from decimal import Decimal
from unittest import mock

import pytest
from django.core.management import CommandError, call_command

from billing import tenants
from billing.models import Posting
from scheduling import bulk
from tests.factories import make_customer
from tests.scheduling.harness import fresh

LAST_OF_YEAR = datetime(2025, 12, 31, 23, 59, 50, tzinfo=UTC)
NEW_YEAR = datetime(2026, 1, 1, 0, 0, 0, tzinfo=UTC)


@pytest.fixture
def clock():
    with mock.patch("django.utils.timezone.datetime", wraps=datetime) as patched:
        patched.now.return_value = LAST_OF_YEAR
        yield patched.now


def statement(month, *options):
    out = io.StringIO()
    call_command("statement", "--month", month, *options, stdout=out)
    return list(csv.DictReader(io.StringIO(out.getvalue())))


def figures(row):
    return [row[name] for name in list(row)[-6:]]


def test_a_late_job_is_split_at_the_months_end_as_the_ledger_is(clock, harness, customer):
    job, worker = harness.submit(customer, 3, window="10s"), harness.start_worker()
    first, second, failing = worker.take()
    worker.answer(first)
    harness.dispatch()
    clock.return_value = NEW_YEAR
    worker.answer(second, output_tokens=1)
    worker.answer(failing, status_code=400)
    worker.beat()
    harness.dispatch()
    clock.return_value = NEW_YEAR.replace(second=1)
    harness.run_background_tasks()
    bulk.discard_lines(job)
    type(job).objects.update(purged_at=NEW_YEAR)

    (december,), (january,) = statement("2025-12"), statement("2026-01")

    assert list(december.values())[:5] == [
        "2025-12",
        "acme",
        customer.key.hint,
        "tiny",
        job.public_id,
    ]
    assert figures(december) == ["1", "11", "10", "0.000093", "0.000000", "0.000093"]
    assert figures(january) == ["1", "11", "1", "0.000039", "0.000088", "-0.000049"]
    assert fresh(job).hold.cost_micro_usd == 93 - 49
    assert statement("2025-11") == []


def test_rows_add_up_to_each_wallets_postings(clock, harness, customer):
    other = make_customer("other")
    for sender, lines in ((customer, 2), (other, 3)):
        harness.submit(sender, lines)
    customer.key = tenants.authenticate(tenants.issue_key(customer.tenant, name="ci"))
    harness.submit(customer, 5)
    harness.run(harness.start_worker())

    rows = statement("2025-12")

    assert [(row["tenant"], row["key"][:2], row["requests"]) for row in rows] == [
        ("acme", "ci", "5"),
        ("acme", "sk", "2"),
        ("other", "sk", "3"),
    ]
    totals = statement("2025-12", "--by", "tenant")
    assert [total["tenant"] for total in totals] == ["acme", "other"]
    for total in totals:
        captures = Posting.objects.filter(wallet__tenant__name=total["tenant"], kind="capture")
        assert Decimal(total["cost_usd"]) * 10**6 == sum(p.amount_micro_usd for p in captures) > 0
    assert statement("2025-12", "--tenant", "other") == rows[2:]


def test_names_are_never_formulas(clock, harness, tmp_path):
    customer = make_customer('=1+1,"Zoë"')
    customer.key = tenants.authenticate(tenants.issue_key(customer.tenant, name=" @SUM(A1)"))
    harness.submit(customer, 1)
    harness.run(harness.start_worker())

    call_command("statement", "--month", "2025-12", "-o", str(tmp_path / "out.csv"))

    (row,) = csv.DictReader(io.StringIO((tmp_path / "out.csv").read_text("utf-8-sig")))
    assert (row["tenant"], row["key"][:9]) == ('\'=1+1,"Zoë"', "'@SUM(A1)")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["2025-13"], "such as 2026-11"),
        (["9999-12"], "has not begun"),
        (["2025-01", "--tenant", "nobody"], "No tenant is named"),
        (["2025-01", "-o", "/"], "cannot be written"),
    ],
)
def test_a_refusal_names_its_cause(db, arguments, cause):
    with pytest.raises(CommandError, match=cause):
        statement(*arguments)
