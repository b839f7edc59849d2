"""The planner's inputs from the database, and where its advice is shown."""

import json
from datetime import timedelta

import msgspec
import pytest
from django.core.management import call_command
from django.utils import timezone

from billing.models import Tenant
from providers import cache
from providers.fit import ModelSize
from providers.models import CachedOffers, Instance
from providers.offers import Offer, Stock
from scheduling.forecasting.planning import refresh_recommendations
from scheduling.forecasting.speeds import learn_speeds
from scheduling.models import Recommendation, Worker, WorkerSample, WorkerStart
from scheduling.tasks import plan_capacity
from tests.factories import chat_line, make_customer, make_model

MINUTE = timedelta(minutes=1)


def advice():
    plan_capacity()
    return Recommendation.objects.get()


def start_worker(harness, *, took, name="w1"):
    """It gives each of 8 requests a token a second."""
    harness.start_worker(name)
    worker, now = Worker.objects.get(name=name), timezone.now()
    worker.starts.update(started_at=now - 60 * MINUTE - took, ready_at=now - 60 * MINUTE)
    for age in range(40):
        WorkerSample.objects.create(
            worker=worker,
            revision=worker.revision,
            engine=worker.engine,
            hardware=worker.hardware,
            generation=1,
            counter_epoch=1,
            slots=8,
            ended_at=now - 30 * MINUTE - timedelta(seconds=3 * age),
            **dict.fromkeys(["seconds", "busy_seconds", "overlap_seconds", "steps"], 3),
            **dict.fromkeys(["request_seconds", "output_tokens"], 24),
            input_tokens=4,
        )
    learn_speeds([worker])


def submit_an_hours_work(harness, customer, window):
    lines = [chat_line(f"r{n}", max_tokens=100, ignore_eos=True) for n in range(288)]
    return harness.submit(customer, lines, window=window)


@pytest.fixture
def offers(model, settings):
    settings.RUNPOD_API_KEY = "never-sent"
    revision = model.current_revision
    cache.cache_size(revision.repository, revision.revision, ModelSize.from_parameters(10**9))
    common = {"provider": "runpod", "gpu_name": "L4", "gpu_count": 1, "stock": Stock.AVAILABLE}
    catalog = [
        Offer(id=name, vram_gb=vram, hourly_micro_usd=price, **common)
        for name, vram, price in [
            ("tiny", 1, 10),
            ("fitting", 24, 400_000),
            ("costly", 80, 900_000),
        ]
    ]
    CachedOffers.objects.create(
        provider="runpod", offers=msgspec.to_builtins(catalog), fetched_at=timezone.now()
    )


def rented(**fields):
    now = timezone.now()
    numbers = {"hourly_micro_usd": 1, "storage_hourly_micro_usd": 0, "budget_micro_usd": 100}
    row = {"name": "pod", "model_name": "tiny", "gpu_count": 1, "disk_gb": 1, **numbers}
    return Instance.objects.create(**row | {"expires_at": now + 240 * MINUTE} | fields)


def test_it_counts_the_measured_start_and_rents_nothing(harness, customer, capsys):
    start_worker(harness, took=2 * MINUTE)
    submit_an_hours_work(harness, customer, "40m")

    call_command("plan", "--json")

    (row,) = json.loads(capsys.readouterr().out)
    assert (row["served_model"], row["action"], row["count"]) == ("tiny", "add", 1)
    assert (row["startup_seconds"], row["startups_measured"]) == (120, 1)
    assert not Instance.objects.exists()

    WorkerStart.objects.update(started_at=timezone.now() - 105 * MINUTE)
    assert (advice().action, advice().too_late) == ("keep", True)


def test_it_counts_the_fair_shares_of_other_tenants(harness, customer):
    start_worker(harness, took=2 * MINUTE)
    submit_an_hours_work(harness, customer, "90m")
    assert advice().action == "keep"

    submit_an_hours_work(harness, make_customer("patient"), "24h")

    assert (advice().action, advice().count) == ("add", 1)


@pytest.mark.parametrize("limit", [0, 1])
def test_it_adds_no_worker_for_a_job_that_its_tenants_limit_makes_late(harness, customer, limit):
    start_worker(harness, took=2 * MINUTE)
    Tenant.objects.update(max_concurrent_requests=limit)
    submit_an_hours_work(harness, customer, "40m")

    assert advice().action == "keep"
    assert "1 job will be late for a tenant's limit" in advice().reason


def test_it_names_the_offer_and_counts_what_is_rented(harness, customer, offers):
    start_worker(harness, took=2 * MINUTE)
    submit_an_hours_work(harness, customer, "45m")
    assert (advice().action, advice().offer_id, advice().startup_seconds) == ("add", "fitting", 720)

    rented(model_name="another")
    assert "GPUs allows none" in advice().reason

    Instance.objects.update(model_name="tiny")
    assert str(advice()) == "Keep 2 workers. The present workers meet every deadline."


def test_a_rentals_start_is_measured_from_the_order(harness, offers):
    now = timezone.now()
    rented(state="gone", created_at=now - 9 * MINUTE, ready_at=now - 2 * MINUTE)

    assert (advice().startup_seconds, advice().startups_measured) == (420, 1)


def test_two_models_are_not_promised_the_same_gpu(harness, customer):
    make_model("other")
    harness.submit(customer, 1)
    harness.submit(customer, [chat_line("a", model="other")])

    assert [each.count for each in refresh_recommendations(timezone.now())] == [1, 0]


def test_idle_workers_are_released_and_the_admin_says_so(harness, model, admin_client):
    for name in ("w1", "w2"):
        start_worker(harness, took=MINUTE, name=name)
    assert advice().action == "keep"  # The model is new.

    type(model).objects.update(created_at=timezone.now() - 90 * MINUTE)
    plan_capacity()

    page = admin_client.get("/admin/scheduling/servedmodel/").text
    assert "Release 1 worker. No job has run for 30m." in page
