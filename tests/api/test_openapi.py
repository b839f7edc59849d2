"""The OpenAPI document, and the running API held to it by Schemathesis."""

import json
from unittest import mock

import hypothesis
import pytest
import schemathesis
from django.core.management import call_command
from schemathesis.specs.openapi.checks import (
    content_type_conformance,
    response_schema_conformance,
    status_code_conformance,
)

from billing.models import TopUp
from inferenceflow.models import WebhookEndpoint
from inferenceflow.webhooks import targets
from scheduling.files.uploads import create_upload
from scheduling.models import Job
from tests.api.test_access import ROUTES
from tests.factories import chat_line

EXAMPLES = 10  # For each operation.
CHECKS = [
    schemathesis.checks.not_a_server_error,
    content_type_conformance,
    response_schema_conformance,
    status_code_conformance,
]


def test_the_document_is_valid_without_warnings_and_has_every_route(client, tmp_path):
    file = tmp_path / "openapi.json"
    call_command("spectacular", validate=True, fail_on_warn=True, format="openapi-json", file=file)

    document = client.get("/openapi.json").json()
    operations = [each for path in document["paths"].values() for each in path.values()]
    assert document == json.loads(file.read_text())
    assert len(operations) == sum(path.startswith("v1/") for _, path in ROUTES)
    assert all(each["summary"] and each["security"] == [{"apiKey": []}] for each in operations)


def undescribed(node, path=""):
    """The paths of the fields and parameters that have no description."""
    if isinstance(node, dict):
        parameters = {each["name"]: each for each in node.get("parameters", [])}
        for name, field in (node.get("properties", {}) | parameters).items():
            if not field.get("description"):
                yield f"{path}.{name}"
        for key, child in node.items():
            if key not in ("examples", "parameters", "properties"):
                yield from undescribed(child, f"{path}/{key}")


def test_every_field_parameter_and_group_is_described(client):
    document = client.get("/openapi.json").json()
    operations = [each for path in document["paths"].values() for each in path.values()]
    options = document["components"]["schemas"]["BatchRequest"]["properties"]

    assert list(undescribed(document)) == []
    assert {each["tags"][0] for each in operations} == {tag["name"] for tag in document["tags"]}
    assert "promise" in options["admission"]["description"]


def test_each_call_lists_what_it_cannot_do_without(client):
    document = client.get("/openapi.json").json()

    def required(endpoint):
        content = document["paths"][endpoint]["post"]["requestBody"]["content"]
        name = content["application/json"]["schema"]["$ref"].rpartition("/")[2]
        return set(document["components"]["schemas"][name]["required"])

    assert {endpoint: required(endpoint) for endpoint in Job.Endpoint.values} == {
        "/v1/chat/completions": {"model", "messages"},
        "/v1/completions": {"model", "prompt"},
        "/v1/embeddings": {"model", "input"},
        "/v1/rerank": {"model", "query", "documents"},
        "/v1/responses": {"model", "input"},
        "/v1/score": {"model", "queries", "documents"},
    }


@pytest.fixture
def no_name_resolves():
    """A webhook connects only to addresses from this lookup, so no made-up URL is contacted."""
    with mock.patch.object(targets, "socket") as socket:
        socket.getaddrinfo.side_effect = OSError
        yield


@pytest.fixture
def known(harness, customer, client):
    """Real values for what cannot be guessed, so that calls get past a 404."""
    lines = [chat_line("answered"), chat_line("rejected", n=0), "malformed"]
    ended = harness.submit(customer, lines, skip_invalid_lines=True)
    harness.run(harness.start_worker())
    jobs = [ended, harness.submit(customer, ["malformed"]), harness.submit(customer, 1)]
    hook = WebhookEndpoint.objects.create(tenant=customer.tenant, event_types=[])
    top_up = TopUp.objects.create(tenant=customer.tenant, amount_micro_usd=10**6, livemode=False)
    body, path = {"model": "tiny", "input": "Hello", "background": True}, "/v1/responses"
    key = {"Authorization": f"Bearer {customer.secret}"}
    responses = [client.post(path, body, "application/json", headers=key) for _ in range(3)]
    for response in responses:  # Or a stream of its events would wait for its end.
        client.post(f"{path}/{response.json()['id']}/cancel", headers=key)
    return {
        "batch_id": [job.public_id for job in jobs],
        "bytes": [1],
        "completion_window": ["1h"],
        "endpoint": [ended.endpoint],
        "endpoint_id": [hook.public_id],
        "file_id": [ended.input_file.public_id],
        "input_file_id": [ended.input_file.public_id],
        "model_id": ["tiny"],
        "part_ids": [[]],
        "response_id": [response.json()["id"] for response in responses],
        "top_up_id": [top_up.public_id],
        "url": ["https://hooks.invalid/"],
    }


def test_each_example_is_accepted_once_it_has_real_ids(http, known, no_name_resolves):
    """Without an example, the reference page would fill in "string" for each field."""
    paths = http.get(http.base_url.copy_with(path="/openapi.json")).json()["paths"]
    ids, refused = {name: values[0] for name, values in known.items()}, set()
    for path, operations in paths.items():
        content = operations.get("post", {}).get("requestBody", {}).get("content", {})
        for example in content.get("application/json", {}).get("examples", {}).values():
            body = {
                key: ids[key] if key.endswith("_id") else v for key, v in example["value"].items()
            }
            reply = http.post(path.removeprefix("/v1").format(**ids), json=body)
            refused |= {reply.json()["error"]["code"]} if reply.is_error else {None}

    assert refused == {None, "card_payments_disabled"}


def test_the_running_api_keeps_to_its_document(live_server, customer, known, no_name_resolves):
    schema = schemathesis.openapi.from_url(f"{live_server.url}/openapi.json")
    operations = [result.ok() for result in schema.get_all_operations()]
    operations.sort(key=lambda operation: operation.method == "delete")
    answered = set()

    def send(case):
        headers = {"Authorization": f"Bearer {customer.secret}"}
        if case.call_and_validate(headers=headers, checks=CHECKS).status_code == 200:
            answered.add(case.operation.label)

    for operation in operations:
        pending = create_upload(customer.tenant, filename="in", size_bytes=0)  # A call may end it.
        hold_to_document(operation, known | {"upload_id": [pending.public_id]}, send)

    assert {operation.label for operation in operations} - answered == {
        *(f"POST {endpoint}" for endpoint in Job.Endpoint.values),  # No served model is named.
        "POST /v1/wallet/top_ups",  # Cards are off.
        "POST /v1/webhook_endpoints/{endpoint_id}/test",  # Nothing can be reached.
    }


def hold_to_document(operation, known, send):
    valid, invalid = (operation.as_strategy(mode) for mode in schemathesis.GenerationMode)

    @hypothesis.settings(max_examples=EXAMPLES, suppress_health_check=list(hypothesis.HealthCheck))
    @hypothesis.given(valid | invalid, hypothesis.strategies.integers(0, 3))
    def run(case, choice):
        for values in (case.path_parameters, case.body):
            if choice < 3 and isinstance(values, dict):
                values |= {k: v[choice % len(v)] for k, v in known.items() if k in values}
        send(case)

    run()
