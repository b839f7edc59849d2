"""Whether the web server still answers quickly while hundreds of calls wait or trickle."""

import contextlib
import json
import resource
import select
import socket
import statistics
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from urllib.parse import urlsplit

import httpx
import openai
import psutil
from django.db import connection

from billing.errors import DomainError
from experiments.benchmarks import batches
from experiments.benchmarks.load import MAX_TOKENS, Setup, short_chats
from experiments.benchmarks.ratios import Growth
from scheduling.models import Job

WAITING_CALLS = 500
TRANSFERS = 200  # Half of them uploads, and half downloads.
FILE_BYTES = 32 * 2**20
_READS = 300
_READ_PAUSE_SECONDS = 0.02
_TOKENS_PER_SECOND = 0.01  # So that no waiting call is answered.
_WORKERS = 3  # Enough slots for them all, since a call that gets none is soon refused.
_TRICKLE_BYTES, _TRICKLE_SECONDS = 2**14, 0.5  # Each transfer moves 32 KiB a second.
_FORM_START = b'--b\r\nContent-Disposition: form-data; name="file"; filename="a"\r\n\r\n'


@dataclass(frozen=True, slots=True)
class OpenCalls:
    """Each figure with no other call open, and with all of them."""

    waiting_calls: int
    transfers: int
    median_seconds: Growth  # Of another tenant's status read.
    p95_seconds: Growth
    web_megabytes: Growth
    web_threads: Growth
    database_connections: Growth

    def __str__(self) -> str:
        median, memory, threads = self.median_seconds, self.web_megabytes, self.web_threads
        connections = self.database_connections
        return (
            f"With {self.waiting_calls} calls waiting and {self.transfers} slow transfers, a "
            f"status read took {median.ratio:.2f} times its idle {1000 * median.small:.1f} ms at "
            f"the median, and {self.p95_seconds.ratio:.2f} times at the 95th percentile. The web "
            f"server went from {memory.small:.0f} to {memory.large:.0f} MB and from "
            f"{threads.small:.0f} to {threads.large:.0f} threads, and PostgreSQL from "
            f"{connections.small:.0f} to {connections.large:.0f} connections."
        )


def many_open_calls(setup: Setup) -> OpenCalls:
    waiting, each_way = setup.config.scaled(WAITING_CALLS), setup.config.scaled(TRANSFERS // 2)
    setup.say(f"Reading a status beside {waiting} waiting calls and {2 * each_way} slow transfers")
    hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    with contextlib.suppress(ValueError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (min(2**12, hard_limit), hard_limit))
    model = setup.chat_model("open-calls")
    with (
        setup.workers(model, [_TOKENS_PER_SECOND] * _WORKERS) as harness,
        batches.new_customer(setup.stack) as busy,
        batches.new_customer(setup.stack) as other,
        httpx.Client(base_url=setup.stack.base_url, headers=other.auth_headers) as http,
    ):
        file = busy.files.create(file=b"x" * setup.config.scaled(FILE_BYTES), purpose="batch")
        job = batches.submit(other, short_chats(model, 1, max_tokens=0))  # Rejected, so it ends.
        batches.wait_for_end(harness, [job])
        idle = _measure(setup, http, job)
        with contextlib.ExitStack() as sockets:
            calls = [sockets.enter_context(_chat(busy, model.name, n)) for n in range(waiting)]
            uploads = [sockets.enter_context(_upload(busy)) for _ in range(each_way)]
            path = f"/files/{file.id}/content"
            downloads = [sockets.enter_context(_open(busy, "GET", path)) for _ in range(each_way)]
            with _trickling(uploads, downloads):
                queued = Job.objects.filter(revision__served_model=model).exclude(pk=job.pk)
                harness.wait_for(
                    lambda: (
                        _all_unanswered([*calls, *uploads])
                        and sum(each.open_requests for each in queued.all()) == waiting
                    )
                )
                loaded = _measure(setup, http, job)
                _all_unanswered([*calls, *uploads])
    return OpenCalls(waiting, 2 * each_way, *map(Growth.of, idle, loaded))


def _measure(setup: Setup, http: httpx.Client, job: Job) -> tuple[float, ...]:
    """The figures of `OpenCalls`, just now."""
    seconds = []
    for _ in range(setup.config.scaled(_READS)):
        time.sleep(_READ_PAUSE_SECONDS)
        seconds.append(http.get(f"/batches/{job}").raise_for_status().elapsed.total_seconds())
    web = psutil.Process(setup.stack.processes["web"].pid).children()
    with connection.cursor() as cursor:
        cursor.execute("SELECT count(*) FROM pg_stat_activity WHERE datname = current_database()")
        (connections,) = cursor.fetchone()
    return (
        statistics.median(seconds),
        statistics.quantiles(seconds, n=20, method="inclusive")[-1],
        sum(process.memory_info().rss for process in web) / 10**6,
        sum(process.num_threads() for process in web),
        connections,
    )


def _open(
    customer: openai.OpenAI, method: str, path: str, *headers: str, body: bytes = b""
) -> socket.socket:
    """Start a call on a bare socket, which costs this process no thread."""
    url = urlsplit(str(customer.base_url))
    call = socket.create_connection((url.hostname, url.port or 80))
    head = [f"{method} /v1{path} HTTP/1.1", f"Host: {url.netloc}", *headers]
    head.append(f"Authorization: Bearer {customer.api_key}")
    call.sendall("\r\n".join([*head, "", ""]).encode() + body)
    return call


def _chat(customer: openai.OpenAI, model: str, number: int) -> socket.socket:
    messages = [{"role": "user", "content": f"Question {number}"}]
    body = json.dumps({"model": model, "messages": messages, "max_tokens": MAX_TOKENS}).encode()
    headers = ("Content-Type: application/json", f"Content-Length: {len(body)}")
    return _open(customer, "POST", "/chat/completions", *headers, body=body)


def _upload(customer: openai.OpenAI) -> socket.socket:
    headers = ("Content-Type: multipart/form-data; boundary=b", f"Content-Length: {FILE_BYTES}")
    return _open(customer, "POST", "/files", *headers, body=_FORM_START)


@contextlib.contextmanager
def _trickling(uploads: list[socket.socket], downloads: list[socket.socket]) -> Iterator[None]:
    """Keep every transfer moving slowly, one after another."""
    if any(call.recv(12) != b"HTTP/1.1 200" for call in downloads):
        raise DomainError("A download was refused.")
    stop = threading.Event()

    def trickle() -> None:
        while True:
            for upload, download in zip(uploads, downloads, strict=True):
                if stop.wait(_TRICKLE_SECONDS / len(uploads)):
                    return
                upload.sendall(b"x" * _TRICKLE_BYTES)
                with contextlib.suppress(BlockingIOError):
                    download.recv(_TRICKLE_BYTES, socket.MSG_DONTWAIT)

    with ThreadPoolExecutor(1) as thread:
        moving = thread.submit(trickle)
        try:
            yield
        finally:
            stop.set()
        moving.result()


def _all_unanswered(calls: list[socket.socket]) -> bool:
    """True, or raises: a call that has ended would make the measurement too easy."""
    poll = select.poll()
    for call in calls:
        poll.register(call, select.POLLIN)
    if ended := dict(poll.poll(0)):
        reply = next(call for call in calls if call.fileno() in ended).recv(2**12)
        raise DomainError(f"{len(ended)} calls did not stay open: {reply.decode(errors='replace')}")
    return True
