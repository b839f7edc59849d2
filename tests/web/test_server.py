"""`inferenceflow serve web` as a process, behind a proxy that terminates TLS."""

import hashlib
import random
import secrets
import socket
from urllib.parse import urlsplit

import httpx2
import pytest
from django.db import connection

from tests.api.calls import error_of
from tests.factories import make_model
from tests.web.sockets import open_call, refusal_of

SECURE = {"X-Forwarded-Proto": "https"}


@pytest.fixture
def server(cli, customer, database_url, redis_url, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = unused.getsockname()[1]
    test_database = urlsplit(database_url)._replace(path=f"/{connection.settings_dict['NAME']}")
    command = cli.start(
        *("serve", "web", "--port", port),
        DATABASE_URL=test_database.geturl(),
        REDIS_URL=redis_url,
        SECRET_KEY=secrets.token_hex(32),
        STORAGE_ROOT=str(tmp_path / "files"),
        WEB_CONCURRENCY="1",
    )
    command.wait_for("ASGI server listening")
    yield f"http://127.0.0.1:{port}"
    command.process.terminate()
    assert command.wait() == 0
    assert "Traceback" not in command.stderr


def test_it_serves_pages_and_large_files_beside_stalled_transfers(server, customer):
    content = random.Random(0).randbytes(2**24)
    key = {"Authorization": f"Bearer {customer.secret}"}

    def stall(method, path, **headers):
        return open_call(server, method, path, customer.secret, **SECURE, **headers)

    with httpx2.Client(base_url=server, headers=SECURE, timeout=60) as http:
        form = {"data": {"purpose": "batch"}, "files": {"file": content}}
        error_of(http.post("/v1/files", **form), 401)  # Its client is still sending.
        path = f"/v1/files/{http.post('/v1/files', headers=key, **form).json()['id']}/content"
        stalled = [stall("POST", "/v1/files", Content_Length=10**6) for _ in range(20)]
        stalled += [stall("GET", path) for _ in range(20)]

        assert http.get("/readyz").is_success
        assert http.get("/static/inferenceflow/icon.svg").text.startswith("<svg")
        assert "csrftoken" in http.get("/admin/login/").cookies
        assert httpx2.get(f"{server}/docs/").headers["Location"].startswith("https://")
        assert http.head(path, headers=key).headers["Content-Length"] == str(len(content))
        download = http.get(path, headers=key).content
        assert hashlib.md5(download).digest() == hashlib.md5(content).digest()
        assert refusal_of(stall("POST", "/v1/files", Content_Length=2**31))[0] == 413
        for call in stalled:
            call.close()


def test_a_view_that_waits_can_go_on_streaming(server, customer):
    make_model()
    headers = SECURE | {"Authorization": f"Bearer {customer.secret}"}
    body = {"model": "tiny", "input": "Hello", "background": True}

    with httpx2.Client(base_url=f"{server}/v1", headers=headers, timeout=60) as http:
        path = f"/responses/{http.post('/responses', json=body).json()['id']}"
        with http.stream("GET", path, params={"stream": True}) as stream:
            lines = stream.iter_lines()
            assert next(lines) == "event: response.created"
            http.post(f"{path}/cancel")
            assert "event: response.failed" in list(lines)
