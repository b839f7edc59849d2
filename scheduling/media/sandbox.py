"""Run a task in a decoder process. Each is kept for the next task, unless this one killed it."""

import multiprocessing
import os
import signal
import subprocess
import sys
import time
from collections import deque
from collections.abc import Callable

import msgspec

from scheduling.media.protocol import IDLE_SECONDS, MAX_REQUEST_BYTES, Page, Reply, Task
from scheduling.prompts.errors import RequestError

_POLL_SECONDS = 0.1
_LONGEST_SECONDS = 600  # For a decoder that hangs without using the CPU.
_KEPT_VARIABLES = ("HOME", "LD_LIBRARY_PATH", "PATH", "PYTHONHOME")  # So it is given no secret.


class _Decoder:
    def __init__(self) -> None:
        self._connection, theirs = multiprocessing.Pipe()
        kept = {name: os.environ[name] for name in _KEPT_VARIABLES if name in os.environ}
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "scheduling.media.decoder", str(theirs.fileno())],
                pass_fds=[theirs.fileno()],
                env=kept | {"PYTHONPATH": os.pathsep.join(sys.path)},
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,  # Codecs quote the file in their warnings.
            )
        self._used_at = time.monotonic()

    @property
    def is_usable(self) -> bool:
        return time.monotonic() - self._used_at < IDLE_SECONDS / 2 and self._process.poll() is None

    def run(self, task: Task, on_wait: Callable[[], None]) -> Reply:
        ends_at = time.monotonic() + _LONGEST_SECONDS
        try:
            self._connection.send_bytes(msgspec.msgpack.encode(task))
            while not self._connection.poll(_POLL_SECONDS):
                on_wait()
                if time.monotonic() > ends_at:
                    self._process.send_signal(signal.SIGPROF)
            reply = self._connection.recv_bytes(2 * MAX_REQUEST_BYTES)
        except (EOFError, ConnectionError):
            return self._cause_of_death(task)
        self._used_at = time.monotonic()
        return msgspec.msgpack.decode(reply, type=Reply)

    def _cause_of_death(self, task: Task) -> Reply:
        code = self._process.wait()
        if code == -signal.SIGPROF:
            limit = f"{task.limits.cpu_seconds:g} seconds"
            message = f"The image or PDF takes more than {limit} to decode: save a simpler copy."
            return Reply(error=("image_too_complex", message))
        if code >= 0 or -code in (signal.SIGINT, signal.SIGTERM):  # Not the file's fault.
            raise RuntimeError(f"a decoder process ended with code {code}")
        message = "The image or PDF is damaged, or takes too much memory to decode: save it again."
        return Reply(error=("invalid_image", message))

    def close(self) -> None:
        self._process.kill()
        self._process.wait()
        self._connection.close()


_idle = deque[_Decoder]()  # Threads share it. There is at most one for each thread that decodes.
os.register_at_fork(after_in_child=_idle.clear)


def decode(task: Task, on_wait: Callable[[], None] = lambda: None) -> list[Page]:
    """The file's pages. Raises RequestError. `on_wait` is called often, and may raise to stop."""
    decoder = _take()
    try:
        reply = decoder.run(task, on_wait)
    except BaseException:
        decoder.close()
        raise
    _idle.append(decoder)
    if reply.error:
        raise RequestError(reply.error[1], code=reply.error[0])
    return reply.pages


def _take() -> _Decoder:
    while True:
        try:
            decoder = _idle.pop()
        except IndexError:
            return _Decoder()
        if decoder.is_usable:
            return decoder
        decoder.close()
