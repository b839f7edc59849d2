"""Purge a job's outcome rows once one of its result files has expired or been deleted."""

import time

from django.db import transaction
from django.utils import timezone

from scheduling import bulk
from scheduling.files.store import deleted_or_expired
from scheduling.models import Job

_TIME_LIMIT_SECONDS = 5  # The rest waits for the next run, so other tasks get their turn.


def purge_jobs() -> None:
    """Delete the lines of such jobs. Their totals and ledger postings are kept."""
    began = time.monotonic()
    due = Job.objects.filter(
        deleted_or_expired("output_file__") | deleted_or_expired("error_file__"), purged_at=None
    )
    for job in due.only("pk")[:1000]:
        with transaction.atomic():
            bulk.discard_lines(job)
            Job.objects.filter(pk=job.pk).update(purged_at=timezone.now())
        if time.monotonic() - began > _TIME_LIMIT_SECONDS:
            break
