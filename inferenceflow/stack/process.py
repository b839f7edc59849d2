"""Starts, watches and stops one of the stack's child processes, with all its descendants."""

import contextlib
import os
import shutil
import signal
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

from inferenceflow.stack.errors import StackError

POLL_SECONDS = 0.02
_ROTATE_LOG_BYTES = 50 * 2**20
_TAIL_BYTES = 8192


class Process:
    """A child process in its own process group, which never outlives its parent."""

    stop_signal = signal.SIGTERM
    abort_signal = signal.SIGKILL

    def __init__(
        self,
        name: str,
        command: Sequence[str | Path] = (),
        *,
        logs: Path,
        env: Mapping[str, str] | None = None,
        cwd: Path | None = None,
        stop_seconds: float = 10,
    ) -> None:
        self.name = name
        self.command = command
        self.env = env
        self.cwd = cwd
        self.log = logs / f"{name}.log"
        self.stop_seconds = stop_seconds
        self._popen: subprocess.Popen[bytes] | None = None
        self._watcher: subprocess.Popen[bytes] | None = None
        self._owns_group = False
        self._log_start = 0

    def __enter__(self) -> Self:
        try:
            self.start()
            self.wait_ready()
        except BaseException:
            self.stop()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    @property
    def pid(self) -> int | None:
        """The process id, or None if it is not running."""
        return self._popen.pid if self._popen and self._popen.poll() is None else None

    @property
    def exit_code(self) -> int | None:
        """The exit code, or None until the process has run and exited."""
        return self._popen.poll() if self._popen else None

    def start(self) -> None:
        self._spawn(self.command, cwd=self.cwd)

    def is_ready(self) -> bool:
        return self.pid is not None

    def wait_ready(self, timeout: float = 600) -> None:
        if not wait_until(lambda: self.exit_code is not None or self.is_ready(), timeout):
            raise StackError(f"{self.name} was not ready in {timeout:.0f} s; see {self.log}.")
        if self.exit_code is not None:
            raise self.failure()

    def send(self, signum: signal.Signals) -> None:
        """Signal the program's own process, and not its children."""
        if self._popen:
            self._popen.send_signal(signum)

    def ask_to_stop(self) -> None:
        self.send(self.stop_signal)
        self.send(signal.SIGCONT)

    def stop(self) -> None:
        stop_together([self])

    def kill(self) -> None:
        """SIGKILL the whole process group, and stop its parent-death watcher."""
        # Only once: when the group is gone, its id may be reused by another process.
        if self._popen and self._owns_group:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self._popen.pid, signal.SIGKILL)
            self._owns_group = False
            self._popen.wait()
        watcher, self._watcher = self._watcher, None
        if watcher:
            watcher.kill()
            watcher.communicate()

    def last_log_line(self) -> str:
        """Return the last line logged since the latest start."""
        with self.log.open("rb") as log:
            log.seek(max(self._log_start, self.log.stat().st_size - _TAIL_BYTES))
            return log.read().decode(errors="replace").strip().rpartition("\n")[2].strip()

    def rotate_log(self) -> None:
        """Rotate a large log by copy and truncate, since the process keeps the file open."""
        with contextlib.suppress(OSError):
            if self.log.stat().st_size > _ROTATE_LOG_BYTES:
                shutil.copyfile(self.log, self.log.with_suffix(".log.1"))
                os.truncate(self.log, 0)
                self._log_start = 0

    def failure(self) -> StackError:
        cause = self.last_log_line().rstrip(".") or f"it ended with code {self.exit_code}"
        return StackError(f"{self.name} could not start ({cause}); see {self.log}.")

    def _spawn(self, command: Sequence[str | Path], **options: Any) -> None:
        self.kill()
        self.log.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
        with self.log.open("ab") as log:
            self._log_start = log.tell()
            try:
                self._popen = subprocess.Popen(
                    command,
                    env=self.env,
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    start_new_session=True,
                    **options,
                )
                self._owns_group = True
            except OSError as error:
                cause = f"{command[0]}: {error.strerror}"
                raise StackError(f"{self.name} cannot run ({cause}); install it again.") from error
        self._watcher = _start_parent_death_watcher(self._popen.pid, self.abort_signal)


def _start_parent_death_watcher(group: int, signum: signal.Signals) -> subprocess.Popen[bytes]:
    """Start a shell that signals the group at EOF on stdin: when we exit, even by SIGKILL."""
    script = f"read _; kill -s {signum.name.removeprefix('SIG')} -- -{group}"
    return subprocess.Popen(
        ["/bin/sh", "-c", script],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    )


def stop_together(processes: Sequence[Process]) -> None:
    """Ask the processes to stop, wait for the longest `stop_seconds`, then kill what is left."""
    try:
        for process in processes:
            process.ask_to_stop()
        seconds = max((process.stop_seconds for process in processes), default=0)
        wait_until(lambda: all(process.pid is None for process in processes), seconds)
    finally:
        for process in processes:
            process.kill()


def wait_until(condition: Callable[[], object], timeout: float) -> bool:
    deadline = time.monotonic() + timeout
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(POLL_SECONDS)
    return True
