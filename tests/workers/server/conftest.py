"""A stand-in for someone else's server: the simulated one, with faults that a test can set."""

import asyncio
import threading

import pytest
from aiohttp import web
from msgspec.structs import replace

from inferenceflow.stack.ports import free_port
from tests.scheduling.conftest import customer, harness, model
from tests.workers.control_plane import MODEL
from workers.engines.simulated_server import create_app

__all__ = ["customer", "harness", "model"]


class Server:
    def __init__(self):
        self.port = free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self.bodies, self.keys = [], set()
        self.open = self.most_open = 0
        self.intercept = lambda call, body: None  # May return a response, or an awaitable of one.
        self._runner = None
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=self._loop.run_forever, daemon=True).start()

    def start(self, speed=None, **model):
        async def start():
            app = await create_app(replace(MODEL, name="theirs", **model), speed)
            app.middlewares.append(self._observe)
            self._runner = web.AppRunner(app, shutdown_timeout=0.01, handler_cancellation=True)
            await self._runner.setup()
            await web.TCPSite(self._runner, "127.0.0.1", self.port).start()

        asyncio.run_coroutine_threadsafe(start(), self._loop).result()
        return self

    def stop(self):
        if runner := self._runner:
            self._runner = None
            asyncio.run_coroutine_threadsafe(runner.cleanup(), self._loop).result()

    def close(self):
        self.stop()
        self._loop.call_soon_threadsafe(self._loop.stop)

    @web.middleware
    async def _observe(self, call, handler):
        body = await call.json() if call.method == "POST" else None
        self.keys.add(call.headers.get("Authorization"))
        self.bodies += [body] if body else []
        self.open += bool(body)
        self.most_open = max(self.most_open, self.open)
        try:
            response = self.intercept(call, body)
            response = await response if asyncio.iscoroutine(response) else response
            return await handler(call) if response is None else response
        finally:
            self.open -= bool(body)


@pytest.fixture
def server():
    server = Server()
    yield server
    server.close()
