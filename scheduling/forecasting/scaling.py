"""Gathers the scaling policy's inputs, for `autoscale`, its metric and predictions."""

from collections.abc import Iterable, Sequence
from copy import copy
from dataclasses import dataclass, replace
from datetime import datetime, timedelta

from django.db.models import F, Q, Sum
from django.db.models.functions import Greatest

from scheduling.backlog.leases import in_flight
from scheduling.backlog.open_jobs import Backlog, read_backlog
from scheduling.fleet.workers import live_condition, live_workers
from scheduling.forecasting import demand, planning
from scheduling.forecasting.snapshot import Snapshot
from scheduling.forecasting.speeds import SpeedModel, learn_speeds, speed_model_of
from scheduling.models import Job, Launch, ModelRevision, ScalingPlan, ServedModel, Worker
from scheduling.models.catalog import base_models
from scheduling.models.scaling import PLAN_LIFETIME
from scheduling.policy.backlog import OpenJob
from scheduling.policy.planner import JobDemand, PlannedWorker
from scheduling.policy.scaling import IDLE_SECONDS, Load, plan_workers

_RECENT_WORKERS = 8
_RECENT_LAUNCHES = 5


@dataclass(frozen=True, slots=True)
class ComingWorkers:
    """The workers that `autoscale` will start for a revision that has none ready."""

    ready_in: float
    is_deferred: bool
    speed_model: SpeedModel


def revisions_to_scale(models: Iterable[ServedModel]) -> list[ModelRevision]:
    """The models' current revisions, and earlier ones that still have jobs or launches."""
    every = ModelRevision.objects.filter(served_model__in=models)
    ids = {*every.filter(is_current=True).values_list("pk", flat=True)}
    ids |= {*Job.objects.filter(status=Job.Status.IN_PROGRESS).values_list("revision", flat=True)}
    ids |= {*Launch.objects.filter(ended_at=None).values_list("revision", flat=True)}
    return list(every.filter(pk__in=ids).select_related("served_model").order_by("pk"))


def startup_seconds(model: ServedModel, launcher: str, machine_seconds: float) -> float:
    """The slowest of the last launches, from its intent to ready. Until there is one, the time
    to load the model and `machine_seconds`."""
    ready = Launch.objects.filter(revision__served_model=model, launcher=launcher)
    spans = (
        ready.exclude(ready_at=None).order_by("-pk").values_list(F("ready_at") - F("created_at"))
    )
    if measured := [span.total_seconds() for (span,) in spans[:_RECENT_LAUNCHES]]:
        return float(max(1, *measured))
    return machine_seconds + planning.loading_time(model).seconds


def read_load(revision: ModelRevision, *, engine: str, startup: float, now: datetime) -> Load:
    model = revision.served_model
    backlog = read_backlog(model, revision.pk, in_flight(model), now)
    return Load(
        backlog=_demands(backlog, _recent_workers(revision.pk, engine, now), model, now),
        fleet=list(_fleet(revision, startup, now).values()),
        startup_seconds=startup,
        busy_workers=_busy_workers(revision, now),
        pool_suffices=bool(backlog.jobs) and planning.pool_suffices(model, now),
    )


def desired_workers(now: datetime) -> dict[str, int]:
    """How many workers each served model should have now, by its name."""
    planned = dict(ScalingPlan.objects.current(now).values_list("revision", "wanted"))
    desired = dict.fromkeys(base_models().values_list("name", flat=True), 0)
    for revision in revisions_to_scale(ServedModel.objects.all()):
        model = revision.served_model
        if (wanted := planned.get(revision.pk)) is None:
            startup = planning.GUESSED_RENTING_SECONDS + planning.loading_time(model).seconds
            wanted = plan_workers(read_load(revision, engine="", startup=startup, now=now)).wanted
        desired[model.name] = desired.get(model.name, 0) + wanted
    return desired


