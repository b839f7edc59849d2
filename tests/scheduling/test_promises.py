"""Predictions, promises and quotes, through the database.

The worker has shown that it makes 100 tokens a second in batches of 8. A line's limit is 100
tokens, so with no history each line is one second of work.
"""

from datetime import timedelta
from types import SimpleNamespace

import pytest
from django.core.files.base import ContentFile
from django.db.models import F
from django.utils import timezone

from billing.errors import DomainError
from scheduling import background
from scheduling.files.store import save_upload
from scheduling.forecasting.predictions import refresh_forecasts
from scheduling.intake import sampling
from scheduling.intake.quotes import quote
from scheduling.models import Job, Prediction, SpeedFit, Worker, WorkerSample
from scheduling.policy.durations import parse_duration
from tests.factories import CHAT, chat_line, jsonl, make_customer
from tests.scheduling.harness import fresh
from workers.messages import Priority, Telemetry


def report_speed(samples=10, row=None, **changes):
    row = row or Worker.objects.get()
    fields = {
        "worker": row,
        "revision": row.revision,
        "engine": row.engine,
        "hardware": row.hardware,
    }
    for number in range(samples):
        batch = 8 if number % 2 else 1
        seconds = 50 * (0.04 + 0.005 * batch)
        WorkerSample.objects.create(
            **fields | {"ended_at": timezone.now()} | changes,
            **{"generation": 1, "counter_epoch": 1, "slots": 8, "seconds": seconds},
            **{
                "busy_seconds": seconds,
                "steps": 50,
                "input_tokens": 0,
                "output_tokens": 50 * batch,
            },
        )


@pytest.fixture
def worker(harness, settings):
    settings.SCHEDULER_V2_ENABLED = settings.ESTIMATOR_CALIBRATED = True
    settings.WORKER_SILENT_SECONDS = 600
    return harness.start_worker(slots=8)


def predicted_seconds(job, is_first=True):
    prediction = job.predictions.get(is_first=is_first)
    return (prediction.finish_at - prediction.made_at).total_seconds()


def refusal(job):
    assert (job.status, job.hold) == ("failed", None)
    return job.errors[0]["code"]


def test_a_job_is_predicted_with_its_provenance(harness, customer, worker):
    assert not harness.submit(make_customer("early"), 1).predictions.exists()
    harness.run(worker)
    report_speed()

    job = harness.submit(customer, 80)

    prediction = job.predictions.get(is_first=True)
    assert predicted_seconds(job) == pytest.approx(80, abs=1)
    assert prediction.calibrated
    assert prediction.source == "speed of simulated on test; output lengths from limits"
    assert prediction.provenance["speeds"][0]["samples"] == 10


def test_a_refresh_learns_from_the_jobs_own_answers_and_keeps_the_first(harness, customer, worker):
    report_speed()
    job = harness.submit(customer, 400)
    for _ in range(10):
        harness.dispatch()
        worker.answer_all(output_tokens=10)
    harness.dispatch()
    refresh_forecasts()

    assert predicted_seconds(job) == pytest.approx(400, abs=1)
    assert predicted_seconds(job, is_first=False) == pytest.approx(28, abs=1)


def test_history_is_the_tenants_own(harness, customer, worker):
    report_speed()
    harness.submit(customer, 120)
    harness.run(worker, output_tokens=10)

    assert harness.submit(customer, 8).lengths["mean"] == 10
    assert harness.submit(make_customer("other"), 8).lengths["mean"] == 100


@pytest.fixture
def long_bursts(monkeypatch):
    monkeypatch.setattr(background, "MAX_BURST_WAIT", timedelta(minutes=10))


def test_jobs_that_come_together_are_predicted_together(harness, customer, worker, long_bursts):
    report_speed()
    first = harness.submit(customer, 80, admit=False)
    for _ in range(20):
        harness.submit(customer, 2, window="6h", admit=False)

    harness.run_background_tasks()

    assert predicted_seconds(first) == pytest.approx(120, abs=1)
    others = Prediction.objects.filter(is_first=True).values_list("provenance__other_jobs")
    assert max(others) == (20,)


