"""Renewing and expiring leases by what heartbeats list. The caller holds the model's lock.

This is where a dead worker is detected: it reports a crash, restarts, or goes silent until a lease
expires. `requeueing` then puts its requests back in the queue.
"""

from collections import defaultdict
from collections.abc import Collection, Mapping
from datetime import datetime, timedelta
from typing import NamedTuple

from django.conf import settings
from django.db import connection
from django.db.models import Q

from scheduling.backlog.leases import leased_requests
from scheduling.dispatcher import requeueing
from scheduling.fleet.broker import WorkerBroker
from scheduling.fleet.workers import is_silent
from scheduling.models import Lease, ServedModel, Worker
from workers.messages import Attempt, Heartbeat, Priority, WorkerState

_DELETE_FINISHED = """
    DELETE FROM scheduling_lease AS lease
    USING scheduling_worker AS worker, scheduling_job AS job
    WHERE worker.id = lease.worker_id AND worker.served_model_id = %s AND job.id = lease.job_id
        AND (job.status <> 'in_progress' OR NOT EXISTS (
            SELECT FROM scheduling_request
            WHERE job_id = lease.job_id AND lease_id = lease.id OFFSET 0
        ))
"""


class _Lease(NamedTuple):
    id: int
    worker_id: int
    generation: int
    started: bool


def lease_duration() -> timedelta:
    return timedelta(seconds=settings.LEASE_SECONDS)


def delete_finished_leases(model: ServedModel) -> None:
    """Delete the leases that have no request left, or whose job is no longer in progress."""
    with connection.cursor() as cursor:
        cursor.execute(_DELETE_FINISHED, [model.pk])


def apply_heartbeats(
    recorded: Mapping[Worker, Heartbeat], now: datetime, broker: WorkerBroker
) -> dict[Worker, set[Attempt]]:
    """Renew the leases that heartbeats list, and requeue requests that workers no longer hold.

    Returns the attempts to revoke: those that each worker holds without a lease.
    """
    leases = defaultdict(list)
    for lease in Lease.objects.filter(worker__in=recorded).values_list(*_Lease._fields):
        leases[lease[1]].append(_Lease(*lease))
    rows = defaultdict(list)
    for row in leased_requests([lease.id for each in leases.values() for lease in each]):
        rows[row.lease_id].append(row)

    confirmed, missing, to_revoke = [], [], {}
    for worker, heartbeat in recorded.items():
        own, is_ready = leases[worker.pk], heartbeat.state == WorkerState.READY
        is_restarted = any(lease.generation != worker.generation for lease in own)
        if is_restarted or heartbeat.state == WorkerState.CRASHED:
            broker.clear_queued_leases(worker.address)
            requeueing.requeue_as_lost([lease.id for lease in own])
            continue
        held = set() if heartbeat.state == WorkerState.STOPPED else set(heartbeat.held)
        for lease in own:
            not_held = [row for row in rows[lease.id] if (row.id, row.epoch) not in held]
            if is_held := len(not_held) < len(rows[lease.id]):
                confirmed.append(lease.id)
            # A lease that no heartbeat has listed may still be on its way.
            if is_held or lease.started or not is_ready:
                missing += not_held
        if own and not is_ready:
            broker.clear_queued_leases(worker.address)
        to_revoke[worker] = held - {(r.id, r.epoch) for lease in own for r in rows[lease.id]}

    Lease.objects.filter(pk__in=confirmed).update(started=True, expires_at=now + lease_duration())
    if missing:
        requeueing.requeue(missing)
    return to_revoke


def expire_leases(
    model: ServedModel, now: datetime, broker: WorkerBroker, *, unread: Collection[str]
) -> None:
    """Requeue the leases of silent workers, leases that never arrived, and those past the ceiling.

    `unread` workers may have results waiting in Redis, so only the ceiling applies to them.
    """
    ceiling = now - timedelta(seconds=settings.LEASE_CEILING_SECONDS)
    expiring = Q(expires_at__lte=now + lease_duration() / 2)
    silent_since = now - timedelta(seconds=settings.WORKER_SILENT_SECONDS)
    promised = Q(priority=Priority.PROMISE, worker__last_seen_at__lt=silent_since)
    due = ((expiring | promised) & ~Q(worker__name__in=unread)) | Q(created_at__lte=ceiling)
    leases = Lease.objects.filter(due, worker__served_model=model)
    by_worker: dict[Worker, list[Lease]] = defaultdict(list)
    for lease in leases.select_related("worker__served_model"):
        by_worker[lease.worker].append(lease)

    for worker, due_leases in by_worker.items():
        if is_silent(worker, now):
            # A promise cannot wait for its leases to expire.
            if any(x.expires_at <= now or x.priority == Priority.PROMISE for x in due_leases):
                broker.clear_queued_leases(worker.address)
                requeueing.requeue_as_lost(list(worker.leases.values_list("pk", flat=True)))
        elif overdue := [lease for lease in due_leases if lease.created_at <= ceiling]:
            requeueing.withdraw([lease.pk for lease in overdue if not lease.started])
            requeueing.requeue_as_lost([lease.pk for lease in overdue if lease.started])
        else:
            _renew_if_queued(worker, due_leases, now, broker)


def _renew_if_queued(
    worker: Worker, leases: list[Lease], now: datetime, broker: WorkerBroker
) -> None:
    """Renew the leases still in the worker's Redis queue, and withdraw other expired ones."""
    queued = broker.queued_lease_ids(worker.address)
    worker.leases.filter(pk__in=queued).update(expires_at=now + lease_duration())
    if lost := [lease.pk for lease in leases if lease.expires_at <= now and lease.pk not in queued]:
        requeueing.withdraw(lost)
