"""Lease budgets by time and by bytes, and work stealing. A line has 11 input tokens."""

from dataclasses import replace

import pytest
import redis

from scheduling.dispatcher import leasing, passes
from scheduling.fleet import broker
from scheduling.models import Request
from scheduling.policy import lease_budget
from scheduling.policy.stealing import HeldLease, steal
from scheduling.policy.throughput import Throughput
from tests.factories import chat_line, make_customer, make_model
from tests.scheduling.harness import fresh, lines_of
from workers import messages
from workers.messages import Counters, Telemetry


def short_lines(count, text="Hello"):
    return [chat_line(f"r{n}", text, max_tokens=2) for n in range(count)]


def measured_worker(harness, name="w1", *, rate, **options):
    """It has run `rate` short lines a second, with full slots."""
    worker = harness.start_worker(name, **options)
    report_rate(harness, worker, rate)
    return worker


def report_rate(harness, worker, rate):
    for second in (0, 1):
        counters = Counters(
            seconds=second,
            busy_seconds=second,
            request_seconds=second * worker.slots,
            input_tokens=second * rate * 11,
            output_tokens=second * rate * 2,
        )
        worker.extra["telemetry"] = Telemetry(counters=counters)
        worker.beat()
        harness.dispatch()


@pytest.mark.parametrize(("rate", "spare"), [(1, 2), (100, 100), (10**6, 16 * 8)])
def test_a_worker_has_a_second_of_spare_work_within_limits(harness, customer, rate, spare):
    worker = measured_worker(harness, rate=rate)
    harness.submit(customer, short_lines(200))
    harness.dispatch()

    assert len(worker.take()) == 8 + spare


def test_a_rate_of_short_requests_is_not_taken_for_one_of_long_requests(harness, customer):
    worker = measured_worker(harness, rate=100)
    harness.submit(customer, [chat_line(n, max_tokens=50) for n in range(200)])
    harness.dispatch()

    assert len(worker.take()) == 8 + 4


def test_spare_work_that_proves_long_is_taken_back_to_let_a_newcomer_in(harness, customer):
    worker = measured_worker(harness, rate=100)
    harness.submit(customer, short_lines(200))
    harness.dispatch()
    held = worker.take()
    newcomer = harness.submit(make_customer("newcomer"), short_lines(2))
    worker.beat()
    harness.dispatch(after=4)
    worker.take()

    assert sorted(worker.revoked) == [(each.id, each.epoch) for each in held[12:]]
    assert newcomer.leases.exists()


def test_requests_that_run_on_after_a_pause_for_the_cache_are_not_moved():
    paused = lease_budget.WorkerLoad(id=1, slots=0, leased=8, running=6)
    idle = lease_budget.WorkerLoad(id=2, slots=8, leased=0)
    lease = HeldLease(id=1, worker_id=1, job_id=1, priority=9, age=60, count=8, epoch=1)

    assert [move.count for move in steal([paused, idle], [lease])] == [2]


def test_an_older_request_of_lower_priority_may_be_running_and_is_not_moved():
    busy = lease_budget.WorkerLoad(id=1, slots=8, leased=12)
    idle = lease_budget.WorkerLoad(id=2, slots=8, leased=0)
    older = HeldLease(id=1, worker_id=1, job_id=1, priority=9, age=60, count=8, epoch=1)

    assert steal([busy, idle], [older, replace(older, id=2, priority=3, count=4)]) == []


def test_an_idle_worker_takes_what_another_has_not_started(harness, customer):
    job, busy = harness.submit(customer, 12), harness.start_worker("busy")
    held = busy.take()
    busy.beat()
    harness.dispatch(after=2)
    idle = harness.start_worker("idle")

    assert {each.id for each in idle.take()} == {each.id for each in held[8:]}
    busy.take()
    assert sorted(busy.revoked) == [(each.id, each.epoch) for each in held[8:]]
    harness.run(busy, idle)
    answers = [line["response"]["body"]["answered_by"] for line in lines_of(fresh(job).output_file)]
    assert answers == ["busy"] * 8 + ["idle"] * 4


@pytest.mark.parametrize(("rate", "moved"), [(10, 6), (60, 0)])
def test_running_requests_move_only_from_a_much_slower_worker(harness, customer, rate, moved):
    other = measured_worker(harness, "other", rate=rate)
    harness.submit(customer, short_lines(6))
    harness.dispatch()
    assert len(other.take()) == 6
    fast = measured_worker(harness, "fast", rate=100)
    harness.dispatch(after=2)

    assert len(fast.take()) == moved


