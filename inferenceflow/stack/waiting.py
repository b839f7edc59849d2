"""Waits for a process to start, with progress messages and a timeout."""

import math
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Self

from inferenceflow.output.terminal import printable
from inferenceflow.stack.errors import StackError
from inferenceflow.stack.process import Process, wait_until

REMIND_SECONDS = 20
SETTING = "STACK_START_SECONDS"
_QUICK_SECONDS = 300
_SLOW_SECONDS = 3600  # Weights may have to be downloaded.
_QUOTED_CHARACTERS = 160


@dataclass(frozen=True, slots=True)
class Waiter:
    say: Callable[[str], None]
    seconds: float | None = None  # For every process, in place of the defaults.

    @classmethod
    def from_settings(cls, env: Mapping[str, str], say: Callable[[str], None]) -> Self:
        if not env.get(SETTING):
            return cls(say)
        try:
            if 0 < (seconds := float(env[SETTING])) < math.inf:
                return cls(say, seconds)
        except ValueError:
            pass
        raise StackError(f"{SETTING} is a number of seconds, above 0.")

    def wait(
        self, what: str, done: Callable[[], bool], process: Process, *, slow: bool = False
    ) -> None:
        limit = self.seconds or (_SLOW_SECONDS if slow else _QUICK_SECONDS)
        began = time.monotonic()
        while not wait_until(done, min(REMIND_SECONDS, began + limit - time.monotonic())):
            waited = time.monotonic() - began
            if waited >= limit:
                raise StackError(
                    f"Gave up waiting for {what} after {limit:g} s ({_log_summary(process)});"
                    f" see {process.log}, or allow more in {SETTING}."
                )
            self.say(f"Still waiting for {what} after {waited:.0f} s ({_log_summary(process)})")


def _log_summary(process: Process) -> str:
    # A progress bar redraws one line, after each carriage return.
    line = printable(process.last_log_line().rpartition("\r")[2])[-_QUOTED_CHARACTERS:].rstrip(".")
    return f"{process.log.name}: {line}" if line else f"{process.log.name} is empty"
