"""Gathers the capacity planner's inputs, and stores its advice. It rents nothing."""

import math
import statistics
from collections.abc import Iterable
from dataclasses import dataclass, replace
from datetime import datetime

from django.conf import settings
from django.db.models import Max, QuerySet

from providers.cache import TYPICAL_DISK_GB, cheapest_fitting_offer
from providers.models import Instance
from providers.rentals import rented_gpus
from scheduling.fleet.pools import (
    paused_names,
    planned_turns,
    pool_served_models,
    pooled_workers_of,
    turns_of,
)
from scheduling.fleet.workers import live_workers
from scheduling.forecasting import demand
from scheduling.models import Job, Recommendation, ServedModel, WorkerStart
from scheduling.policy.planner import (
    Action,
    Advice,
    CapacityPlanner,
    Ceilings,
    PlannedWorker,
    Rental,
)
from workers.messages import WorkerState

# Used until measured: the time to load a model, and to start a rented machine before that.
GUESSED_LOADING_SECONDS = 5 * 60
GUESSED_RENTING_SECONDS = 10 * 60
RECENT_STARTS = 10


@dataclass(frozen=True, slots=True)
class _Startup:
    seconds: float
    measured: int  # How many starts this is the median of; 0 for a guess.


def refresh_recommendations(now: datetime) -> list[Recommendation]:
    free_gpus = settings.MAX_RENTED_GPUS - rented_gpus()
    recommendations = []
    for model in ServedModel.objects.filter(revisions__is_current=True):
        rental = _cheapest_rental(model)
        recommendations.append(recommendation := _recommend(model, rental, free_gpus, now))
        if recommendation.action == Action.ADD:  # The ceiling is for all models together.
            free_gpus -= recommendation.count * (rental.gpus if rental else 1)
    return recommendations


def _recommend(
    model: ServedModel, rental: Rental | None, free_gpus: int, now: datetime
) -> Recommendation:
    startup = _rental_startup(model) if rental else loading_time(model)
    workers = planned_workers(model, now)
    paused = set(
        live_workers(now).filter(served_model=model, paused=True).values_list("name", flat=True)
    )
    planner = CapacityPlanner(
        fleet=[worker for name, worker in workers.items() if name not in paused],
        drained={name: worker for name, worker in workers.items() if name in paused},
        startup_seconds=startup.seconds,
        rental=rental,
        ceilings=Ceilings(
            free_gpus=free_gpus,
            rental_seconds=3600 * settings.MAX_RENTAL_HOURS,
            rental_micro_usd=settings.MAX_RENTAL_SPEND_MICRO_USD,
        ),
    )
    advice = _advise(planner, model, now)
    fields = {
        "action": advice.action.value,
        "count": advice.count,
        "reason": advice.reason,
        "too_late": advice.too_late,
        "offer_id": rental.offer_id if rental and advice.action == Action.ADD else "",
        "workers": len(planner.fleet),
        "startup_seconds": startup.seconds,
        "startups_measured": startup.measured,
        "made_at": now,
    }
    return Recommendation.objects.update_or_create(served_model=model, defaults=fields)[0]


def _advise(planner: CapacityPlanner, model: ServedModel, now: datetime) -> Advice:
    # A job that waits for credit would run no sooner on more workers.
    running = Job.objects.filter(status=Job.Status.IN_PROGRESS, credit_needed_micro_usd=0)
    if not running.filter(revision__served_model=model).exists():
        return planner.advise_idle((now - _last_active_at(model)).total_seconds())
    if pool_suffices(model, now):
        return Advice(Action.KEEP, 0, "Its turns in the pool meet every deadline.")
    return planner.advise(demand.backlog(model, now))


def pool_suffices(model: ServedModel, now: datetime) -> bool:
    """Whether a pool serves the model, and plans to have all its jobs on time."""
    if model.name not in pool_served_models(now):
        return False
    return not any(turn.has_late_jobs for turn in planned_turns(now).get(model.pk, []))


