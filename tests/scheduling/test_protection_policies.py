"""How dispatch protects a promise, on fleets of workers that each make 100 tokens a second."""

from dataclasses import replace

import pytest

from scheduling.policy import stealing
from scheduling.policy.admission import AdmissionTest
from scheduling.policy.capacity import Capacity, WorkerSpeed
from scheduling.policy.dispatch import SchedulerState, plan
from scheduling.policy.isolation import Suspects
from scheduling.policy.lease_budget import WorkerLoad
from scheduling.policy.speed import Speed
from tests.scheduling.backlogs import DAY, RULES, TENANTS, granted, job
from workers.messages import Priority

SPEED = Speed(step=0.05, input=0, output=0.005, largest_batch=10, margin=1, best_pace=0.055)
PROMISE, OTHER = 1, 2


def fleet(*slowness):
    return Capacity.of({n: WorkerSpeed(SPEED.slowed(x), 10) for n, x in enumerate(slowness)})


def worker(worker_id, **held):
    by_job = {{"promise": PROMISE, "other": OTHER}[name]: count for name, count in held.items()}
    return WorkerLoad(id=worker_id, slots=10, leased=sum(held.values()), by_job=by_job)


def plan_with_one_request_left(time_left, others=5):
    """Its 100 tokens take 1 s of work and a tail of 6.8. The others' requests take 1 s each."""
    promise = job(PROMISE, 1, 1, tokens=100, time_left=time_left, promised=True)
    jobs = [replace(promise, queued=0, leased=1), job(OTHER, 2, tokens=100, leased=2 * others)]
    workers = [worker(0, promise=1, other=others), worker(1, other=others)]
    return plan(workers, jobs, TENANTS, SchedulerState(), fleet(1, 1), RULES)


@pytest.mark.parametrize(
    ("time_left", "leased", "takes_back", "aborts"),
    [(DAY, 9, False, False), (21, 4, False, False), (12, 0, True, False), (7, 0, True, True)],
)
def test_protection_grows_as_the_slack_runs_out(time_left, leased, takes_back, aborts):
    made = plan_with_one_request_left(time_left)

    guard = made.guards.get(0)
    assert granted(made.grants, "worker_id")[0] == leased
    assert bool(guard and guard.excludes(OTHER)) == takes_back
    assert bool(guard and guard.aborted == {OTHER}) == aborts
    assert (granted(made.grants, "worker_id")[1], 1 in made.guards) == (10, False)


def test_a_promise_that_is_already_late_is_not_protected():
    assert plan_with_one_request_left(-1).guards == {}


@pytest.mark.parametrize(("time_left", "waiting", "running"), [(12, 5, 0), (7, 5, 9)])
def test_waiting_requests_are_taken_back_before_running_ones(time_left, waiting, running):
    common = {"worker_id": 0, "age": 0, "epoch": 1}
    leases = [
        stealing.HeldLease(id=1, job_id=PROMISE, priority=Priority.PROMISE, count=1, **common),
        stealing.HeldLease(id=2, job_id=OTHER, priority=Priority.NORMAL, count=14, **common),
    ]
    guards = plan_with_one_request_left(time_left, others=14).guards

    moves = stealing.excluded([worker(0, promise=1, other=14)], leases, guards)

    assert [sum(move.count for move in each) for each in moves] == [waiting, running]
    assert {move.lease.job_id for each in moves for move in each} == {OTHER}


def test_a_promise_stays_off_a_much_slower_worker_which_others_still_use():
    jobs = [job(PROMISE, 1, time_left=60, promised=True), job(OTHER, 2)]
    workers = [worker(n) for n in range(3)]

    grants = plan(workers, jobs, TENANTS, SchedulerState(), fleet(1, 1, 10), RULES).grants

    assert {(g.job_id, g.worker_id) for g in grants} == {(PROMISE, 0), (PROMISE, 1), (OTHER, 2)}


def test_a_small_promise_is_spread_over_the_workers():
    workers = [WorkerLoad(id=n, slots=64, leased=0) for n in range(4)]
    jobs = [job(PROMISE, 1, 8, promised=True)]

    grants = plan(workers, jobs, TENANTS, SchedulerState(), fleet(1, 1, 1, 1), RULES).grants

    assert granted(grants, "worker_id") == dict.fromkeys(range(4), 2)


def shortest_window(capacity, requests, *running, suspects=()):
    test = AdmissionTest(running, TENANTS, capacity.for_promises, RULES, suspects)
    return test.shortest_window(job(9, 1, requests, tokens=100, promised=True), range(10_000))


@pytest.mark.parametrize(
    ("slowness", "requests", "seconds"),
    [
        ((1, 1), 700, 507),  # 350 s of work in a share of 0.7, and the tail.
        ((1, 1, 1), 700, 357),  # Two of the three must be enough.
        ((1, 1, 10), 700, 707),  # One of the two fast ones must be.
        ((1, 1, 1, 1), 700, 257),
        ((1, 1), 1, 8),
        ((1, 1, 1), 1, 23),  # Ten seconds to notice a loss, and the request once more.
    ],
)
def test_three_workers_are_booked_to_survive_the_loss_of_any_one(slowness, requests, seconds):
    assert shortest_window(fleet(*slowness), requests) == seconds


@pytest.mark.parametrize(("promised", "longer"), [(False, 0), (True, 40 + 20 * 5)])
def test_admission_counts_only_the_suspects_that_do_not_give_way(promised, longer):
    other = job(OTHER, 2, 40, tokens=100, promised=promised)
    suspects = [Suspects(job_id=OTHER, isolation_size=2, count=40, promised=promised)]

    with_suspects = shortest_window(fleet(1, 1), 1, other, suspects=suspects)

    assert with_suspects - shortest_window(fleet(1, 1), 1, other) == longer
