"""The whole stack, billing included, against vLLM's `run-batch` and `LLM` on the same file."""

import contextlib
import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Self

from billing.errors import DomainError
from experiments.benchmarks import batches, generated, workloads
from experiments.benchmarks.baseline import LLM_CLASS, RUN_BATCH, Baseline, TimedRun
from experiments.benchmarks.cpu import cpu_seconds, describe_cpu, milliseconds_each
from experiments.benchmarks.harness import Harness, connected_stack, start_workers
from experiments.benchmarks.ratios import Spread
from experiments.benchmarks.workloads import WORKLOADS, Workload
from experiments.output import Say
from inferenceflow.stack.gpus import visible_gpus
from inferenceflow.stack.options import StackOptions, default_model
from inferenceflow.stack.stack import Stack
from scheduling.catalog.served_models import register_model
from scheduling.models import ServedModel

CONTEXT_TOKENS = 2048
OURS = "InferenceFlow"
_SIZING_SHARE = 0.2  # A sizing trial must last this share of a run's length.
_WARM_UP_SHARE = 0.1  # The share of a file of given size that warms an engine up.
# A schema's answer ends by itself, and batching can change a greedy choice through rounding.
_OUTPUT_TOLERANCE = 0.01


@dataclass(frozen=True, slots=True, kw_only=True)
class EngineConfig:
    workloads: Sequence[str]  # If empty, the workloads that suit the model.
    rounds: int
    seconds: float  # The faster side's minimum time, unless `requests` gives the size.
    seed: int
    requests: Callable[[str], int | None] = lambda _: None  # By workload name.
    with_llm: bool = True


@dataclass(frozen=True, slots=True, kw_only=True)
class Comparison:
    ratio: float  # run-batch's time over ours.
    spread: Spread
    baseline_against_itself: Spread
    against_llm: Spread | None  # The LLM class's time over ours.
    baseline_seconds: list[float]
    our_seconds: list[float]
    llm_seconds: list[float]
    requests: int
    input_tokens: int
    output_tokens: int
    baseline_cached_tokens: list[int]
    our_cached_tokens: list[int]
    cpu_ms_per_request: dict[str, dict[str, float]]  # By side, then by process.
    model: str
    hardware: str

    @classmethod
    def of(
        cls, runs: Mapping[str, Sequence[TimedRun]], requests: int, model: str, hardware: str
    ) -> Self:
        """Compare each of our runs with run-batch's runs before and after it, so drift cancels."""
        theirs, ours, llm = runs[RUN_BATCH], runs[OURS], runs.get(LLM_CLASS, ())
        _check_equal_work([*theirs, *ours, *llm])
        around = list(itertools.pairwise(run.seconds for run in theirs))
        spread = Spread.of(
            math.sqrt(before * after) / run.seconds
            for (before, after), run in zip(around, ours, strict=True)
        )
        llm_ratios = [a.seconds / b.seconds for a, b in zip(llm, ours, strict=False)]
        return cls(
            ratio=spread.median,
            spread=spread,
            baseline_against_itself=Spread.of(before / after for before, after in around),
            against_llm=Spread.of(llm_ratios) if llm else None,
            baseline_seconds=[run.seconds for run in theirs],
            our_seconds=[run.seconds for run in ours],
            llm_seconds=[run.seconds for run in llm],
            requests=requests,
            input_tokens=ours[0].input_tokens,
            output_tokens=ours[0].output_tokens,
            baseline_cached_tokens=[run.cached_tokens for run in theirs],
            our_cached_tokens=[run.cached_tokens for run in ours],
            cpu_ms_per_request={
                side: milliseconds_each([run.cpu_seconds for run in each], requests)
                for side, each in runs.items()
            },
            model=model,
            hardware=hardware,
        )

    def describe(self, name: str) -> list[str]:
        llm = f", and {self.against_llm} times that of the LLM class" if self.against_llm else ""
        return [
            f"{name}: {self.spread} times the speed of run-batch, which against itself gave "
            f"{self.baseline_against_itself}{llm} ({self.requests:,} requests to {self.model} "
            f"on {self.hardware}).",
            *(
                f"  CPU ms a request, {side}: {describe_cpu(processes)}"
                for side, processes in self.cpu_ms_per_request.items()
            ),
        ]


