"""Equal lines whose answer is not random run once. A line costs 11 to read, and 2 a token."""

import json

import msgspec
import pytest
from django.utils import timezone

from billing import ledger
from scheduling.dispatcher import repeats
from scheduling.forecasting.predictions import refresh_forecasts
from scheduling.forecasting.snapshot import Snapshot
from scheduling.jobs.stopping import cancel_job
from scheduling.models import PromptPrefix, RepeatedLine, Request, ServedModel
from tests.factories import chat_line, make_customer, make_embedding_model
from tests.scheduling.harness import fresh, lines_of
from workers.messages import Usage, WorkerState


def equal_lines(count, **body):
    return [chat_line(f"r{n}", **{"max_tokens": 10, "temperature": 0} | body) for n in range(count)]


def requests_run(worker):
    return sum(len(lease.requests) for lease in worker.leases)


@pytest.mark.parametrize(
    ("body", "runs"),
    [
        ({}, 1),
        ({"temperature": 1, "seed": 0}, 1),
        ({"temperature": 0.1}, 3),
        ({"temperature": None}, 3),
        ({"temperature": 1, "seed": -1}, 3),
    ],
)
def test_only_lines_that_are_not_random_run_once(harness, customer, body, runs):
    job, worker = harness.submit(customer, equal_lines(3, **body)), harness.start_worker()
    harness.run(worker)

    assert requests_run(worker) == runs
    assert (fresh(job).answered_requests, fresh(job).hold.cost_micro_usd) == (3, 3 * 31)


def test_a_repeat_has_its_own_id_and_its_input_is_cached(harness, customer):
    lines = [*equal_lines(2), chat_line("other", "Howdy", max_tokens=10, temperature=0)]
    job, worker = harness.submit(customer, lines), harness.start_worker()
    usage = {"prompt_tokens": 11, "completion_tokens_details": {"reasoning_tokens": 4}}
    for request in worker.take():
        text = json.loads(bytes(request.body))["messages"][0]["content"]
        body = {"id": f"chatcmpl-{'0' * 32}", "text": text, "usage": usage}
        worker.answer(request, body=msgspec.Raw(json.dumps(body)), usage=Usage(11, 10, 0, 4))
    harness.run(worker)

    job = fresh(job)
    first, repeat, other = (line["response"]["body"] for line in lines_of(job.output_file))
    assert [each["text"] for each in (first, repeat, other)] == ["Hello", "Hello", "Howdy"]
    assert repeat["id"].startswith("chatcmpl-")
    assert repeat["id"] != first["id"]
    assert repeat["usage"] == usage | {"prompt_tokens_details": {"cached_tokens": 11}}
    assert (job.cached_tokens, job.reasoning_tokens) == (11, 12)


def test_repeats_count_neither_as_work_nor_as_length_samples(harness, model, customer):
    distinct = [chat_line(n, f"{n}" * 94, max_tokens=1000) for n in range(9)]
    job, worker = harness.submit(customer, equal_lines(200) + distinct), harness.start_worker()
    worker.answer(min(worker.take(), key=lambda request: request.id), output_tokens=2)
    harness.dispatch()
    refresh_forecasts()

    (view,) = Snapshot.read(model.current_revision, timezone.now()).backlog.jobs
    assert (fresh(job).answered_requests, view.requests, view.mean_input) == (200, 9, 100)
    assert view.lengths.evidence == 0  # One answer is too few to go by, but 200 would not be.
    assert view.lengths.mean_bound == 1000


def test_embeddings_run_once(harness, customer, tmp_path):
    make_embedding_model(tmp_path)
    lines = [{"custom_id": n, "body": {"model": "encoder", "input": "ab"[n % 2]}} for n in range(9)]
    job = harness.submit(customer, lines, endpoint="/v1/embeddings")
    worker = harness.start_worker(model="encoder")
    harness.run(worker)

    assert (requests_run(worker), fresh(job).answered_requests) == (2, 9)


def test_jobs_share_no_answer_and_a_model_can_run_every_line(harness, customer):
    worker = harness.start_worker()
    for _ in range(2):
        harness.submit(customer, equal_lines(2))
    ServedModel.objects.update(runs_repeats_once=False)
    harness.submit(customer, equal_lines(3))
    harness.run(worker)

    assert requests_run(worker) == 1 + 1 + 3


@pytest.mark.parametrize("limit", ["MAX_REPEATS", "MAX_BYTES"])
def test_one_pass_copies_a_bounded_amount(harness, customer, monkeypatch, limit):
    monkeypatch.setattr(repeats, limit, 4 if limit == "MAX_REPEATS" else 4 * 21)
    job, worker = harness.submit(customer, equal_lines(11)), harness.start_worker()
    worker.answer_all()
    answered = []
    for _ in range(3):
        harness.dispatch()
        answered.append(fresh(job).answered_requests)

    assert answered == [5, 9, 11]


def test_the_repeats_of_a_failed_line_fail_for_free(harness, customer):
    job, worker = harness.submit(customer, equal_lines(3)), harness.start_worker()
    while worker.take():
        worker.beat(WorkerState.CRASHED)
        worker = harness.start_worker()
    harness.run(worker)

    job = fresh(job)
    assert (job.errors_by_code, job.hold.cost_micro_usd) == ({"engine_crashed": 3}, 0)
    assert [line["custom_id"] for line in lines_of(job.error_file)] == ["r0", "r1", "r2"]


def test_repeats_stop_at_the_cap(harness, customer):
    job = harness.submit(customer, equal_lines(10), max_cost_micro_usd=100)
    worker = harness.start_worker()
    for _ in range(2):
        harness.run(worker)

    job = fresh(job)
    assert (job.answered_requests, job.errors_by_code) == (3, {"max_cost_reached": 7})


def test_repeats_wait_for_credit(harness):
    customer = make_customer("thrifty", 7000)
    job, worker = harness.submit(customer, equal_lines(10, max_tokens=1000)), harness.start_worker()
    for _ in range(2):
        harness.run(worker, output_tokens=1000)
    assert (fresh(job).answered_requests, fresh(job).credit_needed_micro_usd) == (3, 2011)

    ledger.credit(customer.tenant.pk, 100_000, source="top-up")
    harness.run(worker)
    assert (fresh(job).answered_requests, requests_run(worker)) == (10, 1)


def test_a_skipped_line_is_never_the_source_of_a_repeat(harness, customer):
    lines = [chat_line("r0", "Howdy"), *equal_lines(3)]
    job = harness.submit(customer, lines, skip_invalid_lines=True)
    harness.run(harness.start_worker())

    assert (fresh(job).answered_requests, fresh(job).failed_requests) == (3, 1)


def test_a_cancel_ends_the_repeats_and_leaves_no_prompt_behind(harness, customer):
    lines = [chat_line(n, f"{'Be brief. ' * 9}{n % 2}", temperature=0) for n in range(4)]
    job = harness.submit(customer, lines)
    assert (PromptPrefix.objects.count(), RepeatedLine.objects.count()) == (1, 2)
    cancel_job(job.pk)
    harness.run_background_tasks()

    assert fresh(job).errors_by_code == {"batch_cancelled": 4}
    assert not any(table.objects.exists() for table in (Request, PromptPrefix, RepeatedLine))
