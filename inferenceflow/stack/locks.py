"""File locks (flock). The kernel releases them when their holder dies, so none is ever stale."""

import fcntl
from pathlib import Path
from typing import IO

from inferenceflow.stack.home import Home


def lock(path: Path, *, shared: bool = False) -> IO[bytes]:
    """Block until the lock is acquired. Close the returned file to release it."""
    return _lock(path, fcntl.LOCK_SH if shared else fcntl.LOCK_EX)


def try_lock(path: Path, *, shared: bool = False) -> IO[bytes] | None:
    try:
        return _lock(path, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
    except BlockingIOError:
        return None


def stack_is_running(home: Home) -> bool:
    """Whether a stack holds the home's lock, as it also does while starting and stopping."""
    if not home.stack_lock.exists():
        return False
    if probe := try_lock(home.stack_lock, shared=True):
        probe.close()
    return probe is None


def _lock(path: Path, operation: int) -> IO[bytes]:
    file = path.open("ab")
    try:
        fcntl.flock(file, operation)
    except BaseException:
        file.close()
        raise
    return file
