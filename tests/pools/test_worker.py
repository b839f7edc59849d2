"""A real pooled worker process, with the test as its control plane, and its command line."""

import signal
import subprocess
import sys
import uuid

import msgspec
import psutil
import pytest
import redis

from inferenceflow.stack.errors import StackError
from inferenceflow.stack.gpu_assignment import assign_gpus, by_name
from inferenceflow.stack.home import Home
from inferenceflow.stack.options import ModelOptions, StackOptions
from inferenceflow.stack.services import gpu_worker
from tests.stacks import survivors
from tests.workers.control_plane import MODEL, ControlPlane, lasting, wait_until
from workers import pool_messages
from workers.engines import SetupError
from workers.pool.arguments import split_pool_arguments
from workers.pool_messages import Placement, PoolHeartbeat


class Pool:
    def __init__(self, url, log, *flags):
        self.name, self.redis, self.number = f"p{uuid.uuid4().hex[:8]}", redis.from_url(url), 0
        self.plane = ControlPlane(url, log, self.name)
        command = [sys.executable, "-m", "workers", f"--redis-url={url}", f"--name={self.name}"]
        command += ["--engine=simulated", "--model=tiny", "--model=other", *flags]
        self.process = psutil.Popen(command, stderr=subprocess.PIPE, text=True)

    def await_state(self, state):
        def latest():
            data = self.redis.lindex(pool_messages.reports_key(self.name), 0)
            beat = data and msgspec.json.decode(data, type=PoolHeartbeat)
            return beat if beat and (beat.state, beat.order) == (state, self.number) else None

        self.heartbeat = wait_until(latest)
        return self.heartbeat

    def place(self, model, drain_seconds=30):
        self.number += 1
        order = Placement(
            boot_id=self.heartbeat.boot_id,
            number=self.number,
            model=model,
            drain_seconds=drain_seconds,
        )
        self.redis.lpush(pool_messages.orders_key(self.name), msgspec.json.encode(order))

    def load_tiny(self, until="ready"):
        self.await_state("unloaded")
        self.place(MODEL.name)
        self.plane.boot_id = self.plane.await_state("loading").boot_id
        self.plane.assign()
        return self.await_state(until)


@pytest.fixture
def start(redis_url, tmp_path):
    pools = []

    def start(*flags):
        pools.append(Pool(redis_url, tmp_path / "log", *flags))
        return pools[-1]

    yield start
    for pool in pools:
        if pool.process.poll() is None:
            pool.process.kill()
        pool.process.communicate()


def test_a_swap_drains_for_a_limited_time_and_a_killed_worker_leaves_no_child(start):
    pool = start("--simulated-speed=700")
    assert pool.load_tiny().load_seconds > 0
    short, long = pool.plane.lease(lasting(100), lasting(100_000))
    pool.plane.await_heartbeat(lambda beat: (long, 1) in beat.held)

    pool.place("other", drain_seconds=2)

    assert pool.await_state("loading").model == "other"
    assert [result.request_id for result in pool.plane.results] == [short]
    assert pool.plane.heartbeats[-1].state == "stopped"
    (child,) = pool.process.children()
    pool.process.kill()
    wait_until(lambda: not survivors([child]))


def test_a_failed_load_is_reported_and_the_worker_waits_for_another_order(start):
    pool = start("--simulated-fail-to-load=tiny")

    failed = pool.load_tiny(until="failed")
    pool.place(None)
    pool.await_state("unloaded")
    pool.process.send_signal(signal.SIGTERM)

    assert (failed.model, failed.load, "cannot be loaded" in failed.error) == ("tiny", 1, True)
    assert (pool.process.wait(30), pool.await_state("stopped").model) == (0, None)


@pytest.mark.slow
def test_it_exits_when_idle_only_after_placement_has_had_time_to_swap(start):
    pool = start("--exit-when-idle=0.5")
    assert {offer.idle_seconds for offer in pool.load_tiny().offers} == {10}

    assert pool.process.wait(30) == 0
    assert pool.process.stderr.read().endswith("No request came for 10 seconds.\n")


def test_each_model_gets_the_common_arguments_and_then_its_own():
    words = ["--slots", "4", "--model", "a", "--name=w", "--model", "b"]

    pool = split_pool_arguments([*words, "--model-args", "--slots 8 -- --x 'y z'", "--", "--all"])

    assert pool.identity == ["--name=w"]
    assert pool.by_model == {
        "a": ["--model=a", "--slots", "4", "--", "--all"],
        "b": ["--model=b", "--slots", "4", "--slots", "8", "--", "--all", "--x", "y z"],
    }
    assert split_pool_arguments(["--model", "a", "--", "--pool"]) is None


def test_a_models_arguments_may_be_one_word():
    pool = split_pool_arguments(["--model", "a", "--model", "b", "--model-args", "--slots=8"])

    assert pool.by_model["b"] == ["--model=b", "--slots=8", "--"]


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["--pool", "--model-args=--slots 2", "--model=a"], "after the --model"),
        (["--model=a", "--model-args=--slots 2"], "add --pool"),
        (["--pool", "--model=a", "--model-args='"], "no closing quotation"),
        ([f"--model=m{n}" for n in range(65)], "at most 64"),
    ],
)
def test_bad_arguments_name_their_cause(words, cause):
    with pytest.raises(SetupError, match=cause):
        split_pool_arguments(words)


def test_up_starts_workers_that_share_every_model(tmp_path, monkeypatch):
    monkeypatch.setattr("inferenceflow.stack.gpu_assignment.visible_gpus", lambda: list("0123"))
    models = (ModelOptions(model="a"), ModelOptions(model="b", slots=8, engine_args=("--x", "y z")))

    workers = by_name(assign_gpus(StackOptions(pool=2, models=models, engine_args=("--all",))))

    assert list(workers) == ["local-1", "local-2"]
    process = gpu_worker(Home(tmp_path), {"REDIS_URL": "redis://"}, *workers["local-2"])
    by_model = split_pool_arguments(process.command[4:]).by_model
    assert process.env["CUDA_VISIBLE_DEVICES"] == "1"
    assert by_model["a"][-2:] == ["--", "--all"]
    assert by_model["b"][-5:] == ["--slots=8", "--", "--all", "--x", "y z"]


def test_a_pools_model_cannot_have_workers_of_its_own():
    with pytest.raises(StackError, match="share its workers"):
        assign_gpus(StackOptions(pool=1, models=(ModelOptions(model="a", workers=2),)))
