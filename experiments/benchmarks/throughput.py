"""Billed requests a second on the instant simulated engine, against stock Celery's no-op tasks."""

import statistics
import time
from dataclasses import dataclass

from redis import Redis

from experiments.benchmarks import no_op
from experiments.benchmarks.cpu import cpu_seconds, describe_cpu, milliseconds_each
from experiments.benchmarks.harness import wait_while_running
from experiments.benchmarks.load import Setup, requests_per_second, run_job, short_chats
from experiments.benchmarks.ratios import Spread
from inferenceflow.stack.process import Process
from inferenceflow.stack.services import PYTHON

REQUESTS = 20_000
TASKS_PER_REQUEST = 0.4  # So that both sides take about as long.


@dataclass(frozen=True, slots=True, kw_only=True)
class Throughput:
    ratio: float
    spread: Spread
    requests_per_second: list[float]
    celery_tasks_per_second: list[float]
    cpu_ms_per_request: dict[str, float]

    def __str__(self) -> str:
        return (
            f"On the instant simulated engine, {statistics.median(self.requests_per_second):,.0f} "
            f"requests a second were billed: {self.spread} times stock Celery's rate of no-op "
            f"tasks.\n  CPU ms a request: {describe_cpu(self.cpu_ms_per_request)}"
        )


def against_celery(setup: Setup) -> Throughput:
    url, model = setup.stack.env["REDIS_URL"], setup.chat_model("throughput")
    no_op.app.conf.update(broker_url=url)
    command = [*PYTHON, "celery", f"--app={no_op.__name__}", f"--broker={url}", "worker"]
    command += ["--pool=prefork", "--concurrency=2", "--hostname=no-op@%h"]
    requests = setup.config.job_size(REQUESTS)
    ours, theirs, cpu = [], [], []
    with (
        Process("no-op", command, logs=setup.stack.home.logs) as celery,
        Redis.from_url(url) as redis,
        setup.workers(model, [None]) as harness,
    ):

        def tasks_per_second(count: int) -> float:
            began = time.perf_counter()
            for _ in range(count):
                no_op.no_op.delay()
            wait_while_running([celery], lambda: not redis.llen(no_op.QUEUE), poll_seconds=0.02)
            return count / (time.perf_counter() - began)

        tasks_per_second(100)  # Both warm up.
        run_job(harness, short_chats(model, setup.config.scaled(1000)))
        for _ in range(setup.config.rounds):
            theirs.append(tasks_per_second(max(2, round(TASKS_PER_REQUEST * requests))))
            with cpu_seconds(harness.all_processes) as used:
                ours.append(requests_per_second(run_job(harness, short_chats(model, requests))))
            cpu.append(used)
            setup.say(f"{ours[-1]:,.0f} billed requests a second; Celery ran {theirs[-1]:,.0f}")
    spread = Spread.of(a / b for a, b in zip(ours, theirs, strict=True))
    return Throughput(
        ratio=spread.median,
        spread=spread,
        requests_per_second=ours,
        celery_tasks_per_second=theirs,
        cpu_ms_per_request=milliseconds_each(cpu, requests),
    )