def test_a_small_job_waits_a_moment_for_its_tenants_next(
    harness, customer, worker, long_bursts, settings, monkeypatch
):
    report_speed()
    settings.BURST_WAIT_SECONDS = 600

    def send_the_next(_):
        settings.BURST_WAIT_SECONDS = 0
        harness.submit(customer, 40, window="6h", admit=False)

    monkeypatch.setattr(background, "time", SimpleNamespace(sleep=send_the_next))

    assert predicted_seconds(harness.submit(customer, 80)) == pytest.approx(120, abs=1)


@pytest.mark.parametrize(("window", "waited"), [("24h", 6), ("1m", 2)])
def test_a_job_that_can_wait_no_longer_is_admitted_alone(
    harness, customer, worker, window, waited, monkeypatch
):
    monkeypatch.setattr(background, "MAX_GROUP", 1)  # So that the second is still unread.
    report_speed()
    first = harness.submit(customer, 1, window=window, admit=False)
    Job.objects.update(created_at=first.created_at - timedelta(seconds=waited))
    second = harness.submit(customer, 1, admit=False)

    background.run_inline(customer.tenant.pk, large=False)

    assert (fresh(first).status, fresh(second).status) == ("in_progress", "validating")
    prediction = first.predictions.get(is_first=True)
    assert (prediction.finish_by - prediction.made_at).total_seconds() == pytest.approx(
        4.8 + 0.3 * 5.8, abs=0.01
    )


def test_a_prediction_counts_on_the_kv_limited_concurrency(harness, customer, worker, long_bursts):
    report_speed()
    Worker.objects.update(kv_limited_concurrency=32)
    short = harness.submit(customer, [chat_line("short", max_tokens=10)], admit=False)
    harness.submit(customer, 31)

    assert predicted_seconds(short) == pytest.approx(10 * 32 / 100, abs=0.5)


def test_once_jobs_keep_coming_a_prediction_counts_on_more(harness, customer, worker):
    report_speed()
    other = make_customer("other")
    for _ in range(2):
        harness.submit(other, 8)
        harness.run(worker)
    Job.objects.update(created_at=F("created_at") - timedelta(seconds=1))
    Job.objects.update(completed_at=F("in_progress_at") + timedelta(seconds=1))

    prediction = harness.submit(customer, 80).predictions.get(is_first=True)

    # The second came a second or two after the first, and was 8 seconds of work at its limits.
    assert 80.3 < predicted_seconds(prediction.job) <= 88.3
    assert prediction.contention_delay > 0


def test_a_prediction_counts_on_the_cache_hits_that_validation_saw(harness, customer, worker):
    lines = [chat_line(f"r{n}", "x" * 300 + f"{n:100}", max_tokens=1) for n in range(50)]

    job = harness.submit(customer, lines)

    assert job.shared_input_share == pytest.approx(0.95, abs=0.04)
    assert harness.submit(customer, 50).shared_input_share == 0


def test_a_promise_books_the_time_to_write_its_results(harness, customer, worker, settings):
    report_speed()
    settings.RESULT_BYTES_PER_SECOND = 1000

    def offer(**body):
        lines = [chat_line(f"r{n}", max_tokens=100, **body) for n in range(20)]
        job = harness.submit(customer, lines, window="10s", strict=True)
        return parse_duration(job.counter_offer).total_seconds()

    # Each of the 2,000 tokens then takes 100 bytes more.
    assert offer(logprobs=True) - offer() == pytest.approx(1.03 * 200, abs=5)


def test_late_predictions_widen_the_next_bound(harness, customer, worker):
    report_speed()
    for name in ("one", "another"):
        harness.submit(make_customer(name), 8)
        harness.run(worker)
    Job.objects.update(completed_at=timezone.now() + timedelta(seconds=36))

    prediction = harness.submit(customer, 80).predictions.get(is_first=True)

    assert (prediction.finish_by - prediction.made_at).total_seconds() > 3.5 * 80


def test_one_tenants_surprising_answers_widen_only_its_own_bounds(harness, customer, worker):
    erratic = make_customer("erratic")
    harness.submit(erratic, 120)
    harness.run(worker, output_tokens=10)
    report_speed()
    for _ in range(2):
        harness.submit(erratic, 8)
        harness.run(worker, output_tokens=100)
    Job.objects.update(completed_at=timezone.now() + timedelta(seconds=36))
    Job.objects.update(created_at=F("created_at") - timedelta(hours=1))  # So there is no load.

    def bound_over_median(sender):
        prediction = harness.submit(sender, 80).predictions.get(is_first=True)
        made_at = prediction.made_at
        return (prediction.finish_by - made_at) / (prediction.finish_at - made_at)

    assert bound_over_median(customer) < 1.5
    assert bound_over_median(erratic) > 3


