"""The values that every scheduling policy takes: one revision's open jobs and their tenants.

Work is in *fleet seconds*: the time that it takes on all ready workers together. A `_bound` is the
pessimistic figure that promises count on.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from billing.pricing import Tokens
from scheduling.policy.lengths import Lengths
from scheduling.policy.speed import Capacity

OUTPUT_WEIGHT = 2  # For fair sharing, an output token counts as this many input tokens.
OVERHEAD_MARGIN = 2  # Safety factor on the control plane's time, which is set, not measured.


def weighted_tokens(tokens: Tokens) -> int:
    return tokens.input + OUTPUT_WEIGHT * tokens.output


@dataclass(frozen=True, slots=True, kw_only=True)
class Rules:
    deadline_aware: bool = True  # Turns on urgency and aging. Promises are kept either way.
    reserved_share: float = 0.7  # The share of the fleet's time that may be promised.
    tenant_share: float = 1.0  # The part of the reserved share that one tenant may book.


@dataclass(frozen=True, slots=True, kw_only=True)
class OpenJob:
    """A running job. Times are seconds from now, and lengths are tokens."""

    id: int
    tenant_id: int
    time_left: float
    age: float = 0
    promised: bool = False
    queued: int  # Requests that could be leased now.
    leased: int = 0
    mean_input: float
    longest_input: float = 0
    lengths: Lengths
    booked_output: float = math.inf  # The output tokens that a promise booked and has not used.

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
        """Fleet seconds per request: the engines' or the control plane's, whichever is slower."""
        return max(self.engine_seconds(capacity), capacity.overhead.handling)

    def request_seconds_bound(self, capacity: Capacity) -> float:
        handling = OVERHEAD_MARGIN * capacity.overhead.handling
        return max(self.engine_seconds_bound(capacity), handling)

    def longest_seconds_bound(self, capacity: Capacity, pace: float) -> float:
        """Seconds for the longest request, on one worker at `pace` seconds per output token."""
        return self.longest_input * capacity.lone_input + self.lengths.longest_bound * pace


@dataclass(frozen=True, slots=True, kw_only=True)
class TenantUsage:
    served: float = 0  # Settled weighted tokens, divided by the tenant's weight.
    weight: int = 1
    limit: int | None = None  # Its concurrency limit: the most requests that it may have in flight.
    leased: int = 0


Tenants = Mapping[int, TenantUsage]  # By tenant id.


def token_seconds(jobs: Sequence[OpenJob], capacity: Capacity) -> float:
    """The time per output token (TPOT) of one request while these jobs run, in seconds."""
    seconds = sum(job.requests * job.engine_seconds(capacity) for job in jobs)
    output = sum(job.requests * job.lengths.mean for job in jobs)
    running = min(capacity.max_concurrency, sum(job.requests for job in jobs))
    when_full = capacity.batch * seconds / output if output else 0
    fill = running / capacity.batch
    return max(capacity.step + min(1, fill) * max(0, when_full - capacity.step), fill * when_full)
