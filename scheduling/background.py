"""The control worker's background tasks (validation, result files), shared fairly by tenants.

A job's status and size put it in one of the `queues`. A message only says that a queue has work:
the process that gets it serves the least recently served tenant, who has at most one turn at a time
in each queue. So a tenant gains nothing by sending many files, and cannot occupy every process.

A turn takes one large job, or a group of small ones, which share their queries and transactions.
"""

import logging
import os
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from datetime import timedelta
from itertools import accumulate, takewhile

from django.conf import settings
from django.db import Error
from django.db.models import Count, Q, QuerySet
from django.utils import timezone

from scheduling import notify
from scheduling.files import sizes
from scheduling.files.store import read_files
from scheduling.intake.admission import admit_jobs, fail_job
from scheduling.intake.errors import LineError
from scheduling.intake.validation import ValidationCancelledError, validate_job, validate_small_jobs
from scheduling.jobs.finishing import finish_jobs
from scheduling.locks import Lock, try_lock, update_jobs
from scheduling.models import Job
from scheduling.queues import Queue

logger = logging.getLogger(__name__)

Step = Callable[[Sequence[Job]], None]

MAX_GROUP = 100
MAX_VALIDATION_ATTEMPTS = 10
# A burst of small files is validated before any is admitted, so each prediction counts the others.
# No job waits for longer than this, or than this share of its completion window.
MAX_BURST_WAIT = timedelta(seconds=5)
_BURST_SHARE = 0.02
_ADMISSIONS_PER_TASK = 16
_POLL_SECONDS = 0.03
_INTERRUPTED = "Its process or connection ended"
_TURN_GAP_SECONDS = 0.1  # Between one tenant's turns, so that a stream of small jobs forms groups.
_TENANT_LOCKS = {
    Queue.SMALL_INPUTS: Lock.SMALL_INPUTS,
    Queue.LARGE_INPUTS: Lock.LARGE_INPUTS,
    Queue.SMALL_RESULTS: Lock.SMALL_RESULTS,
    Queue.LARGE_RESULTS: Lock.LARGE_RESULTS,
}

# When this process last served each tenant. Round-robin within each process is fair enough.
_served_at: dict[tuple[Queue, int], float] = {}


def serve_queue(queue: Queue) -> None:
    """Give the least recently served tenant one turn."""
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
    """Give the tenant a turn. Returns False if another process serves it in this queue."""
    with try_lock(_TENANT_LOCKS[queue], tenant_id) as acquired:
        if acquired:
            if not queue.is_large and (last_turn := _served_at.get((queue, tenant_id))):
                time.sleep(max(0, last_turn + _TURN_GAP_SECONDS - time.monotonic()))
            work = _finish if queue.writes_results else _validate_and_admit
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


def _group_of(jobs: QuerySet[Job], *, large: bool) -> list[Job]:
    """The next jobs, to handle together. One that has failed before goes alone, to fail alone."""
    group = list(jobs[: 1 if large else MAX_GROUP])
    return list(takewhile(lambda job: not job.attempts, group)) or group[:1]


def _within_small_size(jobs: Sequence[Job], sizes_bytes: Iterable[int]) -> Sequence[Job]:
    """The first job, and as many more as make up one small file, so that a turn stays short."""
    count = sum(total <= settings.LARGE_FILE_BYTES for total in accumulate(sizes_bytes))
    return jobs[: max(1, count)]


def _attempt(step: Step, jobs: Sequence[Job]) -> None:
    # Count the attempt first, so that a file which kills this process also runs out of attempts.
    ids, first = [job.pk for job in jobs], jobs[0]
    retry_at = timezone.now() + timedelta(seconds=min(2**first.attempts, 60))
    failure = first.last_failure or (_INTERRUPTED if first.attempts else "")
    update_jobs(ids, attempts=first.attempts + 1, retry_at=retry_at, last_failure=failure)
    try:
        step(jobs)
    except Exception as error:
        message = "its background task failed while it was %s, and will be retried"
        logger.exception(message, first.status, extra={"job": first.public_id})
        with suppress(Error):  # The database may be what failed.
            update_jobs(ids, last_failure=_cause_of(error))
    else:
        update_jobs(ids, attempts=0, retry_at=None, last_failure="")


