"""A live client's latency on a server that a batch shares, and how the batch then fills it."""

import contextlib
import math
import random
import statistics
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import httpx
import msgspec
from django.conf import settings
from prometheus_client.parser import text_string_to_metric_families

from billing.errors import DomainError
from experiments.benchmarks import batches
from experiments.benchmarks.harness import (
    Harness,
    connected_stack,
    start_processes,
    wait_while_running,
)
from experiments.benchmarks.text import words
from experiments.output import Say
from inferenceflow.stack.options import CPU_MODEL, StackOptions
from inferenceflow.stack.ports import LOOPBACK, free_port
from inferenceflow.stack.process import Process
from inferenceflow.stack.services import PYTHON
from inferenceflow.stack.stack import Stack
from scheduling.catalog.served_models import register_model
from scheduling.models import Job, ServedModel

_CONTEXT_TOKENS = 2048
_PAUSE_SECONDS = 0.25  # Between the live client's calls.
_LIVE = {"prompt_words": 8, "max_tokens": 8}
_BATCH = {"prompt_words": 30, "max_tokens": 24}
_LINES_PER_SLOT_SECOND = 5  # More than any server can finish.
_FULL = 0.9  # Of the slots.


@dataclass(frozen=True, slots=True)
class Latency:
    calls: int
    median: float
    p95: float
    slowest: float

    @classmethod
    def of(cls, seconds: list[float]) -> "Latency":
        ranked = sorted(seconds)
        p95 = ranked[math.ceil(0.95 * len(ranked)) - 1]
        return cls(len(ranked), statistics.median(ranked), p95, ranked[-1])

    def __str__(self) -> str:
        return (
            f"p95 {self.p95:.2f} s (median {self.median:.2f} s, slowest {self.slowest:.2f} s, "
            f"{self.calls} calls)"
        )


@dataclass(frozen=True, slots=True, kw_only=True)
class Sharing:
    engine: str
    slots: int
    alone: Latency
    beside_batch: Latency
    beside_plain_client: Latency  # Which keeps as many requests in flight, and never gives way.
    lines_beside_client: int
    seconds_to_fill: float
    batch_tokens_per_second: float
    plain_tokens_per_second: float
    lines_answered: int

    def describe(self) -> list[str]:
        beside, plain = self.beside_batch, self.beside_plain_client
        return [
            f"A live client of a {self.engine} server, alone: {self.alone}.",
            f"Beside a batch: {beside}, {beside.p95 / self.alone.p95:.2f} times. The batch "
            f"answered {self.lines_beside_client} lines meanwhile.",
            f"Beside a plain client with {self.slots} in flight: {plain}, "
            f"{plain.p95 / self.alone.p95:.2f} times.",
            f"The batch filled its {self.slots} slots {self.seconds_to_fill:.1f} s after the "
            f"client stopped, and made {self.batch_tokens_per_second:.1f} tokens a second, "
            f"against the plain client's {self.plain_tokens_per_second:.1f}. It answered "
            f"{self.lines_answered} lines in all, and failed none.",
        ]


class _Server:
    """A client of the server itself, as its other users are."""

    def __init__(self, url: str, model: str) -> None:
        self.url, self._model, self._rng = url, model, random.Random(0)
        limits = httpx.Limits(max_connections=None)
        self._http = httpx.Client(base_url=url, timeout=600, trust_env=False, limits=limits)

    def body(self, *, prompt_words: int, max_tokens: int) -> dict[str, Any]:
        messages = [{"role": "user", "content": words(self._rng, prompt_words)}]
        return {"messages": messages, "max_tokens": max_tokens, "ignore_eos": True}

    def is_up(self) -> bool:
        with contextlib.suppress(httpx.TransportError):
            return self._http.get("/v1/models").is_success
        return False

    def metric(self, name: str) -> float:
        lines = self._http.get("/metrics").text.splitlines()
        wanted = "\n".join(line for line in lines if line.startswith(f"vllm:{name}"))
        return sum(s.value for f in text_string_to_metric_families(wanted) for s in f.samples)

    def call(self, shape: dict[str, int]) -> float:
        """Makes one call, and returns its latency in seconds."""
        body = self.body(**shape) | {"model": self._model}
        response = self._http.post("/v1/chat/completions", json=body)
        return response.raise_for_status().elapsed.total_seconds()

    def live_latency(self, seconds: float) -> Latency:
        latencies, end = [], time.monotonic() + seconds
        while time.monotonic() < end:
            latencies.append(self.call(_LIVE))
            time.sleep(_PAUSE_SECONDS)
        return Latency.of(latencies)

    def tokens_per_second(self, seconds: float) -> float:
        before = self.metric("generation_tokens_total")
        time.sleep(seconds)
        return (self.metric("generation_tokens_total") - before) / seconds

    @contextlib.contextmanager
    def plain_client(self, in_flight: int) -> Iterator[None]:
        stop = threading.Event()

        def keep_calling(_: int) -> None:
            while not stop.is_set():
                self.call(_BATCH)

        with ThreadPoolExecutor(in_flight) as pool:
            callers = pool.map(keep_calling, range(in_flight))
            try:
                yield
            finally:
                stop.set()
        list(callers)


