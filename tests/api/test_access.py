"""Every route, taken from the URL configuration so that a new one cannot be forgotten.

A route's body is learnt from its own complaints. A new id or required field needs a value below.
"""

import json
import re

import pytest
from django.urls import URLResolver, get_resolver

from billing.models import TopUp
from billing.tenants import revoke_key
from inferenceflow.models import WebhookEndpoint
from scheduling.files.uploads import create_upload
from scheduling.models import Job, StoredFile
from tests.api.calls import create_batch, error_of
from tests.factories import make_model

# The admin and the console have a sign-in, and Stripe signs its calls. All have their own tests.
KEYLESS = (
    "admin/",
    "stripe/events",
    "stripe/return",
    "docs/",
    "openapi.json",
    "sign-in/",
)
SHARED_VALUES = {
    "model": "unserved",
    "model_id": "tiny",
    "endpoint": "/v1/chat/completions",
    "completion_window": "1h",
    "amount_usd": "5",
    "name": "ours",
    "url": "http://127.0.0.1:9/",  # Refused before any connection, as it is not listed.
    "event_types": ["batch.completed"],
    "event_type": "batch.completed",
    "bytes": 0,
    "filename": "in.jsonl",
    "purpose": "batch",
    "part_ids": [],
}


def routes(patterns, prefix=""):
    for pattern in patterns:
        path = prefix + str(pattern.pattern)
        if path.startswith(KEYLESS) or getattr(pattern, "app_name", "") == "console":
            continue
        if isinstance(pattern, URLResolver):
            yield from routes(pattern.url_patterns, path)
            continue
        view = getattr(pattern.callback, "view_class", None)
        for method in ("get", "post", "put", "patch", "delete"):
            if hasattr(view, method) or (view is None and method == "get"):
                yield method.upper(), path


ROUTES = sorted(routes(get_resolver().url_patterns), key=lambda route: route[0] == "DELETE")


@pytest.fixture
def ids(sdk, customer):
    make_model()
    batch, tenant = create_batch(sdk), customer.tenant
    top_up = TopUp.objects.create(tenant=tenant, amount_micro_usd=10**6, livemode=False)
    hook = WebhookEndpoint.objects.create(tenant=tenant, url=SHARED_VALUES["url"], event_types=[])
    return {
        "batch_id": batch.id,
        "endpoint_id": hook.public_id,
        "file_id": batch.input_file_id,
        "input_file_id": batch.input_file_id,
        "response_id": sdk.responses.create(model="tiny", input="Hello", background=True).id,
        "top_up_id": top_up.public_id,
        "upload_id": create_upload(tenant, filename="in.jsonl", size_bytes=0).public_id,
    }


@pytest.fixture
def call(client, ids):
    def call(method, route, authorization):
        """Gives the response, and the names of the values that were sent."""
        values, names, body = SHARED_VALUES | ids, re.findall(r"<(?:\w+:)?(\w+)>", route), {}
        url = re.sub(r"<(?:\w+:)?(\w+)>", lambda name: values[name[1]], f"/{route}")
        headers = {"Authorization": authorization} if authorization else {}
        while True:
            response = client.generic(
                method, url, json.dumps(body), "application/json", headers=headers
            )
            error = response.json()["error"] if response.status_code == 400 else {}
            if error.get("code") != "missing_required_parameter" or error["param"] in body:
                return response, {*names, *body}
            body[error["param"]] = values[error["param"]]

    return call


def test_every_route_refuses_a_missing_wrong_or_revoked_key(call, customer):
    revoke_key(customer.key)

    assert len(ROUTES) >= 23
    for method, route in ROUTES:
        for header in (None, "Bearer", "Bearer \xff", "Basic YTpi", f"Bearer {customer.secret}"):
            response, _ = call(method, route, header)
            error_of(response, 401)
            assert response.headers["WWW-Authenticate"] == "Bearer"


def test_every_route_hides_another_tenants_ids(call, ids, customer, stranger):
    def records():
        return [list(model.objects.values()) for model in (Job, StoredFile, TopUp, WebhookEndpoint)]

    before, with_ids = records(), []
    for method, route in ROUTES:
        response, sent = call(method, route, f"Bearer {stranger.secret}")
        if sent & ids.keys():
            error_of(response, 404)
            with_ids.append((method, route))
        else:
            assert not [own for own in ids.values() if own.encode() in response.getvalue()], route

    assert records() == before
    assert ("POST", "v1/batches") in with_ids
    for method, route in with_ids:  # Or the refusals above would prove nothing.
        response, _ = call(method, route, f"Bearer {customer.secret}")
        assert response.status_code in (200, 400, 409, 415), route
        response.getvalue()  # Closes a download.


def test_another_tenant_cannot_page_from_or_see_what_is_not_theirs(http, ids, stranger):
    http.headers["Authorization"] = f"Bearer {stranger.secret}"

    for path, name in [
        ("/files", "file_id"),
        ("/batches", "batch_id"),
        ("/wallet/top_ups", "top_up_id"),
        ("/webhook_endpoints", "endpoint_id"),
    ]:
        assert error_of(http.get(path, params={"after": ids[name]}), 400)["param"] == "after"
    assert http.get("/wallet").json()["available_micro_usd"] == 1_000_000


def test_an_operators_session_is_no_api_key(admin_client):
    error_of(admin_client.get("/v1/wallet"), 401)
