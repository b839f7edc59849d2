"""Runs placement, stores each pooled worker's turns, and orders the first."""

import logging
import math
from contextlib import suppress
from datetime import datetime, timedelta

import msgspec
from django.db import transaction

from scheduling.fleet.broker import REDIS_ERRORS, get_broker
from scheduling.fleet.pool_heartbeats import send_placement
from scheduling.fleet.pools import PlannedTurn, live_pooled_workers
from scheduling.forecasting.pools.members import Member, has_failed
from scheduling.forecasting.pools.snapshot import PoolSnapshot
from scheduling.forecasting.speeds import learn_speeds
from scheduling.locks import Lock, lock
from scheduling.models import Job, PooledWorker, Worker, WorkerSample
from scheduling.policy.pools.values import Turn

logger = logging.getLogger(__name__)

_MAX_TURNS = 100
_MAX_SECONDS = 10 * 365 * 86400  # A cap, since a host may report any speed or load time.
_PLACED = (
    *("order", "wanted", "drain_seconds", "turns"),
    *("unloads_at", "planned_at", "busy_at", "called_at"),
)


def place_workers(now: datetime) -> None:
    pooled = list(live_pooled_workers(now))
    if not pooled:
        return
    # A short job may have come and gone since the last forecast, and its model with it.
    since = min(worker.planned_at or now for worker in pooled) - timedelta(minutes=1)
    names = [worker.name for worker in pooled]
    learn_speeds(list(Worker.objects.filter(name__in=names, last_seen_at__gte=since)))
    _note_activity(pooled, now)
    with transaction.atomic():
        lock(Lock.POOLS, 0)  # Or a promise could be made on a worker that is about to swap.
        snapshot = PoolSnapshot.read(now)
        ordered = [m.pooled for m in snapshot.members if m.pooled and _place(m, m.pooled, snapshot)]
        placed = [member.pooled.pk for member in snapshot.members if member.pooled]
        drained = live_pooled_workers(now).exclude(pk__in=placed).exclude(planned_at=None)
        drained.update(turns=[], unloads_at=None, planned_at=now)
    with suppress(*REDIS_ERRORS):  # The next heartbeat asks for it again.
        for worker in ordered:
            send_placement(get_broker(), worker)


def _note_activity(pooled: list[PooledWorker], now: datetime) -> None:
    """Counts the work and the calls that began and ended between two plans."""
    calls = Job.objects.filter(status=Job.Status.IN_PROGRESS, kind=Job.Kind.WAITING)
    called = live_pooled_workers(now).filter(wanted__in=calls.values("revision__served_model"))
    called.update(called_at=now)  # A rolling job outlasts its last call by more than a plan.
    for worker in pooled:
        if not (worker.model_id and worker.ready_at):
            continue
        samples = WorkerSample.objects.filter(
            worker__name=worker.name,
            worker__served_model=worker.model_id,
            ended_at__gt=max(worker.ready_at, worker.busy_at or worker.ready_at),
            busy_seconds__gt=0,
        )
        if busy_at := samples.order_by("ended_at").values_list("ended_at", flat=True).last():
            PooledWorker.objects.filter(pk=worker.pk).update(busy_at=busy_at)


def _place(member: Member, pooled: PooledWorker, snapshot: PoolSnapshot) -> bool:
    """Store the worker's part of the plan. Returns whether it has a new order."""
    now, worker, plan = snapshot.now, member.worker, snapshot.plan
    turns, model = plan.turns[worker.name], plan.model_of(worker.name)
    is_ordered = model != pooled.wanted_id or has_failed(pooled) or not pooled.planned_at
    if is_ordered:
        held = worker.models[worker.model] if worker.model is not None else None
        pooled.drain_seconds = held.drain_seconds if held else pooled.drain_seconds
        # After a restore, the worker may have taken a higher number than the stored one.
        pooled.order = max(pooled.order, pooled.order_taken) + 1
        pooled.wanted_id, pooled.called_at = model, None
        what = f"load {pooled.wanted} ({turns[0].reason})" if turns else "hold no model"
        logger.info("pooled worker %s is to %s", pooled, what)
    backlog = snapshot.backlogs.get(model) if model is not None else None
    if backlog:
        pooled.busy_at = now
    is_idle = not backlog and len(turns) == 1 and not is_ordered
    pooled.unloads_at = _at(now, worker.unloads_in) if is_idle else None
    pooled.turns = msgspec.to_builtins([_stored(turn, snapshot) for turn in turns[:_MAX_TURNS]])
    pooled.planned_at = now
    pooled.save(update_fields=_PLACED)
    return is_ordered


def _stored(turn: Turn, snapshot: PoolSnapshot) -> PlannedTurn:
    now, backlog = snapshot.now, snapshot.backlogs.get(turn.model)
    return PlannedTurn(
        model_id=turn.model,
        starts_at=_at(now, turn.starts_in) or now,
        ready_at=_at(now, turn.ready_in) or now,
        ends_at=_at(now, turn.ends_in),
        reason=turn.reason,
        due_at=None if turn.due_in is None else _at(now, turn.due_in),
        has_jobs=bool(backlog),
        has_late_jobs=bool(backlog and any(job.id in snapshot.plan.late for job in backlog.jobs)),
    )


def _at(now: datetime, seconds: float) -> datetime | None:
    return None if math.isinf(seconds) else now + timedelta(seconds=min(seconds, _MAX_SECONDS))
