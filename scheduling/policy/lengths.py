"""Predicts a job's output lengths: from its own answers, else its tenant's, else its limits."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import NormalDist
from typing import Self

HISTORY_JOBS = 20
MIN_OWN_ANSWERS = 16
MIN_ANSWERS_FOR_A_BOUND = 100
SURPRISE_RATIO = 1.5  # Outputs this much longer than expected mean that the task has changed.
_MIN_ANSWERS_FOR_SURPRISE = 4
_Z = 1.645  # One-sided 95%.
_MIN_DRIFT = 0.03  # Assumed relative deviation between jobs' means, even if they have agreed.
_MAX_WEIGHT = 500  # Caps one job's weight, so that a huge job does not swamp the others.


@dataclass(frozen=True, slots=True, kw_only=True)
class OutputStats:
    """Statistics of one job's answered requests. All but `count` are tokens per request."""

    count: int
    mean: float
    spread: float  # The standard deviation.
    longest: float
    limit: float
    input: float

    @classmethod
    def of_totals(
        cls, *, count: int, inputs: int, outputs: int, squares: float, limits: int, longest: int
    ) -> Self:
        mean = outputs / count
        return cls(
            count=count,
            mean=mean,
            spread=math.sqrt(max(0, squares / count - mean**2)),
            longest=longest,
            limit=max(1, limits / count),
            input=max(1, inputs / count),
        )


@dataclass(frozen=True, slots=True, kw_only=True)
class OpenRequests:
    """A job's unfinished requests. `limit` and `input` are mean tokens per request."""

    count: int
    limit: float
    input: float
    highest_limit: float


@dataclass(frozen=True, slots=True, kw_only=True)
class Lengths:
    """Predicted output tokens per request. Jobs store this as JSON: keep the field names."""

    mean: float
    spread: float  # The standard deviation.
    longest: float
    mean_bound: float  # What promises count on, with 95% confidence.
    longest_bound: float  # The highest output limit: no history bounds a single answer.
    source: str
    evidence: int = 0  # How many answers this rests on.


def at_limits(pending: OpenRequests) -> Lengths:
    return Lengths(
        mean=pending.limit,
        spread=0,
        longest=pending.highest_limit,
        mean_bound=pending.limit,
        longest_bound=pending.highest_limit,
        source="limits",
    )


def expect_lengths(
    pending: OpenRequests,
    history: Sequence[OutputStats],
    own: OutputStats | None = None,
    leased: int = 0,
) -> Lengths:
    """The lengths to expect of the pending requests. `history` is earlier jobs, newest first."""
    if not pending.limit:  # Embeddings.
        return at_limits(pending)
    expected = _learn(pending, history, "tenant history") if history else at_limits(pending)
    if own is None:
        return expected
    seen = _learn(pending, [own], "own answers")
    noise = _Z * expected.spread / math.sqrt(own.count)
    is_surprising = seen.mean > SURPRISE_RATIO * (expected.mean + noise)
    if is_surprising and own.count >= _MIN_ANSWERS_FOR_SURPRISE:
        return seen
    # Short answers finish first, so the job's own are biased until they outnumber those leased.
    if own.count < max(MIN_OWN_ANSWERS, 2 * leased):
        return expected
    enough = own.count >= MIN_ANSWERS_FOR_A_BOUND
    return seen if enough else _learn(pending, [own, *history], "own answers")


def _learn(pending: OpenRequests, jobs: Sequence[OutputStats], source: str) -> Lengths:
    """Lengths from a weighted average of these jobs, with a 95% bound given enough answers."""
    weights = [_similarity(pending, job) * 0.9**age for age, job in enumerate(jobs)]

    def average(values: Sequence[float]) -> float:
        return sum(w * value for w, value in zip(weights, values, strict=True)) / sum(weights)

    # Outputs near their old limit scale with the new limit; short ones stay as they are.
    ratios = [pending.limit / job.limit for job in jobs]
    scales = [r ** min(1, 2 * job.mean / job.limit) for r, job in zip(ratios, jobs, strict=True)]
    means = [min(pending.limit, job.mean * s) for job, s in zip(jobs, scales, strict=True)]
    mean = average(means)
    variances = [(job.spread * s) ** 2 for job, s in zip(jobs, scales, strict=True)]
    spread = math.sqrt(average(variances))
    longest = min(pending.highest_limit, median_longest(mean, spread, pending.count))

    evidence = sum(job.count for job in jobs)
    mean_bound = pending.limit
    if evidence >= MIN_ANSWERS_FOR_A_BOUND:
        stretched = [(job, max(1, ratio)) for job, ratio in zip(jobs, ratios, strict=True)]
        high = average([job.mean * stretch for job, stretch in stretched])
        drift = max(average([(m - mean) ** 2 for m in means]), (_MIN_DRIFT * mean) ** 2)
        sampling = spread**2 * (1 / pending.count + 1 / evidence)
        mean_bound = min(mean_bound, high + _Z * math.sqrt(drift + sampling))
    return Lengths(
        mean=mean,
        spread=spread,
        longest=longest,
        mean_bound=max(mean, mean_bound),
        longest_bound=pending.highest_limit,
        source=source,
        evidence=evidence,
    )


def median_longest(mean: float, spread: float, count: float) -> float:
    """The median of the longest among so many outputs, if their lengths are log-normal."""
    if not mean:
        return 0
    sigma = math.sqrt(math.log1p((spread / mean) ** 2))
    return mean * math.exp(sigma * NormalDist().inv_cdf(0.5 ** (1 / max(count, 1))) - sigma**2 / 2)


def _similarity(pending: OpenRequests, job: OutputStats) -> float:
    """An earlier job's weight. A similar output limit and prompt length suggest the same task."""
    distance = abs(math.log2(pending.limit / job.limit)) + abs(math.log2(pending.input / job.input))
    return min(job.count, _MAX_WEIGHT) / (1 + distance) ** 3
