"""Each pool's loaded models, coming swaps and GPU-hours, for the dashboard."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta

from django.db.models import Exists, F, Min, OuterRef, QuerySet, Sum, Value
from django.db.models.functions import Coalesce, Greatest

from inferenceflow.admin.base import list_url, row_url
from inferenceflow.admin.overview.problems import Problem
from inferenceflow.monitoring.stats import GONE_AFTER
from scheduling.fleet import pools
from scheduling.fleet.pools import PlannedTurn
from scheduling.models import ModelLoad, PooledWorker, ServedModel, Worker
from scheduling.policy.pools.values import Reason
from workers.pool_messages import PoolState

USAGE_PERIOD = timedelta(days=7)
SHOWN_SWAPS = 8

_HOUR = timedelta(hours=1)
_REASONS = {
    Reason.PROMISE: "A promise is due",
    Reason.DEADLINE: "A job is due",
    Reason.LATE: "A job may be late. It is due",
    Reason.CALL: "A call is waiting",
    Reason.HELP: "It would be idle, and this model's backlog is long",
    Reason.FIRST: "It has just started, and has no other work",
}


@dataclass(frozen=True, slots=True, kw_only=True)
class Holding:
    worker: PooledWorker
    status: str
    row: Worker | None  # What it is with its present model, or its last.

    @property
    def model(self) -> ServedModel | None:
        return None if self.status in ("failed", "silent", "stopped") else self.worker.model


@dataclass(frozen=True, slots=True, kw_only=True)
class Swap:
    at: datetime
    worker: PooledWorker
    model: ServedModel | None  # None for an unload.
    ready_at: datetime | None = None
    reason: str
    due_at: datetime | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class Usage:
    """GPU-hours since a time. A worker without a GPU counts as one."""

    since: datetime
    loads: int
    used: float  # With a model loading or loaded.
    always_on: float  # If the same workers had held a model throughout.
    one_for_each_model: float


@dataclass(frozen=True, slots=True, kw_only=True)
class Pool:
    """The pooled workers that offer the same models."""

    models: Sequence[str]
    holdings: Sequence[Holding]
    swaps: Sequence[Swap]  # The soonest first.
    more_swaps: int
    usage: Usage | None


def read_pools(now: datetime) -> list[Pool]:
    by_models = defaultdict(list)
    for worker in _listed(now).select_related("model").order_by("name"):
        by_models[frozenset(worker.model_names)].append(worker)
    models = ServedModel.objects.in_bulk() if by_models else {}
    return [_pool(workers, models, now) for workers in by_models.values()]


def problems_of(found: Sequence[Pool], now: datetime) -> Iterator[Problem]:
    served = pools.pool_served_models(now) if found else set()
    for holding in (holding for pool in found for holding in pool.holdings):
        worker, link = holding.worker, row_url(holding.row) if holding.row else list_url(Worker)
        if holding.status == "silent":
            yield Problem(f"Worker {worker} is silent: check it, and the dispatcher.", link)
        elif holding.status not in ("stopped", "paused"):
            if not pools.is_placed(worker, now):
                text = (
                    f"No model is chosen for {worker}. Check that beat and the control worker run."
                )
                yield Problem(text, link, urgent=True)
            for name, failure in pools.failures_of(worker).items():
                text = f"{name} did not load on {worker}: {failure.error}"
                yield Problem(text, link, urgent=name not in served)


def _listed(now: datetime) -> QuerySet[PooledWorker]:
    """Those that were heard lately, unless a worker of one model has since taken the name."""
    successors = Worker.objects.filter(
        name=OuterRef("name"), started_at__gt=OuterRef("last_seen_at")
    )
    return PooledWorker.objects.filter(~Exists(successors), last_seen_at__gte=now - GONE_AFTER)


def _pool(workers: list[PooledWorker], models: Mapping[int, ServedModel], now: datetime) -> Pool:
    live = set(pools.live_pooled_workers(now).values_list("pk", flat=True))
    paused = pools.paused_names(workers)
    rows = Worker.objects.filter(name__in=[worker.name for worker in workers])
    latest = {row.name: row for row in rows.order_by(F("last_seen_at").asc(nulls_first=True))}
    holdings = []
    for worker in workers:
        status = (
            worker.state if worker.pk in live or worker.state == PoolState.STOPPED else "silent"
        )
        status = "paused" if worker.name in paused and status != PoolState.STOPPED else status
        holdings.append(Holding(worker=worker, status=status, row=latest.get(worker.name)))
    swaps = [
        swap for worker in workers if worker.pk in live for swap in _swaps(worker, models, now)
    ]
    return Pool(
        models=workers[0].model_names,
        holdings=holdings,
        swaps=sorted(swaps, key=lambda swap: swap.at)[:SHOWN_SWAPS],
        more_swaps=max(0, len(swaps) - SHOWN_SWAPS),
        usage=_usage(workers, now),
    )


def _swaps(
    worker: PooledWorker, models: Mapping[int, ServedModel], now: datetime
) -> Iterator[Swap]:
    """Its loads that are under way or planned, and its unload if it is idle."""
    turns = pools.turns_of(worker, now)
    is_loaded = worker.state == PoolState.READY and worker.model_id == worker.wanted_id
    for turn in turns[is_loaded:]:
        yield Swap(
            at=turn.starts_at,
            worker=worker,
            model=models.get(turn.model_id),
            ready_at=turn.ready_at,
            reason=_reason(turn),
            due_at=None if turn.reason == Reason.CALL else turn.due_at,
        )
    if turns and worker.unloads_at:
        yield Swap(at=worker.unloads_at, worker=worker, model=None, reason="If no job comes first")


def _reason(turn: PlannedTurn) -> str:
    return _REASONS.get(turn.reason, "Its load has begun")


def _usage(workers: list[PooledWorker], now: datetime) -> Usage | None:
    """Each worker counts from its first load in the period until its last heartbeat."""
    begin = Greatest("started_at", Value(now - USAGE_PERIOD))
    loads = ModelLoad.objects.filter(worker__in=workers)
    loads = loads.annotate(end=Coalesce("ended_at", "worker__last_seen_at"))
    loads = loads.filter(end__gt=now - USAGE_PERIOD)
    totals = loads.values_list("worker").annotate(first=Min(begin), held=Sum(F("end") - begin))
    by_id = {worker.pk: worker for worker in workers}
    rows = [(by_id[key], first, held) for key, first, held in totals]
    if not rows:
        return None
    since, gpus = min(first for _, first, _ in rows), max(1, *(w.gpus for w in workers))
    return Usage(
        since=since,
        loads=loads.count(),
        used=sum(max(1, w.gpus) * held / _HOUR for w, _, held in rows),
        always_on=sum(max(1, w.gpus) * (w.last_seen_at - first) / _HOUR for w, first, _ in rows),
        one_for_each_model=gpus * len(workers[0].model_names) * (now - since) / _HOUR,
    )
