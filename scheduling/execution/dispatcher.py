"""The loop that settles reports and hands out leases. Several may run at once."""

import logging
import threading
import time
from collections import defaultdict
from contextlib import closing, suppress
from datetime import datetime

from django.db import InternalError, connection
from redis import RedisError, ResponseError
from redis.client import PubSub

from scheduling.execution.passes import OUTAGES, run_pass
from scheduling.execution.session import one_session
from scheduling.fleet.catalog import unknown_model_message
from scheduling.fleet.hosts import align_users, all_hosts
from scheduling.fleet.link import Link, get_link
from scheduling.fleet.workers import live_workers
from scheduling.models import ServedModel
from workers.messages import HEARTBEAT_SECONDS, WAKE_CHANNEL, Address, Dismissal

logger = logging.getLogger(__name__)

TICK_SECONDS = 0.5
RETRY_SECONDS = 0.005
# After an outage, workers get this long to be heard again before any of their leases expires.
GRACE_SECONDS = 5 * HEARTBEAT_SECONDS

# psycopg counts a transaction that timed out, and a standby's refusal to write, as internal errors.
_OUTAGES = (*OUTAGES, InternalError)


class Dispatcher:
    def __init__(self, link: Link) -> None:
        self._link = link
        self._senders: dict[ServedModel, set[Address]] = {}

    def survey(self) -> None:
        """Find the served models and their workers, new ones included."""
        hosts = all_hosts()
        self._link.distrust({host.address: host.max_slots for host in hosts})
        with suppress(ResponseError):  # A managed Redis may have no ACL command, and so no hosts.
            align_users(self._link, hosts)
        known = live_workers().values_list("name", "served_model__name")
        by_model = defaultdict(set)
        for address in self._link.senders() | {Address(*names) for names in known}:
            by_model[address.model].add(address)
        self._senders = {
            model: by_model.pop(model.name, set()) for model in ServedModel.objects.all()
        }
        for name, strangers in by_model.items():
            self._turn_away(strangers, unknown_model_message(name))

    def run_passes(self, *, expire: bool = True, now: datetime | None = None) -> bool:
        """Returns whether more passes are due at once."""
        again = False
        for model, senders in self._senders.items():
            moment = now or _database_time()
            try:
                again |= run_pass(model, senders, self._link, now=moment, expire=expire)
            except _OUTAGES:
                raise
            except Exception:  # One model's trouble must not stop the others.
                logger.exception("a pass over %s failed", model)
        return again

    def _turn_away(self, addresses: set[Address], reason: str) -> None:
        for address, mail in self._link.drain(list(addresses)).items():
            for heartbeat in mail.heartbeats[-1:]:
                self._link.send(address, Dismissal(boot_id=heartbeat.boot_id, reason=reason))


def run_forever(stop: threading.Event) -> None:
    while not stop.is_set():
        try:
            _run_while_connected(get_link(), stop)
        except _OUTAGES as error:
            logger.warning("waiting for PostgreSQL or Redis: %s", str(error).partition("\n")[0])
            connection.close()
            stop.wait(TICK_SECONDS)


def _run_while_connected(link: Link, stop: threading.Event) -> None:
    dispatcher = Dispatcher(link)
    with one_session(), closing(link.redis.pubsub()) as wakes:
        connected_at = next_tick = time.monotonic()
        while not stop.is_set():
            if is_tick := time.monotonic() >= next_tick:
                next_tick = time.monotonic() + TICK_SECONDS
                dispatcher.survey()
            settled_in = time.monotonic() - connected_at > GRACE_SECONDS
            again = dispatcher.run_passes(expire=is_tick and settled_in)
            _wait(wakes, RETRY_SECONDS if again else max(0, next_tick - time.monotonic()))


def _wait(wakes: PubSub, seconds: float) -> None:
    """Until the first wake; those that came with it are answered by the same pass."""
    try:
        if not wakes.subscribed:
            wakes.subscribe(WAKE_CHANNEL)
        if wakes.get_message(timeout=seconds):
            until = time.monotonic() + RETRY_SECONDS
            while wakes.get_message() and time.monotonic() < until:
                pass
    except RedisError:
        # Not an outage, with its grace: Redis also hangs up when a host floods the channel.
        wakes.reset()
        time.sleep(seconds)


def _database_time() -> datetime:
    """Dispatchers on several hosts set and judge the same leases, so they share one clock."""
    with connection.cursor() as cursor:
        cursor.execute("SELECT clock_timestamp()")
        now: datetime = cursor.fetchone()[0]
    return now
