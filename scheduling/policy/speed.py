"""A linear model of an engine's speed, fitted to workers' samples by non-negative least squares.

Busy time has three parts: a fixed cost per step, which all requests in the batch share, a cost
per input token, and a cost per output token.
"""

import itertools
import statistics
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from workers.messages import MAX_SLOTS

HALF_LIFE_SECONDS = 300  # Of busy time. An older sample counts for less.
_BLOCK = 5  # Samples averaged for the margin: a job outlasts the noise of a single one.
_MARGIN_RANGE = (1.02, 2.0)
_MIN_STEPS = 8  # In a sample whose pace is taken as measured.
_MIN_SAMPLES = 3  # Of a worker that is compared with the others of its kind.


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
    # The shortest time per step that was measured. Samples of full batches alone cannot tell a
    # step's cost from its tokens', so the fit by itself could overrate a lone request's speed.
    best_pace: float | None = None

    @property
    def lone_pace(self) -> float:
        """Seconds per output token for a request that has the engine to itself."""
        if self.best_pace is None:
            return self.step + self.largest_batch * self.output
        return max(self.best_pace, self.step + self.output)

    def seconds(self, sample: Sample) -> float:
        tokens = sample.input_tokens * self.input + sample.output_tokens * self.output
        return sample.steps * self.step + tokens

    def slowed(self, factor: float) -> "Speed":
        return replace(
            self,
            step=factor * self.step,
            input=factor * self.input,
            output=factor * self.output,
            best_pace=self.best_pace and factor * self.best_pace,
        )


class KindSpeed(NamedTuple):
    """The speed of one kind of worker: an engine and hardware, on one revision."""

    speed: Speed
    slowness: Mapping[int, float]  # By worker id: its time over that of the typical worker.

    def of_worker(self, worker_id: int) -> Speed:
        return self.speed.slowed(self.slowness.get(worker_id, 1))


def fit_kind(samples: Sequence[tuple[int, Sample]], earlier: KindSpeed | None) -> KindSpeed | None:
    """Fits the kind's costs and each worker's slowness in turn, since equal hardware can be
    throttled or shared. Samples come with their worker's id, newest first."""
    slowness = dict(earlier.slowness) if earlier else {}

    def fit() -> Speed | None:
        scaled = (s._replace(busy_seconds=s.busy_seconds / slowness.get(w, 1)) for w, s in samples)
        return fit_speed(list(scaled))

    if (first := fit()) is None:
        return None
    slowness |= _slowness(samples, first)
    speed = fit() or first
    # A busy fleet may not run a small batch for days.
    paces = [pace for pace in (speed.best_pace, earlier and earlier.speed.best_pace) if pace]
    return KindSpeed(replace(speed, best_pace=min(paces, default=None)), slowness)


def _slowness(samples: Sequence[tuple[int, Sample]], speed: Speed) -> dict[int, float]:
    by_worker = defaultdict(list)
    for worker_id, sample in samples:
        by_worker[worker_id].append(sample)
    ratios = {
        worker_id: sum(s.busy_seconds for s in own) / max(sum(map(speed.seconds, own)), 1e-9)
        for worker_id, own in by_worker.items()
        if len(own) >= _MIN_SAMPLES
    }
    typical = statistics.median_low(ratios.values()) if ratios else 1
    return {worker_id: ratio / typical for worker_id, ratio in ratios.items()}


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
    paces = (seconds / work[:, 0])[work[:, 0] >= _MIN_STEPS]
    return Speed(
        step=float(costs[0]),
        input=float(costs[1]),
        output=float(costs[2]),
        largest_batch=max(1.0, batch),
        margin=float(np.clip(np.quantile(slowness, 0.9), *_MARGIN_RANGE)),
        best_pace=float(paces.min()) if len(paces) else None,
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
