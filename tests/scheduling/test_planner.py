from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from scheduling.policy.planner import CapacityPlanner, Ceilings, JobDemand, PlannedWorker, Rental

HOUR = 3600
OWN, RENTED = PlannedWorker(), PlannedWorker(rented=True)
CEILINGS = Ceilings(free_gpus=8, rental_seconds=4 * HOUR, rental_micro_usd=10_000_000)
OFFER = Rental(offer_id="runpod:secure:l4", gpus=1, hourly_micro_usd=500_000)


def planner(*fleet, rental=OFFER, **ceilings):
    limits = replace(CEILINGS, **ceilings)
    return CapacityPlanner(fleet=fleet, startup_seconds=600, ceilings=limits, rental=rental)


def due(hours, *, work, **more):
    return JobDemand(due_in=hours * HOUR, worker_seconds=work * HOUR, **more)


def verdict(advice):
    return advice.action, advice.count


def test_work_adds_up_by_deadline_and_a_new_worker_loses_its_start():
    jobs = [due(1, work=0.9), due(2, work=1)]
    assert verdict(planner(OWN).advise(jobs)) == ("keep", 0)

    # Two hours short: one new worker would do, were it ready now.
    advice = planner(OWN).advise([due(2, work=2.1, promised=True), *jobs])

    assert verdict(advice) == ("add", 2)
    assert all(part in advice.reason for part in ("1 promised", "10m", OFFER.offer_id, "$0.50"))


@pytest.mark.parametrize(
    ("fleet", "backlog", "expected"),
    [
        ([], None, ("keep", 0)),
        ([OWN], [due(2, work=3.5)], ("keep", 0)),
        ([OWN], [due(0.1, work=0.15)], ("keep", 0)),  # Too soon for a new worker.
        ([OWN], [due(2, work=5)], ("add", 1)),
    ],
)
def test_a_drained_worker_is_resumed_before_any_is_added(fleet, backlog, expected):
    advice = replace(planner(*fleet), drained={"gpu-2": OWN}).advise(backlog)

    assert (verdict(advice), advice.too_late) == (expected, False)
    assert "Resume what is drained: gpu-2." in advice.reason


def test_a_drained_worker_that_is_not_needed_is_left_alone():
    advice = replace(planner(OWN), drained={"gpu-2": OWN}).advise([due(2, work=1)])

    assert advice.reason == "The present workers meet every deadline."


def test_a_starting_worker_counts_and_an_expiring_one_only_until_it_ends():
    job = [due(2, work=3.5)]

    assert verdict(planner(OWN, PlannedWorker(ready_in=300)).advise(job)) == ("keep", 0)
    assert verdict(planner(OWN, PlannedWorker(gone_in=HOUR)).advise(job)) == ("add", 1)


@pytest.mark.parametrize(
    "job",
    [
        due(0.1, work=1),
        due(-1, work=1),
        due(0.17, work=1),
        due(1, work=2, shortest_seconds=2 * HOUR),
    ],
)
def test_it_says_when_a_new_worker_would_come_too_late(job):
    advice = planner(OWN, RENTED).advise([job])

    assert (*verdict(advice), advice.too_late) == ("keep", 0, True)
    assert "too late for 1 job" in advice.reason


def test_a_job_late_anyway_does_not_hide_one_that_can_be_saved():
    advice = planner(OWN).advise([due(0.1, work=1), due(2, work=3)])

    assert (*verdict(advice), advice.too_late) == ("add", 1, True)


@pytest.mark.parametrize(
    ("ceilings", "expected", "cause"),
    [
        ({}, ("add", 1), OFFER.offer_id),
        ({"rental_seconds": HOUR}, ("add", 4), OFFER.offer_id),
        ({"rental_micro_usd": 500_000}, ("add", 4), OFFER.offer_id),
        ({"rental_seconds": HOUR, "free_gpus": 3}, ("add", 3), "needs 4 more"),
        ({"free_gpus": 0}, ("keep", 0), "GPUs allows none"),
        ({"rental": replace(OFFER, gpus=2), "free_gpus": 1}, ("keep", 0), "GPUs allows none"),
        ({"rental_micro_usd": 50_000}, ("keep", 0), "end a rental after 6m"),
        ({"rental": None}, ("add", 1), "no provider's offer"),
    ],
)
def test_the_ceilings_bound_the_advice(ceilings, expected, cause):
    advice = planner(OWN, **ceilings).advise([due(6, work=9)])

    assert verdict(advice) == expected
    assert cause in advice.reason


def test_with_no_known_speed_it_asks_only_for_a_first_worker():
    assert verdict(planner().advise(None)) == ("add", 1)
    assert verdict(planner(RENTED, RENTED).advise(None)) == ("keep", 0)


def test_rented_workers_go_when_the_rest_have_time_to_spare():
    three = planner(OWN, RENTED, RENTED)

    assert [three.advise([due(2, work=work)]).count for work in (1, 2, 3)] == [2, 1, 0]
    assert verdict(three.advise([due(2, work=1)])) == ("release", 2)
    assert verdict(planner(RENTED).advise([due(2, work=0.1)])) == ("keep", 0)


def test_idle_workers_go_after_as_long_as_a_start_takes():
    assert verdict(planner(OWN, OWN, RENTED).advise_idle(599)) == ("keep", 0)
    assert verdict(planner(OWN, OWN, RENTED).advise_idle(600)) == ("release", 2)
    assert verdict(planner(RENTED).advise_idle(600)) == ("release", 1)
    assert verdict(planner(OWN).advise_idle(600)) == ("keep", 0)


jobs = st.builds(
    JobDemand,
    due_in=st.integers(-60, 9 * HOUR),
    worker_seconds=st.integers(1, 9 * HOUR),
    promised=st.booleans(),
)


@given(st.lists(jobs, min_size=1, max_size=6), st.lists(st.sampled_from([OWN, RENTED]), max_size=4))
def test_advice_that_was_followed_is_not_taken_back(backlog, fleet):
    advice = planner(*fleet).advise(backlog)

    assert advice.action != "add" or 1 <= advice.count <= CEILINGS.free_gpus
    if advice.action == "add":
        new = [PlannedWorker(ready_in=600, gone_in=4 * HOUR, rented=True)] * advice.count
        after = planner(*fleet, *new, free_gpus=CEILINGS.free_gpus - advice.count)
        assert after.advise(backlog).action != "release"
    elif advice.action == "release":
        left = sorted(fleet, key=lambda worker: not worker.rented)[advice.count :]
        assert planner(*left).advise(backlog).action == "keep"
