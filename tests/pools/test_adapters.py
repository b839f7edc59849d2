"""Adapters on a pool whose base also has workers that cannot run them."""

import pytest

from scheduling.catalog.served_models import register_model
from scheduling.models import Worker
from tests.adapters import write_adapter
from tests.pools.conftest import lines
from tests.scheduling.harness import fresh
from tests.scheduling.test_promises import refusal, report_speed
from workers.messages import Feature


@pytest.fixture
def tuned(measured, tmp_path):
    """An adapter of `other`, which the pooled worker does not hold."""
    return register_model(write_adapter(tmp_path / "tuned", "other"))


def test_a_worker_without_adapters_leaves_their_jobs_to_the_pool_after_its_promises(
    harness, customer, measured, tuned
):
    own = harness.start_worker("own", "other")
    report_speed(row=Worker.objects.get(name="own"))
    promise = harness.submit(customer, lines(16, "other"), window="1m", strict=True)
    harness.submit(customer, lines(1, "tuned"))
    assert measured.wanted() == "tiny"

    harness.run(own)

    assert (fresh(promise).status, measured.wanted()) == ("completed", "other")


def test_an_adapter_is_promised_only_on_a_pool_that_takes_adapters(harness, customer, tuned):
    assert refusal(harness.submit(customer, lines(1, "tuned"), strict=True))

    Worker.objects.update(features=[Feature.ADAPTERS])

    assert harness.submit(customer, lines(1, "tuned"), strict=True).status == "in_progress"


def test_an_adapter_is_not_promised_the_time_of_another_model(
    harness, customer, measured, tmp_path
):
    register_model(write_adapter(tmp_path / "tuned"))
    assert harness.submit(customer, lines(240, "other"), window="10m", strict=True).hold
    harness.start_worker("own", "tiny")
    pooled = Worker.objects.filter(name="p1")
    pooled.update(features=[Feature.ADAPTERS], telemetry={"adapter_rank": 16})

    job = harness.submit(customer, lines(240, "tuned"), window="10m", strict=True)

    assert refusal(job) == "deadline_unachievable"
