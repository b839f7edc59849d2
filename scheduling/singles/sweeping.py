"""Periodic work on single requests and rolling jobs. Each step is safe to repeat."""

import time
from collections import defaultdict
from datetime import datetime, timedelta

from django.conf import settings
from django.db import transaction
from django.db.models import Exists, OuterRef, QuerySet
from django.utils import timezone

from scheduling import bulk
from scheduling.fleet.pools import planned_turns
from scheduling.fleet.workers import ready_workers
from scheduling.jobs import rolling, transitions
from scheduling.locks import lock_running_jobs, update_jobs
from scheduling.models import Job, Lease, SingleRequest
from scheduling.singles import retries, stopping
from scheduling.singles.calls import LONGEST_WAIT

Status = SingleRequest.Status

IDLE_TIME = timedelta(seconds=5)  # A rolling job with no open request ends after this long.
_PAGE = 2000
_PURGE_SECONDS = 5


def sweep() -> None:
    now = timezone.now()
    for job_id, singles in _expired(Status.OPEN, now).items():
        stopping.stop(job_id, singles, stopping.EXPIRED)
    for job_id, singles in _expired(Status.UNSENT, now).items():
        _refund_unsent(job_id, singles)
    _refuse_stalled_calls(now)
    _end_idle_jobs(now)
    retries.forget_unanswered()


def purge() -> None:
    """Delete the requests that were kept long enough, then the lines of jobs that have none."""
    began = time.monotonic()
    old = SingleRequest.objects.filter(expires_at__lte=timezone.now()).only("job", "line")
    old = old.exclude(status__in=[Status.OPEN, Status.UNSENT])
    while time.monotonic() - began < _PURGE_SECONDS and (page := list(old[:_PAGE])):
        stopping.forget(page)
    ended = _rolling_jobs().exclude(status__in=Job.ACTIVE).filter(purged_at=None)
    for job in ended.filter(~Exists(SingleRequest.objects.filter(job=OuterRef("pk"))))[:100]:
        with transaction.atomic():
            bulk.discard_lines(job)
            Job.objects.filter(pk=job.pk).update(purged_at=timezone.now())


def _rolling_jobs() -> QuerySet[Job]:
    return Job.objects.exclude(kind=Job.Kind.BATCH)


def _expired(status: str, now: datetime) -> dict[int, QuerySet[SingleRequest]]:
    """A page of the expired requests that have this status, by job id."""
    expired = SingleRequest.objects.filter(status=status, expires_at__lte=now)
    ids = defaultdict(list)
    for job_id, pk in expired.values_list("job", "pk")[:_PAGE]:
        ids[job_id].append(pk)
    return {job_id: expired.filter(pk__in=each) for job_id, each in ids.items()}


@transaction.atomic
def _refund_unsent(job_id: int, singles: QuerySet[SingleRequest]) -> None:
    for job in lock_running_jobs([job_id]).values():
        rolling.refund_unsent(job, singles)


def _refuse_stalled_calls(now: datetime) -> None:
    """Fail the waiting calls of each job that has had no lease and no outcome for a while."""
    since = now - timedelta(seconds=settings.CALL_QUEUE_SECONDS)
    waited_for = Job.objects.filter(status=Job.Status.IN_PROGRESS, kind__in=Job.WAITED_FOR)
    leases = Lease.objects.filter(job=OuterRef("pk"))
    _excuse_calls_that_await_a_load(waited_for, now)
    for job in waited_for.filter(~Exists(leases), active_at__lte=since):
        stopping.stop(job.pk, job.singles.filter(created_at__lte=since), stopping.NO_CAPACITY)


def _excuse_calls_that_await_a_load(waited_for: QuerySet[Job], now: datetime) -> None:
    """A call is not stalled while a pooled worker is on its way to load its model."""
    turns = planned_turns(now)
    coming = [
        model
        for model, (first, *_) in turns.items()
        if first.starts_at <= now or first.ready_at <= now + LONGEST_WAIT
    ]
    if coming:
        loaded = ready_workers(now).values("served_model")
        jobs = waited_for.filter(revision__served_model__in=coming, open_input_tokens__gt=0)
        unserved = jobs.exclude(revision__served_model__in=loaded)
        update_jobs(list(unserved.values_list("pk", flat=True)), active_at=now)


def _end_idle_jobs(now: datetime) -> None:
    idle = _rolling_jobs().filter(status=Job.Status.IN_PROGRESS, active_at__lte=now - IDLE_TIME)
    for job_id in idle.filter(open_input_tokens=0).values_list("pk", flat=True):
        with transaction.atomic():
            for job in lock_running_jobs([job_id]).values():
                if not (job.open_requests or job.singles.filter(status=Status.UNSENT).exists()):
                    transitions.begin_finalizing(job)
