"""One pass over a served model: settle results, apply heartbeats, expire leases, lease more.

Each step works in bulk, so the number of SQL statements does not grow with workers or jobs.
"""

from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass
from datetime import datetime

from django.db.models import Q

from scheduling.backlog.leases import in_flight
from scheduling.dispatcher import lease_renewal
from scheduling.dispatcher.heartbeats import process_heartbeats
from scheduling.dispatcher.leasing import Leaser
from scheduling.dispatcher.repeats import answer_repeats
from scheduling.dispatcher.settlement import settle
from scheduling.fleet.broker import WorkerBroker
from scheduling.fleet.workers import is_ready, live_condition
from scheduling.locks import Lock, try_lock
from scheduling.models import ServedModel, Worker
from workers.messages import Address


@dataclass(slots=True)
class PassResult:
    is_unfinished: bool = False  # Another pass is due at once.
    is_busy: bool = False  # Requests are leased, so results will come.
    had_results: bool = False
    was_urgent: bool = False  # It leased to idle slots, or leased high-priority work.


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
        model.refresh_from_db(fields=["virtual_time", "has_adapters"])
        reports = {address.worker: each for address, each in broker.drain(list(senders)).items()}
        live_or_reporting = model.workers.filter(live_condition(now) | Q(name__in=reports))
        workers = {worker.name: worker for worker in live_or_reporting.order_by("pk")}
        results = {w: reports[name].results for name, w in workers.items() if name in reports}
        settle(model, {worker: each for worker, each in results.items() if each}, now)
        lease_renewal.delete_finished_leases(model)
        process_heartbeats(model, workers, reports, broker, now)
        unread = [name for name, each in reports.items() if each.more_waiting]
        if expire:
            lease_renewal.expire_leases(model, now, broker, unread=unread)
        ready = [worker for worker in workers.values() if is_ready(worker, now)]
        result = _dispatch(model, ready, broker, now, unread=unread, expire=expire)
        result.is_unfinished |= bool(unread)
        result.had_results = any(results.values())
        return result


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
    result = PassResult(is_unfinished=answer_repeats(model, leased), is_busy=bool(leased.leases))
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
