"""Dispatch and the estimator, with no database."""

import math
import random
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from scheduling.policy.arrivals import Arrival, Traffic
from scheduling.policy.backlog import FINISHING_SECONDS, Rules, TenantUsage
from scheduling.policy.bounds import Forecast, conformal_margin
from scheduling.policy.capacity import Capacity, WorkerSpeed
from scheduling.policy.dispatch import SchedulerState, plan
from scheduling.policy.estimator import DeadlineEstimator
from scheduling.policy.lease_budget import WorkerLoad
from scheduling.policy.lengths import OpenRequests, OutputStats, expect_lengths
from scheduling.policy.priorities import prioritize
from scheduling.policy.speed import Sample, fit_kind, fit_speed
from tests.scheduling.backlogs import CAPACITY, DAY, RULES, TENANTS, granted, grants_of, job
from workers.messages import Priority


@given(
    loads=st.lists(st.tuples(st.integers(0, 40), st.integers(0, 70)), max_size=4),
    demands=st.lists(
        st.tuples(st.integers(0, 2), st.integers(1, 50), st.integers(-5, 20), st.booleans())
    ),
    limits=st.lists(st.none() | st.integers(0, 30), min_size=3, max_size=3),
    capacity=st.sampled_from([None, CAPACITY]),
)
def test_a_plan_keeps_every_limit_and_leaves_no_usable_room(loads, demands, limits, capacity):
    workers = [WorkerLoad(id=n, slots=s, leased=leased) for n, (s, leased) in enumerate(loads)]
    jobs = [job(n, t, q, time_left=left, promised=p) for n, (t, q, left, p) in enumerate(demands)]
    tenants = {n: TenantUsage(limit=limit) for n, limit in enumerate(limits)}

    grants = plan(workers, jobs, tenants, SchedulerState(), capacity, RULES).grants

    by_worker, by_job = granted(grants, "worker_id"), granted(grants)
    by_tenant = [sum(by_job[j.id] for j in jobs if j.tenant_id == n) for n in tenants]
    assert all(by_worker[w.id] <= max(0, w.budget - w.leased) for w in workers)
    assert all(limit is None or n <= limit for n, limit in zip(by_tenant, limits, strict=True))
    is_full = all(w.leased + by_worker[w.id] >= w.budget for w in workers)
    for j in jobs:
        assert by_job[j.id] <= j.queued
        if any(each.promised and limits[each.tenant_id] for each in jobs):
            continue  # Room may be kept for it.
        assert by_job[j.id] == j.queued or is_full or by_tenant[j.tenant_id] == limits[j.tenant_id]


def test_tenants_share_tokens_by_weight_and_not_requests():
    jobs = [job(1, 1), job(2, 2, tokens=30), job(3, 3)]

    assert granted(grants_of(jobs, TENANTS | {3: TenantUsage(weight=2)})) == {
        1: 36,
        2: 12,
        3: 72,
    }


@pytest.mark.parametrize("rules", [RULES, Rules(deadline_aware=False)])
def test_promises_get_their_share_in_order_of_deadline(rules):
    jobs = [job(1, 1, promised=True), job(2, 2, 50, promised=True, time_left=3600), job(3, 3)]
    grants = grants_of(jobs, rules=rules)

    assert granted(grants) == {2: 50, 1: 34, 3: 36}
    assert granted(grants, "priority") == {Priority.PROMISE: 84, Priority.NORMAL: 36}


def test_the_share_holds_when_room_comes_one_request_at_a_time():
    jobs, state, grants = [job(1, 1, promised=True), job(2, 2)], SchedulerState(), []
    for _ in range(100):
        step = plan([WorkerLoad(id=0, slots=4, leased=5)], jobs, TENANTS, state, CAPACITY, RULES)
        state, grants = step.state, grants + step.grants

    assert granted(grants) == {1: 70, 2: 30}


@pytest.mark.parametrize(("time_left", "share"), [(120, 120), (90, 84)])
def test_a_promise_at_risk_takes_everything_but_one_late_anyway_does_not(time_left, share):
    jobs = [job(1, 1, promised=True, time_left=time_left), job(2, 2)]

    assert granted(grants_of(jobs))[1] == share


@pytest.mark.parametrize(
    ("time_left", "rules", "share"),
    [(25, RULES, 119), (15, RULES, 60), (25, Rules(deadline_aware=False), 60)],
)
def test_urgency_is_only_for_a_job_that_can_still_make_it(time_left, rules, share):
    jobs = [job(1, 1, 200, time_left=time_left), job(2, 2)]

    assert granted(grants_of(jobs, rules=rules))[1] == share


