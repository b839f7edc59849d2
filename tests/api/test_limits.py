import socket
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import openai
import pytest
import redis

from inferenceflow.api import throttling
from scheduling.files import store
from tests.api.calls import batch_request, create_batch, error_of, upload


@pytest.fixture
def one_call_a_period(settings, redis_url):
    settings.REDIS_URL, settings.MAX_REQUESTS_PER_MINUTE = redis_url, 1
    with redis.Redis.from_url(redis_url) as server:
        yield
        server.flushall()


def test_the_rate_is_limited_for_each_tenant(http, stranger, one_call_a_period):
    assert http.get("/wallet").is_success

    refusal = http.get("/files")

    assert error_of(refusal, 429)["code"] == "rate_limit_exceeded"
    assert 1 <= int(refusal.headers["Retry-After"]) <= 60
    assert http.get("/wallet", headers={"Authorization": f"Bearer {stranger.secret}"}).is_success


def test_the_sdk_waits_as_told_and_gets_through(sdk, one_call_a_period):
    with mock.patch.object(throttling, "PERIOD_SECONDS", 1):
        assert [sdk.files.list().data for _ in range(2)] == [[], []]


@pytest.mark.parametrize("hung", [False, True])
def test_without_redis_every_call_is_let_through(http, settings, hung):
    with socket.socket() as server:
        server.bind(("127.0.0.1", 0))
        if hung:
            server.listen()
        settings.REDIS_URL = f"redis://127.0.0.1:{server.getsockname()[1]}/0"
        settings.MAX_REQUESTS_PER_MINUTE = 1

        assert [http.get("/wallet").status_code for _ in range(3)] == [200] * 3


def test_racing_creates_cannot_pass_the_limit_on_unfinished_batches(sdk, http, settings, stranger):
    settings.MAX_ACTIVE_JOBS = 3
    request = batch_request(upload(sdk).id)

    with ThreadPoolExecutor(8) as pool:
        replies = list(pool.map(lambda _: http.post("/batches", json=request), range(8)))

    refusals = [reply for reply in replies if not reply.is_success]
    assert [error_of(r, 429)["code"] for r in refusals] == ["too_many_active_batches"] * 5
    assert refusals[0].headers["x-should-retry"] == "false"
    assert create_batch(sdk.with_options(api_key=stranger.secret))


def test_racing_uploads_cannot_pass_the_storage_limit(sdk, http, settings):
    settings.MAX_STORED_BYTES = 300

    def send(_):
        return http.post("/files", data={"purpose": "batch"}, files={"file": b"x" * 100})

    with ThreadPoolExecutor(6) as pool:
        assert sorted(r.status_code for r in pool.map(send, range(6))) == [200] * 3 + [413] * 3
    assert len([path for path in Path(settings.MEDIA_ROOT).rglob("*") if path.is_file()]) == 3
    with pytest.raises(openai.APIStatusError, match="300 of the 300 bytes"):
        upload(sdk, b"x")
    sdk.files.delete(sdk.files.list().data[0].id)
    assert upload(sdk, b"x" * 100).bytes == 100


def test_an_upload_that_cannot_fit_is_refused_unread(client, customer, settings):
    settings.MAX_STORED_BYTES = 2**20
    headers = {"Authorization": f"Bearer {customer.secret}"}

    response = client.post("/v1/files", headers=headers, CONTENT_LENGTH=str(2**21))

    assert error_of(response, 413)["code"] == "storage_limit_reached"


def test_a_download_that_loses_a_race_with_a_delete_is_a_404(sdk, http, customer):
    file, really_open = upload(sdk), store.open_file

    def delete_then_open(row):
        store.delete_file(customer.tenant, file.id)
        return really_open(row)

    with mock.patch.object(store, "open_file", delete_then_open):
        assert error_of(http.get(f"/files/{file.id}/content"), 404)["code"] == "file_not_found"
