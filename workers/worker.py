"""The worker's state machine for one boot: loading, ready, draining, and stopped or crashed."""

import asyncio
import contextlib
import dataclasses
import itertools
import logging
import os
import secrets
import signal
import time
from collections.abc import Callable, Coroutine
from dataclasses import dataclass
from typing import Any

import msgspec
from msgspec.structs import replace

from workers import consumer, messages
from workers.engines import Engine, SetupError, TemporaryError
from workers.gpu_sensors import GpuSensors
from workers.messages import (
    Address,
    Assignment,
    Dismissal,
    Feature,
    Heartbeat,
    Lease,
    ModelSpec,
    Order,
    Revocation,
    WorkerState,
)
from workers.reporter import Reporter
from workers.slots import Slots

log = logging.getLogger(__name__)

FLUSH_SECONDS = 5
ASSIGNMENT_SECONDS = 10  # The least that a worker waits for the control plane's first answer.
FOLLOW_SECONDS = 0.1

_LOADED = (WorkerState.READY, WorkerState.STANDBY)
_ORDER_TYPES: dict[str, type[Order]] = {
    messages.ASSIGN_TASK: Assignment,
    messages.DISMISS_TASK: Dismissal,
    messages.LEASE_TASK: Lease,
    messages.REVOKE_TASK: Revocation,
}


@dataclass(frozen=True, slots=True, kw_only=True)
class Settings:
    redis_url: str
    address: Address
    engine: str
    hardware: str
    slots: int
    revision: str | None
    drain_seconds: float
    hang_seconds: float
    remote_control: bool
    most_slots: int | None = None
    gpu_count: int = 0  # The engine uses the first N visible GPUs.
    replicas: int | None = None  # If set, the name in `address` is its host's until it has its own.
    idle_seconds: float | None = None


@dataclass(frozen=True, slots=True)
class ExitStatus:
    exit_code: int
    reason: str
    state: WorkerState = WorkerState.STOPPED
    reloads: bool = False  # The process is to start again, even without a supervisor.


