"""Restarts each process that exits, with exponential backoff."""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from inferenceflow.stack.errors import StackError
from inferenceflow.stack.process import Process
from inferenceflow.stack.services import ConfigCheckingProcess

FIRST_DELAY_SECONDS = 0.25
MAX_DELAY_SECONDS = 15
STABLE_SECONDS = 10  # A process that ran this long resets its backoff.
MAX_EXITS_WHILE_STARTING = 2


@dataclass
class _Watch:
    process: Process
    started_at: float
    once: bool
    exits: int = 0
    delay: float = 0
    restart_at: float | None = None
    suspended: bool = False


class Supervisor:
    def __init__(self, say: Callable[[str], None]) -> None:
        # While the stack starts, a crash loop is fatal; later, restarts are unlimited.
        self.starting = True
        self.failures: dict[str, StackError] = {}
        self._say = say
        self._watches: dict[str, _Watch] = {}
        self._lock = threading.Lock()
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._run, name="supervisor", daemon=True)

    def watch(self, process: Process, *, once: bool = False) -> None:
        """Supervise a process. One that runs `once` is cleaned up on exit, and not restarted."""
        with self._lock:
            self._watches[process.name] = _Watch(process, time.monotonic(), once)

    def start(self) -> None:
        self._thread.start()

    def stop(self) -> None:
        self._stopping.set()
        self._thread.join()

    def kill(self, name: str) -> None:
        with self._lock:
            self._watches[name].process.kill()
            self._watches[name].delay = 0

    @contextlib.contextmanager
    def suspended(self, name: str) -> Iterator[None]:
        with self._lock:
            self._watches[name].suspended = True
        try:
            yield
        finally:
            self._watches[name].suspended = False

    def _run(self) -> None:
        while not self._stopping.wait(0.1):
            with self._lock:
                for name, watch in self._watches.items():
                    watch.process.rotate_log()
                    if not (watch.process.pid or watch.suspended or name in self.failures):
                        self._handle_stopped(watch, time.monotonic())

    def _handle_stopped(self, watch: _Watch, now: float) -> None:
        if watch.once:
            watch.process.kill()
        elif watch.restart_at is None:
            self._record_exit(watch, now)
        elif now >= watch.restart_at:
            watch.restart_at, watch.started_at = None, now
            try:
                watch.process.start()
            except (StackError, OSError) as error:
                self._say(f"{watch.process.name}: {error}")

    def _record_exit(self, watch: _Watch, now: float) -> None:
        process = watch.process
        process.kill()
        watch.exits += 1
        final = (
            isinstance(process, ConfigCheckingProcess)
            and process.exit_code == process.config_error_code
        )
        if final or (self.starting and watch.exits >= MAX_EXITS_WHILE_STARTING):
            self.failures[process.name] = process.failure()
            if not self.starting:
                self._say(f"{process.name} cannot be started again ({process.log})")
            return
        backoff = watch.delay * 2 if now - watch.started_at < STABLE_SECONDS else 0
        watch.delay = min(max(backoff, FIRST_DELAY_SECONDS), MAX_DELAY_SECONDS)
        watch.restart_at = now + watch.delay
        self._say(
            f"{process.name} ended with code {process.exit_code}; starting it again ({process.log})"
        )
