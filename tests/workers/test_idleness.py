"""`--exit-when-idle`, on real worker processes."""

import asyncio

from tests.workers.control_plane import MODEL, lasting
from workers import cli, messages, worker
from workers.worker import Worker


def test_a_worker_finishes_a_long_request_and_then_exits_with_0(start_worker):
    plane = start_worker("--simulated-speed", "700", "--exit-when-idle", "1")

    plane.lease(lasting(150))  # A second and a half.

    assert plane.await_exit() == 0
    assert [result.status_code for result in plane.results] == [200]
    assert plane.reports[-1].state == "stopped"
    assert plane.log.splitlines()[-1] == "No request came for 1 seconds."


def idle_worker(redis_url, monkeypatch):
    monkeypatch.setattr(worker, "ASSIGNMENT_SECONDS", 0.2)
    monkeypatch.setattr(Worker, "_start_consumer", lambda self: None)
    flags = ["--model=tiny", "--engine=simulated", "--exit-when-idle=0.05"]
    settings, engine = cli.configure([*flags, "--redis-url", redis_url])
    return Worker(settings, engine), engine


def test_a_worker_exits_when_no_control_plane_answers(redis_url, monkeypatch):
    async def run():
        return await idle_worker(redis_url, monkeypatch)[0].run()

    status = asyncio.run(run())

    assert (status.exit_code, status.reason) == (
        0,
        "The control plane did not answer for 0.2 seconds.",
    )


def test_loading_a_model_is_not_idleness(redis_url, monkeypatch):
    loaded = []

    async def load(model):
        await asyncio.sleep(0.4)
        loaded.append(model)

    async def run():
        idle, engine = idle_worker(redis_url, monkeypatch)
        engine.load = load
        idle._assign(messages.Assignment(boot_id="", generation=1, model=MODEL, slots=1))
        return await idle.run()

    assert asyncio.run(run()).exit_code == 0
    assert loaded == [MODEL]