class Worker:
    def __init__(
        self, settings: Settings, engine: Engine, *, on_ready: Callable[[], None] | None = None
    ) -> None:
        self._settings = settings
        self._on_ready = on_ready
        self._engine = engine
        self._boot_id = secrets.token_hex(16)
        self._sequence = itertools.count(1)
        self._generation = 0
        self._state = WorkerState.LOADING
        self._loop = asyncio.get_running_loop()
        self._model: asyncio.Future[ModelSpec] = self._loop.create_future()
        self._exit_status: asyncio.Future[ExitStatus] = self._loop.create_future()
        self._after_drain = ExitStatus(os.EX_OK, "Drained.")
        self._gpu_readings: dict[str, Any] = {}
        self._busy_at = time.monotonic()
        self._tasks: list[asyncio.Task[None]] = []
        self._inbox = consumer.Inbox(self._receive)
        self._reporter = Reporter(settings.redis_url, settings.address, self._heartbeat)
        self._slots = Slots(
            engine, limit=settings.slots, report=self._report, on_change=self._on_change
        )

    async def run(self) -> ExitStatus:
        for number in (signal.SIGINT, signal.SIGTERM):
            self._loop.add_signal_handler(number, self._on_signal)
        for job in (self._reporter.run(), self._send_heartbeats(), self._serve()):
            self._spawn(job)
        if self._settings.gpu_count:
            self._spawn(self._watch_gpus())
        if self._settings.idle_seconds:
            self._spawn(self._exit_when_idle(self._settings.idle_seconds))
        self._start_consumer()
        status = await self._exit_status
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._reporter.flushed(), FLUSH_SECONDS)
        self._engine.close()
        return status

    def _start_consumer(self) -> None:
        settings = self._settings
        app = consumer.create_app(
            settings.redis_url,
            settings.address,
            self._inbox,
            remote_control=settings.remote_control,
        )
        consumer.start(app, settings.address, slots=settings.slots, on_exit=self._on_consumer_exit)

    def _spawn(self, job: Coroutine[Any, Any, None]) -> None:
        async def guarded() -> None:
            try:
                await job
            except SetupError as error:
                self._end(ExitStatus(os.EX_CONFIG, str(error)))
            except TemporaryError as error:
                self._end(ExitStatus(1, str(error)))
            except Exception:
                log.exception("The worker failed.")
                self._end(ExitStatus(1, "The worker failed: see its log.", WorkerState.CRASHED))

        self._tasks.append(asyncio.create_task(guarded()))

    async def _serve(self) -> None:
        address = self._settings.address
        log.info("Worker %s offers %s to the control plane.", address.worker, address.model)
        await self._engine.prepare()
        model = await self._model
        log.info("Loading %s on %s.", model.repository, self._settings.hardware)
        await self._engine.load(model)
        if self._state is WorkerState.LOADING:
            log.info("Ready, with %d slots.", self._slots.limit)
            usable = self._engine.telemetry().usable_slots
            self._set_state(WorkerState.STANDBY if usable == 0 else WorkerState.READY)
            if usable is not None:
                self._spawn(self._follow_shared_engine())
            if self._on_ready:
                self._on_ready()
            await self._watch_engine()

    async def _watch_engine(self) -> None:
        limit = self._settings.hang_seconds
        interval = min(1.0, limit / 4)
        # Summed per iteration, not read from a clock, so a suspended process does not look hung.
        stalled, progress = 0.0, self._engine.progress()
        while stalled < limit:
            await asyncio.sleep(interval)
            self._on_change()
            previous, progress = progress, self._engine.progress()
            stalled = stalled + interval if self._slots.is_busy and progress == previous else 0.0
        reason = f"The engine made no progress for {limit:g} seconds."
        self._end(ExitStatus(1, reason, WorkerState.CRASHED))

    async def _follow_shared_engine(self) -> None:
        """Stands by while the engine has no usable slot, and fills those that it gains."""
        while True:
            await asyncio.sleep(FOLLOW_SECONDS)
            is_usable = self._engine.telemetry().usable_slots
            if is_usable:
                self._slots.resize(self._slots.limit)
            else:
                self._slots.give_back_waiting()
            state = WorkerState.READY if is_usable else WorkerState.STANDBY
            if self._state in _LOADED and self._state is not state:
                self._set_state(state)

    async def _exit_when_idle(self, limit: float) -> None:
        """Drains after `limit` seconds without a request. Loading a model is not idleness."""
        while True:
            await asyncio.sleep(min(1.0, limit / 4))
            is_assigned = self._model.done()
            if len(self._slots) or (is_assigned and self._state not in _LOADED):
                self._busy_at = time.monotonic()
            allowed = limit if is_assigned else max(limit, ASSIGNMENT_SECONDS)
            if time.monotonic() - self._busy_at >= allowed:
                cause = "No request came" if is_assigned else "The control plane did not answer"
                self._after_drain = ExitStatus(os.EX_OK, f"{cause} for {allowed:g} seconds.")
                self._drain()
                return

    async def _watch_gpus(self) -> None:
        sensors = await asyncio.to_thread(GpuSensors, self._settings.gpu_count)
        while True:
            reading = asyncio.ensure_future(asyncio.to_thread(sensors.read))
            await asyncio.wait([reading], timeout=messages.HEARTBEAT_SECONDS)
            self._gpu_readings = reading.result() if reading.done() else {}  # Never stale.
            await asyncio.gather(reading, asyncio.sleep(messages.HEARTBEAT_SECONDS))

    async def _send_heartbeats(self) -> None:
        while not self._exit_status.done():
            self._reporter.send_heartbeat(is_state_change=False)
            await asyncio.sleep(messages.HEARTBEAT_SECONDS)

    def _heartbeat(self) -> Heartbeat:
        return Heartbeat(
            boot_id=self._boot_id,
            sequence=next(self._sequence),
            generation=self._generation,
            state=self._state,
            engine=self._settings.engine,
            hardware=self._settings.hardware,
            configured_slots=self._settings.slots,
            slots=self._slots.limit,
            held=self._slots.held,
            revision=self._settings.revision,
            most_slots=self._settings.most_slots,
            telemetry=replace(self._engine.telemetry(), **self._gpu_readings),
            features=[Feature.PREFETCH, Feature.IMAGES, *self._engine.features()],
        )

    def _report(self, result: bytes) -> None:
        self._busy_at = time.monotonic()
        self._reporter.send_result(result)
        if len(self._slots) in (1, self._slots.limit):  # The length still includes this request.
            self._reporter.flag_free_slots()

    def _receive(self, task: str, text: Any, on_end: Callable[[], None]) -> None:
        match self._decode(task, text):
            case Lease() as lease if self._state is WorkerState.READY:
                ids = {"job": lease.job, "lease": lease.id}
                log.info("Took %d request(s).", len(lease.requests), extra=ids)
                self._slots.take(lease, on_end)
                return
            case Assignment() as assignment:
                self._assign(assignment)
            case Revocation(attempts=attempts):
                self._slots.revoke(attempts)
            case Dismissal(reason=reason, reload=True):
                if self._state in _LOADED:
                    log.info("%s", reason)
                    self._after_drain = ExitStatus(1, reason, reloads=True)
                    self._drain()
            case Dismissal(reason=reason, restart=restart):
                self._end(ExitStatus(1 if restart else os.EX_CONFIG, reason))
        on_end()

    def _decode(self, task: str, text: Any) -> Order | None:
        try:
            order = msgspec.json.decode(text, type=_ORDER_TYPES[task])
        except (ValueError, TypeError, RecursionError, msgspec.DecodeError):
            log.error("Dropped a malformed %s order.", task)
            return None
        return order if order.boot_id == self._boot_id and not self._exit_status.done() else None

    def _assign(self, assignment: Assignment) -> None:
        if not self._model.done():
            self._model.set_result(replace(assignment.model, adapter_rank=assignment.adapter_rank))
        elif assignment.model != replace(self._model.result(), adapter_rank=msgspec.UNSET):
            self._end(ExitStatus(1, "Another revision is wanted now: start the worker again."))
            return
        if (assignment.generation, assignment.slots) != (self._generation, self._slots.limit):
            is_state_change = assignment.generation != self._generation
            self._generation = assignment.generation
            self._slots.prefetch = assignment.prefetch or 0
            self._slots.resize(assignment.slots)
            self._reporter.send_heartbeat(is_state_change=is_state_change)

    def _on_change(self) -> None:
        """Updates the slot gate, and exits if the engine has died or the drain has finished."""
        self._inbox.set_room(self._state is WorkerState.READY and self._slots.has_room)
        if self._engine.is_dead():
            self._end(ExitStatus(1, "The engine died.", WorkerState.CRASHED))
        elif self._state is WorkerState.DRAINING and len(self._slots) == 0:
            self._end(self._after_drain)

    def _set_state(self, state: WorkerState) -> None:
        self._state = state
        self._reporter.send_heartbeat()
        self._on_change()

    def _on_signal(self) -> None:
        if self._after_drain.reloads:  # The drain goes on, and now ends the process.
            self._after_drain = ExitStatus(os.EX_OK, "Drained.")
        elif self._state is WorkerState.DRAINING:
            self._abort_drain()
        else:
            self._drain()

    def _on_consumer_exit(self) -> None:
        self._after_drain = ExitStatus(1, "The Celery consumer stopped.")
        self._drain()

    def _drain(self) -> None:
        if self._state in (WorkerState.LOADING, *_LOADED):
            log.info("Draining %d requests. A second signal stops at once.", len(self._slots.held))
            self._loop.call_later(self._settings.drain_seconds, self._abort_drain)
            self._set_state(WorkerState.DRAINING)

    def _abort_drain(self) -> None:
        reason = f"Stopped with {len(self._slots.held)} requests unfinished, which will run again."
        self._end(dataclasses.replace(self._after_drain, reason=reason))

    def _end(self, status: ExitStatus) -> None:
        if not self._exit_status.done():
            self._exit_status.set_result(status)
            self._slots.freeze()
            self._set_state(status.state)
