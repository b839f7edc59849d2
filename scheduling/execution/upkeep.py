"""Keeping leases true to what workers really hold. The caller holds the model's lock."""

from collections import defaultdict
from collections.abc import Collection
from datetime import datetime, timedelta

from django.conf import settings
from django.db import connection
from django.db.models import Q

from scheduling.execution import requeueing
from scheduling.execution.flight import leased_requests
from scheduling.fleet.link import Link
from scheduling.fleet.workers import is_silent
from scheduling.models import Lease, ServedModel, Worker
from workers.messages import Attempt, Heartbeat, WorkerState

_DROP_SPENT = """
    DELETE FROM scheduling_lease AS lease
    USING scheduling_worker AS worker, scheduling_job AS job
    WHERE worker.id = lease.worker_id AND worker.served_model_id = %s AND job.id = lease.job_id
        AND (job.status <> 'in_progress' OR NOT EXISTS (
            SELECT FROM scheduling_request
            WHERE job_id = lease.job_id AND lease_id = lease.id OFFSET 0
        ))
"""


def lease_duration() -> timedelta:
    return timedelta(seconds=settings.LEASE_SECONDS)


def drop_spent_leases(model: ServedModel) -> None:
    """Those with no request left, and those of jobs that were stopped."""
    with connection.cursor() as cursor:
        cursor.execute(_DROP_SPENT, [model.pk])


def apply_heartbeat(
    worker: Worker, heartbeat: Heartbeat, now: datetime, link: Link
) -> set[Attempt]:
    """Returns what the worker holds but is no longer meant to."""
    leases = list(worker.leases.all())
    past = [lease.pk for lease in leases if lease.generation != worker.generation]
    if past or heartbeat.state == WorkerState.CRASHED:
        link.withdraw_leases(worker.address)
        requeueing.write_off([lease.pk for lease in leases])
        return set()

    named = set() if heartbeat.state == WorkerState.STOPPED else set(heartbeat.held)
    rows = leased_requests([lease.pk for lease in leases])
    confirmed = {row.lease_id for row in rows if (row.id, row.epoch) in named}
    if confirmed:
        Lease.objects.filter(pk__in=confirmed).update(
            started=True, expires_at=now + lease_duration()
        )

    # A lease that no heartbeat has named may still be on its way, unless the worker takes no more.
    is_taking = heartbeat.state == WorkerState.READY
    taken = confirmed | {lease.pk for lease in leases if lease.started or not is_taking}
    if missing := [r for r in rows if r.lease_id in taken and (r.id, r.epoch) not in named]:
        requeueing.requeue(missing)
    if leases and not is_taking:
        link.withdraw_leases(worker.address)
    return named - {(row.id, row.epoch) for row in rows}


def expire_leases(
    model: ServedModel, now: datetime, link: Link, *, unread: Collection[str]
) -> None:
    """`unread` names the workers whose reports are not all drained: those may hold results."""
    ceiling = now - timedelta(seconds=settings.LEASE_CEILING_SECONDS)
    ageing = Q(expires_at__lte=now + lease_duration() / 2) & ~Q(worker__name__in=unread)
    leases = Lease.objects.filter(ageing | Q(created_at__lte=ceiling), worker__served_model=model)
    by_worker: dict[Worker, list[Lease]] = defaultdict(list)
    for lease in leases.select_related("worker__served_model"):
        by_worker[lease.worker].append(lease)

    for worker, ageing_leases in by_worker.items():
        if is_silent(worker, now):
            if any(lease.expires_at <= now for lease in ageing_leases):
                link.withdraw_leases(worker.address)
                requeueing.write_off(list(worker.leases.values_list("pk", flat=True)))
        elif overdue := [lease for lease in ageing_leases if lease.created_at <= ceiling]:
            requeueing.withdraw([lease.pk for lease in overdue if not lease.started])
            requeueing.write_off([lease.pk for lease in overdue if lease.started])
        else:
            _renew_if_queued(worker, ageing_leases, now, link)


def _renew_if_queued(worker: Worker, leases: list[Lease], now: datetime, link: Link) -> None:
    """A lease may wait long for a slot. One that is neither queued nor named was lost."""
    queued = link.queued_lease_ids(worker.address)
    worker.leases.filter(pk__in=queued).update(expires_at=now + lease_duration())
    if lost := [lease.pk for lease in leases if lease.expires_at <= now and lease.pk not in queued]:
        requeueing.withdraw(lost)