def test_urgency_never_starves_a_tenant_with_nothing_in_flight():
    jobs = [job(1, 1, 200, time_left=25, leased=5), job(2, 2, 10)]
    worker = WorkerLoad(id=0, slots=4, leased=5)

    assert granted(plan([worker], jobs, TENANTS, SchedulerState(), CAPACITY, RULES).grants) == {
        2: 1
    }


def test_of_two_urgent_jobs_the_smaller_goes_first():
    jobs = [job(1, 1, 200, time_left=25), job(2, 2, 30, time_left=4), job(3, 3)]

    assert granted(grants_of(jobs, room=30)) == {2: 28, 1: 1, 3: 1}  # Nobody is shut out.


def test_a_tenant_gives_up_its_largest_job_to_save_two():
    jobs = [job(1, 1, 90, time_left=10), job(2, 1, 50, time_left=11), job(3, 1, 50, time_left=12)]

    assert prioritize(jobs, TENANTS, CAPACITY, RULES).late == {1}


def test_urgency_is_bounded():
    jobs = [job(1, 1, 200, time_left=25), job(2, 2)]
    ahead = TENANTS | {1: TenantUsage(served=15 * 200)}  # All that a job of 20 seconds may borrow.

    assert granted(grants_of(jobs, ahead))[1] == 60


@pytest.mark.parametrize("old", [{"time_left": -5}, {"time_left": 7 * DAY, "age": 900}])
def test_an_old_job_keeps_a_share_behind_its_tenants_newer_ones(old):
    jobs = [job(1, 1, **{"age": 1} | old), job(2, 1, time_left=500)]

    assert granted(grants_of(jobs)) == {1: 15, 2: 105}


def test_late_jobs_go_shortest_first_and_ahead_of_one_that_can_spare_the_time():
    large, small = job(1, 1, time_left=-9), job(2, 1, 10, time_left=-1)

    order = prioritize([large, small, job(3, 1, time_left=200)], TENANTS, CAPACITY, RULES)

    assert [each.id for each in order.queues[1]] == [2, 3, 1]


def medians(*jobs):
    return DeadlineEstimator(CAPACITY, RULES).medians(jobs, TENANTS, 0)


@pytest.mark.parametrize(
    ("others", "seconds"),
    [
        ([], 100),
        ([job(2, 1, time_left=3600)], 200),  # Its own tenant's earlier job.
        ([job(2, 1, time_left=2 * DAY)], 100),
        ([job(n, 2, 5000) for n in range(2, 22)], 200),  # Twenty jobs, but one tenant.
        ([job(2, 2, 300)], 130),
        ([job(2, 2, 10_000, promised=True)], 100 / 0.3),
    ],
)
def test_a_prediction_counts_only_what_dispatch_will_put_ahead(others, seconds):
    assert medians(job(1, 1), *others)[1] == pytest.approx(seconds, abs=1)


def test_a_lone_request_is_predicted_by_its_steps():
    assert medians(job(1, 1, 1, tokens=1000))[1] == pytest.approx(1000 * (0.05 + 0.005), abs=1)


def test_a_short_job_waits_for_the_prompts_that_enter_beside_it():
    capacity = replace(CAPACITY, input=0.01)
    short, long = job(1, 1, 1, tokens=10), replace(job(2, 1, 9, tokens=100), mean_input=100)

    ends = DeadlineEstimator(capacity, RULES).medians([short, long], TENANTS, 0)

    prompts, beside, after = 9 * 100 * 0.01, 10 * (0.05 + 10 * 0.005), 90 * (0.05 + 9 * 0.005)
    assert ends[1] - FINISHING_SECONDS == pytest.approx(prompts + beside)
    assert ends[2] - FINISHING_SECONDS == pytest.approx(prompts + beside + after)


@pytest.mark.parametrize(("age", "left"), [(0, 100), (20, 80), (500, 50)])
def test_leased_requests_are_half_done_unless_their_job_is_newer(age, left):
    running = job(1, 1, 10, tokens=1000, age=age)

    assert medians(replace(running, queued=0, leased=10))[1] == pytest.approx(left, abs=1)


