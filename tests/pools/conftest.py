"""A pool in the harness, whose pooled workers the test plays.

Its models are `tiny` and `other`. Once `measure` has run, a line of 100 tokens is one second of
work, and a load takes 60 seconds.
"""

import uuid
from datetime import timedelta

import msgspec
import pytest
from django.utils import timezone

from scheduling.forecasting.pools.placing import place_workers
from scheduling.models import PooledWorker, Worker
from tests.admin.conftest import operator
from tests.factories import chat_line, make_model
from tests.scheduling.conftest import TIERS, customer, harness, model
from tests.scheduling.test_promises import report_speed
from workers import pool_messages
from workers.messages import WorkerState
from workers.pool_messages import Offer, Placement, PoolHeartbeat, PoolState, Refusal

__all__ = ["customer", "harness", "model", "operator"]

LOAD_SECONDS = 60


class FakePooledWorker:
    def __init__(self, harness, name="p1", models=("tiny", "other"), redis=None):
        self.harness, self.name, self.models = harness, name, models
        self.redis = redis or harness.broker.redis
        self.boot_id, self.loads = uuid.uuid4().hex, 0
        self.order = self.refusal = self.child = self.model = self.idle_seconds = None
        self.beat(PoolState.UNLOADED)

    def beat(self, state=None, **fields):
        self.state = state or self.state
        kind = {"engine": "simulated", "hardware": "test", "slots": 8}
        heartbeat = PoolHeartbeat(
            boot_id=self.boot_id,
            offers=[Offer(model=m, idle_seconds=self.idle_seconds, **kind) for m in self.models],
            gpus=1,
            state=self.state,
            order=self.order.number if self.order else 0,
            model=self.model,
            load=self.loads,
            load_seconds=LOAD_SECONDS if self.state == PoolState.READY else None,
            **fields,
        )
        self.redis.lpush(pool_messages.reports_key(self.name), msgspec.json.encode(heartbeat))
        self.harness.dispatch()

    def take(self):
        while popped := self.harness.broker.redis.rpop(pool_messages.orders_key(self.name)):
            order = msgspec.json.decode(popped, type=Placement | Refusal)
            if order.boot_id == self.boot_id:
                setattr(self, "order" if isinstance(order, Placement) else "refusal", order)
        return self.order and self.order.model

    def wanted(self):
        """Run placement, and return the model that it is then told to hold."""
        place_workers(timezone.now())
        return self.take()

    def begin_load(self):
        wanted = self.wanted()
        if self.child:
            self.child.held.clear()
            self.child.beat(WorkerState.STOPPED)
        self.model, self.child, self.loads = wanted, None, self.loads + bool(wanted)
        self.beat(PoolState.LOADING if wanted else PoolState.UNLOADED)
        return wanted

    def obey(self):
        if self.wanted() != self.model and self.begin_load():
            self.child = self.harness.start_worker(self.name, self.model)
            self.beat(PoolState.READY)
        return self.model

    def fail(self, error="It is too large."):
        self.begin_load()
        self.beat(PoolState.FAILED, error=error)


def lines(count, model):
    return [chat_line(f"r{n}", f"Hello {n}", max_tokens=100, model=model) for n in range(count)]


def settle_in():
    """Let each pooled worker's model have run for a long time."""
    long_ago = timezone.now() - timedelta(seconds=5 * LOAD_SECONDS)
    PooledWorker.objects.exclude(ready_at=None).update(ready_at=long_ago)


@pytest.fixture
def pooled(harness, settings):
    """A pooled worker that has just joined, and holds no model."""
    settings.SCHEDULER_V2_ENABLED = settings.ESTIMATOR_CALIBRATED = True
    settings.WORKER_SILENT_SECONDS = 600
    make_model("other", tiers=TIERS)
    return FakePooledWorker(harness)


@pytest.fixture
def measured(harness, customer, pooled):
    """The pooled worker has run both models, and holds `tiny`."""
    for name in ("other", "tiny"):
        job = harness.submit(customer, lines(1, name))
        assert pooled.obey() == name
        harness.run(pooled.child, output_tokens=100)
        row = Worker.objects.get(revision=job.revision)
        report_speed(row=row, ended_at=timezone.now() - timedelta(hours=1))
    settle_in()
    assert pooled.wanted() == "tiny"
    return pooled
