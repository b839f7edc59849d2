"""First predictions against real finishes, on a new deployment just after `calibrate`."""

import random
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass

from experiments.benchmarks.batches import (
    chat_lines,
    new_customer,
    seconds_taken,
    submit,
    when_ended,
)
from experiments.benchmarks.bench import Bench, bench_of, connected_stack
from inferenceflow.operations.calibration import Calibration
from inferenceflow.stack.options import StackOptions, default_model
from scheduling.catalog.served_models import register_model
from scheduling.models import Job

_THINGS = ("apples", "books", "chairs", "lamps", "bicycles", "pencils", "tickets", "plants")
_PLACES = ("shop", "school", "library", "farm", "harbour", "museum", "garden", "station")
_WAVES = (1, 2, 3)  # Jobs sent together, so that some queue behind others.
_SIZES = (2, 4, 8, 16, 32)


@dataclass(frozen=True, slots=True)
class Task:
    instruction: str
    sentences: int
    max_tokens: int


# The model ends its answers where it likes, so their lengths are not known in advance.
TASKS = (
    Task("Is this about business? Answer yes or no.", 2, 8),
    Task("How many things are there in all?", 2, 48),
    Task("Sum this up in one sentence.", 10, 32),
    Task("Go on with the story.", 1, 80),
)


@dataclass(frozen=True, slots=True, kw_only=True)
class Sending:
    gap: float = 0  # Seconds between a wave's jobs.
    wave: int | None = None  # Their number, if not one to three.
    largest_first: bool = False


@dataclass(frozen=True, slots=True, kw_only=True)
class Verdict:
    requests: int
    max_tokens: int
    other_jobs: int
    real_seconds: float
    predicted_seconds: float
    bound_seconds: float


@dataclass(frozen=True, slots=True, kw_only=True)
class Accuracy:
    engine: str
    hardware: str
    jobs: int
    queued_behind_others: int
    median_error: float
    within_bound: float
    median_bound_over_real: float
    verdicts: list[Verdict]


def measure(
    options: StackOptions,
    *,
    jobs: int,
    seed: int,
    calibrate_for: int,
    say: Callable[[str], None],
    sending: Sending,
) -> Accuracy:
    with connected_stack(options) as stack:
        model = register_model(options.model or default_model())
        say("Starting an engine")
        with bench_of(stack, model, options) as bench:
            Calibration(model, seconds=calibrate_for, say=say).run()
            verdicts = _run_waves(bench, jobs, sending, random.Random(seed), say)
            worker = bench.worker
    return Accuracy(
        engine=worker.engine,
        hardware=worker.hardware,
        jobs=len(verdicts),
        queued_behind_others=sum(v.other_jobs > 0 for v in verdicts),
        median_error=statistics.median(
            abs(v.predicted_seconds / v.real_seconds - 1) for v in verdicts
        ),
        within_bound=statistics.mean(v.real_seconds <= v.bound_seconds for v in verdicts),
        median_bound_over_real=statistics.median(
            v.bound_seconds / v.real_seconds for v in verdicts
        ),
        verdicts=verdicts,
    )


def _run_waves(
    bench: Bench,
    jobs: int,
    sending: Sending,
    draw: random.Random,
    say: Callable[[str], None],
) -> list[Verdict]:
    customer = new_customer(bench.stack)
    verdicts: list[Verdict] = []
    while len(verdicts) < jobs:
        size = draw.choice((sending.wave,) if sending.wave else _WAVES)
        drawn = [
            ([_prompt(task, draw) for _ in range(draw.choice(_SIZES))], task.max_tokens)
            for task in draw.choices(TASKS, k=min(size, jobs - len(verdicts)))
        ]
        if sending.largest_first:
            drawn.sort(key=lambda job: _rough_tokens(*job), reverse=True)
        wave: list[Job] = []
        for prompts, max_tokens in drawn:
            lines = chat_lines(bench.model.name, prompts, max_tokens=max_tokens)
            time.sleep(sending.gap if wave else 0)
            wave.append(submit(customer, lines))
        for verdict in map(_judge, when_ended(bench, wave)):
            say(
                f"Predicted {verdict.predicted_seconds:.1f} s and at most "
                f"{verdict.bound_seconds:.1f} s; took {verdict.real_seconds:.1f} s"
            )
            verdicts.append(verdict)
    return verdicts


def _rough_tokens(prompts: list[str], max_tokens: int) -> int:
    return sum(len(prompt.split()) + max_tokens for prompt in prompts)


def _prompt(task: Task, draw: random.Random) -> str:
    sentences = (
        f"The {draw.choice(_PLACES)} has {draw.randrange(2, 500)} {draw.choice(_THINGS)} today."
        for _ in range(draw.randint(task.sentences, 2 * task.sentences))
    )
    return f"{' '.join(sentences)} {task.instruction}"


def _judge(job: Job) -> Verdict:
    first = job.predictions.get(is_first=True)
    return Verdict(
        requests=job.total_requests,
        max_tokens=job.highest_limit,
        other_jobs=first.provenance["other_jobs"],
        real_seconds=seconds_taken(job),
        predicted_seconds=(first.finish_at - job.created_at).total_seconds(),
        bound_seconds=(first.finish_by - job.created_at).total_seconds(),
    )
