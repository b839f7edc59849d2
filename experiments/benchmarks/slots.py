"""Adaptive slots against the best fixed number, with a roomy and with a small KV cache."""

import random
import statistics
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from django.db.models import Max, Min, Sum
from django.utils import timezone

from experiments.benchmarks.batches import batch_lines, new_customer, submit, when_answered
from experiments.benchmarks.bench import Bench, bench_of, connected_stack
from experiments.benchmarks.prose import words
from inferenceflow.stack.options import StackOptions, default_model
from scheduling.catalog.served_models import register_model
from scheduling.fleet.slots import set_slot_policy
from scheduling.models import Job

CONTEXT_TOKENS = 256  # vLLM's cache must hold one whole context, so a small one needs a short one.
BLOCK_TOKENS = 32  # With a CPU's default of 128, no request here would grow into a second block.
PROMPT_WORDS = (8, 56)
OUTPUT_TOKENS = (8, 48)


@dataclass(frozen=True, slots=True, kw_only=True)
class Design:
    requests: int
    pairs: int
    seed: int
    sweeps: dict[str, Sequence[int]]  # The fixed numbers to try, by cache: "roomy" or "small".
    small_cache_tokens: int


@dataclass(frozen=True, slots=True, kw_only=True)
class Run:
    fixed_slots: int | None  # None for adaptive slots.
    seconds: float  # From the first lease to the last settlement.
    output_tokens_per_second: float
    steps: int | None  # Of the engine. Unlike seconds, they do not vary with the machine.
    preemptions: int | None
    slots_seen: list[int]


@dataclass(frozen=True, slots=True, kw_only=True)
class Pair:
    adaptive: Run
    fixed: Run
    ratio: float


@dataclass(frozen=True, slots=True, kw_only=True)
class Comparison:
    cache: str
    engine: str
    hardware: str
    sweep: list[Run]
    best_fixed_slots: int | None
    pairs: list[Pair]
    median_ratio: float
    lowest_ratio: float
    highest_ratio: float


def measure(design: Design, options: StackOptions, say: Callable[[str], None]) -> list[Comparison]:
    comparisons = []
    with connected_stack(replace(options, env={"TRACE_REQUESTS": "true"})) as stack:
        model = register_model(options.model or default_model(), context_length=CONTEXT_TOKENS)
        for cache, sweep in design.sweeps.items():
            say(f"Starting an engine with a {cache} cache")
            with bench_of(stack, model, _with_cache(options, design, cache)) as bench:
                comparisons.append(_compare(bench, design, cache, sweep, say))
    return comparisons


def workloads(requests: int, seed: int) -> Iterator[list[dict[str, Any]]]:
    """All have the same lengths in the same order, and other words, so the prefix cache is cold."""
    draw = random.Random(seed)
    lengths = [(draw.randint(*PROMPT_WORDS), draw.randint(*OUTPUT_TOKENS)) for _ in range(requests)]
    while True:
        yield [
            {
                "prompt": words(draw, length),
                "max_tokens": tokens,
                "ignore_eos": True,
                "temperature": 0,
            }
            for length, tokens in lengths
        ]


def _with_cache(options: StackOptions, design: Design, cache: str) -> StackOptions:
    if options.engine == "simulated":  # It has no cache: this only rehearses the method.
        return options
    arguments = [f"--block-size={BLOCK_TOKENS}", *options.engine_args]
    if cache == "small":
        arguments.append(f"--num-gpu-blocks-override={design.small_cache_tokens // BLOCK_TOKENS}")
    return replace(options, engine_args=tuple(arguments))


def _compare(
    bench: Bench, design: Design, cache: str, numbers: Sequence[int], say: Callable[[str], None]
) -> Comparison:
    batches = workloads(design.requests, design.seed)

    def run(fixed_slots: int | None) -> Run:
        result = _run(bench, next(batches), fixed_slots)
        say(f"{fixed_slots or 'adaptive':>8}: {result.output_tokens_per_second:,.1f} tokens/s")
        return result

    _complete(bench, [body | {"max_tokens": 2} for body in next(batches)[:8]])  # Warms the engine.
    sweep = [run(number) for number in numbers]
    best = max(sweep, key=lambda each: each.output_tokens_per_second).fixed_slots
    pairs = []
    # The best is run again, or its luck in the sweep would count. The order alternates, so that
    # a machine that drifts favours neither.
    for index in range(design.pairs):
        runs = {slots: run(slots) for slots in ((best, None) if index % 2 else (None, best))}
        ratio = runs[None].output_tokens_per_second / runs[best].output_tokens_per_second
        pairs.append(Pair(adaptive=runs[None], fixed=runs[best], ratio=ratio))
    ratios = [pair.ratio for pair in pairs]
    return Comparison(
        cache=cache,
        engine=bench.worker.engine,
        hardware=bench.worker.hardware,
        sweep=sweep,
        best_fixed_slots=best,
        pairs=pairs,
        median_ratio=statistics.median(ratios),
        lowest_ratio=min(ratios),
        highest_ratio=max(ratios),
    )


def _run(bench: Bench, bodies: Sequence[dict[str, Any]], fixed_slots: int | None) -> Run:
    if fixed_slots is None:
        _enforce(bench, "configured", adaptive=False)  # Forgets what an earlier run has learnt.
        _enforce(bench, "adaptive", adaptive=True)
    else:
        _enforce(bench, "fixed", fixed=fixed_slots)
    began = timezone.now()
    job = _complete(bench, bodies)
    span = job.traces.aggregate(
        first=Min("leased_at"), last=Max("settled_at"), tokens=Sum("output_tokens")
    )
    samples = bench.worker.samples.filter(ended_at__gt=began, busy_seconds__gt=0)
    bench.wait_for(samples.filter(in_flight=0, ended_at__gte=span["last"]).exists)
    seconds = (span["last"] - span["first"]).total_seconds()
    return Run(
        fixed_slots=fixed_slots,
        seconds=seconds,
        output_tokens_per_second=span["tokens"] / seconds,
        **samples.aggregate(steps=Sum("steps"), preemptions=Sum("preemptions")),
        slots_seen=list(samples.order_by("ended_at").values_list("slots", flat=True)),
    )


def _complete(bench: Bench, bodies: Sequence[dict[str, Any]]) -> Job:
    endpoint = Job.Endpoint.COMPLETIONS
    with new_customer(bench.stack) as customer:
        job = submit(customer, batch_lines(bench.model.name, endpoint, bodies), endpoint=endpoint)
    return when_answered(bench, job)


def _enforce(bench: Bench, policy: str, **override: Any) -> None:
    def in_force() -> bool:
        worker = bench.worker
        wanted = override.get("fixed", worker.configured_slots)
        return (worker.slot_policy, worker.reported_slots) == (policy, wanted)

    set_slot_policy(bench.model, **override)
    bench.wait_for(in_force)
