"""What the control plane can carry, billing included, when the engine takes no time."""

import random
import statistics
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import httpx
import openai
from redis import Redis

from billing.errors import DomainError
from experiments.benchmarks import batches, no_op
from experiments.benchmarks.bench import Bench, bench_of, connected_stack, wait_while_running
from experiments.benchmarks.memory import peak_megabytes
from experiments.benchmarks.passes import time_passes
from experiments.benchmarks.prose import words
from experiments.benchmarks.ratios import Growth, Spread
from inferenceflow.stack.options import StackOptions, default_model
from inferenceflow.stack.part import Part
from inferenceflow.stack.services import PYTHON
from scheduling.fleet.catalog import register_model
from scheduling.models import Job

REQUESTS = 20_000
TASKS = 8000
PROMPT_WORDS = 12
MAX_TOKENS = 32
FILE_MEGABYTES = (20, 200)
FILE_PROMPT_WORDS = 350  # Lines of 2 KB.
WORKERS = 16
STATUS_READS = 400
_STATUS_PAUSE_SECONDS = 0.005


@dataclass(frozen=True, slots=True, kw_only=True)
class Throughput:
    ratio: float
    spread: Spread
    requests_per_second: list[float]
    celery_tasks_per_second: list[float]


@dataclass(frozen=True, slots=True, kw_only=True)
class Figures:
    throughput: Throughput
    status_p95_seconds: Growth  # Idle, and under full load.
    file_seconds: Growth
    file_peak_megabytes: dict[str, Growth]  # Of each part's largest process.
    workers_requests_per_second: Growth
    queue_pass_seconds: Growth
    tenants_pass_seconds: Growth

    def growth_rows(self) -> list[list[str]]:
        peaks = self.file_peak_megabytes
        part = max(peaks, key=lambda name: peaks[name].large - peaks[name].small)
        rows = {
            "A pass, 10,000 against 1,000,000 queued (ms)": (self.queue_pass_seconds, 1000),
            "A pass, 10 against 1,000 tenants (ms)": (self.tenants_pass_seconds, 1000),
            "Requests a second, 1 against 16 workers": (self.workers_requests_per_second, 1),
            "A file of 20 against 200 MB (s)": (self.file_seconds, 1),
            f"The peak memory that grew most with it, of {part} (MB)": (peaks[part], 1),
            "A status read, idle against loaded (95%, ms)": (self.status_p95_seconds, 1000),
        }
        return [
            [name, f"{row.small * unit:,.1f}", f"{row.large * unit:,.1f}", f"{row.ratio:.2f}"]
            for name, (row, unit) in rows.items()
        ]


def measure(
    model_name: str | None, *, rounds: int, scale: float, say: Callable[[str], None]
) -> Figures:
    """`scale` shrinks all work, to rehearse."""
    options = StackOptions(engine="simulated")
    with connected_stack(options) as stack:
        model = register_model(model_name or default_model())
        with bench_of(stack, model, options) as bench, batches.new_customer(stack) as customer:
            load = _Load(bench, customer, scale)
            throughput = _against_celery(load, rounds, say)
            say("Reading a batch's status, idle and under load")
            status = _status(load)
            say("Running a small and a large file")
            (small, small_peaks), (large, large_peaks) = (_file(load, n) for n in FILE_MEGABYTES)
            alone = load.requests_per_second()
        workers = max(2, round(WORKERS * scale))
        say(f"Starting {workers} workers")
        with (
            bench_of(stack, model, replace(options, workers=workers)) as bench,
            batches.new_customer(stack) as customer,
        ):
            together = _Load(bench, customer, scale).requests_per_second()
        queue, tenants = time_passes(stack, model, options, scale, say)
    return Figures(
        throughput=throughput,
        status_p95_seconds=status,
        file_seconds=Growth.of(small, large),
        file_peak_megabytes={n: Growth.of(small_peaks[n], large_peaks[n]) for n in small_peaks},
        workers_requests_per_second=Growth.of(alone, together),
        queue_pass_seconds=queue,
        tenants_pass_seconds=tenants,
    )


