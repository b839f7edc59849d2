"""Flower, behind a password and read-only. It needs the workers' Redis, and no other setting."""

import asyncio
import logging
import os
import signal
from collections.abc import Sequence
from contextlib import suppress
from http import HTTPStatus
from typing import Any
from urllib.parse import urlencode

import redis
import redis.asyncio
from celery import Celery
from flower.app import Flower
from flower.options import options
from flower.urls import settings
from flower.utils.broker import RedisBase
from flower.views.broker import BrokerView
from flower.views.error import NotFoundErrorHandler
from flower.views.workers import WorkerView

from inferenceflow.stack.errors import StackError
from inferenceflow.stack.home import FLOWER_USER, Home
from workers.messages import ORDERS_PREFIX
from workers.redis_urls import broker_url

_MIN_PASSWORD_LENGTH = 12
_TASKS_KEPT = 10_000
_OFFLINE_SECONDS = 3600


class _Queues(BrokerView):  # type: ignore[misc]
    def get_broker(self) -> RedisBase:
        """Build the Redis client. Flower's would ignore TLS options and a socket's database."""
        broker = RedisBase(_redis_url())
        broker.redis = redis.asyncio.Redis.from_url(_redis_url(), socket_timeout=2)
        return broker

    def get_active_queue_names(self) -> list[str]:
        """Add the non-empty queues in Redis, since a confined host cannot be inspected."""
        names = set(super().get_active_queue_names()) - {self.capp.conf.task_default_queue}
        server = redis.Redis.from_url(_redis_url(), socket_timeout=2, decode_responses=True)
        with server, suppress(redis.RedisError):
            lists = server.scan_iter(f"{ORDERS_PREFIX}*", count=1000)
            names |= {name.partition("\x06")[0] for name in lists}  # A priority may follow.
        return sorted(names)


class _Worker(WorkerView):  # type: ignore[misc]
    def send_error(self, status_code: int = 500, **details: Any) -> None:
        """Redirect a confined host's page to its leases, since the host cannot be inspected."""
        if status_code == HTTPStatus.NOT_FOUND:
            self.redirect(f"/tasks?{urlencode({'worker': self.path_args[0]})}")
        else:
            super().send_error(status_code, **details)


def run_flower(addresses: Sequence[str], port: int) -> None:
    options.basic_auth = [f"{FLOWER_USER}:{_password()}"]
    options.read_only = True  # Its buttons would stop workers and send tasks.
    options.enable_events = False  # GPU workers send theirs; beat's ticks would bury the leases.
    options.max_tasks = _TASKS_KEPT
    options.purge_offline_workers = _OFFLINE_SECONDS
    options.tasks_columns = "uuid,worker,state,args,received,runtime,name"
    logging.basicConfig(format="%(asctime)s %(levelname)s %(name)s %(message)s")
    logging.getLogger("tornado.access").setLevel(logging.ERROR)
    logging.getLogger("flower.inspector").setLevel(logging.ERROR)  # Confined hosts never answer.
    celery = Celery("flower", broker=broker_url(_redis_url()), fixups=[])
    asyncio.run(_serve(celery, addresses, port))


def _password() -> str:
    password = os.environ.get("FLOWER_PASSWORD", "")
    if len(password) < _MIN_PASSWORD_LENGTH or not password.isascii():
        raise StackError(
            f"Flower needs a password: set FLOWER_PASSWORD to {_MIN_PASSWORD_LENGTH} or more ASCII"
            " characters, as `openssl rand -hex 16` prints."
        )
    return password


def _redis_url() -> str:
    if url := Home().worker_redis_url():
        return url
    raise StackError("Flower needs the workers' Redis: set WORKER_REDIS_URL or REDIS_URL.")


async def _serve(celery: Celery, addresses: Sequence[str], port: int) -> None:
    flower = Flower(capp=celery, options=options, **settings)
    pages = [("/broker", _Queues), ("/worker/(.+)", _Worker)]
    flower.add_handlers(".*", [*pages, ("/metrics", NotFoundErrorHandler)])  # It has no password.
    for address in addresses:
        try:
            flower.listen(port, address)
        except OSError as error:
            raise StackError(f"Flower cannot listen on {address}, port {port}: {error}.") from error
    flower.events.start()
    # It has nothing to save, and its threads may be waiting for Redis.
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, os._exit, 0)
    await _inspect_new_workers(flower)


async def _inspect_new_workers(flower: Any) -> None:
    """Inspect workers as they appear. Flower inspects only at its start, and would miss queues."""
    inspected: set[tuple[str, int]] = set()
    while True:
        alive = {(worker.hostname, worker.pid) for worker in flower.events.state.alive_workers()}
        new, inspected = alive - inspected, alive
        if new:
            await flower.update_workers()
        await asyncio.sleep(1)
