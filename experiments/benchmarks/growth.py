"""How the control plane's figures change between a small case and a large one."""

import statistics
import time
from collections.abc import Mapping
from typing import Any

import httpx

from experiments.benchmarks import batches
from experiments.benchmarks.harness import Harness
from experiments.benchmarks.load import Setup, requests_per_second, run_job, short_chats
from experiments.benchmarks.memory import peak_megabytes
from experiments.benchmarks.ratios import Growth
from experiments.benchmarks.throughput import REQUESTS
from scheduling.models import Job

FILE_MEGABYTES = (20, 200)
FILE_PROMPT_WORDS = 350  # Lines of 2 KB.
WORKERS = 16
STATUS_READS = 400
_STATUS_PAUSE_SECONDS = 0.005

# Each figure's title in the table, and the factor that gives its unit.
_ROWS = {
    "queue_pass_seconds": ("A pass, 10,000 against 1,000,000 queued (ms)", 1000),
    "tenants_pass_seconds": ("A pass, 10 against 1,000 tenants (ms)", 1000),
    "workers_requests_per_second": ("Requests a second, 1 against 16 workers", 1),
    "file_seconds": ("A file of 20 against 200 MB (s)", 1),
    "status_p95_seconds": ("A status read, idle against loaded (95%, ms)", 1000),
}


def table_rows(figures: Mapping[str, Any]) -> list[list[str]]:
    """A table row for each figure that was measured."""
    rows = {title: (figures[key], unit) for key, (title, unit) in _ROWS.items() if key in figures}
    if peaks := figures.get("file_peak_megabytes"):
        name = max(peaks, key=lambda each: peaks[each].large - peaks[each].small)
        rows[f"The peak memory that grew most with the file, of {name} (MB)"] = (peaks[name], 1)
    return [
        [title, f"{row.small * unit:,.1f}", f"{row.large * unit:,.1f}", f"{row.ratio:.2f}"]
        for title, (row, unit) in rows.items()
    ]


def by_workers(setup: Setup) -> Growth:
    """Requests a second, on one instant worker and on many."""
    model, rates = setup.chat_model("instant"), []
    for workers in (1, setup.config.scaled(WORKERS)):
        setup.say(f"Running a job on {workers} instant worker(s)")
        with setup.workers(model, [None] * workers) as harness:
            _warm_up(setup, harness)
            lines = short_chats(model, setup.config.job_size(REQUESTS))
            rates.append(requests_per_second(run_job(harness, lines)))
    return Growth.of(*rates)


def status_reads(setup: Setup) -> Growth:
    """The p95 seconds of a batch's status read: after the batch has ended, and while it runs."""
    setup.say("Reading a batch's status, idle and under load")
    model = setup.chat_model("status")
    with (
        setup.workers(model, [None]) as harness,
        batches.new_customer(setup.stack) as customer,
        httpx.Client(base_url=setup.stack.base_url, headers=customer.auth_headers) as http,
    ):
        job = batches.submit(customer, short_chats(model, setup.config.job_size(2 * REQUESTS)))
        harness.wait_for(Job.objects.filter(pk=job.pk, in_progress_at__isnull=False).exists)

        def read() -> tuple[float, bool]:
            time.sleep(_STATUS_PAUSE_SECONDS)
            response = http.get(f"/batches/{job.public_id}").raise_for_status()
            return response.elapsed.total_seconds(), response.json()["status"] == "in_progress"

        loaded = [read()]
        while len(loaded) < 2 or loaded[-1][1]:
            loaded.append(read())
        batches.wait_for_answers(harness, job)
        idle = [read() for _ in range(setup.config.scaled(STATUS_READS))]
    return Growth.of(*(_p95([seconds for seconds, _ in reads]) for reads in (idle, loaded)))


def _p95(values: list[float]) -> float:
    return statistics.quantiles(values, n=20, method="inclusive")[-1]


def by_file_size(setup: Setup) -> tuple[Growth, dict[str, Growth]]:
    """A small and a large file's seconds, and each process's peak memory in MB."""
    setup.say("Running a small and a large file")
    with setup.workers(setup.chat_model("files"), [None]) as harness:
        _warm_up(setup, harness)
        (small, before), (large, after) = (_file(setup, harness, size) for size in FILE_MEGABYTES)
    return Growth.of(small, large), {name: Growth.of(before[name], after[name]) for name in before}


def _file(setup: Setup, harness: Harness, megabytes: int) -> tuple[float, dict[str, float]]:
    """Seconds from upload to the end of the download, and each process's peak memory in MB."""
    line_bytes = statistics.mean(map(len, short_chats(harness.model, 100, FILE_PROMPT_WORDS)))
    count = setup.config.scaled(round(megabytes * 10**6 / line_bytes))
    lines = short_chats(harness.model, count, FILE_PROMPT_WORDS)
    with (
        batches.new_customer(harness.stack) as customer,
        peak_megabytes(harness.all_processes) as peaks,
    ):
        began = time.perf_counter()
        job = batches.wait_for_answers(harness, batches.submit(customer, lines))
        output = job.output_file.public_id if job.output_file else ""
        with customer.files.with_streaming_response.content(output) as download:
            for _ in download.iter_bytes():
                pass
        seconds = time.perf_counter() - began
    return seconds, peaks


def _warm_up(setup: Setup, harness: Harness) -> None:
    run_job(harness, short_chats(harness.model, setup.config.scaled(1000)))
