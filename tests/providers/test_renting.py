import contextlib
import json
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
import redis
from django.db import connection

from billing.errors import DomainError
from inferenceflow.operations.renting import service, tasks
from providers import rentals
from providers.models import Instance
from scheduling.models import Host, Worker
from tests.providers.stand_ins.server import Reply

State = Instance.State


def test_a_pod_gets_a_confined_redis_user_and_no_port_or_other_secret(rent, runpod, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_private")
    instance = rent(worker_arguments=["--slots", "4"])

    (pod,) = runpod.pods.values()
    assert (instance.state, instance.provider_id) == (State.ACTIVE, pod["id"])
    assert (pod["name"], pod["cloud"], pod["ports"]) == (instance.name, "COMMUNITY", [])
    assert pod["cmd"][:5] == ["worker", "--model", "tiny", "--name", instance.name]
    assert pod["cmd"][-2:] == ["--slots", "4"]
    assert list(pod["env"]) == ["WORKER_REDIS_URL"]
    assert "hf_private" not in json.dumps(pod)
    with redis.Redis.from_url(pod["env"]["WORKER_REDIS_URL"]) as host:
        assert host.ping()
        with pytest.raises(redis.exceptions.NoPermissionError):
            host.keys()
        service.release(instance)
        with pytest.raises(redis.AuthenticationError):
            host.ping()
    assert (instance.state, runpod.pods) == (State.GONE, {})


def test_offers_and_pods_ask_for_cuda_13_and_a_private_image_gets_its_credential(rent, runpod):
    service.release(rent())
    rent(registry="credential-1")

    catalogs = [call for call in runpod.calls if call.path == "/catalog/gpus"]
    assert {call.query["minCudaVersion"] for call in catalogs} == {"13.0"}
    assert [(pod["gpu"]["minCudaVersion"], pod.get("registry")) for pod in runpod.created] == [
        ("13.0", None),
        ("13.0", "credential-1"),
    ]


def test_spend_counts_the_disk_over_the_whole_uptime(rent):
    instance = rent()
    later = instance.created_at + timedelta(hours=2)
    assert instance.spend_micro_usd(later) == 2 * (370_000 + 11_112)  # 80 GB at 0.10 a month.


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"duration": timedelta(hours=5)}, "MAX_RENTAL_HOURS"),
        ({"duration": timedelta(0)}, "above 0"),
        ({"budget_micro_usd": 10_000_001}, "MAX_RENTAL_SPEND_USD"),
        ({"offer_id": "vast:7100042"}, "read-only"),
        ({"offer_id": "runpod:community:nothing"}, "no offer"),
        ({"image": ""}, "image"),
        ({"disk_gb": 0}, "disk"),
    ],
)
def test_bad_terms_are_refused_before_any_write(rent, runpod, changes, cause):
    with pytest.raises(DomainError, match=cause):
        rent(**changes)
    assert (runpod.writes, Instance.objects.count()) == ([], 0)


def test_nothing_is_asked_while_renting_is_off(rent, runpod, settings):
    settings.PROVISIONING_ENABLED = False
    with pytest.raises(DomainError, match="PROVISIONING_ENABLED"):
        rent()
    assert runpod.calls == []


def test_a_sold_out_gpu_is_not_replaced_by_another(rent, runpod):
    runpod.stock["COMMUNITY"] = "NONE"
    with pytest.raises(DomainError, match="not in stock"):
        rent()
    assert runpod.writes == []


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        ("redis://127.0.0.1:6379/0", "local"),
        ("rediss://10.0.0.7:6379/0", "local"),
        ("rediss://redis:6379/0", "local"),
        ("unix:///run/redis.sock", "local"),
        ("redis://queue.example.com:6379/0", "TLS"),
    ],
)
def test_a_redis_unfit_for_a_real_pod_stops_the_rental(
    rent, runpod, settings, monkeypatch, url, cause
):
    monkeypatch.setattr(service, "is_rehearsal", lambda: False)
    settings.HOST_REDIS_URL = url
    with pytest.raises(DomainError, match=cause):
        rent()
    assert runpod.calls == []
    settings.HOST_REDIS_URL = "rediss://queue.example.com:6380/0"
    assert service.redis_blocker() is None


