"""Strict jobs at the service's own counter-offer, its tightest promise, under stress."""

import random
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

from billing.errors import DomainError
from experiments.benchmarks import batches, generated
from experiments.benchmarks.harness import Harness, connected_stack, start_processes, start_workers
from experiments.benchmarks.text import words
from experiments.output import Say
from inferenceflow.operations.calibration import Calibration
from inferenceflow.stack.options import Model, StackOptions, default_model
from inferenceflow.stack.services import gpu_workers
from scheduling.catalog.served_models import register_model
from scheduling.jobs.stopping import cancel_job
from scheduling.models import Job, PromiseShare

SPEED = 2000  # Of a simulated worker, in output tokens a second.
ANSWER_TOKENS = 200
_CALIBRATION_SECONDS = 24
_FLOOD_LINES = 5000
_FLOOD_PROMPT_TOKENS = 1500
_TRIES = 4  # An offer can lapse while others' work moves on.


@dataclass(frozen=True, slots=True, kw_only=True)
class Promise:
    requests: int
    window_seconds: float
    seconds: float


@dataclass(frozen=True, slots=True, kw_only=True)
class Outcome:
    engine: str
    promises: list[Promise]
    late: int
    held_seconds: float
    aborted_seconds: float
    aborted_requests: int

    def __str__(self) -> str:
        times = ", ".join(
            f"{each.requests} requests in {each.seconds:.1f} of {each.window_seconds:.0f} s"
            for each in self.promises
        )
        return (
            f"On the {self.engine} engine, {self.late} of {len(self.promises)} promises were late: "
            f"{times}. Protection cost {self.held_seconds + self.aborted_seconds:.1f} s of one "
            f"worker, and aborted {self.aborted_requests} requests."
        )


def slow_worker(source: str | None, say: Say) -> Outcome:
    """Two simulated workers and one that is ten times slower, with a best-effort backlog."""
    with (
        _simulated_fleet(source, [SPEED, SPEED, SPEED / 10], say) as harness,
        _flood(harness, prompt_tokens=12, output_tokens=ANSWER_TOKENS),
    ):
        return _outcome(harness, [_keep_promise(harness, n, say) for n in (8, 300)])


def killed_worker(source: str | None, say: Say) -> Outcome:
    """Four simulated workers with a best-effort backlog. One dies while it runs the promise."""
    with _simulated_fleet(source, [SPEED] * 4, say) as harness:

        def kill_one(job: Job) -> None:
            harness.wait_for(lambda: job.leases.filter(started=True).exists(), 0.05)
            name = job.leases.values_list("worker__name", flat=True).earliest("pk")
            say(f"Killing {name}")
            (victim,) = (each for each in harness.processes if each.name == name)
            harness.processes.remove(victim)
            victim.kill()

        with _flood(harness, prompt_tokens=12, output_tokens=ANSWER_TOKENS):
            return _outcome(harness, [_keep_promise(harness, 300, say, kill_one)])


def long_prompts(source: str | None, say: Say) -> Outcome:
    """Real vLLM: a promise of long answers, while another tenant sends only long prompts."""
    options, is_tiny = StackOptions(), generated.is_generated(source)
    with connected_stack(options) as stack:
        if is_tiny:
            source = generated.write_chat_model(stack.home.path)
            options = replace(options, engine_args=generated.ENGINE_ARGUMENTS)
        model = register_model(source or default_model(), context_length=2048)
        say("Starting an engine")
        with start_workers(stack, model, options) as harness:
            Calibration(model, seconds=_CALIBRATION_SECONDS, say=say).run()
            lines, output = (20_000, 1500) if is_tiny else (200, ANSWER_TOKENS)
            with _flood(harness, prompt_tokens=_FLOOD_PROMPT_TOKENS, output_tokens=2, lines=lines):
                return _outcome(harness, [_keep_promise(harness, 4, say, output_tokens=output)])


@contextmanager
def _simulated_fleet(source: str | None, speeds: list[float], say: Say) -> Iterator[Harness]:
    with connected_stack(StackOptions(engine="simulated")) as stack:
        model = register_model(source or default_model(), name="promises")
        common = StackOptions(engine="simulated", workers=len(speeds))
        served = Model(model.name, model.name)
        processes = [
            gpu_workers(stack.home, stack.env, replace(common, simulated_speed=speed), served)[n]
            for n, speed in enumerate(speeds)
        ]
        with start_processes(stack, model, processes, workers=len(speeds)) as harness:
            Calibration(model, seconds=_CALIBRATION_SECONDS, say=say).run()
            yield harness


@contextmanager
def _flood(
    harness: Harness, *, prompt_tokens: int, output_tokens: int, lines: int = _FLOOD_LINES
) -> Iterator[None]:
    """Keeps every worker full of another tenant's best-effort requests."""
    content = _lines(harness, lines, prompt_tokens, output_tokens)
    job = batches.submit(batches.new_customer(harness.stack), content)
    harness.wait_for(lambda: Job.objects.get(pk=job.pk).status != Job.Status.VALIDATING)
    time.sleep(3)
    yield
    if Job.objects.get(pk=job.pk).status != Job.Status.IN_PROGRESS:
        raise DomainError("The best-effort job ended before the promise did.")
    cancel_job(job.pk)


def _keep_promise(
    harness: Harness,
    requests: int,
    say: Say,
    meanwhile: Callable[[Job], None] = lambda _: None,
    output_tokens: int = ANSWER_TOKENS,
) -> Promise:
    customer, window = batches.new_customer(harness.stack), "10s"
    for _ in range(_TRIES):
        lines = _lines(harness, requests, 12, output_tokens)
        job = batches.submit(customer, lines, window=window, strict=True)
        rows = Job.objects.filter(pk=job.pk).exclude(status=Job.Status.VALIDATING)
        harness.wait_for(rows.exists, 0.05)
        if (job := rows.get()).hold_id:
            say(f"Promised {requests} requests within {window}")
            meanwhile(job)
            job = batches.wait_for_answers(harness, job)
            allowed = (job.deadline_at - job.created_at).total_seconds()
            return Promise(
                requests=requests, window_seconds=allowed, seconds=batches.seconds_taken(job)
            )
        window = job.counter_offer or window
    raise DomainError(f"No promise was made: {job.errors[0]['message']}")


def _lines(harness: Harness, count: int, prompt_tokens: int, output_tokens: int) -> Iterator[bytes]:
    rng = random.Random(count)
    prompts = (words(rng, prompt_tokens) for _ in range(count))
    return batches.chat_lines(
        harness.model.name, prompts, max_tokens=output_tokens, ignore_eos=True
    )


def _outcome(harness: Harness, promises: list[Promise]) -> Outcome:
    cost = PromiseShare.objects.get(served_model=harness.model)
    return Outcome(
        engine=harness.worker.engine,
        promises=promises,
        late=sum(each.seconds > each.window_seconds for each in promises),
        held_seconds=cost.held_seconds,
        aborted_seconds=cost.aborted_seconds,
        aborted_requests=cost.aborted_requests,
    )


SCENARIOS = {
    "slow-worker": slow_worker,
    "killed-worker": killed_worker,
    "long-prompts": long_prompts,
}