def test_a_much_slower_worker_gets_nothing_while_a_fast_one_has_free_slots(harness, customer):
    slow, fast = (measured_worker(harness, f"w{rate}", rate=rate) for rate in (10, 100))
    harness.submit(customer, short_lines(6))
    harness.dispatch()

    assert (len(slow.take()), len(fast.take())) == (0, 6)


@pytest.mark.parametrize(
    "equal",
    [Throughput(1, 1, 100, 100), Throughput(1, 256, 90_000, 10)],
    ids=["nearly empty", "reading prompts"],
)
def test_load_is_not_taken_for_slowness(equal):
    full = Throughput(1, 256, 5000, 5000)

    assert not equal.is_much_slower_than(full)
    assert not full.is_much_slower_than(equal)


def test_leases_budgets_and_passes_are_bounded_in_bytes(harness, customer, monkeypatch):
    job = harness.submit(customer, short_lines(12, "я" * 100))
    size = Request.objects.first().size_bytes
    monkeypatch.setattr(lease_budget, "LEASE_BYTES", 2 * size)
    monkeypatch.setattr(lease_budget, "BUDGET_BYTES", 7 * size)
    monkeypatch.setattr(leasing, "PASS_BYTES", 5 * size)
    worker, held = harness.start_worker(slots=64), []
    for _ in range(3):
        held.append(len(worker.take()))
        harness.dispatch()

    assert held == [5, 7, 7]
    assert max(len(lease.requests) for lease in worker.leases) == 2
    harness.run(worker)
    assert fresh(job).answered_requests == 12


def test_large_requests_do_not_keep_small_ones_out_and_one_always_fits():
    assert lease_budget.fit_bytes([(1, [90] * 5), (1, [1] * 5)], {1: 50}, 1000) == [1, 5]


def test_a_drain_is_bounded_over_all_workers_and_leaves_nothing_out(harness, monkeypatch):
    workers = [harness.start_worker(f"w{n}") for n in range(4)]
    for worker in workers * 3:
        worker.beat()
    monkeypatch.setattr(broker, "_DRAIN_BYTES", len(messages.encode(workers[0].heartbeat())))

    reports_by_worker = harness.broker.drain([worker.address for worker in workers]).values()
    assert sum(len(each.heartbeats) for each in reports_by_worker) == 1
    assert [each.more_waiting for each in reports_by_worker] == [True] * 4


def test_a_request_that_redis_refuses_fails_alone(harness, customer):
    make_model("wide", context_length=2**21)
    lines = [chat_line(n, "я" * (2**17 + 2**16 if n == 2 else 1), model="wide") for n in range(6)]
    job = harness.submit(customer, lines)
    harness.broker.redis.config_set("proto-max-bulk-len", 2**20)
    try:
        worker = harness.start_worker(model="wide")
        for _ in range(8):
            harness.run(worker)
    finally:
        harness.broker.redis.config_set("proto-max-bulk-len", 2**29)

    job = fresh(job)
    (failure,) = lines_of(job.error_file)
    assert (job.answered_requests, failure["custom_id"]) == (5, "2")
    assert "could not be sent" in failure["response"]["body"]["error"]["message"]


def test_an_error_that_is_no_outage_stops_no_other_model(harness, customer, monkeypatch):
    make_model("broken")
    worker, dispatch = harness.start_worker(), passes._dispatch

    def fail_for_one(model, *rest, **options):
        if model.name == "broken":
            raise redis.ConnectionError("Connection reset by peer")
        return dispatch(model, *rest, **options)

    monkeypatch.setattr(passes, "_dispatch", fail_for_one)
    harness.submit(customer, 1)
    harness.dispatch()

    assert len(worker.take()) == 1


def test_many_jobs_that_can_pay_for_little_leave_the_room_to_others(harness, customer):
    poor = make_customer("poor", 100_000)
    for _ in range(30):
        harness.submit(poor, [chat_line(n, max_tokens=1000) for n in range(4)])
    harness.submit(customer, [chat_line(n, max_tokens=1000) for n in range(400)])

    assert len(harness.start_worker(slots=200).take()) == 300
