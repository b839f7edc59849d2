"""Forwards requests to a server while it has room, and postpones them while it has none."""

import asyncio
import logging
import time
from collections import Counter
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from workers.engines import (
    RESPONSES,
    Answer,
    PostponedError,
    RejectedError,
    SetupError,
    responses,
)
from workers.engines.server import bodies
from workers.engines.server.client import (
    Client,
    ListedModel,
    MisconfiguredError,
    OverloadedError,
    ServerError,
    UnreachableError,
)
from workers.engines.server.metrics import Load, Traffic
from workers.engines.server.options import ServerOptions
from workers.engines.server.throttle import Throttle
from workers.messages import Feature, Lease, LeasedRequest, ModelSpec, Telemetry, Usage
from workers.meter import Meter

log = logging.getLogger(__name__)

POLL_SECONDS = 0.25  # Between readings of the metrics. Four times as long with nothing in flight.
HEALTH_SECONDS = 2
RETRY_SECONDS = 0.1  # Doubled at each failure of a request.
OUTAGE_PATIENCE_SECONDS = 20  # For the requests that are in flight when an outage begins.
STANDBY_SECONDS = 5  # For a longer pause, the worker gives its requests back.
MAX_FAILURES = 5  # Of one request, on a server that is otherwise well.
MAX_ABORTS = 2  # Of one request. It may then finish, or occasional live calls would starve it.
_INPUT_TOKENS_PER_STEP = 100  # Roughly how many take as long as one output token.
_MAX_REMEMBERED = 10_000


@dataclass(slots=True)
class _Call:
    request_id: int
    task: asyncio.Task[bytes]