def test_a_real_rental_needs_a_watchdog_with_the_same_key(
    rent, runpod, settings, monkeypatch, wait
):
    def assert_refused():
        with pytest.raises(DomainError, match="No watchdog"):
            rent()

    monkeypatch.setattr(service, "is_rehearsal", lambda: False)
    monkeypatch.setattr(service, "is_folder", lambda _: False)
    settings.HOST_REDIS_URL = "rediss://queue.example.com:6380/0"
    assert_refused()
    tasks.watchdog.run()
    wait(minutes=4)
    assert_refused()
    tasks.watchdog.run()
    settings.RUNPOD_API_KEY = runpod.GUARD_KEY
    assert_refused()
    settings.RUNPOD_API_KEY = runpod.KEY
    assert rent().state == State.ACTIVE


@pytest.mark.parametrize("reply", [500, 524, "drop", Reply(201, "<html>"), Reply(201, {})])
def test_an_unknown_outcome_is_resolved_by_listing_the_pods(rent, runpod, reply):
    runpod.fail("POST", "/pods", reply, after=True)
    runpod.fail("GET", "/pods", Reply(200, {"pods": []}), times=2)

    instance = rent()

    assert list(runpod.pods) == [instance.provider_id]
    assert len(runpod.writes) == 1


def test_an_unresolved_intent_keeps_its_key_and_counts_against_the_limit(rent, runpod):
    runpod.fail("POST", "/pods", 500)
    instance = rent(key="first")

    assert (instance.state, rentals.rented_gpus()) == (State.CREATING, 1)
    assert rent(key="first") == instance
    with pytest.raises(DomainError, match="MAX_RENTED_GPUS"):
        rent()
    with pytest.raises(DomainError, match="may still be running"):
        service.release(instance)
    assert len(runpod.writes) == 1


def test_a_clear_refusal_frees_the_key_and_the_redis_user(rent, runpod):
    runpod.fail("POST", "/pods", Reply(400, {"detail": "no longer any instances available"}))
    with pytest.raises(DomainError, match="sold out"):
        rent(key="first")

    assert (rentals.rented_gpus(), Host.objects.count()) == (0, 0)
    assert rent(key="first").state == State.ACTIVE


@pytest.mark.django_db(transaction=True)
def test_concurrent_rentals_do_not_exceed_the_gpu_limit(rent, runpod, monkeypatch):
    together, count = threading.Barrier(2), rentals.rented_gpus

    def count_then_linger():
        rented = count()
        with contextlib.suppress(threading.BrokenBarrierError):
            together.wait(0.5)  # Passes at once only if both got this far, with no lock.
        return rented

    def try_to_rent(_):
        with contextlib.closing(connection), contextlib.suppress(DomainError):
            rent()

    monkeypatch.setattr(rentals, "rented_gpus", count_then_linger)
    with ThreadPoolExecutor() as pool:
        list(pool.map(try_to_rent, range(2)))
    assert len(runpod.created) == 1


def test_release_lets_the_worker_finish_what_it_holds(rent, runpod, harness, customer, monkeypatch):
    instance = rent()
    worker = harness.start_worker(instance.name, slots=2)
    job = harness.submit(customer, 50)
    harness.dispatch()
    held = len(worker.take())

    def work(_):
        assert runpod.pods
        assert Worker.objects.get().paused
        worker.answer_all()
        harness.dispatch()

    monkeypatch.setattr(service, "sleep", work)
    service.release(instance)

    assert 0 < held == job.outcomes.count() < 50
    assert (instance.state, runpod.pods) == (State.GONE, {})


def test_release_trusts_a_read_and_not_the_reply_to_its_delete(rent, runpod):
    instance = rent()
    runpod.fail("DELETE", "/pods/*", Reply(204), times=4)
    with pytest.raises(DomainError, match="still shows the pod"):
        service.release(instance)
    assert (instance.state, Host.objects.count()) == (State.DELETING, 0)

    runpod.fail("DELETE", "/pods/*", 500, after=True)
    assert service.release(instance).state == State.GONE


def test_a_pod_hidden_from_a_new_key_is_not_marked_gone(rent, runpod, settings):
    instance = rent()
    with pytest.raises(DomainError, match="still shows"):
        service.attest_gone(instance)

    settings.RUNPOD_API_KEY = runpod.OTHER_ACCOUNTS_KEY
    with pytest.raises(DomainError, match="hidden rather than gone"):
        service.release(instance)
    assert instance.is_open
    service.attest_gone(instance)
    assert instance.state == State.GONE
