"""Counts an engine's tokens, steps and busy time, for throughput estimates."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from workers.messages import Counters


class Meter:
    """Cumulative counters. While the engine is busy, `read` returns them as of its last step.

    Otherwise a slow step's time would fall into one heartbeat and its tokens into the next.
    """

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self.in_flight = 0
        self._clock = clock
        self._started_at = self._updated_at = clock()
        self._busy = self._overlap = self._request_seconds = self._steps = 0.0
        self._input = self._cached = self._output = self._preemptions = 0
        self._last_snapshot = self._snapshot()

    @contextmanager
    def request(self) -> Iterator[None]:
        if not self.in_flight:
            self._last_snapshot = self._snapshot()
        self._advance()
        self.in_flight += 1
        try:
            yield
        finally:
            self._advance()
            self.in_flight -= 1

    def record(
        self,
        *,
        steps: float = 1,
        input_tokens: int = 0,
        cached_tokens: int = 0,
        output_tokens: int = 0,
        preemptions: int = 0,
    ) -> None:
        self._steps += steps
        self._input += input_tokens
        self._cached += cached_tokens
        self._output += output_tokens
        self._preemptions += preemptions
        self._last_snapshot = self._snapshot()

    def read(self) -> Counters:
        return self._last_snapshot if self.in_flight else self._snapshot()

    def _advance(self) -> None:
        now = self._clock()
        elapsed, self._updated_at = now - self._updated_at, now
        self._busy += elapsed * (self.in_flight >= 1)
        self._overlap += elapsed * (self.in_flight >= 2)
        self._request_seconds += elapsed * self.in_flight

    def _snapshot(self) -> Counters:
        self._advance()
        return Counters(
            seconds=self._updated_at - self._started_at,
            busy_seconds=self._busy,
            overlap_seconds=self._overlap,
            request_seconds=self._request_seconds,
            steps=self._steps,
            input_tokens=self._input,
            cached_tokens=self._cached,
            output_tokens=self._output,
            preemptions=self._preemptions,
        )
