"""Embedding jobs on the instant simulated engine: with large answers, and with large lines."""

import random
import statistics
import time
from collections.abc import Iterator
from dataclasses import dataclass

from billing.errors import DomainError
from experiments.benchmarks import batches
from experiments.benchmarks.cpu import cpu_seconds, describe_cpu, milliseconds_each
from experiments.benchmarks.load import Setup, requests_per_second, run_job
from experiments.benchmarks.memory import peak_megabytes
from experiments.benchmarks.text import cyrillic_words
from experiments.benchmarks.workloads import WORKLOADS
from experiments.tiny_model import write_tiny_model
from scheduling.catalog.served_models import register_model
from scheduling.models import Job, ServedModel

DIMENSIONS = 1024
REQUESTS = 5000
CONTEXT_TOKENS = 8192

LARGE_LINES = 66
TEXTS_IN_A_LARGE_LINE = 400
WORDS_IN_A_LARGE_TEXT = 545  # 6,000 bytes, so a line has 2.4 MB.
GIVE_UP_SECONDS = 600


@dataclass(frozen=True, slots=True, kw_only=True)
class Embeddings:
    dimensions: int
    requests: int
    requests_per_second: list[float]
    cpu_ms_per_request: dict[str, float]
    peak_megabytes: dict[str, float]

    def __str__(self) -> str:
        return (
            f"Simulated embeddings of {self.dimensions:,} dimensions were billed at "
            f"{statistics.median(self.requests_per_second):,.0f} requests a second, and the "
            f"dispatcher's memory peaked at {self.peak_megabytes['dispatcher']:,.0f} MB.\n"
            f"  CPU ms a request: {describe_cpu(self.cpu_ms_per_request)}"
        )


@dataclass(frozen=True, slots=True, kw_only=True)
class LargeLines:
    lines: int
    line_bytes: int
    answered: int
    status: str
    seconds: float  # From the create call, until the job ended or timed out.
    peak_megabytes: dict[str, float]

    def __str__(self) -> str:
        peaks = ", ".join(f"{name} {peak:,.0f}" for name, peak in self.peak_megabytes.items())
        return (
            f"Of {self.lines} embedding lines of {self.line_bytes / 10**6:.1f} MB of Cyrillic, "
            f"{self.answered} were answered in {self.seconds:.0f} s ({self.status}).\n"
            f"  Peak memory in MB: {peaks}"
        )


def large_vectors(setup: Setup) -> Embeddings:
    model, requests = _register(setup, "vectors", DIMENSIONS), setup.config.job_size(REQUESTS)
    lines = WORKLOADS["embed"].lines(model.current_revision.spec, requests, seed=0)
    rates, cpu = [], []
    with setup.workers(model, [None]) as harness, peak_megabytes(harness.all_processes) as peaks:
        run_job(harness, lines[: max(1, requests // 10)], Job.Endpoint.EMBEDDINGS)  # A warm-up.
        for _ in range(setup.config.rounds):
            with cpu_seconds(harness.all_processes) as used:
                rates.append(requests_per_second(run_job(harness, lines, Job.Endpoint.EMBEDDINGS)))
            cpu.append(used)
            setup.say(f"{rates[-1]:,.0f} billed embeddings a second")
    return Embeddings(
        dimensions=DIMENSIONS,
        requests=requests,
        requests_per_second=rates,
        cpu_ms_per_request=milliseconds_each(cpu, requests),
        peak_megabytes=peaks,
    )


def large_lines(setup: Setup) -> LargeLines:
    """Run a job of very large lines. A timeout is reported as a result, not raised."""
    model, count = _register(setup, "large-lines", 64), setup.config.scaled(LARGE_LINES)
    setup.say(f"Running {count} large lines")
    dispatcher = setup.stack.processes["dispatcher"]
    first_pid = dispatcher.pid
    with (
        setup.workers(model, [None]) as harness,
        batches.new_customer(setup.stack) as customer,
        peak_megabytes(harness.all_processes) as peaks,
    ):
        lines = cyrillic_lines(model.name, count)
        job = batches.submit(customer, lines, endpoint=Job.Endpoint.EMBEDDINGS)
        began, active = time.monotonic(), Job.objects.filter(pk=job.pk, status__in=Job.ACTIVE)
        deadline = began + setup.config.give_up_seconds
        harness.wait_for(lambda: not active.exists() or time.monotonic() > deadline)
        seconds = time.monotonic() - began
        job.refresh_from_db()
    if dispatcher.pid != first_pid:
        raise DomainError("The dispatcher died on the large lines, so its peak memory is unknown.")
    return LargeLines(
        lines=count,
        line_bytes=len(next(cyrillic_lines(model.name, 1))),
        answered=job.answered_requests,
        status=job.status,
        seconds=seconds,
        peak_megabytes=peaks,
    )


def cyrillic_lines(model: str, count: int) -> Iterator[bytes]:
    """Embedding lines of Cyrillic text, which triples in size when it is escaped for JSON."""
    rng, texts = random.Random(0), range(TEXTS_IN_A_LARGE_LINE)
    bodies = (
        {"input": [cyrillic_words(rng, WORDS_IN_A_LARGE_TEXT) for _ in texts]} for _ in range(count)
    )
    return batches.batch_lines(model, Job.Endpoint.EMBEDDINGS, bodies)


def _register(setup: Setup, name: str, dimensions: int) -> ServedModel:
    """Register an embedding model with one token per byte, the most that any tokenizer gives."""
    folder = write_tiny_model(
        setup.stack.home.path / name,
        "",
        architectures=["BertModel"],
        hidden_size=dimensions,
        max_position_embeddings=CONTEXT_TOKENS,
    )
    return register_model(str(folder))