def coming_workers(snapshot: Snapshot, new: Sequence[Job] = ()) -> ComingWorkers | None:
    """What `autoscale` will do about the snapshot's backlog and these new jobs, if anything."""
    now = snapshot.now
    plans = ScalingPlan.objects.current(now).filter(revision=snapshot.revision_id, blocker="")
    if snapshot.has_workers or not (stored := plans.select_related("revision").first()):
        return None
    workers = _recent_workers(snapshot.revision_id, stored.engine, now)
    backlog, startup = snapshot.backlog_with(new), stored.startup_seconds
    if not (demands := _demands(backlog, workers, snapshot.model, now)):
        return None
    fleet = list(_fleet(stored.revision, startup, now).values())
    plan = plan_workers(Load(backlog=demands, fleet=fleet, startup_seconds=startup))
    start_in = 0 if plan.wanted else plan.next_start_in
    if stored.starts_at:  # It is sooner if another model needs the place afterwards.
        start_in = min(start_in, max(0, (stored.starts_at - now).total_seconds()))
    count = max(1, len(fleet), min(plan.wanted, stored.most_workers))
    if not (speed_model := _speed_of_many(workers, count, now)):
        return None
    ready_in = min((worker.ready_in for worker in fleet), default=start_in + startup)
    return ComingWorkers(ready_in, start_in > 0, speed_model)


def _recent_workers(revision_id: int, engine: str, now: datetime) -> list[Worker]:
    """What a new worker is assumed to be as fast as: live ones, and past ones of its engine."""
    workers = Worker.objects.filter(revision=revision_id).exclude(last_seen_at=None)
    alike = workers.filter(Q(engine=engine) | live_condition(now)) if engine else workers
    return list(alike.order_by("-last_seen_at")[:_RECENT_WORKERS])


def _speed_of_many(workers: Sequence[Worker], count: int, now: datetime) -> SpeedModel | None:
    """The speed of `count` workers like the most recent one that has been measured."""
    for worker in workers:
        copies = [copy(worker) for _ in range(count)]
        for number, each in enumerate(copies, start=1):
            each.pk = -number
        if speed_model := speed_model_of(copies, now):
            return speed_model
    return None


def _demands(
    backlog: Backlog, workers: Sequence[Worker], model: ServedModel, now: datetime
) -> list[JobDemand] | None:
    jobs = [_at_bound(job) for job in backlog.jobs if backlog.tenants[job.tenant_id].limit != 0]
    if not jobs:
        return []
    learn_speeds(workers)  # A worker's last samples come after its last job has ended.
    if not (speed_model := speed_model_of(workers, now)):
        return None
    return list(demand.demands_of(Backlog(jobs, backlog.tenants), speed_model, model.virtual_time))


def _at_bound(job: OpenJob) -> OpenJob:
    """The job with the output lengths that a promise would book: one that has not started yet
    has shown nothing of its own."""
    lengths = replace(job.lengths, mean=job.lengths.mean_bound, longest=job.lengths.longest_bound)
    return replace(job, lengths=lengths)


def _fleet(revision: ModelRevision, startup: float, now: datetime) -> dict[str, PlannedWorker]:
    """The revision's workers by name, ready or starting. Launched ones come last, oldest first."""
    model = revision.served_model
    live = {worker.name: worker for worker in live_workers(now).filter(served_model=model)}
    fleet = {
        name: planned
        for name, planned in planning.planned_workers(model, now).items()
        if (live[name].revision_id == revision.pk if name in live else revision.is_current)
    }
    launches = Launch.objects.filter(revision__served_model=model, ended_at=None)
    for launch in launches.filter(seen_at__gte=now - PLAN_LIFETIME).order_by("pk"):
        fleet.pop(name := launch.worker_name, None)
        if launch.revision_id == revision.pk and not launch.stopping_at:
            left = max(1, startup - (now - launch.created_at).total_seconds())
            fleet[name] = PlannedWorker(ready_in=0 if launch.ready_at else left)
    return {name: each for name, each in fleet.items() if not (name in live and live[name].paused)}


def _busy_workers(revision: ModelRevision, now: datetime) -> float:
    recent = revision.samples.filter(ended_at__gte=now - timedelta(seconds=IDLE_SECONDS))
    seconds = recent.aggregate(full=Sum(F("request_seconds") / Greatest("slots", 1)))["full"]
    return float(seconds or 0) / IDLE_SECONDS
