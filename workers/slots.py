"""Limits the requests in the engine to the slots, and queues the rest by priority."""

import asyncio
import logging
import time
import traceback
from collections import OrderedDict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import msgspec

from workers import messages
from workers.engines import Engine, PostponedError, RejectedError, UnavailableError
from workers.images import with_images
from workers.messages import Attempt, Lease, LeasedRequest, Priority, Result, Timing, Usage

log = logging.getLogger(__name__)


@dataclass(slots=True)
class _OpenLease:
    lease: Lease
    unfinished: int
    on_end: Callable[[], None]
    taken: float = field(default_factory=time.monotonic)

    def end_one(self) -> None:
        self.unfinished -= 1
        if not self.unfinished:
            self.on_end()


class Slots:
    """Every unfinished request that the worker holds. Used only on the asyncio loop."""

    def __init__(
        self,
        engine: Engine,
        *,
        limit: int,
        report: Callable[[bytes], None],
        on_change: Callable[[], None],
    ) -> None:
        self.limit = limit
        self.prefetch = 0  # Requests to hold beyond the slots, so that a free slot never waits.
        self._engine = engine
        self._report = report
        self._on_change = on_change
        self._frozen = False
        self._held: dict[Attempt, _OpenLease] = {}
        self._running: dict[Attempt, asyncio.Task[bytes | None]] = {}
        self._waiting: dict[Priority, OrderedDict[Attempt, LeasedRequest]] = {
            priority: OrderedDict() for priority in sorted(Priority)
        }

    def __len__(self) -> int:
        return len(self._held)

    @property
    def held(self) -> list[Attempt]:
        return list(self._held)

    @property
    def has_room(self) -> bool:
        return len(self._held) < self.limit + self.prefetch

    @property
    def is_busy(self) -> bool:
        return bool(self._running)

    def resize(self, limit: int) -> None:
        """Sets the limit. A lower one aborts nothing, and takes effect as requests finish."""
        self.limit = limit
        self._fill()

    def take(self, lease: Lease, on_end: Callable[[], None]) -> None:
        requests = {(request.id, request.epoch): request for request in lease.requests}
        # A lease may be delivered twice.
        new = {attempt: each for attempt, each in requests.items() if attempt not in self._held}
        if not new:
            on_end()
        self._held.update(dict.fromkeys(new, _OpenLease(lease, len(new), on_end)))
        self._waiting[lease.priority].update(new)
        self._fill()

    def revoke(self, attempts: Iterable[Attempt]) -> None:
        for attempt in attempts:
            if task := self._running.get(attempt):
                # The slot is freed when the abort ends. A second cancel would interrupt the abort.
                if not task.cancelling():
                    task.cancel()
            elif open_lease := self._held.pop(attempt, None):
                del self._waiting[open_lease.lease.priority][attempt]
                open_lease.end_one()
        self._on_change()

    def give_back_waiting(self) -> None:
        """Drops the requests that have no slot. The next heartbeat gets them requeued."""
        self.revoke([attempt for waiting in self._waiting.values() for attempt in waiting])

    def freeze(self) -> None:
        """Stops reporting and refilling, so that the final heartbeat is the last report."""
        self._frozen = True

    def _fill(self) -> None:
        limit = min(self.limit, self._engine.room())
        for waiting in self._waiting.values():
            while waiting and len(self._running) < limit:
                attempt, request = waiting.popitem(last=False)
                run = self._run(self._held[attempt], request)
                self._running[attempt] = task = asyncio.create_task(run)
                task.add_done_callback(partial(self._end, attempt, request))
        self._on_change()

    def _end(
        self, attempt: Attempt, request: LeasedRequest, task: asyncio.Task[bytes | None]
    ) -> None:
        if self._frozen or self._engine.is_dead():
            # The request is not to blame. It stays held, so that the last heartbeat lists it.
            self._on_change()
            return
        is_revoked = task.cancelled() or task.cancelling()
        if result := None if is_revoked else task.result():
            self._report(result)
        del self._running[attempt]
        if result or is_revoked:
            self._held.pop(attempt).end_one()
        else:
            self._waiting[self._held[attempt].lease.priority][attempt] = request
        self._fill()

    async def _run(self, open_lease: _OpenLease, request: LeasedRequest) -> bytes | None:
        """Returns the encoded result, or None if the request must run again."""
        lease = open_lease.lease
        encode = partial(_encode_result, lease, request, (open_lease.taken, time.monotonic()))
        try:
            body, usage = await self._engine.answer(lease, with_images(lease, request))
            return encode(200, body, usage)
        except RejectedError as error:
            return encode(error.status_code, _failure_body(error), Usage())
        except PostponedError:
            return None
        except UnavailableError:
            raise asyncio.CancelledError from None  # As if revoked, so that it is requeued.
        except Exception as error:
            if self._engine.is_dead():
                return None
            _log_failure(lease, request, error)
            failure = RejectedError("The engine failed on this request.", status_code=500)
            return encode(failure.status_code, _failure_body(failure), Usage())


def _encode_result(
    lease: Lease,
    request: LeasedRequest,
    taken_and_started: tuple[float, float],
    status_code: int,
    body: dict[str, Any],
    usage: Usage,
) -> bytes:
    result = messages.encode(
        Result(
            boot_id=lease.boot_id,
            request_id=request.id,
            epoch=request.epoch,
            status_code=status_code,
            body=msgspec.Raw(msgspec.json.encode(body)),
            usage=usage,
            timing=Timing(*taken_and_started, time.monotonic()),
        )
    )
    if len(result) > messages.MAX_REPORT_BYTES:
        raise RejectedError.too_large()
    return result


def _failure_body(error: RejectedError) -> dict[str, Any]:
    # The message may quote the request, at any length and with lone surrogates.
    message = str(error)[:2000].encode(errors="replace").decode()
    return messages.error_body(message, status_code=error.status_code, param=error.param)


def _log_failure(lease: Lease, request: LeasedRequest, error: Exception) -> None:
    """Logs the traceback without the error's message, which may quote a prompt."""
    log.error(
        "Request %d of %s (lease %d) failed with %s at:\n%s",
        request.id,
        lease.job,
        lease.id,
        type(error).__name__,
        "".join(traceback.format_tb(error.__traceback__)).rstrip(),
    )
