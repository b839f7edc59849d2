"""The worker's Celery consumer, which takes leases only when there is room and feeds asyncio.

Celery runs on its own thread and only delivers orders. The asyncio loop keeps the main thread and
the signals, so draining does not depend on Celery's shutdown. All use of Celery's and kombu's
internals is in this module.
"""

import asyncio
import logging
import os
import threading
import time
from collections.abc import Callable
from typing import Any

import kombu
from celery import Celery, bootsteps
from celery.concurrency.base import BasePool
from celery.worker.consumer import Consumer
from celery.worker.request import Request

from workers import messages
from workers.messages import Address, Priority
from workers.redis_urls import broker_url

log = logging.getLogger(__name__)

TASKS = (messages.ASSIGN_TASK, messages.DISMISS_TASK, messages.LEASE_TASK, messages.REVOKE_TASK)

# Takes a task's name, its order, and a callback for when the order is done.
OrderHandler = Callable[[str, Any, Callable[[], None]], None]


class Inbox:
    """Passes orders from Celery's thread to asyncio. Each field has one writer, so no lock."""

    def __init__(self, handle: OrderHandler) -> None:
        self.hub: Any = None  # Celery's event loop, once it runs.
        self._handle = handle
        self._loop = asyncio.get_running_loop()
        self._has_room = False
        self._leases_delivered = 0
        self._leases_handled = 0

    def is_open(self) -> bool:
        # A lease that the loop has not handled yet may fill the slots.
        return self._leases_delivered == self._leases_handled and self._has_room

    def set_room(self, has_room: bool) -> None:
        had_room, self._has_room = self._has_room, has_room
        if not had_room:
            self._wake_if_open()

    def deliver(self, task: str, order: Any, on_end: Callable[[], None]) -> None:
        """Queues an order for the loop. This and `on_end` both run on Celery's thread."""
        self._leases_delivered += task == messages.LEASE_TASK
        self._loop.call_soon_threadsafe(self._receive, task, order, on_end)

    def _receive(self, task: str, order: Any, on_end: Callable[[], None]) -> None:
        try:
            self._handle(task, order, lambda: self.hub.call_soon(on_end))
        finally:
            self._leases_handled += task == messages.LEASE_TASK
            self._wake_if_open()

    def _wake_if_open(self) -> None:
        # Celery checks the gate once per iteration of its loop, which may sleep for a second.
        if self.hub and self.is_open():
            self.hub.call_soon(lambda: None)


class AsyncioPool(BasePool):
    """Runs each task on the asyncio loop. A lease is an active task until its last request ends."""

    app: Any

    def register_with_event_loop(self, loop: Any) -> None:
        self.app.inbox.hub = loop

    def on_apply(self, target: Any, args: Any, kwargs: Any, **options: Any) -> None:
        task, _, request, *_ = args
        started_at = time.monotonic()
        options["accept_callback"](os.getpid(), started_at)
        self.app.inbox.deliver(
            task,
            next(iter(request["args"]), None),
            lambda: options["callback"]((False, None, time.monotonic() - started_at)),
        )


class SlotGate(bootsteps.StartStopStep):
    """Reads the queue on two channels: one for leases, gated by free slots, and one for the rest.

    With a single channel, a freed slot would wait for the pending BRPOP to time out.
    """

    requires = ("celery.worker.consumer.tasks:Tasks",)

    def start(self, parent: Any) -> None:
        orders = parent.task_consumer
        orders.channel.priority_steps = [Priority.CONTROL.value]
        orders.channel.qos.restore_at_shutdown = False

        leases = parent.connection.channel()
        leases.priority_steps = [each.value for each in Priority if each != Priority.CONTROL]
        # The reply to a BRPOP that is already sent must be read, or its lease would be stuck.
        leases.qos.can_consume = lambda: bool(leases._in_poll) or parent.app.inbox.is_open()
        # kombu keeps one callback for a queue, so Celery's own, set later, serves both channels.
        kombu.Consumer(leases, orders.queues, auto_declare=False).consume()


class RedactingConsumer(Consumer):
    """Drops unusable messages without logging them: Celery would log the prompts in them."""

    def on_decode_error(self, message: Any, exc: Any) -> None:
        log.error("Dropped a message that is not an order.")
        message.ack()

    def on_unknown_message(self, body: Any, message: Any) -> None:
        self.on_decode_error(message, None)

    def on_unknown_task(self, body: Any, message: Any, exc: Any) -> None:
        self.on_decode_error(message, exc)

    def on_invalid_task(self, body: Any, message: Any, exc: Any) -> None:
        self.on_decode_error(message, exc)


class RedactingRequest(Request):
    """Hides a task's arguments, which hold prompts, from `celery inspect`."""

    def info(self, safe: bool = False) -> Any:
        return super().info(safe=True)


def _placeholder_task(text: str) -> None:
    """Gives the tasks their signature. Never called: the pool hands the order to the loop."""


def create_app(redis_url: str, address: Address, inbox: Inbox, *, remote_control: bool) -> Any:
    app: Any = Celery("workers", fixups=[], set_as_current=False)
    app.inbox = inbox
    app.conf.update(
        broker_read_url=broker_url(redis_url),
        broker_write_url=broker_url(redis_url),
        broker_channel_error_retry=True,  # A restarted Redis rejects our ACL user at first.
        broker_connection_max_retries=None,
        broker_connection_retry_on_startup=True,
        broker_transport_options={
            "ack_emulation": False,  # It needs shared keys, and PostgreSQL tracks retries.
            "health_check_interval": 5,
            "socket_connect_timeout": 5,
            "socket_timeout": 30,
        },
        task_default_queue=address.queue,
        task_queues=[kombu.Queue(address.queue, no_declare=True)],
        task_ignore_result=True,
        worker_cancel_long_running_tasks_on_connection_loss=True,  # Affects only late acks.
        worker_enable_remote_control=remote_control,
        worker_prefetch_multiplier=0,  # The gate is the only limit.
        worker_send_task_events=True,
    )
    app.steps["consumer"].add(SlotGate)
    for name in TASKS:
        app.task(name=name, shared=False, Request=RedactingRequest)(_placeholder_task)
    return app


def start(app: Any, address: Address, *, slots: int, on_exit: Callable[[], None]) -> None:
    """Consumes until the process ends. `on_exit` is called on the loop if Celery stops first."""
    loop = asyncio.get_running_loop()
    controller = app.WorkController(
        hostname=f"gpu@{address.worker}",
        concurrency=slots,
        pool_cls=AsyncioPool,
        consumer_cls=RedactingConsumer,
        without_gossip=True,
        without_mingle=True,
    )

    def consume() -> None:
        try:
            controller.start()
        finally:
            loop.call_soon_threadsafe(on_exit)

    threading.Thread(target=consume, name="celery", daemon=True).start()
