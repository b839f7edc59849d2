"""How far past its median a job may finish, from how earlier predictions fared.

A job that leaves slots free is *exposed*: later jobs may join it in the engine, and slow it several
times over. Such jobs are judged apart, or their misses would loosen every other job's bound.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

CONFIDENCE = 0.95
_LEAST_FACTOR = 1.15
_UNPROVEN_FACTOR = 1.35
_PROVEN_AFTER = 39  # With fewer errors, the 95th percentile would be the worst of them.
_EXPOSED = 0.25  # Of the median.


class Judged(NamedTuple):
    """A first prediction and its outcome, in seconds."""

    median: float
    exposure: float
    real: float

    @property
    def was_exposed(self) -> bool:
        return self.exposure > _EXPOSED * self.median


@dataclass(frozen=True, slots=True)
class Bound:
    factor: float
    crowding: float  # The share of their exposure that jobs have suffered.

    @classmethod
    def learn(cls, history: Sequence[Judged]) -> Self:
        # The added second keeps tiny jobs from swamping the rest.
        errors = [(j.real + 1) / (j.median + 1) for j in history if not j.was_exposed]
        floor = _LEAST_FACTOR if len(errors) >= _PROVEN_AFTER else _UNPROVEN_FACTOR
        factor = _high(errors, floor)
        alone = cls(factor, 0)
        delays = [(j.real - alone.of(j.median, 0)) / j.exposure for j in history if j.was_exposed]
        return cls(factor, _high(delays, 0))

    def of(self, median: float, exposure: float) -> float:
        return (median + 1) * self.factor - 1 + self.crowding * exposure


def _high(values: Sequence[float], floor: float) -> float:
    """The split conformal quantile, but never the worst value: one miss may be an accident."""
    rank = min(math.ceil(CONFIDENCE * (len(values) + 1)), len(values) - 1)
    return max(floor, sorted(values)[rank - 1]) if rank > 0 else floor
