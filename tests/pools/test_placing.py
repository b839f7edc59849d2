"""Pooled workers through the database and Redis: orders, forecasts, promises and failures."""

from datetime import timedelta

import pytest
from django.core.files.base import ContentFile
from django.db.models import F
from django.utils import timezone

from billing.errors import BusyError, UnavailableError
from scheduling.files.store import save_upload
from scheduling.fleet.draining import drain, drain_warnings, resume
from scheduling.forecasting.planning import refresh_recommendations
from scheduling.forecasting.pools.placing import place_workers
from scheduling.forecasting.predictions import refresh_forecasts
from scheduling.intake.quotes import quote
from scheduling.jobs.queries import waiting_reasons
from scheduling.models import Job, ModelLoad, PooledWorker, SingleRequest, Worker
from scheduling.singles import sweeping
from scheduling.singles.calls import Call
from scheduling.singles.submission import submit
from tests.api.single_calls import let_pass as let_singles_pass
from tests.factories import CHAT, jsonl
from tests.pools.conftest import LOAD_SECONDS, FakePooledWorker, lines, settle_in
from tests.scheduling.harness import fresh
from tests.scheduling.test_promises import predicted_seconds, refusal, report_speed
from workers import pool_messages
from workers.messages import WorkerState
from workers.pool_messages import PoolState


def call(customer, model, **options):
    body = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 10}
    return submit(Call(api_key=customer.key, endpoint=CHAT, model=model, body=body, **options))


def let_pass(job, seconds):
    ago = timedelta(seconds=seconds)
    times = {name: F(name) - ago for name in ("created_at", "deadline_at")}
    Job.objects.filter(pk=job.pk).update(**times)


def test_interleaved_jobs_cost_one_load_for_each_model(harness, customer, pooled):
    jobs = [harness.submit(customer, lines(3, name)) for name in ["other", "tiny"] * 3]

    for _ in range(4):
        pooled.obey()
        harness.run(pooled.child)

    assert {fresh(job).status for job in jobs} == {"completed"}
    loads = ModelLoad.objects.order_by("pk").values_list("served_model__name", "load_seconds")
    assert list(loads) == [("other", LOAD_SECONDS), ("tiny", LOAD_SECONDS)]


def test_a_swap_comes_in_time_and_the_interrupted_job_goes_on(harness, customer, measured):
    long = harness.submit(customer, lines(600, "tiny"))
    soon = harness.submit(customer, lines(10, "other"), window="10m")
    harness.dispatch()
    assert (measured.wanted(), len(measured.child.take()) > 0) == ("tiny", True)

    let_pass(soon, 350)
    assert measured.obey() == "other"
    harness.run(measured.child)
    assert measured.obey() == "tiny"
    harness.dispatch()

    assert fresh(soon).status == "completed"
    assert not long.requests.exclude(isolation_size=None).exists()
    assert measured.child.take()


def test_predictions_and_quotes_include_the_load_and_the_turns_before(harness, customer, measured):
    file = save_upload(customer.tenant, ContentFile(jsonl(lines(40, "other"))), filename="f.jsonl")
    quoted = quote(customer.tenant, file.public_id, CHAT)[0]
    first = harness.submit(customer, lines(200, "tiny"))
    second = harness.submit(customer, lines(40, "other"))
    refresh_forecasts()

    seconds = (quoted.prediction.finish_at - quoted.prediction.made_at).total_seconds()
    assert (seconds, quoted.strict_available) == (pytest.approx(LOAD_SECONDS + 40, abs=3), True)
    assert predicted_seconds(first) == pytest.approx(200, abs=5)
    for is_first in (True, False):
        assert predicted_seconds(second, is_first) == pytest.approx(240 + LOAD_SECONDS, abs=8)


def test_a_strict_job_for_an_unloaded_model_books_its_load(harness, customer, measured):
    on_other = harness.submit(customer, lines(16, "other"), window="90s", strict=True)
    assert refusal(on_other) == "deadline_unachievable"

    offered = harness.submit(
        customer, lines(16, "other"), window=on_other.counter_offer, strict=True
    )

    assert offered.status == "in_progress"
    assert measured.wanted() == "other"


def test_a_quote_offers_no_promise_in_time_that_another_model_has(harness, customer, measured):
    assert harness.submit(customer, lines(2000, "tiny"), window="1h", strict=True).hold
    content = ContentFile(jsonl(lines(600, "other")))
    file = save_upload(customer.tenant, content, filename="f.jsonl")

    quotes = quote(customer.tenant, file.public_id, CHAT)

    assert {q.completion_window: q.strict_available for q in quotes} == {"1h": False, "24h": True}


def test_the_same_window_can_be_promised_on_the_loaded_model(harness, customer, measured):
    assert harness.submit(customer, lines(16, "tiny"), window="90s", strict=True).hold


