"""One pass of the dispatcher over one served model: drain, settle, expire, dispatch.

Each step works on sets, so a pass takes as many statements for many workers and jobs as for few.
"""

from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from datetime import datetime

from django.db.models import Q

from scheduling.backlog.leases import in_flight
from scheduling.dispatcher import lease_renewal
from scheduling.dispatcher.heartbeats import process_heartbeats
from scheduling.dispatcher.leasing import Leaser
from scheduling.dispatcher.repeats import answer_repeats
from scheduling.dispatcher.settlement import settle
from scheduling.fleet.broker import Reports, WorkerBroker
from scheduling.fleet.workers import is_ready, live_condition
from scheduling.locks import Lock, try_lock
from scheduling.models import ServedModel, Worker
from workers.messages import Address


@dataclass(slots=True)
class PassResult:
    is_unfinished: bool = False  # Another pass is due at once.
    is_busy: bool = False  # Requests are leased, so results will come.
    had_results: bool = False
    was_urgent: bool = False  # It leased to free slots, or work that has priority.


def run_pass(
    model: ServedModel,
    senders: Collection[Address],
    broker: WorkerBroker,
    *,
    now: datetime,
    expire: bool,
) -> PassResult:
    with try_lock(Lock.MODEL, model.pk) as acquired:
        if not acquired:
            return PassResult(is_unfinished=True, is_busy=True)
        model.refresh_from_db(fields=["virtual_time"])
        reports_by_worker = {
            address.worker: reports for address, reports in broker.drain(list(senders)).items()
        }
        workers = _workers(model, reports_by_worker, now)
        results = {
            w: reports_by_worker[name].results
            for name, w in workers.items()
            if name in reports_by_worker
        }
        settle(model, {worker: each for worker, each in results.items() if each}, now)
        lease_renewal.delete_finished_leases(model)
        process_heartbeats(model, workers, reports_by_worker, broker, now)
        unread = [name for name, reports in reports_by_worker.items() if reports.more_waiting]
        if expire:
            lease_renewal.expire_leases(model, now, broker, unread=unread)
        ready = [worker for worker in workers.values() if is_ready(worker, now)]
        result = _dispatch(model, ready, broker, now, unread=unread, expire=expire)
        result.is_unfinished |= bool(unread)
        result.had_results = any(results.values())
        return result


def _workers(
    model: ServedModel, reports_by_worker: Mapping[str, Reports], now: datetime
) -> dict[str, Worker]:
    """Those that are live or have reported, by name."""
    found = model.workers.filter(live_condition(now) | Q(name__in=reports_by_worker)).order_by("pk")
    return {worker.name: worker for worker in found}


def _dispatch(
    model: ServedModel,
    ready: list[Worker],
    broker: WorkerBroker,
    now: datetime,
    *,
    unread: Collection[str],
    expire: bool,
) -> PassResult:
    leased = in_flight(model)
    result = PassResult(
        is_unfinished=answer_repeats(model, leased),
        is_busy=bool(leased.leases),
    )
    by_revision = defaultdict(list)
    for worker in ready:
        by_revision[worker.revision_id].append(worker)
    for workers in by_revision.values():
        leaser = Leaser(model, workers, now, broker, unread=unread)
        if expire and leaser.requeue_overdue(leased):
            leased = in_flight(model)
        leaser.lease_requests(leased)
        result.is_unfinished |= leaser.is_out_of_bytes
        result.was_urgent |= leaser.was_urgent
        if leaser.has_leased:
            result.is_busy = True
            # A tenant's limit counts its requests on every revision.
            leased = in_flight(model) if len(by_revision) > 1 else leased
    return result
