"""Reads a server's load from its Prometheus metrics, and tells whether others are using it."""

import math
from collections import defaultdict, deque
from dataclasses import dataclass

from prometheus_client.parser import text_string_to_metric_families

# The field of `Load` that each metric gives: vLLM's, SGLang's, llama.cpp's and TGI's.
_FIELDS = {
    "vllm:num_requests_running": "running",
    "vllm:num_requests_waiting": "waiting",
    "vllm:request_success_total": "finished",
    "vllm:inter_token_latency_seconds_count": "tokens",
    "vllm:inter_token_latency_seconds_sum": "token_seconds",
    "sglang:num_running_reqs": "running",
    "sglang:num_queue_reqs": "waiting",
    "llamacpp:requests_processing": "running",
    "llamacpp:requests_deferred": "waiting",
    "tgi_batch_current_size": "running",
    "tgi_queue_size": "waiting",
}
LAG_SECONDS = 2  # For how long the metrics may still count a request that has ended.


@dataclass(frozen=True, slots=True, kw_only=True)
class Load:
    """One reading of a server. It counts sequences: a request with `n` choices is `n` of them."""

    running: float = 0
    waiting: float = 0
    # Totals since it started.
    finished: float | None = None
    tokens: float = 0
    token_seconds: float = 0  # The time that requests waited for those tokens.


def parse_load(text: str) -> Load | None:
    """The load, summed over all models since they share the machine. None if it is not stated."""
    wanted = "\n".join(line for line in text.splitlines() if line.startswith(tuple(_FIELDS)))
    totals = defaultdict[str, float](float)
    try:
        samples = [s for family in text_string_to_metric_families(wanted) for s in family.samples]
    except ValueError:
        return None
    for sample in samples:
        is_abort = sample.labels.get("finished_reason") == "abort"
        if sample.name in _FIELDS and 0 <= sample.value < math.inf and not is_abort:
            totals[_FIELDS[sample.name]] += sample.value
    return Load(**totals) if totals.keys() & {"running", "waiting"} else None


class Traffic:
    """Compares the sequences that a server counts with those that this worker sent.

    The gauges show another client at once, but miss one whose requests fall between two readings,
    or are fewer than ours that are still on their way. The totals show those too.
    """

    def __init__(self) -> None:
        self._open = self._sent = self._peak = 0
        self._aborted_at = -math.inf
        self._explained: float | None = None  # The surplus that earlier readings account for.
        self._recent: deque[tuple[float, int, float]] = deque()  # Time, our peak, and the surplus.

    def begin(self, sequences: int) -> None:
        self._open += sequences
        self._sent += sequences
        self._peak = max(self._peak, self._open)

    def end(self, sequences: int, *, was_run: bool | None, now: float) -> None:
        """`was_run` is None if no response came, so that the server may have counted it or not."""
        self._open -= sequences
        if was_run is None:
            self._aborted_at = now
        elif not was_run:
            self._sent -= sequences

    def shows_others(self, load: Load, now: float) -> bool:
        present = load.running + load.waiting
        surplus = (load.finished or 0) + present - self._sent
        self._recent.append((now, self._peak, surplus))
        self._peak = self._open
        while len(self._recent) > 1 and self._recent[1][0] <= now - LAG_SECONDS:
            self._recent.popleft()
        ours = max(peak for _, peak, _ in self._recent)
        if load.finished is None:
            return present > ours
        if self._explained is None or now - self._aborted_at < 2 * LAG_SECONDS:
            self._explained = surplus + max(0, self._open - present)
            return present > ours
        # A request that a stop string ended counts twice for a moment.
        lasting = min(each for _, _, each in self._recent) if ours else surplus
        has_grown = lasting > self._explained
        if has_grown or not ours:
            self._explained = lasting
        return has_grown or present > ours
