"""Background responses, through the SDK in strict validation."""

import io
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import openai
import pytest
from django.core.management import call_command
from django.db import connection
from django.test.utils import CaptureQueriesContext
from django.utils import timezone

from billing.models import Hold, Posting
from inferenceflow.models import Delivery, WebhookEndpoint
from inferenceflow.webhooks import outbox
from inferenceflow.webhooks.endpoints import EVENT_TYPES
from scheduling.jobs.reconciliation import reconcile
from scheduling.models import Job, Outcome, SingleRequest
from scheduling.singles.calls import Call
from scheduling.singles.submission import submit
from tests.api.calls import create_batch, error_of
from tests.api.single_calls import (
    CHEAPEST_COST,
    RESPONSE,
    SOONEST_COST,
    answer_all,
    let_pass,
    response,
    spent,
)
from tests.factories import make_customer


@pytest.fixture
def worker(customer, harness):
    return harness.start_worker()


def create(sdk, window=None, **options):
    extra = {"background_options": {"completion_window": window}} if window else {}
    return sdk.responses.create(**RESPONSE, background=True, extra_body=extra, **options)


def queue(customer, window=timedelta(hours=8)):
    body = {"input": "Hello", "max_output_tokens": 100}
    asked = {"endpoint": "/v1/responses", "model": "tiny", "body": body, "window": window}
    return submit(Call(api_key=customer.key, background=True, **asked))


@pytest.mark.parametrize(
    ("options", "hours", "cost"),
    [
        ({}, 1, SOONEST_COST),
        ({"window": "soonest"}, 1, SOONEST_COST),
        ({"window": "8h"}, 8, SOONEST_COST),
        ({"window": "2d"}, 48, CHEAPEST_COST),
        ({"service_tier": "flex"}, 24, CHEAPEST_COST),
    ],
)
def test_it_is_queued_then_answered_at_its_tiers_rate(sdk, harness, customer, options, hours, cost):
    made = create(sdk, metadata={"row": "1"}, **options)
    assert (made.status, made.background, made.metadata) == ("queued", True, {"row": "1"})
    assert sdk.responses.retrieve(made.id) == made

    worker = harness.start_worker()
    assert sdk.responses.retrieve(made.id).status == "in_progress"
    answer_all(harness, worker, response())

    ended = sdk.responses.retrieve(made.id)
    assert (ended.id, ended.status, ended.output_text) == (made.id, "completed", "Hi there")
    assert ended.inferenceflow == {"deadline_at": made.created_at + 3600 * hours, "repriced": False}
    assert spent(customer) == cost


@pytest.mark.parametrize(
    ("window", "changes", "param"),
    [
        ("8d", {}, "background_options.completion_window"),
        ("2h", {"background": False}, "background_options"),
        ("2h", {"service_tier": "flex"}, "service_tier"),
        ("2h", {"previous_response_id": "resp_1"}, "previous_response_id"),
    ],
)
def test_bad_options_are_refused_by_name(http, model, window, changes, param):
    options = {"background": True, "background_options": {"completion_window": window}}

    refused = http.post("/responses", json=RESPONSE | options | changes)

    assert error_of(refused, 400)["param"] == param


def test_only_the_late_one_of_a_job_is_repriced(sdk, http, harness, customer, worker):
    late, on_time = create(sdk), create(sdk)
    SingleRequest.objects.filter(public_id=late.id).update(deadline_at=timezone.now())

    answer_all(harness, worker, response())

    repriced = [sdk.responses.retrieve(r.id).inferenceflow["repriced"] for r in (late, on_time)]
    assert (repriced, Job.objects.count()) == ([True, False], 1)
    cost = SOONEST_COST + CHEAPEST_COST
    assert spent(customer) == http.get("/usage").json()["data"][0]["cost_micro_usd"] == cost
    call_command("statement", f"--month={timezone.now():%Y-%m}", stdout=(text := io.StringIO()))
    assert ",single requests,2,10,20,0.000150,0.000050,0.000100" in text.getvalue()
    Job.objects.update(late_output_tokens=20)
    assert "refunded too little" in reconcile()[0]
    Job.objects.update(late_output_tokens=10)


