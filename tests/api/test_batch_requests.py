"""What a create call accepts, and how a repeated one is told from a new one."""

import json
from datetime import timedelta

import httpx2
import openai
import pytest

from scheduling.models import Job
from tests.api.calls import batch_request, create_batch, error_of, upload
from tests.factories import CHAT, chat_line, jsonl


def test_options_come_from_the_body_or_the_metadata(sdk):
    in_body = {"admission": "strict", "max_cost_usd": 0.1, "skip_invalid_lines": True}
    in_metadata = {"admission": "strict", "max_cost_usd": "0.10", "skip_invalid_lines": "true"}

    create_batch(sdk, extra_body=in_body)
    assert create_batch(sdk, metadata=in_metadata).metadata == in_metadata
    create_batch(sdk, extra_body=in_body, metadata=in_metadata)
    create_batch(sdk, metadata=None, extra_body={"custom_llm_provider": "openai"})

    options = Job.objects.order_by("pk").values_list(
        "strict", "max_cost_micro_usd", "skip_invalid_lines"
    )
    assert list(options) == [(True, 100_000, True)] * 3 + [(False, None, False)]


def test_the_window_metadata_and_expiry_are_kept_as_given(sdk):
    metadata = {"k" * 64: "v" * 512, " spaced ": " 🙂 ", "empty": ""}
    expiry = {"anchor": "created_at", "seconds": 7200}

    batch = create_batch(
        sdk, completion_window="37m", metadata=metadata, output_expires_after=expiry
    )

    assert sdk.batches.retrieve(batch.id) == batch
    assert (batch.completion_window, batch.metadata) == ("37m", metadata)
    assert batch.inferenceflow["deadline_at"] == batch.created_at + 37 * 60
    assert Job.objects.get().output_expires_after == timedelta(hours=2)


@pytest.mark.parametrize("endpoint", [CHAT, "/chat/completions"])
def test_urls_and_endpoints_may_lack_v1_as_at_azure(sdk, http, harness, endpoint):
    file = upload(sdk, jsonl([chat_line("a"), chat_line("b") | {"url": "/chat/completions"}]))

    quotes = http.post("/quotes", json={"input_file_id": file.id, "endpoint": endpoint})
    batch = sdk.batches.create(**batch_request(file.id) | {"endpoint": endpoint})
    harness.run_background_tasks()
    harness.run(harness.start_worker())

    batch = sdk.batches.retrieve(batch.id)
    assert (quotes.status_code, batch.endpoint, batch.request_counts.completed) == (200, CHAT, 2)


def test_a_quote_names_the_fields_for_which_lines_would_be_rejected(sdk, http, harness):
    def quote(lines):
        body = {"input_file_id": upload(sdk, jsonl(lines)).id, "endpoint": CHAT}
        return http.post("/quotes", json=body)

    bad = [chat_line("a", top_p=2), chat_line("b", top_p=3), chat_line("c", n=0)]

    rejections = quote([*bad, chat_line("d")]).json()["data"][0]["rejections"]
    assert [(each["line"], each["param"]) for each in rejections] == [(1, "top_p"), (3, "n")]
    message = error_of(quote(bad), 400)["message"]
    assert "Line 1: The parameter `top_p`" in message
    assert "Line 3: The parameter `n`" in message


def test_a_bad_parameter_is_named_and_makes_no_job(sdk, http):
    request = batch_request(upload(sdk).id)
    for change, param in [
        ({"input_file_id": None}, "input_file_id"),
        ({"input_file_id": "file-\0"}, "input_file_id"),
        ({"endpoint": "/v1/images"}, "endpoint"),
        ({"completion_window": "8d"}, "completion_window"),
        ({"completion_window": 24}, "completion_window"),
        ({"metadata": ["a"]}, "metadata"),
        ({"metadata": {str(n): "" for n in range(17)}}, "metadata"),
        ({"metadata": {"k" * 65: ""}}, "metadata"),
        ({"metadata": {"\ud800": ""}}, "metadata"),
        ({"metadata": {"a": "v" * 513}}, "metadata.a"),
        ({"metadata": {"a": "\0"}}, "metadata.a"),
        ({"metadata": {"a": 1}}, "metadata.a"),
        ({"metadata": {"max_cost_usd": "cheap"}}, "metadata.max_cost_usd"),
        ({"metadata": {"max_cost_usd": "2"}, "max_cost_usd": 1}, "max_cost_usd"),
        ({"max_cost_usd": -1}, "max_cost_usd"),
        ({"max_cost_usd": 10**30}, "max_cost_usd"),
        ({"max_cost_usd": float("nan")}, "max_cost_usd"),
        ({"max_cost": 1}, "max_cost"),
        ({"admission": "fast"}, "admission"),
        ({"skip_invalid_lines": "perhaps"}, "skip_invalid_lines"),
        ({"output_expires_after": {"seconds": 3600}}, "output_expires_after.anchor"),
    ]:
        body, headers = json.dumps(request | change), {"Content-Type": "application/json"}
        assert error_of(http.post("/batches", content=body, headers=headers), 400)["param"] == param
    assert not Job.objects.exists()


def test_an_idempotency_key_makes_one_batch_from_one_body(sdk):
    file, key = upload(sdk), {"extra_headers": {"Idempotency-Key": "night-1"}}

    assert create_batch(sdk, file, **key).id == create_batch(sdk, file, **key).id
    with pytest.raises(openai.ConflictError) as conflict:
        create_batch(sdk, file, completion_window="2h", **key)
    assert conflict.value.request.headers["x-stainless-retry-count"] == "0"
    with pytest.raises(openai.BadRequestError, match="Idempotency-Key"):
        create_batch(sdk, file, extra_headers={"Idempotency-Key": "k" * 256})
    assert Job.objects.count() == 1


def test_a_lost_reply_makes_no_second_batch_but_a_second_call_does(sdk):
    def lose_the_first_reply(response):
        if response.request.headers["x-stainless-retry-count"] == "0":
            response.status_code, response.headers["retry-after-ms"] = 502, "1"

    file = upload(sdk)
    with httpx2.Client(event_hooks={"response": [lose_the_first_reply]}) as lossy:
        batch = create_batch(sdk.with_options(http_client=lossy), file)

    assert Job.objects.get().public_id == batch.id
    assert create_batch(sdk, file).id != batch.id
