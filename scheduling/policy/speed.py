"""A linear model of an engine's speed, fitted to workers' samples by non-negative least squares.

Busy time has three parts: a fixed cost per step, which all requests in the batch share, a cost
per input token, and a cost per output token.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from workers.messages import MAX_SLOTS

HALF_LIFE_SECONDS = 300  # Of busy time. An older sample counts for less.
_BLOCK = 5  # Samples averaged for the margin: a job outlasts the noise of a single one.
_MARGIN_RANGE = (1.02, 2.0)


class Sample(NamedTuple):
    busy_seconds: float
    steps: float
    input_tokens: float
    output_tokens: float


@dataclass(frozen=True, slots=True, kw_only=True)
class Speed:
    """One worker's costs, in seconds. Fits store this as JSON: keep the field names."""

    step: float
    input: float
    output: float
    largest_batch: float  # The KV cache may allow fewer requests at once than the slots do.
    margin: float  # Real over fitted time, at the 90th percentile.


def fit_speed(samples: Sequence[Sample]) -> Speed | None:
    """Fits a Speed to the samples, which are newest first. None if they show no work."""
    table = np.array([s for s in samples if s.busy_seconds > 0 and s.steps > 0], dtype=float)
    if not len(table) or not table[:, 2:].any():
        return None
    seconds, work = table[:, 0], table[:, 1:]
    # Noise grows with a sample's length, so long samples are weighted down, as old ones are.
    weights = np.sqrt(0.5 ** (seconds.cumsum() / HALF_LIFE_SECONDS) / seconds.clip(min=1))
    costs = _fit_non_negative(work * weights[:, None], seconds * weights)
    costs *= np.average(seconds, weights=weights**2) / np.average(work @ costs, weights=weights**2)
    blocks = np.arange(0, max(1, len(table) - _BLOCK + 1), _BLOCK)
    slowness = np.add.reduceat(seconds, blocks) / np.add.reduceat(work @ costs, blocks).clip(1e-9)
    # A step gives each request one token. With no output, only the slots limit a batch.
    batch = float((work[:, 2] / work[:, 0]).max()) or MAX_SLOTS
    return Speed(
        step=float(costs[0]),
        input=float(costs[1]),
        output=float(costs[2]),
        largest_batch=max(1.0, batch),
        margin=float(np.clip(np.quantile(slowness, 0.9), *_MARGIN_RANGE)),
    )


def _fit_non_negative(
    work: NDArray[np.float64], seconds: NDArray[np.float64]
) -> NDArray[np.float64]:
    """Non-negative least squares. With three costs, trying every subset is exact and quick."""
    fits: list[NDArray[Any]] = []
    has_output = bool(work[:, 2].any())
    for used in itertools.product((True, False), repeat=3):
        # Without output, as for embeddings, nothing tells how many steps a job will take.
        if (used[0] or used[2]) if has_output else used == (False, True, False):
            costs = np.linalg.lstsq(work * used, seconds)[0] * used
            if (costs >= 0).all():
                fits.append(costs)
    return min(fits, key=lambda costs: float(np.square(work @ costs - seconds).sum()))


class Overhead(NamedTuple):
    """The control plane's time per request, in seconds. It limits very short requests."""

    handling: float = 0  # To lease and settle it, while the engines run others.
    round_trip: float = 0  # From its end until the request that replaces it starts.


@dataclass(frozen=True, slots=True, kw_only=True)
class Capacity:
    """The speed of all ready workers together, with full batches. Costs are fleet seconds."""

    input: float
    output: float
    step: float  # The fixed cost of one worker's step.
    batch: float  # Requests that have been seen to run at once.
    margin: float
    kv_limited_concurrency: float = 0  # Requests that the slots and KV caches would admit.
    lone_input: float = 0  # The cost of an input token on the slowest worker by itself.
    overhead: Overhead = field(default_factory=Overhead)

    @property
    def max_concurrency(self) -> float:
        """The most requests that may run at once. Beyond `batch`, each is assumed to slow the
        others in proportion, so no throughput is counted on that has not been measured."""
        return max(self.batch, self.kv_limited_concurrency)

    @classmethod
    def of(cls, workers: Sequence[tuple[Speed, int]], kv_limited_concurrency: float = 0) -> Self:
        """Combines the workers, each given as its speed and its slots."""
        batches = [(speed, min(slots, speed.largest_batch)) for speed, slots in workers]
        return cls(
            input=_parallel_cost([speed.input for speed, _ in batches]),
            output=_parallel_cost([speed.output + speed.step / batch for speed, batch in batches]),
            step=max(speed.step for speed, _ in batches),
            batch=sum(batch for _, batch in batches),
            margin=max(speed.margin for speed, _ in batches),
            kv_limited_concurrency=kv_limited_concurrency,
            lone_input=max(speed.input for speed, _ in batches),
        )

    def seconds(self, input_tokens: float, output_tokens: float) -> float:
        return input_tokens * self.input + output_tokens * self.output


def _parallel_cost(costs: Sequence[float]) -> float:
    return 1 / sum(1 / max(cost, 1e-12) for cost in costs)
