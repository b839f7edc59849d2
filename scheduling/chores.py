"""The control worker's slow work on jobs, validation and result files, shared between tenants.

A tenant has one small and one large file in validation at most, and large ones leave two of the
control worker's processes free. So a small file never waits behind another tenant's large ones, and
result files, which a deadline may depend on, never wait for a validation.
"""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from functools import partial

from django.conf import settings
from django.db.models import Count, Q, QuerySet
from django.utils import timezone

from scheduling import nudges
from scheduling.execution.finishing import finish_job
from scheduling.intake.admission import admit_job, fail_job
from scheduling.intake.faults import Fault
from scheduling.intake.validation import validate_job
from scheduling.locks import Lock, try_lock
from scheduling.models import Job

logger = logging.getLogger(__name__)

MAX_VALIDATION_SETBACKS = 10
# Small files that come together are all validated first, so that each prediction counts the others.
# None is held back for longer than this, or than this share of its window.
LONGEST_BURST = timedelta(seconds=5)
_BURST_SHARE = 0.02
_ADMISSIONS_A_CHORE = 16
_POLL_SECONDS = 0.03


def do_chore(tenant_id: int, *, large: bool) -> None:
    """Finish one of the tenant's jobs and take in another, as far as there are turns for them."""
    due = _due(large).filter(tenant_id=tenant_id).order_by("pk")
    is_new = Q(validated_at=None) | Q(status=Job.Status.VALIDATING)
    take_in = partial(_take_in, large=large)
    for turn, jobs, work in (
        (try_lock(Lock.FINISHING, 2 * tenant_id + large), due.exclude(is_new), _finish_one),
        (_validation_turn(tenant_id, large), due.filter(is_new), take_in),
    ):
        with turn as ours:
            worked = ours and work(jobs)
        # Looked for after the turn ends, since a nudge that came during it was turned away.
        if large and worked:
            _request_chores(large=True, last=tenant_id)
        elif ours and (due if worked else jobs).exists():
            nudges.request_chore(tenant_id, large=large)


def request_due_chores() -> None:
    for large in (False, True):
        _request_chores(large=large)


def _request_chores(*, large: bool, last: int | None = None) -> None:
    backlogs = _due(large).values_list("tenant_id").annotate(jobs=Count("pk")).order_by("jobs")
    for tenant_id, _ in sorted(backlogs, key=lambda backlog: backlog[0] == last):
        nudges.request_chore(tenant_id, large=large)


def _due(large: bool) -> QuerySet[Job]:
    is_large = Q(input_file__size_bytes__gt=settings.LARGE_FILE_BYTES)
    return Job.objects.filter(
        is_large if large else ~is_large,
        Q(retry_at=None) | Q(retry_at__lte=timezone.now()),
        status__in=[Job.Status.VALIDATING, Job.Status.FINALIZING, Job.Status.CANCELLING],
    )


@contextmanager
def _validation_turn(tenant_id: int, large: bool) -> Iterator[bool]:
    with try_lock(Lock.LARGE_CHORES if large else Lock.SMALL_CHORES, tenant_id) as ours:
        if not (ours and large):
            yield ours
            return
        for lane in range(max(1, settings.CONTROL_CONCURRENCY - 2)):
            with try_lock(Lock.LARGE_LANE, lane) as entered:
                if entered:
                    yield True
                    return
        yield False


def _attempt(step: Callable[[Job], None], job: Job) -> None:
    # Counted beforehand, so that a file which kills this process is given up on too.
    row = Job.objects.filter(pk=job.pk)
    pause = timedelta(seconds=min(2**job.setbacks, 60))
    row.update(setbacks=job.setbacks + 1, retry_at=timezone.now() + pause)
    try:
        step(job)
    except Exception:
        message = "could not be moved on from %s, and will be retried"
        logger.exception(message, job.status, extra={"job": job.public_id})
    else:
        row.update(setbacks=0, retry_at=None)


def _take_in(jobs: QuerySet[Job], *, large: bool) -> bool:
    unread, validated = jobs.filter(validated_at=None), jobs.exclude(validated_at=None)
    if job := unread.first():
        _attempt_or_give_up(_validate, job)
        if not large and _burst_goes_on(unread, list(validated)):
            return True
    admitted = validated[:_ADMISSIONS_A_CHORE]
    for each in admitted:
        _attempt_or_give_up(lambda job: admit_job(job.pk), each)
    return bool(job or admitted)


def _burst_goes_on(unread: QuerySet[Job], held: list[Job]) -> bool:
    """Whether another file has come, or comes in a moment, while those held can still wait."""
    if not (held and settings.SCHEDULER_V2_ENABLED):
        return False
    ends_at = min(
        job.created_at + min(LONGEST_BURST, _BURST_SHARE * (job.deadline_at - job.created_at))
        for job in held
    )
    quiet_at = held[-1].created_at + timedelta(seconds=settings.BURST_WAIT_SECONDS)
    while (now := timezone.now()) < ends_at:
        if unread.exists():
            return True
        if now >= quiet_at:
            break
        time.sleep(_POLL_SECONDS)
    return False


def _attempt_or_give_up(step: Callable[[Job], None], job: Job) -> None:
    _attempt(_give_up if job.setbacks >= MAX_VALIDATION_SETBACKS else step, job)


def _validate(job: Job) -> None:
    if faults := validate_job(job):
        fail_job(job.pk, faults)


def _give_up(job: Job) -> None:
    message = "The server failed to take this file in: submit it again, or tell the operator."
    fail_job(job.pk, [Fault("internal_error", message)])


def _finish_one(jobs: QuerySet[Job]) -> bool:
    if job := jobs.first():
        _attempt(lambda job: finish_job(job.pk), job)
    return job is not None
