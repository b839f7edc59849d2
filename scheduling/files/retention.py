"""A job's answers are kept as rows too, and these go when a result file does."""

import time

from django.db import transaction
from django.utils import timezone

from scheduling import bulk
from scheduling.files.store import dead
from scheduling.models import Job

_TURN_SECONDS = 5  # The rest waits for the next tick, so that other work gets this process.


def purge_jobs() -> None:
    """Delete the lines of jobs whose output or error file has gone. Totals and the ledger stay."""
    began = time.monotonic()
    due = Job.objects.filter(dead("output_file__") | dead("error_file__"), purged_at=None)
    for job in due.only("pk")[:1000]:
        with transaction.atomic():
            bulk.discard_lines(job)
            Job.objects.filter(pk=job.pk).update(purged_at=timezone.now())
        if time.monotonic() - began > _TURN_SECONDS:
            break
