import json
from datetime import timedelta

import msgspec
import pytest

from billing import rates
from billing.pricing import Price
from scheduling.jobs.reconciliation import reconcile
from scheduling.models import Job, Lease, Request
from tests.factories import make_model
from tests.scheduling.harness import fresh, lines_of
from workers import messages
from workers.messages import Usage

INPUT_TOKENS = len("user:Hello\n")


def test_a_batch_is_answered_once_a_line_and_billed_for_its_usage(harness, customer):
    job = harness.submit(customer, 30)
    harness.run(harness.start_worker(), output_tokens=7)

    job = fresh(job)
    assert (job.status, job.answered_requests, job.error_file) == ("completed", 30, None)
    assert [line["custom_id"] for line in lines_of(job.output_file)] == [f"r{n}" for n in range(30)]
    assert job.hold.cost_micro_usd == 30 * (INPUT_TOKENS + 2 * 7)
    wallet = customer.wallet
    assert (wallet.available_micro_usd, wallet.held_micro_usd) == (10_000_000 - 750, 0)
    assert [event.kind for event in job.events.all()] == ["batch.completed"]
    assert not Request.objects.exists()
    assert not Lease.objects.exists()


def test_rounding_is_once_a_job(harness, customer):
    rates.set_rates("tiny", {timedelta(hours=24): Price(1000, 1000)})
    job = harness.submit(customer, 100)
    harness.run(harness.start_worker(slots=1), output_tokens=10)

    assert fresh(job).hold.cost_micro_usd == 3  # 2,100 tokens at 0.001 each.


def test_a_job_keeps_the_rates_it_was_admitted_with(harness, customer):
    job = harness.submit(customer, 1, window="2h")
    rates.set_rates("tiny", {timedelta(hours=1): Price(9_000_000, 9_000_000)})
    harness.run(harness.start_worker())

    assert fresh(job).hold.cost_micro_usd == 3 * INPUT_TOKENS + 6 * 10


def test_a_doubled_result_is_charged_once(harness, customer):
    job, worker = harness.submit(customer, 2), harness.start_worker()
    first, _ = worker.take()
    worker.answer(first)
    worker.answer(first)
    harness.dispatch()
    worker.answer(first)
    harness.dispatch()

    assert (fresh(job).answered_requests, fresh(job).output_tokens) == (1, 10)


def test_a_result_from_a_stale_epoch_is_dropped(harness, customer):
    job, worker = harness.submit(customer, 1), harness.start_worker()
    (stale,) = worker.take()
    worker.beat()
    harness.dispatch()
    worker.held.clear()
    worker.beat()
    harness.dispatch()
    (current,) = worker.take()
    assert (stale.epoch, current.epoch) == (1, 2)

    worker.answer(stale, output_tokens=90)
    harness.dispatch()
    assert fresh(job).answered_requests == 0
    worker.answer(current, output_tokens=4)
    harness.dispatch()
    assert fresh(job).output_tokens == 4


def test_a_result_from_a_stale_generation_is_dropped(harness, customer):
    job, old = harness.submit(customer, 1), harness.start_worker()
    new = harness.start_worker()
    (request,) = new.take()

    old.answer(request)  # Even with the current epoch.
    harness.dispatch()

    assert (new.assignment.generation, fresh(job).answered_requests) == (2, 0)


def test_a_worker_cannot_answer_what_another_holds(harness, customer):
    job, holder = harness.submit(customer, 1), harness.start_worker("holder")
    harness.start_worker("forger").answer(holder.take()[0])
    harness.dispatch()

    assert fresh(job).answered_requests == 0


def test_inflated_usage_is_billed_at_the_worst_case(harness, customer):
    job, worker = harness.submit(customer, 1), harness.start_worker()
    worker.answer(worker.take()[0], usage=Usage(10**9, 10**9, 10**9, 10**9))
    harness.dispatch()

    job = fresh(job)
    assert (job.input_tokens, job.output_tokens, job.cached_tokens) == (11, 100, 11)


def test_bad_reports_are_dropped_alone(harness, customer, monkeypatch):
    monkeypatch.setattr(messages, "MAX_REPORT_BYTES", 1000)
    job, worker = harness.submit(customer, 2), harness.start_worker()
    good, bad = worker.take()
    for body in (b"[]", b'{"a":"\xff"}', json.dumps({"a": "x" * 1000})):
        worker.send(worker.result(bad, body=msgspec.Raw(body)))
    for junk in (b"", b"not json", b'{"type":"result"}', b"[" * 900):
        worker.send(junk)
    worker.send(worker.result(bad, usage=Usage(-5, -5)))
    worker.answer(good, body=msgspec.Raw('{\n"text": "a\u2028b\\u0000"}'))
    harness.dispatch()
    assert fresh(job).answered_requests == 1

    harness.run(worker)
    assert lines_of(fresh(job).output_file)[0]["response"]["body"] == {"text": "a\u2028b\0"}


def test_a_request_that_the_engine_rejects_is_free(harness, customer):
    job, worker = harness.submit(customer, 1), harness.start_worker()
    error = messages.error_body("No.", status_code=400)
    worker.answer(worker.take()[0], status_code=400, body=msgspec.Raw(json.dumps(error)))
    harness.run(worker)

    job = fresh(job)
    assert (job.status, job.hold.cost_micro_usd, job.output_file) == ("completed", 0, None)
    assert job.errors_by_code == {"invalid_parameter": 1}
    assert lines_of(job.error_file)[0]["response"]["body"] == error


def test_a_job_keeps_its_revision_when_the_name_is_repointed(harness, customer):
    old_job, worker = harness.submit(customer, 20), harness.start_worker()
    make_model(context_length=1000)
    new_job = harness.submit(customer, 2)
    harness.run(worker)
    assert (fresh(old_job).status, fresh(new_job).answered_requests) == ("completed", 0)

    harness.run(worker)
    assert worker.dismissal.restart
    worker = harness.start_worker()
    harness.run(worker)
    assert (worker.assignment.model.context_length, fresh(new_job).status) == (1000, "completed")


@pytest.mark.parametrize("field", ["output_tokens", "output_rate"])
def test_reconciliation_notices_usage_that_was_not_charged(harness, customer, field):
    job = harness.submit(customer, 1)
    harness.run(harness.start_worker())
    row, before = Job.objects.filter(pk=job.pk), getattr(fresh(job), field)

    row.update(**{field: before * 2})
    assert any(job.public_id in mismatch for mismatch in reconcile())
    row.update(**{field: before})
