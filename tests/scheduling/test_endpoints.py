"""Embeddings and responses, from a file's lines through the simulated engine to the bill."""

import asyncio
import base64
import json
import math
import struct

import msgspec
import pytest
from django.utils import timezone
from openai.types import CreateEmbeddingResponse
from openai.types.responses import Response

from billing.errors import DomainError
from scheduling.intake.quotes import quote
from scheduling.intake.token_counter import TokenCounter
from scheduling.models import Worker, WorkerSample
from tests.factories import CHAT, make_embedding_model
from tests.scheduling.conftest import TIERS
from tests.scheduling.harness import fresh, lines_of
from workers.engines import EMBEDDINGS, RESPONSES
from workers.engines.simulated import SimulatedEngine

SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}}
TOOL = {"type": "function", "name": "visit", "parameters": SCHEMA}


@pytest.fixture
def encoder(db, tmp_path):
    return make_embedding_model(tmp_path / "encoder", tiers=TIERS)


def lines_for(model, bodies):
    return [{"custom_id": k, "body": {"model": model.name} | body} for k, body in bodies.items()]


def run(harness, customer, model, endpoint, bodies):
    """The finished job, and its answers by custom_id."""
    job = harness.submit(customer, lines_for(model, bodies), endpoint=endpoint)
    engine = SimulatedEngine()
    worker = harness.start_worker(model=model.name, features=engine.features())
    asyncio.run(engine.load(worker.assignment.model))
    worker.take()
    for lease in worker.leases:
        for request in lease.requests:
            body, usage = asyncio.run(engine.answer(lease, request))
            worker.answer(request, body=msgspec.Raw(msgspec.json.encode(body)), usage=usage)
    harness.run(worker)
    job = fresh(job)
    return job, {line["custom_id"]: line["response"]["body"] for line in lines_of(job.output_file)}


def measure(model, endpoint, body):
    (result,) = TokenCounter(model.current_revision, endpoint).measure([body])
    return result


def test_embeddings_of_every_form_of_input_are_billed_for_their_input_alone(
    harness, customer, encoder
):
    bodies = {
        "text": {"input": "abc", "user": "ignored"},
        "texts": {"input": ["x" * 100, "abc"]},
        "tokens": {"input": [1, 2], "dimensions": 4},
        "token-lists": {"input": [[1], [2, 3], [4]]},
        "packed": {"input": "abc", "encoding_format": "base64"},
    }
    job, answers = run(harness, customer, encoder, EMBEDDINGS, bodies)

    packed = base64.b64decode(answers.pop("packed")["data"][0]["embedding"])
    parsed = [CreateEmbeddingResponse.model_validate(body) for body in answers.values()]
    text, texts, *_ = vectors = [[each.embedding for each in p.data] for p in parsed]
    assert [list(map(len, each)) for each in vectors] == [[8], [8, 8], [4], [8, 8, 8]]
    assert text[0] == texts[1] == list(struct.unpack("<8f", packed)) != texts[0]
    assert math.hypot(*text[0]) == pytest.approx(1)
    assert [each.usage.prompt_tokens for each in parsed] == [3, 103, 2, 4]
    assert (job.input_tokens, job.output_tokens, job.hold.cost_micro_usd) == (115, 0, 115)


def test_embeddings_are_quoted_and_held_at_their_exact_cost(harness, customer, encoder):
    job = harness.submit(customer, lines_for(encoder, {"a": {"input": "abc"}}), endpoint=EMBEDDINGS)

    quotes = quote(customer.tenant, job.input_file.public_id, EMBEDDINGS)

    assert [(q.likely_cost_micro_usd, q.worst_cost_micro_usd) for q in quotes] == [(9, 9), (3, 3)]
    assert job.hold.held_micro_usd == 3


def test_embeddings_are_predicted_and_promised_from_their_input(
    harness, customer, encoder, settings
):
    settings.SCHEDULER_V2_ENABLED = settings.ESTIMATOR_CALIBRATED = True
    settings.WORKER_SILENT_SECONDS = 600
    run(harness, customer, encoder, EMBEDDINGS, {"history": {"input": "abc"}})
    worker = Worker.objects.get()
    kind = {name: getattr(worker, name) for name in ("revision", "engine", "hardware")}
    for steps in range(1, 13):  # A hundred tokens a second.
        WorkerSample.objects.create(
            **kind
            | {"worker": worker, "generation": 1, "counter_epoch": 1, "ended_at": timezone.now()},
            **{"slots": 8, "seconds": 1, "busy_seconds": 1, "steps": steps},
            **{"input_tokens": 100, "output_tokens": 0},
        )
    lines = lines_for(encoder, {str(n): {"input": f"{n:x>100}"} for n in range(60)})

    refused, promised = (
        harness.submit(customer, lines, endpoint=EMBEDDINGS, window=window, strict=True)
        for window in ("1m", "2m")
    )

    assert (refused.errors[0]["code"], promised.status) == ("deadline_unachievable", "in_progress")
    first = promised.predictions.get(is_first=True)
    assert (first.finish_at - first.made_at).total_seconds() == pytest.approx(60, abs=2)


