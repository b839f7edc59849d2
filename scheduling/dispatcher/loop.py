"""The dispatcher's main loop, which runs passes on a timer and when woken. Several may run."""

import logging
import math
import threading
import time
from collections import defaultdict
from contextlib import closing, suppress
from datetime import datetime

from django.conf import settings
from django.db import connection
from django.utils import timezone
from redis import RedisError, ResponseError
from redis.client import PubSub

from scheduling.catalog.served_models import workerless_model_message
from scheduling.dispatcher.outages import SERVER_ERRORS, is_outage
from scheduling.dispatcher.passes import PassResult, run_pass
from scheduling.dispatcher.session import one_session
from scheduling.fleet.broker import WorkerBroker, get_broker
from scheduling.fleet.hosts import all_hosts, sync_users
from scheduling.fleet.pool_heartbeats import answer_pooled_workers
from scheduling.fleet.workers import live_workers
from scheduling.models import ServedModel
from scheduling.models.catalog import base_models
from workers.messages import HEARTBEAT_SECONDS, WAKE_CHANNEL, Address, Dismissal, Wake

logger = logging.getLogger(__name__)

TICK_SECONDS = 0.5
IDLE_TICK_SECONDS = 2  # With nothing leased, a pass only records heartbeats.
RETRY_SECONDS = 0.005
# The least time between the starts of two passes. A pass costs nearly as much for one result as
# for a hundred, so the interval doubles, up to a tick, while no engine is waiting for work.
MIN_INTERVAL_SECONDS = 0.025
# After an outage, workers get this long to send a heartbeat before any of their leases expires.
GRACE_SECONDS = 5 * HEARTBEAT_SECONDS


class Dispatcher:
    def __init__(self, broker: WorkerBroker) -> None:
        self._broker = broker
        self._senders: dict[ServedModel, set[Address]] = {}
        self._busy: dict[ServedModel, PassResult] = {}  # The last pass, while results are due.
        self._interval = MIN_INTERVAL_SECONDS

    @property
    def tick_seconds(self) -> float:
        """Seconds between two rounds of passes over all served models."""
        if self._busy:
            return TICK_SECONDS
        timeout = min(settings.WORKER_SILENT_SECONDS, settings.DISPATCHER_STALL_SECONDS)
        return float(max(TICK_SECONDS, min(IDLE_TICK_SECONDS, timeout / 5)))

    @property
    def report_interval(self) -> float:
        """Seconds from the last pass's start until new reports may trigger the next."""
        return self._interval if self._busy else math.inf

    def discover(self) -> None:
        """Find the served models and their workers, and dismiss the workers of unknown models."""
        hosts = all_hosts()
        self._broker.set_host_limits({a: host.max_slots for host in hosts for a in host.addresses})
        with suppress(ResponseError):  # A managed Redis may have no ACL command, and so no hosts.
            sync_users(self._broker, hosts)
        answer_pooled_workers(self._broker, hosts, timezone.now(), workerless_model_message)
        known = live_workers().values_list("name", "served_model__name")
        by_model = defaultdict(set)
        for address in self._broker.senders() | {Address(*names) for names in known}:
            by_model[address.model].add(address)
        self._senders = {model: by_model.pop(model.name, set()) for model in base_models()}
        for name, addresses in by_model.items():
            self._dismiss(addresses, workerless_model_message(name))

    def run_passes(
        self, *, expire: bool = True, now: datetime | None = None, only_busy: bool = False
    ) -> bool:
        """Run one pass for each served model. Returns whether more passes are due at once."""
        results = {
            model: self._run_pass(model, now or _database_time(), expire=expire)
            for model in self._senders
            if model in self._busy or not only_busy
        }
        self._busy = {m: each for m, each in results.items() if each.is_busy or each.is_unfinished}
        if not self._busy or any(each.was_urgent for each in results.values()):
            self._interval = max(self._interval / 4, MIN_INTERVAL_SECONDS)
        elif any(each.had_results for each in results.values()):
            self._interval = min(2 * self._interval, TICK_SECONDS)
        return any(each.is_unfinished for each in results.values())

    def _run_pass(self, model: ServedModel, now: datetime, *, expire: bool) -> PassResult:
        try:
            return run_pass(model, self._senders[model], self._broker, now=now, expire=expire)
        except Exception as error:  # One model's error must not stop the others.
            if is_outage(error, self._broker):
                raise
            logger.exception("a pass over %s failed", model)
            return PassResult()

    def _dismiss(self, addresses: set[Address], reason: str) -> None:
        for address, reports in self._broker.drain(list(addresses)).items():
            for heartbeat in reports.heartbeats[-1:]:
                self._broker.send(address, Dismissal(boot_id=heartbeat.boot_id, reason=reason))