def test_a_limit_of_one_request_is_predicted_and_promised_with_its_round_trips(
    harness, customer, worker
):
    report_speed()
    customer.tenant.max_concurrent_requests = 1
    customer.tenant.save()
    lines = [chat_line(f"r{n}", max_tokens=1) for n in range(600)]

    refused = harness.submit(customer, lines, window="90s", strict=True)

    # Each takes a step, of 0.045 seconds alone and 0.08 in a full engine, and a round trip.
    assert parse_duration(refused.counter_offer).total_seconds() > 600 * (0.08 + 2 * 0.05)
    assert predicted_seconds(harness.submit(customer, lines)) == pytest.approx(57, abs=1)


def test_a_job_that_outlasted_a_restart_does_not_widen_the_bound(harness, customer, worker):
    report_speed()
    paused = harness.submit(make_customer("other"), 8)
    harness.run(harness.start_worker(slots=8))
    Job.objects.filter(pk=paused.pk).update(completed_at=timezone.now() + timedelta(hours=1))

    prediction = harness.submit(customer, 80).predictions.get(is_first=True)

    assert (prediction.finish_by - prediction.made_at).total_seconds() < 1.5 * 80


@pytest.mark.parametrize("forced", [{"ignore_eos": True}, {"min_tokens": 100}])
def test_forced_lengths_neither_learn_from_history_nor_enter_it(harness, customer, worker, forced):
    harness.submit(customer, 120)
    harness.run(worker, output_tokens=10)

    job = harness.submit(customer, [chat_line("a", max_tokens=100, **forced)])
    harness.run(worker, output_tokens=100)

    assert (job.lengths["mean_bound"], harness.submit(customer, 8).lengths["mean"]) == (100, 10)


def test_a_promise_holds_its_worst_case_and_is_dispatched_first(harness, customer, worker):
    report_speed()
    harness.submit(make_customer("other"), 100)
    job = harness.submit(customer, [chat_line("a", max_tokens=1000)], strict=True)
    harness.dispatch()
    worker.take()

    assert job.hold.held_micro_usd == 2011
    assert (worker.leases[0].job, worker.leases[0].priority) == (job.public_id, Priority.PROMISE)


def test_a_promise_with_answers_far_longer_than_booked_yields_to_an_older_one(
    harness, customer, worker
):
    harness.submit(customer, 120)
    harness.run(worker, output_tokens=10)
    report_speed()
    surprising = harness.submit(customer, 100, window="100s", strict=True)
    harness.dispatch()
    honest = harness.submit(make_customer("other"), 50, window="110s", strict=True)
    assert (surprising.status, honest.status) == ("in_progress", "in_progress")

    worker.answer_all(output_tokens=100)
    harness.dispatch()
    refresh_forecasts()
    worker.answer_all(output_tokens=100)
    harness.dispatch()
    worker.take()

    assert worker.leases[-1].job == honest.public_id


def test_a_refusal_costs_nothing_and_its_counter_offer_is_accepted(harness, customer, worker):
    report_speed()
    assert harness.submit(customer, 40, window="90s", strict=True).status == "in_progress"
    before = customer.wallet.available_micro_usd

    refused = harness.submit(customer, 40, window="90s", strict=True)

    assert refusal(refused) == "deadline_unachievable"
    assert customer.wallet.available_micro_usd == before
    assert 124 <= parse_duration(refused.counter_offer).total_seconds() <= 140
    again = harness.submit(customer, 40, window=refused.counter_offer, strict=True)
    assert again.status == "in_progress"


@pytest.mark.parametrize(
    "samples",
    [
        {"samples": 0},
        {"samples": 2},
        {"hardware": "another GPU"},
        {"engine": "vllm"},
        {"ended_at": timezone.now() - timedelta(days=8)},
    ],
)
def test_a_promise_needs_enough_recent_samples_from_the_same_kind_of_worker(
    harness, customer, worker, samples
):
    report_speed(**samples)

    assert refusal(harness.submit(customer, 1, strict=True)) == "estimator_uncalibrated"


