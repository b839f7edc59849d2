"""Placement, with no database. A load takes 100 seconds, and a swap is planned at 154."""

import math
import random
from dataclasses import replace

import pytest

from scheduling.policy.pools.placement import late_promises, place
from scheduling.policy.pools.values import Ability, ModelBacklog, PoolJob, PoolWorker, Reason

A, B, C = MODELS = range(3)
ABILITY = Ability(load_seconds=100, load_bound=125)
HOUR, DAY = 3600, 86_400


def worker(model=None, name="w", ability=ABILITY, **fields):
    return PoolWorker(name=name, models=dict.fromkeys(MODELS, ability), model=model, **fields)


def job(number, work, due_in, window=None, **fields):
    return PoolJob(id=number, work=work, due_in=due_in, window=window or due_in, **fields)


def promise(number, work, due_in, window=None):
    return job(number, work, due_in, window, booked=work)


def call(number):
    return job(number, 1, 600, is_call=True)


def backlogs(**by_model):
    return {"abc".index(key): ModelBacklog(jobs=jobs) for key, jobs in by_model.items()}


def order(plan, name="w"):
    return [turn.model for turn in plan.turns[name]]


def test_jobs_with_interleaved_deadlines_share_one_turn_for_each_model():
    jobs = {key: [] for key in "abc"}
    for number in range(30):
        each = jobs["abc"[number % 3]]
        each.append(job(number, 60 * (len(each) + 1), 5 * HOUR + 60 * number))

    plan = place([worker(C)], backlogs(**jobs))

    assert (order(plan), plan.late) == ([C, A, B], set())


def test_a_long_backlog_is_interrupted_in_time_for_another_models_target():
    plan = place([worker(A)], backlogs(a=[job(1, 10 * HOUR, DAY)], b=[job(2, 600, HOUR)]))

    assert order(plan) == [A, B, A]
    assert plan.turns["w"][1].starts_in == pytest.approx(0.75 * HOUR - 600 - 154)
    assert (plan.turns["w"][1].reason, plan.turns["w"][1].due_in) == (Reason.DEADLINE, HOUR)


def test_the_swap_begins_once_its_time_has_come():
    due = job(2, 600, 0.25 * HOUR + 600 + 154, HOUR)

    plan = place([worker(A)], backlogs(a=[job(1, 10 * HOUR, DAY)], b=[due]))

    assert order(plan) == [B, A]


def test_a_tight_promise_keeps_its_worker_though_another_model_is_due_first():
    plan = place([worker(A)], backlogs(a=[promise(1, 3400, HOUR)], b=[job(2, 60, 600)]))

    assert (order(plan), plan.late) == ([A, B], {2})


def test_a_promise_with_room_for_two_swaps_lets_another_model_go_first():
    plan = place([worker(A)], backlogs(a=[promise(1, HOUR, DAY)], b=[job(2, 60, 280)]))

    assert (order(plan), plan.late) == ([B, A], set())


def test_a_promise_takes_the_worker_from_a_load_that_has_only_begun():
    loading = worker(A, ready_in=90, stays_for=100)

    plan = place([loading], backlogs(a=[job(1, 60, 300)], b=[promise(2, 60, 220)]))

    assert order(plan)[0] == B


@pytest.mark.parametrize(("due_in", "late"), [(213, {1}), (215, set())])
def test_a_promise_on_another_model_books_the_swap(due_in, late):
    assert late_promises([worker(A)], backlogs(b=[promise(1, 60, due_in)])) == late


def test_one_worker_is_not_promised_to_two_models():
    both = backlogs(a=[promise(1, 2000, HOUR)], b=[promise(2, 2000, HOUR + 1)])

    assert late_promises([worker(A)], both) == {2}
    assert late_promises([worker(A), worker(A, "other")], both) == set()


def test_a_promise_that_is_at_risk_gets_every_worker():
    both = backlogs(a=[promise(1, 2 * HOUR, HOUR)], b=[job(2, 60, DAY)])

    plan = place([worker(A), worker(B, "other")], both)

    assert (order(plan)[0], order(plan, "other")[0], plan.late) == (A, A, {1})


def test_a_promise_does_not_count_on_an_unmeasured_load():
    guessed = worker(A, ability=replace(ABILITY, can_promise=False))

    assert late_promises([guessed], backlogs(b=[promise(1, 60, DAY)])) == {1}


def test_an_idle_worker_takes_a_new_model_before_a_busy_one_does():
    workers = [worker(A, "busy"), worker(B, "idle")]

    plan = place(workers, backlogs(a=[job(1, HOUR, DAY)], c=[job(2, 60, HOUR)]))

    assert (order(plan, "busy"), order(plan, "idle")) == ([A], [C])


@pytest.mark.parametrize(("work", "helper"), [(300, [B]), (HOUR, [A])])
def test_an_idle_worker_joins_a_backlog_only_if_that_is_worth_a_load(work, helper):
    plan = place([worker(A), worker(B, "idle")], backlogs(a=[job(1, work, DAY)]))

    assert order(plan, "idle") == helper


