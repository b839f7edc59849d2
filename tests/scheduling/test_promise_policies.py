"""What is promised, and how dispatch keeps it, with no database."""

from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from scheduling.policy.admission import AdmissionTest
from scheduling.policy.backlog import Rules, TenantUsage
from scheduling.policy.capacity import Capacity, Overhead, WorkerSpeed
from scheduling.policy.dispatch import SchedulerState, plan
from scheduling.policy.lease_budget import WorkerLoad
from scheduling.policy.lengths import OpenRequests, OutputStats, expect_lengths
from scheduling.policy.priorities import prioritize
from scheduling.policy.speed import Sample, fit_speed
from tests.scheduling.backlogs import CAPACITY, RULES, TENANTS, granted, job


def admission(*jobs, tenants=TENANTS, rules=RULES):
    return AdmissionTest(jobs, tenants, CAPACITY, rules)


def promise(job_id, seconds_of_work, time_left, tenant_id=1):
    return job(job_id, tenant_id, 10 * seconds_of_work, time_left=time_left, promised=True)


def test_a_promise_fits_the_reserved_share_with_room_for_one_request():
    assert admission().can_promise(promise(1, 70, 101.9))
    assert not admission().can_promise(promise(1, 70, 101.7))


def test_a_new_promise_never_breaks_an_older_one():
    older = admission(promise(1, 60, 102, tenant_id=2))

    assert older.can_promise(promise(2, 10, 50))
    assert not older.can_promise(promise(2, 12, 50))


def test_a_tenants_cap_and_concurrency_limit_bound_what_it_may_book():
    new = promise(1, 40, 102)

    assert admission().can_promise(new)
    assert not admission(rules=Rules(tenant_share=0.5)).can_promise(new)
    assert not admission(tenants={1: TenantUsage(limit=3)}).can_promise(new)


@given(st.lists(st.tuples(st.integers(1, 50), st.integers(1, 400)), max_size=6), st.integers(1, 99))
def test_the_counter_offer_is_the_shortest_window_that_is_accepted(promises, work):
    promised = admission(*(promise(n, *each) for n, each in enumerate(promises, start=1)))
    new = promise(0, work, 0)

    offer = promised.shortest_window(new, range(1, 1000))

    assert offer == next(s for s in range(1000) if promised.can_promise(replace(new, time_left=s)))


def test_a_promise_books_its_longest_request_at_its_limit_whatever_history_says():
    history = [OutputStats(count=5000, mean=10, spread=1, longest=12, limit=2000, input=1)]
    lengths = expect_lengths(
        OpenRequests(count=1, limit=2000, input=1, highest_limit=2000), history
    )
    usually_short = replace(job(1, 1, 1, promised=True), lengths=lengths)

    assert admission().shortest_window(usually_short, range(200)) == 112  # 2,000 at 55 ms.


def test_a_promise_of_work_with_no_output_counts_its_tenants_limit():
    capacity = Capacity.of({0: WorkerSpeed(fit_speed([Sample(2, 5, 1000, 0)]), 32)})
    two_seconds = replace(job(0, 0, 10, tokens=0, time_left=10, promised=True), mean_input=100)

    def is_promised(limit):
        tenants = {0: TenantUsage(limit=limit)}
        return AdmissionTest([], tenants, capacity, RULES).can_promise(two_seconds)

    assert (is_promised(None), is_promised(1)) == (True, False)


@pytest.mark.parametrize(
    "other",
    [{"promised": False}, {"promised": True}, {"promised": True, "time_left": -1}],
)
def test_a_promise_waits_for_the_running_requests_of_any_job_that_is_not_due_before_it(other):
    thirty_seconds_leased = job(1, 2, 100, tokens=200, leased=15, **other)

    offer = admission(thirty_seconds_leased).shortest_window(promise(2, 1, 0), range(100))

    assert 11 < offer <= 13  # Ten are running, and half done. The others can be taken back.


