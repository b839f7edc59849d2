"""How dispatch treats the jobs of calls that wait and of flex calls, with no database."""

from dataclasses import replace

import pytest

from scheduling.policy.backlog import Rules, TenantUsage
from scheduling.policy.dispatch import SchedulerState, plan
from scheduling.policy.lease_budget import WorkerLoad
from scheduling.policy.throughput import Throughput
from tests.scheduling.backlogs import CAPACITY, RULES, TENANTS, granted, grants_of, job
from workers.messages import Priority

BOTH_RULES = pytest.mark.parametrize("rules", [RULES, Rules(deadline_aware=False)])


@BOTH_RULES
def test_waiting_calls_go_before_their_tenants_batches_within_its_share(rules):
    jobs = [job(1, 1, time_left=500), job(2, 1, waiting=True, time_left=600), job(3, 2)]

    grants = grants_of(jobs, rules=rules)

    assert granted(grants) == {2: 60, 3: 60}
    assert {grant.priority for grant in grants if grant.job_id == 2} == {Priority.URGENT}


def test_a_tenant_that_is_over_its_share_gains_nothing_by_waiting_calls():
    tenants = TENANTS | {1: TenantUsage(served=10**6)}

    assert granted(grants_of([job(1, 1, waiting=True), job(2, 2)], tenants)) == {2: 120}


def test_waiting_calls_take_nothing_from_a_promise():
    promise = job(1, 1, promised=True)

    beside_calls = granted(grants_of([promise, job(2, 2, waiting=True)]))

    assert beside_calls == granted(grants_of([promise, job(2, 2)]))
    assert granted(grants_of([replace(promise, time_left=105), job(2, 2, waiting=True)])) == {
        1: 120
    }


def test_a_waiting_call_has_room_on_a_worker_that_a_backlog_has_filled():
    worker = WorkerLoad(id=1, slots=8, leased=0, throughput=Throughput(1, 8, 1000, 100))
    full = replace(worker, leased=worker.budget_for(job(1, 1)))
    jobs = [job(1, 1, leased=full.leased), job(2, 2, 1, waiting=True)]

    assert granted(plan([full], jobs, TENANTS, SchedulerState(), CAPACITY, RULES).grants) == {2: 1}


@BOTH_RULES
@pytest.mark.parametrize(("others", "left"), [(0, 80), (30, 50), (80, 0), (1000, 0)])
def test_flex_gets_only_the_slots_that_stay_free(rules, others, left):
    jobs = [job(1, 1, flex=True, time_left=10), job(2, 2, others)]

    assert granted(grants_of(jobs, rules=rules))[1] == left
