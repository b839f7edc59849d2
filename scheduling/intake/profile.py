"""What validation can tell a forecast beyond token counts: cache hits, and the results' size."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import astuple, dataclass
from typing import Any, Self

from scheduling.intake.token_counter import CountedRequest

_LINE_BYTES = 600  # Of a result line, apart from the answer's text or vectors.


@dataclass(frozen=True, slots=True)
class Profile:
    """Sums over some requests, so that the profiles of a file's chunks add up."""

    input_tokens: int = 0  # Of the requests that will run.
    shared_tokens: int = 0  # Of those, the ones that repeat the start of an earlier prompt.
    result_bytes: int = 0
    output_limit: int = 0
    output_bytes: int = 0  # If every answer reached its limit.

    @classmethod
    def of(
        cls,
        requests: Sequence[CountedRequest],
        running: Iterable[int],
        prefix_uses: Iterable[tuple[int, int]],
    ) -> Self:
        """`running` indexes the requests that are not repeats. A use is a prefix and a length."""
        lengths = defaultdict(list)
        for prefix, length in prefix_uses:
            lengths[prefix].append(length)
        return cls(
            input_tokens=sum(requests[index].worst.input for index in running),
            shared_tokens=sum(sum(each) - max(each) for each in lengths.values()),
            result_bytes=sum(_LINE_BYTES + request.answer_bytes for request in requests),
            output_limit=sum(request.worst.output for request in requests),
            output_bytes=sum(each.worst.output * each.bytes_per_token for each in requests),
        )

    def __add__(self, other: Self) -> Self:
        return type(self)(*map(sum, zip(astuple(self), astuple(other), strict=True)))

    def job_fields(self, scale: float = 1) -> dict[str, Any]:
        """The job's fields, for a file that is `scale` times these requests."""
        return {
            "shared_input_share": self.shared_tokens / max(self.input_tokens, 1),
            "result_bytes": round(scale * self.result_bytes),
            "result_bytes_per_token": self.output_bytes / max(self.output_limit, 1),
        }
