"""Pooled workers' health, their failed loads, and the turns that are planned for them."""

from collections import defaultdict
from collections.abc import Collection, Iterable
from datetime import datetime, timedelta

import msgspec
from django.conf import settings
from django.db.models import Q, QuerySet

from scheduling.fleet.workers import is_running
from scheduling.models import ModelLoad, PooledWorker, ServedModel, Worker
from scheduling.policy.pools.values import Reason
from workers.pool_messages import PoolState

PLAN_LIFETIME = timedelta(seconds=60)  # Then placement has stopped, and its plan means nothing.
_FIRST_RETRY_SECONDS = 15
_LAST_RETRY_SECONDS = 3600
_REPORT_LAG = timedelta(seconds=5)  # Between the last heartbeats of a pooled worker and its child.


class Failure(msgspec.Struct, frozen=True, kw_only=True):
    """A model's failed loads in a row, on one worker."""

    count: int
    at: datetime
    error: str

    @property
    def retry_at(self) -> datetime:
        seconds = _FIRST_RETRY_SECONDS * 2 ** min(self.count - 1, 16)
        return self.at + timedelta(seconds=min(seconds, _LAST_RETRY_SECONDS))


class PlannedTurn(msgspec.Struct, frozen=True, kw_only=True):
    """A `policy.pools.values.Turn`, as it is stored."""

    model_id: int
    starts_at: datetime
    ready_at: datetime
    ends_at: datetime | None
    reason: Reason
    due_at: datetime | None
    has_jobs: bool
    has_late_jobs: bool


def live_pooled_workers(now: datetime) -> QuerySet[PooledWorker]:
    heard = now - timedelta(seconds=settings.WORKER_SILENT_SECONDS)
    return PooledWorker.objects.filter(last_seen_at__gte=heard).exclude(state=PoolState.STOPPED)


def pooled_workers_of(model: ServedModel, now: datetime) -> QuerySet[PooledWorker]:
    return live_pooled_workers(now).filter(offers__contains=[{"model": model.name}])


def paused_names(workers: Iterable[PooledWorker]) -> set[str]:
    """The names of the pooled workers that are drained, for any of their models."""
    by_name = {worker.name: worker for worker in workers}
    rows = Worker.objects.filter(name__in=by_name, paused=True)
    pairs = rows.values_list("name", "served_model__name")
    return {name for name, model in pairs if model in by_name[name].model_names}


def with_other_models(workers: Collection[Worker]) -> QuerySet[Worker]:
    """These workers and, for a pooled one, those that it is with its other models."""
    chosen = Q(pk__in=[worker.pk for worker in workers])
    for pooled in PooledWorker.objects.filter(name__in=[worker.name for worker in workers]):
        chosen |= Q(name=pooled.name, served_model__name__in=pooled.model_names)
    return Worker.objects.filter(chosen)


def is_swapping(worker: Worker, now: datetime) -> bool:
    """Whether placement has told the pooled worker of this name to give up this model."""
    pooled = live_pooled_workers(now).filter(name=worker.name)
    return pooled.exclude(wanted=worker.served_model_id).exists()


def is_swapped_out(worker: Worker, pooled: PooledWorker | None, now: datetime) -> bool:
    """Whether a worker has ended while the pooled worker of its name ran, and so is not missing."""
    if pooled is None or worker.last_seen_at is None or is_running(worker, now):
        return False
    return pooled.last_seen_at >= worker.last_seen_at - _REPORT_LAG


def failures_of(worker: PooledWorker) -> dict[str, Failure]:
    return msgspec.convert(worker.failures, dict[str, Failure])


def is_placed(worker: PooledWorker, now: datetime) -> bool:
    """Whether placement is running for the worker."""
    return now - (worker.planned_at or worker.started_at) <= PLAN_LIFETIME


def pool_served_models(now: datetime, *, without: Collection[str] = ()) -> set[str]:
    """The names of the models that a pooled worker will load when their jobs need it."""
    others = live_pooled_workers(now).exclude(name__in=without)
    workers = [worker for worker in others if is_placed(worker, now)]
    paused = paused_names(workers)
    able = (worker for worker in workers if worker.name not in paused)
    return {name for w in able for name in w.model_names if name not in w.failures}


def turns_of(worker: PooledWorker, now: datetime) -> list[PlannedTurn]:
    if worker.planned_at is None or not is_placed(worker, now):
        return []
    return msgspec.convert(worker.turns, list[PlannedTurn])


def planned_turns(now: datetime) -> dict[int, list[PlannedTurn]]:
    """The present and coming turns of each served model, by its id, the soonest first."""
    turns = [turn for worker in live_pooled_workers(now) for turn in turns_of(worker, now)]
    by_model = defaultdict(list)
    for turn in sorted(turns, key=lambda turn: turn.ready_at):
        by_model[turn.model_id].append(turn)
    return dict(by_model)


def prune(before: datetime) -> None:
    ModelLoad.objects.filter(ended_at__lt=before).delete()
    PooledWorker.objects.filter(last_seen_at__lt=before).delete()