def test_a_worker_of_one_model_spares_the_pool_a_swap():
    own = PoolWorker(name="own", models={B: Ability()}, model=B)

    plan = place([worker(A), own], backlogs(a=[job(1, HOUR, DAY)], b=[job(2, 600, HOUR)]))

    assert order(plan) == [A]


def test_a_call_goes_first_unless_that_would_take_a_job_past_its_target():
    def first(work):
        return order(place([worker(A)], backlogs(a=[job(1, work, HOUR)], b=[call(2)])))[0]

    assert (first(600), first(2600)) == (B, A)


def test_a_call_waits_until_a_new_model_has_run_for_as_long_as_it_took_to_load():
    plan = place([worker(A, stays_for=70)], backlogs(a=[job(1, HOUR, DAY)], b=[call(2)]))

    assert order(plan) == [A, B, A]
    assert plan.turns["w"][1].starts_in == 70


def test_a_model_that_gets_calls_stays_while_the_other_jobs_have_slack():
    def first(due_in):
        waiting = backlogs(b=[job(1, 60, due_in, HOUR)])
        return order(place([worker(A, lingers_for=90)], waiting))[0]

    assert (first(HOUR), first(1000)) == (A, B)


def test_a_job_that_cannot_be_on_time_neither_starves_nor_makes_others_late():
    late = job(2, 600, -60, HOUR)

    relaxed = place([worker(A)], backlogs(a=[job(1, HOUR, DAY)], b=[late]))
    pressed = place([worker(A)], backlogs(a=[job(1, 3000, HOUR)], b=[late]))

    assert (order(relaxed), order(pressed), pressed.late) == ([B, A], [A, B], {2})


def test_an_idle_worker_keeps_its_model_for_a_while_and_then_unloads():
    assert order(place([worker(A, unloads_in=1)], {})) == [A]
    assert order(place([worker(A, unloads_in=0)], {})) == []
    assert order(place([worker(A, unloads_in=0)], backlogs(a=[job(1, 5, DAY)]))) == [A]


def test_new_workers_with_nothing_to_do_load_different_models():
    plan = place([worker(name=name, is_new=True) for name in "wxyz"], {})

    assert [order(plan, name) for name in "wxyz"] == [[A], [B], [C], []]


def test_a_job_ends_when_its_models_turns_have_done_its_work():
    plan = place([worker(A)], backlogs(a=[job(1, 500, DAY)], b=[job(2, 60, DAY)]))

    assert (plan.finish_in(A, 500), plan.finish_in(B, 60)) == pytest.approx((500, 660))
    assert plan.finish_in(C, 1) == math.inf


def test_a_thousand_jobs_are_all_planned():
    jobs = [job(number, 20 * (number + 1), HOUR + 60 * number) for number in range(1000)]

    plan = place([worker(A), worker(B, "other")], backlogs(c=jobs))

    assert plan.late == set()
    assert all(plan.finish_in(C, each.work) <= each.due_in for each in jobs)


@pytest.mark.parametrize("seed", [0, 1, 3])
def test_under_overload_every_admitted_promise_is_kept_and_workers_do_not_flap(seed):
    """Plays an overloaded pool in steps of the policy's own reaction time."""
    rng, step = random.Random(seed), 4
    held = {f"w{number}": (None, 0) for number in range(1 + seed % 3)}  # Model, and when ready.
    left, kept, loads, now = {}, [], 0, 0  # By (model, deadline, window, is promised).

    def workers():
        return [
            worker(model, name, ready_in=max(0, at - now), stays_for=100 - max(0, now - at))
            for name, (model, at) in held.items()
        ]

    def queue(jobs, model):
        return sorted((key for key in jobs if key[0] == model), key=lambda k: (not k[3], k[1]))

    def as_backlogs(jobs):
        found = {}
        for model in {key[0] for key in jobs}:
            work, each = 0, []
            for key in queue(jobs, model):
                work += jobs[key]
                booked = work / 0.7 if key[3] else None
                each.append(job(hash(key), work, key[1] - now, key[2], booked=booked))
            found[model] = ModelBacklog(jobs=each)
        return found

    while now < 1500 or any(key[3] for key in left):
        if now < 1500 and rng.random() < 0.04 * len(held):
            window = rng.uniform(200, 1500)
            key = (rng.choice(MODELS), now + window, window, rng.random() < 0.5)
            more = left | {key: rng.uniform(10, 300)}
            if not (key[3] and late_promises(workers(), as_backlogs(more))):
                left = more
        plan = place(workers(), as_backlogs(left))
        for name, (model, at) in held.items():
            if plan.model_of(name) != model:
                held[name], loads = (plan.model_of(name), now + 110), loads + 1
            elif at <= now and (jobs := queue(left, model)):
                left[jobs[0]] -= step
                if left[jobs[0]] <= 0:
                    del left[jobs[0]]
                    kept += [now <= jobs[0][1]] * jobs[0][3]
        now += step

    assert kept
    assert all(kept)
    assert loads <= len(held) * now / 200
