"""A job's last two status changes. The caller holds the jobs' locks."""

import logging
from collections.abc import Collection, Mapping
from datetime import datetime

from django.utils import timezone

from billing.rows import update_rows
from scheduling import notify
from scheduling.files.sizes import max_small_result_lines
from scheduling.models import Event, Job

logger = logging.getLogger(__name__)


def begin_finalizing(job: Job, stop: Job.Stop | None = None) -> None:
    """Stop leasing, accepting and billing the job's requests, and ask for its result files."""
    job.save()
    begin_finalizing_all([job], stop)


def begin_finalizing_all(jobs: Collection[Job], stop: Job.Stop | None = None) -> None:
    """`begin_finalizing` for many jobs, in one statement. It saves only the fields that it sets."""
    status = Job.Status.CANCELLING if stop == Job.Stop.CANCELLED else Job.Status.FINALIZING
    for job in jobs:
        job.stop, job.credit_needed_micro_usd = stop or "", 0
    _enter(dict.fromkeys(jobs, status), timezone.now(), "stop", "credit_needed_micro_usd")
    # Whoever serves a tenant's job then looks for its next, so one message for a queue will do.
    most = max_small_result_lines()
    for job in {(job.tenant_id, job.total_requests > most): job for job in jobs}.values():
        notify.request_task_for(job)


def end(job: Job, status: Job.Status) -> None:
    """Set the job's final status, and record the event that webhooks are sent for."""
    job.save()
    end_all({job: status}, timezone.now())


def end_all(statuses: Mapping[Job, Job.Status], now: datetime) -> None:
    """`end` for many jobs, in two statements. It saves only the fields that it sets."""
    _enter(statuses, now)
    batches = [job for job in statuses if not job.is_rolling]
    Event.objects.bulk_create(Event(job=job, kind=f"batch.{job.status}") for job in batches)
    for job in statuses:
        logger.info("ended as %s", job.status, extra={"job": job.public_id})


def _enter(statuses: Mapping[Job, Job.Status], now: datetime, *other_fields: str) -> None:
    for job, status in statuses.items():
        if job.status not in Job.ACTIVE:
            raise RuntimeError(f"{job} is {job.status}, and cannot become {status}")
        job.status = status
        setattr(job, f"{status}_at", now)
    times = {f"{status}_at" for status in statuses.values()}
    update_rows(statuses.keys(), ["status", *times, *other_fields])
