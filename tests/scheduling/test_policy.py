"""The pure policies, with no database."""

from collections import Counter
from datetime import UTC, datetime, timedelta

import pytest
from hypothesis import given
from hypothesis import strategies as st

from billing.errors import DomainError
from billing.pricing import Price, Tokens
from scheduling.policy.dispatch import JobDemand, TenantStanding, WorkerLoad, plan
from scheduling.policy.durations import format_duration, parse_duration
from scheduling.policy.funding import Budget, fund

NOON = datetime(2030, 1, 1, 12, tzinfo=UTC)


def job(job_id, tenant_id, queued=1000, revision_id=1, request_weight=10):
    return JobDemand(
        id=job_id,
        tenant_id=tenant_id,
        revision_id=revision_id,
        deadline=NOON,
        queued=queued,
        request_weight=request_weight,
    )


def granted(grants, field):
    counts = Counter()
    for grant in grants:
        counts[getattr(grant, field)] += grant.count
    return counts


@given(
    loads=st.lists(
        st.tuples(st.integers(1, 2), st.integers(1, 40), st.integers(0, 70)), max_size=4
    ),
    demands=st.lists(st.tuples(st.integers(0, 2), st.integers(1, 50), st.integers(1, 2))),
    rooms=st.lists(st.none() | st.integers(-2, 30), min_size=3, max_size=3),
)
def test_a_plan_keeps_every_limit_and_leaves_no_room_that_could_be_used(loads, demands, rooms):
    workers = [
        WorkerLoad(id=n, revision_id=revision, slots=slots, leased=leased)
        for n, (revision, slots, leased) in enumerate(loads)
    ]
    jobs = [job(n, *demand) for n, demand in enumerate(demands)]
    tenants = {n: TenantStanding(served=0, room=room) for n, room in enumerate(rooms)}

    grants = plan(workers, jobs, tenants, 0).grants

    by_worker, by_job = granted(grants, "worker_id"), granted(grants, "job_id")
    by_tenant = [sum(by_job[j.id] for j in jobs if j.tenant_id == n) for n in tenants]
    assert all(jobs[g.job_id].revision_id == workers[g.worker_id].revision_id for g in grants)
    assert all(by_worker[w.id] <= max(0, w.window - w.leased) for w in workers)
    assert all(by_job[j.id] <= j.queued for j in jobs)
    assert all(room is None or n <= max(0, room) for n, room in zip(by_tenant, rooms, strict=True))
    free = {w.revision_id for w in workers if w.leased + by_worker[w.id] < w.window}
    for j in jobs:
        limited = rooms[j.tenant_id] is not None and by_tenant[j.tenant_id] >= rooms[j.tenant_id]
        assert by_job[j.id] == j.queued or limited or j.revision_id not in free


def test_tenants_share_tokens_by_weight_and_not_requests():
    workers = [WorkerLoad(id=n, revision_id=1, slots=4, leased=0) for n in range(20)]
    jobs = [job(1, 1), job(2, 2, request_weight=30), job(3, 3)]
    tenants = {n: TenantStanding(served=0, weight=2 if n == 3 else 1) for n in (1, 2, 3)}

    assert granted(plan(workers, jobs, tenants, 0).grants, "job_id") == {1: 36, 2: 12, 3: 72}


@pytest.mark.parametrize(
    ("funded", "available", "cap", "count", "growth"),
    [(30, 0, None, 3, 0), (10, 15, None, 2, 12), (10, 99, None, 3, 20), (10, 99, 19, 1, 0)],
)
def test_requests_are_funded_while_their_worst_cases_fit(funded, available, cap, count, growth):
    budget = Budget(
        price=Price(10**6, 10**6),
        committed=Tokens(),
        funded=funded,
        available=available,
        worst_cost=30,
        cap=cap,
    )
    funding = fund(budget, [Tokens(5, 5)] * 3)

    assert (funding.count, funding.growth) == (count, growth)


@given(st.integers(0, 10**7))
def test_a_duration_reads_back_as_written(seconds):
    duration = timedelta(seconds=seconds)

    assert parse_duration(format_duration(duration)) == duration


@pytest.mark.parametrize("text", ["", "24", "h", "-1h", "1w", "1e9s", "9" * 30 + "d"])
def test_what_is_not_a_duration_is_refused(text):
    with pytest.raises(DomainError):
        parse_duration(text)
