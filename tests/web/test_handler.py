"""The ASGI handler: no call holds a thread while it waits, and no body is read unchecked."""

import contextlib
import socket
import threading
import time
from unittest import mock

import pytest
from django.core.files.base import ContentFile
from django.db import connection

from scheduling.files.store import save_upload
from tests.api.calls import error_of
from tests.waiting import wait_until
from tests.web import routes
from tests.web.sockets import open_call, refusal_of, reply_to

FORM = "multipart/form-data; boundary=b"
FORM_START = (
    b'--b\r\nContent-Disposition: form-data; name="purpose"\r\n\r\nbatch\r\n'
    b'--b\r\nContent-Disposition: form-data; name="file"; filename="a"\r\n\r\n'
)
FORM_END = b"\r\n--b--\r\n"


@pytest.fixture(autouse=True)
def _waiting_routes(settings):
    settings.ROOT_URLCONF = routes.__name__
    yield
    for record in (routes.waiting, routes.cancelled, routes.blocks_made, routes.may_answer):
        record.clear()


@pytest.fixture
def call(web_url, customer):
    with contextlib.ExitStack() as sockets:

        def start(method, path, body=b"", secret=customer.secret, **headers):
            return sockets.enter_context(open_call(web_url, method, path, secret, body, **headers))

        yield start


def start_upload(call, size):
    length = len(FORM_START) + size + len(FORM_END)
    return call("POST", "/v1/files", FORM_START, Content_Type=FORM, Content_Length=length)


def database_sessions():
    with connection.cursor() as cursor:
        cursor.execute("SELECT count(*) FROM pg_stat_activity WHERE datname = current_database()")
        return cursor.fetchone()[0]


def test_waiting_calls_and_slow_transfers_hold_no_thread_or_connection(call, http, customer):
    file = save_upload(customer.tenant, ContentFile(b"x" * 2**24), filename="large")
    threads, sessions = threading.active_count(), database_sessions()

    waits = [call("POST", "/v1/wait", b"hi", Content_Length=2) for _ in range(100)]
    uploads = [start_upload(call, 3) for _ in range(30)]
    downloads = [call("GET", f"/v1/files/{file}/content") for _ in range(20)]

    assert wait_until(lambda: len(routes.waiting) == 100, 30)
    assert all(download.recv(12) == b"HTTP/1.1 200" for download in downloads)
    assert http.get("/wallet").is_success
    assert threading.active_count() - threads <= 8 + 32  # The views', and asyncio's own.
    assert database_sessions() - sessions <= 8
    routes.may_answer.set()
    for upload in uploads:
        upload.sendall(b"abc" + FORM_END)
    answer = {"tenant": "acme", "tenants": 1, "body": "hi"}
    assert [reply_to(each) for each in waits] == [(200, answer)] * 100
    assert [reply_to(each)[1]["bytes"] for each in uploads] == [3] * 30


def test_a_client_that_hangs_up_cancels_its_view(call):
    waiting = call("GET", "/v1/wait")
    assert wait_until(lambda: routes.waiting, 30)

    waiting.close()

    assert wait_until(lambda: routes.cancelled == [1], 30)


def test_an_async_views_response_passes_the_middleware(http):
    routes.may_answer.set()

    assert http.get("/wait").headers["X-Content-Type-Options"] == "nosniff"
    assert error_of(http.get("/fail?refuse"), 402)["message"] == "Top up."
    with mock.patch("inferenceflow.monitoring.routes.count_server_error") as count:
        assert "secret" not in error_of(http.get("/fail"), 500)["message"]
    assert count.call_count == 1
    error_of(http.get("/wait", headers={"Host": "elsewhere.invalid"}), 400)
    assert len(routes.waiting) == 1


@pytest.mark.parametrize(
    ("path", "has_key", "size", "refusal"),
    [
        ("/v1/files", False, 10, (401, "invalid_api_key")),
        ("/v1/wait", False, 10, (401, "invalid_api_key")),
        ("/v1/files", True, 2**31, (413, "file_too_large")),
        ("/v1/files", True, 2**29, (413, "storage_limit_reached")),
        ("/v1/wait", True, 2**20 + 1, (413, "too_large")),
        ("/admin/login/", False, 2**20 + 1, (413, "too_large")),
        ("/stripe/events", False, 2**20 + 1, (413, "too_large")),
        ("/v1/nothing", True, 10, (404, "unknown_url")),
    ],
)
def test_a_call_is_refused_before_its_body_is_asked_for(
    call, customer, settings, path, has_key, size, refusal
):
    settings.MAX_STORED_BYTES = 2**28
    secret = customer.secret if has_key else "wrong"

    unsent = call("POST", path, secret=secret, Content_Length=size, Expect="100-continue")

    assert unsent.recv(12, socket.MSG_PEEK) != b"HTTP/1.1 100"
    assert refusal_of(unsent) == refusal


def test_a_chunked_body_is_read_up_to_the_limit(call, http, settings):
    settings.MAX_FILE_BYTES = 300_000
    blocks = iter([FORM_START, b"x" * 300_000, FORM_END])
    endless = b"%x\r\n%s" % (2**30, b"x" * 400_000)

    stored = http.post("/files", content=blocks, headers={"Content-Type": FORM})
    too_large = call("POST", "/v1/files", endless, Content_Type=FORM, Transfer_Encoding="chunked")

    assert http.get(f"/files/{stored.json()['id']}/content").content == b"x" * 300_000
    assert refusal_of(too_large) == (413, "file_too_large")


def test_a_full_disk_is_a_server_error(http):
    with mock.patch("tempfile.SpooledTemporaryFile.write", side_effect=OSError(28, "Full")):
        error_of(http.post("/batches", json={}), 500)


def test_a_stream_is_made_no_faster_than_it_is_read(call):
    download = call("GET", "/v1/endless")

    def has_paused():
        before = len(routes.blocks_made)
        time.sleep(0.2)
        return 0 < before == len(routes.blocks_made)

    assert wait_until(has_paused, 5)
    assert download.recv(12) == b"HTTP/1.1 200"
    assert len(routes.blocks_made) < 500  # What the sockets' buffers hold.


def test_a_large_response_keeps_its_status_and_headers(http):
    response = http.get("/large")

    assert (response.status_code, response.content) == (201, b"0123456789" * 100_000)
    assert (response.headers["Content-Type"], response.cookies["kept"]) == ("text/csv", "yes")


def test_open_calls_are_limited_for_each_tenant_until_they_end(call, http, stranger, settings):
    settings.MAX_OPEN_CALLS = 3
    held = [call("GET", "/v1/wait"), start_upload(call, 3), call("GET", "/v1/endless")]

    def is_refused():
        return http.get("/wallet").status_code == 429

    assert wait_until(lambda: routes.waiting and routes.blocks_made and is_refused(), 30)
    refusal = http.get("/wallet")
    assert error_of(refusal, 429)["code"] == "too_many_open_calls"
    assert refusal.headers["Retry-After"] == "1"
    assert reply_to(call("GET", "/v1/wallet", secret=stranger.secret))[0] == 200
    for each in held:
        each.close()
    settings.MAX_OPEN_CALLS = 1
    assert wait_until(lambda: not is_refused(), 30)


@pytest.mark.parametrize("parameter", ["charset=zlib", "a*=zlib''%41", 'a="'])
def test_no_parameter_of_a_content_type_crashes_a_request(http, parameter):
    headers = {"Content-Type": f"{FORM}; {parameter}"}

    assert http.post("/files?a=%FF", content=FORM_START + FORM_END, headers=headers).is_success
