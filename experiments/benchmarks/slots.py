"""Adaptive slots against the best fixed number, with a roomy and with a small KV cache."""

import random
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from django.db.models import Max, Min, Sum
from django.utils import timezone

from experiments.benchmarks.batches import batch_lines, new_customer, submit, wait_for_answers
from experiments.benchmarks.harness import Harness, connected_stack, start_workers
from experiments.benchmarks.text import words
from experiments.output import Say
from inferenceflow.stack.options import StackOptions, default_model
from scheduling.catalog.served_models import register_model
from scheduling.fleet.slots import set_slot_policy
from scheduling.models import Job

CONTEXT_TOKENS = 256  # vLLM's cache must hold one whole context, so a small one needs a short one.
BLOCK_TOKENS = 32  # With a CPU's default of 128, no request here would grow into a second block.
PROMPT_WORDS = (8, 56)
OUTPUT_TOKENS = (8, 48)


@dataclass(frozen=True, slots=True, kw_only=True)
class SlotsConfig:
    requests: int
    pairs: int
    seed: int
    sweeps: dict[str, Sequence[int]]  # The fixed numbers to try, by cache: "roomy" or "small".
    small_cache_tokens: int


@dataclass(frozen=True, slots=True, kw_only=True)
class SlotsRun:
    fixed_slots: int | None  # None for adaptive slots.
    seconds: float  # From the first lease to the last settlement.
    output_tokens_per_second: float
    steps: int | None  # Engine steps. Unlike seconds, they do not vary with the machine.
    preemptions: int | None
    slots_seen: list[int]


@dataclass(frozen=True, slots=True, kw_only=True)
class Pair:
    adaptive: SlotsRun
    fixed: SlotsRun
    ratio: float


@dataclass(frozen=True, slots=True, kw_only=True)
class CacheResult:
    cache: str
    engine: str
    hardware: str
    sweep: list[SlotsRun]
    best_fixed_slots: int | None
    pairs: list[Pair]
    median_ratio: float
    lowest_ratio: float
    highest_ratio: float


def measure(config: SlotsConfig, options: StackOptions, say: Say) -> list[CacheResult]:
    comparisons = []
    with connected_stack(replace(options, env={"TRACE_REQUESTS": "true"})) as stack:
        model = register_model(options.model or default_model(), context_length=CONTEXT_TOKENS)
        for cache, sweep in config.sweeps.items():
            say(f"Starting an engine with a {cache} cache")
            with start_workers(stack, model, _with_cache(options, config, cache)) as harness:
                comparisons.append(_compare(harness, config, cache, sweep, say))
    return comparisons


def workloads(requests: int, seed: int) -> Iterator[list[dict[str, Any]]]:
    """Batches with the same lengths in the same order but new words, for a cold prefix cache."""
    rng = random.Random(seed)
    lengths = [(rng.randint(*PROMPT_WORDS), rng.randint(*OUTPUT_TOKENS)) for _ in range(requests)]
    while True:
        yield [
            {
                "prompt": words(rng, length),
                "max_tokens": tokens,
                "ignore_eos": True,
                "temperature": 0,
            }
            for length, tokens in lengths
        ]


def _with_cache(options: StackOptions, config: SlotsConfig, cache: str) -> StackOptions:
    if options.engine == "simulated":  # It has no cache: this only rehearses the method.
        return options
    arguments = [f"--block-size={BLOCK_TOKENS}", *options.engine_args]
    if cache == "small":
        arguments.append(f"--num-gpu-blocks-override={config.small_cache_tokens // BLOCK_TOKENS}")
    return replace(options, engine_args=tuple(arguments))


def _compare(
    harness: Harness, config: SlotsConfig, cache: str, numbers: Sequence[int], say: Say
) -> CacheResult:
    batches = workloads(config.requests, config.seed)

    def run(fixed_slots: int | None) -> SlotsRun:
        result = _run(harness, next(batches), fixed_slots)
        say(f"{fixed_slots or 'adaptive':>8}: {result.output_tokens_per_second:,.1f} tokens/s")
        return result

    warm_up = [body | {"max_tokens": 2} for body in next(batches)[:8]]
    _complete(harness, warm_up)
    sweep = [run(number) for number in numbers]
    best = max(sweep, key=lambda each: each.output_tokens_per_second).fixed_slots
    pairs = []
    # The best is measured again, since picking the sweep's maximum also picks its luck. The order
    # alternates, so that drift in the machine's speed favours neither.
    for index in range(config.pairs):
        runs = {slots: run(slots) for slots in ((best, None) if index % 2 else (None, best))}
        ratio = runs[None].output_tokens_per_second / runs[best].output_tokens_per_second
        pairs.append(Pair(adaptive=runs[None], fixed=runs[best], ratio=ratio))
    ratios = [pair.ratio for pair in pairs]
    return CacheResult(
        cache=cache,
        engine=harness.worker.engine,
        hardware=harness.worker.hardware,
        sweep=sweep,
        best_fixed_slots=best,
        pairs=pairs,
        median_ratio=statistics.median(ratios),
        lowest_ratio=min(ratios),
        highest_ratio=max(ratios),
    )


def _run(harness: Harness, bodies: Sequence[dict[str, Any]], fixed_slots: int | None) -> SlotsRun:
    if fixed_slots is None:
        _enforce(harness, "configured", adaptive=False)  # Forgets what an earlier run has learnt.
        _enforce(harness, "adaptive", adaptive=True)
    else:
        _enforce(harness, "fixed", fixed=fixed_slots)
    began = timezone.now()
    job = _complete(harness, bodies)
    span = job.traces.aggregate(
        first=Min("leased_at"), last=Max("settled_at"), tokens=Sum("output_tokens")
    )
    samples = harness.worker.samples.filter(ended_at__gt=began, busy_seconds__gt=0)
    harness.wait_for(samples.filter(in_flight=0, ended_at__gte=span["last"]).exists)
    seconds = (span["last"] - span["first"]).total_seconds()
    return SlotsRun(
        fixed_slots=fixed_slots,
        seconds=seconds,
        output_tokens_per_second=span["tokens"] / seconds,
        **samples.aggregate(steps=Sum("steps"), preemptions=Sum("preemptions")),
        slots_seen=list(samples.order_by("ended_at").values_list("slots", flat=True)),
    )


def _complete(harness: Harness, bodies: Sequence[dict[str, Any]]) -> Job:
    endpoint = Job.Endpoint.COMPLETIONS
    with new_customer(harness.stack) as customer:
        job = submit(customer, batch_lines(harness.model.name, endpoint, bodies), endpoint=endpoint)
    return wait_for_answers(harness, job)


def _enforce(harness: Harness, policy: str, **override: Any) -> None:
    def in_force() -> bool:
        worker = harness.worker
        wanted = override.get("fixed", worker.configured_slots)
        return (worker.slot_policy, worker.reported_slots) == (policy, wanted)

    set_slot_policy(harness.model, **override)
    harness.wait_for(in_force)
