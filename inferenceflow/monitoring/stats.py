"""The service's state just now, for the admin's front page and for the metrics.

It comes from the totals on jobs and from the workers' heartbeats. No request's row is read, so it
costs the same with a million of them.
"""

from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Any

from django.db.models import Case, Count, F, Max, OuterRef, Q, QuerySet, Subquery, Sum, When

from scheduling.fleet.workers import is_running, ready_workers, status_of
from scheduling.models import Job, Prediction, ServedModel, Worker, WorkerSample

SPEED_INTERVAL = timedelta(seconds=15)
GONE_AFTER = timedelta(hours=1)  # A worker that starts without --name never comes back under it.


@dataclass(frozen=True, slots=True, kw_only=True)
class Backlog:
    model: ServedModel
    ready_workers: int
    jobs: int = 0
    requests: int = 0
    unfunded_jobs: int = 0  # They wait for their tenant's credit, not for a worker.
    # Of the last job to finish, among those that have a prediction.
    finish_at: datetime | None = None
    finish_by: datetime | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class WorkerStats:
    """What a worker does not measure is None, as is all of it once the worker is gone."""

    worker: Worker
    status: str
    in_flight: int | None = None
    kv_usage: float | None = None
    tokens_per_second: float | None = None  # Written or, by an embedding model, embedded.

    @property
    def output_per_second(self) -> float | None:
        return None if self.worker.embeds else self.tokens_per_second


def backlogs(now: datetime) -> list[Backlog]:
    """One for each served model."""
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
    return [
        Backlog(model=model, ready_workers=ready.get(model.pk, 0), **totals.get(model.pk, {}))
        for model in ServedModel.objects.all()
    ]


def promises_at_risk(now: datetime) -> QuerySet[Job]:
    """Those that are late, that are likelier late than not, or that no ready worker can run."""
    served = ready_workers(now).filter(revision__isnull=False).values("revision")
    return (
        _running_jobs()
        .filter(strict=True)
        .annotate(finish_at=_predicted("finish_at"), finish_by=_predicted("finish_by"))
        .filter(
            Q(deadline_at__lt=now) | Q(finish_at__gt=F("deadline_at")) | ~Q(revision__in=served)
        )
        .select_related("tenant", "revision__served_model")
        .order_by("deadline_at")
    )


def worker_stats(now: datetime) -> list[WorkerStats]:
    """Of the workers that were heard in the last hour."""
    heard = Worker.objects.filter(last_seen_at__gte=now - GONE_AFTER)
    workers = list(
        heard.select_related("served_model", "revision").order_by("served_model__name", "name")
    )
    speeds = _speeds(workers, now)
    return [_load(worker, speeds.get(worker.pk, 0), now) for worker in workers]


def productive_samples(workers: list[Worker], *, since: datetime) -> QuerySet[Any]:
    """Each with the `tokens` that it wrote or, for an embedding model, embedded."""
    tokens = Case(
        When(revision__embedding_size__gt=0, then="input_tokens"), default="output_tokens"
    )
    recent = WorkerSample.objects.filter(worker__in=workers, ended_at__gte=since, seconds__gt=0)
    return recent.annotate(tokens=tokens).filter(tokens__gt=0)


def _running_jobs() -> QuerySet[Job]:
    return Job.objects.filter(status=Job.Status.IN_PROGRESS)


def _predicted(field: str) -> Subquery:
    return Subquery(Prediction.objects.filter(job=OuterRef("pk"), is_first=False).values(field))


def _speeds(workers: list[Worker], now: datetime) -> dict[int, float]:
    """A worker with no sample in the window is idle: a busy one makes one every few seconds."""
    recent = productive_samples(workers, since=now - SPEED_INTERVAL)
    sums = recent.values_list("worker").annotate(Sum("tokens"), Sum("seconds"))
    return {worker: float(tokens) / seconds for worker, tokens, seconds in sums}


def _load(worker: Worker, speed: float, now: datetime) -> WorkerStats:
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
