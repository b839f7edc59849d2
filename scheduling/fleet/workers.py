"""Worker health: which workers are live, ready or silent."""

from datetime import datetime, timedelta

from django.conf import settings
from django.db.models import Q, QuerySet
from django.utils import timezone

from scheduling.models import Worker
from workers.messages import Feature, WorkerState

ENDED_STATES = (WorkerState.STOPPED, WorkerState.CRASHED)
TAKES_IMAGES = Q(features__contains=[Feature.IMAGES])


def live_workers(now: datetime | None = None) -> QuerySet[Worker]:
    """Workers that are loading or ready, with a heartbeat within `WORKER_SILENT_SECONDS`."""
    return Worker.objects.filter(live_condition(now or timezone.now()))


def standby_workers(now: datetime | None = None) -> QuerySet[Worker]:
    """Workers that wait for their server. Nothing counts on them, so they are not live."""
    since = _silence_cutoff(now or timezone.now())
    return Worker.objects.filter(state=WorkerState.STANDBY, last_seen_at__gte=since)


def live_condition(now: datetime) -> Q:
    states = [WorkerState.LOADING, WorkerState.READY]
    return Q(state__in=states, last_seen_at__gte=_silence_cutoff(now))


def ready_workers(now: datetime | None = None) -> QuerySet[Worker]:
    return live_workers(now).filter(state=WorkerState.READY, paused=False, is_outdated=False)


def is_ready(worker: Worker, now: datetime) -> bool:
    return status_of(worker, now) == WorkerState.READY


def is_silent(worker: Worker, now: datetime) -> bool:
    return worker.last_seen_at is None or worker.last_seen_at < _silence_cutoff(now)


def is_running(worker: Worker, now: datetime) -> bool:
    return worker.state not in ENDED_STATES and not is_silent(worker, now)


def status_of(worker: Worker, now: datetime) -> str:
    """The state that the worker reported, unless it is `silent`, `outdated` or `paused`."""
    if worker.state not in ENDED_STATES and is_silent(worker, now):
        return "silent"
    if worker.is_outdated and worker.state == WorkerState.READY:
        return "outdated"
    return "paused" if worker.paused and worker.state == WorkerState.READY else worker.state


def _silence_cutoff(now: datetime) -> datetime:
    return now - timedelta(seconds=settings.WORKER_SILENT_SECONDS)
