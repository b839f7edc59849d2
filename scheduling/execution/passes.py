"""One pass of the dispatcher over one served model: drain, settle, expire, dispatch."""

import logging
from collections.abc import Collection
from datetime import datetime

from django.db import InterfaceError, OperationalError
from kombu.exceptions import OperationalError as BrokerError
from redis import RedisError

from scheduling.execution import leasing, upkeep
from scheduling.execution.settlement import settle
from scheduling.fleet import presence
from scheduling.fleet.link import Link, Mail
from scheduling.locks import Lock, try_lock
from scheduling.models import ServedModel
from workers.messages import Address, Dismissal, Heartbeat, Revocation

logger = logging.getLogger(__name__)

OUTAGES = (RedisError, BrokerError, OperationalError, InterfaceError)


def run_pass(
    model: ServedModel, senders: Collection[Address], link: Link, *, now: datetime, expire: bool
) -> bool:
    """Returns whether another pass is due at once."""
    with try_lock(Lock.MODEL, model.pk) as ours:
        if not ours:
            return True
        model.refresh_from_db(fields=["fair_clock"])
        mails = link.drain(list(senders))
        if results := {a.worker: mail.results for a, mail in mails.items() if mail.results}:
            workers = model.workers.filter(name__in=results)
            settle(model, {worker: results[worker.name] for worker in workers}, now)
        upkeep.drop_spent_leases(model)
        for address, mail in mails.items():
            try:
                for heartbeat in _latest_heartbeats(mail):
                    _answer(model, address, heartbeat, mail, link, now)
            except OUTAGES:
                raise
            except Exception:  # One worker's heartbeat must not stop the others' leases.
                logger.exception("a heartbeat of %s could not be answered", address.worker)
        unread = [address.worker for address, mail in mails.items() if mail.more_waiting]
        if expire:
            upkeep.expire_leases(model, now, link, unread=unread)
        leasing.hand_out(model, now, link)
        return bool(unread)


def _latest_heartbeats(mail: Mail) -> list[Heartbeat]:
    """One for each of the last two boots: a worker's farewell, and its successor's greeting."""
    latest: dict[str, Heartbeat] = {}
    for heartbeat in mail.heartbeats:
        if heartbeat.sequence >= latest.get(heartbeat.boot_id, heartbeat).sequence:
            latest[heartbeat.boot_id] = heartbeat
    return list(latest.values())[-2:]


def _answer(
    model: ServedModel,
    address: Address,
    heartbeat: Heartbeat,
    mail: Mail,
    link: Link,
    now: datetime,
) -> None:
    try:
        worker = presence.hear(model, address.worker, heartbeat, now)
    except presence.RefusedWorkerError as refusal:
        link.send(address, Dismissal(boot_id=heartbeat.boot_id, reason=str(refusal)))
        return
    if worker is None:
        return
    unwanted = upkeep.apply_heartbeat(worker, heartbeat, now, link)
    # What it reported after this heartbeat has ended by itself.
    if unwanted := unwanted - {(result.request_id, result.epoch) for result in mail.results}:
        link.send(address, Revocation(boot_id=worker.boot_id, attempts=sorted(unwanted)))
    if order := presence.reply(worker, heartbeat, now):
        link.send(address, order)
