"""A job's last two status changes. The caller holds the job's lock."""

import logging
from datetime import datetime

from django.utils import timezone

from scheduling import notify
from scheduling.models import Event, Job

logger = logging.getLogger(__name__)


def begin_finalizing(job: Job, stop: Job.Stop | None = None) -> None:
    """Stop leasing, accepting and billing the job's requests, and ask for its result files."""
    job.stop = stop or ""
    job.credit_needed_micro_usd = 0
    status = Job.Status.CANCELLING if stop == Job.Stop.CANCELLED else Job.Status.FINALIZING
    _enter(job, status, timezone.now())
    notify.request_task_for(job)


def end(job: Job, status: Job.Status, now: datetime | None = None) -> None:
    """Set the job's final status, and record the event that webhooks are sent for."""
    _enter(job, status, now or timezone.now())
    Event.objects.create(job=job, kind=f"batch.{status}")
    logger.info("ended as %s", status, extra={"job": job.public_id})


def _enter(job: Job, status: Job.Status, now: datetime) -> None:
    if job.status not in Job.ACTIVE:
        raise RuntimeError(f"{job} is {job.status}, and cannot become {status}")
    job.status = status
    setattr(job, f"{status}_at", now)
    job.save()
