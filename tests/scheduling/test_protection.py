"""Protecting promises, and recovering their requests, through the database and Redis."""

import time
from datetime import timedelta

import pytest
from django.db.models import F
from django.utils import timezone

from scheduling.models import Job, PromiseShare
from tests.factories import make_customer
from tests.scheduling.harness import fresh
from tests.scheduling.test_promises import report_speed
from workers.messages import WorkerState


@pytest.fixture
def worker(harness, settings):
    settings.SCHEDULER_V2_ENABLED = settings.ESTIMATOR_CALIBRATED = True
    settings.WORKER_SILENT_SECONDS = 600
    return harness.start_worker(slots=8)


def due_in(harness, job, seconds):
    Job.objects.filter(pk=job.pk).update(
        deadline_at=timezone.now() + harness.ahead + timedelta(seconds=seconds)
    )


def leased(job):
    return job.requests.exclude(lease=None).count()


@pytest.mark.parametrize("age", [0, 20])
def test_a_promise_at_risk_clears_its_worker_at_no_cost_to_others(harness, customer, worker, age):
    report_speed()
    leased_at = time.monotonic() - age
    other = make_customer("other")
    promise, backlog = harness.submit(customer, 1, strict=True), harness.submit(other, 40)
    harness.dispatch()
    worker.take()
    worker.beat()
    assert (leased(promise), leased(backlog)) == (1, 11)

    due_in(harness, promise, 12)
    harness.dispatch()
    assert leased(backlog) == 7  # Those that were waiting have gone.

    due_in(harness, promise, 5)
    backlog.leases.update(created_at=F("created_at") - timedelta(seconds=age))
    began = time.monotonic()
    harness.dispatch()
    harness.dispatch(after=1)
    longest = 1 + time.monotonic() - began
    held = worker.take()
    assert (leased(promise), leased(backlog), len(set(worker.revoked))) == (1, 0, 11)
    cost = PromiseShare.objects.get()
    assert cost.aborted_requests == 7
    assert min(3.5, age) <= round(cost.aborted_seconds, 6) <= min(3.5, time.monotonic() - leased_at)
    assert 7 / 9 <= cost.held_seconds <= longest * 7 / 9 + 0.2
    assert not backlog.requests.filter(was_lost=True).exists()

    assert len(held) == 12
    worker.answer_all()  # It had not yet dropped them.
    harness.dispatch()
    assert (fresh(promise).answered_requests, fresh(backlog).hold.captured_micro_usd) == (1, 0)
    harness.run(worker)
    assert (fresh(backlog).answered_requests, fresh(backlog).failed_requests) == (40, 0)


def test_a_promises_requests_leave_a_silent_worker_early_and_are_suspected_only_the_second_time(
    harness,
    customer,
    worker,
    settings,
):
    report_speed()
    settings.WORKER_SILENT_SECONDS = 10
    promise = harness.submit(customer, 8, strict=True)
    harness.dispatch()
    worker.take()
    worker.beat()
    harness.dispatch(after=1)

    harness.dispatch(after=11)
    assert (leased(promise), promise.requests.filter(isolation_size=None).count()) == (0, 8)

    second = harness.start_worker("w2")
    assert len(second.take()) == 8
    second.beat(WorkerState.CRASHED)
    harness.dispatch()
    assert promise.requests.filter(isolation_size=2).count() == 8


@pytest.mark.parametrize(("time_left", "suspects_leased"), [(3600, 3), (55, 0)])
def test_best_effort_suspects_give_way_to_a_promise(
    harness,
    customer,
    worker,
    time_left,
    suspects_leased,
):
    report_speed()
    suspected = harness.submit(make_customer("other"), 12)
    harness.dispatch()
    worker.take()
    worker.beat(WorkerState.CRASHED)
    harness.dispatch()
    restarted = harness.start_worker()
    assert leased(suspected) == 3
    promise = harness.submit(customer, 40, strict=True)
    due_in(harness, promise, time_left)

    harness.dispatch()
    assert leased(suspected) == suspects_leased

    restarted.answer_all()
    harness.dispatch()
    assert (leased(promise), leased(suspected)) == (12, 0)
    harness.run(restarted)
    assert fresh(suspected).answered_requests == 12
