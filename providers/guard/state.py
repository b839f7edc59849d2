"""The guard's state file, so that a restart gives the pod no more time or money."""

import fcntl
import os
from datetime import datetime, timedelta
from pathlib import Path
from typing import IO

import msgspec

from providers.errors import ProviderError


class GuardState(msgspec.Struct, kw_only=True):
    pod_id: str
    key_fingerprint: str  # Identifies the API key that last saw the pod.
    created_at: datetime
    hourly_micro_usd: int | None = None  # The highest rate seen, including the disk.
    budget_micro_usd: int | None = None
    deadline: datetime | None = None

    def tighten(self, budget_micro_usd: int | None, deadline: datetime | None) -> None:
        budgets = filter(None, (self.budget_micro_usd, budget_micro_usd))
        self.budget_micro_usd = min(budgets, default=None)
        self.deadline = min(filter(None, (self.deadline, deadline)), default=None)

    @property
    def ends_at(self) -> datetime:
        ends = [self.deadline] if self.deadline else []
        if self.budget_micro_usd and self.hourly_micro_usd:
            hours = min(self.budget_micro_usd / self.hourly_micro_usd, 10**6)
            ends.append(self.created_at + timedelta(hours=hours))
        return min(ends)


class StateFile:
    def __init__(self, pod_id: str) -> None:
        home = os.environ.get("INFERENCEFLOW_HOME") or "~/.inferenceflow"
        folder = Path(os.environ.get("GUARD_STATE_DIR") or f"{home}/guard").expanduser()
        self.path = folder / f"{pod_id}.json"
        self.lock_path = folder / f"{pod_id}.lock"

    def load(self) -> GuardState | None:
        try:
            return msgspec.json.decode(self.path.read_bytes(), type=GuardState)
        except FileNotFoundError:
            return None
        except msgspec.DecodeError:
            message = f"{self.path} is damaged: delete it, and give the limits."
            raise ProviderError(message) from None

    def save(self, state: GuardState) -> None:
        temporary = self.path.with_suffix(".draft")
        with temporary.open("wb") as file:
            file.write(msgspec.json.encode(state))
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(self.path)

    def try_lock(self, *, shared: bool = False) -> IO[bytes] | None:
        """Takes the lock, or returns None. It dies with its holder, so it shows a live guard."""
        self.lock_path.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
        file = self.lock_path.open("ab")
        try:
            fcntl.flock(file, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
        except BlockingIOError:
            file.close()
            return None
        return file
