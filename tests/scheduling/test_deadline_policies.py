"""Dispatch and the estimator, with no database."""

import random
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from scheduling.policy.backlog import Rules, TenantUsage
from scheduling.policy.bounds import Bound, PastPrediction, cap_at_deadline
from scheduling.policy.dispatch import SchedulerState, plan
from scheduling.policy.estimator import FINISHING_SECONDS, DeadlineEstimator
from scheduling.policy.lease_budget import WorkerLoad
from scheduling.policy.lengths import OpenRequests, OutputStats, expect_lengths
from scheduling.policy.speed import Capacity, Sample, fit_speed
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


def test_urgency_is_bounded():
    jobs = [job(1, 1, 200, time_left=25), job(2, 2)]
    ahead = TENANTS | {1: TenantUsage(served=30 * 200)}  # Thirty seconds of weighted tokens.

    assert granted(grants_of(jobs, ahead))[1] == 60


@pytest.mark.parametrize("old", [{"time_left": -5}, {"time_left": 7 * DAY, "age": 900}])
def test_an_old_job_keeps_a_share_behind_its_tenants_newer_ones(old):
    jobs = [job(1, 1, **{"age": 1} | old), job(2, 1)]

    assert granted(grants_of(jobs)) == {1: 15, 2: 105}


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


def past(*errors, contention_delay=0, joined=False):
    return [PastPrediction(99, contention_delay, 100 * error - 1, joined) for error in errors]


def test_the_bound_comes_from_measured_errors():
    assert Bound.learn(past(*(1 + n / 100 for n in range(99)))).of(99, 0) == pytest.approx(193)
    assert Bound.learn(past(0.9, 2, 3)).of(99, 0) == pytest.approx(199)
    # One miss may be an outlier.
    assert Bound.learn(past(0.9, 1, 3)).factor == Bound.learn(past(1, 1, 1)).factor


@pytest.mark.parametrize(("exact", "factor"), [(0, 1.3), (13, 1.25), (39, 1.15), (99, 1.15)])
def test_the_bound_tightens_as_predictions_prove_right(exact, factor):
    assert Bound.learn(past(*[1] * exact, contention_delay=400)).factor == pytest.approx(
        factor, abs=1e-3
    )


def test_contended_jobs_widen_only_the_bounds_of_jobs_with_a_contention_delay():
    bound = Bound.learn(past(1, 2, 2) + past(1, 4, 9, contention_delay=400, joined=True))
    bound = replace(bound, later_arrivals=0)

    assert bound.of(99, 0) == pytest.approx(199)
    assert bound.of(99, 400) == pytest.approx(399)


def test_a_late_job_that_nobody_joined_is_no_sign_of_contention():
    bound = Bound.learn(past(1, 2, 2, contention_delay=400))

    assert (bound.factor, bound.contention_share) == (2, 0)


@pytest.mark.parametrize(
    ("alone", "joined", "joined_now", "seconds"),
    [
        (0, 0, 0, 0),
        (0, 0, 1, 2.25 * 10),  # With no history, a later job is taken to be like the job itself.
        (8, 1, 0, 0.09 * 199),
        (4, 1, 2, 9 * (3 / 8) ** 2 * 199),
        (0, 1, 9, 400),  # No number of them can cost more than the contention delay.
        (38, 1, 1, 0),
    ],
)
def test_until_contention_is_measured_it_is_assumed_as_far_as_jobs_overlap(
    alone, joined, joined_now, seconds
):
    history = [PastPrediction(199, 400, 199)] * alone + [
        PastPrediction(99, 200, 199, joined=True)
    ] * joined

    bound = Bound.learn(history, joined_now)

    assert bound.of(10, 400) - bound.of(10, 0) == pytest.approx(seconds)


def test_later_jobs_are_allowed_for_less_as_they_prove_harmless():
    def allowed(*lateness):
        return Bound.learn(past(*lateness, contention_delay=400, joined=True)).later_arrivals

    assumed = 9 * (9 / 10) ** 2
    assert allowed(*[1] * 9) == pytest.approx(assumed / 100)
    assert allowed(*[1] * 8, 1.7) == pytest.approx(assumed * (1 / 4 + 1 / 100))
    assert allowed(*[1] * 8, 3) == pytest.approx(assumed)


@pytest.mark.parametrize(("time_left", "bound"), [(500, 300), (200, 200), (100, 114)])
def test_a_promises_bound_is_its_deadline_at_most_unless_it_is_nearly_late(time_left, bound):
    assert cap_at_deadline(300, 99, time_left) == pytest.approx(bound)


def test_no_number_of_workers_speeds_up_one_long_input():
    capacity = Capacity.of([(fit_speed([Sample(2, 5, 1000, 0)]), 32)] * 4)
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