def _check_equal_work(runs: Sequence[TimedRun]) -> None:
    counts = {(run.input_tokens, run.output_tokens) for run in runs}
    inputs, outputs = zip(*counts, strict=True)
    if len(set(inputs)) > 1 or max(outputs) > (1 + _OUTPUT_TOLERANCE) * min(outputs):
        raise DomainError(f"The runs differ in their input and output tokens: {counts}.")


def measure(config: EngineConfig, options: StackOptions, say: Say) -> dict[str, Comparison]:
    comparisons = {}
    with connected_stack(options) as stack:
        models = _Models(stack, options.model)
        chosen = config.workloads or models.usual_workloads()
        # Workloads with the same model and cache share their engines, which are slow to start.
        groups = defaultdict(list)
        for name in chosen:
            groups[models.for_workload(name), WORKLOADS[name].small_cache].append(name)
        sides = [RUN_BATCH, LLM_CLASS] if config.with_llm else [RUN_BATCH]
        for (model, small), names in groups.items():
            engines, cache = len(sides) + 1, "small" if small else "roomy"
            say(f"Starting {engines} engines of {model.name} with a {cache} cache")
            arguments = (
                *_engine_arguments(engines, small_cache=small),
                *models.engine_arguments(model),
                *options.engine_args,
            )
            given = replace(options, engine_args=arguments)
            with _engines(stack, model, given, sides) as (harness, baselines):
                for name in names:
                    comparisons[name] = _Rounds(harness, baselines, name, config, say).run()
    return {name: comparisons[name] for name in chosen}


@dataclass(frozen=True, slots=True)
class _Models:
    """The served model for each workload, registered when it is first needed."""

    stack: Stack
    given: str | None
    _by_source: dict[str, ServedModel] = field(default_factory=dict)
    _generated: set[ServedModel] = field(default_factory=set)

    def usual_workloads(self) -> Sequence[str]:
        if generated.is_generated(self.given):
            return workloads.FOR_GENERATED_MODELS
        if self.given and self._register(self.given).current_revision.embedding_size:
            return workloads.FOR_EMBEDDING_MODELS
        return workloads.FOR_CHAT_MODELS

    def for_workload(self, name: str) -> ServedModel:
        embeds = WORKLOADS[name].embeds
        if generated.is_generated(self.given) or (embeds and not self.given):
            write = generated.write_embedding_model if embeds else generated.write_chat_model
            model = self._register(write(self.stack.home.path))
            self._generated.add(model)
            return model
        model = self._register(self.given or default_model())
        if embeds != bool(model.current_revision.embedding_size):
            needed = "gives embeddings" if embeds else "writes text"
            raise DomainError(f"The workload {name} needs a model that {needed}, not {model.name}.")
        return model

    def engine_arguments(self, model: ServedModel) -> Sequence[str]:
        return generated.ENGINE_ARGUMENTS if model in self._generated else ()

    def _register(self, source: str) -> ServedModel:
        if source not in self._by_source:
            model = register_model(source, context_length=CONTEXT_TOKENS)
            if model.current_revision.embedding_size:  # Its own context is often shorter.
                model = register_model(source)
            self._by_source[source] = model
        return self._by_source[source]


@contextlib.contextmanager
def _engines(
    stack: Stack, model: ServedModel, options: StackOptions, sides: Sequence[str]
) -> Iterator[tuple[Harness, list[Baseline]]]:
    """Start our worker and the baselines, all with the same engine arguments."""
    baselines = [Baseline(name, stack, model, options.engine_args) for name in sides]
    with contextlib.ExitStack() as running:
        for baseline in baselines:
            running.enter_context(baseline)
            if visible_gpus():  # Each engine measures the free memory as it starts.
                baseline.wait_until_loaded()
        harness = running.enter_context(start_workers(stack, model, options))
        for baseline in baselines:
            baseline.wait_until_loaded()
        yield harness, baselines