@dataclass(frozen=True, slots=True)
class _Load:
    bench: Bench
    customer: openai.OpenAI
    scale: float

    def scaled(self, count: int) -> int:
        return max(2, round(count * self.scale))

    def lines(self, count: int, prompt_words: int = PROMPT_WORDS) -> Iterator[bytes]:
        draw = random.Random(0)
        prompts = (words(draw, prompt_words) for _ in range(count))
        return batches.chat_lines(self.bench.model.name, prompts, max_tokens=MAX_TOKENS)

    def submit(self, requests: int) -> Job:
        return batches.submit(self.customer, self.lines(self.scaled(requests)))

    def requests_per_second(self, requests: int = REQUESTS) -> float:
        job = batches.when_answered(self.bench, self.submit(requests))
        if not (job.hold and job.hold.captured_micro_usd == job.price.cost(job.usage) > 0):
            raise DomainError(f"{job} was not billed for what it used.")
        return job.answered_requests / batches.seconds_taken(job)


def _against_celery(load: _Load, rounds: int, say: Callable[[str], None]) -> Throughput:
    stack = load.bench.stack
    url = stack.env["REDIS_URL"]
    no_op.app.conf.update(broker_url=url)
    command = [*PYTHON, "celery", f"--app={no_op.__name__}", f"--broker={url}", "worker"]
    command += ["--pool=prefork", "--concurrency=2", "--hostname=no-op@%h"]
    ours, theirs = [], []
    with Part("no-op", command, logs=stack.home.logs) as celery, Redis.from_url(url) as redis:

        def tasks_per_second(count: int) -> float:
            began = time.perf_counter()
            for _ in range(count):
                no_op.no_op.delay()
            wait_while_running([celery], lambda: not redis.llen(no_op.QUEUE), poll_seconds=0.02)
            return count / (time.perf_counter() - began)

        tasks_per_second(100)  # Both warm up.
        load.requests_per_second(1000)
        for _ in range(rounds):
            theirs.append(tasks_per_second(load.scaled(TASKS)))
            ours.append(load.requests_per_second())
            say(f"{ours[-1]:,.0f} billed requests a second; Celery ran {theirs[-1]:,.0f} tasks")
    spread = Spread.of(a / b for a, b in zip(ours, theirs, strict=True))
    return Throughput(
        ratio=spread.median, spread=spread, requests_per_second=ours, celery_tasks_per_second=theirs
    )


def _status(load: _Load) -> Growth:
    """Of a running batch, for as long as it runs; and of the same batch once all is quiet."""
    job = load.submit(2 * REQUESTS)
    load.bench.wait_for(Job.objects.filter(pk=job.pk, in_progress_at__isnull=False).exists)
    key = {"Authorization": f"Bearer {load.customer.api_key}"}
    with httpx.Client(base_url=load.bench.stack.base_url, headers=key) as http:

        def read() -> tuple[float, bool]:
            time.sleep(_STATUS_PAUSE_SECONDS)
            response = http.get(f"/batches/{job.public_id}").raise_for_status()
            return response.elapsed.total_seconds(), response.json()["status"] == "in_progress"

        loaded = [read()]
        while len(loaded) < 2 or loaded[-1][1]:
            loaded.append(read())
        batches.when_answered(load.bench, job)
        idle = [read() for _ in range(load.scaled(STATUS_READS))]
    return Growth.of(*(_p95([seconds for seconds, _ in reads]) for reads in (idle, loaded)))


def _p95(values: list[float]) -> float:
    return statistics.quantiles(values, n=20, method="inclusive")[-1]


def _file(load: _Load, megabytes: int) -> tuple[float, dict[str, float]]:
    """From the upload to the end of the download, and each part's peak memory meanwhile."""
    line_bytes = statistics.mean(map(len, load.lines(100, FILE_PROMPT_WORDS)))
    lines = load.lines(load.scaled(round(megabytes * 10**6 / line_bytes)), FILE_PROMPT_WORDS)
    with peak_megabytes([*load.bench.stack.parts.values(), *load.bench.parts]) as peaks:
        began = time.perf_counter()
        job = batches.when_answered(load.bench, batches.submit(load.customer, lines))
        output = job.output_file.public_id if job.output_file else ""
        with load.customer.files.with_streaming_response.content(output) as download:
            for _ in download.iter_bytes():
                pass
        seconds = time.perf_counter() - began
    return seconds, peaks