@pytest.mark.parametrize(("age", "left"), [(0, 200), (120, 80), (500, 50)])
def test_running_requests_have_been_prefilled_unless_their_job_is_newer(age, left):
    running = replace(job(1, 1, 10, tokens=1000, age=age), queued=0, leased=10, mean_input=1000)
    estimator = DeadlineEstimator(replace(CAPACITY, input=0.01), RULES)

    assert estimator.medians([running], TENANTS, 0)[1] == pytest.approx(left, abs=1)


@pytest.mark.parametrize(("promised", "seconds"), [(True, 101), (False, 201)])
def test_a_promise_overtakes_the_leases_that_wait_for_a_slot(promised, seconds):
    other = replace(job(2, 2, 20, tokens=1000), queued=0, leased=20)

    assert medians(job(1, 1, 1, promised=promised), other)[1] == pytest.approx(seconds, abs=1)


@pytest.mark.parametrize(("time_left", "seconds"), [(DAY, 100), (80, 79), (40, 55)])
def test_a_promise_is_predicted_by_its_deadline_if_protection_can_keep_it(time_left, seconds):
    jobs = [
        job(1, 1, 1, tokens=1000, promised=True, time_left=time_left),
        job(2, 2, 9, tokens=1000),
    ]

    forecast = DeadlineEstimator(CAPACITY, RULES).forecasts(jobs, TENANTS, 0)[1]

    assert forecast.median == pytest.approx(seconds, abs=1)


def test_a_much_slower_worker_does_not_set_the_pace_of_a_small_job():
    speed = fit_speed([Sample(2, 100, 0, 100)])
    two = dict.fromkeys(range(2), WorkerSpeed(speed, 32))
    fleets = two, two | {2: WorkerSpeed(speed.slowed(10), 32)}
    jobs = [job(1, 1, 1, tokens=1000)]

    ends = [DeadlineEstimator(Capacity.of(f), RULES).medians(jobs, TENANTS, 0)[1] for f in fleets]

    assert ends[1] == pytest.approx(ends[0], rel=0.1)


@pytest.mark.parametrize(("requests", "alone", "contended"), [(1, 55, 100), (10, 100, 100)])
def test_later_work_slows_a_job_only_through_the_slots_that_it_leaves(requests, alone, contended):
    jobs, estimator = [job(1, 1, requests, tokens=1000)], DeadlineEstimator(CAPACITY, RULES)

    assert estimator.medians(jobs, TENANTS, 0) == {1: pytest.approx(alone, abs=1)}
    assert estimator.medians(jobs, TENANTS, 0, contended=True) == {
        1: pytest.approx(contended, abs=1)
    }


def test_later_work_slows_the_last_requests_of_a_job_that_fills_the_engine():
    jobs, estimator = [job(1, 1, 11, tokens=1000)], DeadlineEstimator(CAPACITY, RULES)

    assert estimator.medians(jobs, TENANTS, 0)[1] == pytest.approx(100 + 55, abs=1)
    assert estimator.medians(jobs, TENANTS, 0, contended=True)[1] == pytest.approx(200, abs=1)


def test_a_job_shares_its_steps_with_as_many_requests_as_the_slots_will_let_in():
    jobs = [job(1, 1, 1, tokens=100), job(2, 1, 39, tokens=1000)]

    def ends(kv_limited_concurrency):
        return DeadlineEstimator(
            replace(CAPACITY, kv_limited_concurrency=kv_limited_concurrency), RULES
        ).medians(jobs, TENANTS, 0)

    assert ends(0)[1] - FINISHING_SECONDS == pytest.approx(100 * 10 * 0.01)
    assert ends(40)[1] - FINISHING_SECONDS == pytest.approx(100 * 40 * 0.01)
    assert ends(40)[2] - FINISHING_SECONDS == pytest.approx(39_100 * 0.01)  # No faster than seen.


def limited_medians(*jobs, capacity=CAPACITY):
    tenants = TENANTS | {1: TenantUsage(limit=2)}
    return DeadlineEstimator(capacity, RULES).medians(jobs, tenants, 0)


@pytest.mark.parametrize(
    ("others", "seconds"),
    [
        ([], 5000 * (0.05 + 2 * 0.005)),
        ([job(0, 1)], 2 * 5000 * (0.05 + 2 * 0.005)),  # Its tenant's earlier job has the two slots.
        ([job(2, 2, 100_000)], 5000 * (0.05 + 10 * 0.005)),  # Another tenant fills the rest.
    ],
)
def test_a_prediction_counts_its_tenants_limit(others, seconds):
    assert limited_medians(job(1, 1), *others)[1] == pytest.approx(seconds, abs=1)