class ServerEngine:
    def __init__(self, options: ServerOptions) -> None:
        self._options = options
        self._throttle = Throttle(options.slots, options.slowdown)
        self._traffic = Traffic()
        self._meter = Meter()
        self._calls: list[_Call] = []  # Oldest first.
        self._listed: ListedModel | None = None
        self._outage: str | None = "it has not been asked yet"
        self._failed_endpoint: str | None = None
        self._probe: asyncio.Task[bool] | None = None
        self._failures, self._aborts = Counter[int](), Counter[int]()  # By request id.
        self._hang_seconds, self._progress_at = options.hang_seconds, time.monotonic()
        self._standby_reason: str | None = None
        self._watchers: list[asyncio.Task[None]] = []

    async def prepare(self) -> None:
        self._client = Client(self._options)
        await self._check_health()

    async def load(self, model: ModelSpec) -> None:
        self._model = model
        self._warn_of_short_context()
        load = await self._read_metrics(None)
        watchers = (self._watch_health(), self._watch_metrics(load))
        self._watchers = list(map(asyncio.create_task, watchers))

    async def answer(self, lease: Lease, request: LeasedRequest) -> Answer:
        if lease.endpoint == RESPONSES:
            return await responses.answer_by_chat(self, lease, request)
        if lease.endpoint not in bodies.PROBES:
            raise RejectedError(f"This model does not serve {lease.endpoint}.")
        body = bodies.as_forwarded(request)
        if self._listed and self._listed.owned_by == "vllm":  # Others may refuse the field.
            body["cache_salt"] = lease.cache_salt
        sent_at, was_alone = time.monotonic(), not self._calls
        try:
            return await self._forward(lease.endpoint, body, request)
        except OverloadedError as error:
            self._throttle.on_refusal(sent_at, time.monotonic(), error.retry_after)
        except MisconfiguredError as error:  # A filter may answer 403 to this request alone.
            if await self._server_is_well(lease.endpoint):
                await self._blame(request, error)
        except UnreachableError as error:
            self._begin_outage(str(error), lease.endpoint)
        except ServerError as error:
            was_alone &= not self._calls
            if await self._server_is_well(lease.endpoint) or was_alone:
                await self._blame(request, error)
        raise PostponedError

    def room(self) -> int:
        is_paused = time.monotonic() < self._throttle.paused_until
        return 0 if is_paused or self._why_standing_by() else self._throttle.limit

    def features(self) -> list[Feature]:
        return [Feature.SCORES]

    def is_dead(self) -> bool:
        return False

    def progress(self) -> float:
        """Always changes: a server that hangs is an outage, and no reason for the worker to end."""
        for watcher in self._watchers:
            if watcher.done():
                watcher.result()  # Its error ends the worker.
        return time.monotonic()

    def telemetry(self) -> Telemetry:
        # More than the limit, or the control plane would send no work for it to grow on.
        usable = min(4 * self._throttle.limit, self._options.slots)
        return Telemetry(
            in_flight=len(self._calls),
            counters=self._meter.read(),
            usable_slots=0 if self._why_standing_by() else usable,
        )

    def close(self) -> None:
        for watcher in self._watchers:
            watcher.cancel()

    async def _forward(self, endpoint: str, body: dict[str, Any], request: LeasedRequest) -> Answer:
        call = _Call(request.id, asyncio.create_task(self._post(endpoint, body)))
        sent_at = time.monotonic()
        if not self._calls:
            self._progress_at = sent_at
        self._calls.append(call)
        at_start = len(self._calls)
        try:
            with self._meter.request():
                data = await call.task
                answer = bodies.as_answer(data, endpoint, self._model.name, request.input_tokens)
                concurrency = (at_start + len(self._calls)) / 2
                self._record(answer[1], bodies.count_sequences(body), sent_at, concurrency)
                return answer
        except asyncio.CancelledError:
            if (own := asyncio.current_task()) and own.cancelling():
                raise
            raise PostponedError from None  # This engine aborted the call.
        finally:
            self._calls.remove(call)

    async def _post(self, endpoint: str, body: dict[str, Any]) -> bytes:
        sequences, was_run = bodies.count_sequences(body), None
        self._traffic.begin(sequences)
        try:
            data = await self._client.post(endpoint, body | {"model": self._options.model})
            was_run = True
            return data
        except (RejectedError, OverloadedError):
            was_run = False
            raise
        finally:
            self._traffic.end(sequences, was_run=was_run, now=time.monotonic())

    def _record(self, usage: Usage, sequences: int, sent_at: float, concurrency: float) -> None:
        self._progress_at = now = time.monotonic()
        steps = max(1, usage.output_tokens / sequences)
        computed = usage.input_tokens - usage.cached_tokens
        tokens = steps + computed / _INPUT_TOKENS_PER_STEP
        self._throttle.on_answer(sent_at, now, tokens=tokens, concurrency=concurrency)
        self._meter.record(
            steps=steps / concurrency,
            input_tokens=computed,
            cached_tokens=usage.cached_tokens,
            output_tokens=usage.output_tokens,
        )

    async def _blame(self, request: LeasedRequest, error: ServerError) -> None:
        """Counts a failure against the request, and fails it if there have been too many."""
        if (failures := _count(self._failures, request.id)) >= MAX_FAILURES:
            log.error("The server keeps failing on request %d: %s.", request.id, error)
            message = f"This model's server failed {MAX_FAILURES} times on this request."
            raise RejectedError(message, status_code=500)
        await asyncio.sleep(RETRY_SECONDS * 2**failures)

    async def _server_is_well(self, endpoint: str) -> bool:
        """Whether it answers a tiny request. Those that failed together share one."""
        if self._probe is None or self._probe.done():
            self._probe = asyncio.create_task(self._send_probe(endpoint))
        return await asyncio.shield(self._probe)

    async def _send_probe(self, endpoint: str) -> bool:
        try:
            async with asyncio.timeout(self._hang_seconds):
                data = await self._post(endpoint, bodies.PROBES[endpoint])
            bodies.as_answer(data, endpoint, self._options.model, 1)
        except RejectedError:
            pass  # It is there to refuse it.
        except (ServerError, TimeoutError) as error:
            self._begin_outage(str(error) or "it answers no request", endpoint)
            return False
        return True

    def _begin_outage(self, cause: str, endpoint: str | None = None) -> None:
        self._outage, self._failed_endpoint = cause, endpoint or self._failed_endpoint
        self._throttle.on_outage()
        self._log_standby()

    async def _watch_health(self) -> None:
        while True:
            await asyncio.sleep(HEALTH_SECONDS)
            await self._check_health()
            silence = time.monotonic() - self._progress_at if self._calls else 0
            if silence > (OUTAGE_PATIENCE_SECONDS if self._outage else self._hang_seconds):
                if not self._outage:
                    self._begin_outage(f"it answered nothing for {self._hang_seconds:g} seconds")
                    self._hang_seconds *= 2  # In case its answers just take that long.
                for call in self._calls:
                    call.task.cancel()

    async def _check_health(self) -> None:
        """Begins or ends an outage. Raises SetupError if the server has never had our model."""
        try:
            self._listed = await self._client.find_model()
        except (ServerError, RejectedError) as error:
            if isinstance(error, MisconfiguredError) and self._listed is None:
                raise SetupError(f"The server cannot be used: {error}.") from None
            if self._outage or not isinstance(error, OverloadedError):
                self._begin_outage(str(error))
            return
        endpoint = self._failed_endpoint
        if not endpoint or (self._is_in_hours() and await self._server_is_well(endpoint)):
            self._outage = self._failed_endpoint = None

    async def _watch_metrics(self, load: Load | None) -> None:
        while True:
            self._log_standby()
            await asyncio.sleep(POLL_SECONDS * (1 if load and self._calls else 4))
            load = await self._read_metrics(load)

    async def _read_metrics(self, previous: Load | None) -> Load | None:
        load, now = await self._client.read_load(), time.monotonic()
        if load and previous and load.tokens != previous.tokens:
            self._progress_at = now
        others = load is not None and self._traffic.shows_others(load, now)
        self._throttle.on_metrics(load, now, others=others, ours=len(self._calls))
        if self._throttle.is_shared:
            self._abort_beyond(self._throttle.limit)
        return load

    def _abort_beyond(self, limit: int) -> None:
        """Aborts the newest calls, which have the least work to lose."""
        for call in self._calls[limit:]:
            if not call.task.cancelling() and self._aborts[call.request_id] < MAX_ABORTS:
                _count(self._aborts, call.request_id)
                call.task.cancel()

    def _is_in_hours(self) -> bool:
        return self._options.hours.include(datetime.now().astimezone())

    def _why_standing_by(self) -> str | None:
        if self._outage:
            return f"The server is out of use: {self._outage}."
        if not self._is_in_hours():
            return "It is outside --server-hours."
        if not self._throttle.limit:
            return "Others are using the server."
        if self._throttle.paused_until - time.monotonic() > STANDBY_SECONDS:
            return "The server refuses requests, with 429 or 503."
        return None

    def _log_standby(self) -> None:
        previous, self._standby_reason = self._standby_reason, self._why_standing_by()
        if self._standby_reason and self._standby_reason != previous:
            level = logging.WARNING if self._outage else logging.INFO
            log.log(level, "%s Standing by.", self._standby_reason)
        elif previous and not self._standby_reason:
            log.info("The server can be used again.")

    def _warn_of_short_context(self) -> None:
        theirs, ours = self._listed and self._listed.max_model_len, self._model.context_length
        if isinstance(theirs, int) and theirs < ours:
            log.warning(
                "The server's context is %d tokens, and the model's %d, so it will refuse longer "
                "requests: register the model with --context-length %d.",
                *(theirs, ours, theirs),
            )


def _count(counts: Counter[int], request_id: int) -> int:
    """Adds one to the request's count, and returns it. The oldest counts are forgotten."""
    counts[request_id] += 1
    if len(counts) > _MAX_REMEMBERED:
        del counts[next(iter(counts))]
    return counts[request_id]
