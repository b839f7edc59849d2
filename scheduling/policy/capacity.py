"""The speed of one revision's ready workers, together and one by one."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self

from scheduling.policy.speed import Speed

# Promises do not count on a worker that is this many times slower than the typical one: their
# longest request would have to be booked at its pace.
MUCH_SLOWER = 3
REDUNDANT_FLEET = 3  # From this many workers on, promises are booked to survive the loss of one.


class Overhead(NamedTuple):
    """The control plane's time per request, in seconds. It limits very short requests."""

    handling: float = 0  # To lease and settle it, while the engines run others.
    round_trip: float = 0  # From its end until the request that replaces it starts.


class WorkerSpeed(NamedTuple):
    speed: Speed
    slots: int
    kv_limited_concurrency: float = 0
    kv_tokens: float = math.inf
    kv_block_tokens: float = math.inf  # Infinite without a prefix cache.
    gives_way: bool = False  # To other users of its machine, so promises cannot count on it.

    @property
    def batch(self) -> float:
        return min(self.slots, self.speed.largest_batch)

    @property
    def output(self) -> float:
        """Seconds per output token, with its share of a full batch's step."""
        return self.speed.output + self.speed.step / self.batch

    @property
    def rate(self) -> float:
        """Its throughput, as pairs of an input and an output token a second."""
        return 1 / max(self.speed.input + self.output, 1e-12)


@dataclass(frozen=True, slots=True, kw_only=True)
class Capacity:
    """The speed of some workers together, with full batches. Costs are fleet seconds."""

    input: float
    output: float
    step: float  # The fixed cost of a step on the slowest worker, not counting much slower ones.
    batch: float  # Requests that have been seen to run at once.
    margin: float
    kv_limited_concurrency: float = 0  # Requests that the slots and KV caches would admit.
    kv_tokens: float = math.inf
    kv_block_tokens: float = math.inf
    # The costs of an input and an output token for a request that is alone on the slowest worker.
    lone_input: float = 0
    lone_output: float = 0
    overhead: Overhead = field(default_factory=Overhead)
    workers: Mapping[int, "Capacity"] = field(default_factory=dict)  # Each by itself, by id.
    # What is left after losing the fastest worker, in a fleet that is to survive that.
    surviving_share: float = 1
    _fast_workers: "Capacity | None" = None

    @classmethod
    def of(cls, workers: Mapping[int, WorkerSpeed], overhead: Overhead | None = None) -> Self:
        overhead = overhead or Overhead()
        alone = {key: cls._sum([worker], overhead) for key, worker in workers.items()}
        own = {key: worker for key, worker in workers.items() if not worker.gives_way} or workers
        fast = _fast_workers(own)
        rates = [worker.rate for worker in fast.values()]
        for_promises = replace(
            cls._sum(fast.values(), overhead),
            workers={key: alone[key] for key in fast},
            surviving_share=1 - max(rates) / sum(rates) if len(own) >= REDUNDANT_FLEET else 1,
        )
        whole = cls._sum(workers.values(), overhead)
        # A much slower worker gets few requests, and loses the last ones to work stealing.
        whole = replace(whole, step=for_promises.step, lone_input=for_promises.lone_input)
        return replace(whole, workers=alone, _fast_workers=for_promises)

    @classmethod
    def _sum(cls, workers: Collection[WorkerSpeed], overhead: Overhead) -> Self:
        return cls(
            input=_parallel_cost([worker.speed.input for worker in workers]),
            output=_parallel_cost([worker.output for worker in workers]),
            step=max(worker.speed.step for worker in workers),
            batch=sum(worker.batch for worker in workers),
            margin=max(worker.speed.margin for worker in workers),
            kv_limited_concurrency=sum(worker.kv_limited_concurrency for worker in workers),
            kv_tokens=sum(worker.kv_tokens for worker in workers),
            kv_block_tokens=max(worker.kv_block_tokens for worker in workers),
            lone_input=max(worker.speed.input for worker in workers),
            lone_output=max(worker.speed.lone_pace for worker in workers),
            overhead=overhead,
        )

    @property
    def for_promises(self) -> "Capacity":
        """The part that promises count on: all but much slower workers and those that give way."""
        return self._fast_workers or self

    @property
    def max_concurrency(self) -> float:
        """The most requests that may run at once. Beyond `batch`, each is assumed to slow the
        others in proportion, so no throughput is counted on that has not been measured."""
        return max(self.batch, self.kv_limited_concurrency)

    def seconds(self, input_tokens: float, output_tokens: float) -> float:
        """Fleet seconds for one request. If the KV caches hold less than a batch of such requests,
        fewer of them share each step."""
        extra_steps = max(0, (input_tokens + output_tokens) / self.kv_tokens - 1 / self.batch)
        return input_tokens * self.input + output_tokens * (self.output + extra_steps * self.step)


def _fast_workers(workers: Mapping[int, WorkerSpeed]) -> Mapping[int, WorkerSpeed]:
    """The workers that are not much slower than the one at the median of the fleet's throughput."""
    ranked = sorted(workers.values(), key=lambda worker: -worker.rate)
    half = sum(worker.rate for worker in ranked) / 2
    for typical in ranked:
        if (half := half - typical.rate) <= 0:
            break
    if len(ranked) >= REDUNDANT_FLEET and typical is ranked[0]:
        typical = ranked[1]  # A second one must be there to take over.
    return {key: w for key, w in workers.items() if MUCH_SLOWER * w.rate >= typical.rate}


def _parallel_cost(costs: Sequence[float]) -> float:
    return 1 / sum(1 / max(cost, 1e-12) for cost in costs)
