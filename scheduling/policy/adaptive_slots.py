"""Adapts a worker's slots to its KV cache by AIMD (additive increase, multiplicative decrease).

A fuller engine loses no throughput until its cache runs out; then vLLM preempts requests and
recomputes them. An underfed engine always loses some. So slots rise fast while the cache has room
for more of the same requests, and fall to about what it holds.
"""

from dataclasses import dataclass, replace
from datetime import datetime, timedelta

STALE_AFTER = timedelta(seconds=20)  # Longer than a CPU's slowest step.
COOLDOWN_AFTER_RISE = timedelta(seconds=0.5)
COOLDOWN_AFTER_FALL = timedelta(seconds=3)
TARGET_KV = 0.9  # Running requests grow, so they need some room.
SPARE_SLOTS = 2  # Added to what fits: in a small cache, one too few costs 10% of the speed.
FULL_KV = 0.98
PAUSE_QUEUE_RATIO = 0.5  # Waiting over running. Such a queue feeds the engine during a pause.
DECREASE_FACTOR = 0.5
BUSY_SLOT_SHARE = 0.9  # Under 1: a heartbeat may fall between one request's end and the next.


@dataclass(frozen=True, slots=True, kw_only=True)
class Reading:
    """The engine's load, from one heartbeat."""

    measured_at: datetime
    in_flight: int  # Requests. Each may be several of the engine's sequences.
    running: int
    waiting: int
    kv_usage: float
    preempted: bool  # Since the previous reading.


@dataclass(frozen=True, slots=True, kw_only=True)
class SlotState:
    limit: int
    paused: bool = False
    cool_until: datetime | None = None

    @property
    def slots(self) -> int:
        return 0 if self.paused else self.limit


@dataclass(frozen=True, slots=True, kw_only=True)
class AdaptiveSlots:
    initial: int
    ceiling: int

    def decide(self, state: SlotState | None, reading: Reading | None, now: datetime) -> SlotState:
        """The next slot state. A missing or stale reading resets it to the initial slots."""
        start = SlotState(limit=min(self.initial, self.ceiling))
        if reading is None or now - reading.measured_at > STALE_AFTER:
            return start
        state = state or start
        # Only running requests can free the cache, so an empty engine is never paused.
        is_full = reading.kv_usage >= FULL_KV and reading.running > 0
        paused = is_full and reading.waiting >= PAUSE_QUEUE_RATIO * reading.running
        state = replace(state, limit=min(state.limit, self.ceiling), paused=paused)
        if state.cool_until and reading.measured_at < state.cool_until:
            return state
        # vLLM reports a preemption late, so one counts only while the cache is still full.
        if is_full or (reading.preempted and reading.kv_usage >= TARGET_KV):
            limit = max(int(DECREASE_FACTOR * state.limit), _target_slots(reading))
            if limit < state.limit:
                return replace(state, limit=limit, cool_until=now + COOLDOWN_AFTER_FALL)
        elif (limit := self._increased(state.limit, reading)) > state.limit:
            return replace(state, limit=limit, cool_until=now + COOLDOWN_AFTER_RISE)
        return state

    def _increased(self, limit: int, reading: Reading) -> int:
        """The limit after an increase. Empty slots, or a queue in the engine, allow none."""
        if reading.preempted or _requests_running(reading) < BUSY_SLOT_SHARE * limit:
            return limit
        return min(limit + self.initial, _target_slots(reading), self.ceiling)


def _target_slots(reading: Reading) -> int:
    return requests_fitting(reading) + SPARE_SLOTS


def requests_fitting(reading: Reading) -> int:
    """How many requests like the running ones would fill the KV cache to TARGET_KV."""
    # Requests that the engine has not counted yet hold no cache.
    holding = min(reading.running, _requests_running(reading))
    return int(holding * TARGET_KV / max(reading.kv_usage, 1e-6))


def _requests_running(reading: Reading) -> float:
    sequences = reading.running + reading.waiting
    return reading.in_flight * reading.running / sequences if sequences else 0
