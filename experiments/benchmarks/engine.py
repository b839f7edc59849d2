"""The whole stack, billing included, against vLLM's own `run-batch` on the same file."""

import itertools
import math
import random
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from typing import Self

from billing.errors import DomainError
from experiments.benchmarks import batches
from experiments.benchmarks.baseline import Baseline, Run
from experiments.benchmarks.bench import Bench, bench_of, connected_stack
from experiments.benchmarks.prose import words
from experiments.benchmarks.ratios import Spread
from inferenceflow.stack.gpus import visible_gpus
from inferenceflow.stack.options import StackOptions, default_model
from scheduling.fleet.catalog import register_model

CONTEXT_TOKENS = 2048
_SIZING_SHARE = 0.2  # Of a run's length, that a trial must last to size it.


@dataclass(frozen=True, slots=True, kw_only=True)
class Workload:
    """Every answer is equally long, so nothing is gained by starting long ones first."""

    document_tokens: int
    questions: int  # About each document.
    output_tokens: int
    small_cache: bool = False
    margin: float = 1.25  # Over what a trial suggests: a short one runs in smaller, slower batches.

    def prompts(self, documents: int, seed: int) -> list[str]:
        """Document by document."""
        draw = random.Random(seed)
        texts = [words(draw, self.document_tokens) for _ in range(documents)]
        return [f"{text}\n{words(draw, 12)}?" for text in texts for _ in range(self.questions)]


_SHARED = Workload(document_tokens=450, questions=5, output_tokens=16)
WORKLOADS = {
    "independent": Workload(document_tokens=60, questions=1, output_tokens=32, margin=1.55),
    "shared_prefix": replace(_SHARED, small_cache=True),
    "shared_prefix_roomy": _SHARED,
}


@dataclass(frozen=True, slots=True, kw_only=True)
class Design:
    workloads: Collection[str]
    rounds: int
    seconds: float  # That the quicker side should take at least.
    seed: int


@dataclass(frozen=True, slots=True, kw_only=True)
class Comparison:
    ratio: float  # The baseline's time over ours.
    spread: Spread
    baseline_against_itself: Spread
    baseline_seconds: list[float]
    our_seconds: list[float]
    requests: int
    input_tokens: int
    output_tokens: int
    baseline_cached_tokens: list[int]
    our_cached_tokens: list[int]
    hardware: str

    @classmethod
    def of(cls, theirs: Sequence[Run], ours: Sequence[Run], requests: int, hardware: str) -> Self:
        """Each of ours is held against the baseline's runs before and after, so drift cancels."""
        counts = {(run.input_tokens, run.output_tokens) for run in (*theirs, *ours)}
        if len(counts) > 1:
            raise DomainError(f"The runs differ in their input and output tokens: {counts}.")
        around = list(itertools.pairwise(run.seconds for run in theirs))
        spread = Spread.of(
            math.sqrt(before * after) / run.seconds
            for (before, after), run in zip(around, ours, strict=True)
        )
        return cls(
            ratio=spread.median,
            spread=spread,
            baseline_against_itself=Spread.of(before / after for before, after in around),
            baseline_seconds=[run.seconds for run in theirs],
            our_seconds=[run.seconds for run in ours],
            requests=requests,
            input_tokens=ours[0].input_tokens,
            output_tokens=ours[0].output_tokens,
            baseline_cached_tokens=[run.cached_tokens for run in theirs],
            our_cached_tokens=[run.cached_tokens for run in ours],
            hardware=hardware,
        )


