"""Every route, taken from the URL configuration so that a new one cannot be forgotten."""

import pytest
from django.urls import reverse

from billing.tenants import revoke_key
from inferenceflow.api.urls import urlpatterns
from scheduling.models import Job
from tests.api.calls import batch_request, create_batch, error_of

SHARED_IDS = {"model_id"}
ROUTES = [
    (method.upper(), route)
    for route in urlpatterns
    for method in route.callback.view_class.http_method_names
    if method != "options" and hasattr(route.callback.view_class, method)
]


@pytest.fixture
def batch(sdk):
    return create_batch(sdk)


@pytest.fixture
def call(client, batch):
    ids = {"file_id": batch.input_file_id, "batch_id": batch.id, "model_id": "tiny"}

    def call(method, route, authorization):
        url = reverse(f"api:{route.name}", kwargs={n: ids[n] for n in route.pattern.converters})
        headers = {"Authorization": authorization} if authorization else {}
        return client.generic(method, url, headers=headers)

    return call


def test_every_route_refuses_a_missing_wrong_or_revoked_key(call, customer):
    revoke_key(customer.key)

    assert len(ROUTES) >= 12
    for method, route in ROUTES:
        for header in (None, "Bearer", "Bearer \xff", "Basic YTpi", f"Bearer {customer.secret}"):
            response = call(method, route, header)
            error_of(response, 401)
            assert response.headers["WWW-Authenticate"] == "Bearer"


def test_every_route_hides_another_tenants_ids(call, customer, stranger):
    owned = [(m, route) for m, route in ROUTES if route.pattern.converters.keys() - SHARED_IDS]

    assert len(owned) >= 5
    for method, route in owned:
        error_of(call(method, route, f"Bearer {stranger.secret}"), 404)
    assert Job.objects.get().status == "validating"
    for method, route in sorted(owned, key=lambda pair: pair[0] == "DELETE"):
        response = call(method, route, f"Bearer {customer.secret}")
        assert response.status_code == 200
        response.getvalue()  # Closes a download.


def test_another_tenant_cannot_list_page_from_or_run_what_is_not_theirs(http, batch, stranger):
    http.headers["Authorization"] = f"Bearer {stranger.secret}"

    for path, foreign_id in (("/files", batch.input_file_id), ("/batches", batch.id)):
        assert http.get(path).json()["data"] == []
        assert error_of(http.get(path, params={"after": foreign_id}), 400)["param"] == "after"
    error_of(http.post("/batches", json=batch_request(batch.input_file_id)), 404)
    assert http.get("/wallet").json()["available_micro_usd"] == 1_000_000


def test_an_operators_session_is_no_api_key(admin_client):
    error_of(admin_client.get("/v1/wallet"), 401)
