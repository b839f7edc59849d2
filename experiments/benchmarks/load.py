"""What the parts of the control benchmark share: a stack, simulated workers and their jobs."""

import contextlib
import random
import shlex
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from experiments.benchmarks import batches
from experiments.benchmarks.bench import Bench, started_bench
from experiments.benchmarks.prose import words
from inferenceflow.stack.options import Model, StackOptions
from inferenceflow.stack.process import Process
from inferenceflow.stack.services import PYTHON, gpu_workers
from inferenceflow.stack.stack import Stack
from scheduling.catalog.served_models import register_model
from scheduling.models import Job, ServedModel

SIMULATED = StackOptions(engine="simulated")
PROMPT_WORDS = 12
MAX_TOKENS = 32


@dataclass(frozen=True, slots=True, kw_only=True)
class Design:
    rounds: int
    scale: float  # Below 1, it shrinks all work, to rehearse.
    requests: int | None  # In each timed job, in place of the part's own number.
    workers: int  # In the fleet.
    worker_rate: int  # Requests a second that one of them can end.
    give_up_seconds: int  # On the large lines.

    def scaled(self, count: int) -> int:
        return max(2, round(count * self.scale))

    def job_size(self, usual: int) -> int:
        return self.requests or self.scaled(usual)


@dataclass(frozen=True, slots=True)
class Setup:
    stack: Stack
    source: str  # Of the model that writes text.
    design: Design
    say: Callable[[str], None]

    def chat_model(self, name: str) -> ServedModel:
        """A served model of its own, so that no other part's workers or speeds affect it."""
        return register_model(self.source, name=name)

    def workers(
        self, model: ServedModel, speeds: Sequence[float | None]
    ) -> contextlib.AbstractContextManager[Bench]:
        """One simulated worker for each speed, in output tokens a second. None is instant."""
        home, common = self.stack.home, [f"--model={model.name}", "--engine=simulated"]
        lines = [
            [*common, f"--name={model.name}-{number}"]
            + [f"--simulated-speed={speed}"] * bool(speed)
            for number, speed in enumerate(speeds, 1)
        ]
        (usual,) = gpu_workers(home, self.stack.env, SIMULATED, Model(model.name, model.name))
        command = [*PYTHON, "workers.forks", *map(shlex.join, lines)]
        process = Process("workers", command, logs=home.logs, env=usual.env)
        return started_bench(self.stack, model, [process], workers=len(speeds))


def every_process(bench: Bench) -> list[Process]:
    return [*bench.stack.processes.values(), *bench.processes]


def short_chats(
    model: ServedModel, count: int, prompt_words: int = PROMPT_WORDS, **parameters: Any
) -> Iterator[bytes]:
    """They sample with no seed, so each runs even if two are equal."""
    draw = random.Random(0)
    prompts = (words(draw, prompt_words) for _ in range(count))
    return batches.chat_lines(model.name, prompts, **{"max_tokens": MAX_TOKENS} | parameters)


def run_job(bench: Bench, lines: Iterable[bytes], endpoint: str = Job.Endpoint.CHAT) -> Job:
    """A new tenant's job, answered in full and billed."""
    with batches.new_customer(bench.stack) as customer:
        job = batches.when_answered(bench, batches.submit(customer, lines, endpoint=endpoint))
    batches.check_billed(job)
    return job


def requests_per_second(job: Job) -> float:
    return job.answered_requests / batches.seconds_taken(job)
