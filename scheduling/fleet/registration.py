"""Registering workers from their heartbeats, and replying. The caller holds the model's lock."""

import logging
from datetime import datetime
from functools import cached_property

import msgspec
from django.db import transaction
from django.db.models import Q

from billing.rows import update_rows
from scheduling.fleet import samples, slots
from scheduling.fleet.adapters import AdapterDemand
from scheduling.fleet.draining import drain_warnings
from scheduling.fleet.pools import is_swapping
from scheduling.fleet.revisions import RevisionDemand
from scheduling.fleet.workers import ENDED_STATES
from scheduling.models import Host, ModelRevision, ServedModel, Worker, WorkerSample, WorkerStart
from workers import messages
from workers.messages import Assignment, Dismissal, Feature, Heartbeat, Order, WorkerState

logger = logging.getLogger(__name__)

# The worker fields that a heartbeat changes, directly or through `samples` and `slots`.
_RECORDED = (
    *("state", "sequence", "engine", "hardware", "features", "last_seen_at"),
    *("configured_slots", "reported_slots", "slots", "slot_policy", "slot_state"),
    *("telemetry", "measured_at", "counter_epoch", "sampled_counters", "recent_work"),
    "kv_limited_concurrency",
)


class RefusedWorkerError(Exception):
    """This worker process cannot join. The message tells its operator why."""


class HeartbeatRecorder:
    """Applies heartbeats to workers in memory, then saves them in bulk."""

    def __init__(self, model: ServedModel, now: datetime) -> None:
        self._model, self._now = model, now
        self._recorded: dict[Worker, Heartbeat] = {}
        self._samples: list[WorkerSample] = []

    def record_heartbeat(self, worker: Worker, heartbeat: Heartbeat) -> None:
        """Update the worker's state, samples and slots, unless a newer heartbeat already did."""
        if not messages.OLDEST_VERSION <= heartbeat.version <= messages.VERSION:
            raise RefusedWorkerError(
                f"This worker speaks version {heartbeat.version}, and the control plane "
                f"{messages.OLDEST_VERSION} to {messages.VERSION}: install the same release on "
                "both."
            )
        host = self._hosts.get(worker.name)
        if not worker.generation or heartbeat.boot_id != worker.boot_id:
            _begin_generation(worker, heartbeat, self._now)
            if worker.paused and host and host.replicas:  # The pause was for another process.
                worker.paused = False
                worker.save(update_fields=["paused"])
        elif heartbeat.sequence <= worker.sequence:
            return
        state = _next_state(worker, heartbeat, self._now)
        if sample := samples.record(worker, heartbeat, self._now):
            self._samples.append(sample)
        slots.adjust(worker, heartbeat, self._now, host.max_slots if host else None)
        worker.state, worker.last_seen_at = state, self._now
        _copy_fields(heartbeat, worker)
        self._recorded[worker] = heartbeat

    def save(self) -> dict[Worker, Heartbeat]:
        """Save the updated workers and their samples. Returns the heartbeats that were applied."""
        if self._recorded:
            with transaction.atomic():
                update_rows(self._recorded, _RECORDED)
                WorkerSample.objects.bulk_create(self._samples)
        return self._recorded

    @cached_property
    def _hosts(self) -> dict[str, Host]:
        """The model's hosts, by the names of their workers."""
        model = self._model
        hosts = Host.objects.filter(Q(served_model=model) | Q(pool_models__contains=[model.name]))
        return {name: host for host in hosts for name in host.worker_names}


