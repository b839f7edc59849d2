"""Reconciliation: checking wallets against the ledger, and each job's charges against its usage."""

from collections.abc import Iterator
from itertools import accumulate

from django.db.models import QuerySet

from billing import reconciliation
from billing.reconciliation import bad_totals, snapshot
from scheduling.jobs.rolling import repriced_cost
from scheduling.models import Job, Outcome

_PAGE_JOBS = 500
_PAGE_OUTCOMES = 100_000  # A larger job has a page to itself.


def reconcile() -> list[str]:
    """Return a sentence for each mismatch. It reads one snapshot, so jobs may run meanwhile."""
    with snapshot():
        return [*reconciliation.mismatches(), *_job_mismatches(Job.objects.all())]


def reconcile_in_pages() -> list[str]:
    """Run the same checks as `reconcile`, on many short snapshots.

    While a snapshot is held, PostgreSQL keeps every deleted row, and the dispatcher has to skip
    over all the requests that have ended since.
    """
    found = reconciliation.mismatches_in_pages()
    for jobs in _pages_of_jobs():
        with snapshot():
            found += _job_mismatches(jobs)
    return found


def _pages_of_jobs() -> Iterator[QuerySet[Job]]:
    sizes, last = Job.objects.order_by("pk").values_list("pk", "total_requests"), 0
    while page := list(sizes.filter(pk__gt=last)[:_PAGE_JOBS]):
        fitting = sum(total <= _PAGE_OUTCOMES for total in accumulate(size for _, size in page))
        first, last = page[0][0], page[max(1, fitting) - 1][0]
        yield Job.objects.filter(pk__range=(first, last))


def _job_mismatches(jobs: QuerySet[Job]) -> Iterator[str]:
    kept = jobs.filter(purged_at=None)  # A purged job has totals, but no outcomes to check.
    for field in ("input_tokens", "output_tokens"):
        yield from bad_totals(kept, field, Outcome.objects.all(), "job", field)
    for job in jobs.select_related("hold").iterator():
        captured, cost = job.hold.captured_micro_usd if job.hold else 0, job.price.cost(job.usage)
        if captured != cost:
            yield f"{job}: {captured} micro-USD were captured, but its usage costs {cost}."
        if job.is_rolling and job.hold and job.hold.cost_micro_usd > repriced_cost(job):
            yield f"{job}: it was refunded too little for its late or unsent answers."
        if job.hold and (job.hold.closed_at is None) != (job.status in Job.ACTIVE):
            state = "closed" if job.hold.closed_at else "open"
            yield f"{job}: it is {job.status}, but its hold is {state}."
