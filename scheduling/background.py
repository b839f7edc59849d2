"""The control worker's background tasks (validation, result files), shared fairly by tenants.

A job's status and size put it in one of the `queues`. A message only says that a queue has work:
the process that gets it serves the least recently served tenant, who has at most one job running in
each queue. So a tenant gains nothing by sending many files, and cannot occupy every process.
"""

import logging
import os
import time
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta

from django.conf import settings
from django.db import Error
from django.db.models import Count, Q, QuerySet
from django.utils import timezone

from scheduling import notify
from scheduling.files import sizes
from scheduling.intake.admission import admit_job, fail_job
from scheduling.intake.errors import LineError
from scheduling.intake.validation import ValidationCancelledError, validate_job
from scheduling.jobs.finishing import finish_job
from scheduling.locks import Lock, try_lock
from scheduling.models import Job
from scheduling.queues import Queue

logger = logging.getLogger(__name__)

MAX_VALIDATION_ATTEMPTS = 10
# A burst of small files is validated before any is admitted, so each prediction counts the others.
# No job waits for longer than this, or than this share of its completion window.
MAX_BURST_WAIT = timedelta(seconds=5)
_BURST_SHARE = 0.02
_ADMISSIONS_PER_TASK = 16
_POLL_SECONDS = 0.03
_INTERRUPTED = "Its process or connection ended"
_TENANT_LOCKS = {
    Queue.SMALL_INPUTS: Lock.SMALL_INPUTS,
    Queue.LARGE_INPUTS: Lock.LARGE_INPUTS,
    Queue.SMALL_RESULTS: Lock.SMALL_RESULTS,
    Queue.LARGE_RESULTS: Lock.LARGE_RESULTS,
}

# When this process last served each tenant. Round-robin within each process is fair enough.
_served_at: dict[tuple[Queue, int], float] = {}


def serve_queue(queue: Queue) -> None:
    """Advance one job, of the least recently served tenant."""
    backlogs = dict(_due(queue).values_list("tenant_id").annotate(Count("pk")))
    for tenant_id in sorted(backlogs, key=lambda t: (_served_at.get((queue, t), 0), backlogs[t])):
        if _serve_tenant(queue, tenant_id):
            _served_at[queue, tenant_id] = time.monotonic()
            # Check after releasing the lock, since a message that came meanwhile did nothing.
            # The job may also have moved to another queue.
            for each in Queue:
                if (_due(each) if each == queue else _due(each).filter(tenant=tenant_id)).exists():
                    notify.request_task(each)
            return


def run_inline(tenant_id: int, *, large: bool) -> None:
    """Run a tenant's next result and input steps without Celery, for tests and benchmarks."""
    for results in (True, False):
        _serve_tenant(Queue.of(results=results, large=large), tenant_id)


def request_due_tasks() -> None:
    for queue in Queue:
        tenants = _due(queue).values("tenant_id").distinct().count()
        for _ in range(min(tenants, settings.CONTROL_CONCURRENCY)):
            notify.request_task(queue)


def end_cancelled_inputs() -> None:
    """End the cancelled jobs that wait for a large file's validation, without reading the file."""
    unread = Job.objects.filter(_has_large_input(), status=Job.Status.CANCELLING, validated_at=None)
    for job_id in unread.values_list("pk", flat=True):
        with try_lock(Lock.VALIDATION, job_id) as acquired:  # A running validation stops by itself.
            if acquired and unread.filter(pk=job_id).exists():
                fail_job(job_id, [])


def _serve_tenant(queue: Queue, tenant_id: int) -> bool:
    """Advance the tenant's next job. Returns False if another process serves it in this queue."""
    with try_lock(_TENANT_LOCKS[queue], tenant_id) as acquired:
        if acquired:
            work = _finish_one if queue.writes_results else _validate_and_admit
            work(_due(queue).filter(tenant=tenant_id).order_by("pk"), large=queue.is_large)
    return acquired


def _due(queue: Queue) -> QuerySet[Job]:
    is_new = Q(validated_at=None) | Q(status=Job.Status.VALIDATING)
    is_large = _has_large_results() if queue.writes_results else _has_large_input()
    return Job.objects.filter(
        ~is_new if queue.writes_results else is_new,
        is_large if queue.is_large else ~is_large,
        Q(retry_at=None) | Q(retry_at__lte=timezone.now()),
        status__in=Job.IN_BACKGROUND,
    )