def test_a_prediction_of_work_with_no_output_counts_its_tenants_limit():
    capacity = replace(CAPACITY, input=0.001, output=0, step=0)
    own, other = (replace(job(n, n, 1000 * n**6, tokens=0), mean_input=100) for n in (1, 2))

    assert limited_medians(own, capacity=capacity)[1] == pytest.approx(100, abs=1)
    assert limited_medians(own, other, capacity=capacity)[1] == pytest.approx(500, abs=1)


def test_the_margin_is_the_95th_percentile_of_errors():
    assert conformal_margin([n / 10 for n in range(99)]) == pytest.approx(9.3)


@pytest.mark.parametrize(
    ("errors", "margin"),
    [([], 1), ([0] * 18, 1), ([0] * 19, 0.5), ([0, 3], 3), ([0] * 38 + [9], 0.5)],
)
def test_with_few_errors_the_margin_is_the_worst_of_them_or_the_prior(errors, margin):
    assert conformal_margin(errors) == margin


def test_a_forecast_that_counts_on_later_jobs_has_a_wider_bound():
    assert Forecast(99).bound(1) == pytest.approx(129)
    assert Forecast(99, contention_delay=40).bound(1) == pytest.approx(169)
    assert Forecast(99, contention_delay=40).error(169) == pytest.approx(1)


@pytest.mark.parametrize(("time_left", "bound"), [(500, 309), (200, 200), (100, 114)])
def test_a_promises_bound_is_its_deadline_at_most_unless_it_is_nearly_late(time_left, bound):
    assert Forecast(99).bound_of_promise(7, time_left) == pytest.approx(bound)


def arrivals(tenant_id, count, *, every, window=DAY, promised=False, took=10):
    """Jobs of one second each."""
    ages = [every * n for n in range(count + 1)]
    return [Arrival(tenant_id, age, age, age - took, window, promised, 10, 0, 10) for age in ages]


@pytest.mark.parametrize(
    ("recent", "seconds"),
    [
        ([], 100),
        (arrivals(2, 0, every=1), 100),  # One job is not a rate.
        (arrivals(2, 99, every=5), 125),  # It takes a fifth of the fleet.
        (arrivals(2, 999, every=0.5), 200),  # It wants twice the fleet, and gets half.
        (arrivals(2, 10, every=0.1), 110),  # A burst is expected to come once more.
        (arrivals(1, 99, every=5, window=2 * DAY), 100),  # Its own, but due later.
        (arrivals(1, 99, every=5, window=3600), 125),
        (arrivals(1, 99, every=5, window=3600, took=1), 100),  # It waits for each one.
        (arrivals(2, 999, every=2, promised=True), 200),
    ],
)
def test_a_forecast_counts_on_the_recent_rate_of_arrivals(recent, seconds):
    estimator = DeadlineEstimator(CAPACITY, RULES, Traffic.of(recent))

    assert estimator.forecasts([job(1, 1)], TENANTS, 0)[1].median == pytest.approx(seconds, abs=1.5)


def test_a_small_job_on_an_idle_fleet_has_the_mean_of_its_speeds_alone_and_in_full_batches():
    estimator = DeadlineEstimator(CAPACITY, RULES, Traffic.of(arrivals(2, 99, every=2)))
    first_served = TENANTS | {1: TenantUsage(weight=1000)}  # So no later job goes ahead of it.
    backlog = ([job(1, 1, 1, tokens=1000)], first_served, 0)
    alone, full = (estimator.medians(*backlog, contended=each)[1] for each in (False, True))

    median = estimator.forecasts(*backlog)[1].median

    assert full > 1.5 * alone
    assert 1 / median == pytest.approx((1 / alone + 1 / full) / 2, rel=0.01)


@pytest.mark.parametrize(("block", "seconds"), [(16, 108), (128, 164), (math.inf, 400)])
def test_a_prediction_counts_on_cache_hits_where_the_engine_has_a_prefix_cache(block, seconds):
    capacity = replace(CAPACITY, input=0.001, kv_block_tokens=block)
    shared = replace(job(1, 1, tokens=0), mean_input=400, shared_input=300)

    ends = DeadlineEstimator(capacity, RULES).medians([shared], TENANTS, 0)

    assert ends[1] == pytest.approx(seconds, abs=1.5)
    assert shared.request_seconds_bound(capacity) == pytest.approx(0.4)  # A promise does not.


