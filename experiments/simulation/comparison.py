"""The simulator's scenarios: policies compared, a lost worker, and fairness."""

import multiprocessing
import statistics
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple, Self

from experiments.simulation.families import FAMILIES
from experiments.simulation.service import JobState, Policy, Service
from experiments.simulation.traces import TracedRequest
from experiments.simulation.workload import OfferedLoad, offer, two_backlogs

LOSS_AT = 0.5  # As a share of the period in which jobs arrive.


class JobResult(NamedTuple):
    tokens: int
    strict: bool
    promised: bool
    on_time: bool
    prediction_error: float | None
    within_bound: bool

    @classmethod
    def of(cls, run: JobState) -> Self:
        seconds = run.finished_at - run.job.arrival
        error = abs(run.forecast.median / seconds - 1) if run.forecast else None
        is_within = run.finished_at <= run.finish_by
        return cls(run.job.tokens, run.job.strict, run.promised, run.on_time, error, is_within)


@dataclass(frozen=True, slots=True)
class PolicyResults:
    """The scored jobs of some runs together, under each policy that ran."""

    runs: Mapping[Policy, list[JobResult]]
    busy_seconds: float  # Of InferenceFlow's workers.
    protection_seconds: float

    @classmethod
    def pooled(cls, parts: Sequence[Self]) -> Self:
        runs = {policy: [r for part in parts for r in part.runs[policy]] for policy in Policy}
        busy = sum(part.busy_seconds for part in parts)
        return cls(runs, busy, sum(part.protection_seconds for part in parts))

    def promised(self, policy: Policy = Policy.INFERENCEFLOW) -> list[JobResult]:
        return [run for run in self.runs[policy] if run.promised]

    def figures(self) -> dict[str, Any]:
        """The summary figures, by JSON key. A share with a denominator of zero is None."""
        runs = self.runs[Policy.INFERENCEFLOW]
        ours, best = (
            sum(run.tokens for run in self.promised(policy))
            for policy in (Policy.INFERENCEFLOW, Policy.CLAIRVOYANT)
        )
        errors = [run.prediction_error for run in runs if run.prediction_error is not None]
        held = [run.within_bound for run in runs if run.prediction_error is not None]
        return {
            "strict_met": on_time(self.promised()),
            "accepted_vs_clairvoyant": ours / best if best else None,
            "on_time": on_time(runs),
            "on_time_fifo": on_time(self.runs[Policy.FIFO]),
            "on_time_fair": on_time(self.runs[Policy.FAIR]),
            "on_time_clairvoyant": on_time(self.runs[Policy.CLAIRVOYANT]),
            "median_prediction_error": statistics.median(errors) if errors else None,
            "finish_by_held": statistics.fmean(held) if held else None,
            "protection_cost": self.protection_seconds / self.busy_seconds,
            "jobs": len(runs),
            "strict_offered": sum(run.strict for run in runs),
            "strict_accepted": len(self.promised()),
            "strict_late": sum(not run.on_time for run in self.promised()),
        }


def on_time(runs: Sequence[JobResult]) -> float | None:
    return sum(run.on_time for run in runs) / len(runs) if runs else None


def compare(trace: Sequence[TracedRequest], *, load: float, seeds: range) -> PolicyResults:
    run = partial(_run, partial(offer, trace, load=load), list(Policy))
    return PolicyResults.pooled(_in_parallel(run, seeds))


def compare_families(
    names: Sequence[str], *, load: float, seeds: range
) -> dict[str, PolicyResults]:
    """InferenceFlow against the clairvoyant, on each family."""
    results = _in_parallel(_run_family, [(name, load, seed) for name in names for seed in seeds])
    return {
        name: PolicyResults.pooled(results[index * len(seeds) : (index + 1) * len(seeds)])
        for index, name in enumerate(names)
    }


def _run_family(case: tuple[str, float, int]) -> PolicyResults:
    name, load, seed = case
    policies = [Policy.INFERENCEFLOW, Policy.CLAIRVOYANT]
    return _run(partial(FAMILIES[name].offer, load=load), policies, seed)


def _run(make: Callable[..., OfferedLoad], policies: list[Policy], seed: int) -> PolicyResults:
    workload = make(seed=seed)
    services = {policy: Service(workload, policy, seed=seed) for policy in policies}
    runs: dict[Policy, list[JobResult]] = {policy: [] for policy in Policy}
    for policy, service in services.items():
        runs[policy] = [JobResult.of(run) for run in service.run() if run.job.scored]
    engines = services[Policy.INFERENCEFLOW].engines
    busy = sum(engine.busy_seconds for engine in engines)
    return PolicyResults(runs, busy, sum(engine.lost_seconds for engine in engines))


def _in_parallel(run: Callable[[Any], PolicyResults], cases: Iterable[Any]) -> list[PolicyResults]:
    if len(cases := list(cases)) == 1:
        return [run(cases[0])]
    with ProcessPoolExecutor(mp_context=multiprocessing.get_context("fork")) as pool:
        return list(pool.map(run, cases))


def lose_a_worker(trace: Sequence[TracedRequest], *, load: float, seeds: range) -> dict[str, int]:
    """Count the promises that are late when one of the four workers dies for good."""
    open_then, made_later = [], []
    for seed in seeds:
        workload = offer(trace, load=load, seed=seed)
        at = LOSS_AT * workload.jobs[-1].arrival
        runs = Service(replace(workload, lose_worker_at=at), Policy.INFERENCEFLOW, seed=seed).run()
        open_then += [r for r in runs if r.promised and r.job.arrival <= at < r.finished_at]
        made_later += [r for r in runs if r.promised and r.job.arrival > at]
    return {
        "promises_open_at_the_loss": len(open_then),
        "of_those_late": sum(not run.on_time for run in open_then),
        "promises_made_later": len(made_later),
        "of_these_late": sum(not run.on_time for run in made_later),
    }


def fairness(trace: Sequence[TracedRequest], *, seeds: range) -> dict[str, int]:
    """The widest gap in weighted tokens between two backlogged tenants, by quarter of a run."""
    gaps, least_served = [0] * 4, []
    for seed in seeds:
        service = Service(two_backlogs(trace, seed=seed), Policy.INFERENCEFLOW, seed=seed)
        service.run()
        log = service.served_log[: service.settled_when_a_tenant_ran_out]
        served = [0, 0]
        for index, (tenant, tokens) in enumerate(log):
            served[tenant] += tokens
            quarter = 4 * index // len(log)
            gaps[quarter] = max(gaps[quarter], abs(served[0] - served[1]))
        least_served.append(min(served))
    figures = {f"widest_gap_in_quarter_{number}": gap for number, gap in enumerate(gaps, start=1)}
    return figures | {"weighted_tokens_each": min(least_served)}