def measure(
    design: Design, options: StackOptions, say: Callable[[str], None]
) -> dict[str, Comparison]:
    comparisons = {}
    with connected_stack(options) as stack:
        model = register_model(options.model or default_model(), context_length=CONTEXT_TOKENS)
        by_cache = sorted(design.workloads, key=lambda name: WORKLOADS[name].small_cache)
        for small, names in itertools.groupby(by_cache, lambda name: WORKLOADS[name].small_cache):
            say(f"Starting two engines with a {'small' if small else 'roomy'} cache")
            arguments = (*_engine_arguments(small_cache=small), *options.engine_args)
            with Baseline(stack, model, arguments) as baseline:
                if visible_gpus():  # Each engine measures the free memory as it starts.
                    baseline.run(batches.chat_lines(model.name, ["Hello"], max_tokens=1))
                with bench_of(stack, model, replace(options, engine_args=arguments)) as bench:
                    for name in names:
                        comparisons[name] = _Race(bench, baseline, name, design, say).run()
    return {name: comparisons[name] for name in design.workloads}


def _small_cache_tokens() -> int:
    return 65_536 if visible_gpus() else 4096


def _engine_arguments(*, small_cache: bool) -> list[str]:
    # Both engines stay loaded, so that their runs can alternate.
    block, arguments = (16, ["--gpu-memory-utilization=0.45"]) if visible_gpus() else (128, [])
    if small_cache:
        blocks = _small_cache_tokens() // block
        arguments += [f"--block-size={block}", f"--num-gpu-blocks-override={blocks}"]
    return arguments


@dataclass(frozen=True, slots=True)
class _Race:
    bench: Bench
    baseline: Baseline
    name: str
    design: Design
    say: Callable[[str], None]

    @property
    def workload(self) -> Workload:
        return WORKLOADS[self.name]

    def run(self) -> Comparison:
        for side in (self.baseline.run, self._run_ours):  # An engine's first steps are slow.
            side(self._lines(self.workload.prompts(1, self.design.seed)))
        documents = self._documents()
        while True:
            prompts = self.workload.prompts(documents, self.design.seed)
            random.Random(self.design.seed).shuffle(prompts)
            lines = self._lines(prompts)
            theirs = [self._told("run-batch", self.baseline.run(lines))]
            ours = [self._told("InferenceFlow", self._run_ours(lines))]
            if (quicker := min(theirs[0].seconds, ours[0].seconds)) >= self.design.seconds:
                break
            self.say(f"{self.name}: that was too short, so it starts again with more")
            documents = self._fitting(documents, quicker)
        while len(theirs) <= self.design.rounds:
            theirs.append(self._told("run-batch", self.baseline.run(lines)))
            if len(ours) < self.design.rounds:
                ours.append(self._told("InferenceFlow", self._run_ours(lines)))
        return Comparison.of(theirs, ours, len(lines), self.bench.worker.hardware)

    def _documents(self) -> int:
        """Sized by trials in the best order, since engines differ in speed a thousandfold."""
        documents, seconds = 2, 0.0
        while seconds < _SIZING_SHARE * self.design.seconds:
            documents *= 2
            prompts = self.workload.prompts(documents, self.design.seed)
            seconds = self.baseline.run(self._lines(prompts)).seconds
        return self._fitting(documents, seconds)

    def _fitting(self, documents: int, seconds: float) -> int:
        fitting = math.ceil(documents * self.workload.margin * self.design.seconds / seconds)
        if self.workload.questions == 1:
            return fitting
        return max(fitting, math.ceil(2 * _small_cache_tokens() / self.workload.document_tokens))

    def _lines(self, prompts: Sequence[str]) -> list[bytes]:
        fixed = {"max_tokens": self.workload.output_tokens, "ignore_eos": True, "temperature": 0}
        return list(batches.chat_lines(self.bench.model.name, prompts, **fixed))

    def _run_ours(self, lines: Sequence[bytes]) -> Run:
        """As a new tenant, whose salt finds nothing in the prefix cache."""
        with batches.new_customer(self.bench.stack) as customer:
            job = batches.when_answered(self.bench, batches.submit(customer, lines))
        seconds = batches.seconds_taken(job)
        return Run(seconds, job.input_tokens, job.output_tokens, job.cached_tokens)

    def _told(self, side: str, run: Run) -> Run:
        cached = run.cached_tokens / run.input_tokens
        self.say(f"{self.name}: {side} took {run.seconds:.1f} s, with {cached:.0%} of input cached")
        return run
