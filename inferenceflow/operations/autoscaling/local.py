"""Launches workers as processes of this machine, which outlive `autoscale`.

A worker's processes inherit its log, and with it a lock that is taken before they exist. So the
lock is held exactly as long as any of them lives, wherever `autoscale` may have been killed.
"""

import os
import signal
import socket
import subprocess
import threading
import time
from collections.abc import Collection, Sequence
from contextlib import suppress
from pathlib import Path

from billing.errors import DomainError
from inferenceflow.operations.autoscaling.launcher import CommandLauncher, public_environment
from inferenceflow.stack.home import Home
from inferenceflow.stack.locks import lock, try_lock
from scheduling.models import Launch

_FIRST_LINE = "Process"
_KEEP_LOGS_SECONDS = 7 * 86400
_TAIL_BYTES = 1000


class LocalLauncher(CommandLauncher):
    name = "local"
    machine_seconds = 30

    def __init__(self, program: Sequence[str], gpus: Sequence[Sequence[str]] = ()) -> None:
        """`gpus` has the GPUs of each place."""
        super().__init__(program)
        self._gpus, self._logs = gpus, Home().logs / "autoscale"
        self.site = socket.gethostname()

    def start(self, launch: Launch, arguments: Sequence[str]) -> str:
        env = public_environment() | {"WORKER_REDIS_URL": self.redis_url(launch)}
        if any(self._gpus):
            env["CUDA_VISIBLE_DEVICES"] = ",".join(self._gpus[launch.place % len(self._gpus)])
        shell = ["/bin/sh", "-c", f'echo {_FIRST_LINE} $$; exec "$@"', "sh"]
        try:
            self._logs.mkdir(parents=True, exist_ok=True, mode=0o700)
            self._delete_old_logs()
            with lock(self._log(launch)) as log:
                process = subprocess.Popen(
                    [*shell, *self.command(launch, arguments)],
                    env=env,
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    start_new_session=True,
                )
        except OSError as error:
            raise DomainError(f"{error.filename} cannot be used ({error.strerror}).") from error
        threading.Thread(target=process.wait, daemon=True).start()
        return str(process.pid)

    def running(self, launches: Collection[Launch]) -> set[str]:
        return {launch.name for launch in launches if _is_held(self._log(launch))}

    def stop(self, launch: Launch, *, force: bool) -> None:
        if not _is_held(log := self._log(launch)):
            return
        with log.open(errors="replace") as file:
            word, _, pid = file.readline().strip().partition(" ")
        # The id is not reused while its process group has a member.
        if word == _FIRST_LINE and pid.isdecimal():
            with suppress(ProcessLookupError):
                if force:
                    os.killpg(int(pid), signal.SIGKILL)
                else:
                    os.kill(int(pid), signal.SIGTERM)

    def end_reason(self, launch: Launch) -> str:
        if not (log := self._log(launch)).exists():
            return "It was never started."
        with log.open("rb") as file:
            file.seek(max(0, log.stat().st_size - _TAIL_BYTES))
            tail = file.read().decode(errors="replace").replace("\0", "")
        last = tail.strip().rpartition("\n")[2].strip()
        return f"{last.rstrip('.')}. Its log is {log}."

    def _log(self, launch: Launch) -> Path:
        return self._logs / f"{launch.name}.log"

    def _delete_old_logs(self) -> None:
        for log in self._logs.glob("*.log"):
            if time.time() - log.stat().st_mtime > _KEEP_LOGS_SECONDS and not _is_held(log):
                log.unlink()


def _is_held(log: Path) -> bool:
    if not log.exists():
        return False
    if probe := try_lock(log, shared=True):
        probe.close()
    return probe is None