def test_requests_that_fill_the_kv_cache_share_their_steps_with_fewer():
    assert replace(CAPACITY, kv_tokens=1000).seconds(50, 50) == pytest.approx(0.5)
    assert replace(CAPACITY, kv_tokens=1000).seconds(450, 50) == pytest.approx(50 * (0.005 + 0.025))


def full_batches(worker_id, slowness=1):
    return [(worker_id, Sample(slowness * 10 * (0.05 + 16 * 0.01), 10, 0, 160))] * 5


def test_each_worker_of_a_kind_gets_its_own_speed():
    kind = fit_kind(full_batches(1) + full_batches(2) + full_batches(3, slowness=10), None)

    one_sample = Sample(0, 10, 0, 160)
    seconds = [kind.of_worker(key).seconds(one_sample) for key in (1, 2, 3, 4)]
    assert seconds == pytest.approx([2.1, 2.1, 21, 2.1])


def test_a_lone_request_is_booked_at_no_better_pace_than_was_ever_measured():
    alone = fit_kind([(1, Sample(0.6, 10, 0, 10)), *full_batches(1)], None)

    assert fit_kind(full_batches(1), None).speed.lone_pace == pytest.approx(0.21)
    assert alone.speed.lone_pace == pytest.approx(0.06)
    assert fit_kind(full_batches(1), alone).speed.best_pace == pytest.approx(0.06)


def test_no_number_of_workers_speeds_up_one_long_input():
    capacity = Capacity.of(
        dict.fromkeys(range(4), WorkerSpeed(fit_speed([Sample(2, 5, 1000, 0)]), 32))
    )
    line = replace(job(1, 1, 1, tokens=0), mean_input=10_000, longest_input=10_000)

    ends = DeadlineEstimator(capacity, RULES).medians([line], TENANTS, 0)

    assert ends[1] - FINISHING_SECONDS == pytest.approx(20)


def test_work_with_no_output_is_priced_by_its_input():
    speed = fit_speed([Sample(2, 5, 1000, 0), Sample(4, 10, 2000, 0)])

    assert (speed.step, speed.input, speed.output) == pytest.approx((0, 0.002, 0))


def test_speed_is_learnt_for_steps_input_and_output_apart():
    draw, samples = random.Random(1), []
    for _ in range(200):
        steps, prompts = draw.randrange(10, 50), draw.randrange(1000)
        output = steps * draw.randrange(1, 17)
        seconds = (0.05 * steps + 0.002 * prompts + 0.01 * output) * draw.gauss(1, 0.05)
        samples.append(Sample(seconds, steps, prompts, output))

    speed = fit_speed(samples)

    assert (speed.step, speed.input, speed.output) == pytest.approx((0.05, 0.002, 0.01), rel=0.1)
    assert (speed.largest_batch, speed.margin) == (16, pytest.approx(1.03, abs=0.02))


def answers(count, mean, limit=1000):
    return OutputStats(
        count=count, mean=mean, spread=mean / 2, longest=2 * mean, limit=limit, input=50
    )


PENDING = OpenRequests(count=400, limit=1000, input=50, highest_limit=1000)


def test_lengths_come_from_own_answers_else_history_else_limits():
    history = [answers(300, 100)]

    assert expect_lengths(PENDING, []).mean == 1000
    assert expect_lengths(PENDING, history).mean == 100
    assert expect_lengths(PENDING, history, own=answers(200, 40), leased=16).mean == 40
    assert expect_lengths(PENDING, history, own=answers(200, 40), leased=256).mean == 100


def test_a_promise_counts_output_at_its_limit_until_history_bounds_it():
    assert expect_lengths(PENDING, [answers(20, 100)]).mean_bound == 1000
    assert 100 < expect_lengths(PENDING, [answers(300, 100)]).mean_bound < 120
    # Answers that a low limit cut short say nothing of answers under a high one.
    assert expect_lengths(PENDING, [answers(300, 16, limit=16)]).mean_bound == 1000


@pytest.mark.parametrize(("count", "seen", "mean"), [(4, 400, 400), (3, 400, 100), (4, 200, 100)])
def test_answers_far_longer_than_history_count_at_once(count, seen, mean):
    lengths = expect_lengths(PENDING, [answers(300, 100)], own=answers(count, seen), leased=256)

    assert lengths.mean == pytest.approx(mean)
