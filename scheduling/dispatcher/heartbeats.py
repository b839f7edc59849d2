"""Recording a pass's heartbeats in bulk, and replying. The caller holds the model's lock."""

import logging
from collections.abc import Mapping
from datetime import datetime

from scheduling.dispatcher import lease_renewal
from scheduling.dispatcher.outages import is_outage
from scheduling.fleet import registration
from scheduling.fleet.adapters import AdapterDemand
from scheduling.fleet.broker import Reports, WorkerBroker
from scheduling.fleet.revisions import RevisionDemand
from scheduling.models import ServedModel, Worker
from workers.messages import Address, Dismissal, Heartbeat, Revocation

logger = logging.getLogger(__name__)


def process_heartbeats(
    model: ServedModel,
    workers: dict[str, Worker],
    reports_by_worker: Mapping[str, Reports],
    broker: WorkerBroker,
    now: datetime,
) -> None:
    """Record and answer heartbeats. `workers`, by name, is updated in place and gains new ones."""
    latest = {name: _latest_heartbeats(reports) for name, reports in reports_by_worker.items()}
    for boot in (-2, -1):  # The older boot first.
        heartbeats = {name: each[boot] for name, each in latest.items() if len(each) >= -boot}
        if recorded := _record(model, workers, heartbeats, broker, now):
            _reply(model, recorded, reports_by_worker, broker, now)


def _latest_heartbeats(reports: Reports) -> list[Heartbeat]:
    """The newest heartbeat of each of the last two boots, since a restart can fall in one pass."""
    latest: dict[str, Heartbeat] = {}
    for heartbeat in reports.heartbeats:
        if heartbeat.sequence >= latest.get(heartbeat.boot_id, heartbeat).sequence:
            latest[heartbeat.boot_id] = heartbeat
    return list(latest.values())[-2:]


def _record(
    model: ServedModel,
    workers: dict[str, Worker],
    heartbeats: Mapping[str, Heartbeat],
    broker: WorkerBroker,
    now: datetime,
) -> dict[Worker, Heartbeat]:
    """Save the heartbeats, dismiss refused workers, and return the heartbeats that were applied."""
    recorder = registration.HeartbeatRecorder(model, now)
    for name, heartbeat in heartbeats.items():
        worker = workers.pop(name, None) or Worker(served_model=model, name=name)
        try:
            recorder.record_heartbeat(worker, heartbeat)
        except registration.RefusedWorkerError as refusal:
            dismissal = Dismissal(boot_id=heartbeat.boot_id, reason=str(refusal))
            broker.send(Address(name, model.name), dismissal)
        except Exception as error:  # One worker's heartbeat must not stop the others' leases.
            if is_outage(error, broker):
                raise
            logger.exception("a heartbeat of %s could not be recorded", name)
            continue
        if worker.pk:
            workers[name] = worker
    return recorder.save()


def _reply(
    model: ServedModel,
    recorded: Mapping[Worker, Heartbeat],
    reports_by_worker: Mapping[str, Reports],
    broker: WorkerBroker,
    now: datetime,
) -> None:
    to_revoke = lease_renewal.apply_heartbeats(recorded, now, broker)
    demand, adapters = RevisionDemand(model, now), AdapterDemand(model, now)
    for worker, heartbeat in recorded.items():
        if held := to_revoke.get(worker):
            # Attempts that it reported after this heartbeat have ended, and need no revocation.
            ended = {(r.request_id, r.epoch) for r in reports_by_worker[worker.name].results}
            if attempts := sorted(held - ended):
                broker.send(worker.address, Revocation(boot_id=worker.boot_id, attempts=attempts))
        if order := registration.reply(worker, heartbeat, demand, adapters):
            broker.send(worker.address, order)
