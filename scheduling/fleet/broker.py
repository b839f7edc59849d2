"""The control plane's client for the workers' Redis: it sends orders and reads reports."""

import logging
import math
import random
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from typing import Any, cast

import msgspec
import redis
from celery import Celery
from django.conf import settings
from kombu import Queue
from kombu.exceptions import OperationalError as BrokerError

from scheduling.fleet.host_limits import FLOOD_REPORTS, HostLimiter
from workers import messages
from workers.messages import Address, Heartbeat, Order, Priority, Result
from workers.redis_urls import broker_url

logger = logging.getLogger(__name__)

REDIS_ERRORS = (redis.RedisError, BrokerError)

_TIMEOUT_SECONDS = 5
_DRAIN_COUNT = 10_000
_DRAIN_BYTES = 16 * 2**20
_CONTROL_ORDERS_KEPT = 20
_PROBE_KEY = "inferenceflow:probe"

# Pops inside Redis, so that an oversized report never reaches this process: it comes back empty.
# The lists share the limits equally, and each one's reply starts with the number of reports left.
_DRAIN = """
local count, bytes, largest = tonumber(ARGV[1]), tonumber(ARGV[2]), tonumber(ARGV[3])
local replies, lists = {}, 0
for index, key in ipairs(KEYS) do
    replies[index] = {redis.call('LLEN', key)}
    if replies[index][1] > 0 then lists = lists + 1 end
end
for index, key in ipairs(KEYS) do
    local reply = replies[index]
    if reply[1] > 0 then
        local count_after, bytes_after = count - count / lists, bytes - bytes / lists
        while reply[1] > 0 and count > count_after and bytes > bytes_after do
            local report = redis.call('RPOP', key)
            reply[1], count, bytes = reply[1] - 1, count - 1, bytes - #report
            reply[#reply + 1] = #report <= largest and report or ''
        end
        lists = lists - 1
    end
end
return replies
"""

_TASKS = {
    messages.Assignment: messages.ASSIGN_TASK,
    messages.Dismissal: messages.DISMISS_TASK,
    messages.Lease: messages.LEASE_TASK,
    messages.Revocation: messages.REVOKE_TASK,
}


class RefusedOrderError(Exception):
    """Redis is up, but rejected this lease. Sending it again would not help."""


@dataclass(slots=True)
class Reports:
    """What one worker has sent since the last pass, oldest first."""

    results: list[Result] = field(default_factory=list)
    heartbeats: list[Heartbeat] = field(default_factory=list)
    more_waiting: bool = False


class _Headers(msgspec.Struct):
    id: str


class _QueuedTask(msgspec.Struct):
    headers: _Headers