def test_a_worker_is_not_promised_to_two_models_and_keeps_its_promise(harness, customer, measured):
    kept = harness.submit(customer, lines(320, "tiny"), window="10m", strict=True)
    second = harness.submit(customer, lines(160, "other"), window="10m", strict=True)
    earlier = harness.submit(customer, lines(8, "other"), window="3m", strict=True)
    harness.submit(customer, lines(8, "other"), window="2m")

    assert kept.status == "in_progress"
    assert refusal(second) == refusal(earlier) == "deadline_unachievable"
    assert measured.wanted() == "tiny"


def test_nothing_is_promised_on_a_load_that_was_never_measured(harness, customer, measured):
    ModelLoad.objects.filter(served_model__name="other").delete()

    job = harness.submit(customer, lines(1, "other"), strict=True)

    assert refusal(job) == "estimator_uncalibrated"
    assert "takes to load" in job.errors[0]["message"]


def test_a_load_time_counts_only_for_its_hardware(harness, customer, measured):
    ModelLoad.objects.update(hardware="another GPU")

    assert refusal(harness.submit(customer, lines(1, "other"), strict=True))


def test_a_waiting_job_says_when_its_model_will_be_loaded(harness, customer, measured):
    harness.submit(customer, lines(200, "tiny"))
    job = harness.submit(customer, lines(1, "other"), window="1h")
    measured.wanted()
    assert "A worker will load it, at about 20" in waiting_reasons([job])[job.pk]

    let_pass(job, 3000)
    measured.begin_load()

    assert "one is loading it" in waiting_reasons([job])[job.pk]


def test_the_planner_adds_workers_only_if_the_pool_would_be_late(harness, customer, measured):
    def advice():
        measured.wanted()
        return {r.served_model.name: r.action for r in refresh_recommendations(timezone.now())}

    harness.submit(customer, lines(1500, "tiny"), window="30m")
    harness.submit(customer, lines(10, "other"))
    assert advice() == {"tiny": "keep", "other": "keep"}

    harness.submit(customer, lines(900, "other"), window="31m")
    assert advice() == {"tiny": "keep", "other": "add"}


def test_a_call_has_its_model_loaded_and_is_stalled_only_after_that(customer, measured):
    def status_after_a_minute():
        Job.objects.update(active_at=F("active_at") - timedelta(minutes=1))
        SingleRequest.objects.update(created_at=F("created_at") - timedelta(minutes=1))
        sweeping.sweep()
        return SingleRequest.objects.get().status

    call(customer, "other")

    assert measured.begin_load() == "other"
    assert status_after_a_minute() == "open"
    measured.child = measured.harness.start_worker("p1", "other", slots=0)
    assert status_after_a_minute() == "failed"


def test_a_call_is_refused_if_a_promise_needs_the_worker_for_longer(harness, customer, measured):
    harness.submit(customer, lines(900, "tiny"), window="25m", strict=True)

    with pytest.raises(UnavailableError, match="No worker can load other in time"):
        call(customer, "other")


def test_a_model_stays_after_a_call_that_no_plan_saw(harness, customer, measured):
    call(customer, "tiny")
    harness.run(measured.child)
    harness.submit(customer, lines(1, "other"))
    assert measured.wanted() == "tiny"

    let_singles_pass(harness, minutes=20)
    PooledWorker.objects.update(called_at=F("called_at") - timedelta(seconds=LOAD_SECONDS))

    assert measured.wanted() == "other"


@pytest.mark.parametrize(("idle_seconds", "wanted"), [(10, "other"), (600, "tiny")])
def test_a_worker_does_not_wait_for_more_calls_until_it_exits_idle(
    harness, customer, measured, idle_seconds, wanted
):
    measured.idle_seconds = idle_seconds
    measured.beat()
    call(customer, "tiny")
    harness.run(measured.child)
    harness.submit(customer, lines(1, "other"))

    assert measured.wanted() == wanted


def test_a_flex_call_never_displaces_a_job(harness, customer, measured):
    harness.submit(customer, lines(50, "tiny"))
    with pytest.raises(BusyError):
        call(customer, "other", flex=True)

    harness.run(measured.child)
    call(customer, "other", flex=True)

    assert measured.wanted() == "other"


def test_an_idle_worker_unloads_and_loads_again_for_a_job(harness, customer, measured, settings):
    settings.POOL_IDLE_SECONDS = 100
    PooledWorker.objects.update(busy_at=timezone.now() - timedelta(seconds=90))
    assert measured.obey() == "tiny"

    PooledWorker.objects.update(busy_at=timezone.now() - timedelta(seconds=101))
    assert (measured.obey(), measured.obey()) == (None, None)
    assert not ModelLoad.objects.filter(ended_at=None).exists()

    job = harness.submit(customer, lines(8, "tiny"))
    assert predicted_seconds(job) == pytest.approx(LOAD_SECONDS + 8, abs=2)
    assert measured.obey() == "tiny"


