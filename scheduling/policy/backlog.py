"""The values that every scheduling policy takes: one revision's open jobs and their tenants.

Work is in *fleet seconds*: the time that it takes on all ready workers together. A `_bound` is the
pessimistic figure that promises count on.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from billing.pricing import Tokens
from scheduling.policy.capacity import Capacity
from scheduling.policy.lengths import Lengths

OUTPUT_WEIGHT = 2  # For fair sharing, an output token counts as this many input tokens.
OVERHEAD_MARGIN = 2  # Safety factor on the control plane's time, which is set, not measured.
REACTION_SECONDS = 1  # For dispatch to see that a promise needs help, and for a worker to obey.
FINISHING_SECONDS = 0.3  # To deliver the first lease, and to write small result files.


def weighted_tokens(tokens: Tokens) -> int:
    return tokens.input + OUTPUT_WEIGHT * tokens.output


@dataclass(frozen=True, slots=True, kw_only=True)
class Rules:
    deadline_aware: bool = True  # Turns on urgency and aging. Promises are kept either way.
    reserved_share: float = 0.7  # The share of the fleet's time that may be promised.
    tenant_share: float = 1.0  # The part of the reserved share that one tenant may book.
    # Until a dead worker's promised requests are queued again. None allows for no loss.
    loss_seconds: float | None = 10


@dataclass(frozen=True, slots=True, kw_only=True)
class OpenJob:
    """A running job. Times are seconds from now, and lengths are tokens."""

    id: int
    tenant_id: int
    time_left: float
    age: float = 0
    promised: bool = False
    waiting: bool = False  # Its callers wait, so it goes first among its tenant's best-effort jobs.
    flex: bool = False  # It gets only slots that no other job wants.
    queued: int  # Requests that could be leased now.
    leased: int = 0
    mean_input: float
    shared_input: float = 0  # The part of `mean_input` that repeats the start of an earlier prompt.
    longest_input: float = 0
    lengths: Lengths
    booked_output: float = math.inf  # The output tokens that a promise booked and has not used.
    finishing_seconds: float = FINISHING_SECONDS

    @property
    def requests(self) -> int:
        return self.queued + self.leased

    @property
    def overruns(self) -> bool:
        return self.requests * self.lengths.mean > self.booked_output

    @property
    def request_weight(self) -> float:
        return self.mean_input + OUTPUT_WEIGHT * self.lengths.mean

    def computed_input(self, capacity: Capacity) -> float:
        """The mean input without the expected cache hits, which come in whole blocks."""
        return self.mean_input - max(0, self.shared_input - capacity.kv_block_tokens / 2)

    def engine_seconds(self, capacity: Capacity) -> float:
        return capacity.seconds(self.computed_input(capacity), self.lengths.mean)

    def engine_seconds_bound(self, capacity: Capacity) -> float:
        return capacity.margin * capacity.seconds(self.mean_input, self.lengths.mean_bound)

    def request_seconds(self, capacity: Capacity) -> float:
        """Fleet seconds per request: the engines' or the control plane's, whichever is slower."""
        return max(self.engine_seconds(capacity), capacity.overhead.handling)

    def request_seconds_bound(self, capacity: Capacity) -> float:
        handling = OVERHEAD_MARGIN * capacity.overhead.handling
        return max(self.engine_seconds_bound(capacity), handling)

    def tail_seconds(self, capacity: Capacity) -> float:
        """Seconds that no number of workers can save: one request at its output limit, with an
        engine to itself, and the result files. Dispatch can deliver that pace; see `protection`."""
        lone = self._lone_seconds(capacity, self.lengths.longest_bound)
        return lone + self.finishing_seconds + REACTION_SECONDS

    def tail_margin(self, capacity: Capacity) -> float:
        """The seconds of the tail that are left over if the longest answer is as expected."""
        fast = capacity.for_promises
        expected = self._lone_seconds(fast, self.lengths.longest) + self.finishing_seconds
        return self.tail_seconds(fast) - expected

    def loss_seconds(self, capacity: Capacity, rules: Rules) -> float:
        """Seconds that a worker's death may cost: to notice it, and to run a request again."""
        if rules.loss_seconds is None or capacity.surviving_share == 1:
            return 0
        return rules.loss_seconds + self._lone_seconds(capacity, self.lengths.longest)

    def needed_seconds(
        self, due: float, blocking: float, capacity: Capacity, rules: Rules
    ) -> float:
        """The time that a promise needs, with `due` fleet seconds of promised work up to its end.

        The work must fit in the reserved share, also without one worker. At full speed it must
        also fit behind `blocking` seconds of other jobs' leases, with time left for a loss.
        """
        surviving = 1 if rules.loss_seconds is None else capacity.surviving_share
        in_share = due / max(min(rules.reserved_share, surviving), 1e-9)
        at_full_speed = due + blocking + self.loss_seconds(capacity, rules)
        return max(in_share, at_full_speed) + self.tail_seconds(capacity)

    def _lone_seconds(self, capacity: Capacity, output: float) -> float:
        prompt = self.longest_input * capacity.lone_input
        return capacity.margin * (prompt + output * capacity.lone_output)


@dataclass(frozen=True, slots=True, kw_only=True)
class TenantUsage:
    served: float = 0  # Settled weighted tokens, divided by the tenant's weight.
    weight: int = 1
    limit: int | None = None  # Its concurrency limit: the most requests that it may have in flight.
    leased: int = 0


Tenants = Mapping[int, TenantUsage]  # By tenant id.


def unfinished_share(jobs: Sequence[OpenJob], capacity: Capacity) -> float:
    """The share of the leased work that a promise must wait for. Requests that wait for a slot
    can be taken back, and running ones are half done on average."""
    return min(1, capacity.max_concurrency / max(1, sum(job.leased for job in jobs))) / 2


def token_seconds(jobs: Sequence[OpenJob], capacity: Capacity) -> float:
    """The time per output token (TPOT) of one request while these jobs run, in seconds."""
    seconds = sum(job.requests * job.engine_seconds(capacity) for job in jobs)
    output = sum(job.requests * job.lengths.mean for job in jobs)
    running = min(capacity.max_concurrency, sum(job.requests for job in jobs))
    when_full = capacity.batch * seconds / output if output else 0
    fill = running / capacity.batch
    return max(capacity.step + min(1, fill) * max(0, when_full - capacity.step), fill * when_full)
