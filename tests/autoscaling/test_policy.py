import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from scheduling.policy.planner import JobDemand, PlannedWorker
from scheduling.policy.scaling import Load, plan_together, plan_workers

MINUTE, HOUR = 60, 3600
READY, STARTING = PlannedWorker(), PlannedWorker(ready_in=200)


def job(work, due_in, **more):
    return JobDemand(due_in=due_in, worker_seconds=work, **{"window": due_in} | more)


def load(*backlog, fleet=(), **more):
    return Load(backlog=backlog, fleet=fleet, startup_seconds=5 * MINUTE, **more)


def together(*loads, room, stopping=0):
    plans = plan_together(dict(enumerate(loads)), room=room, stopping=stopping, idle_seconds=60)
    return list(plans.values())


def test_a_start_leaves_time_for_itself_the_work_with_its_margin_and_a_tenth_of_the_window():
    plan = plan_workers(load(job(20 * MINUTE, 10 * HOUR)))

    assert (plan.wanted, plan.start) == (0, 0)
    assert plan.next_start_in == 10 * HOUR - 5 * MINUTE - 30 * MINUTE - HOUR


def test_a_quick_start_for_a_short_window_still_leaves_a_minute():
    quick = Load(backlog=[job(2, 2 * MINUTE)], fleet=[], startup_seconds=3)

    assert plan_workers(quick).next_start_in == 2 * MINUTE - MINUTE - 3 - 3


def test_one_worker_starts_when_its_time_has_come_and_no_second_for_being_a_little_late():
    for due_in in (95 * MINUTE, 94 * MINUTE):
        waiting = job(20 * MINUTE, due_in, window=10 * HOUR)
        assert plan_workers(load(waiting)).start == 1
        assert plan_workers(load(waiting, fleet=[STARTING])).start == 0


def test_much_work_starts_several_workers_and_a_late_trifle_only_one():
    assert plan_workers(load(job(3 * HOUR, HOUR))).start == 5
    assert plan_workers(load(job(5, -HOUR, window=HOUR))).start == 1
    assert plan_workers(load(job(5, -HOUR, window=HOUR), fleet=[READY])).start == 0


def test_a_pools_turn_counts_only_if_it_comes_in_time():
    turn = PlannedWorker(ready_in=2 * HOUR, gone_in=3 * HOUR)

    assert plan_workers(load(job(5, 9 * MINUTE), fleet=[turn])).start == 1
    assert plan_workers(load(job(5, 5 * HOUR), fleet=[turn])).next_start_in == math.inf
    assert plan_workers(load(job(5, 9 * MINUTE), pool_suffices=True)).start == 0


def test_what_must_run_in_sequence_starts_sooner_on_no_more_workers():
    limited = job(MINUTE, 2 * HOUR, limited_seconds=90 * MINUTE)

    assert plan_workers(load(limited)).start == 1


@pytest.mark.parametrize("kind", ["promised", "is_waited_for"])
def test_a_promise_or_a_call_that_has_lost_its_worker_does_not_wait(kind):
    assert plan_workers(load(job(1, 24 * HOUR, **{kind: True}))).start == 1


def test_an_unknown_speed_starts_one_worker_at_once():
    unknown = Load(backlog=None, fleet=[], startup_seconds=300)

    assert [plan_workers(each).start for each in (unknown, unknown.with_more(1))] == [1, 0]


def test_spare_workers_stop_unless_traffic_or_a_promise_needs_them():
    def stopped(*backlog, launched=4, **more):
        return plan_workers(load(*backlog, fleet=[READY] * 4, launched=launched, **more)).stop

    assert stopped(job(10, HOUR)) == stopped() == 3
    assert stopped(job(10, HOUR), launched=1) == 1
    assert stopped(job(10, HOUR), busy_workers=1.2) == 1
    assert stopped(job(10, HOUR, promised=True)) == stopped(job(HOUR, 24 * HOUR)) == 0
    assert plan_workers(load(fleet=[STARTING], launched=1)).stop == 1


def test_two_models_that_share_one_place_start_one_after_the_other():
    same = load(job(20 * MINUTE, 10 * HOUR))
    alone = plan_workers(same).next_start_in

    assert [plan.next_start_in for plan in together(same, same, room=2)] == [alone, alone]
    assert [plan.next_start_in for plan in together(same, same, room=1)] == [
        alone - 36 * MINUTE,
        alone,
    ]


def test_each_model_gets_a_first_worker_before_any_gets_a_second():
    large, small = load(job(9 * HOUR, HOUR)), load(job(MINUTE, 5 * MINUTE))

    assert [plan.start for plan in together(large, small, room=3)] == [2, 1]


def test_a_worker_with_time_to_spare_makes_room_for_another_model_once():
    urgent = load(job(MINUTE, 5 * MINUTE))

    def stopped(due_in, stopping=0):
        running = load(job(HOUR, due_in), fleet=[READY], launched=1)
        return together(running, urgent, room=0, stopping=stopping)[0].stop

    assert (stopped(24 * HOUR), stopped(24 * HOUR, stopping=1), stopped(HOUR)) == (1, 0, 0)


jobs = st.builds(job, st.floats(0.1, 5 * HOUR), st.floats(-HOUR, 24 * HOUR))
fleets = st.lists(st.sampled_from([READY, STARTING]), max_size=3)
loads = st.builds(
    lambda b, f: load(*b, fleet=f, launched=len(f)), st.lists(jobs, max_size=3), fleets
)


@given(st.lists(loads, max_size=4), st.integers(-1, 5))
def test_starts_keep_to_the_room_and_no_job_is_left_without_a_plan(every, room):
    plans = together(*every, room=room)

    assert sum(plan.start for plan in plans) <= max(0, room)
    for each, plan in zip(every, plans, strict=True):
        assert not (plan.start and plan.stop)
        if each.backlog and not each.fleet:
            assert plan.wanted or plan.next_start_in < math.inf
