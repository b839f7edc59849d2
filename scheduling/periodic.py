"""Work that one process does at a time, however many beats ask for it."""

import zlib
from contextlib import AbstractContextManager

from scheduling.locks import Lock, try_lock


def alone(name: str) -> AbstractContextManager[bool]:
    """Gives False if another process is doing the work of this name."""
    return try_lock(Lock.PERIODIC, zlib.crc32(name.encode()) >> 1)
