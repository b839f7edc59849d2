"""A worker's slots, by additive increase and multiplicative decrease on its KV cache.

A fuller engine is no slower until its cache runs out; then vLLM preempts requests, and computes
them again. A starved engine always is. So slots rise fast while the cache has room for more of
the same requests, and fall to just under what it holds.
"""

from dataclasses import dataclass, replace
from datetime import datetime, timedelta

STALE_AFTER = timedelta(seconds=20)  # Longer than a CPU's slowest step.
COOLDOWN_AFTER_RISE = timedelta(seconds=0.5)
COOLDOWN_AFTER_FALL = timedelta(seconds=3)
TARGET_KV = 0.9  # Running requests grow, so they need some room.
CRITICAL_KV = 0.98  # The engine could start nothing, so a pause starves it of nothing.
DECREASE = 0.9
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
        critical = reading.kv_usage >= CRITICAL_KV and reading.running > 0
        state = replace(state, limit=min(state.limit, self.ceiling), paused=critical)
        if state.cool_until and reading.measured_at < state.cool_until:
            return state
        # vLLM tells of a preemption late, so one counts only while the cache is still full.
        if critical or (reading.preempted and reading.kv_usage >= TARGET_KV):
            limit = max(1, int(DECREASE * _requests_running(reading)))
            if limit < state.limit:
                return replace(state, limit=limit, cool_until=now + COOLDOWN_AFTER_FALL)
        elif (limit := self._risen(state.limit, reading)) > state.limit:
            return replace(state, limit=limit, cool_until=now + COOLDOWN_AFTER_RISE)
        return state

    def _risen(self, limit: int, reading: Reading) -> int:
        """Slots that stand empty, or whose requests queue in the engine, prove no need of more."""
        if reading.preempted or _requests_running(reading) < FULL * limit:
            return limit
        return min(limit + max(1, self.initial // 2), requests_fitting(reading), self.ceiling)


def requests_fitting(reading: Reading) -> int:
    """How many requests like those that are running the cache has room for."""
    return int(_requests_running(reading) * TARGET_KV / max(reading.kv_usage, 1e-6))


def _requests_running(reading: Reading) -> float:
    sequences = reading.running + reading.waiting
    return reading.in_flight * reading.running / sequences if sequences else 0
