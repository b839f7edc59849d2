from datetime import timedelta

import pytest

from billing.pricing import Price
from scheduling.jobs.reconciliation import reconcile
from tests.factories import make_customer, make_model
from tests.scheduling.harness import Harness

# At 24h a token costs one micro-USD in and two out, so that sums can be checked by eye.
TIERS = {
    timedelta(hours=1): Price(3_000_000, 6_000_000),
    timedelta(hours=24): Price(1_000_000, 2_000_000),
}


@pytest.fixture
def model(db):
    return make_model(tiers=TIERS)


@pytest.fixture
def customer(db):
    return make_customer()


@pytest.fixture
def harness(model, redis_url, settings):
    """Whatever a test does with it, reconciliation must pass afterwards."""
    settings.WORKER_REDIS_URL = redis_url
    harness = Harness()
    harness.broker.redis.flushall()
    yield harness
    assert reconcile() == []
