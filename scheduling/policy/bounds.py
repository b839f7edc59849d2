"""How far past its median a job may finish, from how earlier predictions fared.

A job can be late for two reasons, which are learnt apart. The estimator may be wrong about the work
that it knows of. Or later jobs may *join* it in the engine, which can slow a short job several
times over. A job's *contention_delay* is what it would lose if they kept every slot busy.
"""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

CONFIDENCE = 0.95
_PROVEN_AFTER = 39  # With fewer errors, the 95th percentile would be the worst of them.
_LEAST_FACTOR = 1.15
_DOUBT = 0.15  # Added to that at first. It fades until the errors speak for themselves.
_EXPOSED = 0.25  # Of the median. A smaller contention_delay is lost among the other errors.
_MAX_LATER_ARRIVALS = 9  # Allowed for at first, where every job is joined and that does harm.
_HARMFUL = 0.2  # Of an contention_delay, summed over the jobs that lost some beyond their margin.


class PastPrediction(NamedTuple):
    """A first prediction and its outcome, in seconds."""

    median: float
    contention_delay: float
    real: float
    joined: bool = False

    @property
    def was_exposed(self) -> bool:
        return self.contention_delay > _EXPOSED * self.median

    @property
    def was_crowded(self) -> bool:
        return self.joined and self.was_exposed


@dataclass(frozen=True, slots=True)
class Bound:
    factor: float
    contention_share: float  # The share of their contention_delay that jobs have suffered.
    evidence: int = 0  # Judged predictions.
    later_arrivals: float = 0  # Later jobs that are allowed for until crowding is proven.
    usual_seconds: float = 0  # What each of them is taken to cost.

    @classmethod
    def learn(cls, history: Sequence[PastPrediction], joined_now: int = 0) -> Self:
        """`joined_now` counts running jobs: they show that jobs overlap before any is late."""
        # The added second keeps tiny jobs from swamping the rest.
        errors = [(j.real + 1) / (j.median + 1) for j in history if not j.was_crowded]
        doubt = _DOUBT * max(0, 1 - len(errors) / _PROVEN_AFTER)
        alone = cls(_high(errors, _LEAST_FACTOR + doubt), 0)
        losses = [
            (j.real - alone.of(j.median, 0)) / j.contention_delay for j in history if j.was_crowded
        ]
        spared = [0] * sum(j.was_exposed and not j.joined for j in history)
        usual = statistics.fmean(j.real for j in history) if history else 0
        is_proven = len(history) >= _PROVEN_AFTER
        later_arrivals = 0 if is_proven else _later_arrivals(history, joined_now) * _harm(losses)
        return cls(alone.factor, _high([*losses, *spared], 0), len(history), later_arrivals, usual)

    def of(self, median: float, contention_delay: float) -> float:
        assumed = min(contention_delay, self.later_arrivals * max(median, self.usual_seconds))
        return (
            (median + 1) * self.factor - 1 + max(assumed, self.contention_share * contention_delay)
        )


def cap_at_deadline(bound: float, median: float, time_left: float) -> float:
    """Dispatch defends a promise, so its deadline is a bound, unless it is close to being lost."""
    return min(bound, max(time_left, (median + 1) * _LEAST_FACTOR - 1))


def _later_arrivals(history: Sequence[PastPrediction], joined_now: int) -> float:
    """Squared, since where more jobs are joined, each is also joined by more."""
    joined = joined_now + sum(j.joined for j in history)
    return _MAX_LATER_ARRIVALS * (joined / (joined_now + len(history) + 1)) ** 2


def _harm(losses: Sequence[float]) -> float:
    """From 0 to 1. Later jobs are feared at first, and then only if they have done some."""
    seen = sum(max(0, loss) for loss in losses) / _HARMFUL
    return min(1, seen**2 + 1 / (1 + len(losses)) ** 2)


def _high(values: Sequence[float], floor: float) -> float:
    """The split conformal quantile, but never the worst value: one miss may be an accident."""
    rank = min(math.ceil(CONFIDENCE * (len(values) + 1)), len(values) - 1)
    return max(floor, sorted(values)[rank - 1]) if rank > 0 else floor