class WorkerBroker:
    def __init__(self, url: str) -> None:
        timeouts = {"socket_timeout": _TIMEOUT_SECONDS, "socket_connect_timeout": _TIMEOUT_SECONDS}
        self.redis = redis.Redis.from_url(url, **timeouts)
        self._drain = self.redis.register_script(_DRAIN)
        self._limiters: dict[Address, HostLimiter] = {}
        self._celery = Celery("orders", broker=broker_url(url), set_as_current=False, fixups=[])
        self._celery.conf.update(
            broker_transport_options={**timeouts, "max_retries": 0}, task_publish_retry=False
        )

    def wake(self) -> None:
        self.redis.publish(messages.WAKE_CHANNEL, messages.Wake.STATE_CHANGE.value)

    def is_up(self) -> bool:
        """Whether Redis accepts a write, which a replica or a full Redis does not."""
        try:
            return bool(self.redis.set(_PROBE_KEY, b"", px=1))
        except redis.RedisError:
            return False

    def senders(self) -> set[Address]:
        """The addresses of all workers with reports waiting, registered or not."""
        found = set()
        for key in self.redis.scan_iter(f"{messages.REPORTS_PREFIX}*", count=1000, _type="list"):
            with suppress(ValueError):
                found.add(Address.of_reports(key.decode()))
        return found

    def set_host_limits(self, max_slots: Mapping[Address, int]) -> None:
        """Set which workers are untrusted hosts, whose reports are limited, and their max slots."""
        self._limiters = {a: self._limiters.get(a) or HostLimiter(n) for a, n in max_slots.items()}
        for address, limiter in self._limiters.items():
            limiter.max_slots = max_slots[address]

    def drain(self, addresses: Sequence[Address]) -> dict[Address, Reports]:
        flooding = self._discard_floods(addresses)
        addresses = [address for address in addresses if address not in flooding]
        random.shuffle(addresses)  # One large report may use up the bytes of those after it.
        keys = [address.reports for address in addresses]
        limits = [_DRAIN_COUNT, _DRAIN_BYTES, messages.MAX_REPORT_BYTES]
        replies = cast(list[list[Any]], self._drain(keys, limits)) if keys else []
        reports_by_worker = {
            address: _decode_reports(address, reply[1:], more_waiting=reply[0] > 0)
            for address, reply in zip(addresses, replies, strict=True)
            if reply != [0]
        }
        for address, reports in reports_by_worker.items():
            if limiter := self._limiters.get(address):
                reports.heartbeats = list(limiter.filter(reports.heartbeats))
        return reports_by_worker

    def _discard_floods(self, addresses: Sequence[Address]) -> set[Address]:
        """Delete the reports of hosts that send too many, and return those hosts' addresses."""
        limited = {a: limiter for a in addresses if (limiter := self._limiters.get(a))}
        with self.redis.pipeline(transaction=False) as pipeline:
            for address in limited:
                pipeline.llen(address.reports)
            lengths = pipeline.execute()
        for (address, limiter), length in zip(limited.items(), lengths, strict=True):
            if length > FLOOD_REPORTS and not limiter.is_muted:
                message = "%s sends too many reports, and is ignored for a while"
                logger.warning(message, address.worker)
                limiter.mute()
        if muted := {address for address, limiter in limited.items() if limiter.is_muted}:
            self.redis.unlink(*(address.reports for address in muted))
        return muted

    def send(self, address: Address, order: Order) -> None:
        try:
            self._send(address, order)
        except REDIS_ERRORS as error:
            if not self.is_up():
                raise
            if isinstance(order, messages.Lease):
                raise RefusedOrderError(f"Redis refused a lease for {address.worker}.") from error
            # Other orders are sent again for as long as they are needed.
            logger.warning("Redis refused an order for %s: %s", address.worker, error)

    def _send(self, address: Address, order: Order) -> None:
        lease = order if isinstance(order, messages.Lease) else None
        priority = lease.priority if lease else Priority.CONTROL
        summary = f"{len(lease.requests)} requests of {lease.job}" if lease else "..."
        self._celery.send_task(
            _TASKS[type(order)],
            args=[messages.encode(order).decode()],
            task_id=f"lease-{lease.id}" if lease else None,
            queue=Queue(address.queue, no_declare=True),  # type: ignore[arg-type]
            priority=int(priority),
            # Celery events show these in Flower, and the real argument contains prompts.
            argsrepr=f"({summary})",
            kwargsrepr="{}",
        )
        # Otherwise, prompts for a worker that never comes back would stay in Redis for ever.
        self.redis.expire(address.queue_list(priority), math.ceil(settings.LEASE_CEILING_SECONDS))
        if not lease:
            # A host may never read its control orders. Trimming is safe, since they are resent.
            self.redis.ltrim(address.queue, 0, _CONTROL_ORDERS_KEPT - 1)

    def queued_lease_ids(self, address: Address) -> set[int]:
        """The ids of the leases that are still in the worker's Redis queue."""
        with self.redis.pipeline() as pipeline:
            for key in _lease_lists(address):
                pipeline.lrange(key, 0, -1)
            queued = [message for queue in pipeline.execute() for message in queue]
        tasks = (msgspec.json.decode(message, type=_QueuedTask) for message in queued)
        return {int(task.headers.id.removeprefix("lease-")) for task in tasks}

    def clear_queued_leases(self, address: Address) -> None:
        """Delete the lease messages that the worker has not taken from Redis."""
        self.redis.unlink(*_lease_lists(address))

    def forget(self, address: Address) -> None:
        self.redis.unlink(address.reports, address.queue, *_lease_lists(address))


def get_broker() -> WorkerBroker:
    return _broker_at(settings.WORKER_REDIS_URL)


_broker_at = cache(WorkerBroker)


def _lease_lists(address: Address) -> list[str]:
    return [address.queue_list(priority) for priority in Priority if priority != Priority.CONTROL]


def _decode_reports(address: Address, reports: Iterable[bytes], *, more_waiting: bool) -> Reports:
    decoded, dropped = Reports(more_waiting=more_waiting), 0
    for data in reports:
        try:
            report = messages.decode_report(data)
        except ValueError:
            dropped += 1
            continue
        if isinstance(report, Result):
            decoded.results.append(report)
        else:
            decoded.heartbeats.append(report)
    if dropped:
        logger.warning("dropped %d malformed or oversized reports of %s", dropped, address.worker)
    return decoded