def test_a_model_that_fails_to_load_waits_while_the_others_go_on(harness, customer, measured):
    broken = harness.submit(customer, lines(1, "other"), window="1h")
    measured.fail()
    fine = harness.submit(customer, lines(1, "tiny"))

    assert measured.obey() == "tiny"
    harness.run(measured.child)
    assert (fresh(fine).status, measured.wanted()) == ("completed", "tiny")
    assert "it failed to load" in waiting_reasons([broken])[broken.pk]
    assert refusal(harness.submit(customer, lines(1, "other"), strict=True))

    worker = PooledWorker.objects.get()
    worker.failures["other"]["at"] = (timezone.now() - timedelta(seconds=16)).isoformat()
    worker.save()
    assert measured.obey() == "other"
    assert PooledWorker.objects.get().failures == {}


def test_a_load_that_hangs_is_handed_to_another_worker(harness, customer, measured):
    harness.submit(customer, lines(1, "other"), window="1h")
    measured.begin_load()
    spare = FakePooledWorker(harness, "p2")
    assert spare.obey() == "tiny"
    settle_in()

    PooledWorker.objects.filter(name="p1").update(
        loading_at=F("loading_at") - timedelta(minutes=20)
    )

    assert spare.wanted() == "other"


def test_a_lost_order_is_sent_again(harness, customer, measured):
    harness.submit(customer, lines(1, "other"))
    place_workers(timezone.now())
    harness.broker.redis.flushall()
    measured.beat()

    assert measured.take() == "other"


def test_a_restarted_worker_is_placed_anew_and_its_earlier_self_is_refused(
    harness, customer, measured
):
    harness.submit(customer, lines(1, "other"))
    again = FakePooledWorker(harness)
    assert (again.take(), again.wanted()) == (None, "other")

    measured.beat()
    measured.take()

    assert "give each its own --name" in measured.refusal.reason


def test_a_worker_with_an_unknown_model_is_refused_by_name(harness, pooled):
    mistyped = FakePooledWorker(harness, "p2", models=("tiny", "otter"))
    mistyped.take()

    assert "'otter' is not served" in mistyped.refusal.reason
    assert PooledWorker.objects.count() == 1


@pytest.mark.parametrize("report", [b"", b"{}", b"\xff", b"[" * 50_000, b" " * 100_000])
def test_a_malformed_heartbeat_is_dropped(harness, pooled, report):
    harness.broker.redis.lpush(pool_messages.reports_key("p2"), report)

    pooled.beat()

    assert PooledWorker.objects.count() == 1
    assert not harness.broker.redis.exists(pool_messages.reports_key("p2"))


def test_a_drained_worker_neither_swaps_nor_counts_until_it_is_resumed(harness, customer, measured):
    drain(Worker.objects.filter(served_model__name="other"))
    job = harness.submit(customer, lines(1, "other"))

    assert (measured.wanted(), Worker.objects.filter(paused=False).count()) == ("tiny", 0)
    assert waiting_reasons([job])[job.pk] == "No worker is ready for this model."
    assert refusal(harness.submit(customer, lines(1, "tiny"), strict=True))

    resume(Worker.objects.filter(served_model__name="tiny"))
    assert measured.wanted() == "other"


def test_draining_the_last_pooled_worker_warns_of_every_models_jobs(harness, customer, measured):
    harness.submit(customer, lines(1, "other"))
    holding = Worker.objects.filter(served_model__name="tiny")

    (warning,) = drain_warnings(holding)
    FakePooledWorker(harness, "p2")

    assert warning.startswith("Without p1, other has no ready worker")
    assert drain_warnings(holding) == []


def test_a_swap_logs_no_warning(harness, customer, measured, caplog):
    harness.submit(customer, lines(600, "tiny"))
    harness.submit(customer, lines(1, "other"), window="100s")
    assert measured.wanted() == "other"

    measured.child.beat(WorkerState.DRAINING)
    harness.dispatch()

    assert "Without p1" not in caplog.text


def test_a_stopped_worker_counts_for_nothing(harness, customer, measured):
    measured.beat(PoolState.STOPPED)

    assert not harness.submit(customer, lines(1, "other")).predictions.exists()


def test_a_worker_of_one_model_keeps_that_models_jobs_off_the_pool(harness, customer, measured):
    harness.start_worker("own", "other")
    report_speed(row=Worker.objects.get(name="own"))
    harness.submit(customer, lines(200, "tiny"))

    job = harness.submit(customer, lines(16, "other"), window="1m", strict=True)

    assert (job.status, measured.wanted()) == ("in_progress", "tiny")
    assert predicted_seconds(job) == pytest.approx(16, abs=2)