def _has_large_input() -> Q:
    return Q(input_file__size_bytes__gt=settings.LARGE_FILE_BYTES) | Q(unpacks_large=True)


def _has_large_results() -> Q:
    return Q(total_requests__gt=sizes.max_small_result_lines()) | Q(has_large_results=True)


def _attempt(step: Callable[[Job], None], job: Job) -> None:
    # Count the attempt first, so that a file which kills this process also runs out of attempts.
    row = Job.objects.filter(pk=job.pk)
    backoff = timedelta(seconds=min(2**job.attempts, 60))
    failure = job.last_failure or (_INTERRUPTED if job.attempts else "")
    row.update(attempts=job.attempts + 1, retry_at=timezone.now() + backoff, last_failure=failure)
    try:
        step(job)
    except Exception as error:
        message = "its background task failed while it was %s, and will be retried"
        logger.exception(message, job.status, extra={"job": job.public_id})
        with suppress(Error):  # The database may be what failed.
            row.update(last_failure=_cause_of(error))
    else:
        row.update(attempts=0, retry_at=None, last_failure="")


def _cause_of(error: Exception) -> str:
    """The kind of failure, for the admin. An exception's own message may quote a prompt."""
    number = error.errno if isinstance(error, OSError) else None
    return os.strerror(number) if isinstance(number, int) else type(error).__name__


def _validate_and_admit(jobs: QuerySet[Job], *, large: bool) -> None:
    unread, validated = jobs.filter(validated_at=None), jobs.exclude(validated_at=None)
    if job := unread.first():
        _attempt_or_fail(_validate_large if large else _validate_if_small, job)
        if not large and _burst_continues(unread, list(validated)):
            return
    for each in validated[:_ADMISSIONS_PER_TASK]:
        _attempt_or_fail(lambda job: admit_job(job.pk), each)


def _burst_continues(unread: QuerySet[Job], validated: list[Job]) -> bool:
    """Whether another file has arrived, or does shortly, while the validated jobs can wait."""
    if not (validated and settings.SCHEDULER_V2_ENABLED):
        return False
    ends_at = min(
        job.created_at + min(MAX_BURST_WAIT, _BURST_SHARE * (job.deadline_at - job.created_at))
        for job in validated
    )
    quiet_at = validated[-1].created_at + timedelta(seconds=settings.BURST_WAIT_SECONDS)
    while (now := timezone.now()) < ends_at:
        if unread.exists():
            return True
        if now >= quiet_at:
            break
        time.sleep(_POLL_SECONDS)
    return False


def _attempt_or_fail(step: Callable[[Job], None], job: Job) -> None:
    _attempt(_fail_validation if job.attempts >= MAX_VALIDATION_ATTEMPTS else step, job)


def _validate_if_small(job: Job) -> None:
    """Validate a small file, even if cancelled: it is quick, and lists each line in the results."""
    if sizes.unpacks_large(job.input_file):
        Job.objects.filter(pk=job.pk).update(unpacks_large=True)
    elif errors := validate_job(job):
        fail_job(job.pk, errors)


def _validate_large(job: Job) -> None:
    with try_lock(Lock.VALIDATION, job.pk) as acquired:
        # `end_cancelled_inputs` may be ending it, or have just done so.
        if acquired and Job.objects.filter(pk=job.pk, status__in=Job.ACTIVE).exists():
            try:
                if errors := validate_job(job, stop_on_cancel=True):
                    fail_job(job.pk, errors)
            except ValidationCancelledError:
                fail_job(job.pk, [])


def _fail_validation(job: Job) -> None:
    message = "The server failed to process this file: submit it again, or tell the operator."
    fail_job(job.pk, [LineError("internal_error", message)])


def _finish_one(jobs: QuerySet[Job], *, large: bool) -> None:
    if job := jobs.first():
        if large or not sizes.has_large_results(job):
            _attempt(lambda job: finish_job(job.pk), job)
        else:
            Job.objects.filter(pk=job.pk).update(has_large_results=True)
