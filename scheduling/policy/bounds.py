"""A 95% upper bound on a job's finish, by split conformal prediction from earlier errors.

Two causes of lateness are learnt separately. The estimator may be wrong about the work that it
knows of. Or later jobs may *join* a job in the engine, which can slow a short one several times
over. A job's *contention delay* is the time that it would lose if they kept every slot busy.
"""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

CONFIDENCE = 0.95
_MIN_ERRORS = 39  # With fewer errors, the 95th percentile would be the worst of them.
_MIN_FACTOR = 1.15
_COLD_START = 0.15  # Added to _MIN_FACTOR at first. It fades to 0 as errors are observed.
_MIN_DELAY_SHARE = 0.25  # A contention delay under this share of the median is lost in the noise.
_MAX_LATER_ARRIVALS = 9  # The most allowed for: when every job is joined, and harmed by it.
_HARMFUL_LOSS = 0.2  # `_harm` is 1 once the lost shares of contention delays add up to this.


class PastPrediction(NamedTuple):
    """A job's first prediction and its real duration, in seconds."""

    median: float
    contention_delay: float
    real: float
    joined: bool = False  # A later job, which the prediction could not count, came while it ran.

    @property
    def could_contend(self) -> bool:
        return self.contention_delay > _MIN_DELAY_SHARE * self.median

    @property
    def was_contended(self) -> bool:
        return self.joined and self.could_contend


@dataclass(frozen=True, slots=True)
class Bound:
    factor: float  # Multiplies the median, for the estimator's own error.
    contention_share: float  # The share of their contention delay that jobs really lost.
    evidence: int = 0  # How many past predictions it rests on.
    later_arrivals: float = 0  # Later jobs to allow for while there are too few predictions.
    mean_seconds: float = 0  # The assumed cost of each later job: the mean past duration.

    @classmethod
    def learn(cls, history: Sequence[PastPrediction], joined_now: int = 0) -> Self:
        """Fits a bound to past predictions. `joined_now` counts running jobs that were joined:
        they show that jobs overlap before any has finished late."""
        # The added second keeps tiny jobs from swamping the rest.
        errors = [(j.real + 1) / (j.median + 1) for j in history if not j.was_contended]
        cold_start = _COLD_START * max(0, 1 - len(errors) / _MIN_ERRORS)
        alone = cls(_quantile(errors, _MIN_FACTOR + cold_start), 0)
        # A loss is the share of its contention delay by which a job overran its bound alone.
        contended = [j for j in history if j.was_contended]
        losses = [(j.real - alone.of(j.median, 0)) / j.contention_delay for j in contended]
        no_losses = [0.0] * sum(j.could_contend and not j.joined for j in history)
        mean = statistics.fmean(j.real for j in history) if history else 0
        has_enough = len(history) >= _MIN_ERRORS
        arrivals = 0 if has_enough else _later_arrivals(history, joined_now) * _harm(losses)
        return cls(alone.factor, _quantile(losses + no_losses, 0), len(history), arrivals, mean)

    def of(self, median: float, contention_delay: float) -> float:
        """The bound in seconds for a job with this median and contention delay."""
        assumed = min(contention_delay, self.later_arrivals * max(median, self.mean_seconds))
        contention = max(assumed, self.contention_share * contention_delay)
        return (median + 1) * self.factor - 1 + contention


def cap_at_deadline(bound: float, median: float, time_left: float) -> float:
    """A promise's bound: at most its deadline, which dispatch defends, unless it is nearly late."""
    return min(bound, max(time_left, (median + 1) * _MIN_FACTOR - 1))


def _later_arrivals(history: Sequence[PastPrediction], joined_now: int) -> float:
    """How many later jobs to allow for, from the share of jobs that were joined. The share is
    squared: where more jobs are joined, each is also joined by more."""
    joined = joined_now + sum(j.joined for j in history)
    return _MAX_LATER_ARRIVALS * (joined / (joined_now + len(history) + 1)) ** 2


def _harm(losses: Sequence[float]) -> float:
    """How harmful later jobs have been, from 0 to 1. With no losses observed yet, it is 1."""
    seen = sum(max(0, loss) for loss in losses) / _HARMFUL_LOSS
    return min(1, seen**2 + 1 / (1 + len(losses)) ** 2)


def _quantile(values: Sequence[float], floor: float) -> float:
    """The split conformal 95% quantile, but never the worst value, which may be an outlier."""
    rank = min(math.ceil(CONFIDENCE * (len(values) + 1)), len(values) - 1)
    return max(floor, sorted(values)[rank - 1]) if rank > 0 else floor
