"""The simulator's scenarios: policies compared, a lost worker, and fairness."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from experiments.simulation.service import JobState, Policy, Service
from experiments.simulation.traces import TracedRequest
from experiments.simulation.workload import offer, two_backlogs

LOSS_AT = 0.5  # As a share of the period in which jobs arrive.


@dataclass(frozen=True, slots=True)
class PolicyResults:
    """The scored jobs of all seeds together, under each policy."""

    runs: dict[Policy, list[JobState]]

    def promised(self, policy: Policy = Policy.INFERENCEFLOW) -> list[JobState]:
        return [run for run in self.runs[policy] if run.promised]

    def figures(self) -> dict[str, Any]:
        """The summary figures, by JSON key. A share with a denominator of zero is None."""
        ours, best = (
            sum(run.job.tokens for run in self.promised(policy))
            for policy in (Policy.INFERENCEFLOW, Policy.CLAIRVOYANT)
        )
        errors = [
            abs(run.predicted_seconds / (run.finished_at - run.job.arrival) - 1)
            for run in self.runs[Policy.INFERENCEFLOW]
            if run.predicted_seconds
        ]
        return {
            "strict_met": on_time(self.promised()),
            "accepted_vs_clairvoyant": ours / best if best else None,
            "on_time": on_time(self.runs[Policy.INFERENCEFLOW]),
            "on_time_fifo": on_time(self.runs[Policy.FIFO]),
            "on_time_fair": on_time(self.runs[Policy.FAIR]),
            "on_time_clairvoyant": on_time(self.runs[Policy.CLAIRVOYANT]),
            "median_prediction_error": statistics.median(errors) if errors else None,
            "jobs": len(self.runs[Policy.INFERENCEFLOW]),
            "strict_offered": sum(run.job.strict for run in self.runs[Policy.INFERENCEFLOW]),
            "strict_accepted": len(self.promised()),
            "strict_late": sum(not run.on_time for run in self.promised()),
        }


def on_time(runs: Sequence[JobState]) -> float | None:
    return sum(run.on_time for run in runs) / len(runs) if runs else None


def compare(trace: Sequence[TracedRequest], *, load: float, seeds: range) -> PolicyResults:
    runs: dict[Policy, list[JobState]] = {policy: [] for policy in Policy}
    for seed in seeds:
        workload = offer(trace, load=load, seed=seed)
        for policy in Policy:
            runs[policy] += [r for r in Service(workload, policy, seed=seed).run() if r.job.scored]
    return PolicyResults(runs)


def lose_a_worker(trace: Sequence[TracedRequest], *, load: float, seeds: range) -> dict[str, int]:
    """Count the promises that are late when one of the four workers dies for good."""
    open_then, made_later = [], []
    for seed in seeds:
        workload = offer(trace, load=load, seed=seed)
        at = LOSS_AT * workload.jobs[-1].arrival
        runs = Service(workload, Policy.INFERENCEFLOW, seed=seed).run(lose_worker_at=at)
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
