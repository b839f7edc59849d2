"""Sends a worker's reports to its Redis list, in order."""

import asyncio
import logging
from collections import deque
from collections.abc import Callable

import redis.asyncio
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff

from workers import messages
from workers.engines import SetupError
from workers.messages import Address, Heartbeat, Wake

log = logging.getLogger(__name__)

PUSH_BYTES = 8 * 2**20
BACKLOG_BYTES = 256 * 2**20
RETRY_SECONDS = 0.25
LINGER_SECONDS = 0.01  # After a push, so that results go in batches.


class Reporter:
    """Pushes results in batches, and heartbeats after them, retrying while Redis is down.

    A heartbeat is built when it is sent, after all pending results. So if it no longer lists a
    request, that request's result is already in Redis.
    """

    def __init__(self, redis_url: str, address: Address, heartbeat: Callable[[], Heartbeat]):
        self._redis = redis.asyncio.Redis.from_url(
            redis_url, socket_connect_timeout=5, socket_timeout=30, retry=Retry(NoBackoff(), 0)
        )
        self._address = address
        self._heartbeat = heartbeat
        self._heartbeat_due = False
        self._results_wake = Wake.RESULTS
        self._has_state_change = True  # Starting is one.
        self._results: deque[bytes] = deque()
        self._backlog_bytes = 0
        self._pending = asyncio.Event()
        self._flushed = asyncio.Event()
        self._connected = True

    def send_result(self, result: bytes) -> None:
        if self._backlog_bytes + len(result) > BACKLOG_BYTES:
            log.warning(
                "Too many results are waiting for Redis. Dropped one, which will run again."
            )
            return
        self._results.append(result)
        self._backlog_bytes += len(result)
        self._wake()

    def flag_free_slots(self) -> None:
        """Asks the dispatcher to settle the next results at once."""
        self._results_wake = Wake.FREE_SLOTS

    def send_heartbeat(self, *, is_state_change: bool = True) -> None:
        """Queues a heartbeat. Only a state change wakes the dispatcher early."""
        self._has_state_change |= is_state_change
        self._heartbeat_due = True
        self._wake()

    async def flushed(self) -> None:
        await self._flushed.wait()

    async def run(self) -> None:
        while True:
            await self._pending.wait()
            self._pending.clear()
            while self._results or self._heartbeat_due:
                await self._send_batch()
            self._flushed.set()
            await asyncio.sleep(LINGER_SECONDS)

    def _wake(self) -> None:
        self._flushed.clear()
        self._pending.set()

    async def _send_batch(self) -> None:
        results = self._take_results()
        heartbeats, wake = [], self._results_wake if results else None
        self._results_wake = Wake.RESULTS
        if self._heartbeat_due and not self._results:
            wake = Wake.STATE_CHANGE if self._has_state_change else wake
            self._heartbeat_due = self._has_state_change = False
            heartbeats.append(messages.encode(self._heartbeat()))
        if await self._push(results + heartbeats, wake):
            self._backlog_bytes -= sum(map(len, results))
            return
        self._results.extendleft(reversed(results))
        self._heartbeat_due |= bool(heartbeats)
        await asyncio.sleep(RETRY_SECONDS)

    def _take_results(self) -> list[bytes]:
        results: list[bytes] = []
        size = 0
        while self._results and size < PUSH_BYTES:
            results.append(self._results.popleft())
            size += len(results[-1])
        return results

    async def _push(self, reports: list[bytes], wake: Wake | None) -> bool:
        pipeline = self._redis.pipeline(transaction=False)
        pipeline.lpush(self._address.reports, *reports)
        if wake:
            pipeline.publish(messages.WAKE_CHANNEL, wake.value)
        try:
            # A failed publish must not cause the reports to be pushed again.
            outcome, *_ = await pipeline.execute(raise_on_error=False)
        except (redis.RedisError, OSError) as error:
            outcome = error
        if isinstance(outcome, redis.exceptions.NoPermissionError):
            raise SetupError(
                f"This Redis URL is not for a worker {self._address.worker} of "
                f"{self._address.model}: keep the --name and --model that `add_host` printed. To "
                "run one command several times, add the host with --replicas."
            )
        connected = not isinstance(outcome, Exception)
        if connected and not self._connected:
            log.info("Redis accepts reports again.")
        elif self._connected and not connected:
            log.warning("Cannot report to Redis, and will keep trying: %s", outcome)
        self._connected = connected
        return connected