def test_each_ending_has_its_status_and_webhook(sdk, harness, customer, worker):
    WebhookEndpoint.objects.create(tenant=customer.tenant, event_types=EVENT_TYPES)
    ids = []
    for body, status_code in [
        (response(), 200),
        (response(finish_reason="length"), 200),
        ({"error": {"message": "No."}}, 400),
    ]:
        ids.append(create(sdk).id)
        answer_all(harness, worker, body, status_code=status_code)
    ids += [sdk.responses.cancel(create(sdk).id).id, create(sdk).id]
    let_pass(harness, hours=25)
    let_pass(harness, seconds=10)
    outbox.relay_events()

    ends = ["completed", "incomplete", "failed", "cancelled", "failed"]
    found = [sdk.responses.cancel(each) for each in ids]
    assert [each.status for each in found] == ends
    assert (found[2].error.message, found[4].error.code) == ("No.", "server_error")
    sent = Delivery.objects.order_by("pk").values_list("batch_id", "event_type")
    assert list(sent) == [(each, f"response.{end}") for each, end in zip(ids, ends, strict=True)]
    assert spent(customer) == 2 * SOONEST_COST
    assert not Hold.objects.filter(closed_at=None).exists()


def test_deleting_or_retention_removes_the_answer_and_keeps_the_bill(
    sdk, harness, customer, worker
):
    deleted, unstored, stored = create(sdk), create(sdk, store=False), create(sdk)
    answer_all(harness, worker, response())
    unrun = create(sdk)

    sdk.responses.delete(deleted.id)
    sdk.responses.delete(unrun.id)
    let_pass(harness, minutes=26)

    for gone in (deleted, unstored, unrun):
        with pytest.raises(openai.NotFoundError):
            sdk.responses.retrieve(gone.id)
    assert sdk.responses.retrieve(stored.id).status == "completed"
    assert Outcome.objects.exclude(body="").count() == 1
    assert reconcile() == []
    let_pass(harness, days=30)
    assert not Outcome.objects.exists()
    assert spent(customer) == 3 * SOONEST_COST


def test_a_stream_starts_at_once_and_can_be_resumed(sdk, harness, worker):
    with create(sdk, stream=True) as stream:
        created = next(stream)
    answer_all(harness, worker, response())

    rest = list(sdk.responses.retrieve(created.response.id, stream=True, starting_after=0))

    assert [event.sequence_number for event in [created, *rest]] == list(range(len(rest) + 1))
    assert (rest[-1].type, rest[-1].response.output_text) == ("response.completed", "Hi there")


def test_the_sdks_retry_returns_the_same_response(sdk, harness):
    first, second = create(sdk), create(sdk)

    retried = create(sdk, extra_headers={"X-Stainless-Retry-Count": "1"})

    assert first.id != second.id == retried.id


def test_they_have_their_own_limit_and_are_no_batches(sdk, harness, settings):
    settings.MAX_ACTIVE_JOBS = settings.MAX_BACKGROUND_RESPONSES = 1
    create(sdk)

    batch = create_batch(sdk)

    assert [each.id for each in sdk.batches.list()] == [batch.id]
    with pytest.raises(openai.RateLimitError, match="unfinished background responses"):
        create(sdk)


def test_calls_at_once_never_hold_more_than_the_wallet_has(http, harness):
    poor = make_customer("poor", 3000)  # Each holds over 600.
    http.headers["Authorization"] = f"Bearer {poor.secret}"
    body = RESPONSE | {"background": True}

    with ThreadPoolExecutor(8) as pool:
        replies = list(pool.map(lambda _: http.post("/responses", json=body), range(8)))

    assert sorted(reply.status_code for reply in replies) == [200] * 4 + [402] * 4
    assert Job.objects.get().total_requests == 4


def test_many_share_a_job_a_hold_and_each_pass(harness, customer):
    worker = harness.start_worker(slots=256)

    def statements_to_run(count):
        for _ in range(count):
            queue(customer)
        worker.beat()
        with CaptureQueriesContext(connection) as queries:
            assert answer_all(harness, worker, response()) == count
        return len(queries)

    few, many = statements_to_run(2), statements_to_run(60)

    assert many <= few + 2
    assert Job.objects.count() == Hold.objects.count() == 1
    assert Posting.objects.count() < 40
    assert spent(customer) == 62 * SOONEST_COST


def test_a_job_is_never_due_after_one_of_its_requests_nor_long_before(harness, customer):
    singles = [queue(customer, timedelta(minutes=minutes)) for minutes in range(150, 100, -1)]

    assert Job.objects.count() < 10
    for single in singles:
        early = single.deadline_at - single.job.deadline_at
        assert timedelta() <= early <= (single.deadline_at - single.created_at) / 8
