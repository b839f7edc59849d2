"""Compares first predictions with real finish times, on a new deployment after `calibrate`."""

import math
import random
import statistics
import time
from dataclasses import dataclass, replace

from experiments.benchmarks import batches, generated
from experiments.benchmarks.harness import Harness, connected_stack, start_workers
from experiments.benchmarks.workloads import Workload
from experiments.output import Say
from inferenceflow.operations.calibration import Calibration
from inferenceflow.stack.options import StackOptions, default_model
from scheduling.catalog.served_models import register_model
from scheduling.models import Job

_THINGS = ("apples", "books", "chairs", "lamps", "bicycles", "pencils", "tickets", "plants")
_PLACES = ("shop", "school", "library", "farm", "harbour", "museum", "garden", "station")
_WAVES = (1, 2, 3)  # Jobs sent together, so that some queue behind others.
_SIZES = (2, 4, 8, 16, 32)


@dataclass(frozen=True, slots=True)
class PromptKind:
    instruction: str
    sentences: int
    max_tokens: int


# The model ends its answers where it likes, so their lengths are not known in advance.
PROMPT_KINDS = (
    PromptKind("Is this about business? Answer yes or no.", 2, 8),
    PromptKind("How many things are there in all?", 2, 48),
    PromptKind("Sum this up in one sentence.", 10, 32),
    PromptKind("Go on with the story.", 1, 80),
)


@dataclass(frozen=True, slots=True, kw_only=True)
class Arrivals:
    gap: float = 0  # Seconds between a wave's jobs.
    wave: int | None = None  # Jobs in a wave. None draws one to three.
    largest_first: bool = False


@dataclass(frozen=True, slots=True, kw_only=True)
class JobResult:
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
    verdicts: list[JobResult]


def measure(
    options: StackOptions,
    *,
    jobs: int,
    seed: int,
    calibrate_for: int,
    say: Say,
    arrivals: Arrivals,
    workload: Workload | None = None,
    requests: int = 0,
) -> Accuracy:
    with connected_stack(options) as stack:
        source = options.model or default_model()
        if generated.is_generated(source):
            source = generated.write_chat_model(stack.home.path)
            options = replace(options, engine_args=generated.ENGINE_ARGUMENTS)
        model = register_model(source)
        say("Starting an engine")
        with start_workers(stack, model, options) as harness:
            Calibration(model, seconds=calibrate_for, say=say).run()
            if workload:
                verdicts = [_run_one(harness, workload, requests, seed + n) for n in range(jobs)]
            else:
                verdicts = _run_waves(harness, jobs, arrivals, random.Random(seed), say)
            worker = harness.worker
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


def _run_one(harness: Harness, workload: Workload, requests: int, seed: int) -> JobResult:
    documents = math.ceil(requests / workload.lines_per_document)
    lines = workload.lines(harness.model.current_revision.spec, documents, seed)
    job = batches.submit(batches.new_customer(harness.stack), lines)
    return _result_of(batches.wait_for_answers(harness, job))


def _run_waves(
    harness: Harness, jobs: int, arrivals: Arrivals, rng: random.Random, say: Say
) -> list[JobResult]:
    customer = batches.new_customer(harness.stack)
    verdicts: list[JobResult] = []
    while len(verdicts) < jobs:
        size = rng.choice((arrivals.wave,) if arrivals.wave else _WAVES)
        drawn = [
            ([_prompt(kind, rng) for _ in range(rng.choice(_SIZES))], kind.max_tokens)
            for kind in rng.choices(PROMPT_KINDS, k=min(size, jobs - len(verdicts)))
        ]
        if arrivals.largest_first:
            drawn.sort(key=lambda job: _rough_tokens(*job), reverse=True)
        wave: list[Job] = []
        for prompts, max_tokens in drawn:
            lines = batches.chat_lines(harness.model.name, prompts, max_tokens=max_tokens)
            time.sleep(arrivals.gap if wave else 0)
            wave.append(batches.submit(customer, lines))
        for result in map(_result_of, batches.wait_for_end(harness, wave)):
            say(
                f"Predicted {result.predicted_seconds:.1f} s and at most "
                f"{result.bound_seconds:.1f} s; took {result.real_seconds:.1f} s"
            )
            verdicts.append(result)
    return verdicts


def _rough_tokens(prompts: list[str], max_tokens: int) -> int:
    return sum(len(prompt.split()) + max_tokens for prompt in prompts)


def _prompt(kind: PromptKind, rng: random.Random) -> str:
    sentences = (
        f"The {rng.choice(_PLACES)} has {rng.randrange(2, 500)} {rng.choice(_THINGS)} today."
        for _ in range(rng.randint(kind.sentences, 2 * kind.sentences))
    )
    return f"{' '.join(sentences)} {kind.instruction}"


def _result_of(job: Job) -> JobResult:
    first = job.predictions.get(is_first=True)
    return JobResult(
        requests=job.total_requests,
        max_tokens=job.highest_limit,
        other_jobs=first.provenance["other_jobs"],
        real_seconds=batches.seconds_taken(job),
        predicted_seconds=(first.finish_at - job.created_at).total_seconds(),
        bound_seconds=(first.finish_by - job.created_at).total_seconds(),
    )