def test_a_promise_has_room_for_its_longest_input_on_one_worker():
    capacity = Capacity.of(
        dict.fromkeys(range(4), WorkerSpeed(fit_speed([Sample(2, 5, 1000, 0)]), 32))
    )
    line = replace(job(1, 1, 1, tokens=0, promised=True), mean_input=10_000, longest_input=10_000)

    assert AdmissionTest([], TENANTS, capacity, RULES).shortest_window(line, range(100)) > 20


def test_quick_engines_promise_no_more_than_the_control_plane_can_handle():
    instant = replace(CAPACITY, output=1e-9, step=1e-9, overhead=Overhead(handling=0.001))
    many = job(1, 1, 35_000, promised=True)

    assert AdmissionTest([], TENANTS, instant, RULES).shortest_window(many, range(200)) == 102


@pytest.mark.parametrize(("tenant_id", "wait"), [(2, 4), (1, 20)])
def test_a_tenant_with_few_slots_cannot_make_up_for_waiting(tenant_id, wait):
    def offer(*jobs):
        limited = admission(*jobs, tenants=TENANTS | {1: TenantUsage(limit=2)})
        return limited.shortest_window(promise(2, 10, 0), range(1000))

    assert offer(job(1, tenant_id, tokens=200, leased=2)) - offer() == pytest.approx(wait, abs=1)


def grants_beside_a_limit(*jobs, limit=2, leased=0):
    tenants = TENANTS | {1: TenantUsage(limit=limit, leased=leased)}
    worker = WorkerLoad(id=0, slots=10, leased=sum(each.leased for each in jobs))
    return granted(plan([worker], jobs, tenants, SchedulerState(), CAPACITY, RULES).grants)


@pytest.mark.parametrize("promised", [False, True])
def test_nothing_waits_in_a_worker_for_the_slots_of_a_limited_tenants_promise(promised):
    limited, later = promise(1, 10, 3600), job(2, 2, promised=promised)

    assert grants_beside_a_limit(limited, later) == {1: 2, 2: 8}
    one_ended = replace(limited, leased=1), replace(later, leased=8)
    assert grants_beside_a_limit(*one_ended, leased=1) == {1: 1}


def test_a_limited_tenants_own_jobs_leave_its_slots_to_its_promise():
    assert grants_beside_a_limit(promise(1, 10, 3600), job(2, 1), limit=6) == {1: 6}


def test_no_more_than_the_reserved_share_is_kept_for_a_limited_tenant():
    assert grants_beside_a_limit(promise(1, 10, 3600), job(2, 2), limit=12) == {1: 12, 2: 3}


def test_no_slot_is_kept_from_an_earlier_promise_nor_for_one_that_its_limit_lets_in_whole():
    earlier = promise(2, 10, 600, tenant_id=2)

    assert grants_beside_a_limit(promise(1, 10, 3600), earlier) == {2: 15}
    assert grants_beside_a_limit(job(1, 1, 2, promised=True), job(2, 2)) == {1: 2, 2: 13}


def order_of(*promises):
    return [each.id for each in prioritize(promises, TENANTS, CAPACITY, RULES).promises]


@pytest.mark.parametrize(
    ("booked", "other_due_in", "order"), [(3000, 45, [1, 2]), (300, 45, [2, 1]), (300, 55, [1, 2])]
)
def test_a_promise_that_overruns_its_booking_yields_to_one_that_it_would_make_late(
    booked, other_due_in, order
):
    first = replace(promise(1, 30, 40), booked_output=booked)

    assert order_of(first, promise(2, 20, other_due_in, tenant_id=2)) == order


def test_a_late_promise_waits_only_for_those_that_it_would_put_at_risk():
    late, tight, easy = promise(1, 10, -5), promise(2, 30, 50), promise(3, 100, 3600)

    assert order_of(late, easy) == [1, 3]
    assert order_of(late, tight, easy) == [2, 1, 3]
