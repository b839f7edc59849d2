from datetime import timedelta

import pytest
from django.core.management import CommandError, call_command
from django.urls import reverse

from inferenceflow.operations.renting import service
from inferenceflow.operations.renting.supervision import supervise
from providers.models import Finding, Instance
from scheduling.models import Host
from tests.providers.stand_ins.runpod import problem

State, Kind = Instance.State, Finding.Kind


def run_watchdog(instance=None):
    kinds = [finding.kind for finding in supervise()]
    if instance:
        instance.refresh_from_db()
    return kinds


@pytest.fixture
def long_limits(settings):
    settings.RENTAL_START_SECONDS = settings.RENTAL_IDLE_SECONDS = 10**6


def test_a_pod_is_deleted_at_its_time_even_once_renting_is_off(
    rent, runpod, wait, long_limits, settings
):
    instance = rent()
    settings.PROVISIONING_ENABLED = False
    wait(minutes=119)
    assert run_watchdog() == []

    wait(minutes=1)
    assert run_watchdog(instance) == [Kind.DELETED]
    assert (instance.state, instance.end_reason) == (State.GONE, "Its time was up.")
    assert (runpod.pods, Host.objects.count()) == ({}, 0)


def test_the_budget_is_spent_at_the_pods_real_rate(rent, runpod, wait, long_limits):
    instance = rent(budget_micro_usd=500_000)
    wait(minutes=31)
    assert run_watchdog() == []

    runpod.pods[instance.provider_id]["cost"] = 0.99
    run_watchdog(instance)
    assert (instance.end_reason, runpod.pods) == ("Its budget was spent.", {})


def test_a_cold_start_is_waited_for_but_not_for_ever(rent, runpod, wait):
    instance = rent()
    wait(minutes=19)
    assert run_watchdog() == []
    wait(minutes=1)
    run_watchdog(instance)
    assert (instance.end_reason, runpod.pods) == ("Its worker never became ready.", {})


def test_work_resets_the_idle_limit(rent, runpod, wait, harness, customer, settings):
    settings.WORKER_SILENT_SECONDS = 10**6
    instance = rent()
    worker = harness.start_worker(instance.name)
    wait(minutes=14)
    harness.submit(customer, 3)
    harness.run(worker)  # Begins and ends between two patrols.
    wait(minutes=14)
    assert run_watchdog() == []

    harness.submit(customer, 3)
    harness.dispatch()
    wait(minutes=14)
    assert run_watchdog() == []  # It holds a lease.

    harness.run(worker)
    wait(minutes=15)
    run_watchdog(instance)
    assert (instance.end_reason, runpod.pods) == ("It was idle too long.", {})


@pytest.mark.parametrize(
    ("change", "reason"),
    [({"status": "ERROR"}, "failed"), ({"gpu": {"id": "NVIDIA L4", "count": 1}}, "other hardware")],
)
def test_a_failed_or_substituted_pod_is_deleted_at_once(rent, runpod, change, reason):
    instance = rent()
    runpod.pods[instance.provider_id] |= change
    run_watchdog(instance)
    assert reason in instance.end_reason
    assert runpod.pods == {}


def test_a_pod_that_only_shares_our_prefix_is_reported_once_and_left(rent, runpod, wait):
    runpod.add_pod("inferenceflow-0123456789abcdef")
    runpod.add_pod("a-notebook")
    for _ in range(2):
        wait(days=1)
        assert run_watchdog() == [Kind.STRANGER]
    assert (runpod.writes, Finding.objects.count()) == ([], 1)


def test_a_pod_being_created_is_left_alone_and_one_that_comes_late_is_deleted(rent, runpod, wait):
    runpod.freeze_list()
    runpod.fail("POST", "/pods", "drop", after=True)
    instance = rent()
    wait(minutes=9)
    assert (run_watchdog(instance), instance.state) == ([], State.CREATING)

    wait(minutes=1)
    assert (run_watchdog(instance), instance.state) == ([Kind.NEVER_CREATED], State.NEVER_CREATED)

    runpod.stale_list = None
    assert (run_watchdog(instance), instance.state, runpod.pods) == ([Kind.DELETED], State.GONE, {})


def test_a_pod_is_deleted_though_no_read_works_but_is_not_called_gone(rent, runpod, wait):
    instance = rent()
    runpod.fail("GET", "/pods*", 503, times=1000)
    wait(hours=3)
    with pytest.raises(CommandError, match="could not account"):
        call_command("watchdog")
    instance.refresh_from_db()
    assert (instance.state, runpod.pods, Host.objects.count()) == (State.DELETING, {}, 0)


def test_a_pod_deleted_from_elsewhere_stops_counting(rent, runpod, wait):
    instance = rent()
    runpod.pods.clear()
    wait(minutes=11)
    assert (run_watchdog(instance), instance.state) == ([Kind.VANISHED], State.GONE)


def test_one_404_does_not_end_a_pod_that_is_still_listed(rent, runpod, wait):
    instance = rent()
    wait(minutes=11)
    runpod.fail("GET", f"/pods/{instance.provider_id}", problem(404, "inaccessible"))
    assert (run_watchdog(instance), instance.state) == ([], State.ACTIVE)


def test_a_page_of_pods_that_is_too_large_is_asked_for_smaller(rent, runpod):
    instance = rent()
    runpod.fail("GET", "/pods", problem(413, "too large"), times=2)
    assert run_watchdog(instance) == []


def test_a_release_that_was_interrupted_is_finished(rent, runpod, wait, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    instance = rent()
    monkeypatch.setattr(service, "_drain", interrupt)
    with pytest.raises(KeyboardInterrupt):
        service.release(instance, drain=timedelta(minutes=2))
    assert run_watchdog() == []
    wait(minutes=2)
    assert (run_watchdog(), runpod.pods) == ([Kind.DELETED], {})


def test_a_missing_key_is_reported_while_something_is_rented(rent, settings):
    rent()
    settings.RUNPOD_API_KEY = ""
    assert set(run_watchdog()) == {Kind.UNREACHABLE, Kind.UNCONFIRMED}


def test_the_admin_shows_instances_and_findings_and_changes_neither(rent, wait, admin_client):
    instance = rent()
    wait(hours=3)
    run_watchdog()
    for row in (instance, Finding.objects.get()):
        page = f"admin:providers_{row._meta.model_name}"
        for url in (reverse(f"{page}_changelist"), reverse(f"{page}_change", args=[row.pk])):
            assert "Its time was up." in admin_client.get(url).text
        for action in ("change", "delete"):
            assert admin_client.post(reverse(f"{page}_{action}", args=[row.pk])).status_code == 403
