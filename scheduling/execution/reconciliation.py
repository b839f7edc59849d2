"""Proof that the books balance: wallets against the ledger, and captures against usage."""

from collections.abc import Iterator

from django.db import connection, transaction

from billing import reconciliation
from billing.reconciliation import unequal
from scheduling.models import Job, Outcome


def reconcile() -> list[str]:
    """One sentence for each mismatch. It reads one snapshot, so jobs may run meanwhile."""
    owns_transaction = not connection.in_atomic_block
    with transaction.atomic(), connection.cursor() as cursor:
        if owns_transaction:
            cursor.execute("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ READ ONLY")
        return [*reconciliation.mismatches(), *_usage_mismatches(), *_charge_mismatches()]


def _usage_mismatches() -> Iterator[str]:
    jobs = Job.objects.filter(purged_at=None)  # A purged job's totals are all that is left of it.
    for field in ("input_tokens", "output_tokens"):
        yield from unequal(jobs, field, Outcome.objects.all(), "job", field)


def _charge_mismatches() -> Iterator[str]:
    for job in Job.objects.select_related("hold").iterator():
        captured, cost = job.hold.captured_micro_usd if job.hold else 0, job.price.cost(job.usage)
        if captured != cost:
            yield f"{job}: {captured} micro-USD were captured, but its usage costs {cost}."
        if job.hold and (job.hold.closed_at is None) != (job.status in Job.ACTIVE):
            state = "closed" if job.hold.closed_at else "open"
            yield f"{job}: it is {job.status}, but its hold is {state}."