def run_forever(stop: threading.Event) -> None:
    while not stop.is_set():
        try:
            _run_while_connected(get_broker(), stop)
        except SERVER_ERRORS as error:
            logger.warning("waiting for PostgreSQL or Redis: %s", str(error).partition("\n")[0])
            connection.close()
            stop.wait(TICK_SECONDS)


def _run_while_connected(broker: WorkerBroker, stop: threading.Event) -> None:
    dispatcher = Dispatcher(broker)
    with one_session(), closing(broker.redis.pubsub()) as wakes:
        connected_at, ticked_at = time.monotonic(), -math.inf
        has_news = needs_discovery = False
        while not stop.is_set():
            began = time.monotonic()
            if is_tick := began >= ticked_at + _tick_seconds(dispatcher, needs_discovery):
                ticked_at, needs_discovery = began, False
                dispatcher.discover()
            expire = is_tick and began - connected_at > GRACE_SECONDS
            again = dispatcher.run_passes(expire=expire, only_busy=not (is_tick or has_news))
            next_tick = ticked_at + _tick_seconds(dispatcher, needs_discovery)
            has_news = _wait(
                wakes,
                stop,
                until=time.monotonic() + RETRY_SECONDS if again else next_tick,
                soonest=began + MIN_INTERVAL_SECONDS,
                for_reports=began + dispatcher.report_interval,
            )
            needs_discovery |= has_news  # There may be a new worker or model.


def _tick_seconds(dispatcher: Dispatcher, needs_discovery: bool) -> float:
    return TICK_SECONDS if needs_discovery else dispatcher.tick_seconds


def _wait(
    wakes: PubSub, stop: threading.Event, *, until: float, soonest: float, for_reports: float
) -> bool:
    """Wait for the time `until`, or less if woken. Returns whether a state change woke it."""
    has_news, until = False, max(until, time.monotonic())
    try:
        if not wakes.subscribed:
            wakes.subscribe(WAKE_CHANNEL)
        # The time limit ends the loop even if a host never stops publishing.
        while not stop.is_set() and (left := until - time.monotonic()) > -RETRY_SECONDS:
            if wake := wakes.get_message(timeout=min(max(0, left), TICK_SECONDS)):
                has_news |= wake["data"] == Wake.STATE_CHANGE.value
                is_urgent = wake["data"] in (Wake.STATE_CHANGE.value, Wake.FREE_SLOTS.value)
                until = min(until, max(time.monotonic(), soonest if is_urgent else for_reports))
            elif left <= 0:
                break
    except RedisError:
        # No outage, so no grace period: Redis also disconnects when a host floods the channel.
        wakes.reset()
        stop.wait(min(max(0, until - time.monotonic()), TICK_SECONDS))
        return True
    return has_news


def _database_time() -> datetime:
    """PostgreSQL's clock, so that dispatchers on different hosts agree on when a lease expires."""
    with connection.cursor() as cursor:
        cursor.execute("SELECT clock_timestamp()")
        now: datetime = cursor.fetchone()[0]
    return now
