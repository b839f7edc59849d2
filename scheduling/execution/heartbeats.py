"""Applying a pass's heartbeats together, and answering them. The caller holds the model's lock."""

import logging
from collections.abc import Mapping
from datetime import datetime

from scheduling.execution import upkeep
from scheduling.fleet import presence
from scheduling.fleet.link import Link, Mail
from scheduling.fleet.revisions import RevisionDemand
from scheduling.models import ServedModel, Worker
from scheduling.outages import is_outage
from workers.messages import Address, Dismissal, Heartbeat, Revocation

logger = logging.getLogger(__name__)


def answer_heartbeats(
    model: ServedModel,
    workers: dict[str, Worker],
    mails: Mapping[str, Mail],
    link: Link,
    now: datetime,
) -> None:
    """`workers` has the known ones by name. It is brought up to date, and gains the new ones."""
    latest = {name: _latest_heartbeats(mail) for name, mail in mails.items()}
    for boot in (-2, -1):
        heartbeats = {name: each[boot] for name, each in latest.items() if len(each) >= -boot}
        if heard := _hear(model, workers, heartbeats, link, now):
            _answer(model, heard, mails, link, now)


def _latest_heartbeats(mail: Mail) -> list[Heartbeat]:
    """One for each of the last two boots: a worker's farewell, and its successor's greeting."""
    latest: dict[str, Heartbeat] = {}
    for heartbeat in mail.heartbeats:
        if heartbeat.sequence >= latest.get(heartbeat.boot_id, heartbeat).sequence:
            latest[heartbeat.boot_id] = heartbeat
    return list(latest.values())[-2:]


def _hear(
    model: ServedModel,
    workers: dict[str, Worker],
    heartbeats: Mapping[str, Heartbeat],
    link: Link,
    now: datetime,
) -> dict[Worker, Heartbeat]:
    """Records the heartbeats, and returns those that count."""
    recorder = presence.Recorder(model, now)
    for name, heartbeat in heartbeats.items():
        worker = workers.pop(name, None) or Worker(served_model=model, name=name)
        try:
            recorder.add(worker, heartbeat)
        except presence.RefusedWorkerError as refusal:
            dismissal = Dismissal(boot_id=heartbeat.boot_id, reason=str(refusal))
            link.send(Address(name, model.name), dismissal)
        except Exception as error:  # One worker's heartbeat must not stop the others' leases.
            if is_outage(error, link):
                raise
            logger.exception("a heartbeat of %s could not be answered", name)
            continue
        if worker.pk:
            workers[name] = worker
    return recorder.save()


def _answer(
    model: ServedModel,
    heard: Mapping[Worker, Heartbeat],
    mails: Mapping[str, Mail],
    link: Link,
    now: datetime,
) -> None:
    unwanted, demand = upkeep.apply_heartbeats(heard, now, link), RevisionDemand(model, now)
    for worker, heartbeat in heard.items():
        if attempts := unwanted.get(worker):
            # What it reported after this heartbeat has ended by itself.
            attempts -= {(each.request_id, each.epoch) for each in mails[worker.name].results}
        if attempts:
            link.send(worker.address, Revocation(boot_id=worker.boot_id, attempts=sorted(attempts)))
        if order := presence.reply(worker, heartbeat, demand):
            link.send(worker.address, order)
