"""Every form of Redis URL, on a real Redis with TLS and a socket."""

import socket
import subprocess
import tempfile
from pathlib import Path
from urllib.parse import quote

import httpx
import kombu.pools
import pytest
import redis
from kombu.exceptions import OperationalError

from inferenceflow.stack.ports import LOOPBACK, free_port
from inferenceflow.stack.process import Process
from inferenceflow.stack.redis import find_server
from scheduling.fleet.broker import WorkerBroker
from tests.stack.test_up import run_one_line
from tests.stacks import client_of
from workers.messages import Address, Dismissal
from workers.redis_urls import broker_url

PASSWORD = "p;a/s@s+w%rd"
QUOTED = quote(PASSWORD, safe="")


class TlsRedis(Process):
    """Its certificate is self-signed, for 127.0.0.1. It also listens on 127.0.0.2."""

    def __init__(self, folder):
        self.port, self.tls_port = free_port(), free_port()
        self.socket, self.certificate, key = folder / "sock", folder / "cert", folder / "key"
        request = f"openssl req -x509 -newkey rsa:2048 -nodes -keyout {key} -out {self.certificate}"
        request += f" -subj /CN=redis -addext subjectAltName=IP:{LOOPBACK}"
        subprocess.run(request.split(), check=True, capture_output=True)
        options = f"--bind {LOOPBACK} 127.0.0.2 --port {self.port} --unixsocket {self.socket}"
        options += f" --tls-port {self.tls_port} --tls-auth-clients no --tls-key-file {key}"
        options += f" --tls-cert-file {self.certificate} --requirepass {PASSWORD} --save"
        super().__init__("redis", [find_server(), *options.split(), ""], logs=folder, cwd=folder)

    def is_ready(self):
        with socket.socket(socket.AF_UNIX) as probe:
            return probe.connect_ex(str(self.socket)) == 0

    def url(self, form):
        return form.format(
            plain=f"{LOOPBACK}:{self.port}",
            tls=f":{QUOTED}@{LOOPBACK}:{self.tls_port}",
            other_name=f":{QUOTED}@127.0.0.2:{self.tls_port}",
            trust=f"ssl_ca_certs={self.certificate}",
            password=QUOTED,
            socket=self.socket,
        )

    def keys(self, database):
        with redis.Redis(LOOPBACK, self.port, database, PASSWORD) as client:
            return client.keys()


@pytest.fixture(scope="module")
def running_server():
    with tempfile.TemporaryDirectory() as folder, TlsRedis(Path(folder)) as server:
        yield server


@pytest.fixture
def server(running_server, monkeypatch):
    # Shared pools would reuse a connection whose URL differs only in TLS options.
    monkeypatch.setattr(kombu.pools, "connections", kombu.pools.Connections(limit=10))
    monkeypatch.setattr(kombu.pools, "producers", kombu.pools.Producers(limit=10))
    with redis.Redis(LOOPBACK, running_server.port, 0, PASSWORD) as client:
        client.flushall()
    return running_server


def send_an_order(url):
    WorkerBroker(url).send(Address("w", "m"), Dismissal(boot_id="0" * 32, reason="A test."))


@pytest.mark.parametrize(
    "form",
    [
        "redis://:{password}@{plain}/3",
        "redis://:{password}@{plain}/1?db=3&socket_timeout=9&health_check_interval=5",
        "redis://{plain}?db=3&username=default&password={password}",
        "unix://:{password}@{socket}?db=3",
        "unix://{socket}?db=3&password={password}",
        "rediss://{tls}/3?{trust}",
        "rediss://{tls}?db=3&ssl_cert_reqs=none",
        "rediss://{other_name}/3?{trust}&ssl_check_hostname=0",
    ],
)
def test_an_order_reaches_the_database_that_the_url_names(server, form):
    send_an_order(server.url(form))

    assert server.keys(3) == [Address("w", "m").queue.encode()]


@pytest.mark.parametrize("form", ["rediss://{tls}/3", "rediss://{other_name}/3?{trust}"])
def test_no_order_goes_to_a_server_whose_certificate_is_wrong(server, form):
    with pytest.raises(OperationalError, match="certificate verify failed"):
        send_an_order(server.url(form))

    assert server.keys(3) == []


def test_a_plain_url_is_left_as_it_is():
    assert broker_url("redis://u:p@[::1]:1/2") == "redis://u:p@[::1]:1/2"


def test_a_stack_runs_on_a_socket_with_its_workers_and_flower_on_tls(server, start_stack):
    urls = {
        "REDIS_URL": server.url("unix://:{password}@{socket}?db=2"),
        "WORKER_REDIS_URL": server.url("rediss://{tls}?db=3&{trust}"),
    }
    stack = start_stack(env=urls, flower=True, flower_port=0)

    assert run_one_line(client_of(stack)).request_counts.completed == 1
    assert server.keys(0) == []
    with redis.Redis.from_url(urls["WORKER_REDIS_URL"]) as client:
        client.lpush(queue := Address("waiting", "m").queue, "order")
    auth = ("admin", stack.flower_password)
    assert queue in httpx.get(f"{stack.flower_url}/broker", auth=auth, trust_env=False).text
    assert not any(QUOTED in process.log.read_text() for process in stack.processes.values())
