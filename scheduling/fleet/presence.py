"""Who a heartbeat is from, and what that worker should be told. Needs the served model's lock."""

import logging
from datetime import datetime

import msgspec
from django.db import transaction
from django.db.models import QuerySet

from scheduling.fleet import samples, slots
from scheduling.fleet.draining import drain_warnings
from scheduling.fleet.workers import ENDED_STATES, live_workers
from scheduling.models import Job, ModelRevision, ServedModel, Worker, WorkerStart
from workers import messages
from workers.messages import Assignment, Dismissal, Heartbeat, Order, WorkerState

logger = logging.getLogger(__name__)

# What `samples` and `slots` keep on a worker.
_TRACKED = (
    "window",
    "sampled_counters",
    "slots",
    "reach",
    "slot_policy",
    "slot_state",
    "measured_at",
)


class RefusedWorkerError(Exception):
    """This boot will not be heard. The text is for its operator."""


def hear(model: ServedModel, name: str, heartbeat: Heartbeat, now: datetime) -> Worker | None:
    """Record a heartbeat. Gives None for one that a later heartbeat has overtaken."""
    if not messages.OLDEST_VERSION <= heartbeat.version <= messages.VERSION:
        raise RefusedWorkerError(
            f"This worker speaks version {heartbeat.version}, and the control plane "
            f"{messages.OLDEST_VERSION} to {messages.VERSION}: install the same release on both."
        )
    worker = model.workers.filter(name=name).first() or Worker(served_model=model, name=name)
    if not worker.generation or heartbeat.boot_id != worker.boot_id:
        _begin_generation(worker, heartbeat, now)
    elif heartbeat.sequence <= worker.sequence:
        return None
    _record(worker, heartbeat, now)
    return worker


def reply(worker: Worker, heartbeat: Heartbeat, now: datetime) -> Order | None:
    if heartbeat.state in ENDED_STATES or worker.revision is None:
        return None
    if (heartbeat.generation, heartbeat.slots) != (worker.generation, worker.slots):
        return Assignment(
            boot_id=worker.boot_id,
            generation=worker.generation,
            model=worker.revision.spec,
            slots=worker.slots,
        )
    if not heartbeat.held and not heartbeat.revision and _is_needed_elsewhere(worker, now):
        reason = "Jobs are waiting for another revision of this model: start the worker again."
        return Dismissal(boot_id=worker.boot_id, reason=reason, restart=True)
    return None


@transaction.atomic
def _begin_generation(worker: Worker, heartbeat: Heartbeat, now: datetime) -> None:
    if worker.pk and worker.starts.filter(boot_id=heartbeat.boot_id).exists():
        raise RefusedWorkerError(
            f"Another worker has since started as {worker.name!r}: give each its own --name."
        )
    worker.revision = _choose_revision(worker, heartbeat.revision, now)
    if worker.pk:
        replaced = worker.starts.filter(generation=worker.generation)
        replaced.update(ended_at=worker.last_seen_at or now)
    worker.generation += 1
    worker.boot_id, worker.started_at = heartbeat.boot_id, now
    worker.state = WorkerState.LOADING
    worker.slots = heartbeat.configured_slots
    worker.sampled_counters, worker.slot_state = {}, None
    fields = ["revision", "generation", "boot_id", "started_at", "state", *_TRACKED]
    worker.save(update_fields=fields if worker.pk else None)
    WorkerStart.objects.create(
        worker=worker,
        boot_id=worker.boot_id,
        generation=worker.generation,
        engine=heartbeat.engine,
        started_at=now,
    )
    logger.info("worker %s began generation %d on %s", worker, worker.generation, worker.revision)


@transaction.atomic
def _record(worker: Worker, heartbeat: Heartbeat, now: datetime) -> None:
    # A boot from before a restored backup may have loaded anything; it counts once it agrees.
    assigned = heartbeat.generation == worker.generation
    state = heartbeat.state if assigned or heartbeat.state in ENDED_STATES else WorkerState.LOADING
    if state != worker.state:
        logger.info("worker %s is %s", worker, state)
        if state == WorkerState.DRAINING:
            for warning in drain_warnings([worker]):
                logger.warning("%s", warning, extra={"worker": worker.name})
        if state == WorkerState.READY:
            worker.starts.filter(generation=worker.generation, ready_at=None).update(ready_at=now)
    samples.record(worker, heartbeat, now)
    slots.adjust(worker, heartbeat, now)
    changes = {
        "state": state,
        "sequence": heartbeat.sequence,
        "engine": heartbeat.engine,
        "hardware": heartbeat.hardware,
        "configured_slots": heartbeat.configured_slots,
        "reported_slots": heartbeat.slots,
        "telemetry": msgspec.to_builtins(heartbeat.telemetry),
        "last_seen_at": now,
    }
    for field, value in changes.items():
        setattr(worker, field, value)
    worker.save(update_fields=[*changes, *_TRACKED])


def _choose_revision(worker: Worker, wanted: str | None, now: datetime) -> ModelRevision:
    model = worker.served_model
    if not wanted:
        return _unserved_revisions(worker, now).first() or model.current_revision
    revision = model.revisions.filter(revision__startswith=wanted).order_by("is_current").last()
    if revision is None:
        raise RefusedWorkerError(f"{model} has no registered revision {wanted!r}: register it.")
    return revision


def _unserved_revisions(worker: Worker, now: datetime) -> QuerySet[ModelRevision]:
    """Those that have running jobs and no worker besides this one, oldest first."""
    others = live_workers(now).filter(served_model=worker.served_model).exclude(name=worker.name)
    return (
        worker.served_model.revisions.filter(jobs__status=Job.Status.IN_PROGRESS)
        .exclude(pk__in=others.filter(revision__isnull=False).values("revision"))
        .order_by("pk")
    )


def _is_needed_elsewhere(worker: Worker, now: datetime) -> bool:
    return (
        _unserved_revisions(worker, now).exclude(pk=worker.revision_id or 0).exists()
        and not Job.objects.filter(revision=worker.revision, status__in=Job.ACTIVE).exists()
    )
