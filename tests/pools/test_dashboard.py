"""The dashboard's panel for a pool, and its verdict."""

import re
from datetime import timedelta

import pytest
from django.db.models import F
from django.utils import timezone

from scheduling.forecasting.planning import refresh_recommendations
from scheduling.models import ModelLoad, PooledWorker, Worker
from tests.admin.pages import panel
from tests.pools.conftest import FakePooledWorker, lines


@pytest.fixture
def read(operator, measured):
    def read(name, *, place=True):
        if place:
            measured.wanted()
        refresh_recommendations(timezone.now())
        return panel(operator.get("/admin/"), name)

    return read


def test_it_shows_the_loaded_model_and_the_coming_swap_with_its_reason(harness, customer, read):
    assert re.search(r"Unload tiny p1 in (9|10)m", read("pool-1"))
    harness.submit(customer, lines(300, "tiny"))
    harness.submit(customer, lines(8, "other"), window="2h", strict=True)

    shown = read("pool-1")

    assert "Pool of tiny, other" in shown
    assert "p1 tiny ready" in shown
    assert re.search(r"Load other p1 in [45]m.* A promise is due in (2h|1h ?59m)", shown)
    assert "All is well" in read("health")
    assert "other" not in read("workers")


def test_gpu_hours_count_only_the_time_with_a_model(read):
    now, hour = timezone.now(), timedelta(hours=1)
    first, second = ModelLoad.objects.order_by("pk")
    ModelLoad.objects.filter(pk=first.pk).update(
        started_at=now - 10 * hour, ended_at=now - 8 * hour
    )
    ModelLoad.objects.filter(pk=second.pk).update(started_at=now - hour)

    assert (
        "In the last 10h, with 2 loads: 3.00 GPU-hours used, against 10.00 with these workers "
        "always on, and 20.00 with an always-on worker for each model."
    ) in read("pool-1")


def test_a_failed_load_is_a_problem_and_its_text_stays_text(harness, customer, measured, read):
    harness.submit(customer, lines(1, "other"))
    measured.fail("<b>No memory</b>\0")

    verdict = read("health")

    assert "other did not load on p1: <b>No memory</b>" in verdict
    assert "other has jobs waiting, and no ready worker" in verdict


def test_jobs_are_stalled_once_placement_has_stopped(harness, customer, read):
    harness.submit(customer, lines(1, "other"))
    PooledWorker.objects.update(planned_at=F("planned_at") - timedelta(minutes=2))

    verdict = read("health", place=False)

    assert "No model is chosen for p1" in verdict
    assert "other has jobs waiting, and no ready worker" in verdict


def test_a_killed_worker_is_reported_once_and_not_after_its_restart(harness, customer, read):
    for table in (PooledWorker, Worker):
        table.objects.update(last_seen_at=F("last_seen_at") - timedelta(minutes=11))
    Worker.objects.update(started_at=F("started_at") - timedelta(minutes=12))
    assert read("health").count("p1 is silent") == 1

    harness.submit(customer, lines(1, "other"))
    FakePooledWorker(harness).obey()

    assert "All is well" in read("health")
