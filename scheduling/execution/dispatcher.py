"""The loop that settles reports and hands out leases. Several may run at once."""

import logging
import threading
import time
from collections import defaultdict
from collections.abc import Mapping
from contextlib import closing, suppress
from datetime import datetime

from django.db import connection
from redis import RedisError, ResponseError
from redis.client import PubSub

from scheduling.execution.passes import PassResult, run_pass
from scheduling.execution.session import one_session
from scheduling.fleet.catalog import unknown_model_message
from scheduling.fleet.hosts import align_users, all_hosts
from scheduling.fleet.link import Link, get_link
from scheduling.fleet.workers import live_workers
from scheduling.models import ServedModel
from scheduling.outages import SERVER_ERRORS, is_outage
from workers.messages import HEARTBEAT_SECONDS, WAKE_CHANNEL, Address, Dismissal, Wake

logger = logging.getLogger(__name__)

TICK_SECONDS = 0.5
RETRY_SECONDS = 0.005
# From the start of one pass to the next that reports may ask for. A pass costs nearly as much for
# one result as for a hundred, so the interval doubles for as long as no engine is left waiting.
SHORTEST_INTERVAL = 0.025
LONGEST_INTERVAL = 0.2
# After an outage, workers get this long to be heard again before any of their leases expires.
GRACE_SECONDS = 5 * HEARTBEAT_SECONDS


class Dispatcher:
    def __init__(self, link: Link) -> None:
        self._link = link
        self._senders: dict[ServedModel, set[Address]] = {}
        self._busy: dict[ServedModel, PassResult] = {}  # The last pass of each that awaits results.
        self._interval = SHORTEST_INTERVAL

    @property
    def intervals(self) -> dict[Wake, float]:
        """How soon after the last pass's start each kind of wake gets the next, in seconds.

        With nothing leased there can be no result, and heartbeats wait for the tick.
        """
        return {
            Wake.NEW_WORK: SHORTEST_INTERVAL,
            Wake.RESULTS: self._interval if self._busy else TICK_SECONDS,
            Wake.HEARTBEAT: LONGEST_INTERVAL if self._busy else TICK_SECONDS,
        }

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

    def run_passes(
        self, *, expire: bool = True, now: datetime | None = None, only_busy: bool = False
    ) -> bool:
        """Returns whether more passes are due at once."""
        results = {
            model: self._run_pass(model, now or _database_time(), expire=expire)
            for model in self._senders
            if model in self._busy or not only_busy
        }
        self._busy = {m: each for m, each in results.items() if each.is_busy or each.is_unfinished}
        if any(each.had_free_slots for each in self._busy.values()):
            self._interval = SHORTEST_INTERVAL
        else:
            self._interval = min(2 * self._interval, LONGEST_INTERVAL)
        return any(each.is_unfinished for each in results.values())

    def _run_pass(self, model: ServedModel, now: datetime, *, expire: bool) -> PassResult:
        try:
            return run_pass(model, self._senders[model], self._link, now=now, expire=expire)
        except Exception as error:  # One model's trouble must not stop the others.
            if is_outage(error, self._link):
                raise
            logger.exception("a pass over %s failed", model)
            return PassResult()

    def _turn_away(self, addresses: set[Address], reason: str) -> None:
        for address, mail in self._link.drain(list(addresses)).items():
            for heartbeat in mail.heartbeats[-1:]:
                self._link.send(address, Dismissal(boot_id=heartbeat.boot_id, reason=reason))


def run_forever(stop: threading.Event) -> None:
    while not stop.is_set():
        try:
            _run_while_connected(get_link(), stop)
        except SERVER_ERRORS as error:
            logger.warning("waiting for PostgreSQL or Redis: %s", str(error).partition("\n")[0])
            connection.close()
            stop.wait(TICK_SECONDS)


def _run_while_connected(link: Link, stop: threading.Event) -> None:
    dispatcher = Dispatcher(link)
    with one_session(), closing(link.redis.pubsub()) as wakes:
        connected_at = next_tick = time.monotonic()
        has_new_work = False
        while not stop.is_set():
            began = time.monotonic()
            if is_tick := began >= next_tick:
                next_tick = began + TICK_SECONDS
                dispatcher.survey()
            expire = is_tick and began - connected_at > GRACE_SECONDS
            again = dispatcher.run_passes(expire=expire, only_busy=not (is_tick or has_new_work))
            due = {wake.value: began + seconds for wake, seconds in dispatcher.intervals.items()}
            until = time.monotonic() + RETRY_SECONDS if again else next_tick
            has_new_work = _wait(wakes, until, due)


def _wait(wakes: PubSub, until: float, due: Mapping[bytes, float]) -> bool:
    """Waits until a time, or until a wake is due. Returns whether one told of new work."""
    has_new_work, until = False, max(until, time.monotonic())
    try:
        if not wakes.subscribed:
            wakes.subscribe(WAKE_CHANNEL)
        while wake := wakes.get_message(timeout=max(0, until - time.monotonic())):
            has_new_work |= wake["data"] == Wake.NEW_WORK.value
            now = time.monotonic()
            until = min(until, max(now, due.get(wake["data"], due[Wake.RESULTS.value])))
            if now > until + RETRY_SECONDS:  # A host may publish without end.
                break
    except RedisError:
        # Not an outage, with its grace: Redis also hangs up when a host floods the channel.
        wakes.reset()
        time.sleep(max(0, until - time.monotonic()))
    return has_new_work


def _database_time() -> datetime:
    """Dispatchers on several hosts set and judge the same leases, so they share one clock."""
    with connection.cursor() as cursor:
        cursor.execute("SELECT clock_timestamp()")
        now: datetime = cursor.fetchone()[0]
    return now
