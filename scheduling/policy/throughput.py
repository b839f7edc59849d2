"""A worker's recent throughput, as an EWMA of its heartbeats' counters.

Each worker has its own, which follows a change within seconds. `speed` is the slower and finer
model that predictions use, and is shared by all workers of one kind.
"""

from dataclasses import astuple, dataclass
from typing import Self

HALF_LIFE_SECONDS = 4  # Of busy time, so that an idle worker keeps its figures.
# A fuller batch gives more tokens in all, and fewer to each request. So a worker that is behind in
# both is slower whatever the two workers' loads are.
_TOTAL_SLOWDOWN = 3
_REQUEST_SLOWDOWN = 2


@dataclass(frozen=True, slots=True)
class Throughput:
    busy_seconds: float
    request_seconds: float
    input_tokens: float  # Including prefix cache hits.
    output_tokens: float

    def then(self, later: Self) -> Self:
        """The decayed sums, after adding a later interval."""
        kept = 0.5 ** (later.busy_seconds / HALF_LIFE_SECONDS)
        pairs = zip(astuple(self), astuple(later), strict=True)
        return type(self)(*(kept * old + new for old, new in pairs))

    @property
    def tokens_per_second(self) -> float:
        """Output tokens per busy second, or input tokens for a model that has no output."""
        return (self.output_tokens or self.input_tokens) / self.busy_seconds

    def requests_per_second(self, input_tokens: float, output_tokens: float) -> float:
        """The rate of requests of this size, if neither token rate exceeds its recent value."""
        requests = self.input_tokens / max(input_tokens, 1)
        if output_tokens:
            requests = min(requests, self.output_tokens / output_tokens)
        return requests / self.busy_seconds

    def is_much_slower_than(self, other: Self) -> bool:
        if self.input_tokens * other.busy_seconds > other.input_tokens * self.busy_seconds:
            return False  # Its time goes to prefill.
        ours, theirs = (
            (self.output_tokens, other.output_tokens)
            if self.output_tokens or other.output_tokens
            else (self.input_tokens, other.input_tokens)
        )
        return (
            _TOTAL_SLOWDOWN * ours * other.busy_seconds < theirs * self.busy_seconds
            and _REQUEST_SLOWDOWN * ours * other.request_seconds < theirs * self.request_seconds
        )
