"""The pooled worker's loop: it reports its state, and holds the model that it is told to."""

import logging
import os
import secrets
import signal
import time
from collections.abc import Mapping

import msgspec
import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from workers import messages, pool_messages
from workers.pool.child import Child
from workers.pool_messages import Offer, Placement, PoolHeartbeat, PoolState, Refusal
from workers.worker import ASSIGNMENT_SECONDS, ExitStatus, Settings

log = logging.getLogger(__name__)

POLL_SECONDS = 0.1
RESTART_SECONDS = 1
LOAD_ATTEMPTS = 2  # For one order. A load that was killed may well work the next time.

_decoder: msgspec.json.Decoder[Placement | Refusal] = msgspec.json.Decoder(Placement | Refusal)


class PooledWorker:
    def __init__(
        self, name: str, settings: Mapping[str, Settings], arguments: Mapping[str, list[str]]
    ) -> None:
        """`settings` and `arguments` are those of each model's worker."""
        self._name, self._arguments = name, arguments
        self._settings = first = next(iter(settings.values()))
        self._offers = [
            Offer(
                model=model,
                engine=each.engine,
                hardware=each.hardware,
                slots=each.slots,
                idle_seconds=self._idle_seconds,
            )
            for model, each in settings.items()
        ]
        self._gpus = max(each.gpu_count for each in settings.values())
        self._redis = redis.Redis.from_url(
            first.redis_url, socket_connect_timeout=5, socket_timeout=5, retry=Retry(NoBackoff(), 0)
        )
        self._boot_id = secrets.token_hex(16)
        self._order = Placement(boot_id=self._boot_id, number=0, model=None, drain_seconds=0)
        self._child: Child | None = None
        self._loads = self._failed_loads = self._signals = 0
        self._error = ""
        self._child_ended_at = time.monotonic()
        self._start_at = 0.0
        self._exit_status: ExitStatus | None = None
        self._sent: PoolHeartbeat | None = None
        self._sent_at = 0.0
        self._is_connected = True

    def run(self) -> ExitStatus:
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, self._on_signal)
        log.info("Worker %s offers %s to the pool.", self._name, ", ".join(self._arguments))
        while True:
            self._watch_child()
            self._follow_order()
            self._exchange_messages()
            if self._exit_status and not self._child:
                return self._exit_status

    def _on_signal(self, *_: object) -> None:
        self._signals += 1

    def _watch_child(self) -> None:
        child = self._child
        if child is None or (code := child.poll()) is None:
            return
        self._child, self._child_ended_at = None, time.monotonic()
        if child.is_draining:
            return
        if code == os.EX_OK and self._settings.idle_seconds:
            self._exit_status = ExitStatus(os.EX_OK, child.exit_reason)
        elif child.load_seconds is None:
            self._failed_loads += 1
            if code == os.EX_CONFIG or self._failed_loads >= LOAD_ATTEMPTS:
                self._error = child.exit_reason[: pool_messages.MAX_ERROR_CHARACTERS]
                log.error("%s did not load, and the pool goes on: %s", child.model, self._error)
        elif code == os.EX_CONFIG:  # The control plane dismissed it for good.
            self._error = child.exit_reason[: pool_messages.MAX_ERROR_CHARACTERS]
        else:
            log.warning("Loading %s again: %s", child.model, child.exit_reason)
            self._failed_loads, self._start_at = 0, time.monotonic() + RESTART_SECONDS

    def _follow_order(self) -> None:
        child, model = self._child, self._order.model
        if self._signals and not self._exit_status:
            self._exit_status = ExitStatus(os.EX_OK, "Stopped on request.")
        if child:
            if self._exit_status:
                child.drain(0 if self._signals > 1 else self._settings.drain_seconds)
            elif child.model != model:
                child.drain(self._order.drain_seconds)
        elif self._exit_status:
            return
        elif model and model in self._arguments and not self._error:
            if time.monotonic() >= self._start_at:
                self._loads += 1
                self._child = Child(model, self._child_arguments(model))
        elif (limit := self._idle_seconds) and time.monotonic() >= self._child_ended_at + limit:
            self._exit_status = ExitStatus(os.EX_OK, f"No request came for {limit:g} seconds.")

    @property
    def _idle_seconds(self) -> float | None:
        """Placement takes a few seconds, in which another model's jobs may be waiting."""
        return self._settings.idle_seconds and max(self._settings.idle_seconds, ASSIGNMENT_SECONDS)

    def _child_arguments(self, model: str) -> list[str]:
        given = self._arguments[model]
        own = given.index("--")
        idle = [f"--exit-when-idle={self._idle_seconds}"] if self._idle_seconds else []
        return [f"--name={self._name}", *given[:own], *idle, *given[own:]]

    def _exchange_messages(self) -> None:
        try:
            self._send_heartbeat()
            popped = self._redis.brpop([pool_messages.orders_key(self._name)], POLL_SECONDS)
        except redis.exceptions.NoPermissionError:
            reason = (
                f"This Redis URL is not for a pooled worker {self._name}: keep the options that "
                "`add_host` printed, or add the host again with --pool."
            )
            self._exit_status = ExitStatus(os.EX_CONFIG, reason)
            time.sleep(POLL_SECONDS)
        except (redis.RedisError, OSError) as error:
            if self._is_connected:
                log.warning("Cannot report to Redis, and will keep trying: %s", error)
            self._is_connected = False
            time.sleep(POLL_SECONDS)
        else:
            self._is_connected = True
            if popped:
                self._receive(popped[1])

    def _send_heartbeat(self) -> None:
        heartbeat, now = self._heartbeat(), time.monotonic()
        if heartbeat == self._sent and now < self._sent_at + messages.HEARTBEAT_SECONDS:
            return
        self._redis.lpush(pool_messages.reports_key(self._name), msgspec.json.encode(heartbeat))
        if heartbeat != self._sent:
            self._redis.publish(messages.WAKE_CHANNEL, messages.Wake.STATE_CHANGE.value)
        self._sent, self._sent_at = heartbeat, now

    def _heartbeat(self) -> PoolHeartbeat:
        child = self._child
        return PoolHeartbeat(
            boot_id=self._boot_id,
            offers=self._offers,
            gpus=self._gpus,
            state=self._state(),
            order=self._order.number,
            model=child.model if child else self._order.model if self._error else None,
            load=self._loads,
            load_seconds=child.load_seconds if child else None,
            error=self._error,
        )

    def _state(self) -> PoolState:
        if self._exit_status:
            return PoolState.STOPPED
        if self._child is None:
            return PoolState.FAILED if self._error else PoolState.UNLOADED
        if self._child.is_draining:
            return PoolState.DRAINING
        return PoolState.LOADING if self._child.load_seconds is None else PoolState.READY

    def _receive(self, data: bytes | str) -> None:
        try:
            order = _decoder.decode(data)
        except msgspec.DecodeError:
            log.error("Dropped a malformed order.")
            return
        if order.boot_id != self._boot_id or order == self._order:
            return
        if isinstance(order, Refusal):
            self._exit_status = ExitStatus(os.EX_CONFIG, order.reason)
            return
        if order.model != self._order.model:
            log.info("Told to %s.", f"load {order.model}" if order.model else "unload its model")
        self._order, self._error, self._failed_loads, self._start_at = order, "", 0, 0
