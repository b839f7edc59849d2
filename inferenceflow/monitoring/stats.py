"""Current backlog and worker statistics, for the admin's dashboard and the metrics.

They come from the totals on jobs and from workers' heartbeats. No request row is read, so the cost
is the same with a million requests.
"""

from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Any

from django.db.models import Case, Count, F, Max, OuterRef, Q, QuerySet, Subquery, Sum, When

from scheduling.fleet.pools import is_swapped_out, pool_served_models
from scheduling.fleet.workers import is_running, ready_workers, status_of
from scheduling.models import (
    Job,
    PooledWorker,
    Prediction,
    PromiseShare,
    ServedModel,
    Worker,
    WorkerSample,
)
from scheduling.models.catalog import base_models

SPEED_INTERVAL = timedelta(seconds=15)
GONE_AFTER = timedelta(hours=1)  # Then unlisted: without --name, a restart has a new name.


@dataclass(frozen=True, slots=True, kw_only=True)
class Backlog:
    model: ServedModel
    ready_workers: int
    protection: PromiseShare  # With what protecting its promises has cost.
    jobs: int = 0
    requests: int = 0
    unfunded_jobs: int = 0  # They wait for their tenant's credit, not for a worker.
    # The latest predicted finish and 95% bound, among the jobs that have a prediction.
    finish_at: datetime | None = None
    finish_by: datetime | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class WorkerStats:
    """A worker's current load. A value is None if it is not measured or the worker is gone."""

    worker: Worker
    status: str
    in_flight: int | None = None
    kv_usage: float | None = None
    tokens_per_second: float | None = None  # Output tokens, or input if it has no output.

    @property
    def output_per_second(self) -> float | None:
        return None if self.worker.has_no_output else self.tokens_per_second


def backlogs(now: datetime) -> list[Backlog]:
    """The backlog of each served model."""
    by_model = _running_jobs().values("revision__served_model")
    totals = {
        row.pop("revision__served_model"): row
        for row in by_model.annotate(  # type: ignore[no-redef]  # Job has `requests` too.
            jobs=Count("pk"),
            requests=Sum(F("total_requests") - F("answered_requests") - F("failed_requests")),
            unfunded_jobs=Count("pk", filter=Q(credit_needed_micro_usd__gt=0)),
            finish_at=Max(_predicted("finish_at")),
            finish_by=Max(_predicted("finish_by")),
        )
    }
    ready = dict(ready_workers(now).values_list("served_model").annotate(Count("pk")))
    costs = PromiseShare.objects.in_bulk()
    return [
        Backlog(
            model=model,
            ready_workers=ready.get(model.pk, 0),
            protection=costs.get(model.pk, PromiseShare()),
            **totals.get(model.pk, {}),
        )
        for model in base_models()
    ]


def promises_at_risk(now: datetime) -> QuerySet[Job]:
    """Strict jobs that are late, are predicted to be late, or have no ready worker and no pool."""
    served = Q(revision__in=ready_workers(now).filter(revision__isnull=False).values("revision"))
    served |= Q(revision__served_model__name__in=pool_served_models(now))
    return (
        _running_jobs()
        .filter(strict=True)
        .annotate(finish_at=_predicted("finish_at"), finish_by=_predicted("finish_by"))
        .filter(Q(deadline_at__lt=now) | Q(finish_at__gt=F("deadline_at")) | ~served)
        .select_related("tenant", "revision__served_model")
        .order_by("deadline_at")
    )


def worker_stats(now: datetime) -> list[WorkerStats]:
    """The statistics of each worker that sent a heartbeat in the last hour."""
    recent = Worker.objects.filter(last_seen_at__gte=now - GONE_AFTER)
    workers = list(
        recent.select_related("served_model", "revision").order_by("served_model__name", "name")
    )
    pooled = PooledWorker.objects.in_bulk({worker.name for worker in workers}, field_name="name")
    workers = [each for each in workers if not is_swapped_out(each, pooled.get(each.name), now)]
    speeds = _speeds(workers, now)
    return [_stats_of(worker, speeds.get(worker.pk, 0), now) for worker in workers]


def productive_samples(workers: list[Worker], *, since: datetime) -> QuerySet[Any]:
    """Samples with `tokens` above zero: output tokens, or input for a model with no output."""
    has_no_output = Q(revision__embedding_size__gt=0) | Q(revision__scores_pairs=True)
    tokens = Case(When(has_no_output, then="input_tokens"), default="output_tokens")
    recent = WorkerSample.objects.filter(worker__in=workers, ended_at__gte=since, seconds__gt=0)
    return recent.annotate(tokens=tokens).filter(tokens__gt=0)


def _running_jobs() -> QuerySet[Job]:
    return Job.objects.filter(status=Job.Status.IN_PROGRESS)


def _predicted(field: str) -> Subquery:
    return Subquery(Prediction.objects.filter(job=OuterRef("pk"), is_first=False).values(field))


def _speeds(workers: list[Worker], now: datetime) -> dict[int, float]:
    """Recent tokens a second, by worker id. Idle workers have no sample, and no entry."""
    recent = productive_samples(workers, since=now - SPEED_INTERVAL)
    sums = recent.values_list("worker").annotate(Sum("tokens"), Sum("seconds"))
    return {worker: float(tokens) / seconds for worker, tokens, seconds in sums}


def _stats_of(worker: Worker, speed: float, now: datetime) -> WorkerStats:
    status = status_of(worker, now)
    if not is_running(worker, now):
        return WorkerStats(worker=worker, status=status)
    return WorkerStats(
        worker=worker,
        status=status,
        in_flight=worker.telemetry.get("in_flight"),
        kv_usage=worker.telemetry.get("kv_usage"),
        tokens_per_second=speed if "counters" in worker.telemetry else None,
    )
