"""The timed reconciliation, which reads pages, against the command's, which reads one snapshot."""

import pytest
from django.core.management.color import no_style
from django.db import connection, transaction
from django.db.models import F
from django.test.utils import CaptureQueriesContext

from billing import ledger
from billing import reconciliation as of_ledger
from billing.models import Hold, Posting, Wallet
from scheduling.jobs import reconciliation
from scheduling.jobs.reconciliation import reconcile, reconcile_in_pages
from scheduling.models import Job, Outcome


@pytest.fixture(autouse=True)
def _small_pages(monkeypatch, db):
    # Pages are ranges of ids, and the ids that earlier tests used would make thousands of them.
    with connection.cursor() as cursor:
        for statement in connection.ops.sequence_reset_sql(no_style(), [Hold, Posting]):
            cursor.execute(statement)
    monkeypatch.setattr(of_ledger, "_PAGE_ROWS", 5)
    monkeypatch.setattr(of_ledger, "_PAGE_HOLDS", 2)
    monkeypatch.setattr(reconciliation, "_PAGE_OUTCOMES", 3)


def make_history(harness, customer, sizes):
    for size in sizes:
        harness.submit(customer, size)
    harness.run(harness.start_worker())


def test_pages_find_a_wrong_figure_in_any_row_however_old(harness, customer):
    make_history(harness, customer, [1, 2, 4])
    assert reconcile_in_pages() == []

    for model, field in [
        (Wallet, "available_micro_usd"),
        (Hold, "captured_micro_usd"),
        (Posting, "available_change"),
        (Job, "output_tokens"),
        (Outcome, "input_tokens"),
    ]:
        assert model.objects.exists(), model
        for pk in model.objects.values_list("pk", flat=True):
            with transaction.atomic(), connection.cursor() as cursor:
                cursor.execute("SET LOCAL session_replication_role = replica")  # No triggers.
                model.objects.filter(pk=pk).update(**{field: F(field) + 1})
                assert sorted(reconcile_in_pages()) == sorted(reconcile()) != []
                transaction.set_rollback(True)


@pytest.mark.django_db(transaction=True)
def test_money_that_moves_between_pages_is_no_mismatch_and_no_snapshot_spans_them(
    harness, customer, monkeypatch
):
    monkeypatch.setattr("scheduling.notify._after_commit", lambda send: None)
    make_history(harness, customer, [3, 3])
    read_pages, moves = of_ledger._pages, []

    def pages_with_credit_between(rows, size):
        for page in read_pages(rows, size):
            assert not connection.in_atomic_block
            moves.append(ledger.credit(customer.tenant.pk, 7, source=f"move {len(moves)}"))
            yield page

    monkeypatch.setattr(of_ledger, "_pages", pages_with_credit_between)
    with CaptureQueriesContext(connection) as queries:
        assert reconcile_in_pages() == []

    assert len(moves) > 3
    # One for the newest postings, and one for each job.
    assert sum("REPEATABLE READ" in query["sql"] for query in queries) == 3
