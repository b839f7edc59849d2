"""How long a job's answers will be: from its own, else its tenant's history, else its limits."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

HISTORY_JOBS = 20
MIN_OWN_ANSWERS = 16
MIN_ANSWERS_FOR_A_BOUND = 100
SURPRISE_RATIO = 1.5  # Answers this much longer than expected are of another task.
_LEAST_SURPRISING = 4  # Answers.
_Z = 1.645  # One-sided 95%.
_LEAST_DRIFT = 0.03  # Between jobs, even where their means have agreed so far.
_RECORD_MARGIN = 1.5  # Over the longest answer seen.
_MOST_ANSWERS = 500  # What one job weighs at most, so that a huge one does not drown the others.


@dataclass(frozen=True, slots=True, kw_only=True)
class OutputStats:
    """What one job has had answered. All but `count` are tokens for a request."""

    count: int
    mean: float
    spread: float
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
    """A job's unfinished requests."""

    count: int
    limit: float
    input: float
    highest_limit: float


@dataclass(frozen=True, slots=True, kw_only=True)
class Lengths:
    mean: float
    spread: float
    longest: float
    mean_bound: float  # What promises count on.
    longest_bound: float
    source: str
    evidence: int = 0  # Answers.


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
    """`history` is newest first."""
    if not pending.limit:  # Embeddings.
        return at_limits(pending)
    expected = _learn(pending, history, "tenant history") if history else at_limits(pending)
    if own is None:
        return expected
    seen = _learn(pending, [own], "own answers")
    chance = _Z * expected.spread / math.sqrt(own.count)
    if own.count >= _LEAST_SURPRISING and seen.mean > SURPRISE_RATIO * (expected.mean + chance):
        return seen
    # Short answers finish first, so its own mislead until they outnumber those in flight.
    if own.count < max(MIN_OWN_ANSWERS, 2 * leased):
        return expected
    enough = own.count >= MIN_ANSWERS_FOR_A_BOUND
    return seen if enough else _learn(pending, [own, *history], "own answers")


def _learn(pending: OpenRequests, jobs: Sequence[OutputStats], source: str) -> Lengths:
    weights = [_likeness(pending, job) * 0.9**age for age, job in enumerate(jobs)]

    def average(values: Sequence[float]) -> float:
        return sum(w * value for w, value in zip(weights, values, strict=True)) / sum(weights)

    # Under another limit, answers that came near theirs scale with it; short ones stay as they are.
    ratios = [pending.limit / job.limit for job in jobs]
    scales = [r ** min(1, 2 * job.mean / job.limit) for r, job in zip(ratios, jobs, strict=True)]
    means = [min(pending.limit, job.mean * s) for job, s in zip(jobs, scales, strict=True)]
    mean = average(means)
    spread = math.sqrt(
        average([(job.spread * s) ** 2 for job, s in zip(jobs, scales, strict=True)])
    )
    longest = min(pending.highest_limit, mean + spread * math.sqrt(2 * math.log(pending.count)))

    evidence = sum(job.count for job in jobs)
    mean_bound, longest_bound = pending.limit, pending.highest_limit
    if evidence >= MIN_ANSWERS_FOR_A_BOUND:
        stretched = [(job, max(1, ratio)) for job, ratio in zip(jobs, ratios, strict=True)]
        high = average([job.mean * stretch for job, stretch in stretched])
        drift = max(average([(m - mean) ** 2 for m in means]), (_LEAST_DRIFT * mean) ** 2)
        chance = spread**2 * (1 / pending.count + 1 / evidence)
        mean_bound = min(mean_bound, high + _Z * math.sqrt(drift + chance))
        record = max(job.longest * stretch for job, stretch in stretched)
        longest_bound = min(longest_bound, _RECORD_MARGIN * record)
    return Lengths(
        mean=mean,
        spread=spread,
        longest=min(longest, longest_bound),
        mean_bound=max(mean, mean_bound),
        longest_bound=longest_bound,
        source=source,
        evidence=evidence,
    )


def _likeness(pending: OpenRequests, job: OutputStats) -> float:
    """Jobs with a like limit and like prompt lengths are most likely the same task."""
    distance = abs(math.log2(pending.limit / job.limit)) + abs(math.log2(pending.input / job.input))
    return min(job.count, _MOST_ANSWERS) / (1 + distance) ** 3