def _last_active_at(model: ServedModel) -> datetime:
    """When the model last worked or gained a worker, since a new worker is surely wanted."""
    moments = [model.created_at]
    moments += _starts(model).aggregate(Max("started_at"), Max("ready_at")).values()
    moments += Instance.objects.filter(model_name=model.name).aggregate(Max("created_at")).values()
    for revision in model.revisions.all():
        busy = revision.samples.filter(busy_seconds__gt=0).order_by("-ended_at")
        moments += busy.values_list("ended_at", flat=True)[:1]
    return max(moment for moment in moments if moment)


def planned_workers(model: ServedModel, now: datetime) -> dict[str, PlannedWorker]:
    """The model's workers and rented machines by name, whether ready, drained or starting."""

    def left(seconds: float, since: datetime | None) -> float:
        return max(0, seconds - (now - (since or now)).total_seconds())

    instances = {each.name: each for each in Instance.objects.open().filter(model_name=model.name)}
    loading, ready_in = loading_time(model).seconds, {}
    for name, instance in instances.items():
        if instance.ready_at is None:
            ready_in[name] = left(_rental_startup(model).seconds, instance.created_at)
    for worker in live_workers(now).filter(served_model=model, is_outdated=False):
        is_ready = worker.state == WorkerState.READY
        ready_in[worker.name] = 0 if is_ready else left(loading, worker.started_at)

    fleet = {
        name: PlannedWorker(ready_in=s) for name, s in ready_in.items() if name not in instances
    }
    for name, instance in instances.items():
        if name in ready_in and instance.state in (Instance.State.CREATING, Instance.State.ACTIVE):
            gone_in = (instance.ends_at - now).total_seconds()
            fleet[name] = PlannedWorker(ready_in=ready_in[name], gone_in=gone_in, rented=True)
    return _with_pool_turns(fleet, model, now)


def _with_pool_turns(
    fleet: dict[str, PlannedWorker], model: ServedModel, now: datetime
) -> dict[str, PlannedWorker]:
    """The fleet with the turns that pooled workers will give the model, in their place."""
    pooled = list(pooled_workers_of(model, now))
    placed = {worker.name for worker in pooled} - paused_names(pooled)
    fleet = {name: worker for name, worker in fleet.items() if name not in placed}
    for worker in pooled:
        turns = [
            PlannedWorker(
                ready_in=max(0, (turn.ready_at - now).total_seconds()),
                gone_in=(turn.ends_at - now).total_seconds() if turn.ends_at else math.inf,
            )
            for turn in turns_of(worker, now)
            if turn.model_id == model.pk and turn.has_jobs
        ]
        if turns:
            fleet[f"{worker.name}/pool"] = replace(turns[0], later_turns=tuple(turns[1:]))
    return fleet


def _cheapest_rental(model: ServedModel) -> Rental | None:
    revision = model.current_revision
    offer = cheapest_fitting_offer(revision.repository, revision.revision, revision.context_length)
    if offer is None:
        return None
    hourly = offer.hourly_with_disk_micro_usd(TYPICAL_DISK_GB)
    return Rental(offer_id=offer.id, gpus=offer.gpu_count or 1, hourly_micro_usd=hourly)


def _starts(model: ServedModel) -> QuerySet[WorkerStart]:
    return WorkerStart.objects.filter(worker__served_model=model)


def loading_time(model: ServedModel) -> _Startup:
    """The median time from a worker's first heartbeat to ready, on the latest engine."""
    starts = _starts(model).order_by("-started_at")
    engine = starts.values_list("engine", flat=True).first()
    finished = starts.filter(engine=engine).exclude(ready_at=None)
    spans = finished.values_list("started_at", "ready_at")
    return _median(spans[:RECENT_STARTS]) or _Startup(GUESSED_LOADING_SECONDS, 0)


def _rental_startup(model: ServedModel) -> _Startup:
    rented = Instance.objects.filter(model_name=model.name).exclude(ready_at=None)
    spans = rented.order_by("-created_at").values_list("created_at", "ready_at")
    guess = _Startup(GUESSED_RENTING_SECONDS + loading_time(model).seconds, 0)
    return _median(spans[:RECENT_STARTS]) or guess


def _median(spans: Iterable[tuple[datetime, datetime | None]]) -> _Startup | None:
    seconds = [(end - start).total_seconds() for start, end in spans if end]
    return _Startup(statistics.median(seconds), len(seconds)) if seconds else None