def measure(options: StackOptions, *, slots: int, seconds: float, say: Say) -> Sharing:
    with connected_stack(options) as stack:
        model = register_model(options.model or CPU_MODEL, context_length=_CONTEXT_TOKENS)
        port = free_port()
        server = _Server(f"http://{LOOPBACK}:{port}", model.name)
        say("Starting the server.")
        with _server_process(stack, model, options, port) as process:
            wait_while_running([process], server.is_up)
            command = [*PYTHON, "workers", f"--model={model.name}", "--engine=server"]
            command += [f"--server-url={server.url}", f"--slots={slots}"]
            worker = Process("worker", command, logs=stack.home.logs, env=stack.env)
            with start_processes(stack, model, [worker], workers=1) as harness:
                return _measure(harness, server, options.engine, slots, seconds, say)


def _server_process(stack: Stack, model: ServedModel, options: StackOptions, port: int) -> Process:
    spec = msgspec.json.encode(model.current_revision.spec).decode()
    command = ["workers.engines.vllm.api_server", str(port), spec, *options.engine_args]
    if speed := options.simulated_speed:
        command = ["workers.engines.simulated_server", str(port), model.name, str(speed)]
    return Process("server", [*PYTHON, *command], logs=stack.home.logs, stop_seconds=1)


def _measure(
    harness: Harness, server: _Server, engine: str, slots: int, seconds: float, say: Say
) -> Sharing:
    def is_full() -> bool:
        return server.metric("num_requests_running") >= _FULL * slots

    def wait_until_full() -> float:
        began = time.monotonic()
        harness.wait_for(lambda: is_full() or answered() == count)
        if answered() == count:
            raise DomainError("The batch ended before it filled the server: give fewer --slots.")
        return time.monotonic() - began

    def answered() -> int:
        job.refresh_from_db()
        return job.answered_requests

    count = min(int(_LINES_PER_SLOT_SECOND * slots * seconds), settings.MAX_FILE_LINES)
    customer = batches.new_customer(harness.stack)
    bodies = (server.body(**_BATCH) for _ in range(count))
    job = batches.submit(
        customer, batches.batch_lines(harness.model.name, Job.Endpoint.CHAT, bodies)
    )
    say("The batch fills the server, and the live client joins it.")
    wait_until_full()
    before = answered()
    beside_batch = server.live_latency(seconds)
    lines_beside_client = answered() - before
    say(f"It had {beside_batch}, and now stops.")
    seconds_to_fill = wait_until_full()
    batch_rate = server.tokens_per_second(seconds / 3)
    harness.wait_for(lambda: answered() > before + lines_beside_client)
    say(f"The batch filled it in {seconds_to_fill:.1f} s, at {batch_rate:.1f} tokens a second.")
    customer.batches.cancel(job.public_id)
    lines_answered = answered()
    if job.errors_by_code.keys() - {"batch_cancelled"}:
        raise DomainError(f"Requests failed: {job.errors_by_code}.")
    batches.check_billed(batches.wait_for_end(harness, [job])[0])
    harness.processes[0].stop()
    alone = server.live_latency(seconds / 3)
    say(f"Alone, the live client had {alone}. A plain client now fills the server.")
    with server.plain_client(slots):
        wait_while_running([], is_full)
        plain_rate = server.tokens_per_second(seconds / 3)
        beside_plain = server.live_latency(seconds / 6)
    return Sharing(
        engine=engine,
        slots=slots,
        alone=alone,
        beside_batch=beside_batch,
        beside_plain_client=beside_plain,
        lines_beside_client=lines_beside_client,
        seconds_to_fill=seconds_to_fill,
        batch_tokens_per_second=batch_rate,
        plain_tokens_per_second=plain_rate,
        lines_answered=lines_answered,
    )