def _cause_of(error: Exception) -> str:
    """The kind of failure, for the admin. An exception's own message may quote a prompt."""
    number = error.errno if isinstance(error, OSError) else None
    return os.strerror(number) if isinstance(number, int) else type(error).__name__


def _validate_and_admit(jobs: QuerySet[Job], *, large: bool) -> None:
    unread, validated = jobs.filter(validated_at=None), jobs.exclude(validated_at=None)
    if group := _group_of(unread.select_related("input_file"), large=large):
        fitting = _within_small_size(group, (job.input_file.size_bytes for job in group))
        _attempt_or_fail(_validate_large if large else _validate_if_small, fitting)
        if not large and _burst_continues(unread, validated):
            return
    for _ in range(_ADMISSIONS_PER_TASK):
        if not (group := _group_of(validated, large=False)):
            break
        # A strict job takes a forecast of its own, and so a turn of this loop.
        _attempt_or_fail(admit_jobs, list(takewhile(lambda j: not j.strict, group)) or group[:1])


def _burst_continues(unread: QuerySet[Job], validated: QuerySet[Job]) -> bool:
    """Whether another file has arrived, or does shortly, while the validated jobs can wait."""
    times = list(validated.values_list("created_at", "deadline_at"))
    if not (times and settings.SCHEDULER_V2_ENABLED):
        return False
    ends_at = min(
        created_at + min(MAX_BURST_WAIT, _BURST_SHARE * (deadline_at - created_at))
        for created_at, deadline_at in times
    )
    quiet_at = times[-1][0] + timedelta(seconds=settings.BURST_WAIT_SECONDS)
    while (now := timezone.now()) < ends_at:
        if unread.exists():
            return True
        if now >= quiet_at:
            break
        time.sleep(_POLL_SECONDS)
    return False


def _attempt_or_fail(step: Step, jobs: Sequence[Job]) -> None:
    _attempt(_fail_validation if jobs[0].attempts >= MAX_VALIDATION_ATTEMPTS else step, jobs)


def _validate_if_small(jobs: Sequence[Job]) -> None:
    """Validate small files, even if cancelled: it is quick, and lists each line in the results."""
    contents = dict(zip(jobs, read_files([job.input_file for job in jobs]), strict=True))
    small = {job: content for job, content in contents.items() if not sizes.unpacks_large(content)}
    if large := [job.pk for job in jobs if job not in small]:
        update_jobs(large, unpacks_large=True)
    for job, errors in validate_small_jobs(small).items():
        fail_job(job.pk, errors)


def _validate_large(jobs: Sequence[Job]) -> None:
    (job,) = jobs
    with try_lock(Lock.VALIDATION, job.pk) as acquired:
        # `end_cancelled_inputs` may be ending it, or have just done so.
        if acquired and Job.objects.filter(pk=job.pk, status__in=Job.ACTIVE).exists():
            try:
                if errors := validate_job(job):
                    fail_job(job.pk, errors)
            except ValidationCancelledError:
                fail_job(job.pk, [])


def _fail_validation(jobs: Sequence[Job]) -> None:
    message = "The server failed to process this file: submit it again, or tell the operator."
    for job in jobs:
        fail_job(job.pk, [LineError("internal_error", message)])


def _finish(jobs: QuerySet[Job], *, large: bool) -> None:
    group: Sequence[Job] = _group_of(jobs, large=large)
    if group and not large:
        sized = zip(group, sizes.result_bytes(group), strict=True)
        small = {job: size for job, size in sized if size <= settings.LARGE_FILE_BYTES}
        if too_large := [job.pk for job in group if job not in small]:
            update_jobs(too_large, has_large_results=True)
        group = _within_small_size(list(small), small.values())
    if group:
        _attempt(lambda jobs: finish_jobs([job.pk for job in jobs]), group)
