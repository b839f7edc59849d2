"""The work that waits for one revision's workers, as every scheduling policy sees it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from billing.pricing import Tokens
from scheduling.policy.lengths import Lengths
from scheduling.policy.speed import Capacity

OUTPUT_WEIGHT = 2  # In tenants' shares, an output token counts as this many input tokens.
OVERHEAD_MARGIN = 2  # The control plane's time is a setting, and is not measured.


def weighted_tokens(tokens: Tokens) -> int:
    return tokens.input + OUTPUT_WEIGHT * tokens.output


@dataclass(frozen=True, slots=True, kw_only=True)
class Rules:
    deadline_aware: bool = True  # Urgency and aging. Promises are kept either way.
    reserved_share: float = 0.7
    tenant_share: float = 1.0  # Of the reserved share, what one tenant may book.


@dataclass(frozen=True, slots=True, kw_only=True)
class OpenJob:
    """Times are seconds from now."""

    id: int
    tenant_id: int
    time_left: float
    age: float = 0
    promised: bool = False
    queued: int  # What could be leased now.
    leased: int = 0
    mean_input: float
    longest_input: float = 0
    lengths: Lengths
    booked_output: float = math.inf  # What is left of the tokens that a promise was made for.

    @property
    def requests(self) -> int:
        return self.queued + self.leased

    @property
    def overruns(self) -> bool:
        return self.requests * self.lengths.mean > self.booked_output

    @property
    def request_weight(self) -> float:
        return self.mean_input + OUTPUT_WEIGHT * self.lengths.mean

    def engine_seconds(self, capacity: Capacity) -> float:
        return capacity.seconds(self.mean_input, self.lengths.mean)

    def engine_seconds_bound(self, capacity: Capacity) -> float:
        return capacity.margin * capacity.seconds(self.mean_input, self.lengths.mean_bound)

    def request_seconds(self, capacity: Capacity) -> float:
        return max(self.engine_seconds(capacity), capacity.overhead.handling)

    def request_seconds_bound(self, capacity: Capacity) -> float:
        handling = OVERHEAD_MARGIN * capacity.overhead.handling
        return max(self.engine_seconds_bound(capacity), handling)

    def longest_seconds_bound(self, capacity: Capacity, pace: float) -> float:
        """Of one request, which only one worker can run. `pace` is the seconds for each token."""
        return self.longest_input * capacity.lone_input + self.lengths.longest_bound * pace


@dataclass(frozen=True, slots=True, kw_only=True)
class TenantUsage:
    served: float = 0  # Weighted tokens that are settled, over the tenant's weight.
    weight: int = 1
    limit: int | None = None  # Of requests in flight.
    leased: int = 0


def token_seconds(jobs: Sequence[OpenJob], capacity: Capacity) -> float:
    """How long one request waits for each of its tokens while these jobs run."""
    seconds = sum(job.requests * job.engine_seconds(capacity) for job in jobs)
    output = sum(job.requests * job.lengths.mean for job in jobs)
    running = min(capacity.max_concurrency, sum(job.requests for job in jobs))
    when_full = capacity.batch * seconds / output if output else 0
    fill = running / capacity.batch
    return max(capacity.step + min(1, fill) * max(0, when_full - capacity.step), fill * when_full)
