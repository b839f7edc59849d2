"""Limits on an untrusted host's reports: their volume, its restarts and the slots it claims."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from msgspec.structs import replace

from workers.messages import Heartbeat

# Far above an honest worker's backlog: results for its lease budget, and a heartbeat a second.
FLOOD_REPORTS = 20_000
MUTE_SECONDS = 10
BOOTS_PER_MINUTE = 10


@dataclass(slots=True)
class HostLimiter:
    """One host's limits. They are kept only in memory: losing them just resets its allowance."""

    max_slots: int
    _muted_until: float = 0
    _boots: dict[str, float] = field(default_factory=dict)  # When each boot id was last seen.

    @property
    def is_muted(self) -> bool:
        return time.monotonic() < self._muted_until

    def mute(self) -> None:
        self._muted_until = time.monotonic() + MUTE_SECONDS

    def filter(self, heartbeats: Sequence[Heartbeat]) -> Iterator[Heartbeat]:
        """Cap the claimed slots, and rate-limit new boots: each costs a row and a requeue."""
        now = time.monotonic()
        self._boots = {boot: seen_at for boot, seen_at in self._boots.items() if seen_at > now - 60}
        for heartbeat in heartbeats:
            if heartbeat.boot_id in self._boots or len(self._boots) < BOOTS_PER_MINUTE:
                self._boots[heartbeat.boot_id] = now
                slots = min(heartbeat.configured_slots, self.max_slots)
                yield replace(heartbeat, configured_slots=slots)
