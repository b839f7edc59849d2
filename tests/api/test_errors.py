import json
from unittest import mock

from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tests.api.calls import batch_request, error_of, upload

JSON = {"Content-Type": "application/json"}


def test_unknown_routes_and_methods(http, web_url):
    for path in ("/audio/speech", "/files/", "/batches/x/", f"{web_url}/batches"):
        assert error_of(http.get(path), 404)["code"] == "unknown_url"
        error_of(http.post(path, json={}), 404)
    response = http.put("/wallet")
    error_of(response, 405)
    assert "GET" in response.headers["Allow"]


def test_ids_that_cannot_exist(http):
    for kind in ("files", "batches", "models"):
        for bad_id in ("%00", "%ED%A0%80", "%FF", "x" * 200):
            error_of(http.get(f"/{kind}/{bad_id}"), 404)


def test_bad_queries(http):
    for path in ("/files", "/batches"):
        for query in ("limit=0", "limit=10001", "limit=x", "after=nope", "after=%00"):
            assert error_of(http.get(f"{path}?{query}"), 400)["param"] == query.split("=")[0]
    error_of(http.get("/batches?limit=101"), 400)
    error_of(http.get("/files?order=up"), 400)
    error_of(http.get("/files?purpose=%00"), 400)
    error_of(http.get("/files?" + "a=1&" * 2000), 400)


def test_bodies_that_are_not_a_json_object(http):
    deep = b'{"endpoint": %s}'
    for body in (
        b"",
        b"{",
        b"[]",
        b"null",
        b"\xff",
        b"[" * 100_000,
        deep % (b"[" * 500 + b"]" * 500),
        deep % (b"9" * 5000),
    ):
        error_of(http.post("/batches", content=body, headers=JSON), 400)
    error_of(http.post("/batches", content=b" " * 2**21, headers=JSON), 413)
    assert "application/json" in error_of(http.post("/batches", data={"a": 1}), 415)["message"]


def test_a_declared_charset_is_ignored(http):
    headers = {"Content-Type": "application/json; charset=utf-16"}

    assert http.get("/files?limit=1", headers=headers).is_success
    error = error_of(http.post("/batches", content=b"{}", headers=headers), 400)
    assert error["code"] == "missing_required_parameter"


def test_a_foreign_host_name_names_the_setting(http):
    response = http.get("/wallet", headers={"Host": "elsewhere.invalid"})

    assert "ALLOWED_HOSTS" in error_of(response, 400)["message"]


def test_a_crash_keeps_the_shape_and_tells_nothing(http):
    with mock.patch("scheduling.files.store.files_of", side_effect=RuntimeError("internals")):
        error = error_of(http.get("/files"), 500)

    assert error["type"] == "server_error"
    assert "internals" not in error["message"]


def test_no_value_of_any_field_crashes_a_create(sdk, client, customer):
    request = batch_request(upload(sdk).id)
    options = ["admission", "max_cost_usd", "skip_invalid_lines"]
    texts = st.text() | st.sampled_from(["\0", "\ud800", "1e999999", "9" * 19 + "d", *options])
    values = st.recursive(
        st.none() | st.booleans() | st.integers() | st.floats() | texts,
        lambda inner: st.lists(inner) | st.dictionaries(texts | st.just("seconds"), inner),
        max_leaves=4,
    )
    fields = st.sampled_from([*request, *options, "metadata", "output_expires_after"]) | texts

    @settings(max_examples=60, suppress_health_check=list(HealthCheck))
    @given(fields, values)
    def check(field, value):
        response = client.post(
            "/v1/batches",
            json.dumps(request | {field: value}),
            content_type="application/json",
            headers={"Authorization": f"Bearer {customer.secret}"},
        )
        assert response.status_code in (200, 400, 404)

    check()