@pytest.mark.parametrize("switch", ["SCHEDULER_V2_ENABLED", "ESTIMATOR_CALIBRATED"])
def test_a_promise_needs_both_switches(harness, customer, worker, settings, switch):
    report_speed()
    setattr(settings, switch, False)

    assert refusal(harness.submit(customer, 1, strict=True)) == "estimator_uncalibrated"


def test_a_promise_needs_a_ready_worker_and_room_under_its_cap(harness, customer, worker):
    report_speed()
    capped = harness.submit(customer, 1, strict=True, max_cost_micro_usd=210)
    Worker.objects.update(paused=True)
    stranded = harness.submit(customer, 1, strict=True)

    assert refusal(capped) == "insufficient_credit"
    assert (refusal(stranded), stranded.counter_offer) == ("deadline_unachievable", "")


def test_a_promise_keeps_its_share_with_the_switches_off(harness, customer, worker, settings):
    report_speed()
    harness.submit(make_customer("other"), 500, window="1h")
    job = harness.submit(customer, 500, strict=True)
    settings.SCHEDULER_V2_ENABLED = settings.ESTIMATOR_CALIBRATED = False
    for _ in range(10):
        harness.dispatch()
        worker.answer_all()
    harness.dispatch()

    assert fresh(job).answered_requests == pytest.approx(0.7 * 120, abs=2)
    assert SpeedFit.objects.exists()


def upload(customer, lines):
    return save_upload(customer.tenant, ContentFile(jsonl(lines)), filename="f").public_id


def test_a_quote_gives_each_tier_and_holds_nothing(harness, customer, worker):
    report_speed()
    file_id = upload(customer, [chat_line(f"r{n}", max_tokens=1000) for n in range(400)])

    hour, day = quote(customer.tenant, file_id, CHAT)

    assert (hour.completion_window, day.completion_window) == ("1h", "24h")
    assert (day.likely_cost_micro_usd, day.worst_cost_micro_usd) == (400 * 523, 400 * 2011)
    assert hour.worst_cost_micro_usd == 3 * day.worst_cost_micro_usd
    assert (hour.strict_available, day.strict_available) == (False, True)
    assert (day.prediction.finish_at - timezone.now()).total_seconds() == pytest.approx(
        4000, abs=30
    )
    poor = make_customer("poor", 210)
    file_id = upload(poor, [chat_line("a", max_tokens=100)])
    assert not quote(poor.tenant, file_id, CHAT)[1].strict_available
    assert (customer.wallet.held_micro_usd, Job.objects.count()) == (0, 0)


@pytest.mark.parametrize("read", [10**9, 300_000])
def test_a_quote_of_a_large_file_is_close(harness, customer, monkeypatch, read):
    monkeypatch.setattr(sampling, "_READ_CHARACTERS", read)
    lines = [chat_line(f"r{n:05}", "x" * (n % 200), max_tokens=1) for n in range(5000)]

    _, day = quote(customer.tenant, upload(customer, lines), CHAT)

    assert day.worst_cost_micro_usd == pytest.approx(5000 * (6 + 99.5 + 2), rel=0.1)
    assert (day.prediction, day.strict_available) == (None, False)


@pytest.mark.parametrize(
    ("lines", "cause"),
    [
        (["a,b"], "Line 1: .*CSV"),
        ([], "no requests"),
        ([chat_line("a", model="gpt")], "served models are: tiny"),
        ([chat_line("a", n=0)], "`n`"),
    ],
)
def test_a_file_that_cannot_be_quoted_says_why(harness, customer, lines, cause):
    with pytest.raises(DomainError, match=cause):
        quote(customer.tenant, upload(customer, lines), CHAT)


def test_promises_count_on_no_worker_that_gives_way_to_live_traffic(harness, customer, worker):
    report_speed()
    shared = harness.start_worker("shared", slots=64, telemetry=Telemetry(usable_slots=8))
    assert shared.take() == []
    assert shared.assignment.slots == 8

    assert refusal(harness.submit(customer, 80, window="100s", strict=True))
    assert predicted_seconds(harness.submit(customer, 80)) < 60

    worker.beat("stopped")
    harness.dispatch()
    refused = harness.submit(customer, 1, strict=True)
    assert refusal(refused) == "deadline_unachievable"
    assert "gives way to other traffic" in refused.errors[0]["message"]