def _small_cache_tokens() -> int:
    return 65_536 if visible_gpus() else 4096


def _engine_arguments(engines: int, *, small_cache: bool) -> list[str]:
    # All engines stay loaded, so that their runs can alternate.
    share = f"--gpu-memory-utilization={0.9 / engines:.2f}"
    block, arguments = (16, [share]) if visible_gpus() else (128, [])
    if small_cache:
        blocks = _small_cache_tokens() // block
        arguments += [f"--block-size={block}", f"--num-gpu-blocks-override={blocks}"]
    return arguments


@dataclass(frozen=True, slots=True)
class _Rounds:
    harness: Harness
    baselines: Sequence[Baseline]  # run-batch first.
    name: str
    config: EngineConfig
    say: Say

    @property
    def workload(self) -> Workload:
        return WORKLOADS[self.name]

    @property
    def sides(self) -> Mapping[str, Callable[[Sequence[bytes]], TimedRun]]:
        """The function that runs a file on each side, in the order of a round."""
        run_batch, *others = self.baselines
        return {RUN_BATCH: run_batch.run, OURS: self._run_ours} | {b.name: b.run for b in others}

    def run(self) -> Comparison:
        requests = self.config.requests(self.name)
        documents = math.ceil((requests or 1) / self.workload.lines_per_document)
        for warm_up in self.sides.values():  # An engine's first steps are slow.
            warm_up(self._lines(max(1, int(_WARM_UP_SHARE * documents))))
        documents = documents if requests else self._documents()
        while True:
            lines = self._lines(documents)
            runs = {side: [self._timed(side, lines)] for side in self.sides}
            quicker = min(runs[side][0].seconds for side in (RUN_BATCH, OURS))
            if requests or quicker >= self.config.seconds:
                break
            self.say(f"{self.name}: that was too short, so it starts again with more")
            documents = self._fitting(documents, quicker, margin=1.25)
        for side in [*self.sides] * (self.config.rounds - 1) + [RUN_BATCH]:
            runs[side].append(self._timed(side, lines))
        model, worker = self.harness.model, self.harness.worker
        return Comparison.of(runs, len(lines), model.name, worker.hardware)

    def _documents(self) -> int:
        """How many documents fill a run, by trials: engines differ in speed a thousandfold."""
        documents, seconds = 2, 0.0
        while seconds < _SIZING_SHARE * self.config.seconds:
            documents *= 2
            seconds = self.baselines[0].run(self._lines(documents, shuffled=False)).seconds
        return self._fitting(documents, seconds, self.workload.margin)

    def _fitting(self, documents: int, seconds: float, margin: float) -> int:
        fitting = math.ceil(documents * margin * self.config.seconds / seconds)
        if self.workload.questions == 1:
            return fitting
        return max(fitting, math.ceil(2 * _small_cache_tokens() / self.workload.document_tokens))

    def _lines(self, documents: int, *, shuffled: bool = True) -> list[bytes]:
        model = self.harness.model.current_revision.spec
        return self.workload.lines(model, documents, self.config.seed, shuffled=shuffled)

    def _run_ours(self, lines: Sequence[bytes]) -> TimedRun:
        """Run the file as a new tenant, whose cache salt makes the prefix cache cold."""
        stack, (worker,) = self.harness.stack, self.harness.processes
        with (
            batches.new_customer(stack) as customer,
            cpu_seconds(list(stack.processes.values()), front_end=worker) as cpu,
        ):
            job = batches.submit(customer, lines, endpoint=self.workload.endpoint)
            job = batches.wait_for_answers(self.harness, job)
        cpu["worker"] = cpu.pop(worker.name)
        batches.check_billed(job)
        seconds = batches.seconds_taken(job)
        return TimedRun(seconds, job.input_tokens, job.output_tokens, job.cached_tokens, cpu)

    def _timed(self, side: str, lines: Sequence[bytes]) -> TimedRun:
        run = self.sides[side](lines)
        cached = run.cached_tokens / run.input_tokens
        self.say(f"{self.name}: {side} took {run.seconds:.1f} s, with {cached:.0%} of input cached")
        return run
