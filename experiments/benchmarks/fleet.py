"""Benchmarks on rate-limited simulated workers: a large fleet, and one very slow worker."""

import statistics
import time
from dataclasses import dataclass

from experiments.benchmarks import batches
from experiments.benchmarks.cpu import cpu_seconds, describe_cpu, milliseconds_each
from experiments.benchmarks.harness import Harness
from experiments.benchmarks.load import Setup, requests_per_second, run_job, short_chats
from experiments.benchmarks.ratios import Spread
from scheduling.models import Job

WORKERS = 64
WORKER_RATE = 25  # A GPU that makes 5,000 tokens a second, in answers of 200.
ANSWER_TOKENS = 200
JOB_SECONDS = 20  # A job's duration with every worker at its limit.
WARM_UP_SECONDS = 3
IDLE_SECONDS = 10
_SETTLING_SECONDS = 1

SLOW_JOB_REQUESTS = 400
SLOWDOWN = 10


@dataclass(frozen=True, slots=True, kw_only=True)
class Fleet:
    workers: int
    limit_requests_per_second: int  # Of all the workers together.
    requests: int
    requests_per_second: list[float]  # From the create call to the output file.
    running_requests_per_second: list[float]  # While the job was in progress.
    cpu_ms_per_request: dict[str, float]
    idle_cores: dict[str, float]  # The share of a core that each process takes with no job.

    def __str__(self) -> str:
        running = statistics.median(self.running_requests_per_second)
        idle = ", ".join(f"{name} {cores:.1%}" for name, cores in self.idle_cores.items())
        return (
            f"{self.workers} simulated workers, limited to {self.limit_requests_per_second:,} "
            f"requests a second in all, finished {running:,.0f} while a job ran "
            f"({running / self.limit_requests_per_second:.0%}), and "
            f"{statistics.median(self.requests_per_second):,.0f} from its create call to its "
            f"output file.\n  CPU ms a request: {describe_cpu(self.cpu_ms_per_request)}\n"
            f"  Of a core, with the workers idle: {idle}"
        )


@dataclass(frozen=True, slots=True, kw_only=True)
class SlowWorker:
    ratio: float  # A job's time with the slow worker over its time without.
    spread: Spread
    requests: int
    seconds_with: list[float]
    seconds_without: list[float]

    def __str__(self) -> str:
        return (
            f"With a third simulated worker {SLOWDOWN} times slower, a job of {self.requests:,} "
            f"requests took {self.spread} times as long as on the two alone."
        )


def large_fleet(setup: Setup) -> Fleet:
    config, model = setup.config, setup.chat_model("fleet")
    workers = config.scaled(config.workers)
    limit = workers * config.worker_rate
    requests = config.job_size(JOB_SECONDS * limit)
    setup.say(f"Starting {workers} workers of {config.worker_rate} requests a second")
    jobs, cpu = [], []
    with setup.workers(model, [config.worker_rate * ANSWER_TOKENS] * workers) as harness:
        _run_fixed_length(harness, config.scaled(WARM_UP_SECONDS * limit))
        time.sleep(_SETTLING_SECONDS)
        began = time.perf_counter()
        with cpu_seconds(harness.all_processes) as idle:
            time.sleep(config.scaled(IDLE_SECONDS))
        idle_seconds = time.perf_counter() - began
        for _ in range(config.rounds):
            with cpu_seconds(harness.all_processes) as used:
                jobs.append(_run_fixed_length(harness, requests))
            cpu.append(used)
            setup.say(f"{requests_per_second(jobs[-1]):,.0f} billed requests a second")
    return Fleet(
        workers=workers,
        limit_requests_per_second=limit,
        requests=requests,
        requests_per_second=list(map(requests_per_second, jobs)),
        running_requests_per_second=[requests / _seconds_in_progress(job) for job in jobs],
        cpu_ms_per_request=milliseconds_each(cpu, requests),
        idle_cores={name: seconds / idle_seconds for name, seconds in idle.items()},
    )


def slow_worker(setup: Setup) -> SlowWorker:
    """Time a job on two workers, and on the same two plus a slow one, in alternation.

    The warm-up is too small to measure a worker, so the first round starts with speeds unknown.
    """
    config = setup.config
    speed, requests = config.worker_rate * ANSWER_TOKENS, config.job_size(SLOW_JOB_REQUESTS)
    without, with_slow = [], []
    with (
        setup.workers(setup.chat_model("pair"), [speed, speed]) as pair,
        setup.workers(setup.chat_model("trio"), [speed, speed, speed / SLOWDOWN]) as trio,
    ):
        for harness in (pair, trio):
            run_job(harness, short_chats(harness.model, 1, max_tokens=1))
        for _ in range(config.rounds):
            without.append(batches.seconds_taken(_run_fixed_length(pair, requests)))
            with_slow.append(batches.seconds_taken(_run_fixed_length(trio, requests)))
            setup.say(f"Two workers took {without[-1]:.1f} s; with a slow one, {with_slow[-1]:.1f}")
    spread = Spread.of(a / b for a, b in zip(with_slow, without, strict=True))
    return SlowWorker(
        ratio=spread.median,
        spread=spread,
        requests=requests,
        seconds_with=with_slow,
        seconds_without=without,
    )


def _run_fixed_length(harness: Harness, requests: int) -> Job:
    lines = short_chats(harness.model, requests, max_tokens=ANSWER_TOKENS, ignore_eos=True)
    return run_job(harness, lines)


def _seconds_in_progress(job: Job) -> float:
    if not (job.in_progress_at and job.finalizing_at):
        raise RuntimeError(f"{job} is {job.status}.")
    return (job.finalizing_at - job.in_progress_at).total_seconds()