def reply(
    worker: Worker, heartbeat: Heartbeat, demand: RevisionDemand, adapters: AdapterDemand
) -> Order | None:
    """The reply, if any: an assignment, or a restart for another revision or adapters."""
    if heartbeat.state in ENDED_STATES or worker.revision_id is None:
        return None
    is_assigned = (heartbeat.generation, heartbeat.slots) == (worker.generation, worker.slots)
    if not is_assigned and worker.revision:
        rank = adapters.highest_rank if Feature.ADAPTERS in heartbeat.features else 0
        return Assignment(
            boot_id=worker.boot_id,
            generation=worker.generation,
            model=worker.revision.spec,
            slots=worker.slots,
            prefetch=messages.MAX_PREFETCH
            if Feature.PREFETCH in heartbeat.features
            else msgspec.UNSET,
            adapter_rank=rank or msgspec.UNSET,
        )
    if not heartbeat.held and not heartbeat.revision and demand.should_move(worker):
        reason = "Jobs are waiting for another revision of this model: start the worker again."
        return Dismissal(boot_id=worker.boot_id, reason=reason, restart=True)
    if adapters.should_reload(worker):
        reason = "Loading the model again, with room for its adapters."
        return Dismissal(boot_id=worker.boot_id, reason=reason, restart=True, reload=True)
    return None


@transaction.atomic
def _begin_generation(worker: Worker, heartbeat: Heartbeat, now: datetime) -> None:
    if worker.pk and worker.starts.filter(boot_id=heartbeat.boot_id).exists():
        raise RefusedWorkerError(
            f"Another worker has since started as {worker.name!r}: {_advice_on_names(worker)}."
        )
    worker.revision = _choose_revision(worker, heartbeat.revision, now)
    worker.is_outdated = worker.revision.scores_pairs and Feature.SCORES not in heartbeat.features
    if worker.pk:
        replaced = worker.starts.filter(generation=worker.generation)
        replaced.update(ended_at=worker.last_seen_at or now)
    worker.generation += 1
    worker.boot_id, worker.started_at = heartbeat.boot_id, now
    worker.state = WorkerState.LOADING
    worker.slots = heartbeat.configured_slots
    worker.sampled_counters, worker.slot_state, worker.recent_work = {}, None, None
    fields = ["revision", "generation", "boot_id", "started_at", "state", "slots", "is_outdated"]
    worker.save(update_fields=fields if worker.pk else None)
    WorkerStart.objects.create(
        worker=worker,
        boot_id=worker.boot_id,
        generation=worker.generation,
        engine=heartbeat.engine,
        started_at=now,
    )
    logger.info("worker %s began generation %d on %s", worker, worker.generation, worker.revision)


def _advice_on_names(worker: Worker) -> str:
    if Host.objects.filter(name=worker.name).exists():
        return f"to run its command several times, use `add_host {worker.name} --replicas N`"
    return "give each its own --name, or all of them --replicas"


def _next_state(worker: Worker, heartbeat: Heartbeat, now: datetime) -> WorkerState:
    """Return the worker's new state. If it changed, log that and record when it became ready."""
    # After a restore, a worker may have any revision loaded: it is loading until it is reassigned.
    assigned = heartbeat.generation == worker.generation
    state = heartbeat.state if assigned or heartbeat.state in ENDED_STATES else WorkerState.LOADING
    if state != worker.state:
        logger.info("worker %s is %s", worker, state)
        if state == WorkerState.DRAINING and not is_swapping(worker, now):
            for warning in drain_warnings([worker]):
                logger.warning("%s", warning, extra={"worker": worker.name})
        if state == WorkerState.READY:
            worker.starts.filter(generation=worker.generation, ready_at=None).update(ready_at=now)
    return state


def _copy_fields(heartbeat: Heartbeat, worker: Worker) -> None:
    for name in ("sequence", "engine", "hardware", "features", "configured_slots"):
        setattr(worker, name, getattr(heartbeat, name))
    worker.reported_slots = heartbeat.slots
    worker.telemetry = msgspec.to_builtins(heartbeat.telemetry)


def _choose_revision(worker: Worker, wanted: str | None, now: datetime) -> ModelRevision:
    model = worker.served_model
    if not wanted:
        unserved = RevisionDemand(model, now).unserved(worker)
        return model.revisions.get(pk=unserved[0]) if unserved else model.current_revision
    revision = model.revisions.filter(revision__startswith=wanted).order_by("is_current").last()
    if revision is None:
        raise RefusedWorkerError(f"{model} has no registered revision {wanted!r}: register it.")
    return revision
