"""A per-GPU lock, so that engines that share a GPU load one at a time.

vLLM sizes its KV cache by how much the free memory falls while it starts, so a second engine that
loads meanwhile would make it fail or leave it a smaller cache.
"""

import asyncio
import contextlib
import errno
import logging
import socket
from collections.abc import AsyncIterator, Iterable

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.5


@contextlib.asynccontextmanager
async def lock_gpus(uuids: Iterable[str]) -> AsyncIterator[None]:
    """Locks the GPUs against every other worker on this machine, for the duration of the block.

    A lock is a bound abstract socket. Unlike a file, it needs no folder that all users can write
    to, and the kernel frees it when its holder dies.
    """
    with contextlib.ExitStack() as held:
        for uuid in sorted(set(uuids)):  # In one order, so that two workers cannot deadlock.
            lock = held.enter_context(socket.socket(socket.AF_UNIX))
            if not _try_acquire(lock, uuid):
                log.info("Waiting for another worker to finish loading on %s.", uuid)
                while not _try_acquire(lock, uuid):
                    await asyncio.sleep(_POLL_SECONDS)
        yield


def _try_acquire(lock: socket.socket, uuid: str) -> bool:
    try:
        lock.bind(f"\0inferenceflow-loading-{uuid}")
    except OSError as error:
        if error.errno != errno.EADDRINUSE:
            raise
        return False
    return True
