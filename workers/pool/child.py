"""A pooled worker's child process, and the socket between the two.

The child writes a line when its model is ready, and its reason when it exits. It exits when the
socket closes, so that a killed parent leaves no engine on the GPU.
"""

import os
import signal
import socket
import subprocess
import sys
import threading
import time
from contextlib import suppress
from typing import Self

_VARIABLE = "INFERENCEFLOW_POOL_SOCKET"
_READY = "ready"
_EXIT_SECONDS = 15  # After its drain, for a worker to report and to kill its engine.
_MAX_BYTES = 8192


class Parent:
    """The child's end of the socket."""

    def __init__(self, descriptor: int) -> None:
        self._socket = socket.socket(fileno=descriptor)
        self._socket.set_inheritable(False)
        threading.Thread(target=self._exit_when_closed, daemon=True).start()

    @classmethod
    def of_this_process(cls) -> Self | None:
        descriptor = os.environ.pop(_VARIABLE, None)
        return cls(int(descriptor)) if descriptor else None

    def say_ready(self) -> None:
        self.say(_READY)

    def say(self, text: str) -> None:
        with suppress(OSError):
            self._socket.sendall(f"{' '.join(text.split())}\n".encode()[:_MAX_BYTES])

    def _exit_when_closed(self) -> None:
        with suppress(OSError):
            self._socket.recv(1)
        os._exit(1)


class Child:
    """A worker of one model, as its parent sees it."""

    def __init__(self, model: str, arguments: list[str]) -> None:
        self.model = model
        self.load_seconds: float | None = None
        self._started_at = time.monotonic()
        self._drained_at: float | None = None
        self._is_aborted = False
        self._heard = b""
        self._socket, theirs = socket.socketpair()
        self._socket.setblocking(False)
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "workers", *arguments],
                env=os.environ | {_VARIABLE: str(theirs.fileno())},
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # Or Ctrl-C would reach it twice, and end its drain.
            )

    @property
    def is_draining(self) -> bool:
        return self._drained_at is not None

    @property
    def exit_reason(self) -> str:
        last = self._heard.decode(errors="replace").strip().rpartition("\n")[2]
        code = self._process.returncode
        if last and last != _READY:
            return last
        return f"It was killed by signal {-code}." if code < 0 else f"It ended with code {code}."

    def drain(self, seconds: float) -> None:
        """Asks it to stop, and to give up its requests after this long, or an earlier limit."""
        until = time.monotonic() + seconds
        if self._drained_at is None:
            self._process.send_signal(signal.SIGTERM)
        self._drained_at = min(until, self._drained_at or until)

    def poll(self) -> int | None:
        """Reads what it said, and enforces its drain's limit. Returns its exit code, if any."""
        code, now = self._process.poll(), time.monotonic()
        with suppress(OSError):
            self._heard += self._socket.recv(2 * _MAX_BYTES)
        if self.load_seconds is None and self._heard.startswith(f"{_READY}\n".encode()):
            self.load_seconds = now - self._started_at
        if code is not None:
            self._socket.close()
        elif self._drained_at is not None and now >= self._drained_at:
            if not self._is_aborted:
                self._is_aborted = True
                self._process.send_signal(signal.SIGTERM)
            elif now >= self._drained_at + _EXIT_SECONDS:
                self._process.kill()
        return code