def test_a_bad_embedding_request_names_its_cause(encoder):
    for body, param, cause in [
        ({}, "input", "required"),
        ({"input": []}, "input", "not valid"),
        ({"input": ["a", ""]}, "input", "empty"),
        ({"input": [[1], []]}, "input", "empty"),
        ({"input": ["a", 1]}, "input", "cannot mix"),
        ({"input": "x" * 101}, "input", "100 tokens, but the input has 101"),
        ({"input": ["a", "x" * 101]}, "input", "input[1] has 101"),
        ({"input": ["a"] * 2049}, "input", "2,048 inputs at most"),
        ({"input": "a", "dimensions": 9}, "dimensions", "have 8 dimensions"),
        ({"input": "a", "encoding_format": "bytes"}, "encoding_format", "not valid"),
        ({"input": "a", "pooling_params": 5}, "pooling_params", "not supported"),
    ]:
        rejection = measure(encoder, EMBEDDINGS, body)
        assert (rejection.param, cause in str(rejection)) == (param, True), rejection


def test_a_model_that_cannot_serve_the_endpoint_fails_the_batch(harness, customer, model, encoder):
    for served, wrong, right in [
        (model, EMBEDDINGS, CHAT),
        (encoder, RESPONSES, EMBEDDINGS),
        (encoder, CHAT, EMBEDDINGS),
    ]:
        job = harness.submit(customer, lines_for(served, {"a": {"input": "a"}}), endpoint=wrong)

        (error,) = job.errors
        assert (job.status, error["code"]) == ("failed", "unsupported_endpoint")
        assert f"does not serve {wrong}: it serves {right}" in error["message"]
        with pytest.raises(DomainError, match="does not serve"):
            quote(customer.tenant, job.input_file.public_id, wrong)


def test_responses_have_the_sdks_shape_and_repeat_their_settings(harness, customer, model):
    settings = {
        "instructions": "Be brief.",
        "max_output_tokens": 1,
        "metadata": {"row": "7"},
        "text": {"format": {"type": "json_schema", "name": "city", "schema": SCHEMA}},
        "tools": [TOOL],
        "tool_choice": {"type": "function", "name": "visit"},
        "temperature": 0.5,
    }
    bodies = {"plain": {"input": "Hi", "store": True}, "full": {"input": "Hi"} | settings}
    job, answers = run(harness, customer, model, RESPONSES, bodies)

    plain, full = map(Response.model_validate, answers.values())
    assert {name: answers["full"][name] for name in settings} == settings
    assert (plain.status, plain.instructions, full.status) == ("completed", None, "incomplete")
    assert plain.usage.input_tokens == len("user:Hi\n")
    assert plain.usage.output_tokens == len(plain.output_text.split())
    usages = [plain.usage, full.usage]
    assert job.hold.cost_micro_usd == sum(u.input_tokens + 2 * u.output_tokens for u in usages)


def test_a_responses_conversation_is_counted_and_run_as_the_same_chat(model):
    function = {"name": "visit", "arguments": "{}"}
    items = [
        {"role": "user", "content": [{"type": "input_text", "text": "Go"}]},
        {"type": "reasoning", "id": "rs_1", "summary": []},
        {
            "type": "message",
            "role": "assistant",
            "content": [{"type": "output_text", "text": "OK"}],
        },
        *({"type": "function_call", "call_id": n, **function} for n in "12"),
        {"type": "function_call_output", "call_id": "1", "output": "Done"},
    ]
    messages = [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "Go"},
        {
            "role": "assistant",
            "content": "OK",
            "tool_calls": [{"id": n, "function": function} for n in "12"],
        },
        {"role": "tool", "tool_call_id": "1", "content": "Done"},
    ]
    tools = [{"function": {"name": "visit", "parameters": SCHEMA}}]

    response = measure(
        model, RESPONSES, {"instructions": "Be brief.", "input": items, "tools": [TOOL], "seed": 1}
    )
    chat = measure(model, CHAT, {"messages": messages, "tools": tools, "seed": 1})

    assert response.worst == chat.worst
    assert json.loads(response.body) == json.loads(chat.body) | {"instructed": True}


def test_a_response_that_needs_state_media_or_a_built_in_tool_is_refused(model):
    image = {"role": "user", "content": [{"type": "input_image", "image_url": "data:,"}]}
    outside = {"type": "json_schema", "name": "x", "schema": {"$ref": "other.json"}}
    for body, param, cause in [
        ({"previous_response_id": "resp_1"}, "previous_response_id", "Nothing is kept"),
        ({"conversation": "conv_1"}, "conversation", "Nothing is kept"),
        ({"background": True}, "background", "Nothing is kept"),
        ({"input": [{"type": "item_reference", "id": "msg_1"}]}, "input[0]", "Nothing is kept"),
        ({"input": [image]}, "input[0].content", "cannot see"),
        ({"input": [{"type": "web_search_call"}]}, "input[0].type", "Only messages"),
        ({"input": [{"content": "Hi"}]}, "input[0].role", "required"),
        ({"input": [{"type": "reasoning"}]}, "input", "no message"),
        ({"tools": [{"type": "mcp"}]}, "tools[0].type", "Only tools of the type 'function'"),
        ({"text": {"format": outside}}, "text", "$ref"),
        (
            {"text": {"format": {"type": "json_schema", "name": "x"}}},
            "text.format.schema",
            "required",
        ),
        ({"max_tokens": 5}, "max_tokens", "not supported"),
        ({"instructed": True}, "instructed", "not supported"),
        ({"max_output_tokens": 2048}, "input", "maximum context length"),
    ]:
        rejection = measure(model, RESPONSES, {"input": "Hi"} | body)
        assert (rejection.param, cause in str(rejection)) == (param, True), rejection
