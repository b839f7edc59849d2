"""What the parts of the control benchmark share: a stack, simulated workers and their jobs."""

import contextlib
import random
import shlex
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from experiments.benchmarks import batches
from experiments.benchmarks.harness import Harness, start_processes
from experiments.benchmarks.text import words
from experiments.output import Say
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
class ControlConfig:
    rounds: int
    scale: float  # Below 1, it shrinks all work, for a rehearsal.
    requests: int | None  # In each timed job, in place of the part's own number.
    workers: int  # In the fleet.
    worker_rate: int  # Requests a second that one of them can finish.
    give_up_seconds: int  # The timeout of the large_lines part.

    def scaled(self, count: int) -> int:
        return max(2, round(count * self.scale))

    def job_size(self, usual: int) -> int:
        return self.requests or self.scaled(usual)


@dataclass(frozen=True, slots=True)
class Setup:
    stack: Stack
    source: str  # The chat model's hub name or folder.
    config: ControlConfig
    say: Say

    def chat_model(self, name: str) -> ServedModel:
        """Register a separate served model, so that no other part's workers or speeds affect it."""
        return register_model(self.source, name=name)

    def workers(
        self, model: ServedModel, speeds: Sequence[float | None]
    ) -> contextlib.AbstractContextManager[Harness]:
        """Start a simulated worker for each speed, in output tokens a second. None is instant."""
        home, common = self.stack.home, [f"--model={model.name}", "--engine=simulated"]
        lines = [
            [*common, f"--name={model.name}-{number}"]
            + [f"--simulated-speed={speed}"] * bool(speed)
            for number, speed in enumerate(speeds, 1)
        ]
        (usual,) = gpu_workers(home, self.stack.env, SIMULATED, Model(model.name, model.name))
        command = [*PYTHON, "workers.forks", *map(shlex.join, lines)]
        process = Process("workers", command, logs=home.logs, env=usual.env)
        return start_processes(self.stack, model, [process], workers=len(speeds))


def short_chats(
    model: ServedModel, count: int, prompt_words: int = PROMPT_WORDS, **parameters: Any
) -> Iterator[bytes]:
    """Short chat lines. They sample without a seed, so equal ones are not deduplicated."""
    rng = random.Random(0)
    prompts = (words(rng, prompt_words) for _ in range(count))
    return batches.chat_lines(model.name, prompts, **{"max_tokens": MAX_TOKENS} | parameters)


def run_job(harness: Harness, lines: Iterable[bytes], endpoint: str = Job.Endpoint.CHAT) -> Job:
    """Run a new tenant's job, and check that it was fully answered and billed."""
    with batches.new_customer(harness.stack) as customer:
        job = batches.wait_for_answers(harness, batches.submit(customer, lines, endpoint=endpoint))
    batches.check_billed(job)
    return job


def requests_per_second(job: Job) -> float:
    return job.answered_requests / batches.seconds_taken(job)
