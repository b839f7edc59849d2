import json
import re

import openai
import pytest
from django.db import connection
from django.test.utils import CaptureQueriesContext

from billing.models import Hold
from scheduling.background import run_inline
from scheduling.models import Job
from tests.api.calls import create_batch, upload
from tests.factories import chat_line, jsonl, make_model


@pytest.fixture
def admitted(sdk, customer):
    def admitted():
        lines = [chat_line(name, "Hello", max_tokens=8) for name in "abc"]
        batch = create_batch(sdk, upload(sdk, jsonl(lines)))
        run_inline(customer.tenant.pk, large=False)
        return sdk.batches.retrieve(batch.id)

    make_model()
    return admitted


def test_a_new_batch_is_validating_and_costs_nothing(sdk):
    file = upload(sdk)

    batch = create_batch(sdk, file)

    assert (batch.status, batch.input_file_id, batch.model) == ("validating", file.id, None)
    assert (batch.errors, batch.output_file_id, batch.error_file_id) == (None, None, None)
    assert batch.expires_at == batch.created_at + 24 * 3600
    assert batch.inferenceflow == {
        "cost_micro_usd": 0,
        "held_micro_usd": 0,
        "deadline_at": batch.created_at + 3600,
        "waiting_reason": None,
        "errors_by_code": {},
        "prediction": None,
        "first_prediction": None,
        "counter_offer": None,
        "retry_of": None,
    }


def test_an_admitted_batch_shows_its_hold_and_why_it_waits(sdk, admitted):
    batch = admitted()

    assert (batch.status, batch.model, batch.request_counts.total) == ("in_progress", "tiny", 3)
    assert "No worker" in batch.inferenceflow["waiting_reason"]
    held = sdk.get("/wallet", cast_to=object)["held_micro_usd"]
    assert batch.inferenceflow["held_micro_usd"] == held > 0


def test_usage_and_cost_are_the_jobs_totals(sdk, admitted):
    batch = admitted()
    Job.objects.update(
        answered_requests=2, input_tokens=40, cached_tokens=16, output_tokens=9, reasoning_tokens=4
    )
    Hold.objects.update(captured_micro_usd=8, refunded_micro_usd=3)

    batch = sdk.batches.retrieve(batch.id)

    assert batch.request_counts.to_dict() == {"total": 3, "completed": 2, "failed": 0}
    assert batch.inferenceflow["cost_micro_usd"] == 5
    assert batch.usage.to_dict() == {
        "input_tokens": 40,
        "input_tokens_details": {"cached_tokens": 16},
        "output_tokens": 9,
        "output_tokens_details": {"reasoning_tokens": 4},
        "total_tokens": 49,
    }


def test_a_malformed_file_fails_its_batch_with_the_line(sdk, customer):
    batch = create_batch(sdk, upload(sdk, b"{oops\n"))
    run_inline(customer.tenant.pk, large=False)

    batch = sdk.batches.retrieve(batch.id)

    assert (batch.status, batch.failed_at >= batch.created_at) == ("failed", True)
    assert [(error.code, error.line) for error in batch.errors.data] == [("invalid_json_line", 1)]


def test_a_cancelled_batch_gives_its_unrun_lines_and_ends_once(sdk, customer, admitted):
    batch = admitted()

    assert sdk.batches.cancel(batch.id).status == "cancelling"
    run_inline(customer.tenant.pk, large=False)

    batch = sdk.batches.retrieve(batch.id)
    assert (batch.status, batch.output_file_id) == ("cancelled", None)
    assert batch.inferenceflow["errors_by_code"] == {"batch_cancelled": 3}
    assert [file.id for file in sdk.files.list(purpose="batch_output")] == [batch.error_file_id]
    lines = sdk.files.content(batch.error_file_id).text.splitlines()
    assert sorted(json.loads(line)["custom_id"] for line in lines) == ["a", "b", "c"]
    with pytest.raises(openai.ConflictError) as conflict:
        sdk.batches.cancel(batch.id)
    assert conflict.value.response.headers["x-should-retry"] == "false"


def test_batches_are_paged_newest_first(sdk):
    file = upload(sdk)
    ids = [create_batch(sdk, file).id for _ in range(5)]

    assert [batch.id for batch in sdk.batches.list(limit=2)] == ids[::-1]


def test_reading_a_batch_touches_none_of_its_lines(client, customer, admitted):
    path = f"/v1/batches/{admitted().id}"

    with CaptureQueriesContext(connection) as queries:
        batch = client.get(path, headers={"Authorization": f"Bearer {customer.secret}"}).json()

    assert batch["request_counts"]["total"] == 3
    assert len(queries) <= 8
    assert not re.search("scheduling_(request|outcome)", str(queries.captured_queries))


def test_a_longer_list_takes_no_more_queries(client, customer, admitted):
    counts = []
    for _ in range(2):
        admitted()
        with CaptureQueriesContext(connection) as queries:
            page = client.get("/v1/batches", headers={"Authorization": f"Bearer {customer.secret}"})
        counts.append(len(queries))

    assert len(page.json()["data"]) == 2
    assert counts[0] == counts[1]
