"""A worker's slots, by additive increase and multiplicative decrease on its KV cache.

A fuller engine is no slower until its cache runs out; then vLLM preempts requests, and computes
them again. A starved engine always is. So slots rise fast while the cache has room for more of
the same requests, and fall to about what it holds.
"""

from dataclasses import dataclass, replace
from datetime import datetime, timedelta

STALE_AFTER = timedelta(seconds=20)  # Longer than a CPU's slowest step.
COOLDOWN_AFTER_RISE = timedelta(seconds=0.5)
COOLDOWN_AFTER_FALL = timedelta(seconds=3)
TARGET_KV = 0.9  # Running requests grow, so they need some room.
SPARE_SLOTS = 2  # Beyond that. In a small cache, one request too few costs a tenth of the speed.
FULL_KV = 0.98
CRITICAL_QUEUE = 0.5  # Of the running requests. It feeds the engine until a pause is lifted.
DECREASE = 0.5
FULL = 0.9  # A heartbeat may fall between a request's end and its successor's start.


@dataclass(frozen=True, slots=True, kw_only=True)
class Reading:
    measured_at: datetime
    in_flight: int  # Requests. Each may be several of the engine's sequences.
    running: int
    waiting: int
    kv_usage: float
    preempted: bool  # Since the reading before.


@dataclass(frozen=True, slots=True, kw_only=True)
class SlotState:
    limit: int
    paused: bool = False
    cool_until: datetime | None = None

    @property
    def slots(self) -> int:
        return 0 if self.paused else self.limit


@dataclass(frozen=True, slots=True, kw_only=True)
class AdaptiveDispatch:
    initial: int
    ceiling: int

    def decide(self, state: SlotState | None, reading: Reading | None, now: datetime) -> SlotState:
        start = SlotState(limit=min(self.initial, self.ceiling))
        if reading is None or now - reading.measured_at > STALE_AFTER:
            return start
        state = state or start
        # Only running requests can free the cache, so an empty engine is never paused.
        is_full = reading.kv_usage >= FULL_KV and reading.running > 0
        critical = is_full and reading.waiting >= CRITICAL_QUEUE * reading.running
        state = replace(state, limit=min(state.limit, self.ceiling), paused=critical)
        if state.cool_until and reading.measured_at < state.cool_until:
            return state
        # vLLM tells of a preemption late, so one counts only while the cache is still full.
        if is_full or (reading.preempted and reading.kv_usage >= TARGET_KV):
            limit = max(int(DECREASE * state.limit), _enough(reading))
            if limit < state.limit:
                return replace(state, limit=limit, cool_until=now + COOLDOWN_AFTER_FALL)
        elif (limit := self._risen(state.limit, reading)) > state.limit:
            return replace(state, limit=limit, cool_until=now + COOLDOWN_AFTER_RISE)
        return state

    def _risen(self, limit: int, reading: Reading) -> int:
        """Slots that stand empty, or whose requests queue in the engine, prove no need of more."""
        if reading.preempted or _requests_running(reading) < FULL * limit:
            return limit
        return min(limit + self.initial, _enough(reading), self.ceiling)


def _enough(reading: Reading) -> int:
    return requests_fitting(reading) + SPARE_SLOTS


def requests_fitting(reading: Reading) -> int:
    """How many requests like those that are running the cache has room for."""
    # Those that the engine has not counted yet hold none of it.
    holding = min(reading.running, _requests_running(reading))
    return int(holding * TARGET_KV / max(reading.kv_usage, 1e-6))


def _requests_running(reading: Reading) -> float:
    sequences = reading.running + reading.waiting
    return reading.in_flight * reading.running / sequences if sequences else 0
