"""Waiting for single requests to end, with no thread and no database connection for each.

One thread in each web process listens for PostgreSQL's notifications. It also polls, since a
notification may be lost, and ends when nobody has waited for a while.
"""

import asyncio
import logging
import math
import threading
import time
from collections.abc import Iterable
from contextlib import suppress

import psycopg
from django.db import Error, connection

from scheduling.jobs.rolling import ENDED_CHANNEL
from scheduling.models import SingleRequest

logger = logging.getLogger(__name__)

POLL_SECONDS = 0.5
_IDLE_SECONDS = 30


class _Listener:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        # Under WSGI each call has an event loop of its own.
        self._waiters: dict[int, dict[asyncio.Event, asyncio.AbstractEventLoop]] = {}
        self._thread: threading.Thread | None = None
        self._used_at = 0.0

    async def wait(self, single_id: int) -> None:
        ended = asyncio.Event()
        with self._lock:
            self._waiters.setdefault(single_id, {})[ended] = asyncio.get_running_loop()
            if not (self._thread and self._thread.is_alive()):
                self._thread = threading.Thread(target=self._run, name="listener", daemon=True)
                self._thread.start()
        try:
            await ended.wait()
        finally:
            with self._lock:
                self._used_at = time.monotonic()
                del self._waiters[single_id][ended]
                if not self._waiters[single_id]:
                    del self._waiters[single_id]

    def _run(self) -> None:
        while self._is_needed():
            try:
                self._listen()
                return
            except (Error, psycopg.Error) as error:
                logger.warning("waiting for PostgreSQL: %s", str(error).partition("\n")[0])
                self._used_at = -math.inf  # Connect again only if someone waits.
                time.sleep(POLL_SECONDS)
            finally:
                connection.close()

    def _listen(self) -> None:
        with connection.cursor() as cursor:
            cursor.execute(f"LISTEN {ENDED_CHANNEL}")
        while self._is_needed():
            self._poll()
            for notification in connection.connection.notifies(timeout=POLL_SECONDS):
                self._wake(map(int, notification.payload.split(",")))

    def _is_needed(self) -> bool:
        """Whether to go on. If not, the next waiter starts another thread."""
        with self._lock:
            if not self._waiters and time.monotonic() - self._used_at > _IDLE_SECONDS:
                self._thread = None
            return self._thread is not None

    def _poll(self) -> None:
        with self._lock:
            ids = set(self._waiters)
        still_open = SingleRequest.objects.filter(pk__in=ids, status=SingleRequest.Status.OPEN)
        self._wake(ids.difference(still_open.values_list("pk", flat=True)))

    def _wake(self, ids: Iterable[int]) -> None:
        with self._lock:
            for single_id in ids:
                for ended, loop in self._waiters.get(single_id, {}).items():
                    with suppress(RuntimeError):  # Its loop has closed.
                        loop.call_soon_threadsafe(ended.set)


_listener = _Listener()


async def wait_for_end(single: SingleRequest, seconds: float) -> bool:
    """Wait until the request has ended or was deleted. Returns False if that took too long."""
    try:
        if single.status == SingleRequest.Status.OPEN:
            async with asyncio.timeout(seconds):
                await _listener.wait(single.pk)
    except TimeoutError:
        return False
    return True
