"""Decides how many requests a shared server gets at once. It does no I/O, and is given the time.

The limit follows AIMD (additive increase, multiplicative decrease), by what is known of others:

- The metrics show nobody else: it grows until the server has a queue.
- They show others: it falls at once to what was harmless before, which may be 0. It then grows
  while their time per token stays within the allowed slowdown.
- There are no metrics: others may always be there, so it grows only while our own requests' time
  per token stays within the allowed slowdown.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from workers.engines.server.metrics import Load

QUIET_SECONDS = 10  # Without a sign of others, before the server counts as idle.
WINDOW_SECONDS = 1  # The least time over which the metrics are judged.
# After a slowdown the limit is held for this many times as long, so that under 5% of the others'
# time is slow, and their 95th percentile is not.
HOLD_FACTOR = 25
REST_SECONDS = (30, 120, 480)  # At 0 beside others, before each new try with one request.
BACKOFF_SECONDS = (0.25, 0.5, 1, 2, 4, 8, 15)  # After each refusal in a row.
MAX_RETRY_AFTER_SECONDS = 600
REBASE_SECONDS = 30  # Still slow with one request for this long, the work itself must be slower.
MIN_ROUND = 4  # Answers. One alone says too little.
JITTER_SECONDS = 0.01  # Of a request's latency, which tells nothing of the server.
IDLE_SLOWDOWN = 2  # What an idle server may show, beyond what our own requests explain.
QUEUE_SHARE = 0.1  # Of the running requests. A shorter queue is only waiting for the next step.
_GROWTH = 0.1
_SMOOTHING = 0.25


@dataclass(slots=True)
class _Round:
    """Our answers to requests that were sent since the last decision."""

    began_at: float
    answers: int = 0
    seconds: float = 0
    tokens: float = 0
    concurrency: float = 0  # Summed over the answers.


@dataclass(slots=True)
class _Window:
    """The readings of the metrics since the last decision."""

    began_at: float
    first: Load
    always_queued: bool = True
    most_of_ours: int = 0


class Throttle:
    """A *pace* is in seconds per token."""

    def __init__(self, most: int, slowdown: float) -> None:
        self.limit = 1
        self.is_shared = False  # The metrics show others.
        self.paused_until = -math.inf
        self._most, self._slowdown = most, slowdown
        self._doubles_until = most
        self._shared_limit = 0
        self._others_at = self._held_until = self._fell_at = self._tried_at = -math.inf
        self._failures = self._rests = 0  # In a row.
        self._slow_since: float | None = None
        self._round = _Round(-math.inf)
        self._window: _Window | None = None  # None without metrics.
        self._best_pace = math.inf
        self._last_pace, self._last_concurrency = math.inf, 1.0  # Of the last good round.
        self._others_pace: float | None = None  # Without any request of ours.

    def on_outage(self) -> None:
        """Starts again with one request, so that one which crashes the server is found."""
        self.limit, self._doubles_until = min(self.limit, 1), self._most
        self._failures = max(self._failures, 1)

    def on_refusal(self, sent_at: float, now: float, retry_after: float) -> None:
        """Backs off after a 429 or a 503. Requests that were sent together count as one."""
        if sent_at >= self._fell_at:
            self._fall(self.limit // 2, now)
            retry_after = max(retry_after, _nth(BACKOFF_SECONDS, self._failures))
            self._failures += 1
        self.paused_until = max(self.paused_until, now + min(retry_after, MAX_RETRY_AFTER_SECONDS))

    def on_answer(self, sent_at: float, now: float, *, tokens: float, concurrency: float) -> None:
        """Takes one answer's latency. `concurrency` is how many of ours ran, itself included."""
        self._failures, current = 0, self._round
        if sent_at < current.began_at:
            return
        current.answers += 1
        current.seconds += now - sent_at
        current.tokens += tokens
        current.concurrency += concurrency
        if current.answers >= max(MIN_ROUND, self.limit // 2):
            self._round = _Round(now)
            self._judge_round(current, now)

    def on_metrics(self, load: Load | None, now: float, *, others: bool, ours: int) -> None:
        """Takes one reading of the metrics, or None if there are none."""
        if others:
            self._others_at = now
        self._set_shared(now - self._others_at < QUIET_SECONDS, now)
        if load and (window := self._window):
            window.always_queued &= load.waiting > QUEUE_SHARE * load.running
            window.most_of_ours = max(window.most_of_ours, ours)
            if now - window.began_at < WINDOW_SECONDS:
                return
            if self.is_shared:
                self._judge_shared(window, load, now)
            elif window.always_queued:
                self._fall(int(ours * load.running / (load.running + load.waiting)), now)
            elif window.most_of_ours >= self.limit and self._slow_since is None:
                self._grow(now)
        self._window = _Window(now, load, most_of_ours=ours) if load else None

    def _set_shared(self, is_shared: bool, now: float) -> None:
        if is_shared == self.is_shared:
            return
        self.is_shared, self._slow_since = is_shared, None
        self._round, self._window = _Round(now), None
        if is_shared:
            self.limit, self._doubles_until = min(self.limit, self._shared_limit), 0
            self._held_until = now if self.limit else now + _nth(REST_SECONDS, self._rests)
        else:
            self._shared_limit, self._doubles_until = self.limit, self._most
            self.limit, self._held_until = max(self.limit, 1), now

    def _judge_shared(self, window: _Window, load: Load, now: float) -> None:
        tokens = load.tokens - window.first.tokens
        pace = (load.token_seconds - window.first.token_seconds) / tokens if tokens > 0 else 0
        alone = self._others_pace
        if pace > 0 and (not window.most_of_ours or (alone and pace < alone)):
            self._others_pace = alone + _SMOOTHING * (pace - alone) if alone else pace
        if not self.limit:
            # An idle vLLM may keep the gauges of its last step, until a request renews them.
            is_stale = load.finished is not None and load == window.first
            if now >= self._held_until and (is_stale or not window.always_queued):
                self.limit, self._tried_at, self._round = 1, now, _Round(now)
        elif window.always_queued:
            self._give_way(math.inf, window.began_at, now)
        elif alone and pace > self._slowdown * alone and window.most_of_ours:
            self._give_way(pace / alone, window.began_at, now)
        elif alone and pace > 0 and window.most_of_ours >= self.limit:
            self._grow(now)

    def _judge_round(self, done: _Round, now: float) -> None:
        if self.is_shared and self._others_pace:
            return  # The metrics tell more.
        if self._slow_since and self.limit == 1 and now - self._slow_since >= REBASE_SECONDS:
            self._best_pace = self._last_pace = math.inf
        pace, concurrency = max(done.seconds, 1e-6) / done.tokens, done.concurrency / done.answers
        is_idle = self._window is not None and not self.is_shared
        if pace < self._best_pace and (concurrency < 2 or not is_idle):
            # Halfway there, so that one lucky round does not set the standard.
            self._best_pace = (self._best_pace + pace) / 2 if self._best_pace < 2 * pace else pace
        usual, allowed = self._best_pace, self._slowdown
        if is_idle:
            usual = self._last_pace * max(1, concurrency / self._last_concurrency)
            allowed = max(allowed, IDLE_SLOWDOWN)
        slowdown = (pace - JITTER_SECONDS * done.answers / done.tokens) / usual
        if slowdown <= allowed:
            self._slow_since, self._last_pace, self._last_concurrency = None, pace, concurrency
            if not is_idle and 2 * concurrency >= self.limit:
                self._grow(now)
        elif self.is_shared:
            self._give_way(slowdown, done.began_at, now)
        else:
            self._slow_since = self._slow_since or now
            self._fall(int(self.limit * max(0.5, 1 / slowdown)), now)

    def _give_way(self, slowdown: float, since: float, now: float) -> None:
        """Lowers the limit, to 0 if need be, after others were slowed from `since` until now."""
        self.limit = int(self.limit * max(0.5, self._slowdown / slowdown))
        if self.limit:
            self._held_until = now + min(HOLD_FACTOR * (now - since), REST_SECONDS[-1])
        else:
            self._rests = self._rests + 1 if now - self._tried_at < REST_SECONDS[-1] else 0
            self._held_until = now + _nth(REST_SECONDS, self._rests)

    def _fall(self, limit: int, now: float) -> None:
        self.limit = self._doubles_until = min(self.limit, max(1, limit))
        self._fell_at, self._round = now, _Round(now)

    def _grow(self, now: float) -> None:
        if self.limit and not self._failures and now >= self._held_until:
            doubled = min(2 * self.limit, self._doubles_until)
            self.limit = min(max(doubled, math.ceil(self.limit * (1 + _GROWTH))), self._most)


def _nth(values: Sequence[float], index: int) -> float:
    return values[min(index, len(values) - 1)]
